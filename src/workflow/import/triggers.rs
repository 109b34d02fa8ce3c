//! The words of an example prompt that must outlive it, since a LoRA or the checkpoint answers to them.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use crate::workflow::{Graph, texts_in};

/// The trigger phrases of LoRAs, by file.
pub type Triggers = HashMap<String, Vec<String>>;

/// Words in LoRAs' names and tags that are nobody's trigger.
const COMMON: &str = "lora lycoris locon style flux sdxl pony qwen image edit klein turbo lightning hyper step steps \
    model base detail details detailed more light rank epoch final merged example with from photo solo 1girl 1boy";
/// How many words of a prompt are searched.
const MAX_WORDS: usize = 4096;
/// How many characters of a file's name are read.
const MAX_NAME: usize = 256;

/// A LoRA's trigger phrases by its metadata: the stated ones, or else the tags that most of its pictures had.
pub fn in_metadata(metadata: &Value) -> Vec<String> {
    if let Some(phrases) = metadata["modelspec.trigger_phrase"].as_str() {
        return phrases
            .split(',')
            .map(|phrase| phrase.trim().to_owned())
            .collect();
    }
    let counted = metadata["ss_tag_frequency"].as_str().unwrap_or_default();
    let folders: HashMap<String, HashMap<String, u64>> =
        serde_json::from_str(counted).unwrap_or_default();
    let mut tags = Vec::new();
    for counts in folders.values() {
        let most = counts.values().max();
        let commonest = counts.iter().filter(|(_, count)| Some(*count) == most);
        tags.extend(commonest.map(|(tag, _)| tag.trim().to_owned()));
    }
    tags
}

/// The parts of a file's name: "mPixel_v10PixelArt" has "m", "pixel", "v10", "pixel" and "art".
fn name_parts(file: &str) -> Vec<String> {
    let name = file.rsplit(['/', '\\']).next().unwrap_or_default();
    let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
    let mut spaced = String::new();
    for c in stem.chars().take(MAX_NAME) {
        if c.is_uppercase()
            && spaced.ends_with(|last: char| last.is_lowercase() || last.is_numeric())
        {
            spaced.push(' ');
        }
        spaced.push(c);
    }
    words(&spaced).map(str::to_lowercase).collect()
}

pub(super) fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty())
}

fn squeezed(text: &str) -> String {
    words(text).collect::<String>().to_lowercase()
}

/// What the graph's LoRAs answer to, each phrase in lower case and with nothing between its words.
pub(super) fn of_graph(graph: &Graph, known: &Triggers) -> HashSet<String> {
    let inputs = graph
        .inputs()
        .filter(|input| input.name.to_lowercase().contains("lora") && input.value["on"] != false);
    let files = inputs
        .flat_map(|input| texts_in(input.value))
        .filter(|text| text.contains('.'));
    let mut phrases = HashSet::new();
    for file in files {
        phrases.extend(
            known
                .get(file)
                .into_iter()
                .flatten()
                .map(|phrase| squeezed(phrase)),
        );
        phrases.extend(in_name(file));
    }
    phrases.retain(|phrase| phrase.chars().count() >= 4 && !is_common(phrase));
    phrases
}

/// Whether the word is too common to be a trigger. A version, such as `v10`, or a bare number is.
fn is_common(word: &str) -> bool {
    !word.trim_start_matches('v').contains(char::is_alphabetic)
        || COMMON.split(' ').any(|common| common == word)
}

/// What a LoRA's name may stand for. One word of several is not enough: "koreanGirl" must not put a girl in every picture.
fn in_name(file: &str) -> Vec<String> {
    let parts = name_parts(file);
    let telling = |parts: &[String]| parts.iter().filter(|part| !is_common(part)).count();
    let needed = telling(&parts).clamp(1, 2);
    let mut phrases = Vec::new();
    for run in (1..=3).flat_map(|length| parts.windows(length)) {
        let is_coined =
            matches!(run, [word] if word.contains(char::is_numeric) && !is_common(word));
        if telling(run) >= needed || is_coined {
            phrases.push(run.concat());
        }
        if telling(run) > 0 {
            phrases.push(run.concat() + "style");
        }
    }
    phrases
}

/// The triggers in `example`, as they are written there. Embeddings, LoRA tags and Pony's scores count too.
pub(super) fn in_prompt(example: &str, phrases: &HashSet<String>) -> Vec<String> {
    const LONGEST: usize = 8;
    let mut found: Vec<String> = Vec::new();
    let mut room = MAX_WORDS;
    for clause in example.split([',', '\n', '，']) {
        let words: Vec<&str> = clause.split_whitespace().take(room).collect();
        room -= words.len();
        let mut rest = words.as_slice();
        while let Some(first) = rest.first() {
            let is_phrase = |length: &usize| {
                phrases.contains(&squeezed(without_weight(&rest[..*length].concat())))
            };
            let is_marker = ["embedding:", "<lora:", "score_"]
                .iter()
                .any(|marker| first.contains(marker));
            let length = if is_marker {
                Some(1)
            } else {
                (1..=rest.len().min(LONGEST)).rev().find(is_phrase)
            };
            let (taken, after) = rest.split_at(length.unwrap_or(1));
            rest = after;
            let trigger = without_loose_brackets(taken.join(" ").trim_end_matches('.'));
            if length.is_some() && !found.contains(&trigger) {
                found.push(trigger);
            }
        }
    }
    found
}

/// `ohwx` for `ohwx:1.2)`.
fn without_weight(text: &str) -> &str {
    match text.rsplit_once(':') {
        Some((before, weight))
            if weight.trim_end_matches(')').parse::<f64>().is_ok() && weight.ends_with(')') =>
        {
            before
        }
        _ => text,
    }
}

/// A trigger may have stood at one end of a weighted group, whose other end is not kept.
fn without_loose_brackets(trigger: &str) -> String {
    if trigger.matches('(').count() == trigger.matches(')').count() {
        trigger.into()
    } else {
        without_weight(trigger).replace(['(', ')'], "")
    }
}
