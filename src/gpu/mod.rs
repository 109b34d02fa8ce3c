//! One GPU for both servers. `docs/architecture.md` describes the turns.

mod handover;
mod idle;
mod page_jobs;
mod policy;
mod scheduler;
#[cfg(test)]
mod simulation;
mod warm_up;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use handover::Handover;
use humantime::format_duration;
use hyper::{StatusCode, header::HeaderMap};
use page_jobs::Page;
pub use policy::{Status, Tenant};
pub use scheduler::GpuLease;
use scheduler::{Denial, Scheduler};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};
use tokio_util::task::TaskTracker;
pub use warm_up::Arrival;
use warm_up::WarmUps;

use crate::{
    comfy::Comfy,
    config,
    metrics::Metrics,
    net::{Failure, Side},
    upstream::{self, Upstream, unload},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "the language model kept the GPU for {} with no progress (gpu.wait), and a running answer is never cut",
        format_duration(*.0)
    )]
    UpstreamBusy(Duration),
    #[error(
        "ComfyUI kept the GPU for {} with no progress (gpu.wait). Try again when the drawing is done",
        format_duration(*.0)
    )]
    ComfyBusy(Duration),
    #[error("the language model could not be unloaded: {0}")]
    Unload(String),
    #[error("drawthru is stopping")]
    Stopping,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let side = if matches!(error, Error::ComfyBusy(_)) {
            Side::Comfy
        } else {
            Side::Upstream
        };
        Self::new(StatusCode::SERVICE_UNAVAILABLE, side, error)
    }
}

/// Hands out leases of the GPU. When it is not shared there are none, and nobody waits.
pub struct Gpu {
    config: config::Gpu,
    turns: Option<Arc<Turns>>,
    started: Arc<Notify>,
    warm_ups: WarmUps,
}

/// What a shared GPU takes.
struct Turns {
    /// A drawing brings its client's credentials, for the unload.
    scheduler: Scheduler<HeaderMap>,
    handover: Arc<Handover>,
}

impl Turns {
    async fn for_upstream(&self, model: &str, headers: &HeaderMap) -> Result<GpuLease, Error> {
        let handover = &self.handover;
        let credentials = upstream::credentials(headers);
        let deadline = Instant::now() + handover.config.wait;
        let mut page = Page::Clear;
        loop {
            let lease = lease(&self.scheduler, Tenant::Upstream, HeaderMap::new()).await?;
            // A handover has just cleared ComfyUI of everybody's jobs.
            let is_ready = page == Page::Busy
                || !lease.handover.is_zero()
                || handover.make_room_for(model, &credentials).await == Page::Clear;
            if is_ready {
                handover.lookout.note_request(model);
                return Ok(lease);
            }
            // Our drawings, and the chats that would be held for them, need not wait too.
            drop(lease);
            page = handover.wait_for_page(deadline).await;
        }
    }

    /// Gives up if somebody draws on ComfyUI's page, before or meanwhile.
    async fn warm_up(
        &self,
        model: &str,
        credentials: &HeaderMap,
        request: impl Future<Output = bool>,
    ) {
        if self.handover.has_page_jobs().await {
            return;
        }
        let load = async {
            if let Ok(_lease) = self.for_upstream(model, credentials).await {
                let mut attempt = warm_up::Attempt::new(&self.handover.metrics);
                attempt.outcome = if request.await { "done" } else { "failed" };
            }
        };
        tokio::select! {
            () = load => {}
            () = self.handover.next_page_job() => {}
        }
    }
}

impl Gpu {
    pub fn new(
        config: &config::Gpu,
        upstream: Arc<Upstream>,
        comfy: Comfy,
        metrics: Arc<Metrics>,
        tasks: &TaskTracker,
    ) -> Self {
        let mut gpu = Self {
            config: config.clone(),
            turns: None,
            started: Arc::default(),
            warm_ups: WarmUps::default(),
        };
        if !config.share {
            return gpu;
        }
        let handover = Arc::new(Handover {
            config: config.clone(),
            upstream,
            comfy,
            metrics,
            card: Mutex::default(),
            left_unfreed: Notify::new(),
            lookout: Default::default(),
        });
        let for_driver = handover.clone();
        let (scheduler, driver) = Scheduler::new(config.wait, move |tenant, credentials| {
            for_driver.clone().run(tenant, credentials)
        });
        let turns = gpu
            .turns
            .insert(Arc::new(Turns {
                scheduler,
                handover,
            }))
            .clone();
        let started = gpu.started.clone();
        tasks.spawn(async move {
            started.notified().await;
            tokio::select! {
                () = driver => {}
                () = revoke_when_silent(&turns.scheduler, &turns.handover.comfy) => {}
                () = free_after_silence(&turns.scheduler, &turns.handover) => {}
            }
        });
        gpu
    }

    /// Begins the turns, which first frees what ComfyUI holds. A mere check must not.
    pub fn start(&self) {
        self.started.notify_one();
    }

    /// None when the GPU is not shared.
    pub fn status(&self) -> Option<watch::Receiver<Status>> {
        Some(self.turns.as_ref()?.scheduler.status.clone())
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
        let Some(turns) = self.turns_for(model) else {
            return false;
        };
        let now = *turns.scheduler.status.borrow();
        now.holder == Tenant::Comfy || now.changing_hands || now.drawings_waiting > 0
    }

