//! The one answer that the client sees, however many rounds went into it: events for a stream, or else one body.

use bytes::{Bytes, BytesMut};
use serde_json::{Map, Value, json};

use super::markup;
use crate::{
    openai::{
        self,
        calls::ToolCall,
        json::{self, Json, quote},
    },
    wire::sse,
    wording::user::PROGRESS,
};

/// Text goes out in events of this size. aiohttp, and with it Open WebUI, fails on a long line.
const EVENT_TEXT: usize = 16 * 1024;

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Touch {
    /// Every byte so far is the upstream's.
    #[default]
    None,
    /// We have added something, so the upstream's events must fit in with ours.
    Added,
    /// The ending is ours to write too: the finish reason, the usage and `[DONE]`.
    Ours,
}

#[derive(Default)]
pub struct Answer {
    pub streamed: bool,
    shows_progress: bool,
    pub touch: Touch,
    pub role_sent: bool,
    /// Whether the reasoning so far stops in the middle of a line.
    pub mid_thought: bool,
    /// Raw JSON, from the first chunk that had them.
    pub id: String,
    model: String,
    /// What must come before a block of ours.
    gap: String,
    out: BytesMut,
    usage: Option<Value>,
    /// Whether usage goes in a last chunk of its own. Clients that did not ask for that may trip over it.
    pub usage_apart: bool,
    pub timings: Option<String>,
    attached: usize,
    whole: Whole,
}

/// An answer that is not streamed, so far.
#[derive(Default)]
struct Whole {
    content: String,
    reasoning: Map<String, Value>,
    calls: Vec<Value>,
    /// The upstream's latest body, whose other fields are kept.
    body: Bytes,
}

impl Answer {
    pub fn new(streamed: bool, shows_progress: bool, model: &str) -> Self {
        Self { streamed, shows_progress, model: quote(model), ..Self::default() }
    }

    pub fn take(&mut self) -> Bytes {
        self.out.split().freeze()
    }

    pub fn raise(&mut self, touch: Touch) {
        self.touch = self.touch.max(touch);
    }

    pub fn adopt_identity(&mut self, chunk: &Json) {
        if self.id.is_empty()
            && let Some(id) = chunk.get("id").filter(|id| id.raw != "\"\"")
        {
            id.raw.clone_into(&mut self.id);
            chunk.get("model").into_iter().for_each(|model| model.raw.clone_into(&mut self.model));
        }
    }

    pub fn pass(&mut self, event: &[u8]) {
        self.out.extend_from_slice(event);
    }

    pub fn event(&mut self, data: &str) {
        ["data: ", data, "\n\n"].iter().for_each(|piece| self.pass(piece.as_bytes()));
    }

    fn envelope(&mut self, object: &str, choices: &str, more: &[(&str, &str)]) -> String {
        if self.id.is_empty() {
            self.id = quote(&format!("chatcmpl-{}", uuid::Uuid::new_v4().simple()));
        }
        let (object, created) = (quote(object), openai::now().to_string());
        let members = [
            ("id", &*self.id),
            ("object", &object),
            ("created", &created),
            ("model", &self.model),
            ("choices", choices),
        ];
        json::object(members.iter().chain(more).copied())
    }

    fn chunk(&mut self, mut delta: Value, finish: Option<&str>, more: &[(&str, &str)]) {
        self.raise(Touch::Added);
        if !std::mem::replace(&mut self.role_sent, true) {
            delta["role"] = "assistant".into();
        }
        let choices = json!([{"index": 0, "delta": delta, "finish_reason": finish}]).to_string();
        let chunk = self.envelope("chat.completion.chunk", &choices, more);
        self.event(&chunk);
    }

    fn write(&mut self, mut text: &str) {
        if !self.streamed {
            self.raise(Touch::Added);
            return self.whole.content.push_str(text);
        }
        while !text.is_empty() {
            let (now, later) = text.split_at(text.floor_char_boundary(EVENT_TEXT));
            self.chunk(json!({"content": now}), None, &[]);
            text = later;
        }
    }

    /// Notes text of the model's that has gone out as it came.
    pub fn follow(&mut self, text: &str) {
        if !text.is_empty() {
            self.gap = markup::gap_after(text);
        }
    }

    /// Text of the model's that was not passed on as it came.
    pub fn text(&mut self, text: &str) {
        self.write(text);
        self.follow(text);
    }

    /// A picture or a note, in a paragraph of its own.
    pub fn block(&mut self, markdown: &str) {
        let gap = std::mem::take(&mut self.gap);
        self.write(&[&gap, markdown, "\n\n"].concat());
    }

    pub fn attach(&mut self, data_url: &str) {
        self.chunk(
            json!({"images": [{"index": self.attached, "type": "image_url", "image_url": {"url": data_url}}]}),
            None,
            &[],
        );
        self.attached += 1;
    }

