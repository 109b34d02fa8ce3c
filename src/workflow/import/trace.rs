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

/// What the one input is called of a node that only holds a value.
const PRIMITIVE_INPUTS: [&str; 9] = [
    "value", "text", "string", "int", "float", "seed", "source", "positive", "negative",
];

/// A node and one of its inputs.
type Slot = (String, String);

fn slot(input: Input) -> Slot {
    (input.node.into(), input.name.into())
}

pub(super) fn is_sampler(graph: &Graph, node: &str) -> bool {
    graph.source(node, "latent_image").is_some()
        || (graph.class(node).contains("Sampler") && graph.inputs_of(node).any(is_bundle))
}

/// A link that carries model, prompts and all in one, as several node packs have it.
fn is_bundle(input: Input) -> bool {
    link(input.value).is_some()
        && ["pipe", "ctx", "context", "tuple"]
            .iter()
            .any(|end| input.name.ends_with(end))
}

/// The links that may lead to one side's text. A node's own conditioning overrides that of its bundle.
fn onward<'g>(graph: &'g Graph, node: &'g str, fits: impl Fn(&str) -> bool) -> Vec<(&'g str, u64)> {
    let own: Vec<_> = graph
        .inputs_of(node)
        .filter(|input| fits(input.name))
        .filter_map(|input| link(input.value))
        .collect();
    if own.is_empty() {
        graph
            .inputs_of(node)
            .filter(|input| is_bundle(*input))
            .filter_map(|input| link(input.value))
            .collect()
    } else {
        own
    }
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
        if !PRIMITIVE_INPUTS.contains(&only.name) {
            return None;
        }
        value = only.value;
    }
    None
}

/// The text inputs that feed one side of the samplers.
fn texts(graph: &Graph, side: &str) -> Vec<Slot> {
    let is_start = |node: &str| {
        is_sampler(graph, node)
            || graph.class(node).contains("Guider")
            || graph.class(node).contains("Sampler")
    };
    let also: &[&str] = if side == "positive" {
        &["conditioning", "cond1"]
    } else {
        &["cond2"]
    };
    let starts = graph.0.keys().filter(|node| is_start(node));
    let mut open: Vec<_> = starts
        .flat_map(|node| onward(graph, node, |name| name == side || also.contains(&name)))
        .collect();
    let mut seen = HashSet::new();
    let mut found = Vec::new();
    while let Some((node, output)) = open.pop() {
        // A zeroed negative leads to the positive encoder, and writing there would destroy the prompt.
        if !seen.insert((node, output)) || graph.class(node) == "ConditioningZeroOut" {
            continue;
        }
        let own = |input: &Input| {
            let sided =
                [format!("{side}_prompt"), format!("text_{side}")].contains(&input.name.to_owned());
            sided
                || (input.name == side
                    && constant(graph, input.value).is_some_and(Value::is_string))
        };
        let mut slots: Vec<Slot> = graph.inputs_of(node).filter(own).map(slot).collect();
        if slots.is_empty() {
            slots.extend(
                graph
                    .inputs_of(node)
                    .filter(|input| TEXTS.contains(&input.name))
                    .map(slot),
            );
        }
        // A node with a text of its own may add it to another, as a GLIGEN box does.
        if slots.is_empty() || graph.source(node, "conditioning_to").is_some() {
            open.extend(onward(graph, node, |name| {
                name == side || name.starts_with("cond")
            }));
        }
        found.extend(slots);
    }
    found
}

