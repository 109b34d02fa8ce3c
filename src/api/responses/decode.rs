//! Reads the upstream's events, and its whole answers.

use super::{EVENT, RESPONSE, roster::Roster};
use crate::{
    api::{Decoder, Event, Finish, Frame, FrameKind, ThoughtField, Usage, calls::Piece},
    wire::{
        json::{self, Document, Json},
        sse,
    },
};

/// What an event of the stream does.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Announces the response.
    Opening,
    ItemAdded,
    ItemDone,
    /// Begins a part of an item.
    PartAdded,
    Text,
    /// Repeats a part's text once it is whole.
    TextDone,
    Annotation,
    Thought(ThoughtField),
    Arguments,
    ArgumentsDone,
    Ending,
    Error,
    Other,
}

impl Step {
    pub(super) fn of(event: Json) -> Self {
        let kind = event.text_at("type").escaped();
        match kind.strip_prefix(b"response.").unwrap_or(kind) {
            b"output_text.delta" | b"refusal.delta" => Self::Text,
            b"reasoning_text.delta" => Self::Thought(ThoughtField::ReasoningText),
            b"reasoning_summary_text.delta" => Self::Thought(ThoughtField::Summary),
            b"function_call_arguments.delta" => Self::Arguments,
            b"function_call_arguments.done" => Self::ArgumentsDone,
            b"created" | b"queued" | b"in_progress" => Self::Opening,
            b"output_item.added" => Self::ItemAdded,
            b"content_part.added" => Self::PartAdded,
            b"output_item.done" => Self::ItemDone,
            b"output_text.done" | b"refusal.done" => Self::TextDone,
            b"output_text.annotation.added" => Self::Annotation,
            b"completed" | b"incomplete" => Self::Ending,
            b"failed" | b"error" => Self::Error,
            b"" if event.get("error").is_some() => Self::Error,
            _ => Self::Other,
        }
    }
}

/// Whether an event is about a call, and so gives one piece of it.
pub(super) fn is_about_call(event: Json, step: Step) -> bool {
    match step {
        Step::Arguments | Step::ArgumentsDone => true,
        Step::ItemAdded | Step::ItemDone => event.get("item").is_some_and(is_call),
        _ => false,
    }
}

/// The kinds of item that somebody must answer before the model can go on.
pub(super) const CALLS: [&str; 7] = [
    "function_call",
    "custom_tool_call",
    "local_shell_call",
    "shell_call",
    "apply_patch_call",
    "computer_call",
    "mcp_approval_request",
];

fn is_call(item: Json) -> bool {
    CALLS.iter().any(|kind| item.text_at("type").is(kind))
}

/// The piece that has a call's id and name. A call that is not to a function goes by its kind, and so is never ours.
fn opening_of(call: Json) -> Piece {
    let name = match call.get("type") {
        Some(kind) if !kind.is("\"function_call\"") && is_call(call) => call.text_at("type"),
        _ => call.text_at("name"),
    };
    let id = call
        .get("call_id")
        .or(call.get("id"))
        .and_then(Json::text)
        .unwrap_or_default();
    Piece {
        id: id.decode(),
        name: name.decode(),
        ..Piece::default()
    }
}

#[derive(Default)]
pub(super) struct EventDecoder {
    roster: Roster,
    /// For each call so far, whether any of its arguments have come.
    has_arguments: Vec<bool>,
}

impl Decoder for EventDecoder {
    fn frame(&mut self, raw: &[u8], listen: &mut dyn FnMut(Event)) -> Frame {
        match sse::Event::read(&json::lossy(raw)) {
            sse::Event::Comment => return Frame::of(FrameKind::Comment),
            sse::Event::Stray(text) => {
                if let Some(error) = sse::stray_error(text) {
                    listen(Event::Error(error));
                }
            }
            sse::Event::Data(data) => {
                if let Ok(event) = Document::parse(data.as_bytes(), &EVENT) {
                    return self.event(event.root(), listen);
                }
            }
        }
        Frame::of(FrameKind::Other)
    }
}

