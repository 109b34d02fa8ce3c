//! What a chat request asks for.

use std::borrow::Cow;

use bytes::Bytes;

use super::{
    json::{self, Json},
    message,
};

pub struct ChatRequest<'a> {
    pub bytes: &'a Bytes,
    pub root: Json<'a>,
    /// Empty when the request names none, as llama.cpp's UI may not.
    pub model: Cow<'a, str>,
    pub streamed: bool,
}

/// The top level of a JSON body.
pub fn parse_body(bytes: &[u8]) -> Result<Json<'_>, json::Error> {
    Json::parse(simdutf8::basic::from_utf8(bytes).map_err(|_| json::Error::Syntax)?)
}

impl<'a> ChatRequest<'a> {
    pub fn parse(bytes: &'a Bytes) -> Result<Self, json::Error> {
        let root = parse_body(bytes)?;
        if root.items("messages").is_empty() {
            return Err(json::Error::Syntax);
        }
        let model = json::unescape(root.escaped_at("model"));
        let streamed = root.get("stream").is_some_and(|stream| stream.raw == "true");
        Ok(Self { bytes, root, model, streamed })
    }

    pub fn messages(&self) -> &[Json<'a>] {
        self.root.items("messages")
    }

    pub fn has_tool(&self, name: &str) -> bool {
        self.root.items("tools").iter().any(|tool| tool.get("function").is_some_and(|f| f.escaped_at("name") == name))
    }

    pub fn wants_usage(&self) -> bool {
        let options = self.root.get("stream_options").and_then(|options| Json::parse(options.raw).ok());
        options.is_some_and(|options| options.get("include_usage").is_some_and(|wanted| wanted.raw == "true"))
    }

    /// Whether the answer must follow a schema or a grammar, which leaves no room for a picture or a note.
    pub fn is_structured(&self) -> bool {
        self.root.children.iter().any(|field| match &*field.key {
            "response_format" => field.get("type").is_some_and(|kind| kind.raw != "\"text\""),
            "grammar" | "json_schema" | "grammar_string" | "regex_pattern" | "structured_outputs" | "guided_json"
            | "guided_grammar" | "guided_regex" | "guided_choice" => !matches!(field.raw, "null" | "\"\"" | "{}"),
            _ => false,
        })
    }

    /// Whether a tool can be added without changing what the client asked for.
    pub fn has_room_for_tools(&self) -> bool {
        self.root.number("n").is_none_or(|n| n <= 1)
            && self.root.get("tool_choice").is_none_or(|choice| choice.raw == "\"auto\"")
            && self.root.get("tools").is_none_or(Json::is_array)
            // Servers refuse the old function calling next to the new.
            && self.root.get("functions").is_none()
            && self.messages().last().is_some_and(|last| message::role(last) != "assistant")
    }
}
