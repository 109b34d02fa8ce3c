//! OpenAI's Responses API. A conversation is a list of items, several of which can make up one turn, and a stream is
//! numbered events about the items of one response.

mod decode;
mod edit;
mod envelope;
mod memory;
mod recall;
mod request;
mod roster;
mod transcript;
mod write;

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use hyper::header::HeaderValue;
use memchr::memmem::Finder;
use memory::Memory;
use serde_json::{Value, json};

use super::{
    Decoder, Dialect, Edits, Event, Framing, Request, ToolCall, Unreadable, Writer,
    dialect::{Completed, Features, OpenWebUiTakes},
    request::{Settings, Turns},
};
use crate::wire::{
    frames::Syntax,
    json::{Json, Shape},
};

const ITEM: Shape = Shape(&[("content", Shape::FLAT), ("summary", Shape::FLAT)]);
const RESPONSE: Shape = Shape(&[("output", ITEM), ("incomplete_details", Shape::FLAT)]);
const EVENT: Shape = Shape(&[("item", Shape::FLAT), ("response", RESPONSE)]);

/// Stands in every id that we make, between its prefix and the rest.
const OUR_MARK: &str = "_drawthru_";

/// Who runs the API's own `image_generation` tool.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum PictureToolRunner {
    Us,
    Upstream,
}

pub struct Responses {
    runner: PictureToolRunner,
    memory: Arc<Memory>,
}

impl Responses {
    pub fn new(runner: PictureToolRunner) -> Self {
        Self {
            runner,
            memory: Arc::default(),
        }
    }
}

impl Dialect for Responses {
    fn features(&self) -> &'static Features {
        &Features {
            name: "responses",
            path: "/v1/responses",
            request: request::SHAPE,
            stream: Syntax::Events,
            open_webui: OpenWebUiTakes::Links,
        }
    }

    fn complete(
        &self,
        request: Json,
        key: Option<&HeaderValue>,
    ) -> Result<Option<Completed>, Unreadable> {
        recall::Recall {
            memory: &self.memory,
            key,
        }
        .complete(request)
    }

    fn may_grow(&self, body: &[u8]) -> bool {
        static SIGNS: LazyLock<[Finder; 2]> =
            LazyLock::new(|| ["previous_response_id", "\"id\""].map(Finder::new));
        !self.memory.is_empty() && SIGNS.iter().any(|sign| sign.find(body).is_some())
    }

    fn read(&self, request: Json, turns: &mut Turns) -> Result<Settings, Unreadable> {
        request::read(request, turns, self.runner)
    }

    fn edit(&self, request: &Request, edits: Edits) -> Vec<Bytes> {
        edit::edit(request, edits)
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<decode::EventDecoder>::default()
    }

    fn read_whole(&self, body: &[u8], listen: &mut dyn FnMut(Event)) -> bool {
        decode::whole(body, listen)
    }

    fn is_only_text(&self, body: &[u8]) -> bool {
        // Every response has `"error":null`, but only an error has a message.
        static SIGNS: LazyLock<[Finder; 4]> = LazyLock::new(|| {
            [
                "function_call",
                "\"incomplete\"",
                "\"message\":",
                "\"error\":\"",
            ]
            .map(Finder::new)
        });
        SIGNS.iter().all(|sign| sign.find(body).is_none())
    }

    fn writer(&self, request: &Request, framing: Framing) -> Box<dyn Writer> {
        Box::new(write::ResponseWriter::new(
            request,
            framing,
            self.memory.clone(),
        ))
    }
}

/// `prefix` is OpenAI's for that kind of thing, such as "msg".
fn new_id(prefix: &str) -> String {
    format!("{prefix}{OUR_MARK}{}", uuid::Uuid::new_v4().simple())
}

/// What follows the mark in an id of ours with this prefix.
fn our_part<'i>(id: &'i str, prefix: &str) -> Option<&'i str> {
    id.strip_prefix(prefix)?.strip_prefix(OUR_MARK)
}

fn text_part(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

/// An assistant's message in the one form that every server takes: llama-server needs the type, and vLLM the id and status.
fn message_item(id: &str, content: Value) -> Value {
    json!({"type": "message", "id": id, "role": "assistant", "status": "completed", "content": content})
}

fn call_item(call: &ToolCall) -> Value {
    json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments})
}

fn reasoning_item(text: &str) -> Value {
    // Its id does not have our mark, which would make it a line of progress.
    let id = format!("rs_{}", uuid::Uuid::new_v4().simple());
    json!({"type": "reasoning", "id": id, "summary": [], "content": [{"type": "reasoning_text", "text": text}]})
}
