//! The workflows in the binary, each offered when ComfyUI has its files. What is known of a family is in `workflows/`.

use std::collections::HashMap;

use serde::Deserialize;

use super::{Architecture, Graph, Installed, Param, Sidecar, Workflow};

macro_rules! embed {
    ($ending:literal: $($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../workflows/", $name, $ending)))),*]
    };
}

const GRAPHS: &[(&str, &str)] = embed! { ".json":
    "checkpoint" "checkpoint-edit" "checkpoint-flux" "flux-dev" "flux-kontext" "flux-schnell" "flux2-klein"
    "flux2-klein-base" "flux2-klein-base-edit" "flux2-klein-edit" "qwen-image" "qwen-image-edit"
    "qwen-image-edit-2509" "z-image-turbo"
};
const FAMILIES: &[(&str, &str)] = embed! { ".toml":
    "flux-dev" "flux-dev-checkpoint" "flux-kontext" "flux-schnell" "flux-schnell-checkpoint" "flux2-klein"
    "flux2-klein-base" "flux2-klein-base-edit" "flux2-klein-edit" "qwen-image" "qwen-image-edit"
    "qwen-image-edit-2509" "sd15" "sd15-edit" "sd15-fast" "sdxl" "sdxl-edit" "sdxl-fast" "sdxl-turbo"
    "z-image-turbo"
};
const MODELS: &str = include_str!("../../workflows/models.toml");

#[derive(Deserialize)]
struct Family {
    /// Where it is not the one of the family's own name.
    graph: Option<String>,
    checkpoints: Option<String>,
    #[serde(flatten)]
    sidecar: Sidecar,
}

#[derive(Deserialize)]
struct Models {
    not_xl: Vec<String>,
    quantised: Vec<String>,
    checkpoints: Vec<Pattern>,
    files: HashMap<String, Pattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pattern {
    family: String,
    like: Vec<String>,
    also: Vec<String>,
    unlike: Vec<String>,
}

impl Pattern {
    /// How well `name` fits, where 0 is best.
    fn rank(&self, name: &str) -> Option<usize> {
        let has = |part: &String| name.contains(part);
        let fits =
            (self.also.is_empty() || self.also.iter().any(has)) && !self.unlike.iter().any(has);
        if fits {
            self.like.iter().position(has)
        } else {
            None
        }
    }
}

impl Models {
    /// A name as the patterns see it.
    fn plain(&self, name: &str) -> String {
        let name = format!(
            "/{}",
            name.to_lowercase()
                .replace('\\', "/")
                .replace(['-', '_', '.', ' '], "")
        );
        self.not_xl.iter().fold(name, |name, word| {
            name.replace(word, &word.replace("xl", "x l"))
        })
    }

    fn family_of(&self, checkpoint: &str, installed: &Installed) -> Option<&str> {
        let (architecture, patterns) = match installed.architectures.get(checkpoint) {
            Some(Architecture::Named(name)) => (name.as_str(), &self.checkpoints[..]),
            // The last pattern takes whatever is left, which is a fair guess only when the metadata had its say.
            Some(Architecture::Unread) => ("", self.checkpoints.split_last()?.1),
            Some(Architecture::Unnamed) | None => ("", &self.checkpoints[..]),
        };
        let label = self.plain(&format!("{architecture}/{checkpoint}"));
        let fitting = patterns
            .iter()
            .find(|pattern| pattern.rank(&label).is_some())?;
        Some(&fitting.family)
    }

    /// The graph with the user's own files in it, unless one is missing.
    fn adapt(&self, graph: &Graph, installed: &Installed) -> Option<Graph> {
        let mut adapted = graph.clone();
        for input in graph.inputs() {
            let Some(pattern) = input.value.as_str().and_then(|file| self.files.get(file)) else {
                continue;
            };
            let files = installed.choices(input.class, input.name)?.iter();
            let rank = |file: &str| {
                let name = self.plain(file.rsplit(['/', '\\']).next()?);
                let is_quantised = self.quantised.iter().any(|sign| name.contains(sign));
                if is_quantised {
                    None
                } else {
                    pattern.rank(&name)
                }
            };
            let (_, best) = files.filter_map(|file| Some((rank(file)?, file))).min()?;
            adapted.set(input.node, input.name, best.as_str().into());
        }
        Some(adapted)
    }
}

pub fn names() -> impl Iterator<Item = &'static str> {
    FAMILIES.iter().map(|(name, _)| *name)
}

/// The built-in workflows that this ComfyUI can run.
pub fn available(installed: &Installed) -> Vec<Workflow> {
    const TESTED: &str = "the embedded workflows are loaded by a test";
    let models: Models = toml::from_str(MODELS).expect(TESTED);
    let build = |&(name, family): &(&str, &str)| {
        let family: Family = toml::from_str(family).expect(TESTED);
        let (_, graph) = GRAPHS
            .iter()
            .find(|(graph, _)| *graph == family.graph.as_deref().unwrap_or(name))
            .expect(TESTED);
        let graph = models.adapt(&Graph::parse(graph).expect(TESTED), installed)?;
        let mut workflow = Workflow::new(name, graph, family.sidecar)
            .expect(TESTED)
            .with_choices(installed);
        for (_, checkpoints) in workflow
            .choices
            .iter_mut()
            .filter(|(param, _)| *param == Param::Model)
        {
            checkpoints.retain(|checkpoint| {
                models.family_of(checkpoint, installed) == family.checkpoints.as_deref()
            });
        }
        if workflow.flaws(installed).is_empty() {
            Some(workflow)
        } else {
            None
        }
    };
    FAMILIES.iter().filter_map(build).collect()
}
