//! Workflows: ComfyUI graphs with placeholders, and their defaults.

pub mod builtin;
mod class;
pub mod editor;
mod fill;
pub mod folder;
mod graph;
pub mod import;
mod installed;
mod validate;

use std::{collections::BTreeSet, num::NonZeroU32};

pub use fill::{Param, Values, plain};
pub use graph::{Graph, MAX_BYTES};
pub use installed::{Architecture, Installed};
use serde::Deserialize;
pub use validate::Flaw;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not valid JSON: {}", with_hint(.0))]
    Json(#[from] serde_json::Error),
    #[error(
        "this is ComfyUI's editor format; in ComfyUI choose File > Export (API), and run \"drawthru import\" on that \
         file"
    )]
    UiFormat,
    #[error("there are no ComfyUI nodes in it; in ComfyUI choose File > Export (API)")]
    NoNodes,
    #[error(
        "node {0} has no class_type; install the custom node that ComfyUI shows as missing, and export again"
    )]
    NoClass(String),
    #[error(
        "node {node}, input {input}: unknown placeholder {{{{{name}}}}}; use one of {}",
        known()
    )]
    UnknownPlaceholder {
        node: String,
        input: String,
        name: String,
    },
    #[error(
        "no {{{{prompt}}}}; put it where the picture's description goes, or run \"drawthru import\" on the file"
    )]
    NoPrompt,
}

fn known() -> String {
    Param::ALL.map(Param::name).join(", ")
}

fn with_hint(error: &serde_json::Error) -> String {
    error.to_string().replace(
        "key must be a string",
        "a key or a placeholder needs quotes",
    )
}

/// A workflow's `NAME.toml`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sidecar {
    pub description: String,
    pub size_step: NonZeroU32,
    pub defaults: Defaults,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Defaults {
    pub negative: String,
    pub width: u32,
    pub height: u32,
    pub steps: u32,
    pub cfg: f64,
    pub sampler: String,
    pub scheduler: String,
    pub denoise: f64,
    pub model: Option<String>,
}

impl Default for Sidecar {
    fn default() -> Self {
        let size_step = NonZeroU32::new(16).expect("16 is not 0");
        Self {
            description: String::new(),
            size_step,
            defaults: Defaults::default(),
        }
    }
}

impl Default for Defaults {
    fn default() -> Self {
        Self {
            negative: String::new(),
            width: 1024,
            height: 1024,
            steps: 20,
            cfg: 7.0,
            sampler: "euler".into(),
            scheduler: "normal".into(),
            denoise: 1.0,
            model: None,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Workflow {
    pub name: String,
    pub description: String,
    pub size_step: u32,
    pub defaults: Defaults,
    pub graph: Graph,
    params: BTreeSet<Param>,
    /// What `model`, `sampler` and `scheduler` may be, as far as ComfyUI has told.
    choices: Vec<(Param, Vec<String>)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// Makes a new picture.
    Draw,
    /// Changes one.
    Edit,
}

impl Workflow {
    /// Checks a graph's placeholders, and pairs it with its settings.
    pub fn new(name: &str, graph: Graph, sidecar: Sidecar) -> Result<Self, Error> {
        let mut params = BTreeSet::new();
        for input in graph.inputs() {
            for name in fill::placeholders(input.value) {
                let unknown = || Error::UnknownPlaceholder {
                    node: input.node.into(),
                    input: input.name.into(),
                    name: name.into(),
                };
                params.insert(Param::named(name).ok_or_else(unknown)?);
            }
        }
        if !params.contains(&Param::Prompt) {
            return Err(Error::NoPrompt);
        }
        let Sidecar {
            description,
            size_step,
            defaults,
        } = sidecar;
        Ok(Self {
            name: name.into(),
            description,
            size_step: size_step.get(),
            defaults,
            graph,
            params,
            choices: Vec::new(),
        })
    }

    /// Whether the graph has this placeholder.
    pub fn uses(&self, param: Param) -> bool {
        self.params.contains(&param)
    }

    pub fn purpose(&self) -> Purpose {
        if self.uses(Param::Image) {
            Purpose::Edit
        } else {
            Purpose::Draw
        }
    }

    /// What ComfyUI has for a placeholder; nothing while that is not known.
    pub fn choices(&self, param: Param) -> &[String] {
        self.choices
            .iter()
            .find(|(chosen, _)| *chosen == param)
            .map_or(&[], |(_, choices)| choices)
    }

    pub fn default_model(&self) -> Option<&str> {
        self.defaults
            .model
            .as_ref()
            .or(self.choices(Param::Model).first())
            .map(String::as_str)
    }

    /// Notes what ComfyUI accepts in the inputs that hold a placeholder.
    pub fn with_choices(mut self, installed: &Installed) -> Self {
        for param in [Param::Model, Param::Sampler, Param::Scheduler] {
            let holds = |input: &graph::Input| {
                fill::placeholders(input.value)
                    .iter()
                    .any(|name| Param::named(name) == Some(param))
            };
            let choices = self
                .graph
                .inputs()
                .filter(holds)
                .find_map(|input| installed.choices(input.class, input.name));
            self.choices
                .extend(choices.map(|choices| (param, choices.to_vec())));
        }
        self
    }

    /// The node whose seed never changes, so that the same prompt always gives the same picture.
    pub fn fixed_seed(&self) -> Option<&str> {
        if self.uses(Param::Seed) {
            return None;
        }
        let fixed = self
            .graph
            .inputs()
            .find(|input| ["seed", "noise_seed"].contains(&input.name))?;
        Some(fixed.node)
    }

    /// What would make ComfyUI refuse a drawing with the defaults.
    pub fn flaws(&self, installed: &Installed) -> Vec<Flaw> {
        let defaults = &self.defaults;
        let values = Values::from([
            (Param::Width, defaults.width.into()),
            (Param::Height, defaults.height.into()),
            (Param::Steps, defaults.steps.into()),
            (Param::Cfg, defaults.cfg.into()),
            (Param::Sampler, defaults.sampler.as_str().into()),
            (Param::Scheduler, defaults.scheduler.as_str().into()),
            (Param::Denoise, defaults.denoise.into()),
            (
                Param::Model,
                self.default_model().unwrap_or("any model").into(),
            ),
        ]);
        validate::flaws(&self.fill(&values), installed)
    }

    /// The graph with a value in each placeholder.
    pub fn fill(&self, values: &Values) -> Graph {
        let mut graph = self.graph.clone();
        graph
            .values_mut()
            .for_each(|value| fill::fill(value, values));
        graph
    }
}
