//! What the APIs' requests have in common: roles, content that is a string or a list of parts, and a list of tools.

use bytes::Bytes;
use serde_json::Value;

use super::{
    AnswerEdit, Edits, Message, Part, PromptEdit, Request, Role, ThoughtField, Turn, TurnEdit,
    request::{Kind, Turns},
};
use crate::{
    net::budget,
    wire::{
        json::{Json, Text, quote},
        splice::{Runs, Splices},
    },
};

pub(super) fn role_of(message: Json) -> Role {
    match message.text_at("role").escaped() {
        b"system" | b"developer" => Role::System,
        b"user" => Role::User,
        b"assistant" => Role::Assistant,
        _ => Role::Tool,
    }
}

/// The parts of some content: the one string, or the elements of the array.
pub(super) fn parts_of(content: Option<Json>) -> impl Iterator<Item = Json> {
    let list = content.filter(|content| content.is_array());
    let single = content.filter(|content| !content.is_array());
    list.into_iter().flat_map(Json::children).chain(single)
}

/// What a part is, and the string that has its text or its URL.
pub(super) fn read_part(part: Json) -> (Kind, Option<Json>) {
    if part.text().is_some() {
        return (Kind::Text, Some(part));
    }
    match part.text_at("type").escaped() {
        b"text" | b"input_text" | b"output_text" => match part.get("text") {
            Some(text) if text.text().is_some() => (Kind::Text, Some(text)),
            _ => (Kind::OtherPart, None),
        },
        b"image_url" | b"input_image" | b"image" => {
            let image = part.get("image_url");
            (
                Kind::Image,
                image.map(|image| image.get("url").unwrap_or(image)),
            )
        }
        _ => (Kind::OtherPart, None),
    }
}

impl Turns {
    /// Adds the parts of some content to the latest turn.
    pub(super) fn add_content(&mut self, content: Option<Json>) {
        for part in parts_of(content) {
            let (kind, string) = read_part(part);
            self.add(kind, part, string);
        }
    }

    /// Adds the reasoning and the calls of an assistant's message to the latest turn.
    pub(super) fn add_thoughts_and_calls(&mut self, message: Json, fields: &[ThoughtField]) {
        for &field in fields {
            if let Some(thought) = message
                .get(field.name())
                .filter(|thought| thought.text().is_some())
            {
                self.add(Kind::Thought(field), thought, Some(thought));
            }
        }
        if let Some(calls) = message.get("tool_calls").filter(|calls| !calls.is_blank()) {
            self.add(Kind::Call, calls, None);
        }
    }
}

/// A part of a message's new content.
pub(super) enum EditedPart<'a> {
    /// A JSON string.
    Text(Bytes),
    /// The client's own text part, which may have fields beside its text.
    TextPart { raw: Bytes, quoted: Bytes },
    /// By its data URL.
    NewImage(&'a str),
    /// Any other part of the client's.
    Other(Bytes),
}

impl EditedPart<'_> {
    pub(super) fn quoted(&self) -> Option<&Bytes> {
        match self {
            Self::Text(quoted) | Self::TextPart { quoted, .. } => Some(quoted),
            Self::NewImage(_) | Self::Other(_) => None,
        }
    }

    fn is_empty_text(&self) -> bool {
        matches!(self, Self::Text(quoted) if Text::new(quoted).is_empty())
    }
}

/// The content of a turn that is not the assistant's, once it is edited. `body` is the request's.
pub(super) fn edited_parts<'a>(
    body: &Bytes,
    turn: Turn,
    edit: &PromptEdit<'a>,
) -> Vec<EditedPart<'a>> {
    let new_text = |text: &str| EditedPart::Text(quote(text).into());
    let mut parts = Vec::new();
    if let Some(attachment) = edit.attachment {
        parts.extend([
            EditedPart::NewImage(attachment.data_url),
            new_text(attachment.caption),
        ]);
    }
    let mut new_texts = edit.texts.iter().peekable();
    let mut new_images = edit.images.iter().peekable();
    for (index, (value, part)) in turn.raw_parts().enumerate() {
        let raw = body.slice(value.range());
        match part {
            Part::Text(old) => parts.push(match new_texts.next_if(|(place, _)| *place == index) {
                Some((_, text)) => new_text(text),
                None if value.is_object() => EditedPart::TextPart {
                    raw,
                    quoted: body.slice_ref(old.quoted()),
                },
                None => EditedPart::Text(raw),
            }),
            Part::Image(_) => match new_images.next_if(|(place, _)| *place == index) {
                Some((_, url)) => parts.extend(url.map(EditedPart::NewImage)),
                None => parts.push(EditedPart::Other(raw)),
            },
            Part::Other => parts.push(EditedPart::Other(raw)),
        }
    }
    parts.extend(edit.note.as_deref().map(new_text));
    parts
}

