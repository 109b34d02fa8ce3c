//! Makes one response of the upstream's rounds and of what we add.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::{Map, Value, json};

use super::{
    EVENT, OUR_MARK, call_item,
    decode::{Step, is_about_call},
    envelope::Envelope,
    memory::Memory,
    new_id, reasoning_item,
    roster::Roster,
    transcript::{Flow, Transcript},
};
use crate::{
    api::{
        Close, Drawn, EndedBy, Frame, FrameKind, Framing, Keep, Reasoning, Request, ToolCall,
        Writer,
    },
    wire::{
        json::{self, Document, Json},
        sse,
    },
};

/// How much of the response is of our making, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Hand {
    /// The upstream's frames pass as they are.
    None,
    /// The upstream leaves out the numbers that SDKs need, so its events get them. A call of ours could follow any of
    /// them, and by then an SDK would have given up.
    Numbers,
    /// It is not the response that the upstream holds under its id.
    Content,
}

pub(super) struct ResponseWriter {
    framing: Framing,
    transcript: Transcript,
    envelope: Envelope,
    hand: Hand,
    /// Whether the model may call our tools.
    may_draw: bool,
    has_opened: bool,
    round: RoundState,
}

/// What is known of the upstream's latest response.
#[derive(Default)]
struct RoundState {
    /// The index that the client knows each of its items by.
    roster: Roster,
    /// The id of its latest message, and how many characters ours had before that began.
    message_id: Option<String>,
    message_start: usize,
    /// Its calls and whether it had reasoning, if it came as one body.
    whole_calls: Vec<Value>,
    had_whole_reasoning: bool,
}

fn with_event(raw: &[u8], work: impl FnOnce(Json)) {
    if let sse::Event::Data(data) = sse::Event::read(&json::lossy(raw))
        && let Ok(event) = Document::parse(data.as_bytes(), &EVENT)
    {
        work(event.root());
    }
}

/// The member `key`, if it is an object.
fn object_at(event: Json, key: &str) -> Option<Value> {
    let object: Map<String, Value> = serde_json::from_slice(event.get(key)?.raw()).ok()?;
    Some(object.into())
}

/// llama-server gives a call no id of its own, and SDKs need one.
fn with_id(mut item: Value) -> Value {
    if let (None, Some(call_id)) = (item.get("id"), item.get("call_id")) {
        item["id"] = call_id.clone();
    }
    item
}

impl ResponseWriter {
    pub(super) fn new(request: &Request, framing: Framing, memory: Arc<Memory>) -> Self {
        Self {
            framing,
            transcript: Transcript::new(framing),
            envelope: Envelope::new(request, memory),
            hand: Hand::None,
            may_draw: request.has_room_for_tools(),
            has_opened: false,
            round: RoundState::default(),
        }
    }

    fn open(&mut self) {
        if !std::mem::replace(&mut self.has_opened, true) {
            let response = self.envelope.opening();
            self.transcript
                .event("response.created", json!({"response": response}));
            self.transcript
                .event("response.in_progress", json!({"response": response}));
        }
    }

    /// The transcript, for something of our own.
    fn ours(&mut self) -> &mut Transcript {
        self.hand = Hand::Content;
        self.open();
        &mut self.transcript
    }

    /// Keeps up with an event that has passed as it was.
    fn follow(&mut self, event: Json) {
        self.transcript.note_event(event);
        let step = Step::of(event);
        match (step, self.round.roster.find(event)) {
            (Step::PartAdded | Step::Text, Some(index)) if self.transcript.is_message(index) => {
                let part = event.number_at("content_index").unwrap_or_default();
                self.transcript
                    .note_text(index, part, &event.text_at("delta").decode());
            }
            (Step::TextDone, _) => self.transcript.note_text_done(),
            (Step::Annotation, _) => drop(
                object_at(event, "annotation").map(|cited| self.transcript.note_annotation(cited)),
            ),
            (Step::Opening, _) if !self.has_opened => {
                self.has_opened = true;
                self.envelope.adopt_id(event);
            }
            (Step::ItemAdded, _) => {
                if let Some(item) = object_at(event, "item") {
                    self.round
                        .roster
                        .enter(event, self.transcript.note_added(item));
                }
            }
            (Step::ItemDone, Some(index)) => {
                if let Some(item) = object_at(event, "item") {
                    self.transcript.note_done(index, item);
                }
            }
            _ => {}
        }
    }

