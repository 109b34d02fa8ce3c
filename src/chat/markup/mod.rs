//! Finds what is ours, and image data, in markdown. Any other address is text like the rest.

mod inline;
mod nesting;

use std::{ops::Range, sync::LazyLock};

use inline::Line;
use memchr::memmem::Finder;
use nesting::{CodeBlocks, THOUGHT_TAGS};
pub use nesting::{Open, gap_after, only_thought};

use super::speaker;
use crate::{
    pictures::Id,
    wording::user::{CLIP, NOTE, PROGRESS, WARNING},
};

/// The most marks in one request. Each costs far more than its bytes, so a scan stops just past this number.
pub const MAX_MARKS: usize = 20_000;

/// Something of ours, or image data, in a text. Its ranges are byte offsets in that text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mark {
    /// A picture of ours, with the link that we put under it.
    Picture {
        id: Id,
        alt: Range<usize>,
        appearance: Appearance,
    },
    /// A bare URL under our path for pictures, or a link there that names no picture.
    Address(Option<Id>),
    /// A data URL that holds an image.
    ImageData { alt: Range<usize> },
    /// A 📎 line.
    Clip,
    /// A ⚠️ or a 🎨 line.
    Note,
    /// Progress lines, with the tags of the thinking if they are all that it holds.
    Progress,
}

/// How a picture of ours stands in a text.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appearance {
    /// As we deliver it.
    Shown,
    /// In a link that somebody wrote.
    Linked,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Code is left alone.
    Prose,
    Everything,
}

/// In the order of the text, and not overlapping.
pub type Marks = Vec<(Range<usize>, Mark)>;

/// Whether text, JSON-escaped or not, may hold a line or a link of ours.
pub fn may_be_ours(text: &[u8]) -> bool {
    static NAME: LazyLock<Finder> = LazyLock::new(|| Finder::new("drawthru"));
    has_word_before(text, &NAME, [b"/pictures", b"\\/pictures", b": ", b"] "])
}

/// Whether text, JSON-escaped or not, is worth a scan.
pub fn may_have_marks(text: &[u8]) -> bool {
    static DATA: LazyLock<Finder> = LazyLock::new(|| Finder::new("data:"));
    may_be_ours(text) || has_word_before(text, &DATA, [b"image", b"application", b";base64"])
}

/// Whether `word` stands anywhere in `text` with one of `endings` right after it.
fn has_word_before<const N: usize>(text: &[u8], word: &Finder, endings: [&[u8]; N]) -> bool {
    word.find_iter(text).any(|at| {
        let after = &text[at + word.needle().len()..];
        endings.iter().any(|ending| after.starts_with(ending))
    })
}

/// A part of `text`; empty if the range is out of bounds or splits a character.
pub fn cut(text: &str, range: Range<usize>) -> &str {
    text.get(range).unwrap_or_default()
}

/// The marks in `text`, found in linear time.
pub fn scan(text: &str, scope: Scope) -> Marks {
    let mut marks = Marks::new();
    // We close any code block before we write, so one that never closes was misread, as after a speaker's name.
    if let Some(unclosed) = scan_lines(text, 0, scope, &mut marks) {
        scan_lines(text, unclosed, Scope::Everything, &mut marks);
        marks
            .retain(|(range, mark)| range.start < unclosed || is_of_our_writing(text, range, mark));
    }
    take_in_empty_thoughts(text, &mut marks);
    marks
}

fn is_of_our_writing(text: &str, range: &Range<usize>, mark: &Mark) -> bool {
    match mark {
        Mark::Picture { .. } => cut(text, range.clone()).contains(crate::wording::user::OPEN),
        Mark::Clip | Mark::Note => true,
        Mark::Address(_) | Mark::ImageData { .. } | Mark::Progress => false,
    }
}

/// Returns where a fenced block begins that the text never closes.
fn scan_lines(text: &str, from: usize, scope: Scope, marks: &mut Marks) -> Option<usize> {
    let mut code = CodeBlocks::default();
    let mut fence_start = None;
    let mut last_image = None;
    let mut end = from;
    for line in cut(text, from..text.len()).split_inclusive('\n') {
        let start = end;
        end += line.len();
        let is_code = scope == Scope::Prose && code.take(line);
        fence_start = if code.is_in_fence() {
            fence_start.or(Some(start))
        } else {
            None
        };
        // Wrapped base64 carries a mark over several lines.
        let at = marks.last().map_or(start, |(last, _)| last.end.max(start));
        if marks.len() > MAX_MARKS {
            return None;
        }
        if is_code || at >= end {
            continue;
        }
        if at == start
            && let Some((within, mark)) = our_line(line)
        {
            add_line(marks, start + within.start..start + within.end, mark);
        } else if may_have_marks(line.as_bytes()) || line.contains("![") {
            Line {
                text,
                at,
                end,
                marks,
                last_image: &mut last_image,
            }
            .scan(scope);
        }
    }
    fence_start
}

/// Where in `line` a line of ours stands. A frontend may have put a speaker's name before it, and the tags of the
/// thinking around it.
fn our_line(line: &str) -> Option<(Range<usize>, Mark)> {
    if !may_be_ours(line.as_bytes()) {
        return None;
    }
    let unnamed = speaker::split(line).map(|(_, rest)| rest);
    [Some(line), unnamed]
        .into_iter()
        .flatten()
        .find_map(|said| {
            let ours = THOUGHT_TAGS
                .iter()
                .find_map(|(opening, _)| said.strip_prefix(opening))
                .unwrap_or(said);
            let bare = ours.trim_start_matches(['>', ' ']);
            let kinds = [
                (PROGRESS, Mark::Progress),
                (CLIP, Mark::Clip),
                (WARNING, Mark::Note),
                (NOTE, Mark::Note),
            ];
            let (_, mark) = kinds
                .into_iter()
                .find(|(opening, _)| bare.starts_with(opening))?;
            let closing_tag = THOUGHT_TAGS
                .iter()
                .find_map(|(_, closing)| line.find(closing));
            let end = match closing_tag {
                Some(end) if mark == Mark::Progress => end,
                _ => line.len(),
            };
            let start = line.len() - ours.len();
            Some((start..end.max(start), mark))
        })
}

