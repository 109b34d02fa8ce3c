//! Ollama's `/api/chat`. A stream is lines of JSON, and a whole answer has the form of a stream's last line.

mod decode;
mod edit;
mod write;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Decoder, Dialect, Edits, Event, Framing, Request, Role, ThoughtField, ToolCall, Unreadable,
    Writer,
    dialect::{Features, OpenWebUiTakes},
    messages::role_of,
    request::{Kind, Room, Settings, Turns},
};
use crate::wire::{
    frames::Syntax,
    json::{Json, Shape},
};

const REQUEST: Shape = Shape(&[
    ("messages", Shape(&[("images", Shape::FLAT)])),
    ("tools", Shape(&[("function", Shape::FLAT)])),
    ("options", Shape::FLAT),
]);
const LINE: Shape = Shape(&[(
    "message",
    Shape(&[("tool_calls", Shape(&[("function", Shape::FLAT)]))]),
)]);

/// The members of the last line that report the model's work.
const FIGURES: [&str; 6] = [
    "total_duration",
    "load_duration",
    "prompt_eval_count",
    "prompt_eval_duration",
    "eval_count",
    "eval_duration",
];

pub struct Ollama;

impl Dialect for Ollama {
    fn features(&self) -> &'static Features {
        &Features {
            name: "ollama",
            path: "/api/chat",
            request: REQUEST,
            stream: Syntax::Lines,
            open_webui: OpenWebUiTakes::InlineData,
        }
    }

    fn read(&self, request: Json, turns: &mut Turns) -> Result<Settings, Unreadable> {
        for message in request.items("messages") {
            read_message(message, turns)?;
        }
        let is_false = |name| request.get(name).is_some_and(|value| value.is("false"));
        let room = if request
            .get("format")
            .is_some_and(|format| !format.is_blank())
        {
            Room::Nothing
        } else if request.get("tools").is_some_and(|tools| !tools.is_array()) {
            Room::Notes
        } else {
            Room::Tools
        };
        Ok(Settings {
            framing: if is_false("stream") {
                Framing::Whole
            } else {
                Framing::Stream
            },
            room,
            declines_reasoning: is_false("think"),
            unloads_model: request.get("keep_alive").is_some_and(is_no_time),
            ..Settings::of(request)
        })
    }

    fn edit(&self, request: &Request, edits: Edits) -> Vec<Bytes> {
        edit::edit(request, &edits)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::new(decode::LineDecoder)
    }

    fn read_whole(&self, body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
        decode::whole(body, listen)
    }

    fn writer(&self, request: &Request, framing: Framing) -> Box<dyn Writer> {
        Box::new(write::LineWriter::new(&request.model, framing))
    }

    fn shape_error(&self, error: Value) -> Value {
        plain_error(&error)
    }
}

fn read_message(message: Json, turns: &mut Turns) -> Result<(), Unreadable> {
    let role = role_of(message);
    turns.begin(role, message);
    if let Some(content) = message.get("content") {
        // Ollama refuses any other content, and says why.
        content.text().ok_or(Unreadable::NotAChat)?;
        turns.add(Kind::Text, content, Some(content));
    }
    for image in message.items("images") {
        turns.add(Kind::Image, image, Some(image));
    }
    if role == Role::Assistant {
        turns.add_thoughts_and_calls(message, &[ThoughtField::Thinking]);
    }
    Ok(())
}

/// Whether a duration is zero, as a number or as a text such as "0s".
fn is_no_time(duration: Json) -> bool {
    let digits = || duration.raw().iter().filter(|byte| byte.is_ascii_digit());
    digits().next().is_some() && digits().all(|digit| *digit == b'0')
}

/// Ollama's clients read an error as a string.
fn plain_error(error: &Value) -> Value {
    json!({"error": error["error"]["message"]})
}

/// `index` is the call's place in its message.
fn write_call(index: usize, call: &ToolCall) -> Value {
    // Ollama takes the arguments as an object, and nothing else.
    let arguments = serde_json::from_str::<Value>(&call.arguments)
        .ok()
        .filter(Value::is_object);
    json!({"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments.unwrap_or(json!({}))}})
}

fn write_calls(calls: &[ToolCall]) -> Value {
    calls
        .iter()
        .enumerate()
        .map(|(index, call)| write_call(index, call))
        .collect()
}
