//! Jobs from ComfyUI's own page take no turn, so the language model looks out for them before it is loaded.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use hyper::header::HeaderMap;
use tokio::time::{Instant, sleep};

use super::handover::{Handover, Unfreed};
use crate::{
    comfy::Hosting,
    upstream::unload::{self, Kind},
};

/// How often a warm-up looks for a job that it should give way to.
const LOOK_AGAIN: Duration = Duration::from_millis(500);

/// Whether ComfyUI's page stands in the way of a model.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Page {
    Clear,
    Busy,
}

/// What is known of the upstream since it was last unloaded.
#[derive(Default)]
struct Known {
    /// The name in the last request that was let through. The upstream's list may have another for the same model.
    last_model: Option<String>,
    listing: Listing,
}

#[derive(Clone, Copy, Default)]
enum Listing {
    #[default]
    Untried,
    Of(Kind),
    /// The upstream does not tell what it has loaded.
    Missing,
}

#[derive(Default)]
pub(super) struct Lookout {
    known: Mutex<Known>,
    /// Held while ComfyUI is being cleared, so that requests that come together do it once.
    clearing: tokio::sync::Mutex<()>,
}

impl Lookout {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_unload(&self) {
        *self.known() = Known::default();
    }

    pub(super) fn note_request(&self, model: &str) {
        let last_model = &mut self.known().last_model;
        if !model.is_empty() || last_model.is_none() {
            *last_model = Some(model.to_owned());
        }
    }
}

impl Handover {
    /// Frees what the page has left, if a request for `model` would load it. The name is empty if it is not known.
    pub(super) async fn make_room_for(&self, model: &str, credentials: &HeaderMap) -> Page {
        if self.is_loaded(model, credentials).await {
            return Page::Clear;
        }
        let _clearing = self.lookout.clearing.lock().await;
        // An error is no sign of a job, and a chat is not held for it.
        self.unless_silent(self.clear_page())
            .await
            .unwrap_or(Page::Clear)
    }

    /// Waits for the page's jobs to end, but not beyond `deadline`.
    pub(super) async fn wait_for_page(&self, deadline: Instant) -> Page {
        let ended = self.unless_silent(self.wait_until_idle(deadline)).await;
        if ended.is_some() && Instant::now() < deadline {
            Page::Clear
        } else {
            Page::Busy
        }
    }

    pub(super) async fn next_page_job(&self) {
        loop {
            sleep(LOOK_AGAIN).await;
            if self.has_page_jobs().await {
                return;
            }
        }
    }

    /// Whether somebody is drawing on ComfyUI's page, as far as can be told.
    pub(super) async fn has_page_jobs(&self) -> bool {
        matches!(self.comfy.hosting().await, Ok(Hosting::Standalone))
            && matches!(self.comfy.is_idle().await, Ok(false))
    }

    async fn is_loaded(&self, model: &str, credentials: &HeaderMap) -> bool {
        let last_model = self.lookout.known().last_model.clone();
        let was_last = last_model.is_some_and(|last| last == model || model.is_empty());
        let Some(loaded) = self.loaded_models(credentials).await else {
            return was_last;
        };
        let is_it = |name: &String| {
            was_last
                || model.is_empty()
                || name.trim_end_matches(":latest") == model.trim_end_matches(":latest")
        };
        loaded
            .iter()
            .any(|name| is_it(name) && !unload::is_ignored(&self.config, name))
    }

    async fn loaded_models(&self, credentials: &HeaderMap) -> Option<Vec<String>> {
        let listing = self.lookout.known().listing;
        match listing {
            Listing::Missing => None,
            Listing::Of(kind) => self.upstream.list(kind, credentials).await.ok()?,
            Listing::Untried => match self.upstream.loaded(credentials).await {
                Ok((kind, models)) => {
                    self.lookout.known().listing = Listing::Of(kind);
                    Some(models)
                }
                Err(unload::Error::UnknownKind) => {
                    self.lookout.known().listing = Listing::Missing;
                    None
                }
                Err(_) => None,
            },
        }
    }

    async fn clear_page(&self) -> Result<Page, Unfreed> {
        // llama-swap stops its own ComfyUI for the language model.
        if self.comfy.hosting().await? != Hosting::Standalone {
            return Ok(Page::Clear);
        }
        if !self.comfy.is_idle().await? {
            return Ok(Page::Busy);
        }
        if self.has_run_since_freed().await {
            self.free().await?;
        }
        Ok(Page::Clear)
    }
}
