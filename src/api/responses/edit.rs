//! Splices edits into a request.

use bytes::Bytes;
use serde_json::{Value, json};

use super::{
    call_item, message_item, new_id, reasoning_item,
    request::{ItemKind, is_picture_tool},
    text_part,
};
use crate::{
    api::{
        AnswerEdit, Edits, Message, Request, Role, ThoughtField, Turn, TurnEdit,
        messages::{self, PartForms, write_content},
    },
    net::budget,
    wire::{
        json::{Document, Json, Shape},
        splice::{Runs, Splices},
    },
};

const FORMS: PartForms = PartForms {
    text_opening: r#"{"type":"input_text","text":"#,
    image: |url| json!({"type": "input_image", "image_url": url, "detail": "auto"}),
};

pub(super) fn edit(request: &Request, mut edits: Edits) -> Vec<Bytes> {
    let root = request.root();
    let mut splices = Splices::new(request.body());
    if let Some(input) = root.get("input") {
        if input.is_array() {
            edit_items(&mut splices, request, input, &mut edits);
        } else if !(edits.turns.is_empty() && edits.appended.is_empty()) {
            splices.replace(input, string_as_items(request, input, &edits));
        }
    }
    edit_tools(&mut splices, request, &edits);
    if let Some(limit) = edits.max_tokens {
        splices.set(root, "max_output_tokens", [limit.to_string().into()]);
        // Only a warm-up sets a limit, and its answer is not worth storing.
        splices.set(root, "store", ["false".into()]);
    }
    splices.finish()
}

fn edit_items(splices: &mut Splices, request: &Request, input: Json, edits: &mut Edits) {
    let mut is_rewritten = vec![false; request.turns().len()];
    for (index, edit) in std::mem::take(&mut edits.turns) {
        let turn = request.turn(index);
        let last = turn.items().last().unwrap_or(turn.message);
        match edit {
            TurnEdit::Answer(edit) => {
                splices.replace_all(turn.message, last, edited_answer(request, turn, &edit))
            }
            TurnEdit::Replace(messages) => {
                // The messages stand for the turn's text, and for nothing else in it.
                let others = turn
                    .items()
                    .filter(|item| matches!(ItemKind::of(*item), ItemKind::Call | ItemKind::Other));
                let others =
                    others.flat_map(|item| [request.body().slice(item.range()), ",".into()]);
                splices.replace_all(
                    turn.message,
                    last,
                    others.chain([write_all(&messages).into()]),
                );
            }
            TurnEdit::Prompt(edit) => {
                let parts = messages::edited_parts(request.body(), turn, &edit);
                let member = if ItemKind::of(turn.message) == ItemKind::Result {
                    "output"
                } else {
                    "content"
                };
                splices.set(turn.message, member, write_content(&parts, &FORMS));
            }
        }
        is_rewritten[index] = true;
    }
    if !edits.tools.is_empty() {
        // SDKs leave out the type of an assistant's message, as OpenAI allows, and llama-server refuses that.
        let others = request
            .turns()
            .zip(is_rewritten)
            .filter(|(_, is_rewritten)| !is_rewritten);
        for item in others.flat_map(|(turn, _)| turn.items()) {
            if item.get("type").is_none()
                && ItemKind::of(item) == ItemKind::Message(Role::Assistant)
            {
                splices.set(item, "type", ["\"message\"".into()]);
            }
        }
    }
    if !edits.appended.is_empty() {
        splices.append(input, [write_all(&edits.appended).into()]);
    }
}

