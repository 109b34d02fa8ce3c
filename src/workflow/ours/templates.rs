//! Makes workflows of ComfyUI's own templates, for the installed models that no built-in workflow uses.
//!
//! The choice depends only on the templates and on what is installed, and a workflow is named after its model, so both
//! stay the same from one start to the next.

use std::{cmp::Reverse, collections::BTreeMap};

use serde_json::Value;

use super::{
    builtin,
    checkpoints::{self, Evidence},
    files::{self, Latitude},
};
use crate::workflow::{
    Graph, Installed, Kind, Origin, Param, Purpose, Workflow, editor, import, texts_in,
};

const WANTED_TAGS: [&str; 2] = ["Text to Image", "Image Edit"];
/// A paid service, or a special use of a model.
const UNWANTED_TAGS: [&str; 5] = ["API", "ControlNet", "LoRA", "Inpainting", "Layout"];

/// A template as the index lists it.
#[derive(Clone)]
pub struct Listed {
    pub name: String,
    title: String,
    date: String,
}

/// The templates in `/templates/index.json` that draw or edit a picture.
pub fn listed(index: &Value) -> Vec<Listed> {
    let categories = index.as_array().into_iter().flatten();
    let all = categories
        .filter_map(|category| category["templates"].as_array())
        .flatten();
    let is_wanted = |template: &&Value| {
        let has = |wanted: &[&str]| {
            texts_in(&template["tags"])
                .iter()
                .any(|tag| wanted.contains(tag))
        };
        has(&WANTED_TAGS) && !has(&UNWANTED_TAGS) && template["openSource"] != false
    };
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let read = |template: &Value| Listed {
        name: text(&template["name"]),
        title: text(&template["title"]),
        date: text(&template["date"]),
    };
    all.filter(is_wanted).map(read).collect()
}

/// What the templates have given.
#[derive(Clone, Default)]
pub struct Found {
    /// The newest model first.
    pub(super) workflows: Vec<Workflow>,
    pub(super) notes: Vec<String>,
}

struct Candidate {
    listed: Listed,
    workflow: Workflow,
}

/// A search through the templates, which are shown to it one at a time and in any order.
pub struct Search {
    /// The models that have no workflow, by their identity.
    wanted: BTreeMap<String, String>,
    built_in: Vec<String>,
    /// The plainest so far, for each model and purpose.
    best: BTreeMap<(String, Purpose), Candidate>,
    /// For each model, why templates of its could not be used.
    obstacles: BTreeMap<String, Vec<String>>,
}

impl Search {
    /// None when every model has a built-in workflow.
    pub fn new(installed: &Installed) -> Option<Self> {
        let built_in = builtin::available(installed, &[]);
        let used = built_in
            .iter()
            .flat_map(|workflow| files::main_models(&workflow.graph));
        let used: Vec<String> = used.filter_map(files::identity).collect();
        let is_known = |checkpoint: &String| {
            let is_offered = built_in
                .iter()
                .any(|workflow| workflow.choices(Param::Model).contains(checkpoint));
            is_offered
                && matches!(
                    checkpoints::family_of(checkpoint, installed),
                    Some((_, Evidence::NameOrMetadata))
                )
        };
        let checkpoints = installed
            .checkpoints()
            .iter()
            .filter(|checkpoint| !is_known(checkpoint));
        let models = files::loadable(installed, "UNETLoader", "unet_name").chain(checkpoints);
        let mut wanted: BTreeMap<String, String> = models
            .filter_map(|file| Some((files::identity(file)?, file.clone())))
            .collect();
        wanted.retain(|identity, _| !used.contains(identity));
        if wanted.is_empty() {
            return None;
        }
        Some(Self {
            wanted,
            built_in: built_in.into_iter().map(|workflow| workflow.name).collect(),
            best: BTreeMap::new(),
            obstacles: BTreeMap::new(),
        })
    }

