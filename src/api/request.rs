//! A client's request as `chat` sees it, whatever its API.

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::HeaderValue;

use super::{Dialect, Edits, Framing, Keeper, Part, Role, ThoughtField};
use crate::wire::json::{self, Document, Json, Place, Shape, Text};

/// No server has a model with a longer name, and the name is copied and matched in many places.
pub const LONGEST_MODEL: usize = 4096;

/// The model that any JSON body names.
pub fn model_in(body: &[u8]) -> Option<String> {
    let document = Document::parse(body, &Shape::FLAT).ok()?;
    let model = document.root().get("model")?.text()?;
    if model.escaped().len() > LONGEST_MODEL {
        return None;
    }
    Some(model.decode().into_owned())
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    /// It is no JSON, or holds no conversation.
    NotAChat,
    TooManyValues,
    /// It asks us for something that we cannot do, for this reason.
    Refused(String),
}

impl From<json::Error> for Unreadable {
    fn from(error: json::Error) -> Self {
        match error {
            json::Error::Syntax => Self::NotAChat,
            json::Error::TooManyValues => Self::TooManyValues,
        }
    }
}

/// What a request asks for, beside its conversation.
pub struct Settings {
    pub framing: Framing,
    pub(super) room: Room,
    /// Whether the client has tools of its own.
    pub has_tools: bool,
    /// Whether the client expects token counts in the answer.
    pub wants_usage: bool,
    /// Whether the client has asked for an answer without reasoning.
    pub declines_reasoning: bool,
    /// Whether the client has asked for the model to be unloaded after the answer.
    pub unloads_model: bool,
    /// Whether the upstream is to keep or deliver the answer by itself, so that it cannot be one of ours.
    pub bypasses_us: bool,
    /// The API's own tool for pictures, if the client has listed it and it is ours to run.
    pub picture_tool: Option<PictureTool>,
}

impl Settings {
    /// The settings that all APIs spell alike, and the usual value for each of the others.
    pub(super) fn of(request: Json) -> Self {
        let is_stream = request
            .get("stream")
            .is_some_and(|stream| stream.is("true"));
        Self {
            framing: if is_stream {
                Framing::Stream
            } else {
                Framing::Whole
            },
            room: Room::Tools,
            has_tools: request.items("tools").next().is_some(),
            wants_usage: true,
            declines_reasoning: false,
            unloads_model: false,
            bypasses_us: false,
            picture_tool: None,
        }
    }

    /// Whether the client has forced a call to the API's own tool for pictures.
    pub(super) fn forces_picture(&self) -> bool {
        self.picture_tool
            .as_ref()
            .is_some_and(|tool| tool.is_forced)
    }
}

/// What a client has set on the API's own tool for pictures.
#[derive(Clone, Default)]
pub struct PictureTool {
    pub size: Option<(u32, u32)>,
    pub format: Option<String>,
    /// The client wants a picture whatever the model thinks.
    pub is_forced: bool,
}

/// What the request's settings leave room for, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Room {
    /// The answer must follow a schema or a grammar.
    Nothing,
    Notes,
    Tools,
}

/// What a value in a turn is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Text,
    Image,
    /// Audio, a file, or any other part that we leave alone.
    OtherPart,
    /// An answer's image that stands beside its content.
    ImageBeside,
    Thought(ThoughtField),
    Call,
    /// One of the several items that a turn is made of.
    Item,
}

#[derive(Clone, Copy)]
struct Entry {
    kind: Kind,
    value: Place,
    /// The string in the value that holds its text or its URL, or else the value again.
    string: Place,
}

struct TurnPlaces {
    role: Role,
    message: Place,
    /// Its entries begin here, and end where the next turn's begin.
    first_entry: u32,
}

/// Where the turns and all that is in them stand in a request. They are asked for many times, and looked up once.
pub struct Turns {
    turns: Vec<TurnPlaces>,
    entries: Vec<Entry>,
}

impl Turns {
    /// Reserves room by the document's number of values, of which a turn mostly takes three. A list that had to grow would
    /// for a time take twice its memory.
    fn for_values(count: usize) -> Self {
        Self {
            turns: Vec::with_capacity(count / 3),
            entries: Vec::with_capacity(count / 3),
        }
    }

    pub(super) fn begin(&mut self, role: Role, message: Json) {
        self.turns.push(TurnPlaces {
            role,
            message: message.place(),
            first_entry: self.entries.len() as u32,
        });
    }

    pub(super) fn latest_role(&self) -> Option<Role> {
        self.turns.last().map(|turn| turn.role)
    }

    /// Adds a value to the latest turn. `string` is where it has its text or its URL.
    pub(super) fn add(&mut self, kind: Kind, value: Json, string: Option<Json>) {
        self.entries.push(Entry {
            kind,
            value: value.place(),
            string: string.unwrap_or(value).place(),
        });
    }
}

/// A client's request, with its bytes. It has at least one turn.
pub struct Request {
    pub dialect: Arc<dyn Dialect>,
    document: Document<Bytes>,
    /// What the client sent, where that had to be completed.
    as_sent: Option<Box<Document<Bytes>>>,
    turns: Turns,
    /// Empty when the request names none, as llama.cpp's UI may not.
    pub model: String,
    pub settings: Settings,
    pub keeper: Keeper,
    pub(super) key: Option<HeaderValue>,
}

