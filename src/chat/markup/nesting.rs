//! What a markdown text leaves open at its end: a code block, a code span, or the model's thinking.

/// The tags between which models think, when their server leaves the thinking in the text.
pub(super) const THOUGHT_TAGS: [(&str, &str); 4] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("[THINK]", "[/THINK]"),
];

/// Follows code blocks, line by line.
#[derive(Default)]
pub(super) struct CodeBlocks<'a> {
    fence: Option<Fence<'a>>,
    in_paragraph: bool,
    has_list: bool,
}

#[derive(Clone, Copy)]
struct Fence<'a> {
    /// The opening line up to the end of its backticks or tildes.
    line: &'a str,
    marks: &'a str,
}

/// The backticks or tildes that `text` begins with, and the rest.
fn split_fence(text: &str) -> (&str, &str) {
    let rest = text.trim_start_matches(if text.starts_with('~') { '~' } else { '`' });
    text.split_at(text.len() - rest.len())
}

impl<'a> CodeBlocks<'a> {
    pub(super) fn is_in_fence(&self) -> bool {
        self.fence.is_some()
    }

    /// Takes the next line, and returns whether it is code.
    pub(super) fn take(&mut self, line: &'a str) -> bool {
        let bare = line.trim_start_matches([' ', '\t', '>']);
        if let Some(open) = self.fence {
            let (marks, rest) = split_fence(bare);
            if marks.starts_with(open.marks) && rest.trim().is_empty() {
                self.fence = None;
            }
            return true;
        }
        // After a list, such an indent may be a paragraph of an item.
        if !(self.in_paragraph || self.has_list)
            && (line.starts_with("    ") || line.starts_with('\t'))
        {
            return true;
        }
        let marker = bare.trim_start_matches(|c: char| c.is_ascii_digit());
        let item = ["- ", "* ", "+ ", ". ", ") "]
            .iter()
            .find_map(|start| marker.strip_prefix(start));
        self.has_list |= item.is_some();
        let (marks, rest) = split_fence(item.map_or(bare, |item| item.trim_start_matches(' ')));
        let opens = marks.len() >= 3 && !(marks.starts_with('`') && rest.contains('`'));
        if opens {
            self.fence = Some(Fence {
                line: line.split_at(line.len() - rest.len()).0,
                marks,
            });
        }
        self.in_paragraph = !(opens || bare.trim_start().is_empty());
        opens
    }
}

/// What is open at the end of a text.
pub struct Open<'a> {
    fence: Option<Fence<'a>>,
    in_span: bool,
    /// The tag that would end the thinking.
    thought: Option<&'static str>,
}

fn ends_in_span(line: &str) -> bool {
    let runs = line.split(|c| c != '`').filter(|run| !run.is_empty());
    runs.count() % 2 == 1
}

/// The closing tag of the thinking that this line opens and does not close.
fn opened_thought(line: &str) -> Option<&'static str> {
    THOUGHT_TAGS.into_iter().find_map(|(opening, closing)| {
        let (before, after) = line.rsplit_once(opening)?;
        if ends_in_span(before) || after.contains(closing) {
            None
        } else {
            Some(closing)
        }
    })
}

impl<'a> Open<'a> {
    pub fn after(text: &'a str) -> Self {
        let mut code = CodeBlocks::default();
        let mut thought: Option<&str> = None;
        for line in text.split_inclusive('\n') {
            if thought.is_some_and(|closing| line.contains(closing)) {
                // Frontends cut the thinking out before they read any markdown.
                thought = None;
                code = CodeBlocks::default();
            } else if !code.take(line) && thought.is_none() {
                thought = opened_thought(line);
            }
        }
        let last_line = text.rsplit('\n').next().unwrap_or_default();
        Self {
            fence: code.fence,
            in_span: ends_in_span(last_line),
            thought,
        }
    }

    pub fn is_in_code(&self) -> bool {
        self.fence.is_some() || self.in_span
    }

    pub fn is_in_thought(&self) -> bool {
        self.thought.is_some()
    }
}

/// What must follow `text` for a block of ours to stand by itself: the end of whatever is open, and a blank line.
pub fn gap_after(text: &str) -> String {
    let open = Open::after(text);
    let fence = open
        .fence
        .map(|fence| fence.line.replace(|c: char| !"`~> \t".contains(c), " "));
    let closings: Vec<String> = fence
        .into_iter()
        .chain(open.thought.map(str::to_owned))
        .collect();
    let newlines = text.len() - text.trim_end_matches('\n').len();
    if !closings.is_empty() {
        let start = if newlines == 0 { "\n" } else { "" };
        format!("{start}{}\n\n", closings.join("\n"))
    } else if text.is_empty() {
        String::new()
    } else {
        "\n".repeat(2_usize.saturating_sub(newlines))
    }
}

/// The thinking in a text that is nothing else.
pub fn only_thought(text: &str) -> Option<&str> {
    THOUGHT_TAGS.into_iter().find_map(|(opening, closing)| {
        let inside = text.trim().strip_prefix(opening)?;
        let (thought, answer) = inside.split_once(closing).unwrap_or((inside, ""));
        if answer.is_empty() {
            Some(thought)
        } else {
            None
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_is_open_is_closed_before_a_block_of_ours() {
        let rows = [
            ("", ""),
            ("Hi", "\n\n"),
            ("Hi\n", "\n"),
            ("Hi\n\n\n", ""),
            ("````py\nx", "\n````\n\n"),
            ("- ~~~\n", "  ~~~\n\n"),
            ("<think>Hm", "\n</think>\n\n"),
            ("Bo: [THINK]\n```\nx\n", "```\n[/THINK]\n\n"),
            ("<think>\n```\n</think>Hi", "\n\n"),
            ("<think>a</think>Hi", "\n\n"),
            ("Write `<think>` first", "\n\n"),
            ("```\n<think>\n```\n", "\n"),
        ];
        for (text, gap) in rows {
            assert_eq!(gap_after(text), gap, "{text:?}");
        }
    }
}
