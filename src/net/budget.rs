//! One budget for all the bodies that this process holds in memory.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::Notify;

pub const LIMIT: usize = 512 << 20;
/// The part of the budget that large bodies cannot have, so that ordinary chats pass during a flood of them.
const KEPT_FOR_SMALL: usize = 64 << 20;
const SMALL: usize = 1 << 20;
/// How long a request waits for room.
const WAIT: Duration = Duration::from_secs(20);

static USED: AtomicUsize = AtomicUsize::new(0);
static RELEASED: Notify = Notify::const_new();

/// What happens to a body when the budget is used up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// A client's request waits for room, and is then refused. It can be sent again.
    Wait,
    /// A picture or an answer is taken all the same, since refusing it would lose it.
    Overdraw,
}

pub struct Full;

/// Bytes that count against the budget until this is dropped.
#[derive(Default)]
pub struct Charge(usize);

impl Charge {
    /// Raises the charge to `size`.
    pub async fn raise(&mut self, size: usize, when_full: WhenFull) -> Result<(), Full> {
        if when_full == WhenFull::Overdraw {
            self.set(size);
            return Ok(());
        }
        if self.try_raise(size) {
            return Ok(());
        }
        let room = async {
            loop {
                let released = RELEASED.notified();
                if self.try_raise(size) {
                    return;
                }
                released.await;
            }
        };
        Box::pin(tokio::time::timeout(WAIT, room))
            .await
            .map_err(|_| Full)
    }

    fn try_raise(&mut self, size: usize) -> bool {
        let limit = if size <= SMALL {
            LIMIT
        } else {
            LIMIT - KEPT_FOR_SMALL
        };
        let has_room = used() - self.0 + size <= limit;
        if has_room {
            self.set(size);
        }
        has_room
    }

    fn set(&mut self, size: usize) {
        if size >= self.0 {
            USED.fetch_add(size - self.0, Ordering::Relaxed);
        } else {
            USED.fetch_sub(self.0 - size, Ordering::Relaxed);
            RELEASED.notify_waiters();
        }
        self.0 = size;
    }

    /// Ties the charge to `body`. It ends when the last slice of the result is dropped.
    pub fn attach(mut self, body: Vec<u8>) -> Bytes {
        self.set(body.len());
        Bytes::from_owner(Charged {
            body,
            _charge: self,
        })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}

struct Charged {
    body: Vec<u8>,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

/// Counts a body that exists already.
pub fn count(body: impl Into<Vec<u8>>) -> Bytes {
    Charge::default().attach(body.into())
}

/// The bytes that count against the budget now.
pub fn used() -> usize {
    USED.load(Ordering::Relaxed)
}
