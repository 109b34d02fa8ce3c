//! Keeps the one warm-up that is still worth doing: that of the newest chat.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio_util::task::AbortOnDropHandle;

use crate::metrics::Metrics;

/// One request of a warm-up, which is counted when it ends or is dropped.
pub(super) struct Attempt<'m> {
    metrics: &'m Metrics,
    pub(super) outcome: &'static str,
}

impl<'m> Attempt<'m> {
    pub(super) fn new(metrics: &'m Metrics) -> Self {
        Self {
            metrics,
            outcome: "cancelled",
        }
    }
}

impl Drop for Attempt<'_> {
    fn drop(&mut self) {
        self.metrics.warm_ups.count(self.outcome);
    }
}

/// A place in the order in which chats have come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Arrival(u64);

#[derive(Default)]
struct State {
    newest: Arrival,
    model: String,
    /// It waits or runs, and is cancelled by being dropped.
    warm_up: Option<AbortOnDropHandle<()>>,
}

#[derive(Default)]
pub(super) struct WarmUps(Mutex<State>);

impl WarmUps {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Ends the warm-up of every chat so far, begun or not.
    pub(super) fn supersede(&self, model: &str) -> Arrival {
        let mut state = self.state();
        *state = State {
            newest: Arrival(state.newest.0 + 1),
            model: model.to_owned(),
            warm_up: None,
        };
        state.newest
    }

    /// A request for the newest chat's own model may be its title, and only delays its warm-up.
    pub(super) fn note_request(&self, model: &str) {
        if self.state().model != model {
            self.supersede(model);
        }
    }

    /// Starts `warm_up`, unless something has superseded `chat`.
    pub(super) fn start(&self, chat: Arrival, warm_up: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.state();
        if state.newest == chat {
            state.warm_up = Some(AbortOnDropHandle::new(tokio::spawn(warm_up)));
        }
    }
}
