//! Loading what is the user's own: workflows and presets from their folders, and what is saved in ComfyUI.

use std::{collections::BTreeMap, path::Path};

use serde_json::Value;

use super::{Catalog, Known};
use crate::{
    comfy,
    draw::preset::Preset,
    files,
    tasks::blocking,
    workflow::{self, Graph, Origin, Parameters, Workflow, editor, folder, import},
};

/// A workflow's file, and all else that it must be read again for.
#[derive(Clone, PartialEq)]
pub(super) struct Version<File> {
    file: File,
    /// It may declare parameters.
    sidecar: Option<folder::File>,
    /// An editor file means nothing without ComfyUI's classes.
    generation: u64,
}

impl Known {
    fn versions<File>(&self, files: BTreeMap<String, File>) -> BTreeMap<String, Version<File>> {
        let version = |(name, file): (String, File)| {
            let sidecar = self.sidecars.get(&name).map(|(file, _)| file.clone());
            (
                name,
                Version {
                    file,
                    sidecar,
                    generation: self.generation,
                },
            )
        };
        files.into_iter().map(version).collect()
    }

    fn parameters(&self, workflow: &str) -> Parameters {
        self.sidecars
            .get(workflow)
            .map(|(_, sidecar)| sidecar.parameters.clone())
            .unwrap_or_default()
    }
}

async fn list(
    folder: &Path,
    ending: &'static str,
) -> Result<BTreeMap<String, folder::File>, String> {
    let folder = folder.to_owned();
    blocking(move || {
        folder::list(&folder, ending).map_err(|why| format!("{}: {why}", folder.display()))
    })
    .await
}

/// Notes whether a folder could be listed, and returns whether that has changed.
fn note_listing<T>(noted: &mut Option<String>, listed: &Result<T, String>) -> bool {
    let fault = listed.as_ref().err().cloned();
    std::mem::replace(noted, fault.clone()) != fault
}

impl Catalog {
    /// Loads the files that have changed.
    pub async fn read_folders(&self) {
        let changes = [
            self.read_sidecars().await,
            self.read_graphs().await,
            self.read_presets().await,
        ];
        if changes.contains(&true) {
            self.publish();
        }
    }

    /// This and its like return whether anything has changed.
    async fn read_sidecars(&self) -> bool {
        let listed = list(&self.config.workflows, "toml").await.ok();
        let Some(changed) = listed.and_then(|listed| self.known().sidecars.compare(listed)) else {
            return false;
        };
        for (name, file) in changed {
            let to_read = file.clone();
            let loaded = blocking(move || to_read.read(files::from_toml)).await;
            self.known().sidecars.store(name, file, loaded);
        }
        true
    }

    async fn read_graphs(&self) -> bool {
        let listed = list(&self.config.workflows, "json").await;
        let has_changed = note_listing(&mut self.known().folder_fault, &listed);
        let versions = listed.ok().map(|listed| self.known().versions(listed));
        let Some(changed) = versions.and_then(|versions| self.known().files.compare(versions))
        else {
            return has_changed;
        };
        for (name, version) in changed {
            let loaded = self.load_file(&name, &version.file).await;
            self.known().files.store(name, version, loaded);
        }
        true
    }

    async fn read_presets(&self) -> bool {
        let listed = list(&self.config.presets, "toml").await;
        let has_changed = note_listing(&mut self.known().presets_fault, &listed);
        let Some(changed) = listed
            .ok()
            .and_then(|listed| self.known().presets.compare(listed))
        else {
            return has_changed;
        };
        for (name, file) in changed {
            let to_load = (name.clone(), file.clone());
            let loaded = blocking(move || Preset::load(&to_load.0, &to_load.1)).await;
            self.known().presets.store(name, file, loaded);
        }
        true
    }

    /// A graph with placeholders runs as written. An editor file is traced.
    async fn load_file(&self, name: &str, file: &folder::File) -> Result<Workflow, String> {
        let to_read = file.clone();
        let json: Value = blocking(move || {
            to_read.read(|text| serde_json::from_str(text).map_err(workflow::Error::from))
        })
        .await?;
        if editor::is_editor_file(&json) {
            return self.trace(name, json).await.map_err(|why| file.blame(&why));
        }
        let parameters = self.known().parameters(name);
        let name = name.to_owned();
        blocking(move || Workflow::new(&name, Graph::new(json)?, &parameters))
            .await
            .map_err(|why| file.blame(&why))
    }

    async fn trace(&self, name: &str, json: Value) -> Result<Workflow, import::Error> {
        let installed = self.known().installed.clone();
        let triggers = match &installed {
            Some(installed) if self.comfy.may_be_asked().await => {
                self.comfy.triggers(&json, installed).await
            }
            _ => Default::default(),
        };
        let parameters = self.known().parameters(name);
        let name = name.to_owned();
        blocking(move || {
            let context = import::Context {
                installed: installed.as_deref(),
                triggers,
                parameters,
                kept_pictures: &[],
            };
            Ok(import::propose(&json, &context)?.into_workflow(&name)?)
        })
        .await
    }

    /// Loads what has been saved in ComfyUI's page since it was last asked. What was known stays while it is down.
    pub async fn ask_for_saved(&self) -> Result<(), comfy::Error> {
        let listed = self
            .comfy
            .saved()
            .await
            .inspect_err(|error| self.note_failure(error))?;
        let versions = self.known().versions(listed);
        let Some(changed) = self.known().saved.compare(versions) else {
            return Ok(());
        };
        for (name, version) in changed {
            // One that cannot be fetched is tried again the next time.
            let Ok(bytes) = self.comfy.saved_file(&version.file).await else {
                continue;
            };
            let traced = async {
                self.trace(&name, blocking(move || import::read(&bytes)).await?)
                    .await
            };
            let loaded = match traced.await {
                Ok(mut workflow) => {
                    workflow.origin = Origin::Saved;
                    Ok(workflow)
                }
                Err(why) => Err(format!("drawthru/{name}, saved in ComfyUI: {why}")),
            };
            self.known().saved.store(name, version, loaded);
        }
        self.publish();
        Ok(())
    }
}
