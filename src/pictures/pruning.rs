//! Keeps the picture folder within `pictures.max_size`. The folder may hold the user's own files, so a picture is
//! deleted only when a valid record beside it shows that it is ours.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicI64, Ordering},
    time::{Duration, SystemTime},
};

use bytesize::ByteSize;

use super::{Id, Record};
use crate::files;

/// A picture this young may be in an answer that is still being written, and is never deleted.
const YOUNG: Duration = Duration::from_secs(5);
/// A half-written file of this age was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(3600);
/// Pruning also clears this fraction of `max_size`, so that the next pictures need no scan of the folder.
const HEADROOM_DIVISOR: u64 = 20;

/// A picture with a valid record.
struct Stored {
    path: PathBuf,
    modified: SystemTime,
    /// In bytes, of the picture and its record together.
    size: u64,
}

pub(super) struct Pruner {
    dir: PathBuf,
    max_size: Option<u64>,
    /// How many more bytes may be saved before the folder is scanned again.
    allowance: AtomicI64,
}

impl Pruner {
    pub(super) fn new(dir: PathBuf, max_size: Option<u64>) -> Self {
        Self {
            dir,
            max_size,
            allowance: AtomicI64::new(0),
        }
    }

    /// Counts a picture that was saved. Returns whether it is time to [`prune`](Self::prune).
    pub(super) fn count(&self, size: usize) -> bool {
        let size = i64::try_from(size).unwrap_or(i64::MAX);
        self.max_size.is_some() && self.allowance.fetch_sub(size, Ordering::Relaxed) < size
    }

    /// Scans the folder, removes what a killed process left half written, and deletes the oldest pictures beyond
    /// `max_size`. This blocks.
    pub(super) fn prune(&self) {
        let Some(max_size) = self.max_size else {
            self.scan();
            return;
        };
        let headroom = max_size / HEADROOM_DIVISOR;
        // Pictures that are saved during the scan start no second one.
        self.allow(headroom);
        let mut pictures: Vec<Stored> = self.scan().into_iter().filter_map(ours).collect();
        pictures.sort_by_key(|picture| picture.modified);
        let before: u64 = pictures.iter().map(|picture| picture.size).sum();
        // The newest always stays.
        pictures.pop();
        let goal = if before > max_size {
            max_size - headroom
        } else {
            before
        };
        let mut total = before;
        let mut deleted = 0;
        for picture in pictures {
            if total <= goal || age(picture.modified) < YOUNG {
                break;
            }
            // The record goes last, so that an interruption leaves no picture that could never be deleted.
            if fs::remove_file(&picture.path).is_ok() {
                let _ = fs::remove_file(Record::path_beside(&picture.path));
                total -= picture.size;
                deleted += 1;
            }
        }
        // Replicas add to the folder unseen, so even an empty one is scanned again after the headroom.
        self.allow(headroom.min(max_size.saturating_sub(total)));
        if deleted > 0 {
            let freed = ByteSize(before - total);
            tracing::info!(
                "deleted the oldest pictures to stay within pictures.max_size: {deleted} ({freed})"
            );
        }
    }

    fn allow(&self, bytes: u64) {
        self.allowance
            .store(i64::try_from(bytes).unwrap_or(i64::MAX), Ordering::Relaxed);
    }

    /// Removes abandoned files, and returns those that are named like pictures of ours.
    fn scan(&self) -> Vec<PathBuf> {
        let mut by_stem: HashMap<PathBuf, Vec<PathBuf>> = HashMap::new();
        for entry in self.dir.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let path = entry.path();
            if name.starts_with(files::UNFINISHED) && is_abandoned(&path) {
                let _ = fs::remove_file(path);
            } else if self.max_size.is_some() && Id::parse(&name).is_some() {
                by_stem
                    .entry(path.with_extension(""))
                    .or_default()
                    .push(path);
            }
        }
        // Of two pictures beside one record, one is the user's own copy, and the record does not say which.
        by_stem
            .into_values()
            .filter(|paths| paths.len() == 1)
            .flatten()
            .collect()
    }
}

fn age(modified: SystemTime) -> Duration {
    modified.elapsed().unwrap_or_default()
}

fn is_abandoned(path: &Path) -> bool {
    path.metadata()
        .and_then(|file| file.modified())
        .is_ok_and(|modified| age(modified) > ABANDONED)
}

fn ours(path: PathBuf) -> Option<Stored> {
    let record_path = Record::path_beside(&path);
    Record::read(&record_path)?;
    let file = path.symlink_metadata().ok().filter(fs::Metadata::is_file)?;
    let size = file.len() + record_path.metadata().ok()?.len();
    Some(Stored {
        path,
        modified: file.modified().ok()?,
        size,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_is_scanned_once_for_each_twentieth_of_the_limit() {
        let dir = tempfile::tempdir().unwrap();
        let pruner = Pruner::new(dir.path().into(), Some(20_000));
        pruner.prune();
        let mut scans = 0;
        for _ in 0..1000 {
            if pruner.count(10) {
                pruner.prune();
                scans += 1;
            }
        }
        assert_eq!(scans, 9);
    }
}
