//! The picture folder: `ID.png` beside `ID.json`. It holds no state of its own, so replicas can share it.

use std::{
    collections::HashMap,
    fs, io,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use moka::{policy::EvictionPolicy, sync::Cache};

use super::{Id, MAX_BYTES, Picture, Record, preview};
use crate::{
    config,
    files::{self, Readers},
    tasks::blocking,
};

/// A picture this young may be in an answer that is still being written, and is never deleted.
const YOUNG: Duration = Duration::from_secs(5);
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct Store {
    dir: Arc<PathBuf>,
    max_size: Option<u64>,
    previews: Cache<Id, Arc<str>>,
}

impl Store {
    pub fn new(config: &config::Pictures) -> Self {
        let weigh = |_: &Id, url: &Arc<str>| u32::try_from(url.len()).unwrap_or(u32::MAX);
        let previews =
            Cache::builder().weigher(weigh).max_capacity(8 << 20).eviction_policy(EvictionPolicy::lru()).build();
        Self { dir: Arc::new(config.dir.clone()), max_size: config.max_size, previews }
    }

    fn path(&self, id: Id) -> PathBuf {
        self.dir.join(id.to_string())
    }

    fn record_path(&self, id: Id) -> PathBuf {
        self.path(id).with_extension("json")
    }

    /// When this returns, both files would survive a power cut.
    pub async fn save(&self, id: Id, picture: &Picture, record: &Record) -> io::Result<()> {
        let (store, bytes, record) = (self.clone(), picture.bytes.clone(), serde_json::to_vec_pretty(record)?);
        blocking(move || {
            files::write_whole(&store.path(id), &bytes, Readers::Owner)?;
            files::write_whole(&store.record_path(id), &record, Readers::Owner)
                .inspect_err(|_| drop(fs::remove_file(store.path(id))))?;
            // Windows and some network file systems cannot sync a folder.
            let _ = fs::File::open(&*store.dir).and_then(|folder| folder.sync_all());
            io::Result::Ok(())
        })
        .await?;
        if self.max_size.is_some() {
            self.tidy_soon();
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
        let read = move |id| Some((id, Record::parse(&files::read(&store.record_path(id), MAX_BYTES).ok()?)?));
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

    pub fn tidy_soon(&self) {
        let store = self.clone();
        tokio::task::spawn_blocking(move || store.tidy());
    }

    /// Removes what a killed process left half written, and the oldest pictures beyond `max_size`. No other file is
    /// touched.
    fn tidy(&self) {
        let age = |time: SystemTime| time.elapsed().unwrap_or_default();
        let mut pictures = Vec::new();
        for entry in self.dir.read_dir().into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy().into_owned();
            let stat = || entry.metadata().and_then(|file| Ok((file.modified()?, file.len()))).ok();
            if name.starts_with(files::UNFINISHED) && stat().is_some_and(|(time, _)| age(time) > ABANDONED) {
                let _ = fs::remove_file(entry.path());
            } else if let Some(id) = Id::parse(&name).filter(|_| self.max_size.is_some()) {
                let record = self.record_path(id).metadata().map_or(0, |record| record.len());
                pictures.extend(stat().map(|(time, size)| (time, size + record, id)));
            }
        }
        pictures.sort_by_key(|(time, ..)| std::cmp::Reverse(*time));
        let mut total = 0;
        for (place, (time, size, id)) in pictures.into_iter().enumerate() {
            total += size;
            if place > 0 && self.max_size.is_some_and(|limit| total > limit) && age(time) > YOUNG {
                let _ = (fs::remove_file(self.record_path(id)), fs::remove_file(self.path(id)));
            }
        }
    }
}
