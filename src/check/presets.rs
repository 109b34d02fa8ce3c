//! The findings about characters and styles.

use super::{Finding, Level, Subject, finding};
use crate::{
    draw::{
        CatalogSnapshot,
        preset::{self, Preset, PresetKind},
        recipe::loras,
    },
    workflow::Kind,
};

/// This reads the presets' pictures, so it belongs off the thread that serves.
pub(super) fn findings(snapshot: &CatalogSnapshot) -> Vec<Finding> {
    let faults = snapshot
        .preset_faults
        .iter()
        .map(|fault| finding("preset", (Level::Fault, fault.clone())));
    let mut findings: Vec<Finding> = faults.collect();
    for preset in &snapshot.presets {
        let mut notes: Vec<_> = faults_of(preset, snapshot)
            .into_iter()
            .map(|fault| (Level::Fault, fault))
            .collect();
        notes.extend(
            warnings_of(preset, snapshot)
                .into_iter()
                .map(|warning| (Level::Warning, warning)),
        );
        if notes.is_empty() {
            let kind = if preset.kind == PresetKind::Style {
                "a style"
            } else {
                "a character"
            };
            notes.push((Level::Ok, kind.into()));
        }
        findings.extend(
            notes
                .into_iter()
                .map(|note| finding(Subject::Preset(preset.name.clone()), note)),
        );
    }
    if let Some(style) = snapshot
        .default_style
        .as_ref()
        .filter(|style| !snapshot.knows_style(style))
    {
        let text = format!(
            "draw.style is {style:?}, and no style has that name. Add it to draw.presets, or name another"
        );
        findings.push(finding("presets", (Level::Fault, text)));
    }
    findings
}

fn faults_of(preset: &Preset, snapshot: &CatalogSnapshot) -> Vec<String> {
    let mut faults: Vec<String> = preset
        .picture
        .iter()
        .filter_map(|path| preset::read_picture(path).err())
        .collect();
    let tagged = loras::take_tags(&preset.prompt)
        .map(|(_, tagged)| tagged)
        .unwrap_or_else(|why| {
            faults.push(why.to_string());
            Vec::new()
        });
    if let Some(installed) = &snapshot.installed {
        faults.extend(
            preset
                .loras()
                .chain(tagged)
                .filter_map(|lora| loras::find(lora, installed).err()),
        );
        let missing = preset
            .workflow
            .as_ref()
            .filter(|name| snapshot.named(name).is_none());
        faults.extend(
            missing.map(|name| format!("there is no workflow {name:?}. Name one of those above")),
        );
    }
    faults
}

fn warnings_of(preset: &Preset, snapshot: &CatalogSnapshot) -> Vec<String> {
    let mut warnings = Vec::new();
    let workflow = match &preset.workflow {
        Some(name) => snapshot.named(name),
        None => snapshot.defaults_for(Kind::Draw).next(),
    };
    if let Some(workflow) =
        workflow.filter(|workflow| preset.picture.is_some() && workflow.slots().next().is_none())
    {
        warnings.push(format!(
            "the workflow {} takes no reference, so new pictures go without this one's",
            workflow.name
        ));
    }
    let others = snapshot
        .presets_of(preset.kind)
        .filter(|other| other.name != preset.name);
    for other in others {
        let shared = preset.names().find(|name| other.is_named(name));
        warnings.extend(shared.map(|name| format!("{name:?} is also a name of {}", other.name)));
    }
    warnings
}
