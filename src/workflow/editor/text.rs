//! What the editor does to a prompt box when it queues a job.

use crate::workflow::{Parameters, fill};

/// The text as ComfyUI would be sent it: with no comments, the first of each `{this|that}`, and `\{` as `{`. The editor
/// would make `prompt` of `{{prompt}}` too, but whoever typed that meant a placeholder, so it stays.
pub(super) fn resolve(typed: &str, declared: &Parameters) -> String {
    let typed = without_comments(typed);
    let mut resolved = String::new();
    // The open braces, and the depth of the outermost that is past its first choice.
    let mut depth = 0_usize;
    let mut skipping_at = None;
    let mut rest = typed.as_str();
    while let Some(first) = rest.chars().next() {
        let length = match (first, fill::leading_placeholder(rest, declared)) {
            (_, Some(placeholder)) => placeholder.len(),
            ('\\', _) => rest.chars().take(2).map(char::len_utf8).sum(),
            _ => first.len_utf8(),
        };
        let (piece, after) = rest.split_at(length);
        rest = after;
        match piece {
            "{" => depth += 1,
            "|" if depth > 0 => skipping_at = skipping_at.or(Some(depth)),
            "}" if depth > 0 => {
                skipping_at = skipping_at.filter(|at| *at < depth);
                depth -= 1;
            }
            _ if skipping_at.is_some() => {}
            "\\{" | "\\}" | "\\|" => resolved += piece.trim_start_matches('\\'),
            _ => resolved += piece,
        }
    }
    resolved
}

/// A file name in which the editor would fill in `%date:yyyy-MM-dd%`, with the fields that ComfyUI fills in itself.
/// Other fields of the editor's, such as `%KSampler.seed%`, are left out.
pub(super) fn file_name(typed: &str) -> String {
    const DATES: [(&str, &str); 7] = [
        ("yyyy", "%year%"),
        ("yy", "%year%"),
        ("MM", "%month%"),
        ("dd", "%day%"),
        ("hh", "%hour%"),
        ("mm", "%minute%"),
        ("ss", "%second%"),
    ];
    let mut name = String::new();
    let mut rest = typed;
    while let Some((before, opened)) = rest.split_once('%')
        && let Some((field, after)) = opened.split_once('%')
    {
        name += before;
        match field.strip_prefix("date:") {
            Some(format) => {
                name += &DATES
                    .iter()
                    .fold(format.to_owned(), |format, (theirs, ours)| {
                        format.replace(theirs, ours)
                    })
            }
            None if field.contains('.') => {}
            None => name += &format!("%{field}%"),
        }
        rest = after;
    }
    name + rest
}

fn without_comments(text: &str) -> String {
    let mut kept = String::new();
    let last_close = text.rfind("*/");
    let mut rest = text;
    while let Some((before, after)) = rest.split_once('/') {
        kept += before;
        let is_closed = last_close.is_some_and(|close| close > text.len() - after.len());
        rest = match after.strip_prefix('*') {
            Some(comment) if is_closed => comment.split_once("*/").unwrap_or_default().1,
            _ if after.starts_with('/') => {
                after
                    .split_at(after.find(['\r', '\n']).unwrap_or(after.len()))
                    .1
            }
            _ => {
                kept.push('/');
                after
            }
        };
    }
    kept + rest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prompt_box_is_resolved_as_the_editor_does_and_placeholders_stay() {
        let rows = [
            ("a {red|blue} fox", "a red fox"),
            ("{a {b|c} d|e {f|g}} h", "a b d h"),
            ("one /* two */ three // four\nfive", "one  three \nfive"),
            ("1/2 /* open", "1/2 /* open"),
            ("a /*/ b", "a /*/ b"),
            (r"\{kept\} \(weight\) a|b }", r"{kept} \(weight\) a|b }"),
            ("ink, {{prompt}} {{other}}", "ink, {{prompt}} other"),
            (r"\{\{prompt\}\}", "{{prompt}}"),
        ];
        for (typed, sent) in rows {
            assert_eq!(resolve(typed, &Parameters::new()), sent);
        }
    }

    #[test]
    fn a_file_name_keeps_only_fields_that_the_server_knows() {
        assert_eq!(
            file_name("%date:yyyy-MM-dd%/a_%KSampler.seed%_%width% 5%"),
            "%year%-%month%-%day%/a__%width% 5%"
        );
    }
}
