//! The findings about workflows.

use super::{Finding, Level, Subject, finding};
use crate::{
    app::App,
    config,
    draw::CatalogSnapshot,
    wording::shorten,
    workflow::{Installed, Kind, Purpose, Workflow, ours::builtin},
};

pub(super) fn findings(snapshot: &CatalogSnapshot, config: &config::Draw) -> Vec<Finding> {
    let installed = snapshot.installed.as_deref();
    let mut findings: Vec<Finding> = snapshot
        .faults
        .iter()
        .map(|fault| finding("workflow", (Level::Fault, fault.clone())))
        .collect();
    for workflow in &snapshot.workflows {
        let subject = Subject::Workflow(workflow.name.clone());
        findings.extend(
            of_workflow(workflow, installed)
                .into_iter()
                .chain(over_caps(workflow, config))
                .map(|note| finding(subject.clone(), note)),
        );
    }
    let mut general: Vec<(Level, String)> = snapshot
        .notes
        .iter()
        .map(|note| (Level::Warning, note.clone()))
        .collect();
    if let Some(installed) = installed {
        for checkpoint in installed.unread() {
            let text = format!(
                "the metadata of {checkpoint} cannot be read, so only its name can tell its family"
            );
            general.push((Level::Warning, text));
        }
        if snapshot.workflows.is_empty() && snapshot.faults.is_empty() {
            general.push((Level::Fault, snapshot.why_none(Kind::Draw)));
        } else if !installed.has_gguf() && snapshot.workflows.iter().any(Workflow::is_ours) {
            general.push((
                Level::Ok,
                "GGUF files are not used, since ComfyUI-GGUF is not installed".into(),
            ));
        }
        general.extend(defaults(config).filter_map(|default| of_default(default, snapshot)));
    }
    findings.extend(general.into_iter().map(|note| finding("workflows", note)));
    findings
}

fn of_workflow(workflow: &Workflow, installed: Option<&Installed>) -> Vec<(Level, String)> {
    let flaws = installed
        .map(|installed| workflow.flaws(installed))
        .unwrap_or_default();
    let mut notes: Vec<_> = flaws
        .iter()
        .map(|flaw| (Level::Fault, flaw.to_string()))
        .collect();
    if notes.is_empty() {
        let does = if workflow.purpose() == Purpose::Edit {
            "edits"
        } else {
            "draws"
        };
        let model = workflow
            .main_model()
            .map(|model| format!(" with {model}"))
            .unwrap_or_default();
        let unchecked = if installed.is_none() {
            ", not checked against ComfyUI"
        } else {
            ""
        };
        notes.push((
            Level::Ok,
            format!("{does}{model}, {}{unchecked}", workflow.origin),
        ));
    }
    if !workflow.traced.is_empty() && !workflow.is_ours() {
        notes.push((
            Level::Ok,
            format!("traced: {}", shorten(&workflow.traced.join("; "), 1000)),
        ));
    }
    notes.extend(
        workflow
            .warnings
            .iter()
            .map(|warning| (Level::Warning, shorten(warning, 300))),
    );
    if let Some(node) = workflow.fixed_seed() {
        let text = format!(
            "node {node} has a fixed seed, so Regenerate changes nothing; put {{{{seed}}}} there"
        );
        notes.push((Level::Warning, text));
    }
    notes
}

/// Numbers that are fixed in the graph depend on each other, so a cap does not change them.
fn over_caps(workflow: &Workflow, config: &config::Draw) -> Option<(Level, String)> {
    workflow.graph.inputs().find_map(|input| {
        let (key, cap) = match input.name {
            "steps" => ("draw.max_steps", config.max_steps?),
            "width" | "height" if !input.class.contains("Encode") => {
                ("draw.max_side", config.max_side?)
            }
            _ => return None,
        };
        let fixed = input
            .value
            .as_u64()
            .filter(|fixed| *fixed > cap.get().into())?;
        Some((
            Level::Warning,
            format!(
                "node {} has a fixed {} of {fixed}, which {key} cannot lower",
                input.node, input.name
            ),
        ))
    })
}

/// The settings that name a default: the key, and the name.
fn defaults(config: &config::Draw) -> impl Iterator<Item = (&'static str, &str)> {
    let keys = [
        ("draw.default", &config.default),
        ("draw.default_edit", &config.default_edit),
    ];
    keys.into_iter()
        .filter_map(|(key, name)| Some((key, name.as_deref()?)))
}

fn of_default((key, name): (&str, &str), snapshot: &CatalogSnapshot) -> Option<(Level, String)> {
    let problem = match snapshot.named(name) {
        None => "is not on offer",
        Some(workflow) if key == "draw.default_edit" && workflow.purpose() == Purpose::Draw => {
            "does not edit"
        }
        Some(_) => return None,
    };
    Some((
        Level::Fault,
        format!("{key} is {name:?}, which {problem}. Name one of those above"),
    ))
}

/// A default that no workflow answers to. While ComfyUI cannot be asked, any name may be that of one saved there.
pub async fn unknown_default(app: &App) -> Option<config::Error> {
    let unknown = |snapshot: &CatalogSnapshot| {
        let is_built_in =
            |name: &str| builtin::names().any(|known| known.eq_ignore_ascii_case(name));
        defaults(&app.config.draw)
            .find(|(_, name)| snapshot.named(name).is_none() && !is_built_in(name))
    };
    unknown(&app.catalog.snapshot())?;
    let ask = async { app.comfy.may_be_asked().await && app.catalog.ask_comfy().await.is_ok() };
    let has_answered =
        tokio::time::timeout(std::time::Duration::from_secs(2), ask).await == Ok(true);
    let snapshot = app.catalog.snapshot();
    let (key, name) = unknown(&snapshot)?;
    if !has_answered || !snapshot.faults.is_empty() {
        return None;
    }
    let known: Vec<&str> = snapshot
        .workflows
        .iter()
        .map(|workflow| &*workflow.name)
        .collect();
    Some(app.config.blame(
        key,
        &format!(
            "there is no workflow {name:?}; choose from {}",
            known.join(", ")
        ),
    ))
}
