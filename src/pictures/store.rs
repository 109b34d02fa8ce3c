//! The picture folder: `ID.png` beside `ID.json`. It holds no state of its own, so replicas can share it.

use std::{collections::HashMap, fs, io, path::PathBuf, sync::Arc};

use bytes::Bytes;
use moka::{policy::EvictionPolicy, sync::Cache};

use super::{Id, MAX_BYTES, Picture, Record, preview, pruning::Pruner};
use crate::{
    config,
    files::{self, Readers},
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
        let previews =
            Cache::builder().weigher(weigh).max_capacity(8 << 20).eviction_policy(EvictionPolicy::lru()).build();
        let pruner = Arc::new(Pruner::new(config.dir.clone(), config.max_size));
        Self { dir: Arc::new(config.dir.clone()), pruner, previews }
    }

    fn path(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    fn record_path(&self, id: Id) -> PathBuf {
        self.path(id).with_extension("json")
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

    pub async fn bytes(&self, id: Id) -> io::Result<Bytes> {
        let path = self.path(id);
        blocking(move || files::read(&path, MAX_BYTES).map(Bytes::from)).await
    }

    pub async fn picture(&self, id: Id) -> Option<Picture> {
        Picture::new(self.bytes(id).await.ok()?).ok()
    }

    /// The records that are still there.
    pub async fn records(&self, ids: Vec<Id>) -> HashMap<Id, Record> {
        let store = self.clone();
        let read = move |id| Some((id, Record::read(&store.record_path(id))?));
        blocking(move || ids.into_iter().filter_map(read).collect()).await
    }

    /// The picture as a data URL for a model to look at.
    pub async fn preview(&self, id: Id) -> Option<Arc<str>> {
        if let Some(url) = self.previews.get(&id) {
            return Some(url);
        }
        let picture = self.picture(id).await?;
        let url: Arc<str> =
            blocking(move || preview::for_model(&picture).map(|small| small.data_url())).await.ok()?.into();
        self.previews.insert(id, url.clone());
        Some(url)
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