impl Request {
    /// `key` is the one that the client has presented.
    pub fn parse(
        dialect: Arc<dyn Dialect>,
        body: Bytes,
        key: Option<HeaderValue>,
    ) -> Result<Self, Unreadable> {
        let shape = &dialect.features().request;
        let mut document = Document::parse(body, shape)?;
        let mut as_sent = None;
        let mut keeper = Keeper::Others;
        if let Some(completed) = dialect.complete(document.root(), key.as_ref())? {
            let completed_document = Document::parse(completed.body, shape)?;
            as_sent = Some(Box::new(std::mem::replace(
                &mut document,
                completed_document,
            )));
            keeper = completed.keeper;
        }
        let mut turns = Turns::for_values(document.values());
        let settings = dialect.read(document.root(), &mut turns)?;
        let model = document.root().text_at("model");
        if turns.turns.is_empty() || model.escaped().len() > LONGEST_MODEL {
            return Err(Unreadable::NotAChat);
        }
        Ok(Self {
            model: model.decode().into_owned(),
            dialect,
            document,
            as_sent,
            turns,
            settings,
            keeper,
            key,
        })
    }

    /// The bytes of the request, before any edit.
    pub fn body(&self) -> &Bytes {
        self.document.source()
    }

    pub(super) fn root(&self) -> Json<'_> {
        self.document.root()
    }

    /// A member of the request just as the client sent it.
    pub(super) fn member_as_sent(&self, name: &str) -> Option<Bytes> {
        let document = self.as_sent.as_deref().unwrap_or(&self.document);
        Some(document.source().slice(document.root().get(name)?.range()))
    }

    /// The body of the edited request.
    pub fn edited(&self, edits: Edits) -> Vec<Bytes> {
        self.dialect.edit(self, edits)
    }

    pub fn turn(&self, index: usize) -> Turn<'_> {
        let Turns { turns, entries } = &self.turns;
        let TurnPlaces {
            role,
            message,
            first_entry,
        } = turns[index];
        let end = turns
            .get(index + 1)
            .map_or(entries.len(), |next| next.first_entry as usize);
        Turn {
            message: self.document.at(message),
            entries: &entries[first_entry as usize..end],
            role,
        }
    }

    /// The conversation, oldest first.
    pub fn turns(&self) -> impl DoubleEndedIterator<Item = Turn<'_>> + ExactSizeIterator {
        (0..self.turns.turns.len()).map(|index| self.turn(index))
    }

    pub fn last_index(&self) -> usize {
        self.turns.turns.len() - 1
    }

    /// The texts that stand before the conversation and tell the model what to do.
    pub fn instructions(&self) -> impl Iterator<Item = Text<'_>> {
        let first = Some(self.turn(0)).filter(|first| first.role == Role::System);
        let apart = self.root().get("instructions").and_then(Json::text);
        first.into_iter().flat_map(Turn::texts).chain(apart)
    }

    /// Whether one of the client's tools has this name.
    pub fn has_tool(&self, name: &str) -> bool {
        let is_named = |tool: Json| {
            tool.get("function")
                .unwrap_or(tool)
                .text_at("name")
                .is(name)
        };
        self.settings.has_tools && self.root().items("tools").any(is_named)
    }

    /// Whether the answer must follow a schema or a grammar, which leaves no room for a picture or a note.
    pub fn is_structured(&self) -> bool {
        self.settings.room == Room::Nothing
    }

    /// Whether a tool can be added without changing what the client asked for.
    pub fn has_room_for_tools(&self) -> bool {
        self.settings.room == Room::Tools
    }
}

/// What one speaker says before the next does.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    /// Its message, or the first of its items.
    pub(super) message: Json<'a>,
    entries: &'a [Entry],
    role: Role,
}

impl<'a> Turn<'a> {
    pub fn role(self) -> Role {
        self.role
    }

    /// Each value of the turn, with what it is and its text or URL.
    fn values(self) -> impl Iterator<Item = (Kind, Json<'a>, Text<'a>)> {
        self.entries.iter().map(move |entry| {
            let string = self.message.beside(entry.string).text();
            (
                entry.kind,
                self.message.beside(entry.value),
                string.unwrap_or_default(),
            )
        })
    }

    /// The parts, each with the value that it was read from.
    pub(super) fn raw_parts(self) -> impl Iterator<Item = (Json<'a>, Part<'a>)> {
        self.values()
            .filter_map(|(kind, value, string)| match kind {
                Kind::Text => Some((value, Part::Text(string))),
                Kind::Image => Some((value, Part::Image(string))),
                Kind::OtherPart => Some((value, Part::Other)),
                Kind::ImageBeside | Kind::Thought(_) | Kind::Call | Kind::Item => None,
            })
    }

    pub(super) fn items(self) -> impl Iterator<Item = Json<'a>> {
        self.values()
            .filter(|(kind, ..)| *kind == Kind::Item)
            .map(|(_, item, _)| item)
    }

    /// The turn's content. One plain string is one part.
    pub fn parts(self) -> impl Iterator<Item = Part<'a>> {
        self.raw_parts().map(|(_, part)| part)
    }

    /// The parts that are text.
    pub fn texts(self) -> impl Iterator<Item = Text<'a>> {
        self.values()
            .filter(|(kind, ..)| *kind == Kind::Text)
            .map(|(.., text)| text)
    }

    /// The URLs of an answer's images, in its content or beside it.
    pub fn images(self) -> impl Iterator<Item = Text<'a>> {
        self.values()
            .filter(|(kind, ..)| matches!(kind, Kind::Image | Kind::ImageBeside))
            .map(|(.., url)| url)
    }

    /// Whether an answer called tools.
    pub fn has_calls(self) -> bool {
        self.entries.iter().any(|entry| entry.kind == Kind::Call)
    }

    /// The reasoning that the client has sent back with an answer.
    pub fn thoughts(self) -> impl Iterator<Item = (ThoughtField, Text<'a>)> {
        self.values().filter_map(|(kind, _, text)| match kind {
            Kind::Thought(field) => Some((field, text)),
            _ => None,
        })
    }
}
