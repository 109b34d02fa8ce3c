//! Getting the GPU's memory back from ComfyUI.
//!
//! `/free` only sets a flag. The memory returns up to eight seconds later, or not until the flag is set again, and no
//! event says when. `vram_free - torch_vram_free` follows the driver on every version; neither field does alone.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Comfy, Error};

const LIMIT: Duration = Duration::from_secs(20);
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// About 300 MiB stay taken after the first job, and a desktop comes and goes.
const SLACK: u64 = 640 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Reading {
    /// What another program could allocate.
    available: u64,
    /// What torch holds. With dynamic VRAM this leaves out the models.
    torch: u64,
}

/// Whether the memory is back, given what was available before the drawings and when `/free` was first sent.
fn has_returned(before: Option<u64>, first: Reading, now: Reading, waited: Duration, steady: Duration) -> bool {
    let jumped = now.available > first.available + SLACK / 2;
    let as_before = before.is_none_or(|before| now.available + SLACK >= before);
    if jumped {
        // Less than before may be all that there is, if another program took some meanwhile.
        (as_before && now.torch < SLACK) || steady >= Duration::from_secs(2)
    } else {
        // Perhaps nothing was loaded. Dynamic VRAM shows that only by not rising within its half second.
        as_before && now.torch < SLACK && waited >= Duration::from_secs(1)
    }
}

impl Comfy {
    /// None when ComfyUI has no device with memory of its own.
    async fn reading(&self) -> Result<Option<Reading>, Error> {
        let stats: Value = self.json(self.get("/system_stats")).await?;
        let devices = stats["devices"].as_array().into_iter().flatten().filter(|device| device["type"] != "cpu");
        let readings = devices.map(|device| {
            let [free, reserved, torch] = ["vram_free", "torch_vram_free", "torch_vram_total"]
                .map(|key| device[key].as_f64().unwrap_or_default() as u64);
            // A Mac gives its whole memory for both.
            if device["type"] == "mps" {
                Reading { available: free, torch: 0 }
            } else {
                Reading { available: free.saturating_sub(reserved), torch }
            }
        });
        Ok(readings.reduce(|a, b| Reading { available: a.available + b.available, torch: a.torch + b.torch }))
    }

    pub async fn available_memory(&self) -> Option<u64> {
        Some(self.reading().await.ok()??.available)
    }

    /// Has ComfyUI unload its models, and waits for the memory. Returns whether it came in time.
    pub async fn free(&self, before: Option<u64>) -> Result<bool, Error> {
        // Not `free_memory`: that returns no more VRAM, and makes the next job read the weights from disk.
        let ask = || self.bytes(self.post("/free", &json!({"unload_models": true})));
        let waiting = async {
            let first = self.reading().await;
            ask().await?;
            let Some(first) = (if first.is_ok() { first } else { self.insist(|| self.reading()).await })? else {
                return Ok(());
            };
            let start = Instant::now();
            let (mut last, mut changed, mut asked) = (first, start, start);
            while !has_returned(before, first, last, start.elapsed(), changed.elapsed()) {
                sleep(Duration::from_millis(100)).await;
                if asked.elapsed() >= ASK_AGAIN {
                    asked = Instant::now();
                    let _ = ask().await;
                }
                let now = match self.reading().await {
                    Err(gone @ Error::Unreachable { .. }) => return Err(gone),
                    reading => reading.ok().flatten().unwrap_or(last),
                };
                if now.available.abs_diff(last.available) > SLACK / 8 {
                    changed = Instant::now();
                }
                last = now;
            }
            Ok(())
        };
        timeout(LIMIT, waiting).await.map_or(Ok(false), |done: Result<(), Error>| done.map(|()| true))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GB: u64 = 1 << 30;

    fn returned(before: Option<u64>, first: (u64, u64), now: (u64, u64), seconds: f64) -> bool {
        let reading = |(available, torch)| Reading { available: available * GB, torch: torch * GB };
        let time = Duration::from_secs_f64(seconds);
        has_returned(before.map(|before| before * GB), reading(first), reading(now), time, time)
    }

    #[test]
    fn memory_has_returned_only_after_its_jump() {
        for torch in [0, 10] {
            assert!(!returned(Some(23), (13, torch), (13, torch), 7.0));
            assert!(returned(Some(23), (13, torch), (23, 0), 0.1));
        }
    }

    #[test]
    fn with_nothing_loaded_or_nothing_known_the_wait_is_short_but_not_nil() {
        assert!(!returned(None, (13, 0), (13, 0), 0.4));
        assert!(!returned(None, (13, 10), (13, 10), 7.0));
        assert!(returned(Some(23), (23, 0), (23, 0), 1.0));
    }

    #[test]
    fn memory_that_another_program_took_is_not_awaited() {
        assert!(!returned(Some(23), (9, 10), (19, 0), 0.1));
        assert!(returned(Some(23), (9, 10), (19, 0), 2.0));
    }
}
