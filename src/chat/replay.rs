//! Writes our pictures back into the conversation as the calls and results that made them. A model that is shown a link
//! or a note in their place imitates it, and stops calling the tool.

use std::collections::{HashMap, HashSet};

use super::{
    history::{Content, PastAnswer, end_of_mark},
    markup::{Mark, cut},
    recovery::Past,
    speaker,
};
use crate::{
    api::{AnswerEdit, Message, ToolCall, Turn},
    pictures::{Call, Id, Origin, Record},
    wording::model as to_model,
};

/// A round in which the model called our tools: what it said, its calls, and their results.
#[derive(Clone)]
pub struct Exchange {
    pub text: String,
    pub calls: Vec<Call>,
    pub origin: Origin,
}

impl Exchange {
    /// The exchange as messages for the upstream, with `text` in place of its own.
    pub(super) fn messages(&self, text: &str, past: Past, model: &str) -> Vec<Message<'_>> {
        if past == Past::Calls {
            return as_calls(text, self.calls.iter().collect(), &self.origin, model);
        }
        let text = if text.trim().is_empty() {
            to_model::CALLING
        } else {
            text.trim()
        };
        let results: Vec<&str> = self.calls.iter().map(|call| call.result.as_str()).collect();
        vec![
            Message::Assistant(text.into()),
            Message::User(to_model::results_as_text(&results)),
        ]
    }
}

/// These messages are the same bytes in the next round and in every later turn, so that the prompt cache holds.
fn as_calls<'a>(
    text: &str,
    calls: Vec<&'a Call>,
    origin: &'a Origin,
    model: &str,
) -> Vec<Message<'a>> {
    let is_own = origin.model == model;
    let as_written = |call: &&Call| ToolCall {
        id: call.id.clone(),
        name: call.name.clone(),
        arguments: call.arguments.clone(),
        signature: if is_own { call.signature.clone() } else { None },
    };
    let asked = Message::Calls {
        text: text.trim().into(),
        calls: calls.iter().map(as_written).collect(),
        reasoning: if is_own {
            Some(&origin.reasoning)
        } else {
            None
        },
    };
    let results = calls.into_iter().map(|call| Message::Result {
        call_id: &call.id,
        text: &call.result,
    });
    [asked].into_iter().chain(results).collect()
}

/// A round of an earlier answer, put together from its pictures' records.
struct PastRound<'a> {
    text: String,
    calls: Vec<&'a Call>,
    origin: &'a Origin,
}

/// Whether an assistant turn is over.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Position {
    Earlier,
    /// It is the last turn, which the model is to continue.
    Trailing,
}

/// Rewrites the assistant turns of one request.
pub(super) struct Replayer<'a> {
    records: &'a HashMap<Id, Record>,
    model: &'a str,
    past: Past,
    /// Servers refuse a call id that comes twice.
    replayed: HashSet<&'a str>,
}

impl<'a> Replayer<'a> {
    pub(super) fn new(records: &'a HashMap<Id, Record>, model: &'a str, past: Past) -> Self {
        Self {
            records,
            model,
            past,
            replayed: HashSet::new(),
        }
    }

    pub(super) fn edit(
        &mut self,
        turn: Turn,
        answer: &PastAnswer,
        position: Position,
    ) -> AnswerEdit<'a> {
        let mut edit = AnswerEdit {
            thoughts: answer.thoughts.clone(),
            ..AnswerEdit::default()
        };
        if let Some(content) = &answer.content {
            let (rounds, mut rest) = self.regroup(content);
            for round in rounds {
                // The client has joined the reasoning of all rounds, so take off the part that is replayed with this
                // round. A turn with calls of the client's keeps it all, since DeepSeek demands it there.
                for (field, thought) in &mut edit.thoughts {
                    if let Some(later) = thought
                        .trim_start()
                        .strip_prefix(round.origin.reasoning.text_in(*field).trim())
                        && !turn.has_calls()
                    {
                        *thought = later.to_owned();
                    }
                }
                edit.before
                    .extend(as_calls(&round.text, round.calls, round.origin, self.model));
            }
            rest.drain(..rest.len() - rest.trim_start().len());
            if position == Position::Earlier {
                rest.truncate(rest.trim_end().len());
            }
            let is_silent = rest.is_empty() && position == Position::Earlier && !turn.has_calls();
            if is_silent {
                let filler = if edit.before.is_empty() {
                    to_model::NO_ANSWER
                } else {
                    to_model::AFTER_PICTURE
                };
                rest = filler.into();
            }
            if !rest.is_empty() {
                rest.insert_str(0, name_before_first_mark(content));
            }
            edit.text = Some(rest);
        }
        for (_, thought) in &mut edit.thoughts {
            *thought = thought.trim().to_owned();
        }
        edit
    }

    /// The rounds in an answer that drew, and the text after the last of them.
    fn regroup(&mut self, content: &Content) -> (Vec<PastRound<'a>>, String) {
        let source = &content.text;
        let mut rounds: Vec<PastRound> = Vec::new();
        let mut text = String::new();
        let mut at = name_before_first_mark(content).len();
        for (range, mark) in &content.marks {
            text += cut(source, at..range.start);
            at = end_of_mark(source, range, mark);
            match mark {
                Mark::Picture { id, alt, .. } => match self.records.get(id) {
                    Some(record) => self.place(record, &mut rounds, &mut text),
                    None => text += &to_model::image_was_here(cut(source, alt.clone())),
                },
                Mark::ImageData { alt } => {
                    text += &to_model::image_was_here(cut(source, alt.clone()))
                }
                Mark::Address(_) | Mark::Clip | Mark::Note | Mark::Progress => {}
            }
        }
        text += cut(source, at..source.len());
        if content.has_other_images {
            text.extend(["\n\n", &to_model::image_was_here("")]);
        }
        (rounds, text)
    }

    /// Puts a picture's call in a round, which takes the `text` so far; or else a note in the text.
    fn place(&mut self, record: &'a Record, rounds: &mut Vec<PastRound<'a>>, text: &mut String) {
        let last = rounds.last_mut();
        if last
            .as_ref()
            .and_then(|last| last.calls.last())
            .is_some_and(|call| call.id == record.call.id)
        {
            // Another picture of the same batch.
            return;
        }
        if self.past == Past::Notes || !self.replayed.insert(&record.call.id) {
            *text += &to_model::picture_was_here(record.prompt());
            return;
        }
        let text = std::mem::take(text);
        match last.filter(|last| last.origin.round == record.origin.round && text.trim().is_empty())
        {
            Some(together) => together.calls.push(&record.call),
            None => rounds.push(PastRound {
                text,
                calls: vec![&record.call],
                origin: &record.origin,
            }),
        }
    }
}

/// The `Name: ` that a frontend has put before an answer that begins with something of ours. It belongs to the words
/// that follow.
fn name_before_first_mark(content: &Content) -> &str {
    let before = cut(
        &content.text,
        0..content.marks.first().map_or(0, |(range, _)| range.start),
    );
    match speaker::split(before) {
        Some((_, "")) => before,
        _ => "",
    }
}
