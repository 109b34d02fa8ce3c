//! Converts the file that ComfyUI's editor saves into the API graph that the editor would send.
//!
//! The file lists each node's values without their names, so this takes ComfyUI's list of classes. Subgraphs are
//! unfolded, with ids such as `outer:inner`. Reroutes, primitives, Set/Get pairs and bypassed nodes exist only in the
//! editor, so each link is followed through them to a node that ComfyUI runs.

mod boxes;
mod file;
mod links;
mod text;

use std::{
    cell::Cell,
    collections::{HashMap, HashSet},
};

use file::{Mode, Node, Sheet, items};
use links::Feed;
use serde_json::{Map, Value, json};

use super::{Graph, Installed, MAX_BYTES, Parameters, class::Entry};

const MAX_DEPTH: usize = 32;
/// Subgraphs multiply, so a small file can unfold to any size. Each link that is followed and each byte that is written
/// counts towards this.
const MAX_WORK: usize = MAX_BYTES;
/// What a node counts beside its inputs, which allows some 16,000 of them.
const WORK_PER_NODE: usize = 256;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    #[error("the subgraph {0:?} contains itself, or lies more than {MAX_DEPTH} subgraphs deep")]
    TooDeep(String),
    #[error("with its subgraphs unfolded, the graph is larger than 4 MiB")]
    TooLarge,
    #[error("the link from node {0} leads in a circle")]
    Circle(String),
    #[error(
        "node {node} is the group node {name:?}, which cannot be converted. In ComfyUI, convert it to nodes or to a \
         subgraph; or run the workflow there, and then \"drawthru import --last\""
    )]
    GroupNode { node: String, name: String },
    #[error(
        "node {node} is a {class}, which ComfyUI does not have. Install its node pack; or, if the workflow runs in \
         ComfyUI's page, run it there and then \"drawthru import --last\""
    )]
    UnknownClass { node: String, class: String },
    #[error(
        "node {node} ({class}) has boxes that only ComfyUI's page can read. Run the workflow there, and then \
         \"drawthru import --last\""
    )]
    OwnBoxes { node: String, class: String },
}

/// Whether this is the editor's format.
pub fn is_editor_file(file: &Value) -> bool {
    file["nodes"].is_array() && file.get("links").is_some()
}

pub struct Converted {
    pub graph: Graph,
    /// The nodes that are in the graph with their links alone, and why. This matters only if a picture depends on one:
    /// notes and node packs' switchboards are among them.
    pub unread: Vec<(String, Error)>,
}

/// A sheet in one place: the workflow itself, or one use of a subgraph.
struct Scope<'a> {
    sheet: &'a Sheet<'a>,
    /// What its nodes' ids begin with.
    prefix: String,
    /// The scope that uses it, and the node that stands for it there.
    parent: Option<(usize, &'a Node<'a>)>,
    /// The scope of each node that is a subgraph.
    children: HashMap<&'a str, usize>,
    depth: usize,
}

struct Converter<'a> {
    installed: &'a Installed,
    declared: &'a Parameters,
    subgraphs: &'a HashMap<&'a str, Sheet<'a>>,
    scopes: Vec<Scope<'a>>,
    work: Cell<usize>,
}

/// The API graph of an editor file. Placeholders stay as they were typed, those of `declared` too.
pub fn convert(
    file: &Value,
    installed: &Installed,
    declared: &Parameters,
) -> Result<Converted, Error> {
    let root = Sheet::read(file);
    let definitions = items(&file["definitions"]["subgraphs"]).iter();
    let subgraphs = definitions
        .filter_map(|saved| Some((saved["id"].as_str()?, Sheet::read(saved))))
        .collect();
    let mut converter = Converter {
        installed,
        declared,
        subgraphs: &subgraphs,
        scopes: vec![Scope {
            sheet: &root,
            prefix: String::new(),
            parent: None,
            children: HashMap::new(),
            depth: 0,
        }],
        work: Cell::new(0),
    };
    converter.unfold()?;
    let mut converted = Converted {
        graph: Graph(Map::new()),
        unread: Vec::new(),
    };
    for (place, scope) in converter.scopes.iter().enumerate() {
        for node in &scope.sheet.nodes {
            if node.mode == Mode::Active
                && !links::is_wire(node)
                && !subgraphs.contains_key(node.class)
            {
                converter.write(place, node, &mut converted)?;
            }
        }
    }
    Ok(converted)
}