/// An input that is one string, as an edited list of items.
fn string_as_items(request: &Request, input: Json, edits: &Edits) -> Vec<Bytes> {
    let content = match edits.turns.first() {
        Some((_, TurnEdit::Prompt(edit))) => write_content(
            &messages::edited_parts(request.body(), request.turn(0), edit),
            &FORMS,
        ),
        _ => vec![request.body().slice(input.range())],
    };
    let mut runs = Runs::default();
    runs.copy(r#"[{"role":"user","content":"#);
    content.into_iter().for_each(|run| runs.add(run));
    runs.copy("}");
    if !edits.appended.is_empty() {
        runs.add(format!(",{}", write_all(&edits.appended)));
    }
    runs.copy("]");
    runs.finish()
}

/// One message takes the place of all the turn's messages. Reasoning stays only with a call that follows it: servers
/// bind it to the next item, and the reasoning that led to our calls comes back with them.
fn edited_answer(request: &Request, turn: Turn, edit: &AnswerEdit) -> Vec<Bytes> {
    let mut written: Vec<Bytes> = Vec::new();
    if !edit.before.is_empty() {
        written.push(write_all(&edit.before).into());
    }
    let mut items = turn
        .items()
        .map(|item| (ItemKind::of(item), request.body().slice(item.range())))
        .peekable();
    let mut kept = Vec::new();
    while let Some((kind, raw)) = items.next() {
        let stays = match kind {
            _ if edit.text.is_none() => true,
            ItemKind::Message(_) => false,
            ItemKind::Reasoning => items
                .peek()
                .is_some_and(|(next, _)| *next == ItemKind::Call),
            ItemKind::Call | ItemKind::Result | ItemKind::Other => true,
        };
        if stays {
            kept.push(raw);
        }
    }
    if let Some(text) = edit
        .text
        .as_ref()
        .filter(|text| !text.is_empty() || kept.is_empty())
    {
        written.push(budget::count(assistant(text).to_string()));
    }
    let mut runs = Runs::default();
    for (place, item) in written.into_iter().chain(kept).enumerate() {
        runs.copy(if place > 0 { "," } else { "" });
        runs.add(item);
    }
    runs.finish()
}

/// Our tools stand in for the client's `image_generation`, where that is ours to run.
fn edit_tools(splices: &mut Splices, request: &Request, edits: &Edits) {
    let root = request.root();
    let ours: Vec<Bytes> = edits.tools.iter().filter_map(flattened).collect();
    if request.settings.picture_tool.is_some() {
        let theirs = root.items("tools").filter(|tool| !is_picture_tool(*tool));
        let theirs = theirs.map(|tool| request.body().slice(tool.range()));
        splices.set(root, "tools", Runs::array(theirs.chain(ours)));
    } else {
        messages::add_tools(splices, root, &ours);
    }
    match edits.forced_tool {
        Some(name) => splices.set(
            root,
            "tool_choice",
            [json!({"type": "function", "name": name}).to_string().into()],
        ),
        None if request.settings.forces_picture() => {
            splices.set(root, "tool_choice", ["\"auto\"".into()])
        }
        None => {}
    }
}

/// A schema of chat completions in this API's form. Here a tool is strict unless it says otherwise, and a strict one can
/// have no optional parameter.
fn flattened(schema: &Bytes) -> Option<Bytes> {
    let schema = Document::parse(schema, &Shape(&[("function", Shape::FLAT)])).ok()?;
    let function = schema.root().get("function")?;
    Some(
        function
            .with(&[("type", Some("\"function\"")), ("strict", Some("false"))])
            .into(),
    )
}

fn assistant(text: &str) -> Value {
    message_item(&new_id("msg"), json!([text_part(text)]))
}

fn write_all(list: &[Message]) -> String {
    messages::joined(list.iter().flat_map(write))
}

fn write(message: &Message) -> Vec<Value> {
    match message {
        Message::User(text) => vec![json!({"role": "user", "content": text})],
        Message::Assistant(text) => vec![assistant(text)],
        Message::Result { call_id, text } => {
            vec![json!({"type": "function_call_output", "call_id": call_id, "output": text})]
        }
        Message::Calls {
            text,
            calls,
            reasoning,
        } => {
            let mut items = Vec::new();
            // A summary is not the reasoning, and no server wants it back.
            let thought = reasoning.map_or("", |reasoning| {
                reasoning.text_in(ThoughtField::ReasoningText)
            });
            if !thought.is_empty() {
                items.push(reasoning_item(thought));
            }
            if !text.is_empty() {
                items.push(assistant(text));
            }
            items.extend(calls.iter().map(call_item));
            items
        }
    }
}
