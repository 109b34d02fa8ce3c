//! Finds the boxes that hold the prompt and the negative.
//!
//! From each pass the conditioning is followed back to its encoders, and from each encoder the text back to the box that
//! a person would type in. Fixed text that is joined to it on the way stays in the graph.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    rc::Rc,
};

use super::{
    Proposal,
    trace::{self, Slot, is_bundle, slot},
    triggers::{self, Triggers},
};
use crate::workflow::{
    Graph, Param, fill,
    graph::{Input, link},
};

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

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Positive,
    Negative,
}

impl Side {
    fn name(self) -> &'static str {
        match self {
            Self::Positive => "positive",
            Self::Negative => "negative",
        }
    }

    /// Whether an input's name shows that it belongs to the other side.
    fn is_foreign(self, name: &str) -> bool {
        name.contains(match self {
            Self::Positive => "neg",
            Self::Negative => "pos",
        })
    }
}

/// A box that holds one side's text.
#[derive(Clone)]
struct TextBox {
    /// The node that encodes it.
    encoder: String,
    slot: Slot,
    /// None if the text is computed, and there is no box but the encoder's own input.
    example: Option<Rc<str>>,
    /// The other boxes that are joined to it.
    fixed: Vec<Slot>,
    /// By its title, or by having nothing but words of praise.
    looks_fixed: bool,
}

impl TextBox {
    fn text(&self) -> &str {
        self.example.as_deref().unwrap_or_default()
    }
}

/// The links that may lead to one side's text. A node's own conditioning overrides that of its bundle.
fn onward<'g>(graph: &'g Graph, node: &'g str, fits: impl Fn(&str) -> bool) -> Vec<&'g str> {
    let sources = |wanted: &dyn Fn(Input) -> bool| -> Vec<&'g str> {
        let inputs = graph.inputs_of(node).filter(|input| wanted(*input));
        inputs
            .filter_map(|input| Some(link(input.value)?.0))
            .collect()
    };
    let own = sources(&|input| fits(input.name));
    if own.is_empty() {
        sources(&is_bundle)
    } else {
        own
    }
}

/// The inputs in which a node takes one side's text.
fn text_inputs(graph: &Graph, node: &str, side: Side) -> Vec<Slot> {
    let name = side.name();
    let is_sided = |input: &Input| {
        let is_text = || trace::constant(graph, input.value).is_some_and(|value| value.is_string());
        // A loader that encodes both sides has no conditioning for input, so there the bare name is a text.
        let is_loader = || graph.input(node, "ckpt_name").is_some();
        let is_named = [format!("{name}_prompt"), format!("text_{name}")]
            .iter()
            .any(|sided| sided == input.name);
        is_named || (input.name == name && (is_text() || is_loader()))
    };
    let sided: Vec<Slot> = graph.inputs_of(node).filter(is_sided).map(slot).collect();
    if sided.is_empty() {
        graph
            .inputs_of(node)
            .filter(|input| TEXTS.contains(&input.name))
            .map(slot)
            .collect()
    } else {
        sided
    }
}

/// The text inputs of the encoders that feed one side of a pass.
fn encoders(graph: &Graph, pass: &str, side: Side) -> Vec<Slot> {
    let also: &[&str] = match side {
        Side::Positive => &["conditioning", "cond1"],
        Side::Negative => &["cond2"],
    };
    let start = graph.source(pass, "guider").unwrap_or(pass);
    let mut open = onward(graph, start, |name| {
        name == side.name() || also.contains(&name)
    });
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    while let Some(node) = open.pop() {
        // A zeroed negative leads to the positive encoder, and writing there would destroy the prompt.
        if !seen.insert(node) || graph.class(node) == "ConditioningZeroOut" {
            continue;
        }
        let slots = text_inputs(graph, node, side);
        // A node with a text of its own may add it to another, as a GLIGEN box does.
        if slots.is_empty() || graph.source(node, "conditioning_to").is_some() {
            open.extend(onward(graph, node, |name| {
                name == side.name() || name.starts_with("cond")
            }));
        }
        found.extend(slots);
    }
    found
}

/// What a node looks for in order to put another text there, if that is a marker such as `{prompt}`.
fn marker<'g>(graph: &'g Graph, node: &str) -> Option<&'g str> {
    let find = graph.input(node, "find")?.as_str()?;
    Some(find).filter(|find| find.contains(|c: char| c.is_ascii_punctuation()) && find.len() > 1)
}

