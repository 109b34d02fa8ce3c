//! Splices edits into a request. Ollama has no way to force a call, so that edit changes nothing.

use bytes::Bytes;
use serde_json::{Value, json};

use super::write_calls;
use crate::{
    api::{
        Edits, Message, Request, ToolCall, Turn,
        messages::{self, EditedPart, MessageForms},
    },
    wire::{
        json::quote,
        splice::{Runs, Splices},
    },
};

const MESSAGES: MessageForms = MessageForms {
    write_all,
    answer_content: |_, text| vec![text],
    set_prompt,
};

pub(super) fn edit(request: &Request, edits: &Edits) -> Vec<Bytes> {
    let root = request.root();
    let mut splices = messages::edit_messages(request, edits, &MESSAGES);
    if let Some(limit) = edits.max_tokens {
        // The other options stay, since Ollama loads the model again for another `num_ctx`.
        let options = match root.get("options").filter(|options| options.is_object()) {
            Some(options) => options.with(&[("num_predict", Some(&limit.to_string()))]),
            None => json!({"num_predict": limit}).to_string(),
        };
        splices.set(root, "options", [options.into()]);
    }
    splices.finish()
}

fn set_prompt(splices: &mut Splices, turn: Turn, parts: Vec<EditedPart>) {
    splices.set(turn.message, "content", messages::join_texts(&parts));
    if turn.images().next().is_none() && parts.iter().all(|part| part.quoted().is_some()) {
        return;
    }
    let images = parts.into_iter().filter_map(|part| match part {
        EditedPart::NewImage(url) => Some(quote(url.split_once(',')?.1).into()),
        EditedPart::Other(image) => Some(image),
        EditedPart::Text(_) | EditedPart::TextPart { .. } => None,
    });
    splices.set(turn.message, "images", Runs::array(images));
}

fn write_all(list: &[Message]) -> String {
    let mut latest_calls: &[ToolCall] = &[];
    messages::joined(list.iter().map(|message| {
        if let Message::Calls { calls, .. } = message {
            latest_calls = calls;
        }
        write(message, latest_calls)
    }))
}

/// A result names its tool, which is one of `latest_calls`.
fn write(message: &Message, latest_calls: &[ToolCall]) -> Value {
    match message {
        Message::User(text) => json!({"role": "user", "content": text}),
        Message::Assistant(text) => json!({"role": "assistant", "content": text}),
        Message::Result { call_id, text } => {
            let name = latest_calls
                .iter()
                .find(|call| call.id == *call_id)
                .map(|call| &call.name);
            json!({"role": "tool", "tool_call_id": call_id, "tool_name": name, "content": text})
        }
        Message::Calls {
            text,
            calls,
            reasoning,
        } => {
            let mut written =
                json!({"role": "assistant", "content": text, "tool_calls": write_calls(calls)});
            if let Some(thought) = reasoning
                .map(|reasoning| reasoning.text())
                .filter(|thought| !thought.is_empty())
            {
                written["thinking"] = thought.into();
            }
            written
        }
    }
}
