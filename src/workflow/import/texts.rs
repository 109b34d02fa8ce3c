//! Chooses which of a graph's text boxes get the prompt and the negative, and puts the placeholders there.

use std::collections::{HashMap, HashSet};

use super::{
    Proposal,
    text_boxes::{Polarity, TextBox, encoders, text_box},
    trace::{self, Slot, slot},
    triggers::{self, Triggers},
};
use crate::workflow::{Graph, Param, fill};

/// Whether two texts share at least half of their words, as variants of one example do.
fn are_alike(one: &str, other: &str) -> bool {
    let words = |text: &str| -> HashSet<String> {
        let (opening, _) = text.split_at(text.floor_char_boundary(1024));
        triggers::words(opening).map(str::to_lowercase).collect()
    };
    let one = words(one);
    let other = words(other);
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

/// The boxes of one polarity, in a list for each pass.
struct BoxesByPass {
    first: Vec<Vec<TextBox>>,
    later: Vec<Vec<TextBox>>,
    /// A detailer's own text describes a face or a hand, whatever the picture.
    detailers: Vec<Vec<TextBox>>,
}

impl BoxesByPass {
    fn trace(graph: &Graph, polarity: Polarity) -> Self {
        const MOST_ENCODERS: usize = 16;
        let first = trace::first_passes(graph);
        let mut boxes = Self {
            first: Vec::new(),
            later: Vec::new(),
            detailers: Vec::new(),
        };
        let mut known: HashMap<Slot, TextBox> = HashMap::new();
        for pass in trace::passes(graph) {
            let group = match pass {
                _ if first.contains(&pass) => &mut boxes.first,
                _ if graph.class(pass).contains("Detailer") => &mut boxes.detailers,
                _ => &mut boxes.later,
            };
            let encoders = encoders(graph, pass, polarity)
                .into_iter()
                .take(MOST_ENCODERS);
            let boxed = |encoder| {
                known
                    .entry(encoder)
                    .or_insert_with_key(|encoder| text_box(graph, encoder, polarity))
                    .clone()
            };
            group.push(encoders.map(boxed).collect());
        }
        boxes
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
        let differ = mains.iter().any(|other| other.example != mains[0].example);
        if differ { Some(mains) } else { None }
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
        let mut positive = BoxesByPass::trace(&self.graph, Polarity::Positive);
        let negative = BoxesByPass::trace(&self.graph, Polarity::Negative);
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
                positive.first.push(vec![text_box(
                    &self.graph,
                    &slot(guess),
                    Polarity::Positive,
                )]);
            }
        }
        if !self.has(Param::Prompt) {
            match positive.variations() {
                // In an edit these texts are instructions, and stay. Otherwise each is an example for the prompt to replace.
                Some(variations) if results > 1 && self.has(Param::Image) => {
                    self.add_prompt(&variations)
                }
                _ => self.place_prompt(&positive.examples(results), triggers),
            }
        }
        self.place_negative(&negative, &positive);
        self.warn_of_kept_texts(&positive);
    }

    /// A box that also feeds the prompt is left alone.
    fn place_negative(&mut self, negative: &BoxesByPass, positive: &BoxesByPass) {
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
    }

    fn warn_of_kept_texts(&mut self, positive: &BoxesByPass) {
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
