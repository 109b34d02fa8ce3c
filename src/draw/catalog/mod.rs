//! The workflows on offer, kept up with the user's folder, with what is saved in ComfyUI, and with its models.

mod own;
mod reloaded;
mod snapshot;

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, WeakShared},
    stream,
};
use own::Version;
use reloaded::Reloaded;
pub use snapshot::CatalogSnapshot;
use tokio::time::{Instant, sleep};

use crate::{
    comfy::{self, Comfy, Hosting, Listing, Saved},
    config,
    draw::preset::Preset,
    tasks::blocking,
    workflow::{
        Installed, Sidecar, Workflow, folder, import,
        ours::{Ours, templates},
    },
};

/// How often the user's workflows are listed, and ComfyUI's models while chats come in.
const EVERY: Duration = Duration::from_secs(2);
/// How often the models are listed while nobody chats. They may lie on a disk that sleeps.
const IDLE_EVERY: Duration = Duration::from_secs(60);
/// A new custom node, or a model in a folder that is not watched, shows only in the full list.
const FULL_LIST_EVERY: Duration = Duration::from_secs(300);
const TEMPLATES_AT_ONCE: usize = 4;

#[derive(Default)]
struct Known {
    files: Reloaded<Version<folder::File>, Workflow>,
    sidecars: Reloaded<folder::File, Sidecar>,
    folder_fault: Option<String>,
    saved: Reloaded<Version<Saved>, Workflow>,
    presets: Reloaded<folder::File, Preset>,
    presets_fault: Option<String>,
    installed: Option<Arc<Installed>>,
    /// Counts the times that ComfyUI has been found to have other nodes or models.
    generation: u64,
    /// ComfyUI's model folders when `installed` was asked for. None when ComfyUI may since have been restarted.
    listing: Option<Listing>,
    /// Whether `installed` must be asked for again, even if the listing is the same.
    is_due: bool,
    /// What the last search through the templates gave that came to its end.
    templates: templates::Found,
    ours: Ours,
}

type Refresh = BoxFuture<'static, Result<(), comfy::Error>>;

/// Keeps the snapshot that requests read up to date.
pub struct Catalog {
    config: config::Draw,
    comfy: Comfy,
    snapshot: ArcSwap<CatalogSnapshot>,
    /// Never locked while anything is awaited, so that a ComfyUI that hangs holds up nothing else.
    known: Mutex<Known>,
    /// The question to ComfyUI that is under way, which all who want an answer share.
    refresh: Mutex<Option<WeakShared<Refresh>>>,
    in_demand: AtomicBool,
}

impl Catalog {
    pub fn new(config: &config::Draw, comfy: &Comfy) -> Arc<Self> {
        let known = Known::default();
        Arc::new(Self {
            config: config.clone(),
            comfy: comfy.with_own_pulse(),
            snapshot: ArcSwap::from_pointee(known.snapshot(config)),
            known: Mutex::new(known),
            refresh: Mutex::default(),
            in_demand: AtomicBool::new(false),
        })
    }

    /// Notes that somebody is using the catalog, so that it is kept fresh.
    pub fn note_demand(&self) {
        self.in_demand.store(true, Ordering::Relaxed);
    }

    /// What is on offer now.
    pub fn snapshot(&self) -> Arc<CatalogSnapshot> {
        self.snapshot.load_full()
    }

    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn publish(&self) {
        let snapshot = Arc::new(self.known().snapshot(&self.config));
        let old = self.snapshot.swap(snapshot.clone());
        let names = |snapshot: &CatalogSnapshot| {
            let names = snapshot
                .workflows
                .iter()
                .map(|workflow| workflow.name.as_str());
            names.collect::<Vec<_>>().join(", ")
        };
        if names(&old) != names(&snapshot) {
            tracing::info!("workflows on offer: {}", names(&snapshot));
        }
        for workflow in &snapshot.workflows {
            if let Some(node) = workflow.fixed_seed()
                && old
                    .named(&workflow.name)
                    .and_then(Workflow::fixed_seed)
                    .is_none()
            {
                tracing::warn!(
                    "workflow {:?}: node {node} has a fixed seed; put {{{{seed}}}} there",
                    workflow.name
                );
            }
        }
    }

    /// A ComfyUI that was restarted may have other nodes and templates.
    fn note_failure(&self, error: &comfy::Error) {
        if matches!(
            error,
            comfy::Error::Down(_) | comfy::Error::Unreachable { .. }
        ) {
            self.known().listing = None;
        }
    }

