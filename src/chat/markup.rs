//! Finds images and our own lines in an answer's markdown, in linear time. Code is left alone.

use std::{collections::HashMap, ops::Range, sync::LazyLock};

use memchr::memmem::Finder;

use crate::{
    pictures::Id,
    wording::user::{CLIP, OPEN, PROGRESS, WARNING},
};

/// Shorter data is an example in prose, not a picture.
const LEAST_BASE64: usize = 32;
const MAX_NESTING: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Mark<'a> {
    /// A picture of ours, shown or linked. `shown` is false for a bare link.
    Ours {
        id: Id,
        alt: &'a str,
        shown: bool,
    },
    Image {
        alt: &'a str,
    },
    /// A 📎 line.
    Clip,
    /// A warning or a progress line.
    Note,
}

pub type Marks<'a> = Vec<(Range<usize>, Mark<'a>)>;

/// Whether JSON-escaped text may hold markup of ours. None of the signs has a character that any encoder escapes.
pub fn may_be_ours(escaped: &str) -> bool {
    static OURS: LazyLock<Finder> = LazyLock::new(|| Finder::new("drawthru"));
    OURS.find(escaped.as_bytes()).is_some()
}

pub fn may_have_marks(escaped: &str) -> bool {
    static SIGNS: LazyLock<[Finder; 4]> = LazyLock::new(|| ["![", ";base64,", "img ", "IMG "].map(Finder::new));
    may_be_ours(escaped) || SIGNS.iter().any(|sign| sign.find(escaped.as_bytes()).is_some())
}

pub fn cut(text: &str, range: Range<usize>) -> &str {
    text.get(range).unwrap_or_default()
}

/// Follows code blocks, line by line.
#[derive(Default)]
struct Code<'a> {
    /// The opening line up to the end of its fence, and the fence alone.
    open: Option<(&'a str, &'a str)>,
    in_paragraph: bool,
    has_list: bool,
}

impl<'a> Code<'a> {
    /// Whether the line is code.
    fn take(&mut self, line: &'a str) -> bool {
        let bare = line.trim_start_matches([' ', '\t', '>']);
        let split = |start: &'a str| {
            let rest = start.trim_start_matches(if start.starts_with('~') { '~' } else { '`' });
            start.split_at(start.len() - rest.len())
        };
        if let Some((_, open)) = self.open {
            let (fence, rest) = split(bare);
            self.open.take_if(|_| fence.starts_with(open) && rest.trim().is_empty());
            return true;
        }
        // After a list, such an indent may be a paragraph of an item.
        if !(self.in_paragraph || self.has_list) && (line.starts_with("    ") || line.starts_with('\t')) {
            return true;
        }
        let marker = bare.trim_start_matches(|c: char| c.is_ascii_digit());
        let item = ["- ", "* ", "+ ", ". ", ") "].iter().find_map(|start| marker.strip_prefix(start));
        self.has_list |= item.is_some();
        let (fence, rest) = split(item.map_or(bare, |item| item.trim_start_matches(' ')));
        let opens = fence.len() >= 3 && !(fence.starts_with('`') && rest.contains('`'));
        self.open = opens.then(|| (cut(line, 0..line.len() - rest.len()), fence));
        self.in_paragraph = !(opens || bare.trim_start().is_empty());
        opens
    }
}

/// What must follow `text` for a block of ours to stand by itself: the end of an open code block, and a blank line.
pub fn gap_after(text: &str) -> String {
    let mut code = Code::default();
    text.split_inclusive('\n').for_each(|line| _ = code.take(line));
    let newlines = text.len() - text.trim_end_matches('\n').len();
    match code.open {
        Some((opening, _)) => {
            let closing = opening.replace(|c: char| !"`~> \t".contains(c), " ");
            format!("{}{closing}\n\n", if newlines == 0 { "\n" } else { "" })
        }
        None if text.is_empty() => String::new(),
        None => "\n".repeat(2_usize.saturating_sub(newlines)),
    }
}

/// The marks in order. An image and the link that we put under it count as one.
pub fn scan(text: &str) -> Marks<'_> {
    let (mut marks, mut code, mut start) = (Marks::new(), Code::default(), 0);
    for line in text.split_inclusive('\n') {
        let range = start..start + line.len();
        start = range.end;
        if code.take(line) {
            continue;
        }
        let bare = line.trim_start_matches(['>', ' ']);
        // Some frontends send reasoning back inside the text.
        if let Some(thought) = line.strip_prefix("<think>").filter(|thought| thought.starts_with(PROGRESS)) {
            marks.push((range.end - thought.len()..range.end, Mark::Note));
        } else if bare.starts_with(PROGRESS) {
            marks.push((range, Mark::Note));
        } else if bare.starts_with(CLIP) || bare.starts_with(WARNING) {
            marks.push((range, if bare.starts_with(CLIP) { Mark::Clip } else { Mark::Note }));
        } else if may_have_marks(line) {
            Line { text, at: range.start, end: range.end, marks: &mut marks }.scan();
        }
    }
    marks
}

