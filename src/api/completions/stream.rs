//! Writes a streamed answer: the upstream's frames, and chunks of our own that fit in with them.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{ANSWER, Frame, FrameKind, Usage, first_choice, new_id, write_call, write_finish};
use crate::{
    api::{self, Activity, EndedBy, Finish, Keep, Reasoning, ToolCall},
    wire::{
        json::{self, Document, Json, quote},
        sse,
    },
};

/// Text goes out in events of this size. aiohttp, and with it Open WebUI, fails on a long line.
const EVENT_TEXT: usize = 16 * 1024;

/// SDKs need one id and one role in a stream, so this remembers the first of each that went out.
pub struct StreamWriter {
    /// Handed over whole each time: a new buffer is warm in the cache, and one for each stream would not be.
    out: Vec<u8>,
    id: Option<Value>,
    model: Value,
    has_role: bool,
    attachments: usize,
}

impl StreamWriter {
    pub fn new(model: &str) -> Self {
        Self {
            out: Vec::new(),
            id: None,
            model: model.into(),
            has_role: false,
            attachments: 0,
        }
    }

    /// What has been written since this was last called.
    pub fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }

    /// Whether the client has been told who speaks, which must not happen twice.
    pub fn has_role(&self) -> bool {
        self.has_role
    }

    /// Writes a frame as it came.
    pub fn pass(&mut self, raw: &[u8], frame: Frame) {
        self.out.extend_from_slice(raw);
        self.has_role |= frame.has_role;
        if self.id.is_none() && frame.kind == FrameKind::Chunk {
            with_chunk(raw, |chunk| self.adopt_identity(chunk));
        }
    }

    fn adopt_identity(&mut self, chunk: Json) {
        let value = |key| {
            serde_json::from_slice(chunk.get(key).filter(|value| !value.is_blank())?.raw()).ok()
        };
        if self.id.is_none() {
            self.id = value("id");
            self.model = value("model").unwrap_or_else(|| self.model.take());
        }
    }

    /// Writes what is to be kept of a chunk, if that is anything.
    pub fn rewrite(&mut self, raw: &[u8], keep: &Keep, ended_by: EndedBy) {
        with_chunk(raw, |chunk| {
            self.adopt_identity(chunk);
            let choice = first_choice(chunk);
            let rewritten = match choice.zip(choice.and_then(|choice| choice.get("delta"))) {
                Some((choice, delta)) => self
                    .fit_delta(delta, keep, ended_by)
                    .map(|delta| self.fit_chunk(chunk, choice, &delta, ended_by)),
                None if ended_by == EndedBy::Upstream => Some(chunk.raw_text().into_owned()),
                None => None,
            };
            if let Some(rewritten) = rewritten {
                // Between JSON's tokens a line break means nothing, and in an event it would.
                self.event(&rewritten.replace(['\n', '\r'], " "));
            }
        });
    }

    /// None when nothing is left that the client needs.
    fn fit_delta(&mut self, delta: Json, keep: &Keep, ended_by: EndedBy) -> Option<String> {
        let pieces = delta.items("tool_calls").zip(&keep.call_numbers);
        let pieces: Vec<String> = pieces
            .filter_map(|(piece, number)| {
                Some(piece.with(&[("index", Some(&(*number)?.to_string()))]))
            })
            .collect();
        let calls = format!("[{}]", pieces.join(","));
        let text = keep
            .text
            .as_deref()
            .filter(|text| !text.is_empty())
            .map(quote);
        let mut changes = vec![(
            "tool_calls",
            if pieces.is_empty() {
                None
            } else {
                Some(calls.as_str())
            },
        )];
        if self.has_role {
            changes.push(("role", None));
        }
        if keep.text.is_some() {
            changes.push(("content", text.as_deref()));
        }
        let is_unchanged = |member: &Json| changes.iter().all(|(key, _)| !member.has_key(key));
        let says_more = delta
            .children()
            .filter(is_unchanged)
            .any(|member| !member.is_blank());
        if ended_by == EndedBy::Us && pieces.is_empty() && text.is_none() && !says_more {
            return None;
        }
        self.has_role |= delta.get("role").is_some();
        Some(delta.with(&changes))
    }

    fn fit_chunk(&self, chunk: Json, choice: Json, delta: &str, ended_by: EndedBy) -> String {
        let mut in_choice = vec![("delta", Some(delta)), ("index", Some("0"))];
        let mut in_chunk = Vec::new();
        if ended_by == EndedBy::Us {
            in_choice.push(("finish_reason", Some("null")));
            in_chunk.push(("usage", None));
        }
        let others = chunk
            .items("choices")
            .skip(1)
            .map(|other| other.raw_text().into_owned());
        let choices: Vec<String> = [choice.with(&in_choice)]
            .into_iter()
            .chain(others)
            .collect();
        let choices = format!("[{}]", choices.join(","));
        let id = self.id.as_ref().map(Value::to_string);
        in_chunk.push(("choices", Some(choices.as_str())));
        in_chunk.extend(id.as_deref().map(|id| ("id", Some(id))));
        chunk.with(&in_chunk)
    }

    fn event(&mut self, data: &str) {
        for piece in ["data: ", data, "\n\n"] {
            self.out.extend_from_slice(piece.as_bytes());
        }
    }

    fn envelope(&mut self, choices: Value) -> Value {
        let id = self.id.get_or_insert_with(new_id);
        json!({"id": id, "object": "chat.completion.chunk", "created": api::now(), "model": self.model, "choices": choices})
    }

    fn chunk(&mut self, mut delta: Value, finish: Option<&str>) -> Value {
        if !std::mem::replace(&mut self.has_role, true) {
            delta["role"] = "assistant".into();
        }
        self.envelope(json!([{"index": 0, "delta": delta, "finish_reason": finish}]))
    }

    fn delta(&mut self, delta: Value) {
        let chunk = self.chunk(delta, None);
        self.event(&chunk.to_string());
    }

    /// Writes text of any length.
    pub fn text(&mut self, mut text: &str) {
        while !text.is_empty() {
            let (now, later) = text.split_at(text.floor_char_boundary(EVENT_TEXT));
            self.delta(json!({"content": now}));
            text = later;
        }
    }

    /// Reasoning of our own.
    pub fn thought(&mut self, text: &str) {
        self.delta(json!({"reasoning_content": text}));
    }

    /// Writes Open WebUI's status line, which stands above the answer.
    pub fn status(&mut self, line: &str, activity: Activity) {
        let is_over = activity == Activity::Over;
        let mut chunk = self.chunk(json!({}), None);
        chunk["event"] = json!({"type": "status", "data": {"description": line, "done": is_over, "hidden": is_over}});
        self.event(&chunk.to_string());
    }

    /// Writes reasoning that was not passed on as it came.
    pub fn reasoning(&mut self, reasoning: &Reasoning) {
        if !reasoning.is_empty() {
            self.delta(Value::Object(reasoning.0.clone()));
        }
    }

    /// Writes whole calls to the client's tools.
    pub fn calls(&mut self, calls: &[ToolCall]) {
        for (index, call) in calls.iter().enumerate() {
            let mut call = write_call(call);
            call["index"] = index.into();
            self.delta(json!({"tool_calls": [call]}));
        }
    }

    /// Writes a picture beside the text, as Open WebUI takes it.
    pub fn attach(&mut self, data_url: &str) {
        self.delta(
            json!({"images": [{"index": self.attachments, "type": "image_url", "image_url": {"url": data_url}}]}),
        );
        self.attachments += 1;
    }

    /// Ends the stream with an error, in place of a finish reason.
    pub fn error(&mut self, error: &Value) {
        self.event(&error.to_string());
    }

    /// Writes the finish reason, the usage and the end mark.
    pub fn finish(&mut self, finish: &Finish, usage: Usage) {
        let mut last = self.chunk(json!({}), Some(write_finish(finish)));
        if usage.is_apart && usage.tokens.is_some() {
            self.event(&last.to_string());
            last = self.envelope(json!([]));
        }
        for (key, value) in usage.into_fields() {
            last[key] = value;
        }
        self.event(&last.to_string());
        self.event("[DONE]");
    }
}

fn with_chunk(raw: &[u8], work: impl FnOnce(Json)) {
    if let sse::Event::Data(data) = sse::Event::read(&json::lossy(raw))
        && let Ok(chunk) = Document::parse(data.as_bytes(), &ANSWER)
    {
        work(chunk.root());
    }
}
