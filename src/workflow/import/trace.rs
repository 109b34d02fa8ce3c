//! Follows the links back from the samplers to the inputs that should be placeholders.

use std::collections::HashSet;

use serde_json::Value;

use super::Proposal;
use crate::workflow::{
    Graph, Param, fill,
    graph::{Input, link},
};

/// How far a value is followed. A graph may have a cycle.
pub(super) const MAX_HOPS: usize = 16;
const TEXTS: [&str; 11] = [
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
];

/// A node and one of its inputs.
type Slot = (String, String);

fn slot(input: Input) -> Slot {
    (input.node.into(), input.name.into())
}

pub(super) fn is_sampler(graph: &Graph, node: &str) -> bool {
    graph.source(node, "latent_image").is_some()
}

/// The value that an input has, directly or through primitives. None if it is computed.
pub(super) fn constant<'g>(graph: &'g Graph, mut value: &'g Value) -> Option<&'g Value> {
    for _ in 0..MAX_HOPS {
        let Some((node, _)) = link(value) else { return Some(value) };
        let mut inputs = graph.inputs_of(node).filter(|input| input.name != "control_after_generate");
        let only = inputs.next().filter(|_| inputs.next().is_none())?;
        value = Some(only.value)
            .filter(|_| ["value", "text", "string", "int", "float", "seed", "source"].contains(&only.name))?;
    }
    None
}

/// The text inputs that feed one side of the samplers.
fn texts(graph: &Graph, side: &str) -> Vec<Slot> {
    let is_start = |node: &str| {
        is_sampler(graph, node) || graph.class(node).contains("Guider") || graph.class(node).contains("Sampler")
    };
    let feeds =
        |input: &Input| input.name == side || (side == "positive" && ["conditioning", "cond1"].contains(&input.name));
    let mut open: Vec<_> = graph
        .inputs()
        .filter(|input| feeds(input) && is_start(input.node))
        .filter_map(|input| link(input.value))
        .collect();
    let (mut seen, mut found) = (HashSet::new(), Vec::new());
    while let Some((node, output)) = open.pop() {
        // A zeroed negative leads to the positive encoder, and writing there would destroy the prompt.
        if !seen.insert((node, output)) || graph.class(node) == "ConditioningZeroOut" {
            continue;
        }
        let own = |input: &Input| {
            let sided = [format!("{side}_prompt"), format!("text_{side}")].contains(&input.name.to_owned());
            sided || (input.name == side && constant(graph, input.value).is_some_and(Value::is_string))
        };
        let mut slots: Vec<Slot> = graph.inputs_of(node).filter(own).map(slot).collect();
        if slots.is_empty() {
            slots.extend(graph.inputs_of(node).filter(|input| TEXTS.contains(&input.name)).map(slot));
        }
        if slots.is_empty() {
            let onward = |input: &Input| input.name == side || input.name.starts_with("cond");
            open.extend(graph.inputs_of(node).filter(onward).filter_map(|input| link(input.value)));
        }
        found.extend(slots);
    }
    found
}

/// The size that a `ResolutionSelector` gives, from a ratio such as "16:9 (Widescreen)".
fn selected_side(graph: &Graph, value: &Value) -> Option<Value> {
    let (node, output) = link(value)?;
    let setting = |name| constant(graph, graph.input(node, name)?);
    let (wide, high) = setting("aspect_ratio")?.as_str()?.split(' ').next()?.split_once(':')?;
    let ratio = wide.parse::<f64>().ok()? / high.parse::<f64>().ok()?;
    let side = 1024.0 * (setting("megapixels")?.as_f64()? * if output == 0 { ratio } else { ratio.recip() }).sqrt();
    let step = setting("multiple").and_then(Value::as_f64).unwrap_or(8.0);
    Some((((side / step).round() * step) as u32).into())
}

/// `value` with the type that the parameter's default must have.
fn as_default(param: Param, value: &Value) -> Option<Value> {
    let number = value.as_f64().or_else(|| value.as_str()?.parse().ok()).filter(|number| number.is_finite());
    match param {
        Param::Width | Param::Height | Param::Steps => Some((number? as u32).into()),
        Param::Cfg | Param::Denoise => Some(number?.into()),
        _ => value.as_str().map(Into::into),
    }
}

impl Proposal {
    fn has(&self, param: Param) -> bool {
        self.graph
            .inputs()
            .flat_map(|input| fill::placeholders(input.value))
            .any(|name| Param::named(name) == Some(param))
    }

    fn value(&self, (node, name): &Slot) -> Option<&Value> {
        constant(&self.graph, self.graph.input(node, name)?)
    }

    /// Overwrites the consuming inputs, never a primitive, which may feed something else too.
    fn place(&mut self, param: Param, slots: &[Slot]) {
        let Some(first @ (node, name)) = slots.first().filter(|_| !self.has(param)) else { return };
        let old = self.value(first).cloned().or_else(|| selected_side(&self.graph, self.graph.input(node, name)?));
        match (param, old.and_then(|old| as_default(param, &old))) {
            (Param::Seed | Param::Image, _) | (Param::Prompt, Some(_)) => {}
            (_, Some(old)) => drop(self.defaults.insert(param, old)),
            (_, None) => self.doubts.push(format!(
                "the {param} of node {node} was computed by other nodes; they are bypassed, with anything that they added"
            )),
        }
        for (node, name) in slots {
            self.graph.set(node, name, param.placeholder().into());
        }
    }

