//! What each chat API has to provide: how its requests are read and edited, and its answers read and written.

use std::sync::LazyLock;

use bytes::Bytes;
use hyper::header::HeaderValue;
use memchr::memmem::Finder;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Activity, Edits, EndedBy, Event, Finish, Framing, Keep, Reasoning, Request, ToolCall, Usage,
    request::{Settings, Turns, Unreadable},
};
use crate::wire::{
    frames::Syntax,
    json::{Json, Shape},
};

/// One chat API. A request is passed to the same API of the upstream and edited in place, never translated.
pub trait Dialect: Send + Sync {
    fn features(&self) -> &'static Features;

    /// The request with whatever it refers to that only we know, if it refers to any such thing. `key` is the client's.
    fn complete(
        &self,
        _request: Json,
        _key: Option<&HeaderValue>,
    ) -> Result<Option<Completed>, Unreadable> {
        Ok(None)
    }

    /// Whether completing this request could make it far larger than it is.
    fn may_grow(&self, _body: &[u8]) -> bool {
        false
    }

    /// Enters the request's conversation in `turns`, and returns the rest of what it asks for.
    fn read(&self, request: Json, turns: &mut Turns) -> Result<Settings, Unreadable>;

    /// The body of the edited request. Whatever is not edited keeps its bytes.
    fn edit(&self, request: &Request, edits: Edits) -> Vec<Bytes>;

    fn decoder(&self) -> Box<dyn Decoder>;

    /// Reads an answer that is not streamed. Returns whether it is an answer of this API at all.
    fn read_whole(&self, body: &[u8], listen: &mut dyn FnMut(Event)) -> bool;

    /// Whether a whole answer is sure to hold no call, no error and no cut, which a search tells sooner than a parse.
    fn is_only_text(&self, body: &[u8]) -> bool {
        static SIGNS: LazyLock<[Finder; 3]> =
            LazyLock::new(|| ["tool_calls", "error", "length"].map(Finder::new));
        SIGNS.iter().all(|sign| sign.find(body).is_none())
    }

    fn writer(&self, request: &Request, framing: Framing) -> Box<dyn Writer>;

    /// An error in OpenAI's shape, put in the shape that this API's clients read.
    fn shape_error(&self, error: Value) -> Value {
        error
    }
}

/// What never changes about an API.
pub struct Features {
    /// In metrics.
    pub name: &'static str,
    /// Where the upstream serves it.
    pub path: &'static str,
    /// What is opened of a request.
    pub request: Shape,
    pub stream: Syntax,
    pub open_webui: OpenWebUiTakes,
}

/// The most that Open WebUI can take from an API's streams.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OpenWebUiTakes {
    /// A status line and attachments.
    Extras,
    InlineData,
    /// The stream repeats all text in one line, which with a picture in it would be too long.
    Links,
}

/// A request that the upstream can understand by itself.
pub struct Completed {
    pub body: Bytes,
    pub keeper: Keeper,
}

/// Who keeps a conversation's earlier answers between its requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    /// The client or the upstream.
    Others,
    /// We do, and so must keep the next one too.
    Us,
}

/// Reads one stream.
pub trait Decoder: Send + Sync {
    /// Reads one frame, and tells `listen` all that it says.
    fn frame(&mut self, raw: &[u8], listen: &mut dyn FnMut(Event)) -> Frame;
}

/// What a frame is, apart from what it says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub kind: FrameKind,
    /// Whether it says what may be said only once in an answer, such as who speaks.
    pub(super) is_opening: bool,
}

impl Frame {
    pub(super) fn of(kind: FrameKind) -> Self {
        Self {
            kind,
            is_opening: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameKind {
    /// A piece of the answer.
    Chunk,
    Comment,
    /// A piece of the banner that llama-swap shows while it loads the model.
    Banner,
    /// The end mark, an error, or something that cannot be read.
    Other,
}

/// Writes the one answer that the client sees. What an API or a framing has no place for is left out.
pub trait Writer: Send + Sync {
    /// What a stream has to send now.
    fn take(&mut self) -> Bytes {
        Bytes::new()
    }

    /// Whether the client has had the answer's opening, which a new attempt would repeat.
    fn has_opened(&self) -> bool {
        false
    }

    /// Writes a frame of the upstream's as it came.
    fn pass(&mut self, _raw: &[u8], _frame: Frame) {}

    /// Writes any frame that was passed and has been put off, since no other will follow it.
    fn catch_up(&mut self) {}

    /// Writes what is to be kept of a frame of the upstream's, if that is anything.
    fn rewrite(&mut self, _raw: &[u8], _keep: &Keep, _ended_by: EndedBy) {}

    /// Takes in a round that came as one body, before its reasoning, its text and its calls are written, in that order.
    fn keep_body(&mut self, _body: Bytes) {}

    /// Writes text of any length.
    fn text(&mut self, text: &str);

    /// Writes reasoning that was not passed on as it came.
    fn reasoning(&mut self, reasoning: &Reasoning);

    /// Writes whole calls to the client's tools.
    fn calls(&mut self, calls: &[ToolCall]);

    /// Writes a line of progress, as reasoning of our own.
    fn progress(&mut self, _line: &str) {}

    /// Writes Open WebUI's status line, which stands above the answer.
    fn status(&mut self, _line: &str, _activity: Activity) {}

    /// Writes a picture beside the text.
    fn attach(&mut self, _picture: &Drawn, _data_url: &str) {}

    /// Writes the ending, and returns all that has not been taken.
    fn end(self: Box<Self>, close: Close) -> Bytes;
}

/// How an answer of ours ends.
pub struct Close {
    /// The error is in OpenAI's shape. The answer's status has been sent by then.
    pub outcome: Result<Finish, Value>,
    pub usage: Usage,
    pub pictures: Vec<Drawn>,
}

impl Close {
    /// The member that names the answer's pictures for a script, if there are any.
    pub(super) fn pictures_member(&self) -> Option<(&'static str, Value)> {
        if self.pictures.is_empty() {
            return None;
        }
        Some(("drawthru", json!({"pictures": self.pictures})))
    }
}

/// A picture of an answer.
#[derive(Clone, Serialize)]
pub struct Drawn {
    /// None if it could not be stored.
    pub url: Option<String>,
    pub workflow: String,
    pub seed: Option<u64>,
    pub width: u32,
    pub height: u32,
    pub prompt: String,
}
