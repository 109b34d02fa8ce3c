//! Collects a round's reasoning, to go back under the names that the upstream itself used: DeepSeek demands
//! `reasoning_content`, Groq refuses it, and OpenRouter wants `reasoning_details`.

use serde_json::{Map, Value};

use super::json::{self, Json};

/// The fields that hold reasoning as text.
pub const FIELDS: [&str; 2] = ["reasoning_content", "reasoning"];
const DETAILS: &str = "reasoning_details";

#[derive(Default)]
pub struct Reasoning {
    /// Still escaped. An empty text that was sent is sent back too.
    texts: [Option<String>; 2],
    details: Vec<Value>,
}

impl Reasoning {
    /// Returns the number of bytes added.
    pub fn add(&mut self, delta: &Json) -> usize {
        let mut added = 0;
        for (field, text) in FIELDS.iter().zip(&mut self.texts) {
            if let Some(piece) = delta.get(field).and_then(Json::escaped) {
                text.get_or_insert_default().push_str(piece);
                added += piece.len();
            }
        }
        if let Some(details) = delta.get(DETAILS) {
            serde_json::from_str::<Vec<Value>>(details.raw).into_iter().flatten().for_each(|d| self.add_detail(d));
            added += details.raw.len();
        }
        added
    }

    /// A block's text comes in pieces, and its signature, which covers the whole text, in the last.
    fn add_detail(&mut self, detail: Value) {
        let continues = |last: &&mut Value| {
            let is_text = matches!(detail["type"].as_str(), Some("reasoning.text" | "reasoning.summary"));
            is_text && last["type"] == detail["type"] && last["index"] == detail["index"]
        };
        let Some(Value::Object(last)) = self.details.last_mut().filter(continues) else {
            return self.details.push(detail);
        };
        for (key, value) in detail.as_object().into_iter().flatten() {
            match (last.get_mut(key), value) {
                (Some(Value::String(text)), Value::String(more)) if key == "text" || key == "summary" => *text += more,
                _ if value.is_null() || value == "" => {}
                _ => drop(last.insert(key.clone(), value.clone())),
            }
        }
    }

    /// The fields for the assistant message of this round.
    pub fn finish(self) -> Map<String, Value> {
        let texts =
            FIELDS.iter().zip(self.texts).filter_map(|(field, text)| Some((*field, json::unescape(&text?).into())));
        let details = Some((DETAILS, Value::Array(self.details))).filter(|(_, details)| details.get(0).is_some());
        texts.chain(details).map(|(field, value)| (field.to_owned(), value)).collect()
    }
}

/// An encrypted block names the call that it belongs to, so it must follow when the call gets a new id.
pub fn rename_call(fields: &mut Map<String, Value>, old: &str, new: &str) {
    let details = fields.get_mut(DETAILS).and_then(Value::as_array_mut).into_iter().flatten();
    details.filter_map(|detail| detail.get_mut("id")).filter(|id| **id == old).for_each(|id| *id = new.into());
}
