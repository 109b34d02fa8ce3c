//! Which family a checkpoint belongs to. ComfyUI tells nothing of the tensors, so its name, metadata and size must do.

use super::patterns::PATTERNS;
use crate::workflow::{Architecture, Installed};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Evidence {
    NameOrMetadata,
    /// A guess from the file's size.
    Size,
    /// A guess that was made without even the size.
    Nothing,
}

/// The family, as `workflows/models.toml` calls it. None when nothing may be guessed.
pub(super) fn family_of(
    checkpoint: &str,
    installed: &Installed,
) -> Option<(&'static str, Evidence)> {
    let by_name = |folder: &str| {
        let label = PATTERNS.normalize(&format!("{folder}/{checkpoint}"));
        let fitting = PATTERNS
            .checkpoints
            .iter()
            .find(|pattern| pattern.rank(&label).is_some());
        fitting.map(|pattern| pattern.family.as_str())
    };
    let details = installed.details.get(checkpoint);
    let architecture = match details.map(|details| &details.architecture) {
        Some(Architecture::Named(name)) => name,
        // Metadata that could not be read may name any architecture, so nothing is guessed from the size.
        Some(Architecture::Unread) => return Some((by_name("")?, Evidence::NameOrMetadata)),
        Some(Architecture::Unnamed) | None => "",
    };
    if let Some(family) = by_name(architecture) {
        return Some((family, Evidence::NameOrMetadata));
    }
    let (gigabytes, evidence) = match details.and_then(|details| details.size) {
        Some(bytes) => (bytes as f64 / 1e9, Evidence::Size),
        None => (0.0, Evidence::Nothing),
    };
    let size = PATTERNS
        .sizes
        .iter()
        .find(|size| gigabytes < size.below_gb)?;
    Some((by_name(&size.folder)?, evidence))
}
