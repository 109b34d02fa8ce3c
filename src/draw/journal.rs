//! What is being drawn, and how the last drawings went. It holds no prompt and no picture, so anybody may read it.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{sync::watch, time::Instant};

use super::Progress;

const KEPT: usize = 10;

/// How a drawing ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    /// Something is wrong with a server or a workflow.
    Failed(String),
    /// What was asked for cannot be done, though the setup may be sound.
    Refused(String),
    Cancelled,
}

impl Outcome {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::Failed(_) => "failed",
            Self::Refused(_) => "refused",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Failed(reason) | Self::Refused(reason) => Some(reason),
            Self::Done | Self::Cancelled => None,
        }
    }
}

/// What a drawing spends its time on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// For the GPU, or for llama-swap to start ComfyUI.
    Wait,
    /// Of the language model.
    Unload,
    /// ComfyUI's queue, the job, and its uploads and downloads.
    Render,
    Review,
    /// Of ComfyUI's memory, after the picture has gone out.
    Free,
}

impl Stage {
    pub(super) const ALL: [Self; 5] = [
        Self::Wait,
        Self::Unload,
        Self::Render,
        Self::Review,
        Self::Free,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Wait => "wait",
            Self::Unload => "unload",
            Self::Render => "render",
            Self::Review => "review",
            Self::Free => "free",
        }
    }
}

/// A drawing that waits or runs.
#[derive(Clone)]
pub struct Open {
    /// Empty until one has been chosen.
    pub workflow: String,
    pub started: Instant,
    pub progress: watch::Receiver<Option<Progress>>,
}

/// A drawing that is over.
#[derive(Clone)]
pub struct Closed {
    number: u64,
    pub workflow: String,
    pub outcome: Outcome,
    pub started: Instant,
    pub ended: Instant,
    pub times: BTreeMap<Stage, Duration>,
}

/// The drawings that have failed since the last one that was done.
#[derive(Clone)]
pub struct Failures {
    pub count: usize,
    pub last_reason: String,
}

/// The journal at one moment.
#[derive(Clone, Default)]
pub struct Entries {
    /// By their numbers, and so the oldest first.
    pub open: BTreeMap<u64, Open>,
    /// The newest first.
    pub closed: VecDeque<Closed>,
    pub failures: Option<Failures>,
    last_number: u64,
}

#[derive(Default)]
pub struct Journal(Mutex<Entries>);

impl Journal {
    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn entries(&self) -> Entries {
        self.lock().clone()
    }

    /// Enters a new drawing, and returns its number.
    pub(super) fn open(&self, progress: watch::Receiver<Option<Progress>>) -> u64 {
        let mut entries = self.lock();
        entries.last_number += 1;
        let number = entries.last_number;
        let drawing = Open {
            workflow: String::new(),
            started: Instant::now(),
            progress,
        };
        entries.open.insert(number, drawing);
        number
    }

    pub(super) fn name_workflow(&self, number: u64, workflow: &str) {
        if let Some(drawing) = self.lock().open.get_mut(&number) {
            workflow.clone_into(&mut drawing.workflow);
        }
    }

    pub(super) fn close(&self, number: u64, outcome: Outcome, times: BTreeMap<Stage, Duration>) {
        let mut entries = self.lock();
        let Some(Open {
            workflow, started, ..
        }) = entries.open.remove(&number)
        else {
            return;
        };
        match &outcome {
            Outcome::Done => entries.failures = None,
            Outcome::Failed(reason) => {
                let earlier = entries
                    .failures
                    .as_ref()
                    .map_or(0, |failures| failures.count);
                entries.failures = Some(Failures {
                    count: earlier + 1,
                    last_reason: reason.clone(),
                });
            }
            Outcome::Refused(_) | Outcome::Cancelled => {}
        }
        entries.closed.push_front(Closed {
            number,
            workflow,
            outcome,
            started,
            ended: Instant::now(),
            times,
        });
        entries.closed.truncate(KEPT);
    }

    /// Adds the one stage that ends after its drawing has.
    pub(super) fn note_free(&self, number: u64, time: Duration) {
        let closed = &mut self.lock().closed;
        if let Some(drawing) = closed.iter_mut().find(|drawing| drawing.number == number) {
            drawing.times.insert(Stage::Free, time);
        }
    }
}