    pub fn progress(&mut self, line: &str) {
        if self.streamed && self.shows_progress {
            let start = if std::mem::take(&mut self.mid_thought) { "\n" } else { "" };
            self.chunk(json!({"reasoning_content": format!("{start}{PROGRESS}{line}\n")}), None, &[]);
        }
    }

    /// Reasoning that was not passed on as it came.
    pub fn reasoning(&mut self, fields: &Map<String, Value>) {
        if self.streamed && !fields.is_empty() {
            self.mid_thought = true;
            return self.chunk(Value::Object(fields.clone()), None, &[]);
        }
        for (field, more) in fields {
            match (self.whole.reasoning.get_mut(field), more) {
                (Some(Value::String(text)), Value::String(more)) => text.extend(["\n", more]),
                (Some(Value::Array(items)), Value::Array(more)) => items.extend(more.iter().cloned()),
                _ => drop(self.whole.reasoning.insert(field.clone(), more.clone())),
            }
        }
    }

    /// Calls of the client's that were not passed on as they came.
    pub fn calls(&mut self, calls: &[ToolCall]) {
        for (index, mut call) in calls.iter().map(ToolCall::to_json).enumerate() {
            if self.streamed {
                call["index"] = index.into();
                self.chunk(json!({"tool_calls": [call]}), None, &[]);
            } else {
                self.whole.calls.push(call);
            }
        }
    }

    pub fn keep_body(&mut self, body: Bytes) {
        self.whole.body = body;
    }

    pub fn add_usage(&mut self, usage: Value) {
        add(self.usage.get_or_insert_default(), usage);
    }

    /// Writes the ending. For an answer that is not streamed, [`Self::take`] then gives all of it.
    pub fn finish(&mut self, reason: &str) {
        let (usage, timings) = (self.usage.take().map(|usage| usage.to_string()), self.timings.take());
        let totals = [("usage", usage.as_deref()), ("timings", timings.as_deref())];
        let totals: Vec<_> = totals.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        if !self.streamed {
            let body = self.whole_body(reason, &totals);
            return self.pass(body.as_bytes());
        }
        if self.usage_apart && usage.is_some() {
            self.chunk(json!({}), Some(reason), &[]);
            let last = self.envelope("chat.completion.chunk", "[]", &totals);
            self.event(&last);
        } else {
            self.chunk(json!({}), Some(reason), &totals);
        }
        self.pass(sse::DONE);
    }

    fn whole_body(&mut self, reason: &str, totals: &[(&str, &str)]) -> String {
        let Whole { content, reasoning, calls, body } = std::mem::take(&mut self.whole);
        let bare = self.envelope("chat.completion", r#"[{"index":0,"message":{"role":"assistant"}}]"#, &[]);
        let latest = json::lossy(&body);
        let has_message =
            |root: &Json| root.items("choices").first().is_some_and(|choice| choice.get("message").is_some());
        let Some(root) = [&*latest, &bare].into_iter().filter_map(|text| Json::parse(text).ok()).find(has_message)
        else {
            return bare;
        };

        let (content, calls) =
            (quote(content.trim_end()), (!calls.is_empty()).then(|| Value::Array(calls).to_string()));
        let reasoning: Vec<_> = reasoning.iter().map(|(field, value)| (field.as_str(), value.to_string())).collect();
        let mut fields = vec![("content", Some(content.as_str())), ("tool_calls", calls.as_deref())];
        fields.extend(reasoning.iter().map(|(field, value)| (*field, Some(value.as_str()))));
        let rewrite = |(place, choice): (usize, &Json)| match choice.get("message").filter(|_| place == 0) {
            Some(message) => {
                choice.with(&[("message", Some(&message.with(&fields))), ("finish_reason", Some(&quote(reason)))])
            }
            None => choice.raw.to_owned(),
        };
        let choices = json::array(&root.items("choices").iter().enumerate().map(rewrite).collect::<Vec<_>>());
        let changes: Vec<_> = totals
            .iter()
            .copied()
            .chain([("choices", choices.as_str())])
            .map(|(key, value)| (key, Some(value)))
            .collect();
        root.with(&changes)
    }
}

/// Adds every number in `more` to its like in `sum`.
fn add(sum: &mut Value, more: Value) {
    match (sum, more) {
        (Value::Object(sum), Value::Object(more)) => {
            more.into_iter().for_each(|(key, more)| add(sum.entry(key).or_insert(Value::Null), more))
        }
        (Value::Number(sum), Value::Number(more)) => {
            let whole = sum.as_u64().zip(more.as_u64()).map(|(a, b)| a.saturating_add(b).into());
            *sum = whole.or_else(|| serde_json::Number::from_f64(sum.as_f64()? + more.as_f64()?)).unwrap_or(more);
        }
        (_, Value::Null) => {}
        (sum, more) => *sum = more,
    }
}
