//! Finds a command in the user's newest unanswered words. Frontends do not send what was typed: they put names before
//! it, files and retrieved text above it and notes below it, and some fold the whole chat into one turn.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::{
    command::{self, Command, Verb},
    history::whole_text,
    markup::{self, Mark, Open, Scope, cut},
    speaker,
};
use crate::{
    api::{Request, Role, Turn},
    draw::MAX_PROMPT,
    wire::json::Text,
    wording,
};

/// Where Open WebUI's instructions for its Code Interpreter begin.
const CODE_INTERPRETER: &str = "\n#### Code Interpreter\n";
/// How a part begins that holds an attached file: in llama.cpp's UI, and in LibreChat.
const ATTACHMENT_HEADINGS: [&str; 2] = ["--- ", "Attached document(s):"];
/// How a note begins that has no brackets around it.
const NOTE_OPENINGS: [&str; 3] = ["author's note:", "ooc:", "(ooc"];
/// Stands between a turn's parts, so that a command's text ends with its part.
const PART_BREAK: &str = "\n\n\u{c}\n\n";
/// The longest start of a reply that a folded chat may end with.
const LONGEST_LEAD_IN: usize = 200;

/// Who has put the request together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// It joins files, notes and neighbouring turns to the user's words with nothing but a blank line.
    SillyTavern,
    Other,
}

impl Sender {
    pub fn of(user_agent: &str) -> Self {
        if user_agent.starts_with("node-fetch") {
            Self::SillyTavern
        } else {
            Self::Other
        }
    }
}

/// The command that the user typed last, with its text, unless it has had its answer or was followed by other words.
pub fn unanswered_command(request: &Request, sender: Sender) -> Option<Command> {
    let mut turns = request.turns().enumerate().rev();
    let (index, turn) =
        turns.find(|(_, turn)| turn.role() == Role::User && !is_note_turn(*turn))?;
    if !turn.texts().any(may_hold_command) {
        return None;
    }
    for (later, turn) in request.turns().enumerate().skip(index + 1) {
        let is_answer = match turn.role() {
            Role::System | Role::User => false,
            Role::Tool => true,
            // A trailing turn is the start of the reply, or a note, until something of ours stands in it.
            Role::Assistant if later == request.last_index() => {
                turn.has_calls() || has_our_answer(&whole_text(turn))
            }
            Role::Assistant => turn.has_calls() || !is_only_progress(&whole_text(turn)),
        };
        if is_answer {
            return None;
        }
    }
    let texts = turn.texts().map(Text::decode);
    let mut words = String::new();
    for text in texts.filter(|text| !is_attachment(text)) {
        words += if words.is_empty() { "" } else { PART_BREAK };
        words += &text;
    }
    let found = Found::last_in(&words, sender)?;
    Some(Command {
        sign: cut(&words, found.start..words.len()).chars().next()?,
        verb: found.verb,
        text: found.text.to_owned(),
    })
}

/// Whether a text is worth decoding for a command. One that is not at its start is within a prompt's length of its end.
fn may_hold_command(text: Text) -> bool {
    let escaped = text.escaped();
    let start = &escaped[..escaped.len().min(128)];
    let end = &escaped[escaped.len().saturating_sub(2 * MAX_PROMPT)..];
    has_sign_before(end, &[b"draw", b"image"])
        || (end.len() < escaped.len() && has_sign_before(start, &[b"draw", b"image"]))
}

fn has_sign_before(text: &[u8], words: &[&[u8]]) -> bool {
    memchr::memchr2_iter(b'!', b'/', text).any(|sign| {
        words.iter().any(|word| {
            text[sign + 1..]
                .get(..word.len())
                .is_some_and(|after| after.eq_ignore_ascii_case(word))
        })
    })
}

