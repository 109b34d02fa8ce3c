//! The workflows that need no setup: those in the binary, and ComfyUI's own templates for any other model.

pub mod bases;
pub mod builtin;
mod checkpoints;
mod files;
mod patterns;
pub mod templates;

use super::{Installed, Origin, Param, Workflow};

/// What can be offered for the models that a ComfyUI has.
#[derive(Clone, Default)]
pub struct Ours {
    /// The best model first.
    pub workflows: Vec<Workflow>,
    /// Why a model that is installed has no workflow.
    pub notes: Vec<String>,
}

impl Ours {
    /// The built-in workflows that can run, and the templates for the models that they leave.
    pub fn new(installed: &Installed, found: templates::Found) -> Self {
        let taken: Vec<&str> = found
            .workflows
            .iter()
            .filter_map(|workflow| workflow.default_model())
            .collect();
        let mut workflows = builtin::available(installed, &taken);
        // A template's model is newer than any of ours, but only ours are known to be good.
        let place = workflows
            .partition_point(|workflow| builtin::is_preferred_to_templates(&workflow.name));
        workflows.splice(place..place, found.workflows);
        Self {
            workflows,
            notes: found.notes,
        }
    }
}

impl Workflow {
    /// Whether it is on offer without the user's doing.
    pub fn is_ours(&self) -> bool {
        matches!(self.origin, Origin::BuiltIn | Origin::Template(_))
    }

    /// The checkpoints that it can be given, or else the one model that it has.
    pub fn models(&self) -> impl Iterator<Item = &str> {
        let own = if self.uses(Param::Model) {
            None
        } else {
            self.main_model()
        };
        self.choices(Param::Model)
            .iter()
            .map(String::as_str)
            .chain(own)
    }

    /// The checkpoint or diffusion model that a drawing uses by default.
    pub fn main_model(&self) -> Option<&str> {
        if self.uses(Param::Model) {
            return self.default_model();
        }
        files::main_models(&self.graph).next()
    }
}