    /// Writes what an event says in our own numbering. `keep` is None to keep all of it.
    fn restate(&mut self, event: Json, keep: Option<&Keep>, ended_by: EndedBy) {
        let step = Step::of(event);
        if step == Step::Opening {
            self.round = RoundState::default();
            self.envelope.take_in(object_at(event, "response"));
            if !self.has_opened && self.hand == Hand::Numbers {
                self.envelope.adopt_id(event);
            }
        }
        self.open();
        let is_hidden = keep.is_some_and(|keep| !matches!(keep.call_numbers[..], [Some(_)]));
        if is_hidden && is_about_call(event, step) {
            return;
        }
        match step {
            Step::Opening | Step::TextDone | Step::Error => {}
            Step::Text => {
                let said = event.text_at("delta").decode();
                let text = keep.and_then(|keep| keep.text.as_deref()).unwrap_or(&said);
                let id = self
                    .round
                    .message_id
                    .take_if(|_| self.hand == Hand::Numbers && !text.is_empty());
                self.transcript.text(Flow::Message, text, id.as_deref());
            }
            Step::Annotation => self.cite(object_at(event, "annotation")),
            Step::ItemAdded | Step::ItemDone => self.restate_item(event, step),
            Step::Ending => {
                self.envelope.take_in(object_at(event, "response"));
                if ended_by == EndedBy::Upstream {
                    self.conclude(None);
                }
            }
            Step::PartAdded
            | Step::Thought(_)
            | Step::Arguments
            | Step::ArgumentsDone
            | Step::Other => {
                match self.round.roster.find(event) {
                    Some(index) if !self.transcript.is_message(index) => {
                        self.transcript.relay(event, Some(index))
                    }
                    // A message's other events only repeat its text.
                    _ if event.get("item_id").is_some() || event.get("output_index").is_some() => {}
                    _ => self.transcript.relay(event, None),
                }
            }
        }
    }

    /// The text of a message goes into ours, and any other item stays what it is.
    fn restate_item(&mut self, event: Json, step: Step) {
        let Some(item) = object_at(event, "item").map(with_id) else {
            return;
        };
        match (step, self.round.roster.find(event)) {
            (Step::ItemAdded, _) if item["type"] == "message" => {
                self.round.message_id = item["id"].as_str().map(str::to_owned);
                self.round.message_start = self.transcript.characters();
            }
            _ if item["type"] == "message" => {}
            (Step::ItemAdded, _) => self.round.roster.enter(event, self.transcript.add(item)),
            (_, Some(index)) if self.transcript.is_awaiting(index, &item) => {
                self.transcript.finish(index, item)
            }
            _ => self.transcript.add_whole(item),
        }
    }

    /// A citation's place in the text moves with what stands before the upstream's message.
    fn cite(&mut self, annotation: Option<Value>) {
        let Some(mut annotation) = annotation else {
            return;
        };
        for name in ["start_index", "end_index", "index"] {
            if let Some(place) = annotation[name].as_u64() {
                annotation[name] = place.saturating_add(self.round.message_start as u64).into();
            }
        }
        if let Some(members) = self.transcript.note_annotation(annotation) {
            self.transcript
                .event("response.output_text.annotation.added", members);
        }
    }

    /// Writes the final object. Without `close`, it ends as the upstream's latest response did.
    fn conclude(&mut self, close: Option<&Close>) {
        self.open();
        let output = self.transcript.close();
        if self.hand == Hand::Content {
            self.envelope.remember(&output);
        }
        let response = self.envelope.ending(output, close);
        let kind = match response["status"].as_str() {
            Some("incomplete") => "response.incomplete",
            Some("failed") => "response.failed",
            _ => "response.completed",
        };
        match self.framing {
            Framing::Stream => self.transcript.event(kind, json!({"response": response})),
            Framing::Whole => self.transcript.write_raw(response.to_string().as_bytes()),
        }
    }
}

