//! ComfyUI's API graph: nodes by id, each with a class and inputs that are values or links.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::Error;

pub const MAX_BYTES: usize = 4 << 20;

/// What nodes call the input for their seed.
pub(super) const SEED_INPUTS: [&str; 2] = ["seed", "noise_seed"];
/// What loaders call the input that names a diffusion model or a checkpoint.
pub(super) const MODEL_INPUTS: [&str; 2] = ["unet_name", "ckpt_name"];

/// The nodes by their ids. A link may lead to a node that does not exist, or in a circle.
#[derive(Clone, Debug, PartialEq)]
pub struct Graph(pub Map<String, Value>);

/// One input of one node.
#[derive(Clone, Copy)]
pub struct Input<'g> {
    pub node: &'g str,
    pub class: &'g str,
    pub name: &'g str,
    pub value: &'g Value,
}

impl<'g> Input<'g> {
    /// The node that feeds it. None if it holds a value.
    pub(super) fn source(self) -> Option<&'g str> {
        Some(link(self.value)?.0)
    }
}

/// The node and the output that `value` is a link to.
pub(super) fn link(value: &Value) -> Option<(&str, u64)> {
    match value.as_array()?.as_slice() {
        [Value::String(node), output] => Some((node, output.as_u64()?)),
        _ => None,
    }
}

/// Every text in a value, at any depth.
pub fn texts_in(value: &Value) -> Vec<&str> {
    let mut open = vec![value];
    let mut texts = Vec::new();
    while let Some(value) = open.pop() {
        match value {
            Value::String(text) => texts.push(text.as_str()),
            Value::Array(items) => open.extend(items.iter().rev()),
            Value::Object(members) => open.extend(members.values().rev()),
            _ => {}
        }
    }
    texts
}

impl Graph {
    pub fn parse(text: &str) -> Result<Self, Error> {
        Self::new(serde_json::from_str(text)?)
    }

    /// Takes the graph out of any wrapping, and drops what is no node: ComfyUI answers a `"_comment"` with a bare 500.
    pub fn new(mut value: Value) -> Result<Self, Error> {
        for wrapper in ["input", "workflow", "prompt"] {
            if value[wrapper].is_object() && value[wrapper].get("class_type").is_none() {
                value = value[wrapper].take();
            }
        }
        let Value::Object(mut nodes) = value else {
            return Err(Error::NoNodes);
        };
        // A node that ComfyUI lacked when it exported has inputs and no class.
        if let Some((id, _)) = nodes
            .iter()
            .find(|(_, node)| node["inputs"].is_object() && !node["class_type"].is_string())
        {
            return Err(Error::NoClass(id.clone()));
        }
        nodes.retain(|_, node| node["class_type"].is_string());
        if nodes.is_empty() {
            Err(Error::NoNodes)
        } else {
            Ok(Self(nodes))
        }
    }

    /// The ids of all nodes.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn has(&self, node: &str) -> bool {
        self.0.contains_key(node)
    }

    /// What the user has called a node in the editor.
    pub(super) fn title(&self, node: &str) -> &str {
        let title = self
            .0
            .get(node)
            .and_then(|node| node["_meta"]["title"].as_str());
        title.unwrap_or_default()
    }

    /// The nodes that feed any of a node's inputs.
    pub(super) fn sources<'g>(&'g self, node: &'g str) -> impl Iterator<Item = &'g str> {
        self.inputs_of(node).filter_map(Input::source)
    }

    /// Empty for a node that does not exist.
    pub fn class(&self, node: &str) -> &str {
        self.0
            .get(node)
            .and_then(|node| node["class_type"].as_str())
            .unwrap_or_default()
    }

    pub fn input(&self, node: &str, name: &str) -> Option<&Value> {
        self.0.get(node)?["inputs"].get(name)
    }

    /// The node that feeds an input.
    pub fn source(&self, node: &str, name: &str) -> Option<&str> {
        Some(link(self.input(node, name)?)?.0)
    }

    pub fn inputs_of<'g>(&'g self, node: &'g str) -> impl Iterator<Item = Input<'g>> {
        let inputs = self.0.get(node).and_then(|node| node["inputs"].as_object());
        let class = self.class(node);
        inputs
            .into_iter()
            .flatten()
            .map(move |(name, value)| Input {
                node,
                class,
                name,
                value,
            })
    }

    pub fn inputs(&self) -> impl Iterator<Item = Input<'_>> {
        self.0.keys().flat_map(|node| self.inputs_of(node))
    }

    fn inputs_mut(&mut self, node: &str) -> Option<&mut Map<String, Value>> {
        self.0.get_mut(node)?.get_mut("inputs")?.as_object_mut()
    }

    /// The value of every input of every node.
    pub(super) fn values_mut(&mut self) -> impl Iterator<Item = &mut Value> {
        self.0
            .values_mut()
            .filter_map(|node| node.get_mut("inputs")?.as_object_mut())
            .flat_map(Map::values_mut)
    }

    /// Sets an input of a node that exists.
    pub fn set(&mut self, node: &str, name: &str, value: Value) {
        if let Some(inputs) = self.inputs_mut(node) {
            inputs.insert(name.to_owned(), value);
        }
    }

    pub(super) fn remove(&mut self, node: &str, name: &str) {
        if let Some(inputs) = self.inputs_mut(node) {
            inputs.shift_remove(name);
        }
    }

    /// Drops the nodes that `outputs` do not depend on.
    pub(super) fn keep_only(&mut self, outputs: &[String]) {
        let live = self.ancestors(outputs.iter().map(String::as_str));
        let live: HashSet<String> = live.into_iter().map(str::to_owned).collect();
        self.0.retain(|node, _| live.contains(node));
    }

    /// `starts` and every node that depends on them.
    pub(super) fn descendants<'g>(&'g self, mut starts: Vec<&'g str>) -> HashSet<&'g str> {
        let mut consumers: HashMap<&str, Vec<&str>> = HashMap::new();
        for node in self.nodes() {
            self.sources(node)
                .for_each(|source| consumers.entry(source).or_default().push(node));
        }
        let mut found = HashSet::new();
        while let Some(node) = starts.pop() {
            found.insert(node);
            starts.extend(consumers.remove(node).unwrap_or_default());
        }
        found
    }

    /// `starts` and every node that they depend on, nearest first.
    pub(super) fn ancestors<'g>(
        &'g self,
        starts: impl IntoIterator<Item = &'g str>,
    ) -> Vec<&'g str> {
        let mut seen = HashSet::new();
        let mut found: Vec<&str> = starts
            .into_iter()
            .filter(|start| seen.insert(*start))
            .collect();
        let mut next = 0;
        while let Some(&node) = found.get(next) {
            found.extend(self.sources(node).filter(|source| seen.insert(source)));
            next += 1;
        }
        found
    }
}
