//! Workflows: ComfyUI graphs with placeholders, and their defaults.

mod class;
pub mod editor;
mod fill;
pub mod folder;
mod graph;
pub mod import;
mod installed;
pub mod lora;
pub mod ours;
pub mod parameter;
mod sidecar;
pub mod slots;
mod validate;

use std::collections::BTreeSet;

pub use fill::{OwnValues, Param, Values, around_prompt, plain};
pub use graph::{Graph, MAX_BYTES, texts_in};
pub use installed::{Architecture, Checkpoint, Installed};
pub use lora::Lora;
pub use parameter::Parameters;
pub use sidecar::{Defaults, Sidecar};
pub use validate::Flaw;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not valid JSON: {}", with_hint(.0))]
    Json(#[from] serde_json::Error),
    #[error("there are no ComfyUI nodes in it; in ComfyUI choose File > Export")]
    NoNodes,
    #[error(
        "node {0} has no class_type; install the custom node that ComfyUI shows as missing, and export again"
    )]
    NoClass(String),
    #[error(
        "node {node}, input {input}: unknown placeholder {{{{{name}}}}}; use one of {}, or declare it under [parameters] in the TOML",
        known_placeholders()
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

fn known_placeholders() -> String {
    Param::ALL.map(Param::name).join(", ")
}

fn with_hint(error: &serde_json::Error) -> String {
    error.to_string().replace(
        "key must be a string",
        "a key or a placeholder needs quotes",
    )
}

/// A graph whose placeholders are all known, with a default for each.
#[derive(Clone, Debug)]
pub struct Workflow {
    pub name: String,
    pub description: String,
    pub size_step: u32,
    pub defaults: Defaults,
    pub graph: Graph,
    pub origin: Origin,
    /// Where we have put each placeholder. Empty if the graph came with its own.
    pub traced: Vec<String>,
    /// What the user should look at.
    pub warnings: Vec<String>,
    /// The parameters that the user has declared, and that the graph has a placeholder for.
    pub parameters: Parameters,
    params: BTreeSet<Param>,
    /// It cannot run on one picture alone, as a face swap cannot. False until ComfyUI's classes are known.
    needs_second_picture: bool,
    /// What `model`, `sampler` and `scheduler` may be, as far as ComfyUI has told.
    choices: Vec<(Param, Vec<String>)>,
}

/// Where a workflow comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Folder,
    /// Saved in ComfyUI's page, as `drawthru/NAME`.
    Saved,
    BuiltIn,
    /// ComfyUI's template of this name.
    Template(String),
}

impl std::fmt::Display for Origin {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Folder => f.write_str("from the workflows folder"),
            Self::Saved => f.write_str("saved in ComfyUI"),
            Self::BuiltIn => f.write_str("built in"),
            Self::Template(name) => write!(f, "from ComfyUI's template {name}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    /// Makes a new picture.
    Draw,
    /// Changes one.
    Edit,
}

/// Which orders a workflow can be the default for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Draw,
    Edit,
    /// It draws anew, with the picture as a reference or for its outlines. It edits only if nothing else can.
    Guided,
    MaskedEdit,
    /// An edit that must be asked for by name, such as an upscaler.
    Special,
}

impl Kind {
    /// What a workflow of this kind does, for a person.
    pub fn verb(self) -> &'static str {
        match self {
            Self::Draw => "draws",
            Self::Edit | Self::Special => "edits",
            Self::Guided => "draws after a picture",
            Self::MaskedEdit => "edits with a mask",
        }
    }
}

impl Workflow {
    /// Checks a graph's placeholders, each of which must be ours or one of `declared`.
    pub fn new(name: &str, graph: Graph, declared: &Parameters) -> Result<Self, Error> {
        let mut params = BTreeSet::new();
        let mut parameters = Parameters::new();
        for input in graph.inputs() {
            for name in fill::placeholders(input.value) {
                if let Some(param) = Param::named(name) {
                    params.insert(param);
                } else if let Some((name, parameter)) = declared.get_key_value(&name.to_lowercase())
                {
                    parameters.insert(name.clone(), parameter.clone());
                } else {
                    return Err(Error::UnknownPlaceholder {
                        node: input.node.into(),
                        input: input.name.into(),
                        name: name.into(),
                    });
                }
            }
        }
        // An upscaler needs no words.
        if !params.contains(&Param::Prompt) && !params.contains(&Param::Image) {
            return Err(Error::NoPrompt);
        }
        let unused = declared
            .keys()
            .filter(|name| !parameters.contains_key(*name));
        let warnings = unused
            .map(|name| {
                format!("the parameter {name} has no effect, since the graph has no {{{{{name}}}}}")
            })
            .collect();
        Ok(Self {
            name: name.into(),
            description: String::new(),
            size_step: 16,
            defaults: Defaults::default(),
            graph,
            origin: Origin::Folder,
            traced: Vec::new(),
            warnings,
            parameters,
            params,
            needs_second_picture: false,
            choices: Vec::new(),
        })
    }

