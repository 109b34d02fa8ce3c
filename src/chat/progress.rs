//! Which of a drawing's reports are worth a line: each new stage, and a few of the steps.

use std::time::{Duration, Instant};

use crate::{comfy, draw::Progress};

/// The most lines in a row about a job's place in the queue and its steps.
const MOST_COUNTING_LINES: usize = 8;
/// After this long without a line, a job's report gets one even beyond that limit.
const SLOW: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Narrator {
    /// The gist of the last line, and when it was said.
    last: Option<(Progress, Instant)>,
    counting_lines: usize,
}

/// The report with its step rounded down to a quarter of the job, so that steps within a quarter compare equal.
fn gist(progress: Progress) -> Progress {
    match progress {
        Progress::Job(comfy::Progress::Step(step, steps)) => Progress::Job(comfy::Progress::Step(
            step.saturating_mul(4) / steps.max(1),
            4,
        )),
        other => other,
    }
}

impl Narrator {
    pub(super) fn is_worth_a_line(&mut self, progress: Progress, now: Instant) -> bool {
        let is_counting = matches!(progress, Progress::Job(_));
        if let Some((last, said_at)) = self.last {
            // The queue may say that the job runs after the socket has told of its first steps.
            let goes_back = progress == Progress::Job(comfy::Progress::Running)
                && matches!(last, Progress::Job(comfy::Progress::Step(..)));
            let is_news = last != gist(progress)
                && !(is_counting && self.counting_lines >= MOST_COUNTING_LINES);
            let is_overdue = is_counting && now.duration_since(said_at) > SLOW;
            if goes_back || !(is_news || is_overdue) {
                return false;
            }
        }
        self.last = Some((gist(progress), now));
        self.counting_lines = if is_counting {
            self.counting_lines + 1
        } else {
            0
        };
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_told_by_the_quarter_unless_they_are_slow() {
        let told = |seconds_a_step| {
            let start = Instant::now();
            let mut narrator = Narrator::default();
            let is_told = |step: &u64| {
                narrator.is_worth_a_line(
                    Progress::Job(comfy::Progress::Step(*step, 8)),
                    start + Duration::from_secs(step * seconds_a_step),
                )
            };
            (1..=8).filter(is_told).collect::<Vec<_>>()
        };
        assert_eq!(told(1), [1, 2, 4, 6, 8]);
        assert_eq!(told(16), [1, 2, 3, 4, 5, 6, 7, 8]);
    }
}