impl EventDecoder {
    fn event(&mut self, event: Json, listen: &mut dyn FnMut(Event)) -> Frame {
        let step = Step::of(event);
        match step {
            Step::Text => listen(Event::Text(&event.text_at("delta").decode())),
            Step::Thought(field) => listen(Event::Thought(field, &event.text_at("delta").decode())),
            Step::Ending => read_ending(event.get("response").unwrap_or(event), listen),
            Step::Error => {
                let error = event
                    .get("response")
                    .and_then(|response| response.get("error"));
                listen(Event::Error(&error.unwrap_or(event).raw_text()));
                return Frame::of(FrameKind::Other);
            }
            _ if is_about_call(event, step) => listen(Event::Call(self.piece(event, step))),
            _ => {}
        }
        Frame {
            kind: FrameKind::Chunk,
            is_opening: step == Step::Opening,
        }
    }

    fn piece<'e>(&mut self, event: Json<'e>, step: Step) -> Piece<'e> {
        let known = if step == Step::ItemAdded {
            None
        } else {
            self.roster.find(event)
        };
        let number = known.unwrap_or_else(|| {
            self.roster.enter(event, self.has_arguments.len());
            self.has_arguments.push(false);
            self.has_arguments.len() - 1
        });
        let call = event.get("item").unwrap_or(event);
        // The whole arguments count only where no piece of them has come, as with LM Studio.
        let arguments = match step {
            Step::Arguments => event.text_at("delta").escaped(),
            Step::ItemDone | Step::ArgumentsDone if !self.has_arguments[number] => {
                call.text_at("arguments").escaped()
            }
            _ => &[],
        };
        self.has_arguments[number] |= !arguments.is_empty();
        let opening = if known.is_none() {
            opening_of(call)
        } else {
            Piece::default()
        };
        Piece {
            index: Some(number as u64),
            arguments: arguments.into(),
            ..opening
        }
    }
}

fn read_ending(response: Json, listen: &mut dyn FnMut(Event)) {
    let tokens = response
        .get("usage")
        .and_then(|usage| serde_json::from_slice(usage.raw()).ok());
    listen(Event::Usage(Usage {
        tokens,
        ..Usage::default()
    }));
    let mut finish = Finish::Stop;
    if response.text_at("status").is("incomplete") {
        let reason = response
            .get("incomplete_details")
            .map(|details| details.text_at("reason").decode());
        finish = match reason.as_deref() {
            None | Some("" | "max_output_tokens") => Finish::OutOfTokens,
            Some(other) => Finish::Other(other.to_owned()),
        };
    }
    listen(Event::Finish(finish));
    listen(Event::Done);
}

pub(super) fn whole(body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
    let text = json::lossy(body);
    let Ok(response) = Document::parse(text.as_bytes(), &RESPONSE) else {
        return false;
    };
    let response = response.root();
    if response.get("error").is_some() {
        listen(Event::Error(&text));
        return false;
    }
    for item in response.items("output") {
        read_item(item, listen);
    }
    read_ending(response, listen);
    response.get("output").is_some()
}

fn read_item(item: Json, listen: &mut dyn FnMut(Event)) {
    match item.text_at("type").escaped() {
        b"message" => {
            for part in item.items("content") {
                let text = part
                    .get("text")
                    .or(part.get("refusal"))
                    .and_then(Json::text);
                listen(Event::Text(&text.unwrap_or_default().decode()));
            }
        }
        b"reasoning" => {
            for (list, field) in [
                ("content", ThoughtField::ReasoningText),
                ("summary", ThoughtField::Summary),
            ] {
                for part in item.items(list) {
                    listen(Event::Thought(field, &part.text_at("text").decode()));
                }
            }
        }
        _ if is_call(item) => listen(Event::Call(Piece {
            arguments: item.text_at("arguments").escaped().into(),
            is_whole: true,
            ..opening_of(item)
        })),
        _ => {}
    }
}
