//! Finds our pictures, our addresses and image data inside one line of markdown.

use std::{collections::HashMap, ops::Range};

use super::{Appearance, MAX_MARKS, Mark, Marks, Scope, cut};
use crate::{
    pictures::{Id, PATH},
    wording::user::OPEN,
};

/// Shorter data is an example in prose, not a picture.
const LEAST_BASE64: usize = 32;
const MAX_NESTING: usize = 16;

/// An image that is not ours, unless the link under it shows that a frontend has moved our picture there.
#[derive(Clone)]
pub(super) struct OtherImage {
    range: Range<usize>,
    alt: Range<usize>,
}

/// A cursor in one line of `text`. It only moves forward, and a search that has failed is never made again, so the work
/// is linear.
pub(super) struct Line<'s> {
    pub(super) text: &'s str,
    pub(super) at: usize,
    pub(super) end: usize,
    pub(super) marks: &'s mut Marks,
    pub(super) last_image: &'s mut Option<OtherImage>,
}

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/=-_".contains(byte)
}

fn is_image_data(url: &[u8]) -> bool {
    url.starts_with(b"data:image")
        || url.starts_with(b"data:application/octet-stream")
        || url.starts_with(b"data:;")
}

impl<'s> Line<'s> {
    fn rest(&self) -> &'s [u8] {
        self.text
            .as_bytes()
            .get(self.at..self.end)
            .unwrap_or_default()
    }

    pub(super) fn scan(&mut self, scope: Scope) {
        let last_runs = self.last_backtick_runs();
        let mut brackets = Vec::new();
        let mut parentheses_close = true;
        let mut tags_close = true;
        while self.marks.len() <= MAX_MARKS
            && let Some(skipped) = self
                .rest()
                .iter()
                .position(|byte| matches!(byte, b'\\' | b'`' | b'[' | b']' | b'<' | b';' | b':'))
        {
            self.at += skipped;
            let start = self.at;
            let rest = self.rest();
            self.at += 1;
            match rest {
                [b'\\', next, ..] if next.is_ascii_punctuation() => self.at += 1,
                [b'`', ..] if scope == Scope::Prose => self.skip_code(start, &last_runs),
                [b'[', ..] => {
                    if brackets.len() == MAX_NESTING {
                        brackets.remove(0);
                    }
                    brackets.push(start);
                }
                [b']', after @ ..] => {
                    if let Some(open) = brackets.pop()
                        && parentheses_close
                        && after.starts_with(b"(")
                    {
                        parentheses_close = self.link(open, start);
                    }
                }
                [b'<', tag @ ..]
                    if tags_close
                        && tag
                            .get(..4)
                            .is_some_and(|tag| tag.eq_ignore_ascii_case(b"img ")) =>
                {
                    match memchr::memchr(b'>', rest) {
                        Some(length) => self.tag(start..start + length + 1),
                        None => tags_close = false,
                    }
                }
                _ if rest.starts_with(b";base64,") => self.data(start),
                _ if rest.starts_with(b"://") => self.address(start),
                _ => {}
            }
        }
    }

    fn backticks_at(&self, start: usize) -> usize {
        self.text.as_bytes()[start..self.end]
            .iter()
            .take_while(|&&byte| byte == b'`')
            .count()
    }

    /// The next run of backticks from `from`: its start and its length.
    fn next_run(&self, from: usize) -> Option<(usize, usize)> {
        let start = from + memchr::memchr(b'`', &self.text.as_bytes()[from..self.end])?;
        Some((start, self.backticks_at(start)))
    }

    fn runs(&self, from: usize) -> impl Iterator<Item = (usize, usize)> {
        std::iter::successors(self.next_run(from), |(start, length)| {
            self.next_run(start + length)
        })
    }

    /// For each length, where the last run of it starts: a run before that one opens a span that does close.
    fn last_backtick_runs(&self) -> HashMap<usize, usize> {
        self.runs(self.at)
            .map(|(start, length)| (length, start))
            .collect()
    }

    fn skip_code(&mut self, start: usize, last_runs: &HashMap<usize, usize>) {
        let length = self.backticks_at(start);
        self.at = start + length;
        if last_runs.get(&length).is_some_and(|&last| last > start) {
            let closing = self.runs(self.at).find(|run| run.1 == length);
            self.at = closing.map_or(start, |(start, _)| start) + length;
        }
    }

    /// Takes `[label](target)`, whose brackets are at `open` and `close`. False if the parenthesis never closes.
    fn link(&mut self, open: usize, close: usize) -> bool {
        let rest = self.rest();
        let mut depth = 0;
        let closing = memchr::memchr2_iter(b'(', b')', rest).find(|&at| {
            depth += if rest[at] == b'(' { 1 } else { -1 };
            depth == 0
        });
        let Some(length) = closing else { return false };
        self.at += length + 1;
        let target = cut(self.text, close + 2..self.at - 1).trim_start_matches([' ', '<']);
        let is_image = cut(self.text, 0..open).ends_with('!');
        let range = open - usize::from(is_image)..self.at;
        // A label with a mark inside is not repeated in a note.
        let has_mark = self
            .marks
            .last()
            .is_some_and(|(inner, _)| inner.start > open);
        let alt = if has_mark { 0..0 } else { open + 1..close };
        if is_image_data(target.as_bytes()) || (is_image && target.starts_with("data:")) {
            self.add(range, Mark::ImageData { alt });
        } else if target.len() > PATH.len() && target.contains(PATH) {
            match Id::in_url(target) {
                Some(id) if is_image => self.add(
                    range,
                    Mark::Picture {
                        id,
                        alt,
                        appearance: Appearance::Shown,
                    },
                ),
                Some(id) => self.link_to_ours(range, id, cut(self.text, alt)),
                None => self.add(range, Mark::Address(None)),
            }
        } else if is_image {
            *self.last_image = Some(OtherImage { range, alt });
        }
        true
    }

    /// Our link names the picture above it, whose own address may be data or may have been rewritten by the frontend.
    fn link_to_ours(&mut self, link: Range<usize>, id: Id, label: &str) {
        let is_our_label = label == OPEN;
        let marked = match self.marks.last() {
            Some((
                range,
                Mark::Picture {
                    id: same,
                    alt,
                    appearance: Appearance::Shown,
                },
            )) if *same == id => Some((range, alt)),
            Some((range, Mark::ImageData { alt })) if is_our_label => Some((range, alt)),
            _ => None,
        };
        let other = if is_our_label {
            self.last_image.take()
        } else {
            None
        };
        let mut images = marked
            .into_iter()
            .chain(other.as_ref().map(|other| (&other.range, &other.alt)));
        let above = images.find(|(above, _)| {
            above.end <= link.start
                && cut(self.text, above.end..link.start)
                    .trim_start()
                    .is_empty()
        });
        let (start, alt) = above.map_or((link.start, 0..0), |(range, alt)| {
            (range.start, alt.clone())
        });
        let appearance = if is_our_label || start < link.start {
            Appearance::Shown
        } else {
            Appearance::Linked
        };
        self.add(
            start..link.end,
            Mark::Picture {
                id,
                alt,
                appearance,
            },
        );
    }

    fn tag(&mut self, range: Range<usize>) {
        let tag = cut(self.text, range.clone());
        self.at = range.end;
        if let Some(id) = Id::in_url(tag) {
            self.add(
                range,
                Mark::Picture {
                    id,
                    alt: 0..0,
                    appearance: Appearance::Shown,
                },
            );
        } else if tag.contains("data:image") || tag.contains(";base64,") {
            self.add(range, Mark::ImageData { alt: 0..0 });
        }
    }

    /// Where the text that no mark has taken begins, at most `reach` bytes before `position`.
    fn unmarked_from(&self, position: usize, reach: usize) -> usize {
        position
            .saturating_sub(reach)
            .max(self.marks.last().map_or(0, |(last, _)| last.end))
    }

    /// A data URL in any other setting: by itself, in a reference, or in an image that was cut off.
    fn data(&mut self, semicolon: usize) {
        let bytes = self.text.as_bytes();
        let near = self.unmarked_from(semicolon, 64);
        let Some(start) =
            memchr::memmem::rfind(&bytes[near..semicolon], b"data:").map(|offset| near + offset)
        else {
            return;
        };
        let payload = semicolon + ";base64,".len();
        let end = payload + base64_length(&bytes[payload..]);
        self.at = end.min(self.end);
        if is_image_data(&bytes[start..]) && end - payload >= LEAST_BASE64 {
            self.add(start..end, Mark::ImageData { alt: 0..0 });
        }
    }

    /// A bare URL, whose `://` is at `colon`.
    fn address(&mut self, colon: usize) {
        let bytes = self.text.as_bytes();
        let length = self
            .rest()
            .iter()
            .take_while(|byte| byte.is_ascii_graphic() && !b"()<>[]\"'`\\,;".contains(byte))
            .count();
        self.at += length;
        let url = cut(self.text, colon..self.at).trim_end_matches(['.', '!', '?', ':', '*']);
        if url.contains(PATH) {
            let scheme = bytes[self.unmarked_from(colon, 5)..colon]
                .iter()
                .rev()
                .take_while(|byte| byte.is_ascii_alphabetic());
            self.add(
                colon - scheme.count()..colon + url.len(),
                Mark::Address(Id::in_url(url)),
            );
        }
    }

    /// A mark takes the place of any that it encloses.
    fn add(&mut self, range: Range<usize>, mark: Mark) {
        while self
            .marks
            .pop_if(|(inner, _)| inner.start >= range.start)
            .is_some()
        {}
        self.at = self.at.max(range.end);
        self.marks.push((range, mark));
    }
}

/// The length of the base64 that `bytes` begins with, which an encoder may have wrapped in lines.
fn base64_length(bytes: &[u8]) -> usize {
    const SHORTEST_FULL_LINE: usize = 60;
    let run = |from: usize| {
        bytes[from..]
            .iter()
            .take_while(|byte| is_base64(byte))
            .count()
    };
    let mut end = run(0);
    loop {
        let next_line = match bytes[end..] {
            [b'\n', ..] => end + 1,
            [b'\r', b'\n', ..] => end + 2,
            _ => return end,
        };
        let length = run(next_line);
        let line_end = next_line + length;
        let is_last_line = length > 0
            && (bytes[line_end - 1] == b'=' || matches!(bytes.get(line_end), Some(b')' | b'"')));
        if length < SHORTEST_FULL_LINE && !is_last_line {
            return end;
        }
        end = line_end;
    }
}
