//! The `Name: ` that role-playing frontends put before what somebody says.

/// A name has fewer bytes than this.
const LONGEST: usize = 64;
const MOST_WORDS: usize = 5;
/// Words that stand before a colon to introduce a quotation, and are no names.
const LABELS: [&str; 12] = [
    "example",
    "usage",
    "syntax",
    "command",
    "type",
    "try",
    "note",
    "quote",
    "question",
    "explain",
    "translate",
    "e.g.",
];

/// The name that `line` begins with, and what follows it.
pub(super) fn split(line: &str) -> Option<(&str, &str)> {
    let colon = line.bytes().take(LONGEST).position(|byte| byte == b':')?;
    let (name, rest) = line.split_at(colon);
    let rest = rest.strip_prefix(": ")?;
    let words = name.split(' ').count();
    // "The docs say: " is a sentence, and "Ada of Rivia: " and "ada: " are names.
    let is_sentence = words > 1
        && name
            .rsplit(' ')
            .next()
            .is_some_and(|last| last.starts_with(char::is_lowercase));
    let is_markup = name.starts_with(|c: char| c.is_ascii_punctuation() || c.is_whitespace())
        || name.contains(['\n', '`']);
    let is_label = LABELS.iter().any(|label| name.eq_ignore_ascii_case(label));
    if name.is_empty() || words > MOST_WORDS || is_sentence || is_markup || is_label {
        None
    } else {
        Some((name, rest))
    }
}

/// The name before each paragraph that has one.
pub(super) fn names_in(text: &str) -> impl Iterator<Item = &str> {
    text.split("\n\n")
        .filter_map(|paragraph| Some(split(paragraph.trim_start_matches('\n'))?.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_told_from_a_sentence_or_a_label() {
        for name in ["Ada", "ada", "Ada of Rivia", "Dr. Bo", "小明", "R2-D2"] {
            assert_eq!(
                split(&format!("{name}: hi: there")),
                Some((name, "hi: there"))
            );
        }
        for line in [
            "The docs say: hi",
            "Example: hi",
            "> Ada: hi",
            "http://x",
            "Ada:hi",
            ": hi",
            "!draw X: y",
        ] {
            assert_eq!(split(line), None, "{line}");
        }
    }
}
