//! Keeps the one warm-up that is still worth doing: that of the newest chat.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio_util::task::AbortOnDropHandle;

/// What a request to the upstream is for, as far as a warm-up cares.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Errand {
    /// A chat, or anything that may be one. The next message is more likely to follow this than an older one.
    Chat,
    /// A title or a review, which belongs to the chat before it.
    Aside,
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

    pub(super) fn note_request(&self, model: &str, errand: Errand) {
        let mut state = self.state();
        if errand == Errand::Chat || model != state.model {
            *state = State {
                newest: Arrival(state.newest.0 + 1),
                model: model.to_owned(),
                warm_up: None,
            };
        }
    }

    pub(super) fn cancel(&self) {
        self.state().warm_up = None;
    }

    pub(super) fn newest(&self) -> Arrival {
        self.state().newest
    }

    /// Starts `warm_up`, unless another chat or model has come since `chat`.
    pub(super) fn start(&self, chat: Arrival, warm_up: impl Future<Output = ()> + Send + 'static) {
        let mut state = self.state();
        if state.newest == chat {
            state.warm_up = Some(AbortOnDropHandle::new(tokio::spawn(warm_up)));
        }
    }
}
