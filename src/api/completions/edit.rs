//! Splices edits into a request.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{THOUGHT_FIELDS, write_call};
use crate::{
    api::{
        AnswerEdit, Edits, Message, Part, Reasoning, Request, Turn, TurnEdit,
        messages::{self, PartForms, Piece, write_content},
    },
    wire::splice::Splices,
};

const FORMS: PartForms = PartForms {
    text_opening: r#"{"type":"text","text":"#,
    image: |url| json!({"type": "image_url", "image_url": {"url": url}}),
};

pub(super) fn edit(request: &Request, edits: Edits) -> Vec<Bytes> {
    let root = request.root();
    let mut splices = Splices::new(request.body());
    for (index, edit) in edits.turns {
        let turn = request.turn(index);
        match edit {
            TurnEdit::Answer(edit) => splices.replace(turn.message, answer(turn, &edit)),
            TurnEdit::Prompt(edit) => {
                let pieces = messages::edited_pieces(request.body(), turn, &edit);
                splices.set(turn.message, "content", write_content(&pieces, &FORMS));
            }
            TurnEdit::Replace(messages) => {
                splices.replace(turn.message, [write_all(&messages).into()])
            }
        }
    }
    if !edits.appended.is_empty()
        && let Some(list) = root.get("messages")
    {
        splices.append(list, [write_all(&edits.appended).into()]);
    }
    messages::add_tools(&mut splices, root, edits.tools);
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

fn answer(turn: Turn, edit: &AnswerEdit) -> Vec<Bytes> {
    messages::edited_answer(turn.message, edit, write_all(&edit.before), |text| {
        let others = turn
            .raw_parts()
            .filter(|(_, part)| matches!(part, Part::Other));
        let mut pieces: Vec<Piece> = others
            .map(|(part, _)| Piece::Other(Bytes::copy_from_slice(part.raw())))
            .collect();
        pieces.push(Piece::Text(text));
        write_content(&pieces, &FORMS)
    })
}

fn write_all(list: &[Message]) -> String {
    messages::joined(list.iter().map(write))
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
            // A record may come from another API, whose fields a server would refuse here.
            let is_known = |name: &str| {
                name == Reasoning::BLOCKS || THOUGHT_FIELDS.iter().any(|field| field.name() == name)
            };
            for (field, value) in reasoning.iter().flat_map(|reasoning| &reasoning.0) {
                if is_known(field) {
                    written[field] = value.clone();
                }
            }
            written
        }
    }
}
