//! What a conversation's earlier turns hold: our pictures, other images, and lines of ours.

use std::collections::BTreeMap;

use super::{
    command,
    markup::{self, Mark, cut},
};
use crate::{
    openai::{
        json::{self, Json},
        message, reasoning,
    },
    pictures::Id,
    wording::{
        model as say,
        user::{NEWEST_KEPT, PROGRESS},
    },
};

pub enum Piece {
    Text(String),
    Ours { id: Id, alt: String },
    Image { alt: String },
}

/// An assistant message that cannot go to the upstream as it is.
pub struct Turn {
    /// None when only the reasoning changes.
    pub pieces: Option<Vec<Piece>>,
    /// The reasoning fields that had progress lines, without them.
    pub reasoning: Vec<(&'static str, String)>,
}

/// A picture in the conversation.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Drawn(Id),
    /// The URL, still escaped.
    Attached(&'a str),
    /// An image in an answer that is not ours, and of which we have no pixels.
    Other,
}

#[derive(Default)]
pub struct History<'a> {
    /// By message index, as all of these are.
    pub turns: BTreeMap<usize, Turn>,
    /// Other messages whose text changes.
    pub reworded: Vec<usize>,
    pub pictures: Vec<(usize, Source<'a>)>,
    /// One entry for each image part outside assistant turns, and whether it is in a user turn.
    pub images: Vec<(usize, bool)>,
    /// How many of those the user has been told about in a 📎 line.
    pub told: usize,
}

impl<'a> History<'a> {
    pub fn read(messages: &[Json<'a>]) -> Self {
        let mut history = Self::default();
        for (index, message) in messages.iter().enumerate() {
            let role = message::role(message);
            if role == "assistant" {
                history.read_answer(index, message);
                continue;
            }
            for image in message::images(message) {
                history.images.push((index, role == "user"));
                history.pictures.extend((role == "user").then(|| (index, Source::Attached(message::image_url(image)))));
            }
            if message::texts(message).any(|text| reword(role, text).is_some()) {
                history.reworded.push(index);
            }
        }
        history
    }

    fn read_answer(&mut self, index: usize, message: &Json) {
        let with_progress =
            reasoning::FIELDS.into_iter().filter(|field| markup::may_be_ours(message.escaped_at(field)));
        let reasoning: Vec<_> = with_progress
            .filter_map(|field| Some((field, without_progress(&json::unescape(message.escaped_at(field)))?)))
            .collect();
        // `images` is where OpenRouter puts pictures, and some clients send it back.
        let parts = message::images(message).count()
            + usize::from(message.get("images").is_some_and(|images| images.raw != "[]"));
        let mut pieces = None;
        if parts > 0 || message::texts(message).any(markup::may_have_marks) {
            let text = message::texts(message).map(json::unescape).collect::<Vec<_>>().join("\n\n");
            let marks = markup::scan(&text);
            if parts > 0 || !marks.is_empty() {
                let found = pieces.insert(self.take_apart(index, &text, marks));
                if parts > 0 && !found.iter().any(|piece| matches!(piece, Piece::Ours { .. })) {
                    found.extend([Piece::Text("\n\n".into()), Piece::Image { alt: String::new() }]);
                    self.pictures.push((index, Source::Other));
                }
            }
        }
        if pieces.is_some() || !reasoning.is_empty() {
            self.turns.insert(index, Turn { pieces, reasoning });
        }
    }

    fn take_apart(&mut self, index: usize, text: &str, marks: markup::Marks) -> Vec<Piece> {
        let (mut pieces, mut at) = (Vec::new(), 0);
        let mut between = String::new();
        for (range, mark) in marks {
            between += cut(text, at..range.start);
            at = range.end;
            let (piece, source) = match mark {
                Mark::Ours { id, alt, .. } => (Piece::Ours { id, alt: alt.into() }, Source::Drawn(id)),
                Mark::Image { alt } => (Piece::Image { alt: alt.into() }, Source::Other),
                Mark::Clip | Mark::Note => {
                    if mark == Mark::Clip {
                        self.told = self.images.len().saturating_sub(cut(text, range).contains(NEWEST_KEPT).into());
                    }
                    // The blank line after a note is ours too.
                    at += usize::from(cut(text, at..text.len()).starts_with('\n'));
                    continue;
                }
            };
            pieces.extend([Piece::Text(std::mem::take(&mut between)), piece]);
            self.pictures.push((index, source));
        }
        pieces.push(Piece::Text(between + cut(text, at..text.len())));
        pieces
    }

    pub fn drawn(&self) -> impl DoubleEndedIterator<Item = (usize, Id)> {
        self.pictures
            .iter()
            .filter_map(|(index, source)| if let Source::Drawn(id) = source { Some((*index, *id)) } else { None })
    }
}

fn without_progress(reasoning: &str) -> Option<String> {
    let kept: String = reasoning.split_inclusive('\n').filter(|line| !line.starts_with(PROGRESS)).collect();
    (kept.len() < reasoning.len()).then(|| kept.trim_end().to_owned())
}

/// The new text, escaped as the old is, of a message that is not the assistant's. Some frontends fold the whole
/// conversation into one such message, and a model that is shown our links there imitates them. A bare link that
/// somebody pasted is theirs, and stays.
pub fn reword(role: &str, escaped: &str) -> Option<String> {
    if let Some(text) = command::image_text(escaped).filter(|_| role == "user") {
        return Some(json::escape(&say::draw_this(&text)));
    }
    if !markup::may_be_ours(escaped) {
        return None;
    }
    let text = json::unescape(escaped);
    let (mut out, mut at) = (String::new(), 0);
    for (range, mark) in markup::scan(&text) {
        // Our notes stay: a user who quotes one is asking about it.
        if let Mark::Ours { alt, shown: true, .. } = mark {
            out.extend([cut(&text, at..range.start), &say::picture_was_here(alt)]);
            at = range.end;
        }
    }
    (at > 0).then(|| json::escape(&(out + cut(&text, at..text.len()))))
}
