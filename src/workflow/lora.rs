//! Loads a LoRA into any graph.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Graph, graph::link, import};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lora {
    /// As it was asked for, until it has been matched to one of ComfyUI's files.
    pub name: String,
    pub strength: f64,
    /// For the text encoder, where that differs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clip_strength: Option<f64>,
}

/// Follows the inputs called `name` back from the first of `nodes` that has one. The last link is a loader's output.
fn loader_output(graph: &Graph, nodes: &[&str], name: &str) -> Option<Value> {
    let mut value = nodes.iter().find_map(|node| {
        graph
            .input(node, name)
            .filter(|value| link(value).is_some())
    })?;
    for _ in graph.nodes() {
        match graph
            .input(link(value)?.0, name)
            .filter(|earlier| link(earlier).is_some())
        {
            Some(earlier) => value = earlier,
            None => return Some(value.clone()),
        }
    }
    None
}

/// The graph with the LoRA right behind the model of each first pass, so a refiner goes without. None if no pass has a
/// model that can be followed to its loader.
pub fn load(mut graph: Graph, lora: &Lora) -> Option<Graph> {
    let clip_strength = lora.clip_strength.unwrap_or(lora.strength);
    let has_it = |node: &&str| {
        graph
            .input(node, "lora_name")
            .is_some_and(|name| *name == lora.name)
            && graph.input(node, "strength_model").is_some()
    };
    let present: Vec<String> = graph.nodes().filter(has_it).map(str::to_owned).collect();
    if !present.is_empty() {
        for node in present {
            graph.set(&node, "strength_model", lora.strength.into());
            if graph.input(&node, "strength_clip").is_some() {
                graph.set(&node, "strength_clip", clip_strength.into());
            }
        }
        return Some(graph);
    }
    let mut seen = HashSet::new();
    let mut loaders = Vec::new();
    for pass in import::first_passes(&graph) {
        let nodes = graph.ancestors([pass]);
        let model = loader_output(&graph, &nodes, "model")?;
        if seen.insert(model.clone()) {
            loaders.push((
                model,
                loader_output(&graph, &nodes, "clip").filter(|clip| seen.insert(clip.clone())),
            ));
        }
    }
    if loaders.is_empty() {
        return None;
    }
    for (model, clip) in loaders {
        let id = (1..)
            .map(|number| format!("drawthru_lora_{number}"))
            .find(|id| !graph.has(id))?;
        for value in graph.values_mut() {
            if *value == model {
                *value = json!([id, 0]);
            } else if Some(&*value) == clip.as_ref() {
                *value = json!([id, 1]);
            }
        }
        let mut node = json!({"class_type": "LoraLoaderModelOnly", "inputs": {"model": model, "lora_name": lora.name, "strength_model": lora.strength}});
        if let Some(clip) = clip {
            node["class_type"] = "LoraLoader".into();
            node["inputs"]["clip"] = clip;
            node["inputs"]["strength_clip"] = clip_strength.into();
        }
        graph.0.insert(id, node);
    }
    Some(graph)
}
