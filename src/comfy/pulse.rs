//! Notices when ComfyUI has stopped answering, whichever request it is that waits.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::{Instant, sleep};

/// How long ComfyUI may leave every request unanswered before chats stop waiting for it.
pub const SILENCE: Duration = Duration::from_secs(20);
/// After a pause this long with no request, nothing is known of ComfyUI any more.
const PAUSE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Pulse(Mutex<State>);

#[derive(Default)]
struct State {
    open_questions: usize,
    last_question_ended: Option<Instant>,
    /// The last answer or, if that was before a pause, the first question after the pause.
    quiet_since: Option<Instant>,
}

impl State {
    fn is_asking(&self) -> bool {
        self.open_questions > 0
            || self
                .last_question_ended
                .is_some_and(|ended| ended.elapsed() < PAUSE)
    }
}

/// A request that is under way.
pub(super) struct Question<'p>(&'p Pulse);

impl Drop for Question<'_> {
    fn drop(&mut self) {
        let mut state = self.0.state();
        state.open_questions -= 1;
        state.last_question_ended = Some(Instant::now());
    }
}

impl Pulse {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn ask(&self) -> Question<'_> {
        let mut state = self.state();
        if !state.is_asking() {
            state.quiet_since = Some(Instant::now());
        }
        state.open_questions += 1;
        Question(self)
    }

    /// Notes a sign of life.
    pub(super) fn hear(&self) {
        self.state().quiet_since = Some(Instant::now());
    }

    fn is_silent(&self) -> bool {
        let state = self.state();
        state.is_asking()
            && state
                .quiet_since
                .is_some_and(|since| since.elapsed() >= SILENCE)
    }

    /// Returns once ComfyUI has been asked for [`SILENCE`] and has answered nothing.
    pub(super) async fn silence(&self) {
        while !self.is_silent() {
            sleep(Duration::from_millis(250)).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_counts_from_the_last_answer_and_only_while_we_ask() {
        let pulse = Pulse::default();
        drop(pulse.ask());
        sleep(SILENCE * 2).await;
        let start = Instant::now();
        let _hung = pulse.ask();
        sleep(Duration::from_secs(7)).await;
        pulse.hear();
        pulse.silence().await;
        assert_eq!(start.elapsed().as_secs(), 27);
    }
}
