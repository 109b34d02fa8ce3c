//! The one sentence on top of the status page.

use serde::Serialize;

use crate::{
    check::{
        Finding, Level, Subject,
        servers::{Condition, Health},
    },
    draw::journal::Failures,
};

/// So many failed drawings in a row are no accident.
const BROKEN_AFTER: usize = 3;

/// The workflow that would draw a new picture.
pub(super) enum Drawer<'e> {
    Named(&'e str),
    /// There is none, for this reason.
    Missing(String),
    /// ComfyUI has not told of its models, though it could be asked.
    Unknown,
    /// Nothing can be known until llama-swap starts ComfyUI.
    Deferred,
}

/// All that the verdict depends on.
pub(super) struct Evidence<'e> {
    pub upstream: &'e Health,
    pub comfy: &'e Health,
    /// Why the upstream failed the last chat.
    pub chat_fault: Option<String>,
    pub failures: Option<&'e Failures>,
    pub drawer: Drawer<'e>,
    /// What the check of the setup has found.
    pub findings: &'e [Finding],
}

#[derive(Serialize)]
pub(super) struct Verdict {
    level: Level,
    headline: String,
    detail: String,
}

fn verdict(level: Level, headline: impl ToString, detail: impl ToString) -> Verdict {
    Verdict {
        level,
        headline: headline.to_string(),
        detail: detail.to_string(),
    }
}

fn of_server(name: &str, health: &Health) -> Option<Verdict> {
    let state = match health.condition {
        Condition::Up | Condition::OnDemand => return None,
        Condition::NotReady => "is not ready",
        Condition::Unusable => "cannot be used",
        Condition::Down => "is down",
    };
    Some(verdict(
        health.condition.level(),
        format!("{name} {state}"),
        &health.text,
    ))
}

fn of_failures(Failures { count, last_reason }: &Failures) -> Verdict {
    let level = if *count >= BROKEN_AFTER {
        Level::Fault
    } else {
        Level::Warning
    };
    let headline = match count {
        1 => "The last drawing failed".into(),
        _ => format!("The last {count} drawings failed"),
    };
    verdict(
        level,
        headline,
        format!("{last_reason}\nThis stays until a drawing succeeds. You can try one below"),
    )
}

fn of_setup(findings: &[Finding]) -> Option<Verdict> {
    let mut faults = findings
        .iter()
        .filter(|finding| finding.level == Level::Fault);
    let Finding { subject, text, .. } = faults.next()?;
    let mut detail = format!("{subject}: {text}");
    if faults.next().is_some() {
        detail += "\nMore faults are marked below";
    }
    Some(verdict(
        Level::Warning,
        "Something in the setup needs fixing",
        detail,
    ))
}

impl Evidence<'_> {
    /// The worst of what is wrong. Among equals a cause comes before its effects.
    pub(super) fn verdict(self) -> Verdict {
        let mut problems = Vec::new();
        if self.upstream.condition == Condition::Down && self.comfy.condition == Condition::Down {
            let detail = format!("{}\n{}", self.upstream.text, self.comfy.text);
            problems.push(verdict(
                Level::Fault,
                "The model server and ComfyUI are both down",
                detail,
            ));
        }
        problems.extend(of_server("The model server", self.upstream));
        problems.extend(of_server("ComfyUI", self.comfy));
        let of_fault = |subject: Subject, headline: &str| {
            let mut faults = self
                .findings
                .iter()
                .filter(|finding| finding.level == Level::Fault);
            let fault = faults.find(|fault| fault.subject == subject)?;
            Some(verdict(Level::Fault, headline, &fault.text))
        };
        problems.extend(of_fault(
            Subject::UpstreamKey,
            "The model server refuses chats",
        ));
        problems.extend(match self.drawer {
            Drawer::Named(name) => of_fault(
                Subject::Workflow(name.into()),
                "The default workflow cannot run",
            ),
            Drawer::Missing(why) => Some(verdict(
                Level::Fault,
                "There is no workflow to draw with",
                why,
            )),
            Drawer::Unknown => Some(verdict(
                Level::Warning,
                "ComfyUI has not listed its models",
                "if this stays, run \"drawthru check\" to learn why",
            )),
            Drawer::Deferred => None,
        });
        problems.extend(self.failures.map(of_failures));
        if let Some(fault) = self.chat_fault {
            let detail = format!(
                "{fault}\nThis stays until a chat succeeds. The server's own log may say why"
            );
            problems.push(verdict(
                Level::Warning,
                "The model server failed its last chat",
                detail,
            ));
        }
        problems.extend(of_setup(self.findings));
        let worst = problems
            .into_iter()
            .rev()
            .max_by_key(|problem| problem.level);
        worst.unwrap_or_else(|| verdict(Level::Ok, "Ready to draw", "nothing is known to be wrong"))
    }
}
