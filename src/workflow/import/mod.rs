//! Turns a graph as people have it (an editor file, an export, a saved PNG, a SillyTavern workflow) into a workflow.

mod pictures;
mod prune;
mod settings;
mod size;
mod source;
mod text_boxes;
mod texts;
mod trace;
pub mod triggers;

use std::{collections::BTreeMap, io};

use serde_json::Value;
pub use source::{read, without_nan};
pub(super) use trace::first_passes;
use triggers::Triggers;

use super::{Graph, Installed, Param, Parameters, Values, Workflow, editor, fill, validate};

/// Tracing compares passes and outputs with each other, so their number is limited.
const MAX_PASSES: usize = 128;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Workflow(#[from] super::Error),
    #[error(transparent)]
    Editor(#[from] editor::Error),
    #[error(transparent)]
    Text(#[from] io::Error),
    #[error("the graph is larger than 4 MiB")]
    TooLarge,
    #[error("the graph has more than {MAX_PASSES} samplers or outputs")]
    TooManyPasses,
    #[error("this is ComfyUI's editor format, which can be read only while ComfyUI is running")]
    NeedsComfy,
    #[error(
        "this picture has no ComfyUI graph in it (editors and chat apps remove it); use the PNG from ComfyUI's output \
         folder, or the saved workflow"
    )]
    NoGraph,
    #[error("no node saves or previews a picture; add a Save Image node in ComfyUI")]
    NoOutput,
    #[error("no output can run: {0}")]
    Broken(String),
    #[error(
        "no prompt text leads to the picture. In ComfyUI, type {{{{prompt}}}} into the box that takes the description, \
         save the workflow, and import the saved file; an export would lose the braces"
    )]
    NoPrompt,
    #[error(
        "node {node}: drawthru has nothing to put in SillyTavern's {name}; write the real value in its place"
    )]
    Unfillable { node: String, name: String },
    #[error("no node that the result depends on has the id {0:?}, or loads a picture of that name")]
    NoSuchPicture(String),
}

/// What is known beside the file.
#[derive(Default)]
pub struct Context<'a> {
    /// None when ComfyUI could not be asked.
    pub installed: Option<&'a Installed>,
    pub triggers: Triggers,
    /// What the workflow's TOML declares.
    pub parameters: Parameters,
    /// The ids or the files of the loaders whose picture is to stay.
    pub kept_pictures: &'a [String],
}

/// A workflow as we would write it, for the user to confirm.
pub struct Proposal {
    pub graph: Graph,
    /// The graph's own values, from the inputs that became placeholders.
    pub defaults: Values,
    /// What else was changed.
    pub changes: Vec<String>,
    /// What the user should look at.
    pub warnings: Vec<String>,
    parameters: Parameters,
}

/// Works out where the placeholders go in a file that [`read`] has read.
pub fn propose(file: &Value, context: &Context) -> Result<Proposal, Error> {
    let converted = if editor::is_editor_file(file) {
        let installed = context.installed.ok_or(Error::NeedsComfy)?;
        editor::convert(file, installed, &context.parameters)?
    } else {
        editor::Converted {
            graph: source::api_graph(file)?,
            unread: Vec::new(),
        }
    };
    trace(converted, context)
}

/// Cuts the graph down to what makes its pictures, and puts the placeholders in.
pub(super) fn trace(converted: editor::Converted, context: &Context) -> Result<Proposal, Error> {
    let editor::Converted { graph, unread } = converted;
    if let Some(flaw) = validate::cycle(&graph, &graph.nodes().collect::<Vec<_>>()) {
        return Err(Error::Broken(flaw.to_string()));
    }
    if trace::passes(&graph).len() > MAX_PASSES {
        return Err(Error::TooManyPasses);
    }
    let nodes = graph.0.len();
    let mut proposal = Proposal {
        graph,
        defaults: Values::new(),
        changes: Vec::new(),
        warnings: Vec::new(),
        parameters: context.parameters.clone(),
    };
    proposal.settle_switches();
    if let Some(installed) = context.installed {
        proposal.add_new_inputs(installed);
    }
    let outputs = proposal.choose_outputs(context.installed)?;
    proposal.mend_outputs(&outputs);
    proposal.graph.keep_only(&outputs);
    if let Some((_, why)) = unread
        .into_iter()
        .find(|(node, _)| proposal.graph.has(node))
    {
        return Err(why.into());
    }
    proposal.translate_sillytavern()?;
    proposal.place_pictures(&outputs, context.kept_pictures)?;
    proposal.place_texts(outputs.len(), &context.triggers);
    proposal.place_size();
    proposal.place_settings();
    proposal.place_model();
    proposal.graph.keep_only(&outputs);

    let left_out = nodes.saturating_sub(proposal.graph.0.len());
    if left_out > 0 {
        proposal.changes.push(format!(
            "left out {left_out} of {nodes} nodes, which the picture does not depend on"
        ));
    }
    match Workflow::new("", proposal.graph.clone(), &context.parameters) {
        Err(super::Error::NoPrompt) => return Err(Error::NoPrompt),
        checked => checked?,
    };
    let samples = !trace::passes(&proposal.graph).is_empty();
    if samples && !proposal.has(Param::Prompt) {
        proposal
            .warnings
            .push("no prompt was found, so it changes a picture without one".into());
    }
    if proposal.has(Param::Prompt) && !proposal.has(Param::Seed) {
        proposal
            .warnings
            .push("no seed was found, so the same prompt will give the same picture".into());
    }
    Ok(proposal)
}

impl Proposal {
    /// The content of `NAME.json`.
    pub fn graph_text(&self) -> String {
        format!("{:#}\n", Value::Object(self.graph.0.clone()))
    }

    /// The content of `NAME.toml`.
    pub fn sidecar_text(&self) -> String {
        let defaults = toml::to_string(&self.defaults).unwrap_or_default();
        let side = |side| {
            self.defaults
                .get(&side)
                .and_then(Value::as_u64)
                .unwrap_or_default()
        };
        let is_coarse = [Param::Width, Param::Height]
            .into_iter()
            .all(|param| side(param) % 16 == 0);
        let step = if is_coarse { 16 } else { 8 };
        format!(
            "# Tells the model when to choose this workflow.\ndescription = \"\"\nsize_step = \
             {step}\n\n[defaults]\n{defaults}"
        )
    }

    /// Where each placeholder is.
    pub fn slots(&self) -> BTreeMap<Param, Vec<String>> {
        let mut slots: BTreeMap<Param, Vec<String>> = BTreeMap::new();
        for input in self.graph.inputs() {
            for param in fill::placeholders(input.value)
                .into_iter()
                .filter_map(Param::named)
            {
                slots
                    .entry(param)
                    .or_default()
                    .push(format!("{} {}.{}", input.node, input.class, input.name));
            }
        }
        slots
    }

    /// The workflow that the two files would give, with a note of what was traced.
    pub fn into_workflow(self, name: &str) -> Result<Workflow, super::Error> {
        let sidecar = toml::from_str(&self.sidecar_text()).unwrap_or_default();
        let slots = self.slots().into_iter();
        let traced = slots
            .map(|(param, slots)| format!("{param} in {}", slots.join(", ")))
            .collect();
        let mut workflow = Workflow::new(name, self.graph, &self.parameters)?.with(&sidecar);
        workflow.traced = traced;
        workflow.warnings.extend(self.warnings);
        Ok(workflow)
    }
}
