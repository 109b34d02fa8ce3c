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

/// What an id stands for.
pub(super) struct Remembered {
    /// The upstream's own response that the items follow, as a JSON string.
    pub follows: Option<Bytes>,
    /// Items with commas between them: the one item, or all of a response's input and output.
    pub items: Bytes,
}

/// An id counts only with the key that it was given to, since an upstream's ids can be easy to guess.
type Name = (Option<HeaderValue>, String);

pub(super) struct Memory(Cache<Name, Arc<Remembered>>);

impl Default for Memory {
    fn default() -> Self {
        let weigh = |(_, id): &Name, remembered: &Arc<Remembered>| {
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
    pub(super) fn recall(&self, key: Option<&HeaderValue>, id: &str) -> Option<Arc<Remembered>> {
        self.0.get(&(key.cloned(), id.to_owned()))
    }

    pub(super) fn remember(&self, key: Option<&HeaderValue>, id: &str, remembered: Remembered) {
        // A header shares the buffer of the request that it came in, which would then be kept too.
        let key = key.and_then(|key| HeaderValue::from_bytes(key.as_bytes()).ok());
        self.0.insert((key, id.to_owned()), Arc::new(remembered));
    }

    /// Makes room now, where the cache would wait for more use.
    pub(super) fn settle(&self) {
        self.0.run_pending_tasks();
    }
}
