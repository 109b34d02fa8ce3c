//! What a chat request asks for.

use bytes::Bytes;

use crate::{
    api::{Framing, Part, Role, ThoughtField},
    wire::json::{Document, Error, Json, Place, Shape, Text},
};

const SHAPE: Shape = Shape(&[
    (
        "messages",
        Shape(&[("content", Shape(&[("image_url", Shape::FLAT)]))]),
    ),
    ("tools", Shape(&[("function", Shape::FLAT)])),
    ("response_format", Shape::FLAT),
    ("stream_options", Shape::FLAT),
]);

/// The fields, of one server or another, that bind the answer to a schema or a grammar.
const CONSTRAINTS: [&str; 9] = [
    "grammar",
    "json_schema",
    "grammar_string",
    "regex_pattern",
    "structured_outputs",
    "guided_json",
    "guided_grammar",
    "guided_regex",
    "guided_choice",
];
/// No server has a model with a longer name, and the name is copied and matched in many places.
const LONGEST_MODEL: usize = 4096;

/// A client's request, with its bytes. It has at least one turn.
pub struct Request {
    pub(super) document: Document<Bytes>,
    turns: Vec<Place>,
    /// Empty when the request names none, as llama.cpp's UI may not.
    pub model: String,
    pub framing: Framing,
}

impl Request {
    /// A body that is JSON but no chat counts as a fault of syntax.
    pub fn parse(body: Bytes) -> Result<Self, Error> {
        let document = Document::parse(body, &SHAPE)?;
        let root = document.root();
        let turns: Vec<Place> = root.items("messages").map(Json::place).collect();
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
        Ok(Self {
            document,
            turns,
            model,
            framing,
        })
    }

    pub fn body(&self) -> &Bytes {
        self.document.source()
    }

    pub fn turn(&self, index: usize) -> Turn<'_> {
        Turn(self.document.at(self.turns[index]))
    }

    pub fn turns(&self) -> impl DoubleEndedIterator<Item = Turn<'_>> + ExactSizeIterator {
        self.turns
            .iter()
            .map(|&place| Turn(self.document.at(place)))
    }

    pub fn last_index(&self) -> usize {
        self.turns.len() - 1
    }

    pub fn has_tools(&self) -> bool {
        self.document.root().items("tools").next().is_some()
    }

    pub fn has_tool(&self, name: &str) -> bool {
        let mut functions = self
            .document
            .root()
            .items("tools")
            .filter_map(|tool| tool.get("function"));
        functions.any(|function| function.text_at("name").is(name))
    }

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
        let root = self.document.root();
        let format = root
            .get("response_format")
            .and_then(|format| format.get("type"));
        format.is_some_and(|kind| !kind.is("\"text\""))
            || root
                .children()
                .any(|field| CONSTRAINTS.iter().any(|key| field.has_key(key)) && !field.is_blank())
    }

    /// Whether a tool can be added without changing what the client asked for.
    pub fn has_room_for_tools(&self) -> bool {
        let root = self.document.root();
        root.number_at("n").is_none_or(|choices| choices <= 1)
            && root.get("tool_choice").is_none_or(|choice| choice.is("\"auto\""))
            && root.get("tools").is_none_or(Json::is_array)
            // Servers refuse the old function calling next to the new.
            && root.get("functions").is_none()
    }
}

/// One message of a request.
#[derive(Clone, Copy)]
pub struct Turn<'a>(pub(super) Json<'a>);

impl<'a> Turn<'a> {
    pub fn role(self) -> Role {
        match self.0.text_at("role").escaped() {
            b"system" | b"developer" => Role::System,
            b"user" => Role::User,
            b"assistant" => Role::Assistant,
            _ => Role::Tool,
        }
    }

    pub fn parts(self) -> impl Iterator<Item = Part<'a>> {
        raw_parts(self.0).map(read_part)
    }

    pub fn texts(self) -> impl Iterator<Item = Text<'a>> {
        self.parts().filter_map(|part| match part {
            Part::Text(text) => Some(text),
            Part::Image(_) | Part::Other => None,
        })
    }

    /// Whether an answer has pictures beside its content. OpenRouter puts them there, and some clients send them back.
    pub fn has_pictures_apart(self) -> bool {
        self.0
            .get("images")
            .is_some_and(|images| !images.is_blank())
    }

    pub fn has_calls(self) -> bool {
        self.0
            .get("tool_calls")
            .is_some_and(|calls| !calls.is_blank())
    }

    pub fn thoughts(self) -> impl Iterator<Item = (ThoughtField, Text<'a>)> {
        ThoughtField::ALL
            .into_iter()
            .filter_map(move |field| Some((field, self.0.get(field.0)?.text()?)))
    }
}

/// A message's content: one string, or the elements of its array.
pub(super) fn raw_parts(message: Json) -> impl Iterator<Item = Json> {
    let content = message.get("content");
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
