//! Reads the words by which a person or a model names a picture's place in a conversation.

/// Words that models put for "the latest".
const LATEST: [&str; 4] = ["latest", "last", "current", "recent"];
const ORDINALS: [&str; 5] = ["first", "second", "third", "fourth", "fifth"];

/// A picture's place among those of a conversation, counted from 1 at either end.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Place {
    FromStart(usize),
    FromEnd(usize),
}

/// Reads "2", "#2", "the first one", "second to last", "-2", "previous" and the like, in lower case.
pub(super) fn place_in_words(name: &str) -> Option<Place> {
    if let Some(Ok(number)) = name.trim().strip_prefix('-').map(str::parse) {
        return Some(Place::FromEnd(number));
    }
    // The digits in a file's name or an address are no place.
    if name.trim_end_matches('.').contains(['.', '/']) {
        return None;
    }
    let words: Vec<&str> = name.split(|c: char| !c.is_alphanumeric()).collect();
    let has = |wanted: &[&str]| words.iter().any(|word| wanted.contains(word));
    let number = words.iter().find_map(|word| {
        let digits = ["st", "nd", "rd", "th"]
            .iter()
            .fold(*word, |word, ending| word.trim_end_matches(ending));
        let ordinal = ORDINALS.iter().position(|ordinal| ordinal == word);
        digits
            .trim_start_matches("picture")
            .parse()
            .ok()
            .or(ordinal.map(|place| place + 1))
    });
    match number {
        Some(number) if has(&LATEST) => Some(Place::FromEnd(number)),
        Some(number) => Some(Place::FromStart(number)),
        None if has(&["previous", "penultimate"])
            || (has(&LATEST) && has(&["before", "next", "but"])) =>
        {
            Some(Place::FromEnd(2))
        }
        None if has(&LATEST) => Some(Place::FromEnd(1)),
        None => None,
    }
}

#[cfg(test)]
mod tests {
    use super::{Place::*, *};

    #[test]
    fn a_place_is_read_from_either_end() {
        let rows = [
            ("picture #1", Some(FromStart(1))),
            ("picture2", Some(FromStart(2))),
            ("the first one", Some(FromStart(1))),
            ("the last one", Some(FromEnd(1))),
            ("the second to last", Some(FromEnd(2))),
            ("3rd-last", Some(FromEnd(3))),
            ("the one before last", Some(FromEnd(2))),
            ("previous", Some(FromEnd(2))),
            ("-2", Some(FromEnd(2))),
            ("the blasted frog", None),
            ("holiday_1.jpg", None),
        ];
        for (name, place) in rows {
            assert_eq!(place_in_words(name), place, "{name}");
        }
    }
}
