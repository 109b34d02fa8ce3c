//! Follows the two servers and the rest of the setup, and logs when a server goes down or comes back.
//!
//! An upstream that is up is asked only after a request has failed, or when somebody reads the status or the metrics.
//! A regular question would fill its log, and would keep one that scales to zero awake.

use std::{future::pending, sync::Arc, time::Duration};

use hyper::header::HeaderMap;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::sleep;

use super::probe::Probe;
use crate::{
    app::App,
    check::{
        self, Finding, Level,
        servers::{self, Condition, Health},
    },
    draw::CatalogSnapshot,
};

/// How often ComfyUI is asked, and an upstream that is down.
const EVERY: Duration = Duration::from_secs(5);
/// A server is asked at most once in this time, however many read the status or fail.
const REST: Duration = Duration::from_secs(1);
/// After this long without an answer, the last one is no longer shown as current.
const LATE: Duration = Duration::from_secs(3);
/// Checking the setup reads and writes files, so it is done less often, unless something is known to have changed.
const SETUP_AGE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Monitor {
    upstream: Probe<Health>,
    comfy: Probe<Health>,
    setup: Probe<Setup>,
}

struct Setup {
    /// What the findings were made from.
    snapshot: Arc<CatalogSnapshot>,
    findings: Vec<Finding>,
}

async fn health(probe: &Probe<Health>) -> Health {
    let sample = probe.sample(REST).await;
    match sample.answer {
        Some(health) if sample.overdue < LATE || health.condition == Condition::Down => {
            Health::clone(&health)
        }
        _ => {
            let seconds = sample.overdue.as_secs();
            Health::new(
                Condition::NotReady,
                format!("it was asked {seconds} s ago, and has not answered yet"),
            )
        }
    }
}

impl Monitor {
    /// The upstream's health and ComfyUI's, as they are now.
    pub async fn servers(&self) -> (Health, Health) {
        tokio::join!(health(&self.upstream), health(&self.comfy))
    }

    /// What [`check::setup`] finds. Empty until it has first come to its end.
    pub(super) async fn findings(&self, snapshot: &Arc<CatalogSnapshot>) -> Vec<Finding> {
        let latest = self.setup.latest();
        if latest.is_some_and(|setup| !Arc::ptr_eq(&setup.snapshot, snapshot)) {
            self.setup.expire();
        }
        let sample = self.setup.sample(SETUP_AGE).await;
        sample
            .answer
            .map(|setup| setup.findings.clone())
            .unwrap_or_default()
    }

    /// Answers the readers. This never ends.
    pub async fn run(&self, app: &App) {
        tokio::join!(
            self.follow_upstream(app),
            self.follow_comfy(app),
            self.follow_setup(app)
        );
    }

    async fn follow_upstream(&self, app: &App) {
        let is_up = app.metrics.server_up("upstream");
        let no_key = HeaderMap::new();
        loop {
            let question = async {
                let was_down = self
                    .upstream
                    .latest()
                    .is_some_and(|health| health.condition == Condition::Down);
                let health = servers::upstream(app, &no_key).await;
                // The chats that failed while it was down say nothing of it now.
                if was_down && health.condition != Condition::Down {
                    app.upstream.faults.set_last_chat(None);
                }
                health
            };
            let condition = self
                .look("the upstream", &self.upstream, question, &is_up)
                .await;
            let while_away = async {
                match condition {
                    Condition::Down | Condition::NotReady => sleep(EVERY).await,
                    Condition::Up | Condition::OnDemand | Condition::Unusable => pending().await,
                }
            };
            tokio::select! {
                () = self.upstream.until_wanted() => {}
                () = app.upstream.faults.next() => {}
                () = while_away => {}
            }
        }
    }

    async fn follow_comfy(&self, app: &App) {
        let is_up = app.metrics.server_up("comfyui");
        loop {
            self.look("ComfyUI", &self.comfy, servers::comfy(app), &is_up)
                .await;
            tokio::select! {
                () = self.comfy.until_wanted() => {}
                () = sleep(EVERY) => {}
            }
        }
    }

    async fn follow_setup(&self, app: &App) {
        loop {
            self.setup.until_wanted().await;
            let question = async {
                let snapshot = app.catalog.snapshot();
                let findings = check::setup(app, &HeaderMap::new()).await;
                Setup { snapshot, findings }
            };
            self.setup.ask(question).await;
        }
    }

    /// Asks a server, and then rests. Its first answer is not logged, since the check at start-up says the same.
    async fn look(
        &self,
        name: &str,
        probe: &Probe<Health>,
        question: impl Future<Output = Health>,
        is_up: &Gauge,
    ) -> Condition {
        let before = probe.latest().map(|health| health.condition.level());
        let health = probe.ask(question).await;
        let level = health.condition.level();
        is_up.set((level == Level::Ok).into());
        if before.is_some_and(|before| before != level) {
            self.setup.expire();
            match level {
                Level::Ok => tracing::info!("{name} is up: {}", health.text),
                Level::Warning => tracing::warn!("{name} is not ready: {}", health.text),
                Level::Fault => tracing::warn!("{name} is down: {}", health.text),
            }
        }
        sleep(REST).await;
        health.condition
    }
}
