//! Knows the requests that a frontend makes for itself, by the prompts in `side_requests.toml` and the user's own.

use std::{collections::BTreeMap, sync::LazyLock};

use memchr::memmem::{self, Finder};
use serde::Deserialize;

use crate::{
    api::{Framing, Request, Role},
    wire::json,
};

/// How near the end of the last message a paragraph must begin to be read as a prompt of its own.
const NEAR_THE_END: usize = 8 * 1024;

/// One entry of `side_requests.toml`, whose head explains the fields.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Rule {
    begins: Vec<String>,
    has: Vec<String>,
    lacks: Vec<String>,
    ends: Option<String>,
    unstreamed: bool,
}

/// The rules by which side requests are known. They are tried on every request, so they compare JSON-escaped text and
/// decode nothing.
pub struct SideRequests {
    rules: Vec<Rule>,
    /// Each spelling of each opening, with the index of its rule. A rule with no opening has an empty one.
    openings: Vec<(Vec<u8>, usize)>,
}

/// `text` as JavaScript writes it in a JSON string, and as Python does.
fn spellings(text: &str) -> Vec<Vec<u8>> {
    let plain = json::escape(text);
    let mut ascii = String::new();
    for letter in json::lossy(&plain).chars() {
        if letter.is_ascii() {
            ascii.push(letter);
        } else {
            ascii.extend(
                letter
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}")),
            );
        }
    }
    let mut spellings = vec![plain, ascii.into_bytes()];
    spellings.dedup();
    spellings
}

fn trim_start(mut escaped: &[u8]) -> &[u8] {
    while let [b'\\', b'n' | b'r' | b't', rest @ ..] | [b' ', rest @ ..] = escaped {
        escaped = rest;
    }
    escaped
}

fn trim_end(mut escaped: &[u8]) -> &[u8] {
    while let [rest @ .., b'\\', b'n' | b'r'] | [rest @ .., b' '] = escaped {
        escaped = rest;
    }
    escaped
}

impl SideRequests {
    /// `own` are the openings of `draw.skip_prompts`.
    pub fn new(own: &[String]) -> Self {
        let by_frontend: BTreeMap<String, Vec<Rule>> =
            toml::from_str(include_str!("side_requests.toml")).expect("a test reads this file");
        let mut rules: Vec<Rule> = by_frontend.into_values().flatten().collect();
        let own = own
            .iter()
            .map(|opening| opening.trim())
            .filter(|opening| !opening.is_empty());
        rules.extend(own.map(|opening| Rule {
            begins: vec![opening.to_owned()],
            ..Rule::default()
        }));
        let mut openings = Vec::new();
        for (index, rule) in rules.iter().enumerate() {
            openings.extend(
                rule.begins
                    .iter()
                    .flat_map(|opening| spellings(opening))
                    .map(|spelling| (spelling, index)),
            );
            if rule.begins.is_empty() {
                openings.push((Vec::new(), index));
            }
        }
        Self { rules, openings }
    }

    /// Whether this is one of the side requests.
    pub fn matches(&self, request: &Request) -> bool {
        static BLANK_LINE: LazyLock<Finder> = LazyLock::new(|| Finder::new("\\n\\n"));
        let is_unstreamed =
            request.settings.framing == Framing::Whole && request.turns().len() <= 2;
        let fits = |text: &[u8]| self.fits(trim_start(text), is_unstreamed);

        // A trailing assistant turn is only the start of the reply.
        let last = request
            .turns()
            .rev()
            .take(2)
            .find(|turn| turn.role() != Role::Assistant);
        let in_last = last
            .into_iter()
            .filter(|turn| turn.role() != Role::Tool)
            .flat_map(|turn| turn.texts())
            .any(|text| {
                let end = &text.escaped()[text.escaped().len().saturating_sub(NEAR_THE_END)..];
                let is_plain = |index: usize| {
                    self.rules[index].has.is_empty() && !self.rules[index].unstreamed
                };
                let opens = |at: usize| self.rules_opening(trim_start(&end[at..])).any(is_plain);
                fits(text.escaped()) || BLANK_LINE.find_iter(end).any(opens)
            });
        let first = request.turn(0);
        let first_counts = || {
            first.role() == Role::System
                || request.turns().all(|turn| turn.role() != Role::Assistant)
        };
        let in_first = || {
            first
                .texts()
                .next()
                .is_some_and(|text| fits(text.escaped()))
                && first_counts()
        };
        in_last || (request.last_index() > 0 && in_first())
    }

    fn rules_opening(&self, text: &[u8]) -> impl Iterator<Item = usize> {
        // Comparing the first bytes spares most calls of memcmp.
        let opens = move |opening: &[u8]| {
            opening
                .first()
                .is_none_or(|first| text.first() == Some(first))
                && text.starts_with(opening)
        };
        self.openings
            .iter()
            .filter(move |(opening, _)| opens(opening))
            .map(|(_, index)| *index)
    }

    fn fits(&self, text: &[u8], is_unstreamed: bool) -> bool {
        let holds = |phrase: &String| memmem::find(text, phrase.as_bytes()).is_some();
        self.rules_opening(text)
            .map(|index| &self.rules[index])
            .any(|rule| {
                (is_unstreamed || !rule.unstreamed)
                    && rule
                        .ends
                        .as_ref()
                        .is_none_or(|ending| trim_end(text).ends_with(ending.as_bytes()))
                    && rule.has.iter().all(holds)
                    && !rule.lacks.iter().any(holds)
            })
    }
}
