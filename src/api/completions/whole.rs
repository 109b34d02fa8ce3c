//! Writes an answer that is not streamed.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{ANSWER, choices_with_first, new_id, write_call, write_finish, write_usage};
use crate::{
    api::{self, Close, Finish, Reasoning, ToolCall, Writer},
    wire::json::{self, Document, quote},
};

/// Gathers the answer's rounds, and writes them into the body of the last.
#[derive(Default)]
pub(super) struct WholeWriter {
    model: String,
    text: String,
    reasoning: Reasoning,
    calls: Vec<Value>,
    /// The upstream's latest body, whose other fields are kept.
    latest: Bytes,
}

impl WholeWriter {
    pub(super) fn new(model: &str) -> Self {
        Self {
            model: model.to_owned(),
            ..Self::default()
        }
    }

    /// None when `body` is no completion.
    fn write_into(&self, body: &str, finish: &Finish, extras: &[(&str, String)]) -> Option<String> {
        let document = Document::parse(body, &ANSWER).ok()?;
        let root = document.root();
        let choice = root.items("choices").next()?;

        let content = quote(self.text.trim_end());
        let calls = json!(self.calls).to_string();
        let reasoning: Vec<_> = self
            .reasoning
            .0
            .iter()
            .map(|(field, value)| (field.as_str(), value.to_string()))
            .collect();
        let mut fields = vec![
            ("content", Some(content.as_str())),
            (
                "tool_calls",
                if self.calls.is_empty() {
                    None
                } else {
                    Some(calls.as_str())
                },
            ),
        ];
        fields.extend(
            reasoning
                .iter()
                .map(|(field, value)| (*field, Some(value.as_str()))),
        );
        let message = choice.get("message")?.with(&fields);

        let first = choice.with(&[
            ("message", Some(&message)),
            ("finish_reason", Some(&quote(write_finish(finish)))),
        ]);
        let choices = choices_with_first(root, first);
        let mut changes = vec![("choices", Some(choices.as_str()))];
        changes.extend(
            extras
                .iter()
                .map(|(key, value)| (*key, Some(value.as_str()))),
        );
        Some(root.with(&changes))
    }
}

impl Writer for WholeWriter {
    fn keep_body(&mut self, body: Bytes) {
        self.latest = body;
    }

    fn text(&mut self, text: &str) {
        self.text.push_str(text);
    }

    fn reasoning(&mut self, reasoning: &Reasoning) {
        self.reasoning.append(reasoning);
    }

    fn calls(&mut self, calls: &[ToolCall]) {
        self.calls.extend(calls.iter().map(write_call));
    }

    /// An error stands beside the choices.
    fn end(self: Box<Self>, close: Close) -> Bytes {
        let mut extras: Vec<(&str, Value)> = write_usage(&close);
        extras.extend(close.pictures_member());
        let finish = match &close.outcome {
            Ok(finish) => finish,
            Err(error) => {
                let members = error.as_object().into_iter().flatten();
                extras.extend(members.map(|(key, value)| (key.as_str(), value.clone())));
                &Finish::Stop
            }
        };
        let extras: Vec<(&str, String)> = extras
            .iter()
            .map(|(key, value)| (*key, value.to_string()))
            .collect();
        let body = self.write_into(&json::lossy(&self.latest), finish, &extras).or_else(|| {
            let choices = json!([{"index": 0, "message": {"role": "assistant"}}]);
            let bare = json!({"id": new_id(), "object": "chat.completion", "created": api::now(), "model": self.model, "choices": choices});
            self.write_into(&bare.to_string(), finish, &extras)
        });
        body.unwrap_or_default().into()
    }
}
