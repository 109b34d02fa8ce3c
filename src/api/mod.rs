//! The chat APIs. This module has the words that `chat` thinks in, and each dialect beneath it translates them to and
//! from its own wire format. Nothing here does I/O.

pub mod calls;
pub mod completions;
mod dialect;
mod messages;
pub mod ollama;
mod reasoning;
mod request;
pub mod responses;
mod usage;
mod writing;

use std::sync::Arc;

use bytes::Bytes;
pub use dialect::{
    Close, Decoder, Dialect, Drawn, Frame, FrameKind, Keeper, OpenWebUiTakes, Writer,
};
pub use reasoning::{Reasoning, ThoughtField};
pub use request::{LONGEST_MODEL, Request, Turn, Unreadable, model_in};
pub use responses::PictureToolRunner;
use serde_json::Value;
pub use usage::Usage;

use crate::wire::json::Text;

/// All the dialects that we speak.
pub struct Dialects([Arc<dyn Dialect>; 3]);

impl Dialects {
    pub fn new(runner: PictureToolRunner) -> Self {
        Self([
            Arc::new(completions::Completions),
            Arc::new(responses::Responses::new(runner)),
            Arc::new(ollama::Ollama),
        ])
    }

    /// The dialect that is served at a path. A base URL may lack its `/v1`.
    pub fn at(&self, path: &str) -> Option<&Arc<dyn Dialect>> {
        self.0.iter().find(|dialect| {
            let own = dialect.features().path;
            own == path || own.strip_prefix("/v1") == Some(path)
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Instructions, under any of their names.
    System,
    User,
    Assistant,
    /// A tool's result, or a role that we do not know.
    Tool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Stream,
    Whole,
}

/// One piece of a turn's content.
#[derive(Clone, Copy)]
pub enum Part<'a> {
    Text(Text<'a>),
    /// With its URL, which may hold its data, or with its bare base64.
    Image(Text<'a>),
    /// Audio, a file, or anything else that we leave alone.
    Other,
}

/// Why the model stopped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    OutOfTokens,
    /// It waits for the results of the client's tools.
    Calls,
    Other(String),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON text, if the model wrote it well.
    pub arguments: String,
    /// Gemini's thought signature, which it wants back.
    pub signature: Option<Value>,
}

/// Whether the work that a status line describes is still going on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Ongoing,
    Over,
}

/// What is to change in a client's request.
#[derive(Default)]
pub struct Edits<'a> {
    /// By the turn's index.
    pub turns: Vec<(usize, TurnEdit<'a>)>,
    pub appended: Vec<Message<'a>>,
    /// Schemas to put after the client's own, in the form that chat completions have.
    pub tools: &'a [Bytes],
    /// The tool that the model must call.
    pub forced_tool: Option<&'a str>,
    /// In place of the client's limit on the answer's length.
    pub max_tokens: Option<u32>,
}

pub enum TurnEdit<'a> {
    Answer(AnswerEdit<'a>),
    Prompt(PromptEdit<'a>),
    /// These messages, of which there is at least one, take the turn's place.
    Replace(Vec<Message<'a>>),
}

/// Changes to an assistant turn.
#[derive(Default)]
pub struct AnswerEdit<'a> {
    pub before: Vec<Message<'a>>,
    /// Takes the place of all the turn's text and images.
    pub text: Option<String>,
    /// An empty text takes the field out.
    pub thoughts: Vec<(ThoughtField, String)>,
}

/// Changes to a turn that is not the assistant's.
#[derive(Default)]
pub struct PromptEdit<'a> {
    /// New texts by the index of their part, in order.
    pub texts: &'a [(usize, String)],
    /// By the index of their part, in order: the data URL to send in an image's place, or None to leave it out.
    pub images: Vec<(usize, Option<&'a str>)>,
    /// Goes after the turn's own parts. A note is never a turn of its own, since many templates take no extra turn.
    pub note: Option<String>,
    /// Goes before the turn's own parts.
    pub attachment: Option<Attachment<'a>>,
}

#[derive(Clone, Copy)]
pub struct Attachment<'a> {
    pub data_url: &'a str,
    pub caption: &'a str,
}

/// A message of our own writing.
pub enum Message<'a> {
    User(String),
    Assistant(String),
    Calls {
        text: String,
        calls: Vec<ToolCall>,
        reasoning: Option<&'a Reasoning>,
    },
    Result {
        call_id: &'a str,
        text: &'a str,
    },
}

/// One thing that a frame of a stream, or a whole answer, says.
pub enum Event<'a> {
    Text(&'a str),
    Thought(ThoughtField, &'a str),
    /// Blocks of reasoning that are not plain text, as raw JSON.
    ThoughtBlocks(&'a [u8]),
    Call(calls::Piece<'a>),
    Usage(Usage),
    Finish(Finish),
    /// The server's error, as it wrote it.
    Error(&'a str),
    /// The stream's own mark of its end.
    Done,
}

/// What is left of a frame that cannot pass as it is.
pub struct Keep {
    /// The part of its text that is shown, if that is not all of it.
    pub text: Option<String>,
    /// For each piece of a call in it, the number that the client knows the call by. None leaves the piece out.
    pub call_numbers: Vec<Option<usize>>,
}

/// Who writes an answer's finish reason, its usage and its end mark.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EndedBy {
    Upstream,
    Us,
}

/// Seconds since 1970.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH
        .elapsed()
        .map_or(0, |since| since.as_secs())
}