    fn wanted_among<'t>(&self, mut files: impl Iterator<Item = &'t str>) -> Option<String> {
        files.find_map(|file| {
            files::identity(file).filter(|identity| self.wanted.contains_key(identity))
        })
    }

    /// Keeps the template if it is the plainest so far for a model that is wanted.
    pub fn consider(&mut self, listed: Listed, file: &Value, installed: &Installed) {
        let Some(named) = self.wanted_among(texts_in(file).into_iter()) else {
            return;
        };
        let workflow = match workflow_of(&listed, file, installed) {
            Ok(workflow) => workflow,
            Err(why) => {
                let obstacle = format!("its template {} {why}", listed.name);
                self.obstacles.entry(named).or_default().push(obstacle);
                return;
            }
        };
        let Some(model) = self.wanted_among(workflow.main_model().into_iter()) else {
            return;
        };
        let plainness = |candidate: &Candidate| {
            (
                candidate.workflow.graph.0.len(),
                candidate.listed.name.clone(),
            )
        };
        let key = (model, workflow.purpose());
        let candidate = Candidate { listed, workflow };
        if self
            .best
            .get(&key)
            .is_none_or(|best| plainness(&candidate) < plainness(best))
        {
            self.best.insert(key, candidate);
        }
    }

    pub fn finish(mut self) -> Found {
        let mut found = Found::default();
        let mut best: Vec<Candidate> = self.best.into_values().collect();
        best.sort_by_cached_key(|candidate| Reverse(candidate.listed.date.clone()));
        for Candidate { mut workflow, .. } in best {
            for model in files::main_models(&workflow.graph)
                .chain(workflow.default_model())
                .filter_map(files::identity)
            {
                self.obstacles.remove(&model);
            }
            while self.built_in.contains(&workflow.name)
                || found
                    .workflows
                    .iter()
                    .any(|other| other.name == workflow.name)
            {
                workflow.name += "-template";
            }
            found.workflows.push(workflow);
        }
        for (model, obstacles) in &self.obstacles {
            let least = obstacles.iter().min_by_key(|why| (why.len(), *why));
            found
                .notes
                .extend(least.map(|why| format!("{} is not offered: {why}", self.wanted[model])));
        }
        found
    }
}

/// The template as a workflow with the user's files. An error continues the sentence "its template NAME".
fn workflow_of(listed: &Listed, file: &Value, installed: &Installed) -> Result<Workflow, String> {
    let unusable = |why: &dyn ToString| format!("cannot be used: {}", why.to_string());
    let mut converted =
        editor::convert(file, installed, &Default::default()).map_err(|why| unusable(&why))?;
    turn_off_enhancers(&mut converted.graph);
    let context = import::Context {
        installed: Some(installed),
        ..Default::default()
    };
    let mut proposal = import::trace(converted, &context).map_err(|why| match why {
        import::Error::Editor(editor::Error::UnknownClass { class, .. }) => {
            format!("needs a ComfyUI that has {class}")
        }
        why => unusable(&why),
    })?;
    let is_paid = |node| {
        installed
            .class(proposal.graph.class(node))
            .is_some_and(|class| class.is_paid)
    };
    if proposal.graph.nodes().any(is_paid) {
        return Err("calls a paid service".into());
    }
    preview_instead_of_saving(&mut proposal.graph, installed);
    let needs = |missing: Vec<String>| format!("also needs {}", missing.join(", "));
    proposal.graph =
        files::adapt(&proposal.graph, installed, Latitude::Precision).map_err(needs)?;
    let mut workflow = proposal
        .into_workflow("")
        .map_err(|why| unusable(&why))?
        .with_choices(installed);
    if let Some(named) = workflow.defaults.model.take() {
        let same = installed
            .checkpoints()
            .iter()
            .filter(|file| files::identity(file) == files::identity(&named));
        workflow.limit_models(same.cloned().collect());
        if workflow.default_model().is_none() {
            return Err(needs(vec![named]));
        }
    }
    if let Some(flaw) = workflow.flaws(installed).first() {
        return Err(unusable(flaw));
    }
    if !workflow.uses(Param::Prompt) || workflow.kind() == Kind::MaskedEdit {
        return Err("needs a mask, or takes no prompt".into());
    }
    workflow.name = workflow
        .main_model()
        .and_then(files::model_name)
        .unwrap_or_default();
    if workflow.purpose() == Purpose::Edit && !workflow.name.contains("edit") {
        workflow.name += "-edit";
    }
    workflow.description.clone_from(&listed.title);
    workflow.origin = Origin::Template(listed.name.clone());
    // What the tracer is unsure of is nothing that the user could change.
    workflow.warnings.clear();
    Ok(workflow)
}

/// Some templates have a language model rewrite the prompt, behind a switch. Our prompts come from one already.
fn turn_off_enhancers(graph: &mut Graph) {
    let enhanced = graph.descendants(
        graph
            .nodes()
            .filter(|node| graph.class(node).starts_with("TextGenerate"))
            .collect(),
    );
    let is_enhanced = |node: &str, branch| {
        graph
            .source(node, branch)
            .is_some_and(|source| enhanced.contains(source))
    };
    let switches = graph
        .nodes()
        .filter(|node| is_enhanced(node, "on_true") && !is_enhanced(node, "on_false"));
    for switch in switches.map(str::to_owned).collect::<Vec<_>>() {
        graph.set(&switch, "switch", false.into());
    }
}

/// Turns each saving node into a preview, so that nothing piles up in ComfyUI's output folder.
fn preview_instead_of_saving(graph: &mut Graph, installed: &Installed) {
    for node in graph.0.values_mut() {
        let class = installed.class(node["class_type"].as_str().unwrap_or_default());
        if class.is_some_and(|class| class.is_output)
            && node["inputs"].get("filename_prefix").is_some()
        {
            *node = serde_json::json!({"class_type": "PreviewImage", "inputs": {"images": node["inputs"]["images"]}});
        }
    }
}
