//! Finds the calls to our tools that a server has left in the model's text.

mod parser;
mod syntaxes;

use std::ops::Range;

pub(super) use parser::TextState;
use parser::{Miss, Parser};
use syntaxes::SYNTAXES;

use super::{
    conversation::continued,
    markup::{Open, cut},
};
use crate::api::ToolCall;

/// A call that is longer than this is left as text.
const LONGEST_CALL: usize = 16 * 1024;
/// Each look at what encloses a call reads the whole text so far, so an answer gets only this many.
const MOST_LOOKS: usize = 100;

/// What stands at one place in the text.
enum Found {
    Nothing,
    /// What could become a call. With its tool, once that has been named.
    Start(Option<&'static str>),
    Call {
        length: usize,
        call: ToolCall,
    },
}

/// Follows a text as it grows. All before [`CallFinder::settled`] is known to be either a call or ordinary text.
#[derive(Default)]
pub(super) struct CallFinder {
    names: Vec<&'static str>,
    /// A bit for each ASCII byte that a call can begin with. Every byte of the text is checked against it.
    openers: u128,
    /// What the client shows before the text.
    lead_in: String,
    settled: usize,
    calls: Vec<(Range<usize>, ToolCall)>,
    /// A call that has named its tool, stands in prose, and has not ended: where it begins, and its tool.
    unfinished: Option<(usize, &'static str)>,
    looks: usize,
}

impl CallFinder {
    pub(super) fn new(names: Vec<&'static str>, lead_in: String) -> Self {
        let may_open = |byte: &u8| {
            syntaxes::may_open(*byte) || names.iter().any(|name| name.as_bytes()[0] == *byte)
        };
        Self {
            openers: (0..128).filter(may_open).map(|byte| 1 << byte).sum(),
            names,
            lead_in,
            ..Self::default()
        }
    }

    pub(super) fn settled(&self) -> usize {
        self.settled
    }

    pub(super) fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Reads on in `text`, which must begin with every text that was given before.
    pub(super) fn advance(&mut self, text: &str, state: TextState) {
        while let Some(start) = self.next_candidate(text) {
            self.settled = start;
            let rest = text.split_at(start).1;
            let (within_reach, _) = rest.split_at(rest.floor_char_boundary(LONGEST_CALL));
            match self.find(within_reach, state) {
                Found::Call { length, call } if self.is_in_prose(text, start) => {
                    self.unfinished = None;
                    self.settled += length;
                    self.calls.push((start..self.settled, call));
                    continue;
                }
                Found::Start(name)
                    if rest.len() < LONGEST_CALL
                        && (name.is_none() || self.is_in_prose(text, start)) =>
                {
                    self.unfinished = name.map(|name| (start, name));
                    if state == TextState::Growing {
                        return;
                    }
                    if self.unfinished.is_some() {
                        break;
                    }
                }
                Found::Call { .. } | Found::Start(_) | Found::Nothing => self.unfinished = None,
            }
            self.settled += 1;
        }
        self.settled = text.len();
    }

    /// For a text that `max_tokens` has ended: takes a call that was under way as one with no arguments.
    pub(super) fn take_unfinished(&mut self) {
        if let Some((start, name)) = self.unfinished.take() {
            self.calls.push((
                start..self.settled,
                ToolCall {
                    name: name.into(),
                    ..ToolCall::default()
                },
            ));
        }
    }

    /// Where the next word or mark begins that could open a call.
    fn next_candidate(&self, text: &str) -> Option<usize> {
        if self.names.is_empty() || self.looks > MOST_LOOKS {
            return None;
        }
        let bytes = text.as_bytes();
        (self.settled..bytes.len()).find(|&at| {
            let byte = bytes[at];
            let is_inside_word = byte.is_ascii_alphabetic()
                && at > 0
                && (bytes[at - 1].is_ascii_alphanumeric() || b"_.".contains(&bytes[at - 1]));
            byte.is_ascii() && self.openers >> byte & 1 == 1 && !is_inside_word
        })
    }

