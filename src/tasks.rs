//! Running work off the one thread that serves.

use tokio::sync::Semaphore;

/// Up to this many bytes, work takes a few milliseconds at worst, and a change of thread would cost more CPU than it.
pub const SMALL: usize = 512 * 1024;
/// Work on more bytes than this is done one piece at a time, since each piece needs a few times its size in memory.
const LARGE: usize = 16 << 20;

/// Runs disk or image work on the blocking pool.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(done) => done,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is stopping, and is about to drop the caller too.
        Err(_) => std::future::pending().await,
    }
}

/// Runs work on `size` bytes where it delays nobody else's tokens: small work at once, and the rest on the pool.
pub async fn by_size<T: Send + 'static>(
    size: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if size <= SMALL {
        work()
    } else {
        Box::pin(apart(size, work)).await
    }
}

/// Runs work on `size` bytes on the pool, however few they are. A small file may decode to a large picture.
pub async fn apart<T: Send + 'static>(size: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    static ONE_LARGE: Semaphore = Semaphore::const_new(1);
    let permit = if size > LARGE {
        ONE_LARGE.acquire().await.ok()
    } else {
        None
    };
    blocking(move || {
        // The work goes on even if its caller leaves, so the permit goes with it.
        let _permit = permit;
        work()
    })
    .await
}

/// Drops something of `size` bytes. Unmapping a hundred megabytes takes tens of milliseconds.
pub fn discard(size: usize, value: impl Send + 'static) {
    if size > LARGE
        && let Ok(runtime) = tokio::runtime::Handle::try_current()
    {
        runtime.spawn_blocking(move || drop(value));
    }
}
