//! Requests that the upstream has failed. Each is counted and logged, and has the upstream's health looked into.

use std::{
    sync::{Arc, Mutex, PoisonError},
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
    /// Why the last chat failed, if it did. An upstream can list its models and yet fail to run them.
    last_chat: Mutex<Option<String>>,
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
            last_chat: Mutex::default(),
            alarm: Notify::new(),
        }
    }

    fn note(&self, kind: &'static str, text: String) {
        self.metrics.upstream_errors.count(kind);
        self.alarm.notify_one();
        let mut last = self.last.lock().unwrap_or_else(PoisonError::into_inner);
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
    }

    pub(super) fn note_no_answer(&self, error: &Error) {
        self.note("no_answer", error.to_string());
    }

    /// Notes that a chat's stream ended, or gave an error, before its answer had ended.
    pub fn note_cut(&self) {
        let text = "the upstream's stream broke off in the middle of an answer";
        self.note("cut", text.into());
        self.set_last_chat(Some(text.into()));
    }

    /// `fault` must hold nothing of the chat. None is a success.
    pub fn set_last_chat(&self, fault: Option<String>) {
        *self
            .last_chat
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = fault;
    }

    pub fn last_chat(&self) -> Option<String> {
        self.last_chat
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    }

    /// Returns when there has been a fault since this last returned.
    pub async fn next(&self) {
        self.alarm.notified().await;
    }
}
