//! One budget for all the bodies that this process holds in memory.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::tasks;

pub const LIMIT: usize = 512 << 20;
/// The part of the budget that large bodies cannot have, so that ordinary chats pass during a flood of them.
const KEPT_FOR_SMALL: usize = 64 << 20;
const SMALL: usize = 1 << 20;
/// The part that only one large body at a time can have. Without it, many bodies that had each come in part would wait
/// for each other's room until all were refused.
const KEPT_FOR_ONE: usize = 128 << 20;
/// How long a request waits for room.
const WAIT: Duration = Duration::from_secs(20);

static USED: AtomicUsize = AtomicUsize::new(0);
static RELEASED: Notify = Notify::const_new();
static PRECEDENCE: Semaphore = Semaphore::const_new(1);

/// What happens to a body when the budget is used up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenFull {
    /// A client's request waits for room, and is then refused. It can be sent again.
    Wait,
    /// A picture or an answer is taken all the same, since refusing it would lose it.
    Overdraw,
}

pub(super) struct Full;

/// Bytes that count against the budget until this is dropped.
#[derive(Default)]
pub(super) struct Charge {
    size: usize,
    /// The right to [`KEPT_FOR_ONE`].
    precedence: Option<SemaphorePermit<'static>>,
}

impl Charge {
    /// Raises the charge to `size`.
    pub(super) async fn raise(&mut self, size: usize, when_full: WhenFull) -> Result<(), Full> {
        if when_full == WhenFull::Overdraw {
            self.set(size);
            return Ok(());
        }
        if self.try_raise(size) {
            return Ok(());
        }
        let room = async {
            let mut precedence = std::pin::pin!(PRECEDENCE.acquire());
            loop {
                let released = RELEASED.notified();
                if self.try_raise(size) {
                    return;
                }
                tokio::select! {
                    () = released => {}
                    permit = &mut precedence, if size > SMALL && self.precedence.is_none() => self.precedence = permit.ok(),
                }
            }
        };
        Box::pin(tokio::time::timeout(WAIT, room))
            .await
            .map_err(|_| Full)
    }

    fn try_raise(&mut self, size: usize) -> bool {
        let limit = if size <= SMALL {
            LIMIT
        } else if self.precedence.is_some() {
            LIMIT - KEPT_FOR_SMALL
        } else {
            LIMIT - KEPT_FOR_SMALL - KEPT_FOR_ONE
        };
        let has_room = used() - self.size + size <= limit;
        if has_room {
            self.set(size);
        }
        has_room
    }

    fn set(&mut self, size: usize) {
        if size >= self.size {
            USED.fetch_add(size - self.size, Ordering::Relaxed);
        } else {
            USED.fetch_sub(self.size - size, Ordering::Relaxed);
            RELEASED.notify_waiters();
        }
        self.size = size;
    }

    /// Ties the charge to `body`. It ends when the last slice of the result is dropped.
    pub(super) fn attach(mut self, body: Vec<u8>) -> Bytes {
        self.set(body.len());
        self.precedence = None;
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

impl Drop for Charged {
    fn drop(&mut self) {
        tasks::discard(self.body.len(), std::mem::take(&mut self.body));
    }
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

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn bodies_that_have_each_come_in_part_all_get_their_turn() {
        let body = async |_| {
            let mut charge = Charge::default();
            for size in [14 << 20, 112 << 20] {
                charge.raise(size, WhenFull::Wait).await?;
                assert!(used() <= LIMIT);
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            Ok::<_, Full>(())
        };
        assert!(join_all((0..40).map(body)).await.iter().all(Result::is_ok));
    }
}