/// Like [`may_hold_command`], for `/image` alone. It runs on every user turn, so it must be quick on any text.
pub fn may_ask_for_image(text: Text) -> bool {
    static WORD: LazyLock<Finder> = LazyLock::new(|| Finder::new("image "));
    let escaped = text.escaped();
    has_sign_before(&escaped[..escaped.len().min(32)], &[b"image"])
        || WORD
            .find_iter(escaped)
            .any(|at| matches!(escaped[..at], [.., b' ' | b'n' | b'"' | b'\\', b'!' | b'/']))
}

/// The text with an `/image` command put in words that a model understands.
pub fn reword_image_command(text: &str) -> Option<String> {
    let found = Found::last_in(text, Sender::SillyTavern)
        .filter(|found| found.verb == Verb::Image && !found.text.is_empty())?;
    let text_start = found.text.as_ptr().addr() - text.as_ptr().addr();
    Some(
        [
            cut(text, 0..found.start),
            wording::model::DRAW_THIS,
            cut(text, text_start..text.len()),
        ]
        .concat(),
    )
}

/// A command that was typed, as opposed to one that is quoted, fenced or inside an attached text.
struct Found<'t> {
    verb: Verb,
    /// Where its sign stands.
    start: usize,
    text: &'t str,
}

/// A line that has the form of a command.
struct CommandLine<'t> {
    speaker: Option<&'t str>,
    /// Older SillyTavern can wrap each message in quotes.
    is_in_quotes: bool,
    verb: Verb,
    /// The lengths of what stands before the sign, and before the command's text.
    sign: usize,
    text: usize,
}

impl<'t> CommandLine<'t> {
    fn read(line: &'t str) -> Option<Self> {
        let (speaker, said) = speaker::split(line).unzip();
        let said = said.unwrap_or(line).trim_start();
        let unquoted = said.strip_prefix(['"', '“']);
        let from_sign = unquoted.unwrap_or(said);
        let (verb, rest) = command::split(from_sign)?;
        Some(Self {
            speaker,
            is_in_quotes: unquoted.is_some(),
            verb,
            sign: line.len() - from_sign.len(),
            text: line.len() - rest.len(),
        })
    }
}

/// How a command stands to the text above it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// The user's words begin with it, so it may run over several paragraphs.
    Opens,
    /// It may be the end of a pasted text, and counts only as the last paragraph.
    Closes,
}

impl<'t> Found<'t> {
    fn last_in(words: &'t str, sender: Sender) -> Option<Self> {
        let words = words
            .rfind(CODE_INTERPRETER)
            .map_or(words, |at| cut(words, 0..at));
        let mut start = words.len();
        let line = words.split_inclusive('\n').rev().find_map(|line| {
            start -= line.len();
            CommandLine::read(line)
        })?;
        let above = cut(words, 0..start);
        let standing = standing(above, line.speaker, sender)?;
        let mut text = own_text(
            cut(words, start + line.text..words.len()),
            above,
            line.speaker,
        )?;
        if line.is_in_quotes {
            text = text.strip_suffix(['"', '”'])?.trim_end();
        }
        // Whatever encloses a pasted text ends below it.
        let is_enclosed = !above.trim().is_empty()
            && text
                .lines()
                .any(|line| line.starts_with("</") || line.starts_with("```"));
        let is_followed =
            text.contains("\n\n\n") || (standing == Standing::Closes && text.contains("\n\n"));
        if is_enclosed || is_followed {
            return None;
        }
        Some(Self {
            verb: line.verb,
            start: start + line.sign,
            text,
        })
    }
}