/// The inputs that hold the canvas's width or height: of the largest empty latent, its like, and the nodes that must
/// agree.
fn sides(graph: &Graph, param: Param) -> Vec<Slot> {
    let is_latent = |input: &Input| {
        let is_empty = input.class.contains("Empty")
            && input.class.contains("Latent")
            && input.name == param.name();
        let measured =
            link(input.value).is_some_and(|(node, _)| graph.class(node).contains("ImageSize"));
        (is_empty || input.name.strip_prefix("empty_latent_") == Some(param.name())) && !measured
    };
    let size = |input: &Input| {
        let side = |name| constant(graph, graph.input(input.node, name)?)?.as_u64();
        (side("width"), side("height"))
    };
    let Some(canvas) = graph.inputs().filter(is_latent).max_by_key(size) else {
        return Vec::new();
    };
    let follows = |input: &Input| {
        input.name == param.name() && ["Flux2Scheduler", "ModelSamplingFlux"].contains(&input.class)
    };
    let alike = graph
        .inputs()
        .filter(|input| is_latent(input) && size(input) == size(&canvas));
    alike
        .chain(graph.inputs().filter(follows))
        .map(slot)
        .collect()
}

/// The size that a `ResolutionSelector` gives, from a ratio such as "16:9 (Widescreen)".
fn selected_side(graph: &Graph, value: &Value) -> Option<Value> {
    let (node, output) = link(value)?;
    let setting = |name| constant(graph, graph.input(node, name)?);
    let (wide, high) = setting("aspect_ratio")?
        .as_str()?
        .split(' ')
        .next()?
        .split_once(':')?;
    let ratio = wide.parse::<f64>().ok()? / high.parse::<f64>().ok()?;
    let side = 1024.0
        * (setting("megapixels")?.as_f64()? * if output == 0 { ratio } else { ratio.recip() })
            .sqrt();
    let step = setting("multiple").and_then(Value::as_f64).unwrap_or(8.0);
    Some((((side / step).round() * step) as u32).into())
}

