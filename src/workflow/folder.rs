//! A folder of the user's files.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::MAX_BYTES;
use crate::files;

/// A file as it was when listed. It compares unequal once the file has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct File {
    pub path: PathBuf,
    stamp: Option<(u64, SystemTime)>,
}

/// The files in `folder` with this ending in any letter case, by their names without it. A folder that does not exist has
/// none.
pub fn list(folder: &Path, ending: &str) -> io::Result<BTreeMap<String, File>> {
    let entries = match folder.read_dir() {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        entries => entries?,
    };
    let mut files = BTreeMap::new();
    for entry in entries {
        let path = entry?.path();
        let name = path
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        // Hidden files are those of editors, and macOS's "._NAME".
        if path
            .extension()
            .is_some_and(|end| end.eq_ignore_ascii_case(ending))
            && !name.starts_with('.')
        {
            let stamp = path
                .metadata()
                .and_then(|file| Ok((file.len(), file.modified()?)))
                .ok();
            files.insert(name, File { path, stamp });
        }
    }
    Ok(files)
}

impl File {
    /// Reads and parses the file. An error begins with its path.
    pub fn read<T, E: ToString>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<T, String> {
        let text = files::read_text(&self.path, MAX_BYTES).map_err(|why| self.blame(&why))?;
        parse(&text).map_err(|why| self.blame(&why))
    }

    pub fn blame(&self, why: &impl ToString) -> String {
        format!("{}: {}", self.path.display(), why.to_string())
    }
}
