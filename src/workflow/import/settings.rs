//! Finds the seed, the samplers' settings and the checkpoint.

use std::collections::HashSet;

use super::{
    Proposal,
    trace::{self, Slot, slot},
};
use crate::workflow::{
    Graph, Param,
    graph::{Input, MODEL_INPUTS, SEED_INPUTS},
};

/// The inputs with one of these names, of the passes and the nodes that hold their settings.
fn settings(graph: &Graph, names: &[&str]) -> Vec<Slot> {
    let passes = trace::passes(graph);
    let parts = passes.iter().flat_map(|node| {
        ["guider", "noise", "sigmas", "sampler"].map(|name| graph.source(node, name))
    });
    let mut holders: HashSet<&str> = parts.flatten().chain(passes.iter().copied()).collect();
    holders.extend(
        graph
            .nodes()
            .filter(|node| graph.class(node).ends_with("Scheduler")),
    );
    let fits = |input: &Input| {
        names.contains(&input.name) && (holders.is_empty() || holders.contains(input.node))
    };
    graph.inputs().filter(fits).map(slot).collect()
}

impl Proposal {
    pub(super) fn place_settings(&mut self) {
        self.place(Param::Seed, &settings(&self.graph, &SEED_INPUTS));
        if !self.has(Param::Seed) {
            // Some node packs keep the seed with the loader, and hand it on in a bundle.
            let seeds = self.graph.inputs().filter(|input| input.name == "seed");
            self.place(Param::Seed, &seeds.map(slot).collect::<Vec<_>>());
        }
        if trace::passes(&self.graph).len() > 1 {
            let warning = "there are several samplers, whose steps may depend on each other; only their seed can be set";
            self.warnings.push(warning.into());
            return;
        }
        for (param, name) in [
            (Param::Steps, "steps"),
            (Param::Cfg, "cfg"),
            (Param::Sampler, "sampler_name"),
            (Param::Scheduler, "scheduler"),
        ] {
            self.place(param, &settings(&self.graph, &[name]));
        }
        if self.has(Param::Image) {
            // At 1 nothing of a source is kept, and a model that lowers it only spoils the picture.
            let mut denoise = settings(&self.graph, &["denoise"]);
            denoise.retain(|slot| {
                self.value(slot)
                    .and_then(trace::number)
                    .is_some_and(|value| value < 1.0)
            });
            self.place(Param::Denoise, &denoise);
        }
    }

    /// The checkpoint of the first pass can be chosen. A refiner, or a second that is merged in, stays as it is.
    pub(super) fn place_model(&mut self) {
        let graph = &self.graph;
        let first = trace::first_passes(graph);
        let models = first
            .iter()
            .filter_map(|pass| graph.source(pass, "model").or(graph.source(pass, "guider")));
        let mut nodes = graph
            .ancestors(models)
            .into_iter()
            .chain(graph.ancestors(first.iter().copied()));
        let is_loader = |node: &&str| {
            MODEL_INPUTS
                .iter()
                .any(|name| graph.input(node, name).is_some())
        };
        let Some(checkpoint) = nodes
            .find(is_loader)
            .and_then(|node| graph.input(node, "ckpt_name"))
        else {
            return;
        };
        let loaders = graph
            .inputs()
            .filter(|input| input.name == "ckpt_name" && input.value == checkpoint);
        self.place(Param::Model, &loaders.map(slot).collect::<Vec<_>>());
    }
}
