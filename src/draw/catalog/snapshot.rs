//! Which of all the known workflows are on offer, and in what order.

use std::{collections::HashMap, sync::Arc};

use super::Known;
use crate::{
    config,
    draw::tool::{self, Tool},
    workflow::{Installed, Origin, Purpose, Sidecar, Workflow},
};

/// What is on offer at one moment. A request keeps the one that it began with.
pub struct CatalogSnapshot {
    /// For each purpose the default comes first.
    pub workflows: Vec<Workflow>,
    pub tools: Vec<Tool>,
    /// Why files of the user's could not be loaded.
    pub faults: Vec<String>,
    /// What is not on offer though the user may expect it, and why.
    pub notes: Vec<String>,
    pub installed: Option<Arc<Installed>>,
}

impl CatalogSnapshot {
    /// The workflow of this name, in any letter case.
    pub fn named(&self, name: &str) -> Option<&Workflow> {
        self.workflows
            .iter()
            .find(|workflow| is_named(workflow, name))
    }

    /// The default comes first.
    pub fn for_purpose(&self, purpose: Purpose) -> impl Iterator<Item = &Workflow> + Clone {
        self.workflows
            .iter()
            .filter(move |workflow| workflow.purpose() == purpose)
    }

    /// Why no workflow has this purpose, with the remedy.
    pub fn why_none(&self, purpose: Purpose) -> String {
        if let Some(fault) = self.faults.first() {
            return fault.clone();
        }
        if purpose == Purpose::Edit {
            return "none has an {{image}}, so a picture can be drawn anew but not edited".into();
        }
        let mut why = "ComfyUI has no model that drawthru can use by itself. Add a checkpoint, or save a workflow in ComfyUI \
                       as drawthru/NAME".to_owned();
        if self
            .installed
            .as_ref()
            .is_some_and(|installed| !installed.has_gguf())
        {
            why += ". GGUF files need ComfyUI-GGUF, which is not installed";
        }
        self.notes
            .iter()
            .take(2)
            .fold(why, |why, note| format!("{why}. {note}"))
    }

    pub fn has_saved(&self) -> bool {
        self.workflows
            .iter()
            .any(|workflow| workflow.origin == Origin::Saved)
    }
}

fn is_named(workflow: &Workflow, name: &str) -> bool {
    workflow.name.to_lowercase() == name.trim().to_lowercase()
}

/// Whether the workflow does all that can be expected of its purpose.
fn is_general(workflow: &Workflow) -> bool {
    !workflow.needs_mask()
}

/// Sorts the defaults to the front. Among equals the order stays.
fn precedence(workflow: &Workflow, config: &config::Draw) -> [bool; 6] {
    let is = |name: &Option<String>, suffix| {
        name.as_ref()
            .is_some_and(|name| is_named(workflow, &format!("{name}{suffix}")))
    };
    let is_edit = workflow.purpose() == Purpose::Edit;
    [
        !is(&config.default, "") && !is(&config.default_edit, ""),
        is_edit,
        !is_general(workflow),
        workflow.is_ours(),
        is_edit && !workflow.follows_instructions(),
        !is(&config.default, "-edit"),
    ]
}

impl Known {
    pub(super) fn snapshot(&self, config: &config::Draw) -> CatalogSnapshot {
        let sidecars: HashMap<String, Option<&Sidecar>> = self
            .sidecars
            .iter()
            .map(|(name, sidecar)| (name.to_lowercase(), sidecar))
            .collect();
        let faults = self
            .files
            .faults()
            .chain(self.sidecars.faults())
            .chain(self.saved.faults());
        let faults: Vec<String> = faults.chain(self.folder_fault.clone()).collect();
        let mut notes = Vec::new();
        let mut workflows = self.own(&mut notes);
        let is_asked_for = |workflow: &Workflow| {
            let mut defaults = [&config.default, &config.default_edit]
                .into_iter()
                .flatten();
            sidecars.contains_key(&workflow.name) || defaults.any(|name| is_named(workflow, name))
        };
        let has_own = |purpose| {
            workflows
                .iter()
                .any(|own| own.purpose() == purpose && is_general(own))
        };
        // Were ours to draw in place of a workflow that is broken, the user would get a picture and not the reason.
        let is_broken = self.folder_fault.is_some()
            || self
                .files
                .iter()
                .chain(self.saved.iter())
                .any(|(_, own)| own.is_none());
        let fills_in = |purpose| match purpose {
            Purpose::Draw => !has_own(purpose) && !is_broken,
            Purpose::Edit => !has_own(purpose),
        };
        let ours = self.ours.workflows.iter().filter(|ours| {
            !workflows.iter().any(|own| is_named(own, &ours.name))
                && (fills_in(ours.purpose()) || is_asked_for(ours))
        });
        let ours: Vec<Workflow> = ours.cloned().collect();
        if fills_in(Purpose::Draw) || fills_in(Purpose::Edit) {
            notes.extend(self.ours.notes.iter().cloned());
        }
        workflows.extend(ours);
        if self.installed.is_some() {
            notes.extend(self.stray_sidecars(&workflows));
        }
        let with_sidecar = |workflow: Workflow| match sidecars.get(&workflow.name.to_lowercase()) {
            None => Some(workflow),
            Some(sidecar) => sidecar.map(|sidecar| workflow.with(sidecar)),
        };
        let mut workflows: Vec<Workflow> = workflows.into_iter().filter_map(with_sidecar).collect();
        workflows.sort_by_cached_key(|workflow| precedence(workflow, config));
        CatalogSnapshot {
            tools: tool::tools(&workflows, &config.instructions),
            workflows,
            faults,
            notes,
            installed: self.installed.clone(),
        }
    }

    /// The user's workflows, by name.
    fn own(&self, notes: &mut Vec<String>) -> Vec<Workflow> {
        let mut own: Vec<Workflow> = Vec::new();
        for workflow in self
            .files
            .iter()
            .chain(self.saved.iter())
            .filter_map(|(_, workflow)| workflow)
        {
            if own.iter().any(|other| is_named(other, &workflow.name)) {
                let Workflow { name, origin, .. } = workflow;
                notes.push(format!("{name}, {origin}, is not offered, since another workflow has that name; rename one"));
                continue;
            }
            own.push(match &self.installed {
                Some(installed) => workflow.clone().with_choices(installed),
                None => workflow.clone(),
            });
        }
        own.sort_by_cached_key(|workflow| workflow.name.to_lowercase());
        own
    }

    fn stray_sidecars(&self, workflows: &[Workflow]) -> Vec<String> {
        let own = self
            .files
            .iter()
            .chain(self.saved.iter())
            .map(|(name, _)| name);
        let names: Vec<String> = own
            .chain(workflows.iter().map(|workflow| &*workflow.name))
            .map(str::to_lowercase)
            .collect();
        let stray = self
            .sidecars
            .iter()
            .filter(|(name, _)| !names.contains(&name.to_lowercase()));
        stray
            .map(|(name, _)| format!("{name}.toml has no effect, since no workflow has that name"))
            .collect()
    }
}
