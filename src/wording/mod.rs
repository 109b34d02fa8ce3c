//! The tools' descriptions and our notes to the model and to the user. `docs/honesty.md` says when each is said.
//!
//! The reason inside a note is an error's own text, which stands beside the code that finds the error.

pub mod help;
pub mod model;
pub mod options;
pub mod tool;
pub mod user;

/// `text` on one line, cut at a word to at most `limit` characters.
pub fn shorten(text: &str, limit: usize) -> String {
    let mut short = String::new();
    // Nothing this far in can be needed, and the text may be megabytes of one word.
    let (text, _) = text.split_at(text.floor_char_boundary(limit.saturating_mul(64)));
    for word in text
        .split(|c: char| c.is_whitespace() || c.is_control())
        .filter(|word| !word.is_empty())
    {
        let room = limit.saturating_sub(short.chars().count() + 1);
        if word.chars().nth(room).is_some() && !short.is_empty() {
            break;
        }
        if !short.is_empty() {
            short.push(' ');
        }
        short.extend(word.chars().take(room));
    }
    short
}
