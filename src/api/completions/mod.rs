//! OpenAI's chat completions, in every server's dialect of them.

mod decode;
mod edit;
mod request;
mod stream;
mod whole;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Close, Decoder, Dialect, Edits, Event, Finish, Framing, Request, ThoughtField, ToolCall,
    Unreadable, Usage, Writer,
    dialect::{Features, OpenWebUiTakes},
    request::{Settings, Turns},
};
use crate::wire::{
    frames::Syntax,
    json::{Json, Shape},
};

pub struct Completions;

impl Dialect for Completions {
    fn features(&self) -> &'static Features {
        &Features {
            name: "completions",
            path: "/v1/chat/completions",
            request: request::SHAPE,
            stream: Syntax::Events,
            open_webui: OpenWebUiTakes::Extras,
        }
    }

    fn read(&self, request: Json, turns: &mut Turns) -> Result<Settings, Unreadable> {
        Ok(request::read(request, turns))
    }

    fn edit(&self, request: &Request, edits: Edits) -> Vec<Bytes> {
        edit::edit(request, &edits)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<decode::ChunkDecoder>::default()
    }

    fn read_whole(&self, body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
        decode::whole(body, listen)
    }

    fn writer(&self, request: &Request, framing: Framing) -> Box<dyn Writer> {
        match framing {
            Framing::Stream => Box::new(stream::StreamWriter::new(&request.model)),
            Framing::Whole => Box::new(whole::WholeWriter::new(&request.model)),
        }
    }
}

const THOUGHT_FIELDS: [ThoughtField; 2] = [ThoughtField::ReasoningContent, ThoughtField::Reasoning];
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

/// The answer's list of choices, with `first` in the place of its first.
fn choices_with_first(answer: Json, first: String) -> String {
    let mut choices = vec![first];
    choices.extend(
        answer
            .items("choices")
            .skip(1)
            .map(|other| other.raw_text().into_owned()),
    );
    format!("[{}]", choices.join(","))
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

fn read_usage(answer: Json) -> Option<Usage> {
    let value = |key| serde_json::from_slice(answer.get(key)?.raw()).ok();
    let usage = Usage {
        tokens: value("usage"),
        timings: value("timings"),
        is_apart: answer.items("choices").next().is_none(),
        is_demanded: false,
    };
    if usage.tokens.is_some() || usage.timings.is_some() {
        Some(usage)
    } else {
        None
    }
}

/// The members that report an answer's usage.
fn write_usage(close: &Close) -> Vec<(&'static str, Value)> {
    let Usage {
        tokens,
        timings,
        is_demanded,
        ..
    } = &close.usage;
    let mut tokens = tokens.clone();
    if *is_demanded {
        tokens.get_or_insert_with(
            || json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}),
        );
    }
    [("usage", tokens), ("timings", timings.clone())]
        .into_iter()
        .filter_map(|(key, value)| Some((key, value?)))
        .collect()
}
