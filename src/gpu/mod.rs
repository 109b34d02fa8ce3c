//! One GPU for both sides: the turns, and what is done when it changes hands.

mod turns;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use humantime::format_duration as time;
use hyper::{StatusCode, header::HeaderMap};
use tokio::sync::{Notify, watch};
use tokio_util::task::TaskTracker;
use turns::{Refused, Turns};
pub use turns::{Share, Side, Status};

use crate::{
    comfy::{self, Comfy},
    config,
    metrics::Metrics,
    net::Failure,
    openai,
    upstream::{Upstream, unload},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the language model kept the GPU for {} (gpu.wait), and a running answer is never cut", time(*.0))]
    UpstreamBusy(Duration),
    #[error("ComfyUI kept the GPU for {} (gpu.wait). Try again when the drawing is done", time(*.0))]
    ComfyBusy(Duration),
    #[error("the language model could not be unloaded: {0}")]
    Unload(String),
    #[error("drawthru is stopping")]
    Stopping,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let side = if matches!(error, Error::ComfyBusy(_)) { openai::Side::Comfy } else { openai::Side::Upstream };
        Self::new(StatusCode::SERVICE_UNAVAILABLE, side, error)
    }
}

pub struct Gpu {
    config: config::Gpu,
    /// None when each side has a GPU of its own. A drawing brings its client's credentials, for the unload.
    turns: Option<Turns<HeaderMap>>,
    started: Arc<Notify>,
}

impl Gpu {
    pub fn new(
        config: &config::Gpu,
        upstream: Arc<Upstream>,
        comfy: Comfy,
        metrics: Arc<Metrics>,
        tasks: &TaskTracker,
    ) -> Self {
        let hands = Arc::new(Hands { config: config.clone(), upstream, comfy, metrics, available: Mutex::default() });
        let started = Arc::new(Notify::new());
        let turns = config.share.then(|| {
            let (turns, keeper) =
                Turns::new(config.wait, move |to, credentials| hands.clone().hand_over(to, credentials));
            let started = started.clone();
            tasks.spawn(async move {
                started.notified().await;
                keeper.await;
            });
            turns
        });
        Self { config: config.clone(), turns, started }
    }

    /// Begins to keep the turns, which first frees what ComfyUI holds. A mere check must not.
    pub fn start(&self) {
        self.started.notify_one();
    }

    /// None when the GPU is not shared.
    pub fn status(&self) -> Option<watch::Receiver<Status>> {
        Some(self.turns.as_ref()?.status.clone())
    }

    pub fn is_shared(&self) -> bool {
        self.turns.is_some()
    }

    /// Whether a request's model decides if it waits.
    pub fn minds_the_model(&self) -> bool {
        self.is_shared() && !self.config.ignore_models.is_empty()
    }

    /// Whether a request for `model` would have to wait now.
    pub fn would_hold(&self, model: &str) -> bool {
        let status = self.turns_for(model).map(|turns| *turns.status.borrow());
        status
            .is_some_and(|now| now.holder == Side::Comfy || now.changing_hands || now.waiting[Side::Comfy as usize] > 0)
    }

    fn turns_for(&self, model: &str) -> Option<&Turns<HeaderMap>> {
        self.turns.as_ref().filter(|_| !unload::is_ignored(&self.config, model))
    }

    pub async fn for_upstream(&self, model: &str) -> Result<Option<Share>, Error> {
        share(self.turns_for(model), Side::Upstream, HeaderMap::new()).await
    }

    pub async fn for_drawing(&self, credentials: &HeaderMap) -> Result<Option<Share>, Error> {
        share(self.turns.as_ref(), Side::Comfy, credentials.clone()).await
    }

    pub fn stop(&self) {
        self.turns.iter().for_each(Turns::stop);
    }
}

async fn share(turns: Option<&Turns<HeaderMap>>, side: Side, credentials: HeaderMap) -> Result<Option<Share>, Error> {
    let Some(turns) = turns else { return Ok(None) };
    Box::pin(turns.share(side, credentials)).await.map(Some).map_err(|refused| match refused {
        Refused::Waited(wait) if side == Side::Comfy => Error::UpstreamBusy(wait),
        Refused::Waited(wait) => Error::ComfyBusy(wait),
        Refused::Handover(why) => Error::Unload(why),
        Refused::Stopping => Error::Stopping,
    })
}

struct Hands {
    config: config::Gpu,
    upstream: Arc<Upstream>,
    comfy: Comfy,
    metrics: Arc<Metrics>,
    /// The free memory when ComfyUI's turn began, which is what must come back.
    available: Mutex<Option<u64>>,
}

impl Hands {
    async fn hand_over(self: Arc<Self>, to: Side, credentials: Vec<HeaderMap>) -> Result<(), String> {
        match to {
            Side::Comfy => self
                .unload(credentials)
                .await
                .map_err(|why| why.to_string())
                .inspect_err(|why| tracing::error!("unloading failed: {why}")),
            Side::Upstream => {
                self.free().await;
                Ok(())
            }
        }
    }

    async fn unload(&self, mut credentials: Vec<HeaderMap>) -> Result<(), unload::Error> {
        let spared = self.comfy.hosted_id();
        // One client's bad key must not fail the others' drawings.
        let unloaded = loop {
            match self.upstream.unload(&self.config, spared.as_deref(), &credentials.pop().unwrap_or_default()).await {
                Err(unload::Error::Key(_)) if !credentials.is_empty() => {}
                outcome => break outcome?,
            }
        };
        self.metrics.unloads.inc_by(unloaded.into());
        let is_up = self.comfy.hosted_and_running().await != Some(false);
        let available = if is_up { self.comfy.available_memory().await } else { None };
        if let Ok(mut slot) = self.available.lock() {
            *slot = available;
        }
        Ok(())
    }

    /// Chat must go on whatever ComfyUI does, so a fault here is only logged.
    async fn free(&self) {
        if self.comfy.hosted_and_running().await == Some(false) {
            return;
        }
        if !self.comfy.wait_until_idle(self.config.wait).await {
            return tracing::warn!(
                "ComfyUI is still running other jobs after gpu.wait; the upstream gets the GPU anyway"
            );
        }
        let before = self.available.lock().ok().and_then(|available| *available);
        match self.comfy.free(before).await {
            Ok(true) | Err(comfy::Error::Unreachable { .. }) => {}
            Ok(false) => {
                tracing::warn!("ComfyUI has not given the GPU's memory back; the upstream gets the GPU anyway")
            }
            Err(why) => tracing::warn!("the GPU's memory could not be freed: {why}"),
        }
    }
}
