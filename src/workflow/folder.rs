//! The user's folder of workflows.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{Graph, MAX_BYTES, Sidecar, Workflow};
use crate::files;

#[derive(Clone, Debug, PartialEq, Eq)]
struct File {
    path: PathBuf,
    stamp: Option<(u64, SystemTime)>,
}

/// The files of one workflow as they were when listed. It compares unequal once either has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    graph: File,
    sidecar: Option<File>,
}

/// The workflows in `folder`, by name. A folder that does not exist has none.
pub fn list(folder: &Path) -> io::Result<BTreeMap<String, Entry>> {
    let paths: Vec<PathBuf> = match folder.read_dir() {
        Err(why) if why.kind() == io::ErrorKind::NotFound => Vec::new(),
        entries => entries?
            .map(|entry| entry.map(|entry| entry.path()))
            .collect::<io::Result<_>>()?,
    };
    let ending_in = |wanted: &'static str| {
        paths
            .iter()
            .filter(move |path| {
                path.extension()
                    .is_some_and(|end| end.eq_ignore_ascii_case(wanted))
            })
            .filter_map(|path| {
                // Hidden files are those of editors, and macOS's "._NAME".
                let name = Some(path.file_stem()?.to_string_lossy())
                    .filter(|name| !name.starts_with('.'))?;
                let stamp = path
                    .metadata()
                    .and_then(|file| Ok((file.len(), file.modified()?)))
                    .ok();
                Some((
                    name.into_owned(),
                    File {
                        path: path.clone(),
                        stamp,
                    },
                ))
            })
    };
    let sidecars: BTreeMap<String, File> = ending_in("toml")
        .map(|(name, file)| (name.to_lowercase(), file))
        .collect();
    let entry = |(name, graph): (String, File)| {
        let sidecar = sidecars.get(&name.to_lowercase()).cloned();
        (name, Entry { graph, sidecar })
    };
    Ok(ending_in("json").map(entry).collect())
}

impl File {
    fn read<T, E: ToString>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, String> {
        let text = files::read_text(&self.path, MAX_BYTES).map_err(|why| why.to_string());
        text.and_then(|text| parse(&text).map_err(|why| why.to_string()))
            .map_err(|why| format!("{}: {why}", self.path.display()))
    }
}

impl Entry {
    /// An error begins with the file's path.
    pub fn load(&self, name: &str) -> Result<Workflow, String> {
        let sidecar = self
            .sidecar
            .as_ref()
            .map(|file| file.read(files::from_toml::<Sidecar>))
            .transpose()?;
        self.graph
            .read(|text| Workflow::new(name, Graph::parse(text)?, sidecar.unwrap_or_default()))
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [Some(&self.graph), self.sidecar.as_ref()]
            .into_iter()
            .flatten()
            .map(|file| file.path.as_path())
    }
}
