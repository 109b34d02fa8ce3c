//! The nodes and model files that a ComfyUI has.

use std::collections::{BTreeSet, HashMap};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{Param, Workflow, fill};

#[derive(Debug, Default)]
pub struct Installed {
    /// For each class, the inputs that take one of a list.
    classes: HashMap<String, HashMap<String, Vec<String>>>,
    /// By checkpoint.
    pub architectures: HashMap<String, Architecture>,
}

/// What a checkpoint's metadata says of its architecture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Architecture {
    Named(String),
    Unnamed,
    /// The request for the metadata failed, so the checkpoint may be anything.
    Unread,
}

#[derive(Default, Deserialize)]
struct Class {
    input: Value,
}

/// Lists come as `[[...]]` and as `["COMBO", {"options": [...]}]`, both on one server.
fn options(spec: &Value) -> Option<Vec<String>> {
    let list = if spec[0] == "COMBO" {
        spec[1]["options"].as_array()?
    } else {
        spec[0].as_array()?
    };
    list.iter()
        .map(|option| option.as_str().map(str::to_owned))
        .collect()
}

impl Installed {
    /// Reads `/object_info`, a class at a time: with custom nodes it runs to megabytes.
    pub fn parse(object_info: &[u8]) -> serde_json::Result<Self> {
        let text = super::import::without_nan(&String::from_utf8_lossy(object_info));
        let classes: HashMap<String, &RawValue> = serde_json::from_str(&text)?;
        let lists = |class: &RawValue| {
            let Class { input } = serde_json::from_str(class.get()).unwrap_or_default();
            let inputs = ["required", "optional"]
                .into_iter()
                .filter_map(|group| input[group].as_object())
                .flatten();
            inputs
                .filter_map(|(name, spec)| Some((name.clone(), options(spec)?)))
                .collect()
        };
        let classes = classes
            .into_iter()
            .map(|(name, class)| (name, lists(class)))
            .collect();
        Ok(Self {
            classes,
            architectures: HashMap::new(),
        })
    }

    pub fn has_class(&self, class: &str) -> bool {
        self.classes.contains_key(class)
    }

    /// The values that an input of this class may have, if it takes one of a list.
    pub fn choices(&self, class: &str, input: &str) -> Option<&[String]> {
        Some(self.classes.get(class)?.get(input)?)
    }

    pub fn checkpoints(&self) -> &[String] {
        self.choices("CheckpointLoaderSimple", "ckpt_name")
            .unwrap_or_default()
    }

    /// The checkpoints whose metadata could not be read.
    pub fn unread(&self) -> impl Iterator<Item = &String> {
        self.checkpoints()
            .iter()
            .filter(|checkpoint| self.architectures.get(*checkpoint) == Some(&Architecture::Unread))
    }

    /// What would make ComfyUI refuse the workflow, each with its remedy.
    pub fn lacks(&self, workflow: &Workflow) -> BTreeSet<String> {
        let graph = &workflow.graph;
        let classes = graph
            .0
            .keys()
            .filter(|node| !self.has_class(graph.class(node)))
            .map(|node| {
                format!(
                    "node {node}: ComfyUI has no {}; update ComfyUI, or install the custom node",
                    graph.class(node)
                )
            });
        let values = graph.inputs().filter_map(|input| {
            let choices = self.choices(input.class, input.name)?;
            let value = match fill::placeholders(input.value)
                .first()
                .map(|name| Param::named(name))
            {
                None => input.value.as_str()?,
                Some(Some(Param::Model)) => workflow.default_model().unwrap_or("any model"),
                Some(Some(Param::Sampler)) => &workflow.defaults.sampler,
                Some(Some(Param::Scheduler)) => &workflow.defaults.scheduler,
                Some(_) => return None,
            };
            // LoadImage lists only the top of its folder, and takes more than it lists.
            let unlisted = input.name == "image" && value.contains(['/', '[']);
            if unlisted || choices.iter().any(|choice| choice == value) {
                return None;
            }
            Some(format!(
                "node {}: ComfyUI has no {} {value:?}; install it, or name one that it has",
                input.node, input.name
            ))
        });
        classes.chain(values).collect()
    }
}