    /// Whether this is its name, in any letter case.
    pub fn is_named(&self, name: &str) -> bool {
        self.name.to_lowercase() == name.trim().to_lowercase()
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

    /// The slots for pictures, in the order in which they are filled.
    pub fn slots(&self) -> impl Iterator<Item = Param> {
        Param::IMAGES.into_iter().filter(|slot| self.uses(*slot))
    }

    pub fn kind(&self) -> Kind {
        match self.purpose() {
            Purpose::Draw => Kind::Draw,
            Purpose::Edit if self.uses(Param::Mask) => Kind::MaskedEdit,
            Purpose::Edit if !self.uses(Param::Prompt) || self.repaints_transparency() => {
                Kind::Special
            }
            Purpose::Edit if self.needs_second_picture => Kind::Special,
            Purpose::Edit if self.is_guided() && !self.paints_over_source() => Kind::Guided,
            Purpose::Edit => Kind::Edit,
        }
    }

    /// Whether the source's own transparency is its mask, so that an ordinary picture would come back unchanged.
    fn repaints_transparency(&self) -> bool {
        let loads_source = |node| {
            let file = self.graph.input(node, "image");
            file.is_some_and(|file| fill::has_placeholder(file, Param::Image))
        };
        let mut links = self
            .graph
            .inputs()
            .filter_map(|input| graph::link(input.value));
        links.any(|(node, output)| output == 1 && loads_source(node))
    }

    /// Whether an edit's prompt says what to change. The others paint a description over the source, or after its
    /// outlines.
    pub fn follows_instructions(&self) -> bool {
        let repaints = |input: graph::Input| {
            input.name == "denoise" && input.value.as_f64().is_some_and(|denoise| denoise < 1.0)
        };
        let lowers_denoise = self.uses(Param::Denoise) && self.defaults.denoise < 1.0;
        !(lowers_denoise || self.graph.inputs().any(repaints) || self.is_guided())
    }

    /// Whether a ControlNet, an adapter or the like steers the drawing.
    fn is_guided(&self) -> bool {
        const SIGNS: [&str; 7] = [
            "controlnet",
            "ipadapter",
            "stylemodel",
            "unclip",
            "instantid",
            "pulid",
            "photomaker",
        ];
        let mut classes = self
            .graph
            .nodes()
            .map(|node| self.graph.class(node).to_lowercase());
        classes.any(|class| SIGNS.iter().any(|sign| class.contains(sign)))
    }

    /// Whether a pass begins with the source's own latent.
    fn paints_over_source(&self) -> bool {
        let latents = self
            .graph
            .nodes()
            .filter_map(|node| self.graph.source(node, "latent_image"));
        self.graph
            .ancestors(latents)
            .iter()
            .any(|node| self.graph.input(node, "pixels").is_some())
    }

    /// The largest number in a placeholder such as `{{width*1.5}}`, and at least 1.
    pub fn largest_factor(&self) -> f64 {
        self.graph
            .inputs()
            .filter_map(|input| fill::factor(input.value))
            .fold(1.0, f64::max)
    }

    /// What ComfyUI has for a placeholder; nothing while that is not known.
    pub fn choices(&self, param: Param) -> &[String] {
        self.choices
            .iter()
            .find(|(chosen, _)| *chosen == param)
            .map_or(&[], |(_, choices)| choices)
    }

    /// What fills `{{model}}` when an order names none.
    pub fn default_model(&self) -> Option<&str> {
        self.defaults
            .model
            .as_ref()
            .or(self.choices(Param::Model).first())
            .map(String::as_str)
    }

    /// The default of each of its own parameters.
    pub fn own_defaults(&self) -> OwnValues {
        self.parameters
            .iter()
            .map(|(name, parameter)| (name.clone(), parameter.default.clone()))
            .collect()
    }

    /// Notes what ComfyUI accepts in the inputs that hold a placeholder, and which of them it can do without.
    pub fn with_choices(mut self, installed: &Installed) -> Self {
        let further: Vec<Param> = self.slots().skip(1).collect();
        self.needs_second_picture = further
            .into_iter()
            .rev()
            .try_fold(self.graph.clone(), |graph, slot| {
                slots::without(graph, slot, installed)
            })
            .is_none();
        for param in [Param::Model, Param::Sampler, Param::Scheduler] {
            let choices = self
                .graph
                .inputs()
                .filter(|input| fill::has_placeholder(input.value, param))
                .find_map(|input| installed.choices(input.class, input.name));
            self.choices
                .extend(choices.map(|choices| (param, choices.to_vec())));
        }
        self
    }

    /// Allows only these checkpoints, of which the first is the default.
    fn limit_models(&mut self, models: Vec<String>) {
        self.choices.retain(|(param, _)| *param != Param::Model);
        self.choices.push((Param::Model, models));
    }

    /// The node whose seed never changes, so that the same prompt always gives the same picture.
    pub fn fixed_seed(&self) -> Option<&str> {
        if self.uses(Param::Seed) {
            return None;
        }
        let fixed = self
            .graph
            .inputs()
            .find(|input| graph::SEED_INPUTS.contains(&input.name))?;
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
        validate::flaws(
            &self.graph.clone().filled(&values, &self.own_defaults()),
            installed,
        )
    }
}
