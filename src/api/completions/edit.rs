//! Splices edits into a request. Whatever is not edited keeps its bytes.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    Request,
    request::{raw_parts, read_part},
    write_call,
};
use crate::{
    api::{AnswerEdit, Edits, Message, Part, PromptEdit, TurnEdit},
    net::budget,
    wire::{
        json::{Json, Text, quote},
        splice::{Runs, Splices},
    },
};

impl Request {
    /// The body of the edited request.
    pub fn edited(&self, edits: Edits) -> Vec<Bytes> {
        let root = self.document.root();
        let mut splices = Splices::new(self.body());
        for (index, edit) in edits.turns {
            let message = self.turn(index).message;
            match edit {
                TurnEdit::Answer(edit) => splices.replace(message, answer(message, edit)),
                TurnEdit::Prompt(edit) => {
                    splices.set(message, "content", self.prompt_content(message, &edit))
                }
                TurnEdit::Replace(messages) => {
                    splices.replace(message, [write_all(&messages).into()])
                }
            }
        }
        if !edits.appended.is_empty()
            && let Some(list) = root.get("messages")
        {
            splices.append(list, [write_all(&edits.appended).into()]);
        }
        if let [first, rest @ ..] = edits.tools {
            let rest = rest.iter().flat_map(|tool| [",".into(), tool.clone()]);
            let ours = [first.clone()].into_iter().chain(rest);
            match root.get("tools").filter(|theirs| !theirs.is_blank()) {
                Some(theirs) => splices.append(theirs, ours),
                None => splices.set(
                    root,
                    "tools",
                    ["[".into()].into_iter().chain(ours).chain(["]".into()]),
                ),
            }
        }
        if let Some(name) = edits.forced_tool {
            let choice = json!({"type": "function", "function": {"name": name}});
            splices.set(root, "tool_choice", [choice.to_string().into()]);
        }
        if let Some(limit) = edits.max_tokens {
            // Every server knows the first name, and some prefer another if it is there.
            for name in ["max_tokens", "max_completion_tokens", "n_predict"] {
                if name == "max_tokens" || root.get(name).is_some() {
                    splices.set(root, name, [limit.to_string().into()]);
                }
            }
        }
        splices.finish()
    }

    fn prompt_content(&self, message: Json, edit: &PromptEdit) -> Vec<Bytes> {
        let new_text = |text: &str| Piece::Text(quote(text).into());
        let new_image = |url: &str| {
            Piece::Other(
                json!({"type": "image_url", "image_url": {"url": url}})
                    .to_string()
                    .into(),
            )
        };
        let mut pieces = Vec::new();
        if let Some(attachment) = edit.attachment {
            pieces.extend([new_image(attachment.data_url), new_text(attachment.caption)]);
        }
        let mut new_texts = edit.texts.iter().peekable();
        let mut new_images = edit.images.iter().peekable();
        for (index, part) in raw_parts(message).enumerate() {
            let raw = self.body().slice(part.range());
            match read_part(part) {
                Part::Text(old) => {
                    pieces.push(match new_texts.next_if(|(place, _)| *place == index) {
                        Some((_, text)) => new_text(text),
                        None if part.is_object() => Piece::TextPart {
                            raw,
                            quoted: self.body().slice_ref(old.quoted()),
                        },
                        None => Piece::Text(raw),
                    })
                }
                Part::Image(_) => match new_images.next_if(|(place, _)| *place == index) {
                    Some((_, url)) => pieces.extend(url.map(new_image)),
                    None => pieces.push(Piece::Other(raw)),
                },
                Part::Other => pieces.push(Piece::Other(raw)),
            }
        }
        pieces.extend(edit.note.as_deref().map(new_text));
        write_content(&pieces)
    }
}

/// A part of a message's new content.
enum Piece {
    /// A JSON string.
    Text(Bytes),
    /// The client's own text part, which may have fields beside its text.
    TextPart {
        raw: Bytes,
        quoted: Bytes,
    },
    Other(Bytes),
}

impl Piece {
    fn quoted(&self) -> Option<&Bytes> {
        match self {
            Self::Text(quoted) | Self::TextPart { quoted, .. } => Some(quoted),
            Self::Other(_) => None,
        }
    }
}

/// Content that is all text becomes one string, since some servers refuse any list of parts.
fn write_content(pieces: &[Piece]) -> Vec<Bytes> {
    let mut runs = Runs::default();
    if pieces.iter().all(|piece| piece.quoted().is_some()) {
        runs.copy("\"");
        for (place, quoted) in pieces.iter().filter_map(Piece::quoted).enumerate() {
            runs.copy(if place > 0 { "\\n\\n" } else { "" });
            runs.share(quoted, 1..quoted.len() - 1);
        }
        runs.copy("\"");
        return runs.finish();
    }
    let is_empty_text =
        |piece: &&Piece| matches!(piece, Piece::Text(quoted) if Text::new(quoted).is_empty());
    for (place, piece) in pieces
        .iter()
        .filter(|piece| !is_empty_text(piece))
        .enumerate()
    {
        runs.copy(if place > 0 { "," } else { "[" });
        match piece {
            Piece::Text(quoted) => {
                runs.copy(r#"{"type":"text","text":"#);
                runs.add(quoted.clone());
                runs.copy("}");
            }
            Piece::TextPart { raw, .. } | Piece::Other(raw) => runs.add(raw.clone()),
        }
    }
    runs.copy("]");
    runs.finish()
}

fn answer(message: Json, edit: AnswerEdit) -> Vec<Bytes> {
    let mut runs = Runs::default();
    if !edit.before.is_empty() {
        runs.add(write_all(&edit.before) + ",");
    }
    let thoughts: Vec<_> = edit
        .thoughts
        .iter()
        .map(|(field, text)| (field.0, quote(text)))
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
    let Some(text) = edit.text else {
        runs.add(message.with(&changes));
        return runs.finish();
    };
    // The content may be large, so it is not copied into the message but follows it.
    changes.extend([("content", None), ("images", None)]);
    let mut rest = message.with(&changes);
    rest.pop();
    runs.add(rest + ",\"content\":");
    let others = raw_parts(message).filter(|part| matches!(read_part(*part), Part::Other));
    let mut pieces: Vec<Piece> = others
        .map(|part| Piece::Other(Bytes::copy_from_slice(part.raw())))
        .collect();
    pieces.push(Piece::Text(budget::count(quote(&text))));
    for run in write_content(&pieces) {
        runs.add(run);
    }
    runs.copy("}");
    runs.finish()
}

/// The messages, joined by commas.
fn write_all(messages: &[Message]) -> String {
    messages
        .iter()
        .map(|message| write(message).to_string())
        .collect::<Vec<_>>()
        .join(",")
}

fn write(message: &Message) -> Value {
    match message {
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Assistant(text) => json!({"role": "assistant", "content": text}),
        Message::Result { call_id, text } => {
            json!({"role": "tool", "tool_call_id": call_id, "content": text})
        }
        Message::Calls {
            text,
            calls,
            reasoning,
        } => {
            let calls: Value = calls.iter().map(write_call).collect();
            let mut written = json!({"role": "assistant", "content": text, "tool_calls": calls});
            for (field, value) in reasoning.iter().flat_map(|reasoning| &reasoning.0) {
                written[field] = value.clone();
            }
            written
        }
    }
}
