//! Splices edits into a request.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{THOUGHT_FIELDS, write_call};
use crate::api::{
    Edits, Message, Part, Reasoning, Request, Turn,
    messages::{self, EditedPart, MessageForms, PartForms, write_content},
};

const PARTS: PartForms = PartForms {
    text_opening: r#"{"type":"text","text":"#,
    image: |url| json!({"type": "image_url", "image_url": {"url": url}}),
};

const MESSAGES: MessageForms = MessageForms {
    write_all: |list| messages::joined(list.iter().map(write)),
    answer_content,
    set_prompt: |splices, turn, parts| {
        splices.set(turn.message, "content", write_content(&parts, &PARTS))
    },
};

pub(super) fn edit(request: &Request, edits: &Edits) -> Vec<Bytes> {
    let root = request.root();
    let mut splices = messages::edit_messages(request, edits, &MESSAGES);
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

/// Any part that is neither text nor an image stays.
fn answer_content(turn: Turn, text: Bytes) -> Vec<Bytes> {
    let others = turn
        .raw_parts()
        .filter(|(_, part)| matches!(part, Part::Other));
    let mut parts: Vec<EditedPart> = others
        .map(|(part, _)| EditedPart::Other(Bytes::copy_from_slice(part.raw())))
        .collect();
    parts.push(EditedPart::Text(text));
    write_content(&parts, &PARTS)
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
