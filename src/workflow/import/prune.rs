//! Cuts a graph down to what makes the picture.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::{Error, Proposal, trace};
use crate::workflow::{Graph, graph::link};

/// The input that a switch passes on, if that is known before it runs.
fn active_branch<'g>(graph: &'g Graph, node: &str) -> Option<&'g Value> {
    let on = trace::constant(graph, graph.input(node, "switch")?)?.as_bool()?;
    graph.input(node, if on { "on_true" } else { "on_false" })
}

impl Proposal {
    /// ComfyUI demands the files of a branch that is switched off, so each consumer is wired to the active one.
    pub(super) fn settle_switches(&mut self) {
        let graph = &self.graph;
        let branches: HashMap<String, Value> = graph
            .0
            .keys()
            .filter_map(|node| Some((node.clone(), active_branch(graph, node)?.clone())))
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

    /// The node that gives the result: one that saves before one that previews, and of those the last in line.
    pub(super) fn choose_output(&mut self) -> Result<String, Error> {
        const MOST_COMPARED: usize = 32;
        let graph = &self.graph;
        let saves = |node: &str| graph.class(node).to_lowercase().contains("save");
        let takes_picture = |node: &str| {
            graph
                .source(node, "images")
                .or(graph.source(node, "image"))
                .is_some()
        };
        // Some node packs' samplers save by themselves.
        let shows_own = |node: &str| {
            graph
                .input(node, "image_output")
                .is_some_and(|mode| mode == "Save" || mode == "Preview")
        };
        let is_output = |node: &&str| {
            shows_own(node)
                || ((saves(node) || graph.class(node).contains("Preview")) && takes_picture(node))
        };
        let outputs: Vec<&str> = graph
            .0
            .keys()
            .map(String::as_str)
            .filter(is_output)
            .take(MOST_COMPARED)
            .collect();
        let merit = |node: &&str| {
            let ancestors = graph.ancestors([*node]);
            (
                ancestors.iter().any(|node| trace::is_sampler(graph, node)),
                saves(node),
                ancestors.len(),
            )
        };
        let output = outputs
            .iter()
            .copied()
            .max_by_key(merit)
            .ok_or(Error::NoOutput)?
            .to_owned();
        if outputs.iter().filter(|node| saves(node)).count() > 1 {
            self.warnings.push(format!(
                "several nodes save a picture; node {output} was taken as the result"
            ));
        }
        if graph.class(&output) == "SaveImageWebsocket" {
            self.graph.0[&output]["class_type"] = "PreviewImage".into();
            self.changes.push(format!(
                "node {output} previews the picture instead of sending it over a WebSocket"
            ));
        }
        Ok(output)
    }

    pub(super) fn keep_only(&mut self, output: &str) {
        let live: HashSet<String> = self
            .graph
            .ancestors([output])
            .into_iter()
            .map(str::to_owned)
            .collect();
        self.graph.0.retain(|node, _| live.contains(node));
    }
}
