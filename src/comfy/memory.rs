//! Getting the GPU's memory back from ComfyUI.
//!
//! `/free` only sets a flag. The memory returns up to eight seconds later, or not until the flag is set again, and no
//! event says when. `vram_free - torch_vram_free` follows the driver on every version; neither field does alone.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{Comfy, Error, client::insist};

const LIMIT: Duration = Duration::from_secs(20);
const ASK_AGAIN: Duration = Duration::from_millis(500);
/// About 300 MiB stay taken after the first job, and a desktop comes and goes.
const SLACK: u64 = 640 << 20;
/// Figures that have not moved for this long are not going to. Dynamic VRAM returns 5 GB in half a second, and other
/// versions show at once, in what torch has spare, that they have begun.
const SETTLED: Duration = Duration::from_secs(2);

const SLOWEST_RELEASE: Duration = Duration::from_secs(10);

/// The memory of ComfyUI's devices at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    total: u64,
    /// What another program could allocate.
    available: u64,
    /// What torch holds. With dynamic VRAM this leaves out the models.
    torch: u64,
    /// The part of `torch` that is not in use.
    spare: u64,
}

impl Reading {
    fn is_nearly_empty(self) -> bool {
        self.available + 2 * SLACK >= self.total
    }

    fn has_moved_from(self, other: Self) -> bool {
        self.available
            .abs_diff(other.available)
            .max(self.spare.abs_diff(other.spare))
            > SLACK / 8
    }
}

/// What is known of how the card looks with nothing of ComfyUI's on it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Expectation {
    /// When ComfyUI's turn began. It may then have held a model of somebody else's, so this is only a lower bound.
    pub before: Option<Reading>,
    /// After an earlier turn, once ComfyUI had let go of everything.
    pub emptied: Option<Reading>,
}

/// What `/free` is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Request {
    /// Moves the models to RAM, from where the next job has them soonest.
    Offload,
    /// Drops them. Under `--highvram`, `--gpu-only` and unified memory, nothing less frees the GPU.
    Drop,
}

#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Returned,
    Wait,
    /// Offloading has done what it can, and torch still holds models.
    Drop,
}

/// Whether the memory is back, when the figures have stood at `now` for `steady` since `request` was first sent.
fn judge(
    expected: Expectation,
    first: Reading,
    now: Reading,
    request: Request,
    steady: Duration,
) -> Verdict {
    let reaches = |goal: Reading| now.available + SLACK >= goal.available;
    let torch_is_clear = now.torch < expected.emptied.map_or(0, |emptied| emptied.torch) + SLACK;
    let is_as_before = expected.before.is_none_or(reaches);
    let is_as_emptied = expected
        .emptied
        .is_some_and(|emptied| emptied.available > 0 && reaches(emptied));
    if torch_is_clear && is_as_before && (now.is_nearly_empty() || is_as_emptied) {
        return Verdict::Returned;
    }
    // Torch has let go of a model, and is about to hand its memory to the driver.
    let is_releasing = now.spare > SLACK && steady < SLOWEST_RELEASE;
    if steady < SETTLED || is_releasing {
        return Verdict::Wait;
    }
    let has_risen = now.available > first.available + SLACK / 2;
    match request {
        Request::Offload if !(torch_is_clear && (has_risen || is_as_before)) => Verdict::Drop,
        // Less than before may be all that there is, if another program took some meanwhile.
        _ if has_risen || is_as_before => Verdict::Returned,
        _ => Verdict::Wait,
    }
}

/// One of a device's figures.
pub(super) fn bytes(device: &Value, key: &str) -> u64 {
    device[key].as_f64().unwrap_or_default() as u64
}

/// Whether a device's figures for torch are torch's. A Mac and a CPU give their whole memory there too.
fn tells_of_torch(device: &Value) -> bool {
    !matches!(device["type"].as_str(), Some("mps" | "cpu"))
}

/// What another program could allocate on a device.
pub(super) fn available(device: &Value) -> u64 {
    if tells_of_torch(device) {
        bytes(device, "vram_free").saturating_sub(bytes(device, "torch_vram_free"))
    } else {
        bytes(device, "vram_free")
    }
}

/// None when no device has memory of its own.
fn read(stats: &Value) -> Option<Reading> {
    let mut sum = None;
    let devices = stats["devices"].as_array()?;
    for device in devices.iter().filter(|device| device["type"] != "cpu") {
        let sum: &mut Reading = sum.get_or_insert_default();
        // DirectML's figures are constants. With a total that is never reached, its wait is a fixed one.
        if device["type"] == "privateuseone" {
            sum.total += 1 << 40;
            continue;
        }
        sum.total += bytes(device, "vram_total");
        sum.available += available(device);
        if tells_of_torch(device) {
            sum.torch += bytes(device, "torch_vram_total");
            sum.spare += bytes(device, "torch_vram_free");
        }
    }
    sum
}

fn first_request(stats: &Value) -> Request {
    let mut flags = stats["system"]["argv"].as_array().into_iter().flatten();
    let mut devices = stats["devices"].as_array().into_iter().flatten();
    if flags.any(|flag| flag == "--highvram" || flag == "--gpu-only")
        || devices.any(|device| device["type"] == "mps")
    {
        Request::Drop
    } else {
        Request::Offload
    }
}