fn add_line(marks: &mut Marks, range: Range<usize>, mark: Mark) {
    match marks.last_mut() {
        Some((last, Mark::Progress)) if mark == Mark::Progress && last.end == range.start => {
            last.end = range.end
        }
        _ => marks.push((range, mark)),
    }
}

/// Widens each progress mark over the tags of the thinking around it, if that holds nothing else.
fn take_in_empty_thoughts(text: &str, marks: &mut Marks) {
    for (range, _) in marks.iter_mut().filter(|(_, mark)| *mark == Mark::Progress) {
        let before = cut(text, 0..range.start).trim_end_matches('\n');
        let after = cut(text, range.end..text.len()).trim_start_matches('\n');
        for (opening, closing) in THOUGHT_TAGS {
            let rest = if after.is_empty() {
                Some("")
            } else {
                after.strip_prefix(closing)
            };
            if let (Some(before), Some(rest)) = (before.strip_suffix(opening), rest) {
                *range = before.len()..text.len() - rest.trim_start_matches('\n').len();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const URL: &str =
        "https://any.example/x/drawthru/pictures/0123456789abcdef0123456789abcdef.png";

    /// The text with each mark as a letter.
    fn marked(text: &str) -> String {
        let mut out = String::new();
        let mut at = 0;
        for (range, mark) in scan(text, Scope::Prose) {
            out += cut(text, at..range.start);
            out += match mark {
                Mark::Picture { .. } => "<P>",
                Mark::Address(_) => "<A>",
                Mark::ImageData { .. } => "<D>",
                Mark::Clip | Mark::Note | Mark::Progress => "<N>",
            };
            at = range.end;
        }
        out + cut(text, at..text.len())
    }

    #[test]
    fn each_delivery_is_one_picture() {
        let linked = format!("![a]({URL})\n\n");
        for above in [
            &linked,
            "![a](data:image/png;base64,AAAA)\r\n\r\n",
            "![a](/api/v1/files/1/content)\n\n",
            "",
        ] {
            assert_eq!(
                marked(&format!("Hi\n\n{above}[Open picture]({URL})\n\nBye")),
                "Hi\n\n<P>\n\nBye"
            );
        }
    }

    #[test]
    fn image_data_is_found_in_every_form() {
        let data = format!("data:image/png;base64,{}", "A".repeat(64));
        let line = "B".repeat(76);
        let rows = [
            (
                format!("[![a]({data})](http://x) <IMG src=\"{data}\">"),
                "[<D>](http://x) <D>",
            ),
            (
                format!("[r]: {data}\n![cut]({data}"),
                "[r]: <D>\n![cut](<D>",
            ),
            (
                format!("![wrapped]({data}\n{line}\r\n{line}\nCC==) and\nmore"),
                "![wrapped](<D>) and\nmore",
            ),
            (format!("{data}\nThanks"), "<D>\nThanks"),
            (
                "é ![a [b] c](data:image/svg+xml,<svg (1)/>)".into(),
                "é <D>",
            ),
        ];
        for (text, expected) in rows {
            assert_eq!(marked(&text), expected);
        }
    }

    #[test]
    fn an_address_is_text_unless_it_is_ours() {
        let font = format!("data:font/woff;base64,{}", "A".repeat(64));
        let text = format!(
            "![build](https://ci.example/b.svg) <img src=\"docs/a.png\"> {font} drawthru: "
        );
        assert_eq!(marked(&text), text);
        assert_eq!(
            marked(&format!("See {URL}. ![x](/drawthru/pictures/fox.png)")),
            "See <A>. <A>"
        );
    }

    #[test]
    fn code_stays() {
        let picture = format!("![a]({URL})");
        let code = format!(
            "`{picture}` ``a ` {picture}``\n1. ```md\n   {picture}\n   ```\n~~~~\n```\n{picture}\n~~~~\n\n"
        );
        assert_eq!(
            marked(&format!("{code}` {picture}")),
            format!("{code}` <P>")
        );
        let indented = format!("a\n\n    {picture}\n\n- x\n\n    ");
        assert_eq!(
            marked(&format!("{indented}{picture}")),
            format!("{indented}<P>")
        );
        assert_eq!(
            marked(&format!("```\n{picture}\n[drawthru] c")),
            format!("```\n{picture}\n[drawthru] c")
        );
    }

    #[test]
    fn our_marks_are_found_after_a_name_and_inside_thinking() {
        let rows = [
            ("Bo: > 📎 drawthru: no\n\nHi".into(), "Bo: <N>\nHi"),
            (
                "Bo: <think>[drawthru] a\n[drawthru] b</think>\nHi".into(),
                "Bo: <N>Hi",
            ),
            (
                "<think>Hm\n[drawthru] a\n[drawthru] b</think>Hi".into(),
                "<think>Hm\n<N></think>Hi",
            ),
            (
                "<think>[drawthru] a\nHm</think>Hi".into(),
                "<think><N>Hm</think>Hi",
            ),
            ("<think>\n[drawthru] a".into(), "<N>"),
            (
                format!("Bo: ```\nx\n```\n\n[Open picture]({URL})"),
                "Bo: ```\nx\n```\n\n<P>",
            ),
        ];
        for (text, expected) in rows {
            assert_eq!(marked(&text), expected);
        }
    }
}
