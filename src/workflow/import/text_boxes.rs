//! Finds the boxes whose text reaches a pass.
//!
//! From the pass the conditioning is followed back to its encoders, and from each encoder the text back to the box that
//! a person would type in. Fixed text that is joined to it on the way stays in the graph.

use std::{
    collections::{BTreeSet, HashSet},
    rc::Rc,
};

use super::trace::{self, Slot, is_bundle, slot};
use crate::workflow::{Graph, graph::Input};

/// What encoders call their text.
const TEXTS: [&str; 14] = [
    "text",
    "prompt",
    "text_g",
    "text_l",
    "clip_l",
    "clip_g",
    "t5xxl",
    "llama",
    "user_prompt",
    "wildcard_text",
    "populated_text",
    "bert",
    "mt5xl",
    "qwen25_7b",
];
/// Words in the name of an input through which a text flows, and words that rule it out.
const CARRIERS: [&str; 8] = [
    "text", "string", "prompt", "value", "source", "replace", "positive", "negative",
];
const NOT_CARRIERS: [&str; 5] = ["system", "style", "mode", "type", "context"];
/// Words in the title of a node that holds the description, and of one that holds fixed text.
const MAIN_TITLES: [&str; 4] = ["prompt", "positive", "subject", "description"];
const FIXED_TITLES: [&str; 7] = [
    "system", "style", "trigger", "prefix", "suffix", "quality", "template",
];
/// Signs of a text for the encoder or an enhancer to obey, and of a short one that is added to every prompt.
const INSTRUCTIONS: [&str; 3] = ["you are a", "system_prompt", "<|im_start|>"];
const BOILERPLATE: [&str; 4] = ["style", "masterpiece", "quality", "score_"];

/// Which of a pass's two texts is looked for: the prompt, or the negative.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Polarity {
    Positive,
    Negative,
}

impl Polarity {
    fn name(self) -> &'static str {
        match self {
            Self::Positive => "positive",
            Self::Negative => "negative",
        }
    }

    /// Whether an input's name shows that it belongs to the opposite polarity.
    fn is_foreign(self, name: &str) -> bool {
        name.contains(match self {
            Self::Positive => "neg",
            Self::Negative => "pos",
        })
    }
}

/// A box that holds a prompt or a negative.
#[derive(Clone)]
pub(super) struct TextBox {
    /// The node that encodes it.
    pub encoder: String,
    pub slot: Slot,
    /// None if the text is computed, and there is no box but the encoder's own input.
    pub example: Option<Rc<str>>,
    /// The other boxes that are joined to it.
    pub fixed: Vec<Slot>,
    /// Its title suggests fixed text, or it holds nothing but words such as "masterpiece".
    pub looks_fixed: bool,
}

impl TextBox {
    pub(super) fn text(&self) -> &str {
        self.example.as_deref().unwrap_or_default()
    }
}

/// The nodes that feed the inputs whose name `fits`, or else the node's bundles. A node's own conditioning overrides that of its bundle.
fn onward<'g>(graph: &'g Graph, node: &'g str, fits: impl Fn(&str) -> bool) -> Vec<&'g str> {
    let sources = |wanted: &dyn Fn(Input) -> bool| -> Vec<&'g str> {
        let inputs = graph.inputs_of(node).filter(|input| wanted(*input));
        inputs.filter_map(Input::source).collect()
    };
    let own = sources(&|input| fits(input.name));
    if own.is_empty() {
        sources(&is_bundle)
    } else {
        own
    }
}

/// The inputs in which a node takes the text of this polarity.
fn text_inputs(graph: &Graph, node: &str, polarity: Polarity) -> Vec<Slot> {
    let name = polarity.name();
    let names_polarity = |input: &Input| {
        let is_text = || trace::constant(graph, input.value).is_some_and(|value| value.is_string());
        // A loader that encodes both texts has no conditioning for input, so there the bare name is a text.
        let is_loader = || graph.input(node, "ckpt_name").is_some();
        let is_named = [format!("{name}_prompt"), format!("text_{name}")]
            .iter()
            .any(|full| full == input.name);
        is_named || (input.name == name && (is_text() || is_loader()))
    };
    let named: Vec<Slot> = graph
        .inputs_of(node)
        .filter(names_polarity)
        .map(slot)
        .collect();
    if named.is_empty() {
        graph
            .inputs_of(node)
            .filter(|input| TEXTS.contains(&input.name))
            .map(slot)
            .collect()
    } else {
        named
    }
}

