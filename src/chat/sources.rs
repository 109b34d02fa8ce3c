//! Which of the conversation's pictures an edit means.

use super::history::Source;
use crate::wording::user as to_user;

/// Words that models put for "the latest".
const LATEST: [&str; 5] = ["latest", "last", "current", "none", "null"];

/// The place in `sources` of the picture that the model calls `name`, or why there is none.
pub(super) fn choose(sources: &[&Source], name: &str) -> Result<usize, String> {
    let latest = sources
        .len()
        .checked_sub(1)
        .ok_or(to_user::NOTHING_TO_EDIT)?;
    let name = name.to_lowercase();
    let is_named = |source: &&Source| matches!(source, Source::Drawn { id, .. } if name.contains(&id.nickname()));
    let number = name
        .trim_start_matches("picture")
        .trim_matches([' ', '#'])
        .parse::<usize>()
        .ok();
    if let Some(place) = sources.iter().position(is_named) {
        Ok(place)
    } else if let Some(number) = number.filter(|number| (1..=sources.len()).contains(number)) {
        Ok(number - 1)
    } else if latest == 0 || name.is_empty() || LATEST.iter().any(|word| name.contains(word)) {
        Ok(latest)
    } else {
        Err(to_user::no_such_picture(&name, sources.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pictures::Id;

    #[test]
    fn a_picture_is_named_or_numbered_or_is_the_latest() {
        let id = Id::parse("abcde123456789abcdef0123456789ab.png").unwrap();
        let sources = [
            &Source::Other,
            &Source::Drawn {
                id,
                alt: String::new(),
            },
            &Source::Other,
        ];
        let rows = [
            ("", Some(2)),
            ("PABCDE", Some(1)),
            ("Picture #1", Some(0)),
            ("the last one", Some(2)),
            ("4", None),
            ("0", None),
        ];
        for (name, place) in rows {
            assert_eq!(choose(&sources, name).ok(), place, "{name}");
        }
        assert_eq!(choose(&sources[..1], "the frog"), Ok(0));
        assert!(choose(&[], "").is_err());
    }
}
