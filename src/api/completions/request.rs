//! What a chat request asks for.

use bytes::Bytes;

use crate::{
    api::{Framing, Part, Role, ThoughtField},
    wire::json::{Document, Error, Json, Place, Shape, Text},
};

const PARTS: Shape = Shape(&[("image_url", Shape::FLAT)]);
const SHAPE: Shape = Shape(&[
    ("messages", Shape(&[("content", PARTS), ("images", PARTS)])),
    ("tools", Shape(&[("function", Shape::FLAT)])),
    ("response_format", Shape::FLAT),
    ("stream_options", Shape::FLAT),
]);

/// No server has a model with a longer name, and the name is copied and matched in many places.
const LONGEST_MODEL: usize = 4096;

/// A client's request, with its bytes. It has at least one turn.
pub struct Request {
    pub(super) document: Document<Bytes>,
    turns: Vec<TurnPlaces>,
    /// Empty when the request names none, as llama.cpp's UI may not.
    pub model: String,
    pub framing: Framing,
    room: Room,
    tools: Option<Place>,
}

/// What the request's settings leave room for, the least first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Room {
    /// The answer must follow a schema or a grammar.
    Nothing,
    Notes,
    Tools,
}

/// What is asked of every turn several times, and so is looked up once.
#[derive(Clone, Copy)]
struct TurnPlaces {
    message: Place,
    content: Option<Place>,
    role: Role,
}

impl TurnPlaces {
    fn of(message: Json) -> Self {
        let role = match message.text_at("role").escaped() {
            b"system" | b"developer" => Role::System,
            b"user" => Role::User,
            b"assistant" => Role::Assistant,
            _ => Role::Tool,
        };
        Self {
            message: message.place(),
            content: message.get("content").map(Json::place),
            role,
        }
    }
}

/// The room that one field at the top of a request leaves.
fn room_left_by(field: Json) -> Room {
    let is_structured = match field.key().escaped() {
        b"response_format" => field.get("type").is_some_and(|kind| !kind.is("\"text\"")),
        // One server or another has each of these.
        b"grammar"
        | b"json_schema"
        | b"grammar_string"
        | b"regex_pattern"
        | b"structured_outputs" => !field.is_blank(),
        b"guided_json" | b"guided_grammar" | b"guided_regex" | b"guided_choice" => {
            !field.is_blank()
        }
        _ => false,
    };
    let bars_tools = match field.key().escaped() {
        _ if field.is("null") => false,
        b"n" => field
            .raw_text()
            .parse()
            .is_ok_and(|choices: u64| choices > 1),
        b"tool_choice" => !field.is("\"auto\""),
        b"tools" => !field.is_array(),
        // Servers refuse the old function calling next to the new.
        b"functions" => true,
        _ => false,
    };
    match (is_structured, bars_tools) {
        (true, _) => Room::Nothing,
        (false, true) => Room::Notes,
        (false, false) => Room::Tools,
    }
}

impl Request {
    /// A body that is JSON but no chat counts as a fault of syntax.
    pub fn parse(body: Bytes) -> Result<Self, Error> {
        let document = Document::parse(body, &SHAPE)?;
        let root = document.root();
        let turns: Vec<TurnPlaces> = root.items("messages").map(TurnPlaces::of).collect();
        let model = root.text_at("model");
        if turns.is_empty() || model.escaped().len() > LONGEST_MODEL {
            return Err(Error::Syntax);
        }
        let model = model.decode().into_owned();
        let framing = if root.get("stream").is_some_and(|stream| stream.is("true")) {
            Framing::Stream
        } else {
            Framing::Whole
        };
        let room = root
            .children()
            .map(room_left_by)
            .min()
            .unwrap_or(Room::Tools);
        let tools = root
            .get("tools")
            .filter(|tools| tools.is_array() && !tools.is_blank())
            .map(Json::place);
        Ok(Self {
            document,
            turns,
            model,
            framing,
            room,
            tools,
        })
    }

    /// The bytes that the client sent.
    pub fn body(&self) -> &Bytes {
        self.document.source()
    }

