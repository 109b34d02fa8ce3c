//! The workflows on offer, kept up with the user's folder and with ComfyUI's models.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{
        Arc, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use arc_swap::ArcSwap;
use futures_util::{
    FutureExt,
    future::{BoxFuture, WeakShared},
};
use serde_json::Value;
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::tool::{self, Tool};
use crate::{
    comfy::{self, Comfy, Hosting},
    config,
    tasks::blocking,
    workflow::{Installed, Purpose, Workflow, builtin, folder},
};

/// How often the folder is read, and ComfyUI is asked while chats come in.
const EVERY: Duration = Duration::from_secs(2);
/// How often ComfyUI is asked while nobody chats.
const IDLE_EVERY: Duration = Duration::from_secs(60);
/// A new custom node, or a model in a folder that is not watched, shows only in the full list.
const FULL_LIST_EVERY: Duration = Duration::from_secs(300);

/// What is on offer at one moment. A request keeps the one that it began with.
pub struct CatalogSnapshot {
    /// The default first, then by name.
    pub workflows: Vec<Workflow>,
    pub tools: Vec<Tool>,
    /// Why files of the user's could not be loaded.
    pub faults: Vec<String>,
    pub built_in: bool,
    pub installed: Option<Arc<Installed>>,
}

impl CatalogSnapshot {
    /// The workflow of this name, in any letter case.
    pub fn named(&self, name: &str) -> Option<&Workflow> {
        let name = name.trim().to_lowercase();
        self.workflows
            .iter()
            .find(|workflow| workflow.name.to_lowercase() == name)
    }

    /// The default comes first.
    pub fn for_purpose(&self, purpose: Purpose) -> impl Iterator<Item = &Workflow> + Clone {
        self.workflows
            .iter()
            .filter(move |workflow| workflow.purpose() == purpose)
    }
}

struct File {
    entry: folder::Entry,
    /// The last version that loaded.
    workflow: Option<Workflow>,
    fault: Option<String>,
}

#[derive(Default)]
struct Known {
    files: BTreeMap<String, File>,
    folder_fault: Option<String>,
    installed: Option<Arc<Installed>>,
    /// ComfyUI's model folders when `installed` was asked for. None when it must be asked for again.
    listing: Option<Vec<Value>>,
}

type Refresh = BoxFuture<'static, Result<(), comfy::Error>>;

/// Keeps the snapshot that requests read up to date.
pub struct Catalog {
    config: config::Draw,
    comfy: Comfy,
    snapshot: ArcSwap<CatalogSnapshot>,
    known: Mutex<Known>,
    /// The question to ComfyUI that is under way, which all who want an answer share.
    refresh: std::sync::Mutex<Option<WeakShared<Refresh>>>,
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
            refresh: std::sync::Mutex::default(),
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

    fn publish(&self, known: &Known) {
        let snapshot = Arc::new(known.snapshot(&self.config));
        let old = self.snapshot.swap(snapshot.clone());
        let names = |snapshot: &CatalogSnapshot| {
            snapshot
                .workflows
                .iter()
                .map(|workflow| workflow.name.clone())
                .collect::<Vec<_>>()
        };
        if names(&old) != names(&snapshot) {
            tracing::info!("workflows on offer: {}", names(&snapshot).join(", "));
        }
    }

