//! OpenAI's chat completions, in every server's dialect of them.

mod decode;
mod edit;
mod request;
mod stream;
mod usage;
mod whole;

pub use decode::{Decoder, Frame, FrameKind};
pub use request::{Request, Turn};
use serde_json::{Value, json};
pub use stream::StreamWriter;
pub use usage::Usage;
pub use whole::WholeWriter;

use super::{Finish, ToolCall};
use crate::wire::json::{Json, Shape};

const MESSAGE: Shape = Shape(&[
    ("content", Shape::FLAT),
    ("tool_calls", Shape(&[("function", Shape::FLAT)])),
]);
/// A chunk of a stream, or a whole answer.
const ANSWER: Shape = Shape(&[(
    "choices",
    Shape(&[("delta", MESSAGE), ("message", MESSAGE)]),
)]);

/// With `n` above 1 we offer no tool, and the other choices pass as they are.
fn first_choice(answer: Json) -> Option<Json> {
    answer
        .items("choices")
        .next()
        .filter(|choice| choice.number_at("index").is_none_or(|index| index == 0))
}

fn read_finish(reason: &str) -> Finish {
    match reason {
        "stop" => Finish::Stop,
        "length" => Finish::OutOfTokens,
        "tool_calls" => Finish::Calls,
        other => Finish::Other(other.to_owned()),
    }
}

fn write_finish(finish: &Finish) -> &str {
    match finish {
        Finish::Stop => "stop",
        Finish::OutOfTokens => "length",
        Finish::Calls => "tool_calls",
        Finish::Other(reason) => reason,
    }
}

fn write_call(call: &ToolCall) -> Value {
    let function = json!({"name": call.name, "arguments": call.arguments});
    let mut written = json!({"id": call.id, "type": "function", "function": function});
    if let Some(signature) = &call.signature {
        written["extra_content"] = signature.clone();
    }
    written
}

fn new_id() -> Value {
    format!("chatcmpl-{}", uuid::Uuid::new_v4().simple()).into()
}
