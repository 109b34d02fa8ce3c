//! What all of the tracing shares: finding the passes, reading a value through other nodes, and placing a placeholder.

use std::collections::HashSet;

use serde_json::Value;

use super::Proposal;
use crate::workflow::{
    Graph, Param, fill,
    graph::{Input, link},
};

/// How far a value is followed.
pub(super) const MAX_HOPS: usize = 16;

/// What a node that only holds a value may call its one input.
const PRIMITIVE_INPUTS: [&str; 12] = [
    "value", "text", "string", "int", "float", "number", "seed", "source", "positive", "negative",
    "width", "height",
];

/// A node and one of its inputs.
pub(super) type Slot = (String, String);

pub(super) fn slot(input: Input) -> Slot {
    (input.node.into(), input.name.into())
}

/// Whether the node is one pass of the model over a picture: a sampler, or a detailer or upscaler that has one inside.
fn is_pass(graph: &Graph, node: &str) -> bool {
    let samples_inside = graph.input(node, "steps").is_some()
        && (graph.source(node, "positive").is_some() || graph.inputs_of(node).any(is_bundle));
    graph.source(node, "latent_image").is_some()
        || samples_inside
        || (graph.class(node).contains("Sampler") && graph.inputs_of(node).any(is_bundle))
}

/// The graph's passes. A depth estimator that is built as a sampler is left out: its conditioning is a node with no inputs.
pub(super) fn passes(graph: &Graph) -> Vec<&str> {
    let is_unprompted = |node: &str| {
        let conditioning = graph
            .source(node, "guider")
            .and_then(|guider| graph.source(guider, "conditioning"));
        conditioning.is_some_and(|conditioning| graph.inputs_of(conditioning).next().is_none())
    };
    graph
        .nodes()
        .filter(|node| is_pass(graph, node) && !is_unprompted(node))
        .collect()
}

/// The passes that do not build on another.
pub(in crate::workflow) fn first_passes(graph: &Graph) -> Vec<&str> {
    let mut passes = passes(graph);
    let all: HashSet<&str> = passes.iter().copied().collect();
    passes.retain(|pass| {
        !graph
            .ancestors(graph.sources(pass))
            .iter()
            .any(|node| all.contains(node))
    });
    passes
}

/// A link that carries model, prompts and all in one, as several node packs have it.
pub(super) fn is_bundle(input: Input) -> bool {
    link(input.value).is_some()
        && ["pipe", "ctx", "context", "tuple"]
            .iter()
            .any(|end| input.name.ends_with(end))
}

/// The value that an input has, directly or through primitives. None if it is computed.
pub(super) fn constant<'g>(graph: &'g Graph, mut value: &'g Value) -> Option<&'g Value> {
    for _ in 0..MAX_HOPS {
        let Some((node, _)) = link(value) else {
            return Some(value);
        };
        let mut inputs = graph
            .inputs_of(node)
            .filter(|input| input.name != "control_after_generate");
        let (Some(only), None) = (inputs.next(), inputs.next()) else {
            return None;
        };
        if !PRIMITIVE_INPUTS.contains(&only.name.to_lowercase().as_str()) {
            return None;
        }
        value = only.value;
    }
    None
}

/// A number, which some node packs keep as text.
pub(super) fn number(value: &Value) -> Option<f64> {
    let number = value
        .as_f64()
        .or_else(|| value.as_str()?.trim().parse().ok())?;
    if number.is_finite() {
        Some(number)
    } else {
        None
    }
}

/// `value` with the type that the parameter's default must have.
fn as_default(param: Param, value: &Value) -> Option<Value> {
    match param {
        Param::Steps => Some((number(value)? as u32).into()),
        Param::Cfg | Param::Denoise => Some(number(value)?.into()),
        _ => value.as_str().map(Into::into),
    }
}

impl Proposal {
    /// Whether the graph has this placeholder. One that the user has typed stays where it is, and no other is added.
    pub(super) fn has(&self, param: Param) -> bool {
        self.graph
            .inputs()
            .any(|input| fill::has_placeholder(input.value, param))
    }

    pub(super) fn value(&self, (node, name): &Slot) -> Option<&Value> {
        constant(&self.graph, self.graph.input(node, name)?)
    }

    /// Overwrites the consuming inputs, never a primitive, which may feed something else too. The first one's value
    /// becomes the default.
    pub(super) fn place(&mut self, param: Param, slots: &[Slot]) {
        let Some(first @ (node, _)) = slots.first() else {
            return;
        };
        if self.has(param) {
            return;
        }
        // A seed is random unless it is given, so it needs no default.
        if param != Param::Seed {
            // With no default to take, a placeholder would change the picture.
            let Some(old) = self.value(first).and_then(|old| as_default(param, old)) else {
                self.warnings.push(format!(
                    "the {param} of node {node} is computed by other nodes, so the model cannot set it"
                ));
                return;
            };
            self.defaults.insert(param, old);
        }
        for (node, name) in slots {
            self.graph.set(node, name, param.placeholder().into());
        }
    }
}
