//! A drawing's log lines, metrics and entry in the journal, written however the drawing ends.

use std::{collections::BTreeMap, mem, sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use super::{
    Error, Order, Progress, Recipe, Studio, discretion,
    journal::{Outcome, Stage},
};
use crate::{
    comfy,
    gpu::{GpuLease, Tenant},
    wording::shorten,
    workflow::{Param, plain},
};

/// The GPU goes back after 30 idle seconds at the latest, unless more drawings keep it.
const WAIT_FOR_FREE: Duration = Duration::from_secs(60);

pub(super) struct Report {
    studio: Arc<Studio>,
    /// In the journal.
    number: u64,
    /// A drawing that is dropped before its end was cancelled.
    outcome: Outcome,
    workflow: String,
    /// The user's words, which nothing here may repeat.
    secrets: Vec<String>,
    tries: usize,
    times: BTreeMap<Stage, Duration>,
    current: Option<(Stage, Instant)>,
    /// The last GPU turn that it had.
    turn: Option<u64>,
}

impl Report {
    pub(super) fn new(
        studio: Arc<Studio>,
        order: &Order,
        progress: watch::Receiver<Option<Progress>>,
    ) -> Self {
        studio.metrics.drawings_in_progress.inc();
        let optional = [
            &order.negative,
            &order.style,
            &order.workflow,
            &order.model,
            &order.sampler,
            &order.scheduler,
            &order.mask,
        ];
        // A word of the prompt that follows a dash is taken for an option, so names count as well as values.
        let secrets = [&order.prompt]
            .into_iter()
            .chain(optional.into_iter().flatten())
            .chain(&order.pictures)
            .chain(order.own.keys())
            .chain(order.own.values());
        Self {
            number: studio.journal.open(progress),
            studio,
            outcome: Outcome::Cancelled,
            workflow: String::new(),
            secrets: secrets.cloned().collect(),
            tries: 0,
            times: BTreeMap::new(),
            current: None,
            turn: None,
        }
    }

    pub(super) fn note_recipe(&mut self, recipe: &Recipe) {
        self.workflow.clone_from(&recipe.workflow);
        self.studio
            .journal
            .name_workflow(self.number, &recipe.workflow);
        // The presets have added their words to the prompt.
        self.secrets
            .extend(recipe.values.get(&Param::Prompt).map(plain));
    }

    pub(super) fn note_try(&mut self) {
        self.tries += 1;
    }

    /// Ends the current stage, and begins this one.
    pub(super) fn enter(&mut self, stage: Stage) {
        self.leave();
        self.current = Some((stage, Instant::now()));
    }

    fn leave(&mut self) {
        if let Some((stage, since)) = self.current.take() {
            *self.times.entry(stage).or_default() += since.elapsed();
        }
    }

    /// The last part of the wait for a lease was the unload.
    pub(super) fn note_lease(&mut self, lease: &GpuLease) {
        self.turn = Some(lease.turn);
        if let Some((_, since)) = &mut self.current {
            let unload = lease.handover.min(since.elapsed());
            *since += unload;
            *self.times.entry(Stage::Unload).or_default() += unload;
        }
    }

    /// Logs an error that the drawing survives.
    pub(super) fn warn(&self, what: &str, error: &Error) {
        tracing::warn!("{what}: {}", discretion::reason(error, &self.secrets));
    }

    pub(super) fn end(&mut self, error: Option<&Error>) {
        let reason = |error| discretion::reason(error, &self.secrets);
        self.outcome = match error {
            None => Outcome::Done,
            Some(Error::Comfy(comfy::Error::Interrupted)) => Outcome::Cancelled,
            Some(
                error @ (Error::Busy
                | Error::NoWorkflow(_)
                | Error::NoPrompt
                | Error::LongPrompt
                | Error::Invalid(_)),
            ) => Outcome::Refused(reason(error)),
            Some(
                error @ (Error::OutOfMemory(_) | Error::Gpu(_) | Error::Comfy(_) | Error::Crashed),
            ) => Outcome::Failed(reason(error)),
        };
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.leave();
        if std::thread::panicking() {
            self.end(Some(&Error::Crashed));
        }
        let Self { number, turn, .. } = *self;
        let studio = self.studio.clone();
        let mut times = mem::take(&mut self.times);
        let outcome = self.outcome.name();
        studio.metrics.drawings_in_progress.dec();
        studio.metrics.drawings.count(outcome);
        studio
            .journal
            .close(number, self.outcome.clone(), times.clone());

        let mut line = format!(
            "drawing {outcome}: workflow={:?} tries={}",
            self.workflow, self.tries
        );
        if let Some(reason) = self.outcome.reason() {
            tracing::warn!("nothing was drawn: {}", shorten(reason, 1000));
        }
        // The memory is freed after the picture has gone out, and the line with the times waits for that.
        self.studio.tasks.spawn(async move {
            if let Some(free) = time_to_free(&studio, turn).await {
                studio.journal.note_free(number, free);
                times.insert(Stage::Free, free);
            }
            for stage in Stage::ALL {
                let time = times.get(&stage).copied().unwrap_or_default();
                studio.metrics.time_stage(stage.name(), time);
                line += &format!(" {}={:.2}s", stage.name(), time.as_secs_f64());
            }
            tracing::info!("{line}");
        });
    }
}

/// How long the handover after `turn` takes. None if there is none in time.
async fn time_to_free(studio: &Studio, turn: Option<u64>) -> Option<Duration> {
    let (mut status, turn) = studio.gpu.status().zip(turn)?;
    let handed_back = status.wait_for(|now| now.turn > turn && now.holder == Tenant::Upstream);
    let now = timeout(WAIT_FOR_FREE, handed_back).await.ok()?.ok()?;
    Some(now.handover)
}