    /// Brings the snapshot up to date with all that ComfyUI has.
    pub async fn ask_comfy(self: &Arc<Self>) -> Result<(), comfy::Error> {
        let refresh = {
            let mut running = self.refresh.lock().unwrap_or_else(PoisonError::into_inner);
            let joined = running
                .as_ref()
                .and_then(WeakShared::upgrade)
                .filter(|refresh| refresh.peek().is_none());
            let refresh = joined.unwrap_or_else(|| self.clone().refresh().boxed().shared());
            *running = refresh.downgrade();
            refresh
        };
        refresh.await
    }

    /// What was known stays while ComfyUI is down, so that the tool's bytes, and with them the prompt cache, do too.
    async fn refresh(self: Arc<Self>) -> Result<(), comfy::Error> {
        let listing = self
            .comfy
            .listing()
            .await
            .inspect_err(|error| self.note_failure(error))?;
        let is_same = self.known().listing.as_ref() == Some(&listing);
        if !is_same || self.known().is_due {
            self.ask_for_models(listing).await?;
            self.read_folders().await;
        }
        // A proxy in front of ComfyUI may keep its users' files to itself.
        let _ = self.ask_for_saved().await;
        Ok(())
    }

    async fn ask_for_models(&self, listing: Listing) -> Result<(), comfy::Error> {
        let earlier = self.known().installed.clone();
        let installed = Arc::new(self.comfy.installed(earlier.as_deref()).await?);
        let has_same_classes =
            earlier.is_some_and(|earlier| earlier.class_count() == installed.class_count());
        let is_same = has_same_classes && self.known().listing.as_ref() == Some(&listing);
        let has_same_models = has_same_classes
            && self
                .known()
                .listing
                .as_ref()
                .is_some_and(|old| old.has_models_of(&listing));
        let failure = if has_same_models {
            None
        } else {
            self.search_templates(&installed).await.err()
        };
        let found = self.known().templates.clone();
        let to_search = installed.clone();
        let mut ours = blocking(move || Ours::new(&to_search, found)).await;
        ours.notes.extend(
            failure
                .as_ref()
                .map(|why| format!("ComfyUI's templates cannot be read: {why}")),
        );
        {
            let mut known = self.known();
            known.is_due = installed.unread().next().is_some();
            known.listing = if failure.is_none() {
                Some(listing)
            } else {
                None
            };
            known.generation += u64::from(!is_same);
            known.installed = Some(installed);
            known.ours = ours;
        }
        self.publish();
        Ok(())
    }

    /// This asks for nothing unless some model has no built-in workflow.
    async fn search_templates(&self, installed: &Arc<Installed>) -> Result<(), comfy::Error> {
        let to_search = installed.clone();
        let Some(mut search) = blocking(move || templates::Search::new(&to_search)).await else {
            self.known().templates = templates::Found::default();
            return Ok(());
        };
        let index = self.comfy.template("index").await?.unwrap_or_default();
        let listed = blocking(move || {
            templates::listed(&serde_json::from_slice(&index).unwrap_or_default())
        })
        .await;
        let fetch = |listed: templates::Listed| async move {
            (self.comfy.template(&listed.name).await, listed)
        };
        let mut files = stream::iter(listed)
            .map(fetch)
            .buffer_unordered(TEMPLATES_AT_ONCE);
        while let Some((file, listed)) = files.next().await {
            let file = match file {
                Ok(Some(file)) => file,
                // One template that cannot be had must not cost the others.
                Ok(None) | Err(comfy::Error::Status { .. }) => continue,
                Err(error) => return Err(error),
            };
            let installed = installed.clone();
            search = blocking(move || {
                search.consider(listed, &import::read(&file).unwrap_or_default(), &installed);
                search
            })
            .await;
        }
        self.known().templates = search.finish();
        Ok(())
    }

    /// Follows the folder and ComfyUI. This never ends.
    pub async fn watch(self: &Arc<Self>) {
        let folder = async {
            loop {
                sleep(EVERY).await;
                self.read_folders().await;
            }
        };
        tokio::join!(folder, self.watch_comfy());
    }

    async fn watch_comfy(self: &Arc<Self>) {
        let mut asked = Instant::now();
        let mut asked_in_full = Instant::now();
        loop {
            sleep(EVERY).await;
            // Asking a ComfyUI that llama-swap runs would evict the language model, or defeat its time-out.
            if !matches!(self.comfy.hosting().await, Ok(Hosting::Standalone)) {
                continue;
            }
            let is_wanted = self.in_demand.swap(false, Ordering::Relaxed)
                || self.snapshot().installed.is_none();
            if !is_wanted && asked.elapsed() < IDLE_EVERY {
                let _ = self.ask_for_saved().await;
                continue;
            }
            asked = Instant::now();
            if asked_in_full.elapsed() > FULL_LIST_EVERY {
                asked_in_full = Instant::now();
                self.known().is_due = true;
            }
            let _ = self.ask_comfy().await;
        }
    }
}
