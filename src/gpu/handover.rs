//! What is done to the two servers when the GPU changes hands.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use hyper::header::HeaderMap;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout_at},
};

use super::{Tenant, page_jobs::Lookout};
use crate::{
    comfy::{self, Comfy, Expectation, Hosting, SILENCE},
    config,
    metrics::Metrics,
    upstream::{Upstream, unload},
};

const RECHECK: Duration = Duration::from_millis(200);

pub(super) struct Handover {
    pub(super) config: config::Gpu,
    pub(super) upstream: Arc<Upstream>,
    pub(super) comfy: Comfy,
    pub(super) metrics: Arc<Metrics>,
    pub(super) card: Mutex<Card>,
    /// Told when the upstream got the GPU from a ComfyUI that did not answer.
    pub(super) left_unfreed: Notify,
    pub(super) lookout: Lookout,
}

/// What is known of the GPU's memory.
#[derive(Default)]
pub(super) struct Card {
    expected: Expectation,
    /// Whether ComfyUI has had a turn since the last handover to the upstream, so that no language model is loaded.
    is_unloaded: bool,
    /// The newest job in ComfyUI's history when it was last freed.
    last_job: Option<String>,
}

/// Why the upstream gets the GPU although ComfyUI may still be on it.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unfreed {
    #[error("ComfyUI has answered nothing for {SILENCE:?}")]
    Silent,
    #[error("ComfyUI is still running other jobs after gpu.wait")]
    Busy,
    #[error("ComfyUI's memory could not be freed: {0}")]
    Failed(#[from] comfy::Error),
}

impl Handover {
    fn card(&self) -> MutexGuard<'_, Card> {
        self.card.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the GPU ready for `tenant`. Chat must go on whatever ComfyUI does, so a fault there is only logged.
    pub(super) async fn run(
        self: Arc<Self>,
        tenant: Tenant,
        credentials: Vec<HeaderMap>,
    ) -> Result<(), String> {
        if tenant == Tenant::Comfy {
            let unloaded = self
                .unload(credentials)
                .await
                .map_err(|why| why.to_string());
            return unloaded.inspect_err(|why| tracing::error!("unloading failed: {why}"));
        }
        self.unless_silent(self.free()).await;
        self.card().is_unloaded = false;
        Ok(())
    }

    /// Waits for `freeing` as long as ComfyUI answers at all. None if it has failed, which is then logged.
    pub(super) async fn unless_silent<T>(
        &self,
        freeing: impl Future<Output = Result<T, Unfreed>>,
    ) -> Option<T> {
        let freed = tokio::select! {
            biased;
            () = self.comfy.silence() => Err(Unfreed::Silent),
            freed = freeing => freed,
        };
        match &freed {
            Ok(_) | Err(Unfreed::Failed(comfy::Error::Down(_))) => {}
            Err(why) => {
                tracing::warn!("{why}; the upstream gets the GPU anyway");
                if matches!(why, Unfreed::Silent) {
                    self.left_unfreed.notify_one();
                }
            }
        }
        freed.ok()
    }

    async fn unload(&self, mut credentials: Vec<HeaderMap>) -> Result<(), unload::Error> {
        let spared = self.comfy.hosted_id();
        // One client's bad key must not fail the others' drawings.
        let unloaded = loop {
            let key = credentials.pop().unwrap_or_default();
            match self
                .upstream
                .unload(&self.config, spared.as_deref(), &key)
                .await
            {
                Err(unload::Error::Key(_)) if !credentials.is_empty() => {}
                outcome => break outcome?,
            }
        };
        self.metrics.unloads.inc_by(unloaded.into());
        self.lookout.note_unload();
        let before = match self.comfy.hosting().await {
            Ok(Hosting::Standalone | Hosting::Running) => self.comfy.memory().await,
            Ok(Hosting::Starting | Hosting::Stopped) | Err(_) => None,
        };
        let mut card = self.card();
        card.expected.before = before;
        card.is_unloaded = true;
        Ok(())
    }

    /// The memory's figures cannot tell this while a language model is on the card too.
    pub(super) async fn has_run_since_freed(&self) -> bool {
        let last_job = self.comfy.last_job().await;
        !last_job.is_ok_and(|last_job| last_job == self.card().last_job)
    }

    pub(super) async fn free(&self) -> Result<(), Unfreed> {
        match self.comfy.hosting().await {
            Ok(Hosting::Starting | Hosting::Stopped) => return Ok(()),
            // If llama-swap does run ComfyUI, a request for it would evict the language model.
            Err(why) if !self.card().is_unloaded => return Err(why.into()),
            Ok(Hosting::Standalone | Hosting::Running) | Err(_) => {}
        }
        self.wait_until_idle(Instant::now() + self.config.wait)
            .await?;
        let expected = self.card().expected;
        let (last_job, emptied) = tokio::join!(self.comfy.last_job(), self.comfy.free(expected));
        let emptied = emptied?;
        let mut card = self.card();
        card.last_job = last_job.unwrap_or_default();
        if card.is_unloaded {
            card.expected.emptied = emptied;
        }
        // The next time, the language model may be what takes up the difference.
        card.expected.before = None;
        Ok(())
    }

    /// Waits for everybody's jobs to end. Only an empty queue, or a ComfyUI that is not running, shows that they have.
    pub(super) async fn wait_until_idle(&self, deadline: Instant) -> Result<(), Unfreed> {
        let mut obstacle = Unfreed::Failed(comfy::Error::Slow);
        let idle = async {
            loop {
                match self.comfy.is_idle().await {
                    Ok(true) => return Ok(()),
                    Ok(false) => obstacle = Unfreed::Busy,
                    Err(down @ comfy::Error::Down(_)) => return Err(down.into()),
                    Err(why) => obstacle = why.into(),
                }
                sleep(RECHECK).await;
            }
        };
        let outcome = timeout_at(deadline, idle).await;
        outcome.unwrap_or(Err(obstacle))
    }

    /// A ComfyUI that comes back to life still has its model on the GPU, and may first finish its job.
    pub(super) async fn free_once_it_answers(&self) {
        // llama-swap has stopped its own ComfyUI for the language model.
        if !matches!(self.comfy.hosting().await, Ok(Hosting::Standalone)) {
            return;
        }
        loop {
            match self.comfy.is_idle().await {
                Ok(true) => break,
                Err(comfy::Error::Down(_)) => return,
                Ok(false) | Err(_) => sleep(Duration::from_secs(5)).await,
            }
        }
        if self.comfy.free(Expectation::default()).await.is_ok() {
            tracing::info!("ComfyUI answers again, and has given the GPU's memory back");
        }
    }
}