/// The boxes whose text flows into an encoder's input, the likeliest description last.
fn boxes_behind<'g>(graph: &'g Graph, (node, name): &Slot, side: Side) -> Vec<Input<'g>> {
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
            let has = |words: &[&str]| words.iter().any(|word| name.contains(word));
            let is_tidying = name == "replace" && marker(graph, node).is_none();
            if !has(&CARRIERS) || has(&NOT_CARRIERS) || side.is_foreign(&name) || is_tidying {
                continue;
            }
            match link(input.value) {
                Some((source, _)) => open.push(source),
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

/// How much a box looks like the one for the description. Earlier signs outweigh later ones.
fn likelihood(graph: &Graph, input: Input, markers: &[&str]) -> ([bool; 6], usize) {
    let text = input.value.as_str().unwrap_or_default().trim();
    let opening = text.chars().take(400).collect::<String>().to_lowercase();
    let title = graph
        .title(input.node)
        .chars()
        .take(100)
        .collect::<String>()
        .to_lowercase();
    let has = |text: &str, words: &[&str]| words.iter().any(|word| text.contains(word));
    let is_own_node = graph.inputs_of(input.node).nth(1).is_none();
    let signs = [
        !has(text, markers) && !has(&opening, &INSTRUCTIONS),
        !has(&title, &FIXED_TITLES),
        has(&title, &MAIN_TITLES) && is_own_node,
        text.contains(char::is_alphabetic),
        is_own_node,
        text.len() > 200 || !has(&opening, &BOILERPLATE),
    ];
    (signs, text.len())
}

fn text_box(graph: &Graph, encoder: &Slot, side: Side) -> TextBox {
    let mut boxes = boxes_behind(graph, encoder, side);
    let own = boxes.pop().map_or_else(|| encoder.clone(), slot);
    boxes.retain(|input| {
        input
            .value
            .as_str()
            .is_some_and(|text| text.contains(char::is_alphabetic))
    });
    let title = graph
        .title(&own.0)
        .chars()
        .take(100)
        .collect::<String>()
        .to_lowercase();
    let example = graph.input(&own.0, &own.1).and_then(|value| value.as_str());
    let is_boilerplate =
        |clause: &str| clause.len() < 40 && BOILERPLATE.iter().any(|word| clause.contains(word));
    TextBox {
        looks_fixed: FIXED_TITLES.iter().any(|word| title.contains(word))
            || example.is_some_and(|text| text.split(',').take(32).all(is_boilerplate)),
        encoder: encoder.0.clone(),
        example: example.map(Rc::from),
        slot: own,
        fixed: boxes.into_iter().map(slot).collect(),
    }
}

/// Whether two texts share at least half of their words, as variants of one example do.
fn are_alike(one: &str, other: &str) -> bool {
    let words = |text: &str| -> HashSet<String> {
        let (opening, _) = text.split_at(text.floor_char_boundary(1024));
        triggers::words(opening).map(str::to_lowercase).collect()
    };
    let (one, other) = (words(one), words(other));
    2 * one.intersection(&other).count() >= one.len().max(other.len())
}

/// Of several texts that do not look fixed, the longest is taken for the description, and the others for regions.
fn longest<'b>(boxes: impl IntoIterator<Item = &'b TextBox>) -> Option<&'b TextBox> {
    let length = |text_box: &TextBox| {
        text_box
            .example
            .as_ref()
            .map_or(usize::MAX, |text| text.len())
    };
    boxes
        .into_iter()
        .min_by_key(|text_box| (text_box.looks_fixed, std::cmp::Reverse(length(text_box))))
}

/// One side's boxes, for each pass.
struct Sided {
    first: Vec<Vec<TextBox>>,
    later: Vec<Vec<TextBox>>,
    /// A detailer's own text describes a face or a hand, whatever the picture.
    detailers: Vec<Vec<TextBox>>,
}

impl Sided {
    fn trace(graph: &Graph, side: Side) -> Self {
        const MOST_ENCODERS: usize = 16;
        let first = trace::first_passes(graph);
        let mut sided = Self {
            first: Vec::new(),
            later: Vec::new(),
            detailers: Vec::new(),
        };
        let mut known: HashMap<Slot, TextBox> = HashMap::new();
        for pass in trace::passes(graph) {
            let group = match pass {
                _ if first.contains(&pass) => &mut sided.first,
                _ if graph.class(pass).contains("Detailer") => &mut sided.detailers,
                _ => &mut sided.later,
            };
            let encoders = encoders(graph, pass, side).into_iter().take(MOST_ENCODERS);
            let boxed = |encoder| {
                known
                    .entry(encoder)
                    .or_insert_with_key(|encoder| text_box(graph, encoder, side))
                    .clone()
            };
            group.push(encoders.map(boxed).collect());
        }
        sided
    }

    fn all(&self) -> impl Iterator<Item = &TextBox> {
        [&self.first, &self.later, &self.detailers]
            .into_iter()
            .flatten()
            .flatten()
    }

    fn main(&self) -> Option<&TextBox> {
        longest(self.first.iter().flatten()).or(longest(self.all()))
    }

