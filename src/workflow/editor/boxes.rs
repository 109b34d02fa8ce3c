//! Gives names to the values in a node's boxes, which the editor saves as a bare list.

use serde_json::Value;

use super::file::Node;
use crate::workflow::class::{Class, Entry, Port};

/// What the editor saves after a number that it can change for each job.
const CONTROLS: [&str; 5] = [
    "fixed",
    "increment",
    "decrement",
    "randomize",
    "increment-wrap",
];

/// The value of one box.
pub(super) struct Boxed<'a> {
    pub name: String,
    pub value: &'a Value,
    /// None for a box that the editor adds to a node by itself.
    pub port: Option<&'a Port>,
}

impl Boxed<'_> {
    /// A value of the wrong kind shows that the node has boxes that ComfyUI does not list, so that all are out of step.
    pub(super) fn is_misplaced(&self) -> bool {
        match (self.port.map(|port| &port.entry), self.value) {
            (Some(Entry::Number { .. }), Value::String(text)) => {
                text.trim().parse::<f64>().is_err() && !text.contains(['{', '%'])
            }
            (
                Some(Entry::Number { .. } | Entry::Text | Entry::DynamicText | Entry::Choice(_)),
                value,
            ) => value.is_object(),
            _ => false,
        }
    }
}

/// Values that are left over are ignored, and boxes that the file does not know get their defaults.
pub(super) fn read<'a>(node: &Node<'a>, class: &'a Class) -> Vec<Boxed<'a>> {
    let mut reader = Reader {
        node,
        left: node.values(),
        has_forced: has_values_for_forced_links(node, class),
        boxes: Vec::new(),
    };
    reader.read("", &class.inputs);
    let Reader {
        mut boxes, left, ..
    } = reader;
    let added = |name: String, value| Boxed {
        name,
        value,
        port: None,
    };
    match node.class {
        "CustomCombo" => {
            let names = ["index".to_owned()]
                .into_iter()
                .chain((1..).map(|number| format!("option{number}")));
            boxes.extend(names.zip(left).map(|(name, value)| added(name, value)));
        }
        "Power Lora Loader (rgthree)" => {
            let loras = left.iter().filter(|value| value.get("lora").is_some());
            boxes.extend(
                (1..)
                    .zip(loras)
                    .map(|(number, value)| added(format!("lora_{number}"), value)),
            );
        }
        _ => {}
    }
    boxes
}

/// Whether an old editor has saved a value for each input that takes only a link. The number of values tells.
fn has_values_for_forced_links(node: &Node, class: &Class) -> bool {
    let saved = class
        .inputs
        .iter()
        .filter(|port| port.has_box() || matches!(port.entry, Entry::ForcedLink));
    saved
        .map(|port| 1 + usize::from(port.has_control))
        .sum::<usize>()
        == node.values().len()
}

struct Reader<'r, 'a> {
    node: &'r Node<'a>,
    left: &'a [Value],
    has_forced: bool,
    boxes: Vec<Boxed<'a>>,
}

impl<'a> Reader<'_, 'a> {
    fn read(&mut self, prefix: &str, ports: &'a [Port]) {
        for port in ports {
            if matches!(port.entry, Entry::ForcedLink) && self.has_forced {
                self.take(port);
            }
            if !port.has_box() {
                continue;
            }
            let name = format!("{prefix}{}", port.name);
            let listed = self.take(port);
            let saved = self
                .node
                .named_value(&name)
                .or(listed)
                .filter(|value| !value.is_null());
            let Some(value) = saved.or(port.default.as_ref()) else {
                continue;
            };
            self.boxes.push(Boxed {
                name: name.clone(),
                value,
                port: Some(port),
            });
            self.read(&format!("{name}."), port.children(value));
        }
    }

    /// The next value, and with it any word on how it changes. Node packs add such words to numbers of their choosing.
    fn take(&mut self, port: &Port) -> Option<&'a Value> {
        let value = self.left.split_off_first()?;
        let is_control = match self.left.first() {
            Some(Value::String(word)) if CONTROLS.contains(&word.as_str()) => {
                port.has_control || port.link_type == "INT"
            }
            // The earliest editors had a switch there.
            Some(Value::Bool(_) | Value::Null) => port.has_control,
            _ => false,
        };
        if is_control {
            self.left.split_off_first();
        }
        Some(value)
    }
}
