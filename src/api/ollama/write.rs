//! Writes an answer: the upstream's lines and ours, or one body with all that they would have said.

use std::time::SystemTime;

use bytes::Bytes;
use serde_json::{Value, json};

use super::{FIGURES, LINE, plain_error, write_calls};
use crate::{
    api::{
        Close, EndedBy, Finish, Frame, Framing, Keep, Reasoning, ToolCall, Writer,
        writing::{array_if_any, in_pieces},
    },
    wire::json::{self, Document, Json, quote},
};

pub(super) struct LineWriter {
    framing: Framing,
    model: String,
    out: Vec<u8>,
    /// These three go into the last line. They stay empty in a stream, which has sent them in earlier lines.
    text: String,
    thinking: String,
    calls: Vec<ToolCall>,
}

impl LineWriter {
    pub(super) fn new(model: &str, framing: Framing) -> Self {
        Self {
            framing,
            model: model.to_owned(),
            out: Vec::new(),
            text: String::new(),
            thinking: String::new(),
            calls: Vec::new(),
        }
    }

    fn line(&mut self, line: &str) {
        self.out.extend_from_slice(line.as_bytes());
        self.out.push(b'\n');
    }

    fn envelope(&self, message: Value) -> Value {
        let now = humantime::format_rfc3339_nanos(SystemTime::now()).to_string();
        json!({"model": self.model, "created_at": now, "message": message, "done": false})
    }

    /// Writes a line whose message has this one member.
    fn say(&mut self, member: &str, value: Value) {
        let mut message = json!({"role": "assistant", "content": ""});
        message[member] = value;
        self.line(&self.envelope(message).to_string());
    }

    fn last_line(&self, close: &Close) -> Value {
        let mut message = json!({"role": "assistant", "content": self.text.trim_end()});
        if !self.thinking.is_empty() {
            message["thinking"] = self.thinking.as_str().into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = write_calls(&self.calls);
        }
        let mut line = self.envelope(message);
        line["done"] = true.into();
        line["done_reason"] = match &close.outcome {
            Ok(Finish::OutOfTokens) => "length",
            Ok(Finish::Other(reason)) => reason,
            Ok(Finish::Stop | Finish::Calls) | Err(_) => "stop",
        }
        .into();
        for name in FIGURES {
            let figure = close
                .usage
                .tokens
                .as_ref()
                .and_then(|figures| figures[name].as_u64());
            line[name] = figure.unwrap_or_default().into();
        }
        if let Some((key, pictures)) = close.pictures_member() {
            line[key] = pictures;
        }
        line
    }
}

/// What is kept of a line's message, and whether that says anything.
fn fit_message(message: Json, keep: &Keep) -> (String, bool) {
    let numbered = message
        .items("tool_calls")
        .zip(&keep.call_numbers)
        .filter_map(|(call, number)| {
            let index = (*number)?.to_string();
            let function = call.get("function")?.with(&[("index", Some(&index))]);
            Some(call.with(&[("function", Some(&function))]))
        });
    let calls: Vec<String> = numbered.collect();
    let list = array_if_any(&calls);
    let text = keep.text.as_deref().map(quote);
    let mut changes = vec![("tool_calls", list.as_deref())];
    changes.extend(text.as_deref().map(|text| ("content", Some(text))));
    let has_text = keep
        .text
        .as_ref()
        .map_or(!message.text_at("content").is_empty(), |text| {
            !text.is_empty()
        });
    let has_more = ["thinking", "images"]
        .into_iter()
        .any(|name| message.get(name).is_some_and(|more| !more.is_blank()));
    (
        message.with(&changes),
        has_text || has_more || !calls.is_empty(),
    )
}

impl Writer for LineWriter {
    fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }

    fn pass(&mut self, raw: &[u8], _frame: Frame) {
        self.out.extend_from_slice(raw);
    }

    fn rewrite(&mut self, raw: &[u8], keep: &Keep, ended_by: EndedBy) {
        let text = json::lossy(raw);
        let Ok(line) = Document::parse(text.as_bytes(), &LINE) else {
            return;
        };
        let line = line.root();
        let (message, says_something) = match line.get("message") {
            Some(message) => fit_message(message, keep),
            None => (
                json!({"role": "assistant", "content": ""}).to_string(),
                false,
            ),
        };
        let mut changes = vec![("message", Some(message.as_str()))];
        if ended_by == EndedBy::Us {
            changes.extend([("done", Some("false")), ("done_reason", None)]);
            changes.extend(FIGURES.map(|name| (name, None)));
        }
        if says_something || ended_by == EndedBy::Upstream {
            self.line(&line.with(&changes));
        }
    }

    fn text(&mut self, text: &str) {
        match self.framing {
            Framing::Stream => in_pieces(text).for_each(|piece| self.say("content", piece.into())),
            Framing::Whole => self.text += text,
        }
    }

    fn reasoning(&mut self, reasoning: &Reasoning) {
        let thought = reasoning.text();
        match self.framing {
            Framing::Stream => {
                in_pieces(thought).for_each(|piece| self.say("thinking", piece.into()))
            }
            Framing::Whole if self.thinking.is_empty() || thought.is_empty() => {
                self.thinking += thought
            }
            Framing::Whole => self.thinking.extend(["\n", thought]),
        }
    }

    fn calls(&mut self, calls: &[ToolCall]) {
        match self.framing {
            Framing::Stream if calls.is_empty() => {}
            Framing::Stream => self.say("tool_calls", write_calls(calls)),
            Framing::Whole => self.calls.extend_from_slice(calls),
        }
    }

    fn progress(&mut self, line: &str) {
        self.say("thinking", line.into());
    }

    fn end(mut self: Box<Self>, close: Close) -> Bytes {
        let mut last = self.last_line(&close);
        match (&close.outcome, self.framing) {
            (Ok(_), _) => {}
            (Err(error), Framing::Stream) => last = plain_error(error),
            (Err(error), Framing::Whole) => last["error"] = plain_error(error)["error"].take(),
        }
        self.line(&last.to_string());
        self.take()
    }
}
