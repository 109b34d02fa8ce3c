//! The answer to `/draw --help`.

use super::{
    options::{IN_CHATS, SHARED},
    shorten,
    user::{inert, note},
};
use crate::{
    draw::{
        CatalogSnapshot,
        preset::{Preset, PresetKind},
    },
    workflow::{Workflow, plain},
};

fn workflow(snapshot: &CatalogSnapshot, workflow: &Workflow) -> String {
    let does = workflow.kind().verb();
    let default = if snapshot.is_default(workflow) {
        ", the default"
    } else {
        ""
    };
    let mut lines = format!(
        "- {} ({does}{default}) {}",
        inert(&workflow.name),
        inert(&workflow.description)
    )
    .trim_end()
    .to_owned();
    for (name, parameter) in &workflow.parameters {
        let values = format!(
            "{}; the default is {}",
            parameter.domain,
            plain(&parameter.default)
        );
        lines += &format!(
            "\n  - `--{name}`: {} ({})",
            inert(&parameter.description),
            inert(&values)
        );
    }
    lines
}

fn presets(snapshot: &CatalogSnapshot, kind: PresetKind) -> Vec<String> {
    let line = |preset: &Preset| {
        let names = preset.names().collect::<Vec<_>>().join(", or ");
        format!(
            "- {}: {}",
            inert(&names),
            inert(&shorten(&preset.prompt, 80))
        )
    };
    snapshot.presets_of(kind).map(line).collect()
}

/// In markdown. `sign` is the one that the command was typed with.
pub fn draw(snapshot: &CatalogSnapshot, sign: char) -> String {
    let options = SHARED.iter().chain(&IN_CHATS);
    let sections: [(&str, Vec<String>); 4] = [
        (
            "Options",
            options
                .map(|option| format!("- `--{} {}`: {}", option.name, option.value, option.text))
                .collect(),
        ),
        (
            "Workflows",
            snapshot
                .workflows
                .iter()
                .map(|one| workflow(snapshot, one))
                .collect(),
        ),
        ("Styles", presets(snapshot, PresetKind::Style)),
        ("Characters", presets(snapshot, PresetKind::Character)),
    ];
    let mut text = note(&format!(
        "{sign}draw TEXT draws the text as you typed it, and takes these options. {sign}image TEXT has the model write the prompt"
    ));
    for (heading, lines) in sections {
        let list = if lines.is_empty() {
            "None yet.".into()
        } else {
            lines.join("\n")
        };
        text += &format!("\n\n**{heading}**\n\n{list}");
    }
    text
}