struct Line<'m, 'a> {
    text: &'a str,
    at: usize,
    end: usize,
    marks: &'m mut Marks<'a>,
}

impl<'a> Line<'_, 'a> {
    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..self.end]
    }

    fn scan(&mut self) {
        let last_runs = self.last_backtick_runs();
        // Once a search for a closing character has failed, none is made again: that is what keeps this linear.
        let (mut brackets, mut parens_close, mut tags_close) = (Vec::new(), true, true);
        while let Some(skipped) =
            self.rest().iter().position(|byte| matches!(byte, b'\\' | b'`' | b'[' | b']' | b'<' | b';'))
        {
            self.at += skipped;
            let (start, rest) = (self.at, self.rest());
            self.at += 1;
            match rest {
                [b'\\', next, ..] if next.is_ascii_punctuation() => self.at += 1,
                [b'`', ..] => self.skip_code(start, &last_runs),
                [b'[', ..] => {
                    if brackets.len() == MAX_NESTING {
                        brackets.remove(0);
                    }
                    brackets.push(start);
                }
                [b']', after @ ..] => {
                    if let Some(open) = brackets.pop().filter(|_| parens_close && after.starts_with(b"(")) {
                        parens_close = self.link(open, start);
                    }
                }
                [b'<', tag @ ..] if tags_close && tag.get(..4).is_some_and(|tag| tag.eq_ignore_ascii_case(b"img ")) => {
                    tags_close = memchr::memchr(b'>', rest).map(|length| self.tag(start..start + length + 1)).is_some();
                }
                _ if rest.starts_with(b";base64,") => self.data(start),
                _ => {}
            }
        }
    }

    fn backticks_at(&self, start: usize) -> usize {
        self.text.as_bytes()[start..self.end].iter().take_while(|&&byte| byte == b'`').count()
    }

    /// The next run of backticks from `from`: its start and its length.
    fn next_run(&self, from: usize) -> Option<(usize, usize)> {
        let start = from + memchr::memchr(b'`', &self.text.as_bytes()[from..self.end])?;
        Some((start, self.backticks_at(start)))
    }

    fn runs(&self, from: usize) -> impl Iterator<Item = (usize, usize)> {
        std::iter::successors(self.next_run(from), |(start, length)| self.next_run(start + length))
    }

    /// For each length, where the last run of it starts: a run before that one opens a span that does close.
    fn last_backtick_runs(&self) -> HashMap<usize, usize> {
        self.runs(self.at).map(|(start, length)| (length, start)).collect()
    }

    fn skip_code(&mut self, start: usize, last_runs: &HashMap<usize, usize>) {
        let length = self.backticks_at(start);
        let closes = last_runs.get(&length).is_some_and(|&last| last > start);
        let closing = closes.then(|| self.runs(start + length).find(|run| run.1 == length)).flatten();
        self.at = closing.map_or(start, |(start, _)| start) + length;
    }

    /// Takes `[label](target)`, whose brackets are at `open` and `close`. False if the parenthesis never closes.
    fn link(&mut self, open: usize, close: usize) -> bool {
        let (rest, mut depth) = (self.rest(), 0);
        let closing = memchr::memchr2_iter(b'(', b')', rest).find(|&at| {
            depth += if rest[at] == b'(' { 1 } else { -1 };
            depth == 0
        });
        let Some(end) = closing.map(|length| self.at + length + 1) else { return false };
        let (label, target) = (cut(self.text, open + 1..close), cut(self.text, close + 2..end - 1));
        let is_image = cut(self.text, 0..open).ends_with('!');
        let range = open - usize::from(is_image)..end;
        // A label with a mark inside is not repeated in a note.
        let alt = if self.marks.last().is_some_and(|(inner, _)| inner.start > open) { "" } else { label };
        match (Id::in_url(target), is_image) {
            (Some(id), true) => self.add(range, Mark::Ours { id, alt, shown: true }),
            (Some(id), false) => self.link_to_ours(range, id, label),
            (None, true) => self.add(range, Mark::Image { alt }),
            (None, false) if target.trim_start_matches([' ', '<']).starts_with("data:") => {
                self.add(range, Mark::Image { alt })
            }
            (None, false) => self.at = end,
        }
        true
    }

    /// The link names the picture above it, whose own address may be data or may have been rewritten by the frontend.
    fn link_to_ours(&mut self, link: Range<usize>, id: Id, label: &str) {
        let above = self.marks.last().filter(|(above, _)| {
            above.end <= link.start && cut(self.text, above.end..link.start).trim_start().is_empty()
        });
        match above {
            Some((above, Mark::Ours { id: same, alt, shown: true })) if *same == id => {
                self.add(above.start..link.end, Mark::Ours { id, alt, shown: true })
            }
            Some((above, Mark::Image { alt })) if label == OPEN => {
                self.add(above.start..link.end, Mark::Ours { id, alt, shown: true })
            }
            _ => self.add(link, Mark::Ours { id, alt: "", shown: false }),
        }
    }

    fn tag(&mut self, range: Range<usize>) {
        let mark = Id::in_url(cut(self.text, range.clone())).map_or(Mark::Image { alt: "" }, |id| Mark::Ours {
            id,
            alt: "",
            shown: true,
        });
        self.add(range, mark);
    }

    /// A data URL in any other setting: by itself, in a reference, or in an image that was cut off.
    fn data(&mut self, semicolon: usize) {
        let payload = semicolon + ";base64,".len();
        let bytes = self.text.as_bytes();
        let length = bytes[payload..self.end]
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"+/=-_".contains(byte))
            .count();
        let near = semicolon.saturating_sub(64).max(self.marks.last().map_or(0, |(last, _)| last.end));
        if let Some(scheme) =
            memchr::memmem::rfind(&bytes[near..semicolon], b"data:").filter(|_| length >= LEAST_BASE64)
        {
            self.add(near + scheme..payload + length, Mark::Image { alt: "" });
        }
    }

    /// A mark takes the place of any that it encloses.
    fn add(&mut self, range: Range<usize>, mark: Mark<'a>) {
        while self.marks.pop_if(|(inner, _)| inner.start >= range.start).is_some() {}
        self.at = range.end;
        self.marks.push((range, mark));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const URL: &str = "https://any.example/x/drawthru/pictures/0123456789abcdef0123456789abcdef.png";

    /// The text with each mark as a letter.
    fn marked(text: &str) -> String {
        let (mut out, mut at) = (String::new(), 0);
        for (range, mark) in scan(text) {
            out += cut(text, at..range.start);
            out += match mark {
                Mark::Ours { .. } => "<O>",
                Mark::Image { .. } => "<I>",
                Mark::Clip | Mark::Note => "<N>",
            };
            at = range.end;
        }
        out + cut(text, at..text.len())
    }

    #[test]
    fn each_delivery_is_one_picture() {
        for above in [
            format!("![a]({URL})\n\n"),
            "![a](data:image/png;base64,AAAA)\r\n\r\n".into(),
            "![a](/api/v1/files/1/content)\n\n".into(),
            String::new(),
        ] {
            assert_eq!(marked(&format!("Hi\n\n{above}[Open picture]({URL})\n\nBye")), "Hi\n\n<O>\n\nBye");
        }
    }

    #[test]
    fn other_images_are_found_in_every_form() {
        let data = format!("data:image/png;base64,{}", "A".repeat(40));
        assert_eq!(marked("é ![a [b] c](http://x/a_(b).png \"t\") [l](http://x)"), "é <I> [l](http://x)");
        assert_eq!(marked(&format!("[![a]({data})](http://x) <IMG src=\"{data}\">")), "[<I>](http://x) <I>");
        assert_eq!(marked(&format!("[r]: {data}\n![cut]({data}")), "[r]: <I>\n![cut](<I>");
    }

    #[test]
    fn code_stays() {
        let code =
            format!("`![a]({URL})` ``a ` ![b](c)``\n1. ```md\n   ![a]({URL})\n   ```\n~~~~\n```\n![a](b)\n~~~~\n");
        assert_eq!(marked(&format!("{code}` ![a](b)")), format!("{code}` <I>"));
    }

    #[test]
    fn an_indent_is_code_except_in_a_list_and_progress_goes_except_in_code() {
        assert_eq!(marked("a\n\n    ![a](b)\n\n- x\n\n    ![a](b)"), "a\n\n    ![a](b)\n\n- x\n\n    <I>");
        assert_eq!(marked("<think>[drawthru] a\n[drawthru] b\n```\n[drawthru] c"), "<think><N><N>```\n[drawthru] c");
    }

    #[test]
    fn an_open_code_block_is_closed_before_a_picture() {
        assert_eq!(
            ["", "Hi", "Hi\n", "Hi\n\n\n", "````py\nx", "- ~~~\n"].map(gap_after),
            ["", "\n\n", "\n", "", "\n````\n\n", "  ~~~\n\n"]
        );
    }
}
