//! Cuts a graph down to what makes its pictures.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{Error, MAX_PASSES, Proposal, trace};
use crate::workflow::{
    Graph, Installed,
    graph::link,
    validate::{self, Flaw},
};

/// The input that a switch passes on, if that is known before it runs.
fn active_branch<'g>(graph: &'g Graph, node: &'g str) -> Option<&'g Value> {
    if graph.class(node) == "Any Switch (rgthree)" {
        // It takes the first that has a value. The others are most often muted, and so are not in the graph.
        return graph
            .inputs_of(node)
            .min_by_key(|input| input.name)
            .map(|input| input.value);
    }
    let on = trace::constant(graph, graph.input(node, "switch")?)?.as_bool()?;
    graph.input(node, if on { "on_true" } else { "on_false" })
}

fn saves(graph: &Graph, node: &str) -> bool {
    // Whatever it is called, a node that names files saves them. One with a frame rate saves a video.
    let names_files = graph.input(node, "filename_prefix").is_some()
        && ["fps", "frame_rate"]
            .iter()
            .all(|rate| graph.input(node, rate).is_none());
    graph.class(node).to_lowercase().contains("save")
        || names_files
        || graph
            .input(node, "image_output")
            .is_some_and(|mode| mode == "Save")
}

/// Whether the node sends its picture over the WebSocket, and leaves no file.
fn sends(graph: &Graph, node: &str) -> bool {
    graph.class(node).to_lowercase().ends_with("websocket")
}

/// The node whose picture an output shows. Some node packs' samplers save or preview by themselves.
fn shown<'g>(graph: &'g Graph, node: &'g str) -> Option<&'g str> {
    if graph
        .input(node, "image_output")
        .is_some_and(|mode| mode == "Save" || mode == "Preview")
    {
        return Some(node);
    }
    if !saves(graph, node) && !graph.class(node).contains("Preview") && !sends(graph, node) {
        return None;
    }
    graph.source(node, "images").or(graph.source(node, "image"))
}

/// A node that saves or previews a picture.
struct Output<'g> {
    node: &'g str,
    /// Where its picture was last changed. Decoding a latent does not count.
    origin: &'g str,
    /// The origin, and all that it depends on.
    lineage: HashSet<&'g str>,
}

fn outputs(graph: &Graph) -> Result<Vec<Output<'_>>, Error> {
    let mut outputs = Vec::new();
    for (node, shown) in graph
        .nodes()
        .filter_map(|node| Some((node, shown(graph, node)?)))
    {
        if outputs.len() == MAX_PASSES {
            return Err(Error::TooManyPasses);
        }
        let origin = match graph.source(shown, "samples") {
            Some(latent) if graph.class(shown).contains("Decode") => latent,
            _ => shown,
        };
        let lineage = graph.ancestors([shown]).into_iter().collect();
        outputs.push(Output {
            node,
            origin,
            lineage,
        });
    }
    Ok(outputs)
}

/// Keeps the outputs that pass `test`, unless none does.
fn prefer(outputs: &mut Vec<Output>, test: impl Fn(&Output) -> bool) {
    if outputs.iter().any(&test) {
        outputs.retain(test);
    }
}

impl Proposal {
    /// ComfyUI demands the files of a branch that is switched off, so each consumer is wired to the active one.
    pub(super) fn settle_switches(&mut self) {
        let graph = &self.graph;
        let branches: HashMap<String, Value> = graph
            .nodes()
            .filter_map(|node| Some((node.to_owned(), active_branch(graph, node)?.clone())))
            // A text stays in its switch, since many inputs may share it.
            .filter(|(_, branch)| branch.as_str().is_none_or(|text| text.len() <= 256))
            .collect();
        for value in self.graph.values_mut() {
            for _ in 0..trace::MAX_HOPS {
                let Some(branch) = link(value).and_then(|(node, _)| branches.get(node)) else {
                    break;
                };
                *value = branch.clone();
            }
        }
        if !branches.is_empty() {
            self.changes.push(format!(
                "fixed {} switches in the position that they had",
                branches.len()
            ));
        }
    }

