//! A round's reasoning, kept under the names that the upstream itself used: DeepSeek demands `reasoning_content` back,
//! Groq refuses it, and OpenRouter wants `reasoning_details`.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A field that holds reasoning as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ThoughtField {
    ReasoningContent,
    Reasoning,
    Thinking,
    ReasoningText,
    Summary,
}

impl ThoughtField {
    const ALL: [Self; 5] = [
        Self::ReasoningContent,
        Self::Reasoning,
        Self::Thinking,
        Self::ReasoningText,
        Self::Summary,
    ];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::ReasoningContent => "reasoning_content",
            Self::Reasoning => "reasoning",
            Self::Thinking => "thinking",
            Self::ReasoningText => "reasoning_text",
            Self::Summary => "summary_text",
        }
    }
}

/// The reasoning fields of one assistant message. Picture records store them in this form.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Reasoning(pub(super) Map<String, Value>);

impl Reasoning {
    /// The field that holds reasoning as a list of blocks.
    pub(super) const BLOCKS: &str = "reasoning_details";

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn text_in(&self, field: ThoughtField) -> &str {
        self.0
            .get(field.name())
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    /// The reasoning as text, under whichever name it came.
    pub fn text(&self) -> &str {
        ThoughtField::ALL
            .into_iter()
            .map(|field| self.text_in(field))
            .find(|text| !text.is_empty())
            .unwrap_or_default()
    }

    /// Adds to a field's text. Even an empty text creates the field, so that it is sent back as it came.
    pub fn add_text(&mut self, field: ThoughtField, more: &str) {
        match self.0.get_mut(field.name()) {
            Some(Value::String(text)) => text.push_str(more),
            _ => drop(self.0.insert(field.name().into(), more.into())),
        }
    }

    /// Adds the pieces of blocks in a JSON array.
    pub fn add_blocks(&mut self, raw: &[u8]) {
        for block in serde_json::from_slice::<Vec<Value>>(raw).unwrap_or_default() {
            if let Value::Array(blocks) = self
                .0
                .entry(Self::BLOCKS)
                .or_insert_with(|| Value::Array(Vec::new()))
            {
                add_block(blocks, block);
            }
        }
    }

    /// Adds a later round's reasoning, for an answer that is not streamed.
    pub(super) fn append(&mut self, later: &Self) {
        for (field, more) in &later.0 {
            match (self.0.get_mut(field), more) {
                (Some(Value::String(text)), Value::String(more)) => text.extend(["\n", more]),
                (Some(Value::Array(blocks)), Value::Array(more)) => {
                    blocks.extend(more.iter().cloned())
                }
                _ => drop(self.0.insert(field.clone(), more.clone())),
            }
        }
    }

    /// An encrypted block names the call that it belongs to, so it must follow when the call gets a new id.
    pub fn rename_call(&mut self, old: &str, new: &str) {
        let blocks = self
            .0
            .get_mut(Self::BLOCKS)
            .and_then(Value::as_array_mut)
            .into_iter()
            .flatten();
        for id in blocks
            .filter_map(|block| block.get_mut("id"))
            .filter(|id| **id == old)
        {
            *id = new.into();
        }
    }
}

/// A block's text comes in pieces, and its signature, which covers the whole text, in the last.
fn add_block(blocks: &mut Vec<Value>, block: Value) {
    let is_text = matches!(
        block["type"].as_str(),
        Some("reasoning.text" | "reasoning.summary")
    );
    let continued = blocks
        .last_mut()
        .filter(|last| is_text && last["type"] == block["type"] && last["index"] == block["index"]);
    let Some(Value::Object(last)) = continued else {
        return blocks.push(block);
    };
    for (key, value) in block.as_object().into_iter().flatten() {
        match (last.get_mut(key), value) {
            (Some(Value::String(text)), Value::String(more))
                if key == "text" || key == "summary" =>
            {
                *text += more
            }
            _ if value.is_null() || value == "" => {}
            _ => drop(last.insert(key.clone(), value.clone())),
        }
    }
}
