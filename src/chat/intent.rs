//! What a request is for.

use super::{
    command::{self, Verb},
    side_requests::SideRequests,
    words::{self, Sender},
};
use crate::{api::completions::Request, draw::Arguments};

#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    /// A turn of a conversation, in which the model may draw.
    Chat,
    /// The frontend asks for itself, for a title or a summary. Nobody reads the answer as part of the chat.
    SideRequest,
    /// The answer must follow a schema or a grammar, and has no room for a picture or a note.
    Structured,
    /// `/image TEXT`: the model writes the call.
    Image(String),
    /// `/draw TEXT`, which needs no model.
    Draw(Arguments),
    /// A command, and what is wrong with it.
    Mistyped(String),
}

impl Intent {
    /// A command in a structured or a side request is only text.
    pub fn of(request: &Request, side_requests: &SideRequests, sender: Sender) -> Self {
        if request.is_structured() {
            return Self::Structured;
        }
        if side_requests.include(request) {
            return Self::SideRequest;
        }
        match words::unanswered_command(request, sender) {
            None => Self::Chat,
            Some((verb, text)) => match command::parse_draw(&text) {
                // What follows `/image` is the model's to read, options and all.
                _ if verb == Verb::Image && command::check_prompt(&text).is_ok() => {
                    Self::Image(text)
                }
                Ok(arguments) => Self::Draw(arguments),
                Err(why) => Self::Mistyped(why),
            },
        }
    }

    /// Whether the answer has room for a picture.
    pub fn may_draw(&self) -> bool {
        !matches!(self, Self::SideRequest | Self::Structured)
    }
}