/// The text inputs of the encoders that give a pass its conditioning of this polarity.
pub(super) fn encoders(graph: &Graph, pass: &str, polarity: Polarity) -> Vec<Slot> {
    let also: &[&str] = match polarity {
        Polarity::Positive => &["conditioning", "cond1"],
        Polarity::Negative => &["cond2"],
    };
    let start = graph.source(pass, "guider").unwrap_or(pass);
    let mut open = onward(graph, start, |name| {
        name == polarity.name() || also.contains(&name)
    });
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    while let Some(node) = open.pop() {
        // A zeroed negative leads to the positive encoder, and writing there would destroy the prompt.
        if !seen.insert(node) || graph.class(node) == "ConditioningZeroOut" {
            continue;
        }
        let slots = text_inputs(graph, node, polarity);
        // A node with a text of its own may add it to another, as a GLIGEN box does.
        if slots.is_empty() || graph.source(node, "conditioning_to").is_some() {
            open.extend(onward(graph, node, |name| {
                name == polarity.name() || name.starts_with("cond")
            }));
        }
        found.extend(slots);
    }
    found
}

/// What a node looks for in order to put another text there, if that is a marker such as `{prompt}`.
fn marker<'g>(graph: &'g Graph, node: &str) -> Option<&'g str> {
    let find = graph.input(node, "find")?.as_str()?;
    let is_marker = find.contains(|c: char| c.is_ascii_punctuation()) && find.len() > 1;
    if is_marker { Some(find) } else { None }
}

/// The boxes whose text flows into an encoder's input, the likeliest description last.
fn boxes_behind<'g>(graph: &'g Graph, (node, name): &Slot, polarity: Polarity) -> Vec<Input<'g>> {
    const MOST_NODES: usize = 64;
    let mut open: Vec<&str> = graph.source(node, name).into_iter().collect();
    let mut seen = BTreeSet::new();
    let mut boxes = Vec::new();
    while let Some(node) = open.pop() {
        if seen.len() == MOST_NODES || !seen.insert(node) {
            continue;
        }
        for input in graph.inputs_of(node).take(MOST_NODES) {
            let name = input.name.to_lowercase();
            let is_carrier = has_any(&name, &CARRIERS) && !has_any(&name, &NOT_CARRIERS);
            // With no marker to fill, a replacement only tidies the text up.
            let is_tidying = name == "replace" && marker(graph, node).is_none();
            if !is_carrier || polarity.is_foreign(&name) || is_tidying {
                continue;
            }
            match input.source() {
                Some(source) => open.push(source),
                None if input.value.is_string() => boxes.push(input),
                None => {}
            }
        }
    }
    let markers: Vec<&str> = seen
        .iter()
        .filter_map(|node| marker(graph, node))
        .take(8)
        .collect();
    boxes.sort_by_cached_key(|input| likelihood(graph, *input, &markers));
    boxes
}

/// The start of a node's title, in lower case.
fn short_title(graph: &Graph, node: &str) -> String {
    let title: String = graph.title(node).chars().take(100).collect();
    title.to_lowercase()
}

fn has_any(text: &str, words: &[&str]) -> bool {
    words.iter().any(|word| text.contains(word))
}

/// How much a box looks like the one for the description. Earlier signs outweigh later ones.
fn likelihood(graph: &Graph, input: Input, markers: &[&str]) -> ([bool; 6], usize) {
    let text = input.value.as_str().unwrap_or_default().trim();
    let opening = text.chars().take(400).collect::<String>().to_lowercase();
    let title = short_title(graph, input.node);
    let is_own_node = graph.inputs_of(input.node).nth(1).is_none();
    let signs = [
        !has_any(text, markers) && !has_any(&opening, &INSTRUCTIONS),
        !has_any(&title, &FIXED_TITLES),
        has_any(&title, &MAIN_TITLES) && is_own_node,
        text.contains(char::is_alphabetic),
        is_own_node,
        text.len() > 200 || !has_any(&opening, &BOILERPLATE),
    ];
    (signs, text.len())
}

pub(super) fn text_box(graph: &Graph, encoder: &Slot, polarity: Polarity) -> TextBox {
    let mut boxes = boxes_behind(graph, encoder, polarity);
    let own = boxes.pop().map_or_else(|| encoder.clone(), slot);
    boxes.retain(|input| {
        input
            .value
            .as_str()
            .is_some_and(|text| text.contains(char::is_alphabetic))
    });
    let title = short_title(graph, &own.0);
    let example = graph.input(&own.0, &own.1).and_then(|value| value.as_str());
    let is_boilerplate = |clause: &str| clause.len() < 40 && has_any(clause, &BOILERPLATE);
    TextBox {
        looks_fixed: has_any(&title, &FIXED_TITLES)
            || example.is_some_and(|text| text.split(',').take(32).all(is_boilerplate)),
        encoder: encoder.0.clone(),
        example: example.map(Rc::from),
        slot: own,
        fixed: boxes.into_iter().map(slot).collect(),
    }
}
