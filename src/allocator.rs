//! Giving freed memory back to the system.

use std::time::Duration;

const EVERY: Duration = Duration::from_secs(3);

/// mimalloc returns memory only in the course of later allocations, so a process that goes quiet after a burst would
/// keep its peak. This never ends.
pub async fn give_back_memory() {
    // Returning hundreds of megabytes takes tens of milliseconds, which the thread that serves does not have.
    std::thread::spawn(|| {
        loop {
            std::thread::sleep(EVERY);
            mimalloc::collect(true);
        }
    });
    loop {
        tokio::time::sleep(EVERY).await;
        // What other threads have freed of this thread's memory, only this thread can gather.
        mimalloc::collect(false);
    }
}