    fn find(&self, text: &str, state: TextState) -> Found {
        // Most candidates are ordinary words.
        let may_begin = |word: &str| word.starts_with(text) || text.starts_with(word);
        if text.starts_with(char::is_alphabetic)
            && !may_begin("call:")
            && !self.names.iter().any(|name| may_begin(name))
        {
            return Found::Nothing;
        }
        let mut found = Found::Nothing;
        for syntax in SYNTAXES {
            let mut parser = Parser::new(text, state, &self.names);
            match (parser.steps(syntax), parser.name) {
                // JSON that only describes our tool has its name too, but no prompt.
                (Ok(()), Some(name))
                    if parser.arguments["prompt"].is_string() || text.starts_with('<') =>
                {
                    let call = ToolCall {
                        name: name.into(),
                        arguments: parser.arguments.to_string(),
                        ..ToolCall::default()
                    };
                    return Found::Call {
                        length: text.len() - parser.rest.len(),
                        call,
                    };
                }
                // A name with nothing after it is a word like any other.
                (Err(Miss::NeedsMore), Some(name)) if text.trim_end() != name => {
                    found = Found::Start(Some(name))
                }
                (Err(Miss::NeedsMore), _) if matches!(found, Found::Nothing) => {
                    found = Found::Start(None)
                }
                _ => {}
            }
        }
        found
    }

    /// Whether what begins at `start` is outside code, and outside the model's thinking.
    fn is_in_prose(&mut self, text: &str, start: usize) -> bool {
        if self.unfinished.is_some_and(|(known, _)| known == start) {
            return true;
        }
        self.looks += 1;
        let before = continued(&self.lead_in, cut(text, 0..start));
        let open = Open::after(&before);
        !open.is_in_code() && !open.is_in_thought()
    }

    /// This part of the text without its calls, if it has any part of one.
    pub(super) fn without_calls(&self, text: &str, part: Range<usize>) -> Option<String> {
        let mut overlapping = self
            .calls
            .iter()
            .filter(|(call, _)| call.start < part.end && part.start < call.end)
            .peekable();
        overlapping.peek()?;
        let mut kept = String::new();
        let mut at = part.start;
        for (call, _) in overlapping {
            kept += cut(text, at..call.start);
            at = call.end;
        }
        Some(kept + cut(text, at..part.end))
    }

