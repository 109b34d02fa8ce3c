//! The editor's file, read into tables. It has changed with nearly every release, so what is missing counts as empty.

use std::collections::HashMap;

use serde_json::Value;

use crate::workflow::plain;

/// The ids that links inside a subgraph have for its inputs and its outputs.
pub(super) const INPUTS: &str = "-10";
const OUTPUTS: &str = "-20";

/// One canvas: the workflow itself, or a subgraph's definition.
pub(super) struct Sheet<'f> {
    pub name: &'f str,
    pub nodes: Vec<Node<'f>>,
    /// The names of a subgraph's inputs.
    pub inputs: Vec<&'f str>,
    /// Each node's index in `nodes`, by its id.
    places: HashMap<String, usize>,
    /// Where each link comes from, by its id.
    links: HashMap<u64, End>,
    /// Where each of a subgraph's outputs comes from.
    outputs: HashMap<usize, End>,
    /// Where each of a subgraph's inputs leads.
    targets: HashMap<usize, Vec<End>>,
    /// Use Everywhere's hidden links, by where they lead.
    hidden: HashMap<End, End>,
    /// The SetNode of each name.
    setters: HashMap<&'f str, usize>,
}

/// One end of a link.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub node: String,
    pub slot: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Active,
    Muted,
    Bypassed,
}

pub(super) struct Node<'f> {
    pub id: String,
    /// A class of ComfyUI's, one of the editor's own, or the id of a subgraph.
    pub class: &'f str,
    pub mode: Mode,
    pub sockets: Vec<Socket<'f>>,
    /// The node's own JSON, for the fields that only a few kinds of node have.
    pub saved: &'f Value,
}

/// An input as it is drawn on a node.
pub(super) struct Socket<'f> {
    pub name: &'f str,
    pub link_type: &'f str,
    link: Option<u64>,
}

/// The items of a list, or none.
pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// The id of a node or a link. A program that rewrites the file may give 3 as `3.0` or `"3"`, and all are one id.
fn id(value: &Value) -> String {
    match value.as_f64() {
        Some(number) if value.is_f64() => number.to_string(),
        _ => plain(value),
    }
}

fn link_id(value: &Value) -> Option<u64> {
    id(value).parse().ok()
}

fn end(node: &Value, slot: &Value) -> Option<End> {
    Some(End {
        node: id(node),
        slot: plain(slot).parse().ok()?,
    })
}

/// A link's id and its two ends. It is a list in most files, and an object in subgraphs.
fn link(saved: &Value) -> Option<(u64, End, End)> {
    let field = |place: usize, name: &str| saved.get(place).unwrap_or(&saved[name]);
    Some((
        link_id(field(0, "id"))?,
        end(field(1, "origin_id"), field(2, "origin_slot"))?,
        end(field(3, "target_id"), field(4, "target_slot"))?,
    ))
}

impl<'f> Node<'f> {
    fn read(saved: &'f Value) -> Self {
        let socket = |saved: &'f Value| Socket {
            name: text(&saved["name"]),
            link_type: text(&saved["type"]),
            link: link_id(&saved["link"]),
        };
        Self {
            id: id(&saved["id"]),
            // The editor renames these in old files.
            class: match text(&saved["type"]) {
                "ConditioningAverage " => "ConditioningAverage",
                "T2IAdapterLoader" => "ControlNetLoader",
                class => class,
            },
            mode: match saved["mode"].as_u64() {
                Some(2) => Mode::Muted,
                Some(4) => Mode::Bypassed,
                _ => Mode::Active,
            },
            sockets: items(&saved["inputs"]).iter().map(socket).collect(),
            saved,
        }
    }

    /// The values in its boxes, which have no names.
    pub(super) fn values(&self) -> &'f [Value] {
        items(&self.saved["widgets_values"])
    }

    /// The value of a box, if the file has it by name. New editors and some node packs save both ways.
    pub(super) fn named_value(&self, name: &str) -> Option<&'f Value> {
        let saved = self.saved;
        saved["widgets_values_named"]
            .get(name)
            .or(saved["widgets_values"].get(name))
    }

    /// The name that a SetNode or a GetNode stands for.
    pub(super) fn variable(&self) -> &'f str {
        text(&self.saved["widgets_values"][0])
    }
}

impl<'f> Sheet<'f> {
    pub(super) fn read(saved: &'f Value) -> Self {
        let nodes: Vec<Node> = items(&saved["nodes"]).iter().map(Node::read).collect();
        let hidden = items(&saved["extra"]["ue_links"])
            .iter()
            .filter_map(|link| {
                let to = end(&link["downstream"], &link["downstream_slot"])?;
                Some((to, end(&link["upstream"], &link["upstream_slot"])?))
            });
        let setters = nodes
            .iter()
            .enumerate()
            .filter(|(_, node)| node.class == "SetNode");
        let mut sheet = Self {
            name: text(&saved["name"]),
            inputs: items(&saved["inputs"])
                .iter()
                .map(|input| text(&input["name"]))
                .collect(),
            places: nodes
                .iter()
                .enumerate()
                .map(|(place, node)| (node.id.clone(), place))
                .collect(),
            links: HashMap::new(),
            outputs: HashMap::new(),
            targets: HashMap::new(),
            hidden: hidden.collect(),
            setters: setters
                .map(|(place, node)| (node.variable(), place))
                .collect(),
            nodes,
        };
        for (id, from, to) in items(&saved["links"]).iter().filter_map(link) {
            if to.node == OUTPUTS {
                sheet.outputs.insert(to.slot, from.clone());
            } else if from.node == INPUTS {
                sheet.targets.entry(from.slot).or_default().push(to);
            }
            sheet.links.insert(id, from);
        }
        sheet
    }

    pub(super) fn node(&self, id: &str) -> Option<&Node<'f>> {
        Some(&self.nodes[*self.places.get(id)?])
    }

    pub(super) fn setter(&self, variable: &str) -> Option<&Node<'f>> {
        Some(&self.nodes[*self.setters.get(variable)?])
    }

    /// What is linked to the socket of `node` at `slot`.
    pub(super) fn feeding(&self, node: &Node, slot: usize) -> Option<&End> {
        let drawn = node
            .sockets
            .get(slot)?
            .link
            .and_then(|link| self.links.get(&link));
        drawn.or_else(|| {
            self.hidden.get(&End {
                node: node.id.clone(),
                slot,
            })
        })
    }

    /// What is linked to one of a subgraph's outputs.
    pub(super) fn output(&self, slot: usize) -> Option<&End> {
        self.outputs.get(&slot)
    }

    /// The sockets that one of a subgraph's inputs is linked to.
    pub(super) fn targets(&self, slot: usize) -> &[End] {
        self.targets.get(&slot).map_or(&[], Vec::as_slice)
    }
}
