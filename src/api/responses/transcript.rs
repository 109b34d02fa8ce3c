//! The items of the one response that the client sees, and the numbered events that tell it of them.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{message_item, new_id, text_part};
use crate::{
    api::{
        Framing,
        writing::{in_pieces, on_one_line},
    },
    wire::{
        frames::MAX_EVENT,
        json::{Json, quote},
    },
};

/// What a run of text is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Flow {
    Message,
    Progress,
}

impl Flow {
    /// The member of an item that lists its parts.
    fn list_name(self) -> &'static str {
        match self {
            Self::Message => "content",
            Self::Progress => "summary",
        }
    }

    /// The member of an event that says which of those parts it is about.
    fn index_name(self) -> &'static str {
        match self {
            Self::Message => "content_index",
            Self::Progress => "summary_index",
        }
    }
}

/// The item that text is being added to.
struct OpenText {
    flow: Flow,
    index: usize,
    /// Which part of the item the text is.
    part: u64,
    text: String,
    annotations: Vec<Value>,
}

struct Item {
    value: Value,
    is_done: bool,
}

/// An item's index is its place here, whatever the upstream called it. A method that begins with `note` takes in what
/// the client has been told by the upstream, and writes nothing.
pub(super) struct Transcript {
    framing: Framing,
    out: Vec<u8>,
    /// The number of the next event.
    sequence: u64,
    items: Vec<Item>,
    open: Option<OpenText>,
}

impl Transcript {
    pub(super) fn new(framing: Framing) -> Self {
        Self {
            framing,
            out: Vec::new(),
            sequence: 0,
            items: Vec::new(),
            open: None,
        }
    }

    pub(super) fn take(&mut self) -> Bytes {
        std::mem::take(&mut self.out).into()
    }

    pub(super) fn write_raw(&mut self, raw: &[u8]) {
        self.out.extend_from_slice(raw);
    }

    fn write(&mut self, kind: &str, data: &str) {
        if self.framing == Framing::Stream {
            for piece in ["event: ", kind, "\ndata: ", data, "\n\n"] {
                self.write_raw(piece.as_bytes());
            }
        }
        self.sequence += 1;
    }

    /// Writes an event of our own.
    pub(super) fn event(&mut self, kind: &str, mut members: Value) {
        members["type"] = kind.into();
        members["sequence_number"] = self.sequence.into();
        self.write(kind, &members.to_string());
    }

    /// Writes an event of the upstream's with our numbers. `index` is that of the item that it is about.
    pub(super) fn relay(&mut self, event: Json, index: Option<usize>) {
        let sequence = self.sequence.to_string();
        let place = index.map(|index| index.to_string());
        let kind = on_one_line(&event.text_at("type").decode());
        let mut changes = vec![("sequence_number", Some(sequence.as_str()))];
        changes.extend(place.as_deref().map(|place| ("output_index", Some(place))));
        if kind.contains("reasoning_text") && event.get("content_index").is_none() {
            changes.push(("content_index", Some("0")));
        }
        self.write(&kind, &on_one_line(&event.with(&changes)));
    }

    pub(super) fn note_event(&mut self, event: Json) {
        self.sequence = event
            .number_at("sequence_number")
            .unwrap_or(self.sequence)
            .saturating_add(1);
    }

    /// Returns the item's index.
    pub(super) fn note_added(&mut self, value: Value) -> usize {
        self.items.push(Item {
            value,
            is_done: false,
        });
        self.items.len() - 1
    }

    pub(super) fn note_done(&mut self, index: usize, value: Value) {
        self.open.take_if(|open| open.index == index);
        self.items[index] = Item {
            value,
            is_done: true,
        };
    }

    /// Notes more text in a part of the upstream's message at `index`, so that text of ours can continue that part.
    pub(super) fn note_text(&mut self, index: usize, part: u64, text: &str) {
        if self.open.as_ref().is_none_or(|open| open.index != index) {
            self.note_text_done();
        }
        let open = self.open.get_or_insert(OpenText {
            flow: Flow::Message,
            index,
            part,
            text: String::new(),
            annotations: Vec::new(),
        });
        // An endless stream must not cost more and more memory.
        if open.text.len() < MAX_EVENT {
            open.text += text;
        }
    }

    pub(super) fn note_text_done(&mut self) {
        if let Some(open) = self.open.take() {
            self.store_part(&open);
        }
    }

    pub(super) fn is_message(&self, index: usize) -> bool {
        self.items[index].value["type"] == "message"
    }

    /// Whether the item at `index` is unfinished, and `value` could be its finished form.
    pub(super) fn is_awaiting(&self, index: usize, value: &Value) -> bool {
        let item = &self.items[index];
        !item.is_done && item.value["type"] == value["type"]
    }

    /// Adds an item that is not done yet, and returns its index.
    pub(super) fn add(&mut self, value: Value) -> usize {
        self.close_text();
        self.event(
            "response.output_item.added",
            json!({"output_index": self.items.len(), "item": value}),
        );
        self.note_added(value)
    }

    pub(super) fn finish(&mut self, index: usize, mut value: Value) {
        // An item keeps the id that the client first heard.
        if value.is_object()
            && let Some(id) = self.items[index].value.get("id")
        {
            value["id"] = id.clone();
        }
        self.event(
            "response.output_item.done",
            json!({"output_index": index, "item": value}),
        );
        self.note_done(index, value);
    }