impl Writer for ResponseWriter {
    fn take(&mut self) -> Bytes {
        self.transcript.take()
    }

    fn has_opened(&self) -> bool {
        self.has_opened
    }

    fn pass(&mut self, raw: &[u8], frame: Frame) {
        if frame.kind != FrameKind::Chunk {
            return self.transcript.write_raw(raw);
        }
        with_event(raw, |event| {
            if frame.is_opening
                && !self.has_opened
                && self.may_draw
                && event.get("sequence_number").is_none()
            {
                self.hand = self.hand.max(Hand::Numbers);
            }
            if self.hand == Hand::None {
                self.transcript.write_raw(raw);
                self.follow(event);
            } else {
                self.restate(event, None, EndedBy::Upstream);
            }
        });
    }

    fn rewrite(&mut self, raw: &[u8], keep: &Keep, ended_by: EndedBy) {
        self.hand = Hand::Content;
        with_event(raw, |event| self.restate(event, Some(keep), ended_by));
    }

    fn keep_body(&mut self, body: Bytes) {
        let response: Option<Value> = serde_json::from_slice(&body).ok();
        let items = response
            .as_ref()
            .and_then(|response| response["output"].as_array().cloned());
        self.envelope.take_in(response);
        self.round = RoundState::default();
        for item in items
            .into_iter()
            .flatten()
            .filter(Value::is_object)
            .map(with_id)
        {
            self.round.had_whole_reasoning |= item["type"] == "reasoning";
            match item["type"].as_str() {
                Some("message") => {}
                Some("function_call") => self.round.whole_calls.push(item),
                _ => self.ours().add_whole(item),
            }
        }
    }

    fn text(&mut self, text: &str) {
        self.ours().text(Flow::Message, text, None);
    }

    fn reasoning(&mut self, reasoning: &Reasoning) {
        if !self.round.had_whole_reasoning && !reasoning.text().is_empty() {
            self.ours().add_whole(reasoning_item(reasoning.text()));
        }
    }

    fn calls(&mut self, calls: &[ToolCall]) {
        let mut as_they_came = std::mem::take(&mut self.round.whole_calls).into_iter();
        for call in calls {
            let item = as_they_came.find(|item| {
                item["call_id"] == call.id.as_str() && item["name"] == call.name.as_str()
            });
            let mut item = item.unwrap_or_else(|| with_id(call_item(call)));
            item["status"] = "completed".into();
            self.ours().add_whole(item);
        }
    }

    fn progress(&mut self, line: &str) {
        self.ours()
            .text(Flow::Progress, line.trim_start_matches('\n'), None);
    }

    /// The item's id has the picture's, so that it needs nothing else when it comes back.
    fn attach(&mut self, picture: &Drawn, data_url: &str) {
        let file = picture
            .url
            .as_deref()
            .and_then(|url| url.rsplit('/').next());
        let id = file.map_or_else(
            || new_id("ig"),
            |file| format!("ig{OUR_MARK}{}", file.replace('.', "_")),
        );
        let (label, data) = data_url.split_once(";base64,").unwrap_or_default();
        let transcript = self.ours();
        let index = transcript
            .add(json!({"type": "image_generation_call", "id": id, "status": "in_progress"}));
        transcript.event(
            "response.image_generation_call.completed",
            json!({"item_id": id, "output_index": index}),
        );
        let item = json!({
            "type": "image_generation_call",
            "id": id,
            "status": "completed",
            "output_format": label.rsplit('/').next(),
            "size": format!("{}x{}", picture.width, picture.height),
            "revised_prompt": picture.prompt,
            "result": data,
        });
        transcript.finish(index, item);
    }

    fn end(mut self: Box<Self>, close: Close) -> Bytes {
        self.hand = Hand::Content;
        self.conclude(Some(&close));
        self.take()
    }
}