    /// Whether the GPU was taken from this lease, because its server had stopped answering.
    pub fn has_revoked(&self, lease: &GpuLease) -> bool {
        self.status().is_some_and(|status| {
            let now = *status.borrow();
            now.turn > lease.turn || now.changing_hands
        })
    }

    fn turns_for(&self, model: &str) -> Option<&Arc<Turns>> {
        if unload::is_ignored(&self.config, model) {
            None
        } else {
            self.turns.as_ref()
        }
    }

    /// Whether a request for `model` takes turns with ComfyUI.
    pub fn needs_lease(&self, model: &str) -> bool {
        self.turns_for(model).is_some()
    }

    /// Waits until `model` may be loaded. None when it needs no lease. `headers` are the request's.
    pub async fn for_upstream(
        &self,
        model: &str,
        headers: &HeaderMap,
    ) -> Result<Option<GpuLease>, Error> {
        let Some(turns) = self.turns_for(model) else {
            return Ok(None);
        };
        self.warm_ups.note_request(model);
        Box::pin(turns.for_upstream(model, headers)).await.map(Some)
    }

    /// Waits until the language model is unloaded. None when the GPU is not shared.
    pub async fn for_drawing(&self, credentials: &HeaderMap) -> Result<Option<GpuLease>, Error> {
        let Some(turns) = &self.turns else {
            return Ok(None);
        };
        lease(&turns.scheduler, Tenant::Comfy, credentials.clone())
            .await
            .map(Some)
    }

    /// Notes that a chat with `model` has come. The next message is more likely to follow this one than any before it.
    pub fn note_chat(&self, model: &str) -> Arrival {
        if self.needs_lease(model) {
            self.warm_ups.supersede(model)
        } else {
            Arrival::default()
        }
    }

    /// Notes that somebody draws with no model, and may go on doing so.
    pub fn note_direct_drawing(&self) {
        self.warm_ups.supersede("");
    }

    /// Whether more than one piece of work has the GPU.
    pub fn is_crowded(&self) -> bool {
        self.status()
            .is_some_and(|status| status.borrow().working > 1)
    }

    /// Has `request` load `model` for the next message of `chat`, when and while nobody else wants the GPU.
    /// `request` returns whether it has succeeded.
    pub fn warm_up<F: Future<Output = bool> + Send>(
        &self,
        chat: Arrival,
        model: String,
        credentials: HeaderMap,
        request: impl Fn() -> F + Send + Sync + 'static,
    ) {
        let Some(turns) = self.turns_for(&model).cloned() else {
            return;
        };
        self.warm_ups.start(chat, async move {
            let attempt = || turns.warm_up(&model, &credentials, request());
            idle::run(turns.scheduler.status.clone(), attempt).await;
        });
    }

    /// Has the turns end, once ComfyUI's work has and its memory is free.
    pub fn stop(&self) {
        self.warm_ups.supersede("");
        if let Some(turns) = &self.turns {
            turns.scheduler.stop();
        }
    }
}

/// For [`forward::relay`](crate::upstream::forward::relay): keeps the lease, and counts each piece as progress.
pub fn progress_of(lease: Option<GpuLease>) -> impl Fn() + Send + Unpin {
    move || lease.iter().for_each(GpuLease::note_progress)
}

async fn lease(
    scheduler: &Scheduler<HeaderMap>,
    tenant: Tenant,
    credentials: HeaderMap,
) -> Result<GpuLease, Error> {
    scheduler
        .lease(tenant, credentials)
        .await
        .map_err(|denial| match denial {
            Denial::Waited(wait) if tenant == Tenant::Comfy => Error::UpstreamBusy(wait),
            Denial::Waited(wait) => Error::ComfyBusy(wait),
            Denial::Handover(why) => Error::Unload(why),
            Denial::Stopping => Error::Stopping,
        })
}

/// Takes the GPU from a ComfyUI that has stopped answering, once a chat waits. Its drawings are left to go on, since
/// it may yet come back with their pictures.
async fn revoke_when_silent(scheduler: &Scheduler<HeaderMap>, comfy: &Comfy) {
    let is_blocking =
        |now: &Status| now.holder == Tenant::Comfy && now.working > 0 && now.requests_waiting > 0;
    let mut status = scheduler.status.clone();
    while let Ok(turn) = status.wait_for(is_blocking).await.map(|now| now.turn) {
        tokio::select! {
            () = comfy.silence() => scheduler.revoke(turn),
            _ = status.changed() => continue,
        }
        let _ = status.changed().await;
    }
}

/// Frees a ComfyUI that was silent at the handover, unless its next turn comes first.
async fn free_after_silence(scheduler: &Scheduler<HeaderMap>, handover: &Handover) {
    let mut status = scheduler.status.clone();
    loop {
        handover.left_unfreed.notified().await;
        let _ = status.wait_for(|now| now.holder == Tenant::Upstream).await;
        let next_turn = async { drop(status.wait_for(|now| now.holder == Tenant::Comfy).await) };
        tokio::select! {
            () = handover.free_once_it_answers() => {}
            () = next_turn => {}
        }
    }
}
