//! Says why a drawing failed to people who must not learn its prompt: readers of the log and of the status page.

use std::collections::HashSet;

use super::Error;
use crate::comfy;

/// Words that nearly every prompt and every error has, and that give nothing away.
const COMMON: [&str; 8] = ["and", "are", "for", "from", "not", "that", "the", "with"];

/// The error's own text, unless that may quote any of `secrets`.
pub(super) fn reason(error: &Error, secrets: &[String]) -> String {
    let is_safe = |text: &str| !secrets.iter().any(|secret| may_quote(text, secret));
    match error {
        Error::Invalid(why) if !is_safe(why) => {
            "the order cannot be met, for a reason that only its sender was told".into()
        }
        Error::Comfy(comfy::Error::Rejected(complaint) | comfy::Error::Failed(complaint))
            if !is_safe(&complaint.text) =>
        {
            let outline = error
                .to_string()
                .replace(&complaint.text, &complaint.outline);
            format!("{outline}. ComfyUI's own log has the rest, which may quote the prompt")
        }
        _ => error.to_string(),
    }
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
}

/// One word in common is enough, since a node may have cut the prompt short or rewritten it.
fn may_quote(text: &str, secret: &str) -> bool {
    // Some scripts have no spaces between words, and Python may write any of them as escapes.
    if !secret.is_ascii() && (!text.is_ascii() || text.contains("\\u") || text.contains("\\x")) {
        return true;
    }
    let unescape = |text: String, escape| text.replace(escape, " ");
    let text = ["\\n", "\\r", "\\t"]
        .into_iter()
        .fold(text.to_owned(), unescape)
        + " "
        + text;
    let text = text.to_lowercase();
    let in_text: HashSet<&str> = words(&text).collect();
    let secret = secret.to_lowercase();
    let is_telling = |word: &&str| word.len() > 2 && !COMMON.contains(word);
    let has_telling_words = words(&secret).any(|word| is_telling(&word));
    words(&secret)
        .filter(|word| is_telling(word) || !has_telling_words)
        .any(|word| in_text.contains(word))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_piece_of_a_prompt_counts_as_a_quotation() {
        #[rustfmt::skip]
        let rows = [
            ("mat1 and mat2 shapes cannot be multiplied", "a fox and the red hen", false),
            ("a required input is missing", "a red man", false),
            ("cannot read 'A Red Fo", "a red fox", true),
            ("too long: a majestic FOX at dawn", "a fox", true),
            (r"cannot read 'a\nfox'", "a\nfox", true),
            (r"no file C:\newt.png", "a newt", true),
            ("cannot read 'ox'", "ox", true),
            ("cannot read '一只红'", "一只红狐狸", true),
            (r"cannot read '\u72d0'", "狐狸", true),
            ("shapes cannot be multiplied", "狐狸", false),
            ("anything", "", false),
        ];
        for (text, secret, is_quoted) in rows {
            assert_eq!(may_quote(text, secret), is_quoted, "{text}");
        }
    }
}