/// `value` with the type that the parameter's default must have.
fn as_default(param: Param, value: &Value) -> Option<Value> {
    let number = value
        .as_f64()
        .or_else(|| value.as_str()?.parse().ok())
        .filter(|number| number.is_finite());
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
        if self.has(param) {
            return;
        }
        let Some(first @ (node, name)) = slots.first() else {
            return;
        };
        let old = self
            .value(first)
            .cloned()
            .or_else(|| selected_side(&self.graph, self.graph.input(node, name)?));
        match (param, old.and_then(|old| as_default(param, &old))) {
            (Param::Seed | Param::Image, _) => {}
            (Param::Prompt, Some(old)) => {
                self.changes.push(format!("replaced the whole prompt, any trigger word included: {old}"))
            }
            (Param::Prompt, None) => self.warnings.push(format!(
                "the prompt of node {node} was computed by other nodes; they are bypassed, with anything that they \
                 added"
            )),
            (_, Some(old)) => drop(self.defaults.insert(param, old)),
            // With no default to take, a placeholder would change the picture.
            (_, None) => {
                return self.warnings.push(format!(
                    "the {param} of node {node} is computed by other nodes, so the model cannot set it"
                ));
            }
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
            self.warnings.extend(positive.first().map(|(node, _)| {
                format!("no sampler was found; the prompt of node {node} is a guess")
            }));
        }
        let taken: HashSet<&Slot> = positive.iter().collect();
        let negative = texts(&self.graph, "negative")
            .into_iter()
            .filter(|slot| !taken.contains(slot))
            .collect();
        for (param, mut slots) in [(Param::Prompt, positive), (Param::Negative, negative)] {
            // Of several texts the longest is taken for the description, and the others for styles or regions.
            slots.sort_by_cached_key(|slot| {
                self.value(slot)
                    .and_then(Value::as_str)
                    .map_or(0, |text| usize::MAX - text.len())
            });
            let Some(main) = slots.first().cloned() else {
                continue;
            };
            slots.retain(|slot| slot.0 == main.0 || self.value(slot) == self.value(&main));
            self.place(param, &slots);
        }
        let is_fixed = |text: &Value| {
            text.as_str().is_some_and(|text| !text.trim().is_empty())
                && fill::placeholders(text).is_empty()
        };
        let encoders = self.graph.inputs().filter(|input| {
            TEXTS.contains(&input.name) && self.graph.source(input.node, "clip").is_some()
        });
        let fixed = encoders.filter(|input| {
            input.class.contains("Encode")
                && constant(&self.graph, input.value).is_some_and(is_fixed)
        });
        self.warnings.extend(fixed.map(|input| {
            format!(
                "node {} keeps a {} of its own: {}",
                input.node, input.name, input.value
            )
        }));
    }

    /// The picture to edit is the one that the latent comes from.
    pub(super) fn place_image(&mut self, output: &str) {
        let graph = &self.graph;
        let loads = |node: &&str| {
            graph.class(node).starts_with("LoadImage")
                && graph.input(node, "image").is_some_and(Value::is_string)
        };
        let latents = graph
            .0
            .keys()
            .filter_map(|node| graph.source(node, "latent_image"));
        let all: Vec<String> = graph
            .ancestors([output])
            .into_iter()
            .filter(loads)
            .map(str::to_owned)
            .collect();
        let Some(main) = graph
            .ancestors(latents)
            .into_iter()
            .find(loads)
            .map(str::to_owned)
            .or(all.first().cloned())
        else {
            return;
        };
        if graph
            .inputs()
            .any(|input| link(input.value) == Some((&main, 1)))
        {
            self.warnings.push(format!(
                "the mask of node {main} is used, and an edit has none: only transparent parts will be repainted"
            ));
        }
        // A second reference is optional, and its file is an example that the user does not have.
        let others: HashSet<&str> = all
            .iter()
            .map(String::as_str)
            .filter(|node| *node != main)
            .collect();
        let is_extra = |input: &Input| {
            ["image2", "image3"].contains(&input.name)
                && link(input.value).is_some_and(|(node, _)| others.contains(node))
        };
        for (node, name) in graph
            .inputs()
            .filter(is_extra)
            .map(slot)
            .collect::<Vec<_>>()
        {
            self.graph
                .inputs_mut(&node)
                .map(|inputs| inputs.shift_remove(&name));
            self.warnings.push(format!(
                "an edit has one picture, so {name} of node {node} was disconnected"
            ));
        }
        let left = self
            .graph
            .ancestors([output])
            .into_iter()
            .filter(|node| others.contains(node));
        self.warnings.extend(left.map(|node| {
            format!(
                "node {node} still loads its own picture, which must stay in ComfyUI's input folder"
            )
        }));
        self.changes.push(format!(
            "node {main} loads the picture to edit, so the model gets this workflow as edit_picture"
        ));
        self.place(Param::Image, &[(main, "image".into())]);
    }

    pub(super) fn place_settings(&mut self) {
        let graph = &self.graph;
        let samplers: Vec<&str> = graph
            .0
            .keys()
            .map(String::as_str)
            .filter(|node| is_sampler(graph, node))
            .collect();
        let parts = samplers.iter().flat_map(|node| {
            ["guider", "noise", "sigmas", "sampler"].map(|name| graph.source(node, name))
        });
        let mut team: HashSet<&str> = parts.flatten().chain(samplers.iter().copied()).collect();
        team.extend(
            graph
                .0
                .keys()
                .map(String::as_str)
                .filter(|node| graph.class(node).ends_with("Scheduler")),
        );
        let named = |names: &[&str]| -> Vec<Slot> {
            let fits = |input: &Input| {
                names.contains(&input.name) && (team.is_empty() || team.contains(input.node))
            };
            graph.inputs().filter(fits).map(slot).collect()
        };
        let mut wanted = vec![(Param::Seed, named(&["seed", "noise_seed"]))];
        if samplers.len() > 1 {
            self.warnings.push(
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
                self.has(Param::Image)
                    && self
                        .value(slot)
                        .and_then(Value::as_f64)
                        .is_some_and(|value| value < 1.0)
            });
            wanted.push((Param::Denoise, denoise));
        }
        wanted.extend([Param::Width, Param::Height].map(|param| (param, sides(graph, param))));
        for (param, slots) in wanted {
            self.place(param, &slots);
        }
        if !(self.has(Param::Width) || self.has(Param::Image)) {
            self.warnings
                .push("no size was placed, so the model cannot choose the picture's shape".into());
        }
    }
}
