//! drawthru under a cap on its memory: first with the largest requests that it takes, then with faults on every side.
//! Linux only; see `docs/performance.md`.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;
mod faults;
mod large;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::path::Path;

use support::process::{self, Process};

/// The cap is on memory that can be written, whether or not it has been. Past it, the process aborts.
const MEMORY_CAP: usize = 2 << 30;

async fn capped_drawthru(home: &Path, upstream: &str, comfy: &str, settings: &str) -> Process {
    let mut command = process::command("/usr/bin/prlimit", home);
    command.args([&format!("--data={MEMORY_CAP}"), common::BINARY]);
    common::start(command, home, upstream, comfy, settings).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    if common::is_picked("large") {
        large::run().await;
    }
    if common::is_picked("faults") {
        faults::run().await;
    }
}
