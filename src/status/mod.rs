//! What `/drawthru/status` reports, and the status page shows. It never holds a prompt or a picture.

mod monitor;
mod probe;
mod verdict;

use std::collections::BTreeMap;

pub use monitor::Monitor;
use serde_json::{Value, json};
use verdict::{Drawer, Evidence};

use crate::{
    app::App,
    check::{Finding, Level, Subject},
    comfy,
    draw::{
        CatalogSnapshot, Progress,
        journal::{Closed, Open},
        preset::{Preset, PresetKind},
    },
    gpu::{self, Tenant},
    pictures::Rank,
    workflow::{Kind, Purpose, Workflow},
};

/// The state of everything, for a reader of this rank.
pub async fn read(app: &App, rank: Rank) -> Value {
    app.catalog.note_demand();
    let checked = app.catalog.snapshot();
    let ((upstream, comfy), findings) =
        tokio::join!(app.monitor.servers(), app.monitor.findings(&checked));
    let snapshot = app.catalog.snapshot();
    let drawings = app.studio.journal.entries();
    let catalog = Catalog {
        snapshot: &snapshot,
        findings: findings
            .into_iter()
            .map(|finding| Finding {
                text: as_read_by(rank, finding.text),
                ..finding
            })
            .collect(),
    };
    let evidence = Evidence {
        upstream: &upstream,
        comfy: &comfy,
        chat_fault: app.upstream.faults.last_chat(),
        failures: drawings.failures.as_ref(),
        drawer: drawer(app, &snapshot, rank),
        findings: &catalog.findings,
    };
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "verdict": evidence.verdict(),
        "upstream": upstream,
        "comfyui": comfy,
        "gpu": app.gpu.status().map(|status| turns(*status.borrow())),
        "drawings": drawings.open.len(),
        "open_drawings": drawings.open.values().map(open_drawing).collect::<Value>(),
        "last_drawings": drawings.closed.iter().map(closed_drawing).collect::<Value>(),
        "workflows": snapshot.workflows.iter().map(|workflow| catalog.workflow(workflow)).collect::<Value>(),
        "presets": snapshot.presets.iter().map(|preset| catalog.preset(preset)).collect::<Value>(),
        "setup": catalog.other_findings(),
        "base_url": app.config.public_base().map(|base| format!("{base}/v1")),
        "key": key_to_use(app),
        "containers_reach_us": !(cfg!(target_os = "linux") && app.config.listen.ip().is_loopback()),
    })
}

fn drawer<'s>(app: &App, snapshot: &'s CatalogSnapshot, rank: Rank) -> Drawer<'s> {
    if let Some(workflow) = snapshot.defaults_for(Kind::Draw).next() {
        Drawer::Named(&workflow.name)
    } else if snapshot.installed.is_some() {
        Drawer::Missing(as_read_by(rank, snapshot.why_none(Kind::Draw)))
    } else if app.comfy.hosted_id().is_some() {
        Drawer::Deferred
    } else {
        Drawer::Unknown
    }
}

/// What is wrong with the setup may quote the owner's workflows, and name their folders.
fn as_read_by(rank: Rank, details: String) -> String {
    match rank {
        Rank::Owner => details,
        Rank::Guest => "only the first of api_keys shows the details".into(),
    }
}

/// Whose key a frontend needs.
fn key_to_use(app: &App) -> &'static str {
    if !app.config.api_keys.is_empty() {
        "drawthru"
    } else if app.upstream.wants_clients_key() {
        "upstream"
    } else {
        "any"
    }
}

fn turns(now: gpu::Status) -> Value {
    let holder = match now.holder {
        Tenant::Comfy => "comfyui",
        Tenant::Upstream => "upstream",
    };
    json!({
        "holder": holder,
        "changing_hands": now.changing_hands,
        "working": now.working,
        "requests_waiting": now.requests_waiting,
        "drawings_waiting": now.drawings_waiting,
    })
}

fn open_drawing(drawing: &Open) -> Value {
    let progress = *drawing.progress.borrow();
    let steps = match progress {
        Some(Progress::Job(comfy::Progress::Step(step, steps))) => Some([step, steps]),
        _ => None,
    };
    let waits = matches!(
        progress,
        None | Some(Progress::WaitingForGpu | Progress::Job(comfy::Progress::Queued { .. }))
    );
    json!({
        "workflow": drawing.workflow,
        "waits": waits,
        "doing": progress.map_or("Starting".into(), |progress| progress.to_string()),
        "steps": steps,
        "seconds": drawing.started.elapsed().as_secs_f64(),
    })
}

fn closed_drawing(drawing: &Closed) -> Value {
    let stages = drawing
        .times
        .iter()
        .map(|(stage, time)| (stage.name(), time.as_secs_f64()));
    json!({
        "workflow": drawing.workflow,
        "outcome": drawing.outcome.name(),
        "reason": drawing.outcome.reason(),
        "seconds_ago": drawing.ended.elapsed().as_secs(),
        "seconds": (drawing.ended - drawing.started).as_secs_f64(),
        "stages": stages.collect::<BTreeMap<_, _>>(),
    })
}

/// What is on offer, with what the check has found in each.
struct Catalog<'s> {
    snapshot: &'s CatalogSnapshot,
    findings: Vec<Finding>,
}

impl Catalog<'_> {
    fn problems(&self, subject: &Subject) -> Vec<&Finding> {
        let is_problem =
            |finding: &&Finding| finding.subject == *subject && finding.level != Level::Ok;
        self.findings.iter().filter(is_problem).collect()
    }

    fn other_findings(&self) -> Vec<&Finding> {
        let is_other = |finding: &&Finding| {
            matches!(finding.subject, Subject::UpstreamKey | Subject::Other(_))
        };
        self.findings.iter().filter(is_other).collect()
    }

    fn workflow(&self, workflow: &Workflow) -> Value {
        json!({
            "name": workflow.name,
            "description": workflow.description,
            "edits": workflow.purpose() == Purpose::Edit,
            "does": workflow.kind().verb(),
            "is_default": self.snapshot.is_default(workflow),
            "model": workflow.main_model(),
            "origin": workflow.origin.to_string(),
            "traced": workflow.traced,
            "problems": self.problems(&Subject::Workflow(workflow.name.clone())),
        })
    }

    fn preset(&self, preset: &Preset) -> Value {
        let is_style = preset.kind == PresetKind::Style;
        let default_style = self.snapshot.default_style.as_ref();
        json!({
            "name": preset.name,
            "aliases": preset.aliases,
            "kind": if is_style { "style" } else { "character" },
            "is_default": is_style && default_style.is_some_and(|name| preset.is_named(name)),
            "problems": self.problems(&Subject::Preset(preset.name.clone())),
        })
    }
}
