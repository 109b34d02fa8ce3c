//! A question that one task asks, and whose latest answer any number of readers share.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Notify, watch},
    time::{Instant, timeout},
};

/// How long a reader waits for a new answer before it makes do with the old one.
const READERS_WAIT: Duration = Duration::from_secs(1);

pub(super) struct Probe<T> {
    state: watch::Sender<State<T>>,
    wanted: Notify,
}

struct State<T> {
    answer: Option<Arc<T>>,
    /// None if the answer is known to be out of date.
    answered_at: Option<Instant>,
    asking_since: Option<Instant>,
}

/// What a reader gets.
pub(super) struct Sample<T> {
    /// None until the first answer has come.
    pub answer: Option<Arc<T>>,
    /// For how long a newer one has been awaited.
    pub overdue: Duration,
}

impl<T> Default for Probe<T> {
    fn default() -> Self {
        let state = State {
            answer: None,
            answered_at: None,
            asking_since: None,
        };
        Self {
            state: watch::Sender::new(state),
            wanted: Notify::new(),
        }
    }
}

impl<T> Probe<T> {
    /// An answer that is at most `max_age` old, if one can be had soon.
    pub(super) async fn sample(&self, max_age: Duration) -> Sample<T> {
        let is_fresh =
            |state: &State<T>| state.answered_at.is_some_and(|at| at.elapsed() < max_age);
        let mut state = self.state.subscribe();
        if !is_fresh(&state.borrow()) {
            self.wanted.notify_one();
            let _ = timeout(READERS_WAIT, state.wait_for(is_fresh)).await;
        }
        let state = state.borrow();
        Sample {
            answer: state.answer.clone(),
            overdue: state
                .asking_since
                .map(|since| since.elapsed())
                .unwrap_or_default(),
        }
    }

    pub(super) fn latest(&self) -> Option<Arc<T>> {
        self.state.borrow().answer.clone()
    }

    /// Has the next reader get a new answer, however young this one is.
    pub(super) fn expire(&self) {
        self.state.send_modify(|state| state.answered_at = None);
    }

    /// Returns when a reader wants a new answer.
    pub(super) async fn until_wanted(&self) {
        self.wanted.notified().await;
    }

    /// Gets a new answer from `question`, and shares it.
    pub(super) async fn ask(&self, question: impl Future<Output = T>) -> Arc<T> {
        self.state
            .send_modify(|state| state.asking_since = Some(Instant::now()));
        let answer = Arc::new(question.await);
        self.state.send_replace(State {
            answer: Some(answer.clone()),
            answered_at: Some(Instant::now()),
            asking_since: None,
        });
        answer
    }
}