    pub(super) fn into_calls(self) -> impl Iterator<Item = ToolCall> {
        self.calls.into_iter().map(|(_, call)| call)
    }
}

/// The calls that `thought` ends with.
pub(super) fn at_end_of(thought: &str, names: &[&'static str]) -> Vec<ToolCall> {
    let mut finder = CallFinder::new(names.to_vec(), String::new());
    finder.advance(thought, TextState::Complete);
    let mut end = thought.len();
    let mut calls = Vec::new();
    while let Some((range, call)) = finder
        .calls
        .pop_if(|(range, _)| cut(thought, range.end..end).trim().is_empty())
    {
        end = range.start;
        calls.insert(0, call);
    }
    calls
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const NAMES: [&str; 2] = ["draw_picture", "edit_picture"];

    /// The text that is left, the calls' arguments, and the most bytes that were unsettled at once, when the text comes
    /// one letter at a time. Coming all at once must give the same.
    fn read(text: &str) -> (String, Vec<Value>, usize) {
        let outcome = |mut finder: CallFinder| {
            finder.advance(text, TextState::Complete);
            let left = finder
                .without_calls(text, 0..text.len())
                .unwrap_or_else(|| text.into());
            (
                left,
                finder
                    .into_calls()
                    .map(|call| serde_json::from_str(&call.arguments).unwrap())
                    .collect::<Vec<_>>(),
            )
        };
        let mut finder = CallFinder::new(NAMES.into(), String::new());
        let mut most_held = 0;
        for (end, _) in text.char_indices() {
            finder.advance(cut(text, 0..end), TextState::Growing);
            most_held = most_held.max(end - finder.settled());
        }
        let (left, calls) = outcome(finder);
        assert_eq!(
            outcome(CallFinder::new(NAMES.into(), String::new())),
            (left.clone(), calls.clone()),
            "{text}"
        );
        (left, calls, most_held)
    }

    #[test]
    fn each_syntax_is_read_alone_twice_and_between_words() {
        let json = r#"{"prompt": "a fox, red", "width": 512}"#;
        let qwen = "<function=draw_picture>\n<parameter=prompt>\na fox, red\n</parameter>\n<parameter=width>\n512\n</parameter>";
        let glm = "<arg_key>prompt</arg_key>\n<arg_value>a fox, red</arg_value><arg_key>width</arg_key><arg_value>512</arg_value>";
        let calls = [
            format!("<tool_call>\n{{\"name\": \"draw_picture\", \"arguments\": {json}}}\n</tool_call>"),
            format!("{{\"arguments\": {}, \"name\": \"functions.draw_picture\"}}", json!(json)),
            format!("[TOOL_CALLS][{{\"name\": \"draw_picture\", \"arguments\": {json}, \"id\": \"abcdefgh0\"}}]"),
            format!(
                "<|python_tag|>{{\n \"type\": \"function\",\n \"name\": \"draw_picture\",\n \"parameters\": {json}\n}}"
            ),
            format!("<tool_call>\n{qwen}\n</function>\n</tool_call>"),
            format!("{qwen}\n</function>\n</tool_call>"),
            qwen.into(),
            format!("<function=draw_picture>{json}</function>"),
            "[draw_picture(prompt='a fox, red', width=512)]".into(),
            format!("<tool_call>draw_picture\n{glm}\n</tool_call>"),
            "<|tool_call>call:draw_picture{prompt:<|\"|>a fox, red<|\"|>,width:512}<tool_call|>".into(),
            "<start_function_call>call:draw_picture{prompt:<escape>a fox, red<escape>,width:512}<end_function_call>"
                .into(),
            "call:draw_picture{prompt:a fox, red,width:512}".into(),
            "call:draw_picture{prompt: \"a fox, red\", width: 512}".into(),
            "```tool_code\nprint(draw_picture(prompt=\"a fox, red\", width=512))\n```".into(),
            format!("[TOOL_CALLS]draw_picture[CALL_ID]abcdefgh0[ARGS]{json}"),
            format!("draw_picture{json}"),
        ];
        let arguments: Value = serde_json::from_str(json).unwrap();
        for call in calls {
            for (text, left, count) in [
                (call.clone(), "", 1),
                (format!("Né.\n{call}\n{call}\nBye."), "Né.\n\n\nBye.", 2),
            ] {
                let (got, calls, _) = read(&text);
                assert_eq!(
                    (&*got, calls),
                    (left, vec![arguments.clone(); count]),
                    "{text}"
                );
            }
        }
    }

    #[test]
    fn what_is_no_call_stays_and_is_held_only_briefly() {
        let call = r#"{"name": "draw_picture", "arguments": {"prompt": "a fox"}}"#;
        let texts = [
            format!("Like so:\n```json\n{call}\n```\nor `{call}`."),
            format!("<think>I could say {call}, but no.</think>No."),
            "I can call draw_picture (a tool) or edit [it](x), if {a < b}. The cat can.".into(),
            r#"<tool_call>{"name": "search", "arguments": {"prompt": "a fox"}}</tool_call>"#.into(),
            "redraw_picture(prompt=\"a\") self.draw_picture(prompt=\"a\") draw_picture_2(prompt=\"a\")".into(),
        ];
        for text in texts {
            let (left, calls, most_held) = read(&text);
            assert!(
                left == text && calls.is_empty() && most_held < 24,
                "{text}: held {most_held}"
            );
        }
        let schema = r#"{"name": "draw_picture", "parameters": {"type": "object"}}"#;
        assert_eq!(read(schema).0, schema);
    }

    #[test]
    fn only_calls_that_end_a_thought_count() {
        let call = "<function=draw_picture><parameter=prompt>a fox</parameter></function>";
        let counts = [
            format!("{call} or not? Yes. {call}\n{call}\n"),
            format!("{call} No."),
        ]
        .map(|thought| at_end_of(&thought, &NAMES).len());
        assert_eq!(counts, [2, 0]);
    }
}