/// None when the command is part of the text `above`.
fn standing(above: &str, speaker: Option<&str>, sender: Sender) -> Option<Standing> {
    let trimmed = above.trim_end_matches(['\n', '\r', ' ', '\u{c}']);
    let gap = cut(above, trimmed.len()..above.len());
    let line_breaks = gap.matches('\n').count();
    let last_line = trimmed.rsplit('\n').next().unwrap_or_default();
    let follows_a_block = last_line.ends_with('>') && last_line.contains("</");
    let last_paragraph = trimmed.rsplit("\n\n").next().unwrap_or_default();
    if trimmed.trim().is_empty() || follows_a_block {
        Some(Standing::Opens)
    } else if line_breaks < 2 || trimmed.ends_with(':') || Open::after(above).is_in_code() {
        None
    } else if sender == Sender::SillyTavern && speaker.is_some() {
        Some(Standing::Opens)
    } else {
        // A file's own last line break makes a wider gap than anybody types.
        let follows_a_file = line_breaks > 2 && !gap.contains('\u{c}');
        let follows_a_turn = speaker.is_some()
            || is_note(last_paragraph)
            || CommandLine::read(last_paragraph).is_some();
        if sender == Sender::SillyTavern || follows_a_file || follows_a_turn {
            Some(Standing::Closes)
        } else {
            None
        }
    }
}

/// What the user typed of all that `follows` a command. None when the chat has gone on since.
fn own_text<'t>(follows: &'t str, above: &str, typist: Option<&str>) -> Option<&'t str> {
    // On the command's own line, a picture of ours is one that the user has pasted.
    if has_our_answer(follows.split_once('\n').unwrap_or_default().1) {
        return None;
    }
    let mut text = follows
        .split(PART_BREAK)
        .next()
        .unwrap_or_default()
        .trim_end();
    let is_other_speaker =
        |name: &str| typist.is_some_and(|typist| typist != name) && above.contains(name);
    while let Some((before, last)) = text.rsplit_once("\n\n") {
        let is_lead_in = last.len() <= LONGEST_LEAD_IN
            && speaker::split(last).is_some_and(|(name, _)| is_other_speaker(name));
        if !(is_note(last) || is_lead_in) {
            break;
        }
        text = before.trim_end();
    }
    let later_speakers = text
        .split_once("\n\n")
        .map(|(_, later)| speaker::names_in(later));
    let mut later_speakers = later_speakers.into_iter().flatten().take(100);
    if later_speakers.any(|name| typist == Some(name) || is_other_speaker(name)) {
        return None;
    }
    Some(text.trim_start())
}

/// Whether a paragraph is an aside to the model, such as an Author's Note or a group's nudge.
fn is_note(paragraph: &str) -> bool {
    let text = paragraph.trim();
    let is_bracketed = text.starts_with('[') && text.ends_with(']');
    let begins_with = |opening: &str| {
        text.get(..opening.len())
            .is_some_and(|start| start.eq_ignore_ascii_case(opening))
    };
    is_bracketed || NOTE_OPENINGS.into_iter().any(begins_with)
}

fn is_note_turn(turn: Turn) -> bool {
    let mut texts = turn.texts();
    let (Some(text), None) = (texts.next(), texts.next()) else {
        return false;
    };
    let may_be_note = matches!(
        text.escaped().first(),
        Some(b'[' | b'(' | b'A' | b'a' | b'O' | b'o')
    );
    may_be_note && !may_hold_command(text) && is_note(&text.decode())
}

fn is_attachment(part: &str) -> bool {
    ATTACHMENT_HEADINGS
        .iter()
        .any(|heading| part.trim_start().starts_with(heading))
}

/// Whether a picture, or the reason why there is none, stands in the text.
fn has_our_answer(text: &str) -> bool {
    let is_answer = |mark: &Mark| {
        matches!(
            mark,
            Mark::Note
                | Mark::Picture {
                    appearance: markup::Appearance::Shown,
                    ..
                }
        )
    };
    markup::may_be_ours(text.as_bytes())
        && markup::scan(text, Scope::Prose)
            .iter()
            .any(|(_, mark)| is_answer(mark))
}

/// Whether this is all that is left of an answer that was stopped while it drew.
fn is_only_progress(text: &str) -> bool {
    let text = speaker::split(text).map_or(text, |(_, said)| said).trim();
    text.is_empty()
        || matches!(&markup::scan(text, Scope::Prose)[..], [(range, Mark::Progress)] if range.len() == text.len())
}
