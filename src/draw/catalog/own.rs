//! Loading the user's own workflows: from the folder, and from what is saved in ComfyUI.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use super::Catalog;
use crate::{
    comfy, files,
    tasks::blocking,
    workflow::{self, Graph, Installed, Origin, Workflow, editor, folder, import},
};

/// A file, and the list of classes that it was read with, since an editor file means nothing without that.
pub(super) type WithClasses<File> = (File, u64);

fn with_classes<File>(
    files: BTreeMap<String, File>,
    generation: u64,
) -> BTreeMap<String, WithClasses<File>> {
    files
        .into_iter()
        .map(|(name, file)| (name, (file, generation)))
        .collect()
}

impl Catalog {
    /// Loads the files that have changed.
    pub async fn read_folder(&self) {
        let folder = self.config.workflows.clone();
        let listed = blocking(move || {
            Ok::<_, std::io::Error>((
                folder::list(&folder, "json")?,
                folder::list(&folder, "toml")?,
            ))
        })
        .await;
        let fault = listed
            .as_ref()
            .err()
            .map(|why| format!("{}: {why}", self.config.workflows.display()));
        let mut has_changed =
            std::mem::replace(&mut self.known().folder_fault, fault.clone()) != fault;
        if let Ok((graphs, sidecars)) = listed {
            let (installed, generation) = self.known().classes();
            let graphs = self.known().files.compare(with_classes(graphs, generation));
            let sidecars = self.known().sidecars.compare(sidecars);
            has_changed |= graphs.is_some() || sidecars.is_some();
            for (name, file) in sidecars.unwrap_or_default() {
                let to_read = file.clone();
                let loaded = blocking(move || to_read.read(files::from_toml)).await;
                self.known().sidecars.store(name, file, loaded);
            }
            for (name, stamp) in graphs.unwrap_or_default() {
                let loaded = self.load_file(&name, &stamp.0, installed.clone()).await;
                self.known().files.store(name, stamp, loaded);
            }
        }
        if has_changed {
            self.publish();
        }
    }

    /// A graph with placeholders runs as written. An editor file is traced.
    async fn load_file(
        &self,
        name: &str,
        file: &folder::File,
        installed: Option<Arc<Installed>>,
    ) -> Result<Workflow, String> {
        let to_read = file.clone();
        let json: Value = blocking(move || {
            to_read.read(|text| serde_json::from_str(text).map_err(workflow::Error::from))
        })
        .await?;
        if editor::is_editor_file(&json) {
            return self
                .trace(name, json, installed)
                .await
                .map_err(|why| file.blame(&why));
        }
        let name = name.to_owned();
        blocking(move || Workflow::new(&name, Graph::new(json)?))
            .await
            .map_err(|why| file.blame(&why))
    }

    async fn trace(
        &self,
        name: &str,
        json: Value,
        installed: Option<Arc<Installed>>,
    ) -> Result<Workflow, import::Error> {
        let triggers = match &installed {
            Some(installed) if self.comfy.may_be_asked().await => {
                self.comfy.triggers(&json, installed).await
            }
            _ => Default::default(),
        };
        let name = name.to_owned();
        blocking(move || {
            let context = import::Context {
                installed: installed.as_deref(),
                triggers,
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
        let (installed, generation) = self.known().classes();
        let Some(changed) = self.known().saved.compare(with_classes(listed, generation)) else {
            return Ok(());
        };
        let mut outcome = Ok(());
        for (name, stamp) in changed {
            let bytes = match self.comfy.saved_file(&stamp.0).await {
                Ok(bytes) => bytes,
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            };
            let traced = match blocking(move || import::read(&bytes)).await {
                Ok(json) => self.trace(&name, json, installed.clone()).await,
                Err(why) => Err(why),
            };
            let loaded = match traced {
                Ok(mut workflow) => {
                    workflow.origin = Origin::Saved;
                    Ok(workflow)
                }
                Err(why) => Err(format!("drawthru/{name}, saved in ComfyUI: {why}")),
            };
            self.known().saved.store(name, stamp, loaded);
        }
        self.publish();
        outcome
    }
}
