//! Takes the upstream's events into the response. While they pass as they are, the transcript only follows them. After
//! that, each is written anew in our own numbering.

use serde_json::{Map, Value, json};

use super::{ResponseWriter, Rewriting, RoundState, with_id};
use crate::{
    api::{
        EndedBy, Keep,
        responses::{
            EVENT,
            decode::{Step, is_about_call},
            transcript::Flow,
        },
        writing::with_data,
    },
    wire::json::Json,
};

/// None for anything but an object.
fn object_of(value: Json) -> Option<Value> {
    let object: Map<String, Value> = serde_json::from_slice(value.raw()).ok()?;
    Some(object.into())
}

pub(super) fn object_at(event: Json, key: &str) -> Option<Value> {
    object_of(event.get(key)?)
}

impl ResponseWriter {
    pub(super) fn pass_event(&mut self, raw: &[u8]) {
        with_data(raw, &EVENT, |event| {
            let is_first = self.may_draw && !self.has_opened && Step::of(event) == Step::Opening;
            if is_first && event.get("sequence_number").is_none() {
                self.rewriting = self.rewriting.max(Rewriting::Numbers);
            }
            if self.rewriting == Rewriting::Nothing {
                self.transcript.write_raw(raw);
                self.follow(event);
            } else {
                self.restate(event, None, EndedBy::Upstream);
            }
        });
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
            (Step::Annotation, _) => {
                if let Some(citation) = object_at(event, "annotation") {
                    self.transcript.note_annotation(citation);
                }
            }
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
    pub(super) fn restate(&mut self, event: Json, keep: Option<&Keep>, ended_by: EndedBy) {
        let step = Step::of(event);
        if step == Step::Opening {
            self.round = RoundState::default();
            self.envelope.take_in(object_at(event, "response"));
            if !self.has_opened && self.rewriting == Rewriting::Numbers {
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
                // While only the numbers are ours, the message keeps the id that the upstream gave it.
                let id = if self.rewriting == Rewriting::Numbers && !text.is_empty() {
                    self.round.message_id.take()
                } else {
                    None
                };
                self.transcript.text(Flow::Message, text, id.as_deref());
            }
            Step::Annotation => self.cite(object_at(event, "annotation")),
            Step::ItemAdded | Step::ItemDone => self.restate_item(event, step),
            Step::Ending => {
                self.envelope.take_in(object_at(event, "response"));
                if ended_by == EndedBy::Upstream {
                    self.conclude(None, object_of(event).unwrap_or(json!({})));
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
}
