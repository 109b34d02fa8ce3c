//! Requests that the upstream has failed. Each is counted and logged, and has the upstream's health looked into.

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::{Method, StatusCode, Uri};
use tokio::{sync::Notify, time::Instant};

use super::Error;
use crate::{metrics::Metrics, wording::shorten};

/// A fault that goes on is logged once in this time.
const LOG_AGAIN: Duration = Duration::from_secs(10);

pub struct Faults {
    metrics: Arc<Metrics>,
    last: Mutex<Option<Logged>>,
    /// Whether the last request that gave the upstream work to do has failed, in a way that asking for its models
    /// would not show.
    is_failing: AtomicBool,
    alarm: Notify,
}

struct Logged {
    text: String,
    at: Instant,
}

impl Faults {
    pub(super) fn new(metrics: Arc<Metrics>) -> Self {
        Self {
            metrics,
            last: Mutex::default(),
            is_failing: AtomicBool::new(false),
            alarm: Notify::new(),
        }
    }

    fn last(&self) -> MutexGuard<'_, Option<Logged>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, kind: &'static str, text: String) {
        self.metrics.upstream_errors.count(kind);
        self.alarm.notify_one();
        let mut last = self.last();
        let is_repeat = last
            .as_ref()
            .is_some_and(|last| last.text == text && last.at.elapsed() < LOG_AGAIN);
        if !is_repeat {
            tracing::warn!("{text}");
            *last = Some(Logged {
                text,
                at: Instant::now(),
            });
        }
    }

    /// Neither the query nor the upstream's own words are logged, since they may hold a prompt.
    pub(super) fn note_response(&self, method: &Method, target: &Uri, status: StatusCode) {
        if status.is_server_error() {
            let path = shorten(target.path(), 100);
            self.note(
                "status_5xx",
                format!("the upstream answered {method} {path} with {status}"),
            );
        }
        if method == Method::POST && !status.is_client_error() {
            self.is_failing
                .store(status.is_server_error(), Ordering::Relaxed);
        }
    }

    pub(super) fn note_no_answer(&self, error: &Error) {
        self.note("no_answer", error.to_string());
        self.is_failing.store(!error.is_down, Ordering::Relaxed);
    }

    /// Notes that a chat's stream ended before its answer did.
    pub fn note_cut(&self) {
        self.note(
            "cut",
            "the upstream's stream broke off in the middle of an answer".into(),
        );
        self.is_failing.store(true, Ordering::Relaxed);
    }

    /// The last fault, unless a request has succeeded since.
    pub fn standing(&self) -> Option<String> {
        if !self.is_failing.load(Ordering::Relaxed) {
            return None;
        }
        self.last().as_ref().map(|last| last.text.clone())
    }

    /// Returns when there has been a fault since this last returned.
    pub async fn next(&self) {
        self.alarm.notified().await;
    }
}