    /// Loads the files that have changed. One that no longer loads keeps its old version.
    pub async fn read_folder(&self) {
        let mut known = self.known.lock().await;
        let folder: PathBuf = self.config.workflows.clone();
        let entries = match blocking(move || folder::list(&folder)).await {
            Ok(entries) => entries,
            Err(why) => {
                let fault = format!("{}: {why}", self.config.workflows.display());
                if known.folder_fault.replace(fault).is_none() {
                    self.publish(&known);
                }
                return;
            }
        };
        if known.folder_fault.take().is_none()
            && entries
                .iter()
                .eq(known.files.iter().map(|(name, file)| (name, &file.entry)))
        {
            return;
        }
        known.files.retain(|name, _| entries.contains_key(name));
        for (name, entry) in entries {
            if known
                .files
                .get(&name)
                .is_some_and(|file| file.entry == entry)
            {
                continue;
            }
            let to_load = entry.clone();
            let its_name = name.clone();
            let loaded = blocking(move || to_load.load(&its_name)).await;
            let old = known.files.remove(&name).and_then(|file| file.workflow);
            let fault = loaded.as_ref().err().cloned();
            match (&fault, loaded.as_ref().ok().and_then(Workflow::fixed_seed)) {
                (Some(fault), _) => {
                    tracing::error!(
                        "{fault}{}",
                        if old.is_some() {
                            " (the old version stays)"
                        } else {
                            ""
                        }
                    )
                }
                (_, Some(node)) => {
                    tracing::warn!(
                        "workflow {name:?}: node {node} has a fixed seed; put {{{{seed}}}} there"
                    )
                }
                _ => {}
            }
            known.files.insert(
                name,
                File {
                    entry,
                    workflow: loaded.ok().or(old),
                    fault,
                },
            );
        }
        self.publish(&known);
    }

    /// Brings the snapshot up to date with ComfyUI's models.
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
        let listing = self.comfy.listing().await;
        let earlier = {
            let mut known = self.known.lock().await;
            match &listing {
                Ok(listing) if known.listing.as_ref() == Some(listing) => return Ok(()),
                Err(comfy::Error::Slow) => {}
                // A ComfyUI that was restarted may have other nodes.
                Ok(_) | Err(_) => known.listing = None,
            }
            known.installed.clone()
        };
        let listing = listing?;
        let installed = self.comfy.installed(earlier.as_deref()).await?;
        let mut known = self.known.lock().await;
        if installed.unread().next().is_none() {
            known.listing = Some(listing);
        }
        known.installed = Some(Arc::new(installed));
        self.publish(&known);
        Ok(())
    }

    /// Follows the folder and ComfyUI. This never ends.
    pub async fn watch(self: &Arc<Self>) {
        let folder = async {
            loop {
                sleep(EVERY).await;
                self.read_folder().await;
            }
        };
        tokio::join!(folder, self.watch_comfy());
    }

    async fn watch_comfy(self: &Arc<Self>) {
        let mut asked = Instant::now();
        let mut asked_in_full = Instant::now();
        loop {
            sleep(EVERY).await;
            let is_wanted = self.in_demand.swap(false, Ordering::Relaxed)
                || self.snapshot().installed.is_none();
            if !is_wanted && asked.elapsed() < IDLE_EVERY {
                continue;
            }
            asked = Instant::now();
            // Asking a ComfyUI that llama-swap runs would evict the language model, or defeat its time-out.
            if !matches!(self.comfy.hosting().await, Ok(Hosting::Standalone)) {
                continue;
            }
            if asked_in_full.elapsed() > FULL_LIST_EVERY {
                asked_in_full = Instant::now();
                self.known.lock().await.listing = None;
            }
            let _ = self.ask_comfy().await;
        }
    }
}

impl Known {
    fn snapshot(&self, config: &config::Draw) -> CatalogSnapshot {
        let own = self.files.values().filter_map(|file| file.workflow.clone());
        let built_in = self.files.is_empty() && self.folder_fault.is_none();
        let mut workflows: Vec<Workflow> = match &self.installed {
            Some(installed) if built_in => builtin::available(installed),
            Some(installed) => own
                .map(|workflow| workflow.with_choices(installed))
                .collect(),
            None => own.collect(),
        };
        let default = config.default.as_deref().map(str::to_lowercase);
        workflows.sort_by_cached_key(|workflow| {
            let name = workflow.name.to_lowercase();
            // The default's own editor is the default for edits.
            (
                ![&*name, name.trim_end_matches("-edit")]
                    .iter()
                    .any(|name| Some(*name) == default.as_deref()),
                name,
            )
        });
        let faults = self
            .files
            .values()
            .filter_map(|file| file.fault.clone())
            .chain(self.folder_fault.clone())
            .collect();
        CatalogSnapshot {
            tools: tool::tools(&workflows, &config.instructions),
            workflows,
            faults,
            built_in,
            installed: self.installed.clone(),
        }
    }
}
