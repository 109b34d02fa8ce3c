//! Writes our pictures back into the conversation as the calls and results that made them. A model that is shown a link
//! or a note in their place imitates it, and stops calling the tool.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use super::history::{Piece, Turn};
use crate::{
    openai::{
        calls::ToolCall,
        json::{self, Json},
        message,
    },
    pictures::{Call, Id, Origin, Record},
    wording::model as say,
};

/// An assistant message with calls to our tools, and their results.
pub struct Exchange {
    pub text: String,
    pub calls: Vec<Call>,
    pub origin: Origin,
}

impl Exchange {
    /// The messages, joined by commas. They are the same bytes in the next round and in every later turn.
    pub fn as_calls(&self, model: &str) -> String {
        let own = self.origin.model == model;
        let calls = self.calls.iter().map(|call| {
            let Call { id, name, arguments, extra_content, .. } = call.clone();
            ToolCall { id, name, arguments, extra_content: extra_content.filter(|_| own) }.to_json()
        });
        let mut asked =
            json!({"role": "assistant", "content": self.text.trim(), "tool_calls": calls.collect::<Value>()});
        for (field, value) in self.origin.reasoning.iter().filter(|_| own) {
            asked[field] = value.clone();
        }
        let results =
            self.calls.iter().map(|call| json!({"role": "tool", "tool_call_id": call.id, "content": call.result}));
        [asked].into_iter().chain(results).map(|message| message.to_string()).collect::<Vec<_>>().join(",")
    }

    pub fn as_text(&self) -> String {
        let text = Some(self.text.trim()).filter(|text| !text.is_empty()).unwrap_or(say::CALLING);
        let results: Vec<&str> = self.calls.iter().map(|call| call.result.as_str()).collect();
        format!(
            "{},{}",
            json!({"role": "assistant", "content": text}),
            json!({"role": "user", "content": say::results_as_text(&results)})
        )
    }
}

pub(super) struct Replayer<'r> {
    pub records: &'r HashMap<Id, Record>,
    pub model: &'r str,
    pub as_calls: bool,
    /// Servers refuse a call id that comes twice.
    pub replayed: HashSet<&'r str>,
}

impl Replayer<'_> {
    /// The messages, joined by commas, that stand for one of the client's assistant messages.
    pub(super) fn rewrite(&mut self, original: &Json, turn: &Turn) -> String {
        let mut reasoning = turn.reasoning.clone();
        let mut messages = Vec::new();
        let mut content = None;
        if let Some(pieces) = &turn.pieces {
            let (exchanges, rest) = self.regroup(pieces);
            for exchange in &exchanges {
                messages.push(exchange.as_calls(self.model));
                // The client has run the rounds' reasoning together, and this part has just gone back to its round. A
                // message with calls of the client's keeps it too, since DeepSeek demands it there.
                for (field, text) in reasoning.iter_mut().filter(|_| original.items("tool_calls").is_empty()) {
                    let sent = exchange.origin.reasoning.get(*field).and_then(Value::as_str).unwrap_or_default();
                    *text = text.trim_start().strip_prefix(sent.trim()).unwrap_or(text).to_owned();
                }
            }
            let rest = match rest.trim() {
                "" if !original.items("tool_calls").is_empty() => "",
                "" if exchanges.is_empty() => say::NO_ANSWER,
                "" => say::AFTER_PICTURE,
                rest => rest,
            };
            let others = message::parts(original)
                .iter()
                .filter(|part| message::part_text(part).is_none() && !message::is_image(part));
            let others: Vec<String> = others.map(|part| part.raw.to_owned()).collect();
            content = Some(if others.is_empty() {
                json::quote(rest)
            } else {
                json::array(&[others.join(","), message::text_part(&json::escape(rest))])
            });
        }
        let reasoning: Vec<_> = reasoning
            .iter()
            .map(|(field, text)| (*field, (!text.trim().is_empty()).then(|| json::quote(text.trim()))))
            .collect();
        let mut changes: Vec<_> = reasoning.iter().map(|(field, text)| (*field, text.as_deref())).collect();
        changes.extend(content.iter().flat_map(|content| [("content", Some(content.as_str())), ("images", None)]));
        messages.push(original.with(&changes));
        messages.join(",")
    }

    /// The exchanges in an answer, and the text after the last.
    fn regroup(&mut self, pieces: &[Piece]) -> (Vec<Exchange>, String) {
        let (mut exchanges, mut text) = (Vec::<Exchange>::new(), String::new());
        for piece in pieces {
            let record = match piece {
                Piece::Ours { id, .. } => self.records.get(id),
                _ => None,
            };
            match (piece, record) {
                (Piece::Text(more), _) => text += more,
                (_, Some(record)) if self.as_calls && self.replayed.insert(&record.call.id) => {
                    let text = std::mem::take(&mut text);
                    match exchanges
                        .last_mut()
                        .filter(|last| last.origin.round == record.origin.round && text.trim().is_empty())
                    {
                        Some(together) => together.calls.push(record.call.clone()),
                        None => exchanges.push(Exchange {
                            text,
                            calls: vec![record.call.clone()],
                            origin: record.origin.clone(),
                        }),
                    }
                }
                // Another picture of the same batch.
                (_, Some(record))
                    if exchanges
                        .last()
                        .and_then(|last| last.calls.last())
                        .is_some_and(|call| call.id == record.call.id) => {}
                (_, Some(record)) => text += &say::picture_was_here(record.prompt()),
                (Piece::Ours { alt, .. } | Piece::Image { alt }, None) => text += &say::image_was_here(alt),
            }
        }
        (exchanges, text)
    }
}
