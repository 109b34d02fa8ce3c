//! Stand-ins for a model server and ComfyUI, and the real binary between them. The tests, the demo and the benchmarks
//! share this.
#![allow(dead_code, unreachable_pub, clippy::unwrap_used)]

pub mod apis;
pub mod comfy;
pub mod model;
pub mod process;
pub mod server;
pub mod upstream;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

/// Who has weights on the imaginary GPU.
#[derive(Default)]
pub struct Card {
    pub models: Vec<String>,
    pub comfy: bool,
    /// Each time that both had it, or that an unload cut a request.
    pub violations: Vec<&'static str>,
    pub unloads: usize,
}

pub type SharedCard = Arc<Mutex<Card>>;

/// Waits for something that must come about.
pub async fn until(what: &str, mut condition: impl FnMut() -> bool) {
    for _ in 0..20_000 {
        if condition() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
    panic!("waited in vain until {what}");
}

pub fn client() -> reqwest::Client {
    reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .tls_certs_only([])
        .build()
        .unwrap()
}