    pub(super) fn place_texts(&mut self) {
        let mut positive = texts(&self.graph, "positive");
        if positive.is_empty() {
            // Nodes that do everything in one have no conditioning to follow.
            positive.extend(
                self.graph
                    .inputs()
                    .filter(|input| ["prompt", "positive_prompt"].contains(&input.name))
                    .map(slot)
                    .take(1),
            );
            self.doubts.extend(
                positive.first().map(|(node, _)| format!("no sampler was found; the prompt of node {node} is a guess")),
            );
        }
        let taken: HashSet<&Slot> = positive.iter().collect();
        let negative = texts(&self.graph, "negative").into_iter().filter(|slot| !taken.contains(slot)).collect();
        for (param, mut slots) in [(Param::Prompt, positive), (Param::Negative, negative)] {
            // Of several texts the longest is taken for the description, and the others for styles or regions.
            slots.sort_by_cached_key(|slot| {
                self.value(slot).and_then(Value::as_str).map_or(0, |text| usize::MAX - text.len())
            });
            let Some(main) = slots.first().cloned() else { continue };
            let (same, other): (Vec<_>, Vec<_>) =
                slots.into_iter().partition(|slot| slot.0 == main.0 || self.value(slot) == self.value(&main));
            if let Some((node, _)) = other.first() {
                self.doubts
                    .push(format!("node {node} has another {param} text than node {}; it stays as it is", main.0));
            }
            self.place(param, &same);
        }
    }

    /// The picture to edit is the one that the latent comes from.
    pub(super) fn place_image(&mut self, output: &str) {
        let graph = &self.graph;
        let loads = |node: &&str| {
            graph.class(node).starts_with("LoadImage") && graph.input(node, "image").is_some_and(Value::is_string)
        };
        let latents = graph.0.keys().filter_map(|node| graph.source(node, "latent_image"));
        let all: Vec<String> = graph.ancestors([output]).into_iter().filter(loads).map(str::to_owned).collect();
        let Some(main) = graph.ancestors(latents).into_iter().find(loads).map(str::to_owned).or(all.first().cloned())
        else {
            return;
        };
        // A second reference is optional, and its file is an example that the user does not have.
        let others: HashSet<&str> = all.iter().map(String::as_str).filter(|node| *node != main).collect();
        let is_extra = |input: &Input| {
            ["image2", "image3"].contains(&input.name)
                && link(input.value).is_some_and(|(node, _)| others.contains(node))
        };
        for (node, name) in graph.inputs().filter(is_extra).map(slot).collect::<Vec<_>>() {
            self.graph.inputs_mut(&node).map(|inputs| inputs.shift_remove(&name));
            self.doubts.push(format!("an edit has one picture, so {name} of node {node} was disconnected"));
        }
        let left = self.graph.ancestors([output]).into_iter().filter(|node| others.contains(node));
        self.doubts.extend(
            left.map(|node| {
                format!("node {node} still loads its own picture, which must stay in ComfyUI's input folder")
            }),
        );
        self.changes
            .push(format!("node {main} loads the picture to edit, so the model gets this workflow as edit_picture"));
        self.place(Param::Image, &[(main, "image".into())]);
    }

    pub(super) fn place_settings(&mut self) {
        let graph = &self.graph;
        let samplers: Vec<&str> = graph.0.keys().map(String::as_str).filter(|node| is_sampler(graph, node)).collect();
        let parts = samplers
            .iter()
            .flat_map(|node| ["guider", "noise", "sigmas", "sampler"].map(|name| graph.source(node, name)));
        let mut team: HashSet<&str> = parts.flatten().chain(samplers.iter().copied()).collect();
        team.extend(graph.0.keys().map(String::as_str).filter(|node| graph.class(node).ends_with("Scheduler")));
        let named = |names: &[&str]| -> Vec<Slot> {
            let fits = |input: &Input| names.contains(&input.name) && (team.is_empty() || team.contains(input.node));
            graph.inputs().filter(fits).map(slot).collect()
        };
        let mut wanted = vec![(Param::Seed, named(&["seed", "noise_seed"]))];
        if samplers.len() > 1 {
            self.doubts.push(
                "there are several samplers, whose steps may depend on each other; only their seed can be set".into(),
            );
        } else {
            let settings = [
                (Param::Steps, "steps"),
                (Param::Cfg, "cfg"),
                (Param::Sampler, "sampler_name"),
                (Param::Scheduler, "scheduler"),
            ];
            wanted.extend(settings.map(|(param, name)| (param, named(&[name]))));
            // At 1 nothing of a source is kept, and a model that lowers it only spoils the picture.
            let mut denoise = named(&["denoise"]);
            denoise.retain(|slot| {
                self.has(Param::Image) && self.value(slot).and_then(Value::as_f64).is_some_and(|value| value < 1.0)
            });
            wanted.push((Param::Denoise, denoise));
        }
        for param in [Param::Width, Param::Height] {
            let is_latent = |class: &str| class.contains("Empty") && class.contains("Latent");
            let sets_size = |input: &Input| {
                let measured = link(input.value).is_some_and(|(node, _)| graph.class(node).contains("ImageSize"));
                let follows = ["Flux2Scheduler", "ModelSamplingFlux"].contains(&input.class);
                input.name == param.name() && (is_latent(input.class) || follows) && !measured
            };
            let mut sides: Vec<Input> = graph.inputs().filter(sets_size).collect();
            sides.sort_by_key(|input| !is_latent(input.class));
            if sides.first().is_some_and(|input| is_latent(input.class)) {
                wanted.push((param, sides.into_iter().map(slot).collect()));
            }
        }
        for (param, slots) in wanted {
            self.place(param, &slots);
        }
    }
}