impl<'a> Converter<'a> {
    /// Counts work towards [`MAX_WORK`].
    fn spend(&self, work: usize) -> Result<(), Error> {
        self.work.set(self.work.get().saturating_add(work));
        if self.work.get() > MAX_WORK {
            Err(Error::TooLarge)
        } else {
            Ok(())
        }
    }

    /// Makes a scope for each use of a subgraph.
    fn unfold(&mut self) -> Result<(), Error> {
        let mut place = 0;
        while let Some(&Scope { sheet, depth, .. }) = self.scopes.get(place) {
            for node in &sheet.nodes {
                self.spend(
                    WORK_PER_NODE
                        + self.scopes[place].prefix.len()
                        + node.id.len()
                        + node.class.len(),
                )?;
                if node.mode != Mode::Active {
                    continue;
                }
                let Some(inner) = self.subgraphs.get(node.class) else {
                    continue;
                };
                if depth == MAX_DEPTH {
                    return Err(Error::TooDeep(inner.name.into()));
                }
                let child = self.scopes.len();
                self.scopes[place].children.insert(&node.id, child);
                self.scopes.push(Scope {
                    sheet: inner,
                    prefix: format!("{}{}:", self.scopes[place].prefix, node.id),
                    parent: Some((place, node)),
                    children: HashMap::new(),
                    depth: depth + 1,
                });
            }
            place += 1;
        }
        Ok(())
    }

    /// Adds one node to the API graph, with its boxes' values and its links.
    fn write(
        &self,
        scope: usize,
        node: &'a Node<'a>,
        converted: &mut Converted,
    ) -> Result<(), Error> {
        let id = format!("{}{}", self.scopes[scope].prefix, node.id);
        if let Some(name) = node
            .class
            .strip_prefix("workflow>")
            .or(node.class.strip_prefix("workflow/"))
        {
            return Err(Error::GroupNode {
                node: id,
                name: name.into(),
            });
        }
        self.spend(node.sockets.len() + node.values().len())?;
        let class = self.installed.class(node.class);
        let boxes = class.map_or(Vec::new(), |class| boxes::read(node, class));
        let is_dynamic = |name: &str| {
            class
                .and_then(|class| class.input(name))
                .is_some_and(|port| matches!(port.entry, Entry::DynamicText))
        };
        let sent = |name: &str, typed: &Value| match typed {
            Value::String(typed) if is_dynamic(name) => self
                .spend(typed.len())
                .map(|()| text::resolve(typed, self.declared).into()),
            Value::String(typed) if name == "filename_prefix" => self
                .spend(typed.len())
                .map(|()| text::file_name(typed).into()),
            typed => Ok(not_a_link(typed)),
        };
        let mut inputs = Map::new();
        for boxed in &boxes {
            self.put(&mut inputs, &boxed.name, sent(&boxed.name, boxed.value)?)?;
        }
        let mut fed = HashSet::new();
        for (slot, socket) in node.sockets.iter().enumerate() {
            let value = match self.follow(scope, node, slot)? {
                Feed::Node(source, output) => json!([source, output]),
                Feed::Typed(typed) => sent(socket.name, typed)?,
                Feed::Promoted(value) => not_a_link(value),
                Feed::Nothing => continue,
            };
            self.put(&mut inputs, socket.name, value)?;
            fed.insert(socket.name);
        }
        let has_misplaced = boxes
            .iter()
            .any(|boxed| boxed.is_misplaced() && !fed.contains(&boxed.name.as_str()));
        if class.is_none() {
            let why = Error::UnknownClass {
                node: id.clone(),
                class: node.class.into(),
            };
            converted.unread.push((id.clone(), why));
        } else if has_misplaced {
            let why = Error::OwnBoxes {
                node: id.clone(),
                class: node.class.into(),
            };
            converted.unread.push((id.clone(), why));
        }
        let mut written = json!({"class_type": node.class, "inputs": inputs});
        if let Some(title) = node.saved["title"].as_str() {
            self.spend(title.len())?;
            written["_meta"] = json!({"title": title});
        }
        converted.graph.0.insert(id, written);
        Ok(())
    }

    fn put(&self, inputs: &mut Map<String, Value>, name: &str, value: Value) -> Result<(), Error> {
        self.spend(name.len() + value.to_string().len())?;
        inputs.insert(name.into(), value);
        Ok(())
    }
}

/// ComfyUI would take a bare list for a link.
fn not_a_link(value: &Value) -> Value {
    if value.is_array() {
        json!({"__value__": value})
    } else {
        value.clone()
    }
}
