//! The picture folder: `ID.png` beside `ID.json`. It holds no state of its own, so replicas can share it.

use std::{
    collections::{HashMap, HashSet},
    fs, io,
    path::PathBuf,
    sync::Arc,
};

use moka::{future::Cache, policy::EvictionPolicy};

use super::{Id, MAX_BYTES, Picture, Record, preview, pruning::Pruner};
use crate::{
    config,
    files::{self, Readers},
    net::budget,
    tasks::blocking,
};

#[derive(Clone)]
pub struct Store {
    dir: Arc<PathBuf>,
    pruner: Arc<Pruner>,
    previews: Cache<Id, Arc<str>>,
}

impl Store {
    pub fn new(config: &config::Pictures) -> Self {
        let weigh = |_: &Id, url: &Arc<str>| u32::try_from(url.len()).unwrap_or(u32::MAX);
        let previews = Cache::builder()
            .weigher(weigh)
            .max_capacity(8 << 20)
            .eviction_policy(EvictionPolicy::lru())
            .build();
        let pruner = Arc::new(Pruner::new(config.dir.clone(), config.max_size));
        Self {
            dir: Arc::new(config.dir.clone()),
            pruner,
            previews,
        }
    }

    fn path(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    fn record_path(&self, id: Id) -> PathBuf {
        Record::path_beside(&self.path(id))
    }

    /// When this returns, both files would survive a power cut.
    pub async fn save(&self, id: Id, picture: &Picture, record: &Record) -> io::Result<()> {
        let store = self.clone();
        let bytes = picture.bytes.clone();
        let record = serde_json::to_vec_pretty(record)?;
        let size = bytes.len() + record.len();
        blocking(move || {
            // The record comes first, since a picture without one would never be pruned.
            files::write_whole(&store.record_path(id), &record, Readers::Owner)?;
            files::write_whole(&store.path(id), &bytes, Readers::Owner)
                .inspect_err(|_| drop(fs::remove_file(store.record_path(id))))?;
            // Windows and some network file systems cannot sync a folder.
            let _ = fs::File::open(&*store.dir).and_then(|folder| folder.sync_all());
            io::Result::Ok(())
        })
        .await?;
        if self.pruner.count(size) {
            self.prune_soon();
        }
        Ok(())
    }

    /// The picture's file, and its length.
    pub async fn open(&self, id: Id) -> io::Result<(tokio::fs::File, u64)> {
        let path = self.path(id);
        blocking(move || {
            let file = fs::File::open(path)?;
            let length = file.metadata()?.len();
            Ok((file.into(), length))
        })
        .await
    }

    /// None when the picture is gone or damaged.
    pub async fn picture(&self, id: Id) -> Option<Picture> {
        let path = self.path(id);
        blocking(move || Picture::new(budget::count(files::read(&path, MAX_BYTES).ok()?)).ok())
            .await
    }

    /// The records that are still there.
    pub async fn records(&self, ids: HashSet<Id>) -> HashMap<Id, Record> {
        let store = self.clone();
        let read = move |id| Some((id, Record::read(&store.record_path(id))?));
        blocking(move || ids.into_iter().filter_map(read).collect()).await
    }

    /// The picture as a data URL for a model to look at. Chats that want it at the same time share the work.
    pub async fn preview(&self, id: Id) -> Option<Arc<str>> {
        let make = async {
            let picture = self.picture(id).await?;
            let small = picture
                .process(|picture| preview::for_model(&picture).map(|small| small.data_url()))
                .await;
            Some(small.ok()?.into())
        };
        self.previews.optionally_get_with(id, make).await
    }

    /// Whether a picture could be saved now.
    pub async fn probe(&self) -> io::Result<()> {
        let dir = self.dir.clone();
        blocking(move || files::probe(&dir)).await
    }

    /// Brings the folder within `pictures.max_size`, in the background.
    pub fn prune_soon(&self) {
        let pruner = self.pruner.clone();
        tokio::task::spawn_blocking(move || pruner.prune());
    }
}
