//! What a request is for.

use super::{
    command::{self, Command, Typed, Verb},
    history::whole_text,
    side_requests::SideRequests,
    words::{self, Sender},
};
use crate::{
    api::{Request, Role},
    draw::{Order, Writer},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Intent {
    /// A turn of a conversation, in which the model may draw.
    Chat,
    /// The frontend asks for itself, for a title or a summary. Nobody reads the answer as part of the chat.
    SideRequest,
    /// The answer must follow a schema or a grammar, and has no room for a picture or a note.
    Structured,
    /// `/image TEXT`: the model writes the prompt, and any options hold as they were typed. Failing that, it is taken for a `/draw`.
    Image(char, Typed),
    /// `/draw TEXT`, which needs no model. Here and in `Image`, the `char` is the sign that was typed: `/` or `!`.
    Draw(char, Typed),
}

impl Intent {
    /// A command in a structured or a side request is only text.
    pub fn of(request: &Request, side_requests: &SideRequests, sender: Sender) -> Self {
        if request.is_structured() {
            return Self::Structured;
        }
        if side_requests.matches(request) {
            return Self::SideRequest;
        }
        let Some(Command { sign, verb, text }) = words::unanswered_command(request, sender) else {
            return Self::of_forced_picture(request).unwrap_or(Self::Chat);
        };
        match command::read(&text) {
            Typed::Order(order) if verb == Verb::Image && !order.prompt.is_empty() => {
                Self::Image(sign, Typed::Order(order))
            }
            typed => Self::Draw(sign, typed),
        }
    }

    /// A client that forces its API's tool for pictures means what `/image` does.
    fn of_forced_picture(request: &Request) -> Option<Self> {
        let last = request.turn(request.last_index());
        if !request.settings.picture_tool.as_ref()?.is_forced || last.role() != Role::User {
            return None;
        }
        let order = Order {
            writer: Writer::Program,
            prompt: whole_text(last),
            ..Order::default()
        };
        Some(Self::Image('/', Typed::Order(order.into())))
    }

    /// Whether the answer has room for a picture.
    pub fn may_draw(&self) -> bool {
        !matches!(self, Self::SideRequest | Self::Structured)
    }
}
