//! Writes a streamed answer: the upstream's frames, and chunks of our own that fit in with them.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    ANSWER, choices_with_first, first_choice, new_id, write_call, write_finish, write_usage,
};
use crate::{
    api::{
        self, Activity, Close, Drawn, EndedBy, Finish, Frame, FrameKind, Keep, Reasoning, ToolCall,
        Writer,
        writing::{array_if_any, in_pieces, on_one_line, with_data},
    },
    wire::json::{Json, quote},
};

/// SDKs need one id and one role in a stream, so this remembers the first of each that went out.
pub(super) struct StreamWriter {
    /// `take` gives this buffer away. A newly allocated one is likely to be in the CPU's cache, unlike one kept per stream.
    out: Vec<u8>,
    id: Option<Value>,
    model: Value,
    has_role: bool,
    attachments: usize,
}

impl StreamWriter {
    pub(super) fn new(model: &str) -> Self {
        Self {
            out: Vec::new(),
            id: None,
            model: model.into(),
            has_role: false,
            attachments: 0,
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

    /// What is kept of a delta. None when nothing is left that the client needs.
    fn fit_delta(&mut self, delta: Json, keep: &Keep, ended_by: EndedBy) -> Option<String> {
        let pieces = delta.items("tool_calls").zip(&keep.call_numbers);
        let pieces: Vec<String> = pieces
            .filter_map(|(piece, number)| {
                Some(piece.with(&[("index", Some(&(*number)?.to_string()))]))
            })
            .collect();
        let calls = array_if_any(&pieces);
        let text = keep
            .text
            .as_deref()
            .filter(|text| !text.is_empty())
            .map(quote);
        let mut changes = vec![("tool_calls", calls.as_deref())];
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

    /// The chunk with `delta` in its first choice, under the stream's one id.
    fn fit_chunk(&self, chunk: Json, choice: Json, delta: &str, ended_by: EndedBy) -> String {
        let mut in_choice = vec![("delta", Some(delta)), ("index", Some("0"))];
        let mut in_chunk = Vec::new();
        if ended_by == EndedBy::Us {
            in_choice.push(("finish_reason", Some("null")));
            in_chunk.push(("usage", None));
        }
        let choices = choices_with_first(chunk, choice.with(&in_choice));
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

    /// Writes the finish reason, the usage and the end mark.
    fn finish(&mut self, finish: &Finish, close: &Close) {
        let mut last = self.chunk(json!({}), Some(write_finish(finish)));
        if let Some((key, pictures)) = close.pictures_member() {
            last[key] = pictures;
        }
        let usage = &close.usage;
        let is_apart = if usage.tokens.is_some() {
            usage.is_apart
        } else {
            usage.is_demanded
        };
        if is_apart {
            self.event(&last.to_string());
            last = self.envelope(json!([]));
        }
        for (key, value) in write_usage(close) {
            last[key] = value;
        }
        self.event(&last.to_string());
        self.event("[DONE]");
    }
}

impl Writer for StreamWriter {
    fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }

    fn has_opened(&self) -> bool {
        self.has_role
    }

    fn pass(&mut self, raw: &[u8], frame: Frame) {
        self.out.extend_from_slice(raw);
        self.has_role |= frame.is_opening;
        if self.id.is_none() && frame.kind == FrameKind::Chunk {
            with_data(raw, &ANSWER, |chunk| self.adopt_identity(chunk));
        }
    }

    fn rewrite(&mut self, raw: &[u8], keep: &Keep, ended_by: EndedBy) {
        with_data(raw, &ANSWER, |chunk| {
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
                self.event(&on_one_line(&rewritten));
            }
        });
    }

    fn text(&mut self, text: &str) {
        for piece in in_pieces(text) {
            self.delta(json!({"content": piece}));
        }
    }

    fn reasoning(&mut self, reasoning: &Reasoning) {
        if !reasoning.is_empty() {
            self.delta(Value::Object(reasoning.0.clone()));
        }
    }

    fn calls(&mut self, calls: &[ToolCall]) {
        for (index, call) in calls.iter().enumerate() {
            let mut call = write_call(call);
            call["index"] = index.into();
            self.delta(json!({"tool_calls": [call]}));
        }
    }

    fn progress(&mut self, line: &str) {
        self.delta(json!({"reasoning_content": line}));
    }

    fn status(&mut self, line: &str, activity: Activity) {
        let is_over = activity == Activity::Over;
        let mut chunk = self.chunk(json!({}), None);
        chunk["event"] = json!({"type": "status", "data": {"description": line, "done": is_over, "hidden": is_over}});
        self.event(&chunk.to_string());
    }

    fn attach(&mut self, _picture: &Drawn, data_url: &str) {
        self.delta(
            json!({"images": [{"index": self.attachments, "type": "image_url", "image_url": {"url": data_url}}]}),
        );
        self.attachments += 1;
    }

    fn end(mut self: Box<Self>, close: Close) -> Bytes {
        match &close.outcome {
            Ok(finish) => self.finish(finish, &close),
            Err(error) => self.event(&error.to_string()),
        }
        self.take()
    }
}