    /// The nodes that give the results: those that can run, that show what a model has made, that save it rather than
    /// preview it, and whose picture is not a stage of another's.
    pub(super) fn choose_outputs(
        &mut self,
        installed: Option<&Installed>,
    ) -> Result<Vec<String>, Error> {
        let graph = &self.graph;
        let mut outputs = outputs(graph)?;
        let mut broken: Vec<Flaw> =
            installed.map_or(Vec::new(), |installed| validate::flaws(graph, installed));
        broken.retain(|flaw| flaw.cause.is_broken_wiring());
        let flaw_of = |output: &Output| {
            broken.iter().position(|flaw| {
                flaw.node == output.node || output.lineage.contains(flaw.node.as_str())
            })
        };
        let passes = trace::passes(graph);
        prefer(&mut outputs, |output| {
            passes.iter().any(|pass| output.lineage.contains(pass))
        });
        prefer(&mut outputs, |output| flaw_of(output).is_none());
        if let Some(place) = flaw_of(outputs.first().ok_or(Error::NoOutput)?) {
            return Err(Error::Broken(broken.swap_remove(place).to_string()));
        }
        let previewed: Vec<&str> = passes
            .iter()
            .copied()
            .filter(|pass| outputs.iter().any(|output| output.lineage.contains(pass)))
            .collect();
        prefer(&mut outputs, |output| saves(graph, output.node));
        for pass in previewed
            .into_iter()
            .filter(|pass| !outputs.iter().any(|output| output.lineage.contains(pass)))
        {
            self.warnings.push(format!("node {pass} was left out, since its picture is only previewed; save that to keep it"));
        }
        let is_stage = |place: usize, output: &Output| {
            outputs.iter().enumerate().any(|(other_place, other)| {
                if other.origin == output.origin {
                    other_place < place
                } else {
                    other.lineage.contains(output.origin)
                }
            })
        };
        let mut results = Vec::new();
        for (place, output) in outputs.iter().enumerate() {
            if is_stage(place, output) {
                self.changes.push(format!(
                    "left out node {}, which shows a stage of another result",
                    output.node
                ));
            } else {
                results.push(output.node.to_owned());
            }
        }
        if results.len() > 1 {
            self.changes.push(format!(
                "each drawing gives {} pictures, from nodes {}",
                results.len(),
                results.join(", ")
            ));
        }
        Ok(results)
    }

    /// Makes the outputs fit for any prompt, and for a client that is not ComfyUI's page.
    pub(super) fn mend_outputs(&mut self, outputs: &[String]) {
        for output in outputs {
            if sends(&self.graph, output) {
                self.graph.0[output]["class_type"] = "PreviewImage".into();
                self.changes.push(format!(
                    "node {output} previews the picture instead of sending it over a WebSocket"
                ));
            }
            if self.graph.source(output, "filename_prefix").is_some() {
                self.graph.set(output, "filename_prefix", "drawthru".into());
                self.changes.push(format!(
                    "node {output} has a fixed file name, since a prompt must not become a path"
                ));
            }
        }
    }

    /// An old export lacks the boxes that its nodes have gained since, and ComfyUI refuses it for that.
    pub(super) fn add_new_inputs(&mut self, installed: &Installed) {
        let mut missing = Vec::new();
        for node in self.graph.nodes() {
            let ports = installed
                .class(self.graph.class(node))
                .into_iter()
                .flat_map(|class| &class.inputs);
            let new = ports.filter(|port| {
                port.is_required && port.has_box() && self.graph.input(node, &port.name).is_none()
            });
            missing.extend(
                new.filter_map(|port| Some((node.to_owned(), &port.name, port.default.as_ref()?))),
            );
        }
        for (node, name, default) in missing {
            self.graph.set(&node, name, default.clone());
            self.changes.push(format!(
                "node {node} had no {name}, and has ComfyUI's default, {default}"
            ));
        }
    }
}
