//! The workflows in the binary, each offered when ComfyUI has its files. What is known of a family is in `workflows/`.

use serde::Deserialize;

use super::{
    checkpoints::{self, Evidence},
    files::{self, Latitude},
};
use crate::workflow::{Graph, Installed, Origin, Sidecar, Workflow};

macro_rules! embed {
    ($ending:literal: $($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../workflows/", $name, $ending)))),*]
    };
}

const GRAPHS: &[(&str, &str)] = embed! { ".json":
    "checkpoint" "checkpoint-edit" "checkpoint-flux" "checkpoint-inpaint" "flux-dev" "flux-kontext" "flux-schnell" "flux2-klein"
    "flux2-klein-base" "flux2-klein-base-edit" "flux2-klein-edit" "qwen-image" "qwen-image-edit"
    "qwen-image-edit-2509" "z-image-turbo"
};
/// The families that rank above ComfyUI's templates, the best first. Speed counts for much, since a chat is waiting.
const MODERN: &[(&str, &str)] = embed! { ".toml":
    "z-image-turbo" "flux2-klein" "qwen-image" "flux2-klein-base" "flux-dev" "flux-dev-checkpoint"
    "qwen-image-edit" "flux2-klein-edit" "qwen-image-edit-2509" "flux2-klein-base-edit" "flux-kontext"
};
/// The families that rank below the templates.
const OLDER: &[(&str, &str)] = embed! { ".toml":
    "flux-schnell" "flux-schnell-checkpoint" "sdxl" "sdxl-vpred" "sdxl-fast" "sd15" "sd15-fast" "sdxl-turbo"
    "sdxl-edit" "sd15-edit" "sdxl-inpaint" "sd15-inpaint"
};
const TESTED: &str = "the embedded workflows are loaded by a test";

#[derive(Deserialize)]
struct Family {
    /// The name of its graph, if that differs from the family's.
    graph: Option<String>,
    /// The families of `models.toml` whose checkpoints it takes.
    #[serde(default)]
    checkpoints: Vec<String>,
    #[serde(flatten)]
    sidecar: Sidecar,
}

pub fn names() -> impl Iterator<Item = &'static str> {
    MODERN.iter().chain(OLDER).map(|(name, _)| *name)
}

pub(super) fn is_preferred_to_templates(name: &str) -> bool {
    MODERN.iter().any(|(modern, _)| *modern == name)
}

/// The built-in workflows that this ComfyUI can run, the best first. The checkpoints in `taken` are left alone.
pub(super) fn available(installed: &Installed, taken: &[&str]) -> Vec<Workflow> {
    let known = installed
        .checkpoints()
        .iter()
        .filter(|checkpoint| !taken.contains(&checkpoint.as_str()));
    let mut known: Vec<_> = known
        .filter_map(|name| Some((name, checkpoints::family_of(name, installed)?)))
        .collect();
    known.sort_by_key(|(_, (_, evidence))| *evidence);
    let build = |&(name, family): &(&str, &str)| {
        let family: Family = toml::from_str(family).expect(TESTED);
        let graph_name = family.graph.as_deref().unwrap_or(name);
        let (_, graph) = GRAPHS
            .iter()
            .find(|(graph, _)| *graph == graph_name)
            .expect(TESTED);
        let graph = files::adapt(
            &Graph::parse(graph).expect(TESTED),
            installed,
            Latitude::Family,
        )
        .ok()?;
        let mut workflow = Workflow::new(name, graph, &family.sidecar.parameters)
            .expect(TESTED)
            .with(&family.sidecar)
            .with_choices(installed);
        workflow.origin = Origin::BuiltIn;
        let members = || {
            known
                .iter()
                .filter(|(_, (its, _))| family.checkpoints.iter().any(|wanted| wanted == its))
        };
        workflow.limit_models(members().map(|(name, _)| name.to_string()).collect());
        workflow.warnings.extend(guesses(
            members().map(|(name, (_, evidence))| (name.as_str(), *evidence)),
        ));
        if workflow.flaws(installed).is_empty() {
            Some(workflow)
        } else {
            None
        }
    };
    MODERN.iter().chain(OLDER).filter_map(build).collect()
}

/// What the user is told of the checkpoints whose family was guessed.
fn guesses<'c>(members: impl Iterator<Item = (&'c str, Evidence)>) -> Option<String> {
    const MOST_NAMED: usize = 3;
    let guessed: Vec<_> = members
        .filter(|(_, evidence)| *evidence != Evidence::NameOrMetadata)
        .collect();
    let ground = match guessed.first()?.1 {
        Evidence::Size => " from the file's size",
        _ => "",
    };
    let mut names = guessed
        .iter()
        .take(MOST_NAMED)
        .map(|(name, _)| *name)
        .collect::<Vec<_>>()
        .join(", ");
    if guessed.len() > MOST_NAMED {
        names += &format!(" and {} more", guessed.len() - MOST_NAMED);
    }
    Some(format!(
        "the family of {names} is a guess{ground}; a subfolder called SDXL or SD1.5 settles it"
    ))
}
