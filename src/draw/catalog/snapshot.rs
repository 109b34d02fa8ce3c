//! Which of all the known workflows are on offer, and in what order.

use std::{collections::HashMap, sync::Arc};

use super::Known;
use crate::{
    config,
    draw::{
        preset::{Haystack, NO_STYLE, Preset, PresetKind},
        recipe::values::Limits,
        tool::{self, Tool},
    },
    workflow::{Installed, Kind, Origin, Purpose, Sidecar, Workflow},
};

/// What is on offer at one moment. A request keeps the one that it began with.
pub struct CatalogSnapshot {
    /// For each kind the default comes first.
    pub workflows: Vec<Workflow>,
    pub presets: Vec<Preset>,
    /// The names of the presets of which no version has loaded.
    pub broken_presets: Vec<String>,
    /// Likewise of the workflows that are saved in ComfyUI.
    pub broken_saved: Vec<String>,
    pub tools: Vec<Tool>,
    /// Why workflows of the user's could not be loaded.
    pub faults: Vec<String>,
    pub preset_faults: Vec<String>,
    /// What is not on offer though the user may expect it, and why.
    pub notes: Vec<String>,
    pub installed: Option<Arc<Installed>>,
    pub limits: Limits,
    pub default_style: Option<String>,
    default_edit: Option<String>,
}

impl CatalogSnapshot {
    /// The workflow of this name, in any letter case.
    pub fn named(&self, name: &str) -> Option<&Workflow> {
        self.workflows
            .iter()
            .find(|workflow| workflow.is_named(name))
    }

    /// Whether `draw.default_edit` names it.
    pub fn is_default_edit(&self, workflow: &Workflow) -> bool {
        workflow.purpose() == Purpose::Edit
            && self
                .default_edit
                .as_ref()
                .is_some_and(|name| workflow.is_named(name))
    }

    /// The workflows that may take an order of this kind without being named, the default first.
    pub fn defaults_for(&self, kind: Kind) -> impl Iterator<Item = &Workflow> + Clone {
        let is_default = move |workflow: &Workflow| {
            kind == Kind::Edit
                && (self.is_default_edit(workflow) || workflow.kind() == Kind::Guided)
        };
        self.workflows
            .iter()
            .filter(move |workflow| workflow.kind() == kind || is_default(workflow))
    }

    /// Whether it is the first choice for new pictures or for edits.
    pub fn is_default(&self, workflow: &Workflow) -> bool {
        [Kind::Draw, Kind::Edit]
            .into_iter()
            .filter_map(|kind| self.defaults_for(kind).next())
            .any(|default| default.name == workflow.name)
    }

    pub fn presets_of(&self, kind: PresetKind) -> impl Iterator<Item = &Preset> {
        self.presets
            .iter()
            .filter(move |preset| preset.kind == kind)
    }

    /// Whether the prompt names a character whose picture is meant for this workflow.
    pub fn has_reference_for(&self, workflow: &Workflow, prompt: &str) -> bool {
        let prompt = Haystack::new(prompt);
        self.presets_of(PresetKind::Character).any(|character| {
            let is_its_own = character
                .workflow
                .as_ref()
                .is_some_and(|name| workflow.is_named(name));
            is_its_own
                && character.picture.is_some()
                && character.names().any(|name| prompt.find(name).is_some())
        })
    }

    /// Whether this can be chosen as a style.
    pub fn knows_style(&self, name: &str) -> bool {
        name.trim().eq_ignore_ascii_case(NO_STYLE)
            || self
                .presets_of(PresetKind::Style)
                .any(|style| style.is_named(name))
    }