    /// Adds an item that has come whole.
    pub(super) fn add_whole(&mut self, value: Value) {
        let index = self.add(value.clone());
        self.finish(index, value);
    }

    /// Adds text to the open item of this flow, or to a new one. `id` is for a new one, which otherwise gets one of ours.
    pub(super) fn text(&mut self, flow: Flow, text: &str, id: Option<&str>) {
        if text.is_empty() {
            return;
        }
        let mut open = self
            .open
            .take_if(|open| open.flow == flow)
            .unwrap_or_else(|| self.begin_text(flow, id));
        let (kind, more) = match flow {
            Flow::Message => ("response.output_text.delta", r#","logprobs":[]"#),
            Flow::Progress => ("response.reasoning_summary_text.delta", ""),
        };
        let index_name = flow.index_name();
        for piece in in_pieces(text) {
            // This is written for every token, so it does without a tree of values.
            let data = format!(
                r#"{{"type":"{kind}","sequence_number":{},"item_id":{},"output_index":{},"{index_name}":{},"delta":{}{more}}}"#,
                self.sequence,
                self.items[open.index].value["id"],
                open.index,
                open.part,
                quote(piece)
            );
            self.write(kind, &data);
        }
        if self.framing == Framing::Whole || open.text.len() < MAX_EVENT {
            open.text += text;
        }
        self.open = Some(open);
    }

    /// How many characters the open message has.
    pub(super) fn characters(&self) -> usize {
        self.open
            .as_ref()
            .filter(|open| open.flow == Flow::Message)
            .map_or(0, |open| open.text.chars().count())
    }

    /// Adds a citation to the open message, and returns the members of the event that tells of it.
    pub(super) fn note_annotation(&mut self, annotation: Value) -> Option<Value> {
        let open = self.open.as_ref()?;
        let mut members = self.about_part(open);
        members["annotation_index"] = open.annotations.len().into();
        members["annotation"] = annotation.clone();
        self.open.as_mut()?.annotations.push(annotation);
        Some(members)
    }

    fn begin_text(&mut self, flow: Flow, id: Option<&str>) -> OpenText {
        let (item, kind) = match flow {
            Flow::Message => {
                let mut item =
                    message_item(&id.map_or_else(|| new_id("msg"), str::to_owned), json!([]));
                item["status"] = "in_progress".into();
                (item, "response.content_part.added")
            }
            Flow::Progress => (
                json!({"type": "reasoning", "id": new_id("rs"), "summary": []}),
                "response.reasoning_summary_part.added",
            ),
        };
        let open = OpenText {
            flow,
            index: self.add(item),
            part: 0,
            text: String::new(),
            annotations: Vec::new(),
        };
        let mut members = self.about_part(&open);
        members["part"] = open.as_part();
        self.event(kind, members);
        open
    }

    /// The members by which an event names the open part.
    fn about_part(&self, open: &OpenText) -> Value {
        let mut members =
            json!({"item_id": self.items[open.index].value["id"], "output_index": open.index});
        members[open.flow.index_name()] = open.part.into();
        members
    }

    fn store_part(&mut self, open: &OpenText) {
        let list = open.flow.list_name();
        if let Some(Value::Array(parts)) = self.items[open.index].value.get_mut(list) {
            parts.push(open.as_part());
        }
    }

    fn close_text(&mut self) {
        let Some(open) = self.open.take() else { return };
        let mut with_text = self.about_part(&open);
        let mut with_part = with_text.clone();
        with_text["text"] = open.text.as_str().into();
        with_part["part"] = open.as_part();
        if open.flow == Flow::Message {
            with_text["logprobs"] = json!([]);
            self.event("response.output_text.done", with_text);
            self.event("response.content_part.done", with_part);
        } else {
            self.event("response.reasoning_summary_text.done", with_text);
            self.event("response.reasoning_summary_part.done", with_part);
        }
        self.store_part(&open);
        self.finish_as_it_is(open.index);
    }

    fn finish_as_it_is(&mut self, index: usize) {
        let mut value = self.items[index].value.clone();
        let is_message = self.is_message(index);
        if let Some(status) = value.get_mut("status") {
            *status = if is_message {
                "completed"
            } else {
                "incomplete"
            }
            .into();
        }
        self.finish(index, value);
    }

    /// Ends every item that is not done, and returns the response's output.
    pub(super) fn close(&mut self) -> Vec<Value> {
        if self.framing == Framing::Whole
            && let Some(open) = &mut self.open
        {
            open.text.truncate(open.text.trim_end().len());
        }
        self.close_text();
        for index in 0..self.items.len() {
            if !self.items[index].is_done {
                self.finish_as_it_is(index);
            }
        }
        self.items.iter().map(|item| item.value.clone()).collect()
    }
}

impl OpenText {
    fn as_part(&self) -> Value {
        match self.flow {
            Flow::Message => {
                let mut part = text_part(&self.text);
                part["annotations"] = self.annotations.as_slice().into();
                part
            }
            Flow::Progress => json!({"type": "summary_text", "text": self.text}),
        }
    }
}