    pub fn turn(&self, index: usize) -> Turn<'_> {
        let TurnPlaces {
            message,
            content,
            role,
        } = self.turns[index];
        Turn {
            message: self.document.at(message),
            content,
            role,
        }
    }

    /// The conversation, oldest first.
    pub fn turns(&self) -> impl DoubleEndedIterator<Item = Turn<'_>> + ExactSizeIterator {
        (0..self.turns.len()).map(|index| self.turn(index))
    }

    pub fn last_index(&self) -> usize {
        self.turns.len() - 1
    }

    /// Whether the client has tools of its own.
    pub fn has_tools(&self) -> bool {
        self.tools.is_some()
    }

    /// Whether one of the client's tools has this name.
    pub fn has_tool(&self, name: &str) -> bool {
        let Some(tools) = self.tools else {
            return false;
        };
        let mut functions = self
            .document
            .at(tools)
            .children()
            .filter_map(|tool| tool.get("function"));
        functions.any(|function| function.text_at("name").is(name))
    }

    /// Whether the client expects token counts in the answer.
    pub fn wants_usage(&self) -> bool {
        let wish = self
            .document
            .root()
            .get("stream_options")
            .and_then(|options| options.get("include_usage"));
        self.framing == Framing::Whole || wish.is_some_and(|wish| wish.is("true"))
    }

    /// Whether the answer must follow a schema or a grammar, which leaves no room for a picture or a note.
    pub fn is_structured(&self) -> bool {
        self.room == Room::Nothing
    }

    /// Whether a tool can be added without changing what the client asked for.
    pub fn has_room_for_tools(&self) -> bool {
        self.room == Room::Tools
    }
}

/// One message of a request.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub(super) message: Json<'a>,
    content: Option<Place>,
    role: Role,
}

impl<'a> Turn<'a> {
    pub fn role(self) -> Role {
        self.role
    }

    /// The turn's content. One plain string is one part.
    pub fn parts(self) -> impl Iterator<Item = Part<'a>> {
        parts_of(self.content.map(|place| self.message.beside(place))).map(read_part)
    }

    /// The parts that are text.
    pub fn texts(self) -> impl Iterator<Item = Text<'a>> {
        self.parts().filter_map(|part| match part {
            Part::Text(text) => Some(text),
            Part::Image(_) | Part::Other => None,
        })
    }

    /// The URLs of an answer's images. OpenRouter puts them beside the content, and some clients send them back so.
    pub fn images(self) -> impl Iterator<Item = Text<'a>> {
        let in_content = self.parts().filter_map(|part| match part {
            Part::Image(url) => Some(url),
            Part::Text(_) | Part::Other => None,
        });
        let apart = self
            .message
            .items("images")
            .map(|image| match read_part(image) {
                Part::Image(url) | Part::Text(url) => url,
                Part::Other => Text::default(),
            });
        in_content.chain(apart)
    }

    /// Whether an answer called tools.
    pub fn has_calls(self) -> bool {
        self.message
            .get("tool_calls")
            .is_some_and(|calls| !calls.is_blank())
    }

    /// The reasoning that the client has sent back with an answer.
    pub fn thoughts(self) -> impl Iterator<Item = (ThoughtField, Text<'a>)> {
        ThoughtField::ALL
            .into_iter()
            .filter_map(move |field| Some((field, self.message.get(field.0)?.text()?)))
    }
}

/// A message's content: one string, or the elements of its array.
pub(super) fn raw_parts(message: Json) -> impl Iterator<Item = Json> {
    parts_of(message.get("content"))
}

fn parts_of(content: Option<Json>) -> impl Iterator<Item = Json> {
    let list = content.filter(|content| content.is_array());
    let single = content.filter(|content| !content.is_array());
    list.into_iter().flat_map(Json::children).chain(single)
}

pub(super) fn read_part(part: Json) -> Part {
    if let Some(text) = part.text() {
        return Part::Text(text);
    }
    match part.text_at("type").escaped() {
        b"text" => part
            .get("text")
            .and_then(Json::text)
            .map_or(Part::Other, Part::Text),
        b"image_url" | b"input_image" | b"image" => {
            let url = part
                .get("image_url")
                .map(|image| image.text().unwrap_or_else(|| image.text_at("url")));
            Part::Image(url.unwrap_or_default())
        }
        _ => Part::Other,
    }
}
