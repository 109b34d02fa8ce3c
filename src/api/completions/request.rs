//! What a chat request asks for.

use super::THOUGHT_FIELDS;
use crate::{
    api::{
        Framing, Role,
        messages::{read_part, role_of},
        request::{Kind, Room, Settings, Turns},
    },
    wire::json::{Json, Shape},
};

const PARTS: Shape = Shape(&[("image_url", Shape::FLAT)]);
pub(super) const SHAPE: Shape = Shape(&[
    ("messages", Shape(&[("content", PARTS), ("images", PARTS)])),
    ("tools", Shape(&[("function", Shape::FLAT)])),
    ("response_format", Shape::FLAT),
    ("stream_options", Shape::FLAT),
]);

pub(super) fn read(request: Json, turns: &mut Turns) -> Settings {
    for message in request.items("messages") {
        let role = role_of(message);
        turns.begin(role, message);
        turns.add_content(message.get("content"));
        if role == Role::Assistant {
            turns.add_thoughts_and_calls(message, &THOUGHT_FIELDS);
            // OpenRouter puts an answer's images beside its content, and some clients send them back so.
            for image in message.items("images") {
                turns.add(Kind::ImageBeside, image, read_part(image).1);
            }
        }
    }
    let mut settings = Settings::of(request);
    settings.room = request
        .children()
        .map(room_left_by)
        .min()
        .unwrap_or(Room::Tools);
    if settings.framing == Framing::Stream {
        let wish = request
            .get("stream_options")
            .and_then(|options| options.get("include_usage"));
        settings.wants_usage = wish.is_some_and(|wish| wish.is("true"));
    }
    settings
}

/// The room that one field at the top of a request leaves.
fn room_left_by(field: Json) -> Room {
    let is_structured = match field.key().escaped() {
        b"response_format" => field.get("type").is_some_and(|kind| !kind.is("\"text\"")),
        // One server or another has each of these.
        b"grammar"
        | b"json_schema"
        | b"grammar_string"
        | b"regex_pattern"
        | b"structured_outputs"
        | b"guided_json"
        | b"guided_grammar"
        | b"guided_regex"
        | b"guided_choice" => !field.is_blank(),
        _ => false,
    };
    let bars_tools = match field.key().escaped() {
        _ if field.is("null") => false,
        b"n" => field
            .raw_text()
            .parse()
            .is_ok_and(|choices: u64| choices > 1),
        b"tool_choice" => !field.is("\"auto\""),
        b"tools" => !field.is_array(),
        // Servers refuse the old function calling next to the new.
        b"functions" => true,
        _ => false,
    };
    if is_structured {
        Room::Nothing
    } else if bars_tools {
        Room::Notes
    } else {
        Room::Tools
    }
}
