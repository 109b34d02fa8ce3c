//! The parts of one chat message.

use super::json::Json;

pub fn role<'a>(message: &Json<'a>) -> &'a str {
    message.escaped_at("role")
}

/// A message's content: one string, or the elements of its array.
pub fn parts<'m, 'a>(message: &'m Json<'a>) -> &'m [Json<'a>] {
    match message.get("content") {
        Some(content) if content.is_array() => &content.children,
        Some(content) => std::slice::from_ref(content),
        None => &[],
    }
}

/// The text of a part, still escaped.
pub fn part_text<'a>(part: &Json<'a>) -> Option<&'a str> {
    part.escaped().or_else(|| part.get("text").filter(|_| part.escaped_at("type") == "text")?.escaped())
}

/// Each text of a message, still escaped.
pub fn texts<'a>(message: &Json<'a>) -> impl Iterator<Item = &'a str> {
    parts(message).iter().filter_map(part_text)
}

pub fn is_image(part: &Json) -> bool {
    matches!(part.escaped_at("type"), "image_url" | "input_image" | "image")
}

pub fn images<'m, 'a>(message: &'m Json<'a>) -> impl Iterator<Item = &'m Json<'a>> {
    parts(message).iter().filter(|part| is_image(part))
}

/// The URL of an image part, still escaped.
pub fn image_url<'a>(part: &Json<'a>) -> &'a str {
    part.get("image_url").map_or("", |image| image.escaped().unwrap_or_else(|| image.escaped_at("url")))
}

pub fn text_part(escaped: &str) -> String {
    ["{\"type\":\"text\",\"text\":\"", escaped, "\"}"].concat()
}

/// `url` must need no escaping, as a data URL does not.
pub fn image_part(url: &str) -> String {
    ["{\"type\":\"image_url\",\"image_url\":{\"url\":\"", url, "\"}}"].concat()
}
