//! Reads the upstream's lines, and its whole answers, as events.

use serde_json::{Map, Value};

use super::{FIGURES, LINE};
use crate::{
    api::{Decoder, Event, Finish, Frame, FrameKind, ThoughtField, Usage, calls::Piece},
    wire::json::{self, Document, Json},
};

pub(super) struct LineDecoder;

impl Decoder for LineDecoder {
    fn frame(&mut self, raw: &[u8], listen: &mut dyn FnMut(Event)) -> Frame {
        Frame::of(read(raw, listen))
    }
}

pub(super) fn whole(body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
    let is_answer = read(body, listen) == FrameKind::Chunk;
    if is_answer {
        listen(Event::Done);
    }
    is_answer
}

fn read(raw: &[u8], listen: &mut dyn FnMut(Event)) -> FrameKind {
    let text = json::lossy(raw);
    let Ok(line) = Document::parse(text.as_bytes(), &LINE) else {
        return FrameKind::Other;
    };
    let line = line.root();
    if line.get("error").is_some() {
        listen(Event::Error(text.trim()));
        return FrameKind::Other;
    }
    let message = line.get("message");
    let is_last = line.get("done").is_some_and(|done| done.is("true"));
    if let Some(message) = message {
        read_message(message, listen);
    }
    if is_last {
        listen(Event::Usage(read_usage(line)));
        listen(Event::Finish(
            match &*line.text_at("done_reason").decode() {
                "" | "stop" => Finish::Stop,
                "length" => Finish::OutOfTokens,
                other => Finish::Other(other.to_owned()),
            },
        ));
        listen(Event::Done);
    }
    if message.is_some() || is_last {
        FrameKind::Chunk
    } else {
        FrameKind::Other
    }
}

fn read_message(message: Json, listen: &mut dyn FnMut(Event)) {
    let field = ThoughtField::Thinking;
    if let Some(thought) = message.get(field.name()).and_then(Json::text) {
        listen(Event::Thought(field, &thought.decode()));
    }
    listen(Event::Text(&message.text_at("content").decode()));
    for call in message.items("tool_calls") {
        listen(Event::Call(Piece {
            is_whole: true,
            ..Piece::of_call(call)
        }));
    }
}

fn read_usage(line: Json) -> Usage {
    let figures = FIGURES
        .into_iter()
        .filter_map(|name| Some((name.to_owned(), line.number_at(name)?.into())));
    Usage {
        tokens: Some(Value::Object(figures.collect::<Map<_, _>>())),
        ..Usage::default()
    }
}
