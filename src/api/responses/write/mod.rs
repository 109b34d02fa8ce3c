//! Makes one response of the upstream's rounds and of what we add.

mod events;

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use events::object_at;
use serde_json::{Value, json};

use super::{
    EVENT, OUR_MARK, call_item,
    decode::CALLS,
    envelope::Envelope,
    memory::Memory,
    new_id, reasoning_item,
    roster::Roster,
    transcript::{Flow, Transcript},
};
use crate::api::{
    Close, Drawn, EndedBy, Frame, FrameKind, Framing, Keep, Reasoning, Request, ToolCall, Writer,
    writing::with_data,
};

/// A stream opens with at most three events: `response.created`, `response.queued` and `response.in_progress`.
const MAX_OPENINGS: usize = 3;

/// How much of the response is of our making, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rewriting {
    /// The upstream's frames pass as they are.
    Nothing,
    /// The upstream leaves out the numbers that SDKs need, so its events get them. A call of ours could follow any of
    /// them, and by then an SDK would have given up.
    Numbers,
    /// We have added or left out something, so the response differs from any that the upstream has stored.
    Content,
}

/// Lets the upstream's events pass until something has to change, and from then on has the transcript write them all.
pub(super) struct ResponseWriter {
    framing: Framing,
    transcript: Transcript,
    envelope: Envelope,
    rewriting: Rewriting,
    /// Whether the request has room for our tools, so that the response may yet become ours.
    may_draw: bool,
    /// The upstream's opening events. They wait for its first item: if that is a call of ours, the response gets an id of
    /// ours, and the client never hears of one under which the upstream holds an unanswered call.
    held_openings: Vec<Vec<u8>>,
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
    /// Its calls, its citations and whether it had reasoning, if it came as one body.
    whole_calls: Vec<Value>,
    whole_citations: Vec<Value>,
    had_whole_reasoning: bool,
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
            rewriting: Rewriting::Nothing,
            may_draw: request.has_room_for_tools(),
            held_openings: Vec::new(),
            has_opened: false,
            round: RoundState::default(),
        }
    }

    /// Writes the opening events, unless the client has had them.
    fn open(&mut self) {
        if !std::mem::replace(&mut self.has_opened, true) {
            for raw in std::mem::take(&mut self.held_openings) {
                with_data(&raw, &EVENT, |event| {
                    self.envelope.take_in(object_at(event, "response"))
                });
            }
            let response = self.envelope.opening();
            self.transcript
                .event("response.created", json!({"response": response}));
            self.transcript
                .event("response.in_progress", json!({"response": response}));
        }
    }

    /// Marks the content as ours and opens the response. Returns the transcript to write to.
    fn ours(&mut self) -> &mut Transcript {
        self.rewriting = Rewriting::Content;
        self.open();
        &mut self.transcript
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

    /// Writes the final object. Without `close`, it ends as the upstream's latest response did, and `event` has the
    /// other members of that ending.
    fn conclude(&mut self, close: Option<&Close>, mut event: Value) {
        self.open();
        let output = self.transcript.close();
        if self.rewriting == Rewriting::Content {
            self.envelope.remember(&output);
        }
        let response = self.envelope.ending(output, close);
        let kind = match response["status"].as_str() {
            Some("incomplete") => "response.incomplete",
            Some("failed") => "response.failed",
            _ => "response.completed",
        };
        match self.framing {
            Framing::Stream => {
                event["response"] = response;
                self.transcript.event(kind, event);
            }
            Framing::Whole => self.transcript.write_raw(response.to_string().as_bytes()),
        }
    }
}

impl Writer for ResponseWriter {
    fn take(&mut self) -> Bytes {
        self.transcript.take()
    }

    fn has_opened(&self) -> bool {
        self.has_opened || !self.held_openings.is_empty()
    }

    fn pass(&mut self, raw: &[u8], frame: Frame) {
        if frame.is_opening
            && self.may_draw
            && !self.has_opened
            && self.held_openings.len() < MAX_OPENINGS
        {
            return self.held_openings.push(raw.to_vec());
        }
        self.catch_up();
        if frame.kind == FrameKind::Chunk {
            self.pass_event(raw);
        } else {
            self.transcript.write_raw(raw);
        }
    }

    fn catch_up(&mut self) {
        for raw in std::mem::take(&mut self.held_openings) {
            self.pass_event(&raw);
        }
    }

    fn rewrite(&mut self, raw: &[u8], keep: &Keep, ended_by: EndedBy) {
        self.rewriting = Rewriting::Content;
        with_data(raw, &EVENT, |event| {
            self.restate(event, Some(keep), ended_by)
        });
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
                Some("message") => {
                    let parts = item["content"].as_array().into_iter().flatten();
                    let citations = parts
                        .filter_map(|part| part["annotations"].as_array())
                        .flatten();
                    self.round
                        .whole_citations
                        .extend(citations.filter(|cited| cited.is_object()).cloned());
                }
                Some(kind) if CALLS.contains(&kind) => self.round.whole_calls.push(item),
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
        self.round.message_start = self.transcript.characters();
    }

    fn calls(&mut self, calls: &[ToolCall]) {
        for citation in std::mem::take(&mut self.round.whole_citations) {
            self.cite(Some(citation));
        }
        let whole_calls = std::mem::take(&mut self.round.whole_calls);
        let id_of = |item: &Value| {
            item.get("call_id")
                .unwrap_or(&item["id"])
                .as_str()
                .map(str::to_owned)
        };
        let mut as_they_came: HashMap<_, _> = whole_calls
            .into_iter()
            .map(|item| (id_of(&item), item))
            .collect();
        for call in calls {
            let mut item = as_they_came
                .remove(&Some(call.id.clone()))
                .unwrap_or_else(|| with_id(call_item(call)));
            if item["type"] == "function_call" {
                item["status"] = "completed".into();
            }
            self.ours().add_whole(item);
        }
    }

    fn progress(&mut self, line: &str) {
        self.ours()
            .text(Flow::Progress, line.trim_start_matches('\n'), None);
    }

    /// The item's id holds the picture's file name, so a client can refer to the picture by that id alone.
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
        self.rewriting = Rewriting::Content;
        self.conclude(Some(&close), json!({}));
        self.take()
    }
}
