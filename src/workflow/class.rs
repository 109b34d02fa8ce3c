//! What ComfyUI says of one kind of node in `/object_info`.

use serde::Deserialize;
use serde_json::Value;

use super::{graph::SEED_INPUTS, plain};

/// A kind of node.
#[derive(Debug, Default)]
pub struct Class {
    /// The required ones first, each group in the order in which the editor saves their values.
    pub inputs: Vec<Port>,
    /// The type of each output.
    pub outputs: Vec<String>,
    /// ComfyUI runs these nodes, and whatever they depend on.
    pub is_output: bool,
    /// It calls a service that charges for it.
    pub is_paid: bool,
}

/// One input of a class.
#[derive(Debug)]
pub struct Port {
    pub name: String,
    pub is_required: bool,
    /// The type that a link to it must have, such as `IMAGE` or `INT,FLOAT`. Empty for a list of choices.
    pub link_type: String,
    pub entry: Entry,
    /// What the editor shows in a new node.
    pub default: Option<Value>,
    /// The editor saves a word such as "randomize" after this input's value.
    pub has_control: bool,
}

/// How an input gets its value in the editor.
#[derive(Debug)]
pub enum Entry {
    /// Only from a link.
    Link,
    /// Only from a link, though it has the type of a box. Old editors saved a value for it.
    ForcedLink,
    /// From any number of links, named `input.one`, `input.two` and so on. It needs this many.
    Links(usize),
    Number {
        least: f64,
        most: f64,
    },
    Switch,
    Text,
    /// Text in which the editor resolves `{this|that}` and removes comments.
    DynamicText,
    Choice(Vec<String>),
    /// A choice whose every option brings further inputs, named `input.child`.
    Branches(Vec<(String, Vec<Port>)>),
    /// A colour, a curve or the like.
    Other,
}

/// The types that have a box in the editor, beside numbers, switches, texts and choices.
const OTHER_BOXES: [&str; 4] = ["COLOR", "CURVE", "BOUNDING_BOX", "IMAGECOMPARE"];

/// One class in `/object_info`. Node packs write almost anything here, so no field is refused for its type.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Described {
    input: Value,
    output: Value,
    output_node: Value,
    api_node: Value,
}

impl Class {
    /// A description that cannot be read gives a class with no inputs.
    pub(super) fn parse(description: &str) -> Self {
        let described: Described = serde_json::from_str(description).unwrap_or_default();
        let outputs = described.output.as_array().into_iter().flatten();
        Self {
            inputs: ports(&described.input),
            outputs: outputs
                .map(|output| output.as_str().unwrap_or_default().to_owned())
                .collect(),
            is_output: described.output_node == true,
            is_paid: described.api_node == true,
        }
    }

    pub fn input(&self, name: &str) -> Option<&Port> {
        self.inputs.iter().find(|port| port.name == name)
    }
}

fn ports(groups: &Value) -> Vec<Port> {
    let mut ports = Vec::new();
    for group in ["required", "optional"] {
        for (name, spec) in groups[group].as_object().into_iter().flatten() {
            ports.push(Port {
                is_required: group == "required",
                ..Port::optional(name, spec)
            });
        }
    }
    ports
}

impl Port {
    /// `spec` is a type or a list of choices, and then perhaps options.
    fn optional(name: &str, spec: &Value) -> Self {
        let options = &spec[1];
        let link_type = spec[0].as_str().unwrap_or_default();
        let box_type = options["widgetType"].as_str().unwrap_or(link_type);
        // Lists come as `[[...]]` and as `["COMBO", {"options": [...]}]`, both on one server.
        let list = spec[0].as_array().or(options["options"].as_array());
        let list = list.map_or(&[][..], Vec::as_slice);
        let entry = match Entry::of(box_type, list, options) {
            Entry::Link => Entry::Link,
            _ if options["forceInput"] == true => Entry::ForcedLink,
            entry => entry,
        };
        let has_control = match &options["control_after_generate"] {
            Value::Null => box_type == "INT" && SEED_INPUTS.contains(&name),
            control => *control != false,
        };
        let unset = match &entry {
            Entry::Number { least, .. } => Some((least.max(0.0) as u64).into()),
            Entry::Switch => Some(false.into()),
            Entry::Text | Entry::DynamicText => Some("".into()),
            Entry::Choice(_) => list.first().cloned(),
            Entry::Branches(branches) => branches.first().map(|(key, _)| key.as_str().into()),
            _ => None,
        };
        Self {
            name: name.into(),
            is_required: false,
            link_type: link_type.into(),
            default: options
                .get("default")
                .filter(|default| !default.is_null())
                .cloned()
                .or(unset),
            entry,
            has_control,
        }
    }

    /// Whether the editor shows a box for it, and so saves a value.
    pub fn has_box(&self) -> bool {
        !matches!(
            self.entry,
            Entry::Link | Entry::ForcedLink | Entry::Links(_)
        )
    }

    /// The further inputs that choosing `value` brings.
    pub fn children(&self, value: &Value) -> &[Port] {
        let Entry::Branches(branches) = &self.entry else {
            return &[];
        };
        let chosen = branches.iter().find(|(key, _)| value == key);
        chosen.map_or(&[], |(_, children)| children)
    }
}

impl Entry {
    fn of(box_type: &str, list: &[Value], options: &Value) -> Self {
        match box_type {
            "INT" | "FLOAT" => Self::Number {
                least: options["min"].as_f64().unwrap_or(f64::MIN),
                most: options["max"].as_f64().unwrap_or(f64::MAX),
            },
            "BOOLEAN" => Self::Switch,
            "STRING" if options["dynamicPrompts"] == true => Self::DynamicText,
            "STRING" => Self::Text,
            "" | "COMBO" => Self::Choice(list.iter().map(plain).collect()),
            "COMFY_DYNAMICCOMBO_V3" => {
                let branch = |option: &Value| (plain(&option["key"]), ports(&option["inputs"]));
                Self::Branches(list.iter().map(branch).collect())
            }
            "COMFY_AUTOGROW_V3" => {
                Self::Links(options["template"]["min"].as_u64().unwrap_or(0) as usize)
            }
            other if OTHER_BOXES.contains(&other) => Self::Other,
            _ => Self::Link,
        }
    }
}

/// Whether an output of one type may feed an input of another. Each may list several, or stand for any.
pub(super) fn types_fit(given: &str, wanted: &str) -> bool {
    let is_any = |name: &str| matches!(name, "" | "*" | "COMBO" | "COMFY_MATCHTYPE_V3");
    let is_wanted = |name: &str| {
        wanted
            .split(',')
            .any(|other| other.trim().eq_ignore_ascii_case(name.trim()))
    };
    is_any(given) || is_any(wanted) || given.split(',').any(is_wanted)
}
