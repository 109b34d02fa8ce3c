//! The responses that we have had a part in. A client may refer to one by its id, or to its items by theirs, and no
//! upstream holds it as the client saw it. They are kept in memory alone.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::header::HeaderValue;
use moka::{policy::EvictionPolicy, sync::Cache};

/// In bytes, for all clients together. The responses that were used longest ago go first.
const CAPACITY: u64 = 128 << 20;
const UNUSED_LIMIT: Duration = Duration::from_secs(24 * 60 * 60);
/// About what an entry costs beside its items.
const OVERHEAD: usize = 256;

/// What an id names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum IdKind {
    Response,
    Item,
}

/// An id counts only with the client's key that it was given to, since an upstream's ids can be easy to guess.
type Name = (Option<HeaderValue>, IdKind, String);

/// What an id stands for.
pub(super) struct Remembered {
    pub follows: Follows,
    /// Items with commas between them: the one item, or a response's input, as it was sent, and its output.
    pub items: Bytes,
}

/// What came before a response.
pub(super) enum Follows {
    Nothing,
    /// A response that is kept here too, by its id.
    Ours(String),
    Upstreams(String),
}

pub(super) struct Memory(Cache<Name, Arc<Remembered>>);

impl Default for Memory {
    fn default() -> Self {
        let weigh = |(.., id): &Name, remembered: &Arc<Remembered>| {
            u32::try_from(OVERHEAD + id.len() + remembered.items.len()).unwrap_or(u32::MAX)
        };
        let cache = Cache::builder()
            .max_capacity(CAPACITY)
            .weigher(weigh)
            .time_to_idle(UNUSED_LIMIT)
            .eviction_policy(EvictionPolicy::lru());
        Self(cache.build())
    }
}

impl Memory {
    pub(super) fn recall(
        &self,
        key: Option<&HeaderValue>,
        kind: IdKind,
        id: &str,
    ) -> Option<Arc<Remembered>> {
        self.0.get(&(key.cloned(), kind, id.to_owned()))
    }

    pub(super) fn remember(
        &self,
        key: Option<&HeaderValue>,
        kind: IdKind,
        id: &str,
        remembered: Remembered,
    ) {
        // A header shares the buffer of the request that it came in, which would then be kept too.
        let key = key.and_then(|key| HeaderValue::from_bytes(key.as_bytes()).ok());
        self.0
            .insert((key, kind, id.to_owned()), Arc::new(remembered));
    }

    pub(super) fn forget(&self, key: Option<&HeaderValue>, kind: IdKind, id: &str) {
        self.0.invalidate(&(key.cloned(), kind, id.to_owned()));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.entry_count() == 0
    }

    /// Evicts and counts entries now. The cache would otherwise put that off until it is used again.
    pub(super) fn settle(&self) {
        self.0.run_pending_tasks();
    }
}
