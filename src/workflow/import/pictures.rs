//! Finds the picture that a graph edits.

use std::collections::HashSet;

use serde_json::Value;

use super::{Proposal, trace::slot};
use crate::workflow::{
    Param,
    graph::{Input, link},
};

impl Proposal {
    /// The picture to edit is the one that the latent comes from.
    pub(super) fn place_image(&mut self, outputs: &[String]) {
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
            .ancestors(outputs.iter().map(String::as_str))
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
            self.graph.remove(&node, &name);
            self.warnings.push(format!(
                "an edit has one picture, so {name} of node {node} was disconnected"
            ));
        }
        let left = self
            .graph
            .ancestors(outputs.iter().map(String::as_str))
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
}