/// The parts' texts as one JSON string, with a blank line between them.
pub(super) fn join_texts(parts: &[EditedPart]) -> Vec<Bytes> {
    let mut runs = Runs::default();
    runs.copy("\"");
    for (place, quoted) in parts.iter().filter_map(EditedPart::quoted).enumerate() {
        runs.copy(if place > 0 { "\\n\\n" } else { "" });
        runs.share(quoted, 1..quoted.len() - 1);
    }
    runs.copy("\"");
    runs.finish()
}

/// How an API writes the parts that we add.
pub(super) struct PartForms {
    /// A text part, up to its string.
    pub text_opening: &'static str,
    pub image: fn(&str) -> Value,
}

/// Content that is all text becomes one string, since some servers refuse any list of parts.
pub(super) fn write_content(parts: &[EditedPart], forms: &PartForms) -> Vec<Bytes> {
    if parts.iter().all(|part| part.quoted().is_some()) {
        return join_texts(parts);
    }
    let mut runs = Runs::default();
    let kept = parts.iter().filter(|part| !part.is_empty_text());
    for (place, part) in kept.enumerate() {
        runs.copy(if place > 0 { "," } else { "[" });
        match part {
            EditedPart::Text(quoted) => {
                runs.copy(forms.text_opening);
                runs.add(quoted.clone());
                runs.copy("}");
            }
            EditedPart::NewImage(url) => runs.add((forms.image)(url).to_string()),
            EditedPart::TextPart { raw, .. } | EditedPart::Other(raw) => runs.add(raw.clone()),
        }
    }
    runs.copy("]");
    runs.finish()
}

/// What differs between the APIs whose conversation is a list `messages`.
pub(super) struct MessageForms {
    /// Messages of ours, with commas between them.
    pub write_all: fn(&[Message]) -> String,
    /// An answer's content, from its new text as a JSON string.
    pub answer_content: fn(Turn, Bytes) -> Vec<Bytes>,
    /// Gives a turn that is not the assistant's its new content.
    pub set_prompt: fn(&mut Splices, Turn, Vec<EditedPart>),
}

/// Makes the edits to the messages and to the tools.
pub(super) fn edit_messages<'r>(
    request: &'r Request,
    edits: &Edits,
    forms: &MessageForms,
) -> Splices<'r> {
    let mut splices = Splices::new(request.body());
    for (index, edit) in &edits.turns {
        let turn = request.turn(*index);
        match edit {
            TurnEdit::Answer(edit) => {
                splices.replace(turn.message, edited_answer(turn, edit, forms))
            }
            TurnEdit::Prompt(edit) => {
                (forms.set_prompt)(&mut splices, turn, edited_parts(request.body(), turn, edit))
            }
            TurnEdit::Replace(messages) => {
                splices.replace(turn.message, [(forms.write_all)(messages).into()])
            }
        }
    }
    if !edits.appended.is_empty()
        && let Some(list) = request.root().get("messages")
    {
        splices.append(list, [(forms.write_all)(&edits.appended).into()]);
    }
    add_tools(&mut splices, request.root(), edits.tools);
    splices
}

/// An assistant's message once it is edited, behind the messages that go before it.
fn edited_answer(turn: Turn, edit: &AnswerEdit, forms: &MessageForms) -> Vec<Bytes> {
    let message = turn.message;
    let mut runs = Runs::default();
    if !edit.before.is_empty() {
        runs.add((forms.write_all)(&edit.before) + ",");
    }
    let thoughts: Vec<_> = edit
        .thoughts
        .iter()
        .map(|(field, text)| (field.name(), quote(text)))
        .collect();
    let mut changes: Vec<_> = thoughts
        .iter()
        .map(|(field, quoted)| {
            (
                *field,
                Some(quoted.as_str()).filter(|quoted| *quoted != "\"\""),
            )
        })
        .collect();
    let Some(text) = &edit.text else {
        runs.add(message.with(&changes));
        return runs.finish();
    };
    // The content may be large, so it is not copied into the message but follows it.
    changes.extend([("content", None), ("images", None)]);
    let mut rest = message.with(&changes);
    rest.pop();
    runs.add(rest + ",\"content\":");
    for run in (forms.answer_content)(turn, budget::count(quote(text))) {
        runs.add(run);
    }
    runs.copy("}");
    runs.finish()
}

/// The values as JSON, with commas between them.
pub(super) fn joined(values: impl IntoIterator<Item = Value>) -> String {
    let written: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
    written.join(",")
}

/// Puts our tools' schemas after the client's own.
pub(super) fn add_tools(splices: &mut Splices, request: Json, schemas: &[Bytes]) {
    let [first, rest @ ..] = schemas else { return };
    let rest = rest.iter().flat_map(|tool| [",".into(), tool.clone()]);
    let ours = [first.clone()].into_iter().chain(rest);
    match request.get("tools").filter(|theirs| !theirs.is_blank()) {
        Some(theirs) => splices.append(theirs, ours),
        None => splices.set(
            request,
            "tools",
            ["[".into()].into_iter().chain(ours).chain(["]".into()]),
        ),
    }
}
