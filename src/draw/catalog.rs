//! The workflows on offer, kept up with the user's folder and with ComfyUI's models.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use serde_json::Value;
use tokio::{sync::Mutex, time::Instant};

use super::tool::{self, Tool};
use crate::{
    comfy::{self, Comfy},
    config,
    tasks::blocking,
    workflow::{Installed, Workflow, builtin, folder},
};

const EVERY: Duration = Duration::from_secs(2);
/// A new custom node, or a model in a folder that is not watched, shows only in the full list.
const FULL_LIST_EVERY: Duration = Duration::from_secs(300);

/// What is on offer at one moment. A request keeps the one that it began with.
pub struct Shelf {
    /// The default first, then by name.
    pub workflows: Vec<Workflow>,
    pub tools: Vec<Tool>,
    /// Why files of the user's could not be loaded.
    pub faults: Vec<String>,
    pub built_in: bool,
    pub installed: Option<Arc<Installed>>,
}

impl Shelf {
    pub fn named(&self, name: &str) -> Option<&Workflow> {
        let name = name.trim().to_lowercase();
        self.workflows.iter().find(|workflow| workflow.name.to_lowercase() == name)
    }

    pub fn of_kind(&self, edits: bool) -> impl Iterator<Item = &Workflow> + Clone {
        self.workflows.iter().filter(move |workflow| workflow.edits() == edits)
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
}

pub struct Catalog {
    config: config::Draw,
    comfy: Comfy,
    shelf: ArcSwap<Shelf>,
    known: Mutex<Known>,
    /// ComfyUI's model folders when it was last asked in full. The lock is held while asking.
    listing: Mutex<Option<(Vec<Value>, Instant)>>,
}

impl Catalog {
    pub fn new(config: &config::Draw, comfy: Comfy) -> Self {
        let known = Known::default();
        let shelf = ArcSwap::from_pointee(known.shelf(config));
        Self { config: config.clone(), comfy, shelf, known: Mutex::new(known), listing: Mutex::default() }
    }

    pub fn shelf(&self) -> Arc<Shelf> {
        self.shelf.load_full()
    }

    fn publish(&self, known: &Known) {
        let shelf = Arc::new(known.shelf(&self.config));
        let old = self.shelf.swap(shelf.clone());
        let names = |shelf: &Shelf| shelf.workflows.iter().map(|workflow| workflow.name.clone()).collect::<Vec<_>>();
        if names(&old) != names(&shelf) {
            tracing::info!("workflows on offer: {}", names(&shelf).join(", "));
        }
    }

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
            && entries.iter().eq(known.files.iter().map(|(name, file)| (name, &file.entry)))
        {
            return;
        }
        known.files.retain(|name, _| entries.contains_key(name));
        for (name, entry) in entries {
            if known.files.get(&name).is_some_and(|file| file.entry == entry) {
                continue;
            }
            let (to_load, its_name) = (entry.clone(), name.clone());
            let loaded = blocking(move || to_load.load(&its_name)).await;
            let old = known.files.remove(&name).and_then(|file| file.workflow);
            let fault = loaded.as_ref().err().cloned();
            match (&fault, loaded.as_ref().ok().and_then(Workflow::fixed_seed)) {
                (Some(fault), _) => {
                    tracing::error!("{fault}{}", if old.is_some() { " (the old version stays)" } else { "" })
                }
                (_, Some(node)) => {
                    tracing::warn!("workflow {name:?}: node {node} has a fixed seed; put {{{{seed}}}} there")
                }
                _ => {}
            }
            known.files.insert(name, File { entry, workflow: loaded.ok().or(old), fault });
        }
        self.publish(&known);
    }

    /// What was known stays while ComfyUI is down, so that the tool's bytes, and with them the prompt cache, do too.
    pub async fn ask_comfy(&self) -> Result<(), comfy::Error> {
        let mut last = self.listing.lock().await;
        let listing = self.comfy.listing().await.inspect_err(|why| {
            if !matches!(why, comfy::Error::Slow) {
                *last = None;
            }
        })?;
        if last.as_ref().is_none_or(|(old, asked)| *old != listing || asked.elapsed() > FULL_LIST_EVERY) {
            let installed = self.comfy.installed().await?;
            let mut known = self.known.lock().await;
            known.installed = Some(Arc::new(installed));
            self.publish(&known);
            *last = Some((listing, Instant::now()));
        }
        Ok(())
    }

    /// Never ends. A ComfyUI that llama-swap runs is left alone, since asking would keep it from ever timing out.
    pub async fn watch(&self) {
        let folder = async {
            loop {
                tokio::time::sleep(EVERY).await;
                self.read_folder().await;
            }
        };
        let comfy = async {
            loop {
                tokio::time::sleep(EVERY).await;
                if self.comfy.hosted_and_running().await.is_none() {
                    let _ = self.ask_comfy().await;
                }
            }
        };
        tokio::join!(folder, comfy);
    }
}

impl Known {
    fn shelf(&self, config: &config::Draw) -> Shelf {
        let own = self.files.values().filter_map(|file| file.workflow.clone());
        let built_in = self.files.is_empty() && self.folder_fault.is_none();
        let mut workflows: Vec<Workflow> = match &self.installed {
            Some(installed) if built_in => builtin::available(installed),
            Some(installed) => own.map(|workflow| workflow.with_choices(installed)).collect(),
            None => own.collect(),
        };
        let default = config.default.as_deref().map(str::to_lowercase);
        workflows.sort_by_cached_key(|workflow| {
            let name = workflow.name.to_lowercase();
            // The default's own editor is the default for edits.
            (![&*name, name.trim_end_matches("-edit")].iter().any(|name| Some(*name) == default.as_deref()), name)
        });
        let faults =
            self.files.values().filter_map(|file| file.fault.clone()).chain(self.folder_fault.clone()).collect();
        Shelf {
            tools: tool::tools(&workflows, &config.instructions),
            workflows,
            faults,
            built_in,
            installed: self.installed.clone(),
        }
    }
}
