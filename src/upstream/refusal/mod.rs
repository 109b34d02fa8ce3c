//! Reads why a server refused a request.
//!
//! The words only choose what is tried first and what the user is told. A refusal that has none of them is `Unknown`,
//! and is retried all the same.

mod rules;

use rules::{RULES, Rule, Statuses};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFault {
    Blind,
    /// The server gave no reason that we can read.
    NotAccepted,
    WrongRole,
    TooLarge,
    TooMany,
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Nothing that we could leave out would help: a key, a rate limit, a filter, an unknown model, a crash.
    Final,
    ContextFull,
    Image(ImageFault),
    NoTools,
    /// Something about a tool, but not that there can be none.
    Tool,
    /// The server failed on a call, most likely one that the model had just garbled.
    CallFailed,
    ToolChoice,
    History,
    Unknown,
}

/// Some servers quote the whole request in a refusal. One that long is read by its opening alone.
pub fn parse(body: &str) -> Option<Value> {
    if body.len() > 512 * 1024 {
        return None;
    }
    serde_json::from_str(body).ok()
}

/// The message in any of the servers' envelopes, or the body itself.
pub fn message(body: &str) -> String {
    fn inside(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(message(text)),
            Value::Array(items) => inside(items.first()?),
            // OpenRouter's own message is only "Provider returned error".
            _ => [
                &value["metadata"]["raw"],
                &value["error"],
                &value["message"],
                &value["detail"],
                &value["msg"],
            ]
            .into_iter()
            .filter(|inner| !inner.is_null())
            .find_map(inside),
        }
    }
    let envelope = parse(body).filter(|value| value.is_object() || value.is_array());
    envelope
        .as_ref()
        .and_then(inside)
        .unwrap_or_else(|| body.trim().chars().take(2000).collect())
}

/// The status that an error inside a 200 gives for itself. Without one it counts as a plain refusal, and bare text as a
/// crash.
pub fn inner_status(body: &str) -> u16 {
    let Some(body) = parse(body) else { return 500 };
    let code = [
        &body["error"]["code"],
        &body["error"]["status"],
        &body["code"],
    ]
    .into_iter()
    .find_map(Value::as_u64);
    code.and_then(|code| u16::try_from(code).ok())
        .filter(|code| (400..600).contains(code))
        .unwrap_or(400)
}

/// A refusal's words in lower case, with single spaces between and around them.
struct Words(String);

impl Words {
    fn new(text: &str) -> Self {
        let words: Vec<&str> = text
            .split(|c: char| !c.is_alphanumeric())
            .filter(|word| !word.is_empty())
            .collect();
        Self(format!(" {} ", words.join(" ").to_lowercase()))
    }

    /// The words of a refusal without the names of tools and of the model, which it may quote. "llama-vision" and
    /// "generate_image" say nothing about images.
    fn of(body: &str, model: &str) -> Self {
        let envelope = parse(body).unwrap_or_default();
        let labels =
            ["code", "type"].map(|key| envelope["error"][key].as_str().unwrap_or_default());
        let text = format!("{} {}", message(body), labels.join(" "));
        let tools = [
            "draw_picture",
            "edit_picture",
            "generate_image",
            "edit_image",
        ];
        let text = tools
            .iter()
            .fold(text, |text, name| text.replace(name, "tool"));
        let words = Self::new(&text);
        let name = Self::new(model);
        // A name of one word stays, since the refusal may mean that word by itself.
        if !name.0.trim().contains(' ') {
            return words;
        }
        Self(words.0.replace(&name.0, " "))
    }

    /// Whether the words hold one of the phrases. A phrase is whole words, unless it ends in `*`.
    fn have_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| match phrase.strip_suffix('*') {
            Some(stem) => self.0.contains(&format!(" {stem}")),
            None => self.0.contains(&format!(" {phrase} ")),
        })
    }
}

impl Rule {
    fn fits(&self, status: u16, words: &Words) -> bool {
        let status_fits = match self.statuses {
            Statuses::Any => true,
            Statuses::Crash => status >= 500,
            Statuses::Only(only) => status == only,
        };
        status_fits
            && self.has.iter().all(|phrases| words.have_any(phrases))
            && !self.lacks.iter().any(|phrases| words.have_any(phrases))
    }
}

/// Why the upstream refused a request for `model`.
pub fn classify(status: u16, body: &str, model: &str) -> Cause {
    if !matches!(status, 400 | 404 | 413 | 415 | 422 | 500..) {
        return Cause::Final;
    }
    let words = Words::of(body, model);
    RULES
        .iter()
        .find(|rule| rule.fits(status, &words))
        .map_or(Cause::Unknown, |rule| rule.cause)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_is_the_first_to_fit_its_example() {
        for (place, rule) in RULES.iter().enumerate() {
            let (status, body) = rule.example;
            let words = Words::of(body, "m");
            assert_eq!(
                RULES.iter().position(|rule| rule.fits(status, &words)),
                Some(place),
                "{body}"
            );
        }
    }

    #[test]
    fn a_phrase_is_whole_words() {
        assert_eq!(
            classify(400, "the toolkit is not available", "m"),
            Cause::Unknown
        );
        assert_eq!(
            classify(400, "at most 05 images", "m"),
            Cause::Image(ImageFault::TooMany)
        );
    }
}