impl Comfy {
    pub(super) async fn stats(&self) -> Result<Value, Error> {
        self.client.json(self.client.get("/system_stats")).await
    }

    /// None when ComfyUI does not answer, or has no device with memory of its own.
    pub async fn memory(&self) -> Option<Reading> {
        read(&self.stats().await.ok()?)
    }

    async fn ask_to_free(&self, request: Request) -> Result<(), Error> {
        let body = json!({"unload_models": true, "free_memory": request == Request::Drop});
        self.client
            .fetch(self.client.post("/free", &body))
            .await
            .map(drop)
    }

    /// Has ComfyUI unload its models, and waits for the memory. Returns how the card then looks, if ComfyUI has one.
    pub async fn free(&self, expected: Expectation) -> Result<Option<Reading>, Error> {
        timeout(LIMIT, self.free_unbounded(expected))
            .await
            .unwrap_or(Err(Error::MemoryKept(LIMIT)))
    }

    async fn free_unbounded(&self, expected: Expectation) -> Result<Option<Reading>, Error> {
        let stats = insist(|| self.stats()).await?;
        let mut request = first_request(&stats);
        insist(|| self.ask_to_free(request)).await?;
        let Some(first) = read(&stats) else {
            return Ok(None);
        };
        let mut now = first;
        let mut steady_since = Instant::now();
        let mut asked = Instant::now();
        loop {
            match judge(expected, first, now, request, steady_since.elapsed()) {
                Verdict::Returned => return Ok(Some(now)),
                Verdict::Wait => {}
                Verdict::Drop => {
                    request = Request::Drop;
                    steady_since = Instant::now();
                }
            }
            sleep(Duration::from_millis(100)).await;
            if asked.elapsed() >= ASK_AGAIN {
                asked = Instant::now();
                let _ = self.ask_to_free(request).await;
            }
            let next = match self.stats().await {
                Err(down @ Error::Down(_)) => return Err(down),
                stats => stats.ok().as_ref().and_then(read),
            };
            // Figures that could not be read are not known to have stood still.
            if next.is_none_or(|next| next.has_moved_from(now)) {
                steady_since = Instant::now();
            }
            now = next.unwrap_or(now);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gigabytes that are available, that torch holds, and that torch has spare, on a card of 24.
    fn card(available: u64, torch: u64, spare: u64) -> Reading {
        Reading {
            total: 24 << 30,
            available: available << 30,
            torch: torch << 30,
            spare: spare << 30,
        }
    }

    #[test]
    fn each_course_of_the_figures_has_its_verdict() {
        use Request::Offload;
        use Verdict::{Drop, Returned, Wait};
        let after = |before| Expectation {
            before: Some(card(before, 0, 0)),
            emptied: None,
        };
        let known = Expectation {
            emptied: Some(card(20, 0, 0)),
            ..after(20)
        };
        let loaded = card(13, 10, 0);
        let dynamic = card(8, 0, 0);
        #[rustfmt::skip]
        let rows = [
            ("an empty card", after(23), loaded, card(23, 0, 0), Offload, 0, Returned),
            ("as after the last turn", known, loaded, card(20, 0, 0), Offload, 0, Returned),
            ("nothing has happened yet", after(23), loaded, loaded, Offload, 1, Wait),
            ("an old version takes seconds", after(23), loaded, card(13, 10, 10), Offload, 7, Wait),
            ("offloading moves nothing", after(23), loaded, loaded, Offload, 2, Drop),
            ("offloading moves only a part", after(23), loaded, card(15, 8, 0), Offload, 2, Drop),
            ("dropping moves nothing", after(23), loaded, loaded, Request::Drop, 7, Wait),
            ("dynamic VRAM has not returned", after(23), dynamic, dynamic, Request::Drop, 7, Wait),
            ("an earlier model has yet to go", after(8), dynamic, dynamic, Offload, 1, Wait),
            ("ours went before an earlier one", after(13), dynamic, card(13, 0, 0), Offload, 0, Wait),
            ("another program took some", after(23), loaded, card(19, 0, 0), Offload, 2, Returned),
            ("the language model is there", Expectation::default(), dynamic, dynamic, Offload, 2, Returned),
        ];
        for (case, expected, first, now, request, seconds, verdict) in rows {
            assert_eq!(
                judge(expected, first, now, request, Duration::from_secs(seconds)),
                verdict,
                "{case}"
            );
        }
    }

    #[test]
    fn constant_figures_get_a_short_fixed_wait() {
        let gigabyte = 1 << 30;
        let device = json!({"type": "privateuseone", "vram_total": gigabyte, "vram_free": gigabyte,
            "torch_vram_total": gigabyte, "torch_vram_free": gigabyte});
        let now = read(&json!({"devices": [device]})).unwrap();
        let expected = Expectation {
            before: Some(now),
            emptied: None,
        };
        let verdicts = [Duration::ZERO, SETTLED]
            .map(|steady| judge(expected, now, now, Request::Offload, steady));
        assert_eq!(verdicts, [Verdict::Wait, Verdict::Returned]);
    }
}
