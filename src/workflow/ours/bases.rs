//! Whether a LoRA was made for a model. ComfyUI silently loads one that was made for another, and it has no effect.

use serde_json::Value;

use super::{
    checkpoints::{self, Evidence},
    patterns::PATTERNS,
};
use crate::workflow::Installed;

fn base_named(label: &str) -> Option<&'static str> {
    let label = PATTERNS.normalize(label);
    let base = PATTERNS
        .bases
        .iter()
        .find(|base| base.rank(&label).is_some())?;
    Some(&base.family)
}

/// The base model that a LoRA's metadata names, if that is one we know.
pub fn of_lora(metadata: &Value) -> Option<&'static str> {
    ["modelspec.architecture", "ss_base_model_version"]
        .iter()
        .find_map(|key| base_named(metadata[key].as_str()?))
}

/// The base model that a checkpoint or a diffusion model comes from, if there is any sign of it.
pub fn of_model(file: &str, installed: &Installed) -> Option<&'static str> {
    let as_checkpoint = installed
        .details
        .get(file)
        .and_then(|_| checkpoints::family_of(file, installed));
    match as_checkpoint {
        Some((_, Evidence::Nothing)) => None,
        Some((family, _)) => base_named(family).or_else(|| base_named(file)),
        None => base_named(file),
    }
}