    /// Why no workflow is of this kind, with the remedy.
    pub fn why_none(&self, kind: Kind) -> String {
        let mut why = match (self.faults.first(), kind) {
            (Some(fault), _) => return fault.clone(),
            (None, Kind::MaskedEdit) => return "none has a {{mask}}. Add an SD 1.5 or SDXL checkpoint, or an inpainting workflow".into(),
            (None, Kind::Edit | Kind::Guided | Kind::Special) => {
                return "none takes just an {{image}} and a prompt, so a picture can be drawn anew but not edited".into();
            }
            (None, Kind::Draw) => {
                "ComfyUI has no model that drawthru can use by itself. Add a checkpoint, or save a workflow in ComfyUI as \
                 drawthru/NAME".to_owned()
            }
        };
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
        !self.broken_saved.is_empty()
            || self
                .workflows
                .iter()
                .any(|workflow| workflow.origin == Origin::Saved)
    }
}

/// Sorts the defaults to the front. Among equals the order stays.
fn precedence(workflow: &Workflow, config: &config::Draw) -> (bool, Kind, [bool; 3]) {
    let is = |name: &Option<String>, suffix| {
        name.as_ref()
            .is_some_and(|name| workflow.is_named(&format!("{name}{suffix}")))
    };
    let is_default = is(&config.default, "") || is(&config.default_edit, "");
    let repaints = workflow.kind() == Kind::Edit && !workflow.follows_instructions();
    let is_defaults_editor = is(&config.default, "-edit") || is(&config.default, "-inpaint");
    (
        !is_default,
        workflow.kind(),
        [workflow.is_ours(), repaints, !is_defaults_editor],
    )
}

impl Known {
    pub(super) fn snapshot(&self, config: &config::Draw) -> CatalogSnapshot {
        let faults = self
            .files
            .faults()
            .chain(self.sidecars.faults())
            .chain(self.saved.faults());
        let mut snapshot = CatalogSnapshot {
            workflows: Vec::new(),
            presets: self
                .presets
                .iter()
                .filter_map(|(_, preset)| preset.cloned())
                .collect(),
            broken_presets: self.presets.never_loaded(),
            broken_saved: self.saved.never_loaded(),
            tools: Vec::new(),
            faults: faults.chain(self.folder_fault.clone()).collect(),
            preset_faults: self
                .presets
                .faults()
                .chain(self.presets_fault.clone())
                .collect(),
            notes: Vec::new(),
            installed: self.installed.clone(),
            limits: Limits {
                side: config.max_side,
                steps: config.max_steps,
            },
            default_style: config.style.clone(),
            default_edit: config.default_edit.clone(),
        };
        snapshot.workflows = self.on_offer(config, &snapshot.presets, &mut snapshot.notes);
        snapshot.tools = tool::tools(&snapshot, &config.instructions);
        snapshot
    }

    /// The user's workflows; ours for each kind that the user has none of; and any of ours that the user has named.
    fn on_offer(
        &self,
        config: &config::Draw,
        presets: &[Preset],
        notes: &mut Vec<String>,
    ) -> Vec<Workflow> {
        let sidecars: HashMap<String, Option<&Sidecar>> = self
            .sidecars
            .iter()
            .map(|(name, sidecar)| (name.to_lowercase(), sidecar))
            .collect();
        let mut workflows = self.own(notes);
        let is_asked_for = |workflow: &Workflow| {
            let named = [&config.default, &config.default_edit]
                .into_iter()
                .chain(presets.iter().map(|preset| &preset.workflow));
            sidecars.contains_key(&workflow.name)
                || named.flatten().any(|name| workflow.is_named(name))
        };
        // Were ours to draw in place of a file that is broken, the user would get a picture and not the reason. What is
        // saved in ComfyUI may be only half done, so there they get both.
        let is_broken = self.folder_fault.is_some() || !self.files.never_loaded().is_empty();
        let fills_in = |kind| {
            !workflows.iter().any(|own| own.kind() == kind) && (kind != Kind::Draw || !is_broken)
        };
        let ours = self.ours.workflows.iter().filter(|ours| {
            !workflows.iter().any(|own| own.is_named(&ours.name))
                && (fills_in(ours.kind()) || is_asked_for(ours))
        });
        let ours: Vec<Workflow> = ours.cloned().collect();
        if fills_in(Kind::Draw) || fills_in(Kind::Edit) {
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
        workflows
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
            if own.iter().any(|other| other.is_named(&workflow.name)) {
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