    /// The boxes that hold the example or a variant of it. A later pass that has none of those gets the prompt in its
    /// longest, since it would paint the old subject over the new. So does each first pass, if it has a result of its own.
    fn examples(&self, results: usize) -> Vec<&TextBox> {
        let Some(main) = self.main() else {
            return Vec::new();
        };
        let is_example = |other: &&TextBox| {
            other.encoder == main.encoder || are_alike(other.text(), main.text())
        };
        let mut examples: Vec<&TextBox> = self.all().filter(is_example).collect();
        let side_by_side = if results > 1 { &self.first[..] } else { &[] };
        for pass in self
            .later
            .iter()
            .chain(side_by_side)
            .filter(|pass| !pass.iter().any(|other| is_example(&other)))
        {
            let encoder = longest(pass).map(|longest| &longest.encoder);
            examples.extend(pass.iter().filter(|other| Some(&other.encoder) == encoder));
        }
        examples
    }

    /// The texts that tell the results apart, if passes that stand side by side each have their own.
    fn variations(&self) -> Option<Vec<&TextBox>> {
        let mains: Vec<&TextBox> = self.first.iter().filter_map(longest).collect();
        Some(mains).filter(|mains| mains.iter().any(|other| other.example != mains[0].example))
    }
}

/// The text with a placeholder for its bare word "prompt", which is what ComfyUI's export leaves of a typed `{{prompt}}`.
fn with_placeholder_restored(text: &str) -> Option<String> {
    let mut clauses: Vec<String> = text.split(',').map(str::to_owned).collect();
    let bare = clauses
        .iter_mut()
        .find(|clause| clause.trim() == "prompt")?;
    *bare = bare.replace("prompt", &Param::Prompt.placeholder());
    Some(clauses.join(","))
}

impl Proposal {
    pub(super) fn place_texts(&mut self, results: usize, triggers: &Triggers) {
        let mut positive = Sided::trace(&self.graph, Side::Positive);
        let negative = Sided::trace(&self.graph, Side::Negative);
        if positive.main().is_none() {
            // Nodes that do everything in one have no conditioning to follow.
            let guess = self
                .graph
                .inputs()
                .find(|input| ["prompt", "positive_prompt"].contains(&input.name));
            if let Some(guess) = guess {
                self.warnings.push(format!(
                    "no sampler was found; the prompt of node {} is a guess",
                    guess.node
                ));
                positive
                    .first
                    .push(vec![text_box(&self.graph, &slot(guess), Side::Positive)]);
            }
        }
        if !self.has(Param::Prompt) {
            match positive.variations() {
                // In an edit such texts are instructions. Else they are examples, one as much as another.
                Some(variations) if results > 1 && self.has(Param::Image) => {
                    self.add_prompt(&variations)
                }
                _ => self.place_prompt(&positive.examples(results), triggers),
            }
        }
        let taken: HashSet<&Slot> = positive.all().map(|text_box| &text_box.slot).collect();
        let negatives = || {
            negative
                .all()
                .filter(|text_box| !taken.contains(&text_box.slot))
        };
        if let Some(main) = longest(negatives()) {
            let same = negatives()
                .filter(|other| other.encoder == main.encoder || other.example == main.example);
            let slots: Vec<Slot> = [main]
                .into_iter()
                .chain(same)
                .map(|text_box| text_box.slot.clone())
                .collect();
            self.place(Param::Negative, &slots);
        }
        let mut told = HashSet::new();
        for (node, name) in positive
            .all()
            .flat_map(|text_box| text_box.fixed.iter().chain([&text_box.slot]))
        {
            let text = self
                .graph
                .input(node, name)
                .and_then(|value| value.as_str())
                .unwrap_or_default();
            if !text.trim().is_empty() && fill::split(text).is_none() && told.insert((node, name)) {
                self.warnings
                    .push(format!("node {node} keeps a {name} of its own: {text:?}"));
            }
        }
    }

    fn add_prompt(&mut self, variations: &[&TextBox]) {
        for text_box in variations {
            let (node, name) = &text_box.slot;
            let text = format!("{} {}", text_box.text().trim(), Param::Prompt.placeholder());
            self.graph.set(node, name, text.into());
        }
        self.warnings
            .push("each result has a text of its own, so the prompt is added to each".into());
    }

    fn place_prompt(&mut self, examples: &[&TextBox], known: &Triggers) {
        let placeholder = Param::Prompt.placeholder();
        let phrases = triggers::of_graph(&self.graph, known);
        let mut placed = HashSet::new();
        for text_box in examples
            .iter()
            .filter(|text_box| placed.insert(&text_box.slot))
        {
            let (node, name) = &text_box.slot;
            let text = with_placeholder_restored(text_box.text()).unwrap_or_else(|| {
                let mut parts = triggers::in_prompt(text_box.text(), &phrases);
                parts.push(placeholder.clone());
                parts.join(", ")
            });
            match &text_box.example {
                Some(example) => self.changes.push(format!("node {node} has {text:?} in place of {example:?}")),
                None => self.warnings.push(format!(
                    "the prompt of node {node} was computed by other nodes; they are bypassed, with anything that they added"
                )),
            }
            self.graph.set(node, name, text.into());
        }
    }
}
