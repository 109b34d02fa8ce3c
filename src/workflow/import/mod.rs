//! Turns a graph as people have it (an export, a saved PNG, a SillyTavern workflow) into a workflow.

mod prune;
mod source;
mod trace;

use std::{collections::BTreeMap, io};

pub use source::without_nan;

use super::{Graph, Param, Sidecar, Values, Workflow};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Workflow(#[from] super::Error),
    #[error(transparent)]
    Text(#[from] io::Error),
    #[error("the graph is larger than 4 MiB")]
    TooLarge,
    #[error(
        "this picture has no ComfyUI graph in it (editors and chat apps remove it); use the PNG from ComfyUI's output \
         folder, or File > Export (API)"
    )]
    NoGraph,
    #[error(
        "no node saves or previews a picture; add a Save Image node in ComfyUI, and export again"
    )]
    NoOutput,
    #[error(
        "no prompt text leads to the picture; type {{{{prompt}}}} into the box that takes the description in ComfyUI, \
         export again and import that"
    )]
    NoPrompt,
    #[error(
        "node {node}: drawthru has nothing to put in SillyTavern's {name}; write the real value in its place"
    )]
    Unfillable { node: String, name: String },
}

/// A workflow as we would write it, for the user to confirm.
pub struct Proposal {
    pub graph: Graph,
    /// The graph's own values, from the inputs that became placeholders.
    pub defaults: Values,
    /// Where each placeholder went.
    pub slots: BTreeMap<Param, Vec<String>>,
    /// What else was changed.
    pub changes: Vec<String>,
    /// What the user should look at.
    pub warnings: Vec<String>,
}

/// Reads a file, and works out where the placeholders go.
pub fn propose(file: &[u8]) -> Result<Proposal, Error> {
    let mut proposal = Proposal {
        graph: source::read(file)?,
        defaults: Values::new(),
        slots: BTreeMap::new(),
        changes: Vec::new(),
        warnings: Vec::new(),
    };
    let nodes = proposal.graph.0.len();

    proposal.settle_switches();
    let output = proposal.choose_output()?;
    proposal.keep_only(&output);
    proposal.translate_sillytavern()?;
    proposal.place_image(&output);
    proposal.place_texts();
    proposal.place_settings();
    proposal.keep_only(&output);
    if proposal.graph.0.len() < nodes {
        proposal.changes.push(format!(
            "left out {} of {nodes} nodes, which the picture no longer depends on",
            nodes - proposal.graph.0.len()
        ));
    }
    for input in proposal.graph.inputs() {
        for param in super::fill::placeholders(input.value)
            .into_iter()
            .filter_map(Param::named)
        {
            proposal
                .slots
                .entry(param)
                .or_default()
                .push(format!("{} {}.{}", input.node, input.class, input.name));
        }
    }
    match Workflow::new("", proposal.graph.clone(), Sidecar::default()) {
        Err(super::Error::NoPrompt) => return Err(Error::NoPrompt),
        checked => checked?,
    };
    if !proposal.slots.contains_key(&Param::Seed) {
        proposal
            .warnings
            .push("no seed was found, so the same prompt will give the same picture".into());
    }
    Ok(proposal)
}

impl Proposal {
    /// The content of `NAME.json`.
    pub fn graph_text(&self) -> String {
        format!("{:#}\n", serde_json::Value::Object(self.graph.0.clone()))
    }

    /// The content of `NAME.toml`.
    pub fn sidecar_text(&self) -> String {
        let defaults = toml::to_string(&self.defaults).unwrap_or_default();
        let sides = [Param::Width, Param::Height].map(|side| {
            self.defaults
                .get(&side)
                .and_then(|side| side.as_u64())
                .unwrap_or_default()
        });
        let step = if sides.iter().all(|side| side % 16 == 0) {
            16
        } else {
            8
        };
        format!(
            "# Tells the model when to choose this workflow.\ndescription = \"\"\nsize_step = \
             {step}\n\n[defaults]\n{defaults}"
        )
    }
}
