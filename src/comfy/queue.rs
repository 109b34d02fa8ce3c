//! ComfyUI's queue. One watcher reads it for everybody, and only while somebody asks.

use std::{sync::Arc, time::Duration};

use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep_until, timeout},
};

use super::{Error, client::Client};
use crate::tasks;

/// ComfyUI writes out every job's whole graph before it sends a byte.
const NO_BYTE_FOR: Duration = Duration::from_secs(30);
/// Room for some 200,000 jobs, once their graphs are left out.
const MAX_OUTLINE: usize = 16 << 20;

/// Each entry begins with its number and its id.
#[derive(Deserialize)]
pub(super) struct Queue {
    queue_running: Vec<Value>,
    queue_pending: Vec<Value>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Place {
    Running,
    /// With the job that is running, since the queue has moved when that is another.
    Waiting {
        ahead: usize,
        running: Option<String>,
    },
}

impl Queue {
    pub(super) fn is_empty(&self) -> bool {
        self.queue_running.is_empty() && self.queue_pending.is_empty()
    }

    pub(super) fn place_of(&self, id: &str) -> Option<Place> {
        if self.queue_running.iter().any(|job| job[1] == id) {
            return Some(Place::Running);
        }
        // The pending jobs come in heap order.
        let ours = self.queue_pending.iter().find(|job| job[1] == id)?[0].as_f64();
        let pending_ahead = self
            .queue_pending
            .iter()
            .filter(|job| job[0].as_f64() < ours)
            .count();
        let running = self.queue_running.first().map(|job| job[1].to_string());
        Some(Place::Waiting {
            ahead: self.queue_running.len() + pending_ahead,
            running,
        })
    }
}

/// How soon a look at the queue is wanted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pace {
    /// Somebody waits for the result.
    Prompt,
    /// For following a job, whose socket usually tells of its end first.
    Routine,
}

impl Pace {
    /// The rest between two looks. A long queue costs ComfyUI itself dearly, so it is read less often.
    fn rest(self, last_took: Duration) -> Duration {
        match self {
            Self::Prompt => last_took.min(Duration::from_secs(1)),
            Self::Routine => {
                (last_took * 10).clamp(Duration::from_millis(500), Duration::from_secs(4))
            }
        }
    }
}

struct Ask {
    pace: Pace,
    reply: oneshot::Sender<Result<Arc<Queue>, Error>>,
}

/// A handle to the watcher, which ends when the last handle is dropped.
#[derive(Clone)]
pub(super) struct Watcher(mpsc::UnboundedSender<Ask>);

impl Watcher {
    pub(super) fn start(client: Client) -> Self {
        let (sender, asks) = mpsc::unbounded_channel();
        tokio::spawn(watch(client, asks));
        Self(sender)
    }

    /// The queue as it was at some moment after this call.
    pub(super) async fn look(&self, pace: Pace) -> Result<Arc<Queue>, Error> {
        let (reply, queue) = oneshot::channel();
        let _ = self.0.send(Ask { pace, reply });
        queue.await.unwrap_or(Err(Error::Slow))
    }
}

async fn watch(client: Client, mut asks: mpsc::UnboundedReceiver<Ask>) {
    let mut last_ended = None;
    let mut last_took = Duration::ZERO;
    while let Some(first) = asks.recv().await {
        let due = |ask: &Ask| {
            last_ended.map_or_else(Instant::now, |ended| ended + ask.pace.rest(last_took))
        };
        let mut soonest = due(&first);
        let mut waiting = vec![first];
        loop {
            tokio::select! {
                biased;
                Some(ask) = asks.recv() => {
                    soonest = soonest.min(due(&ask));
                    waiting.push(ask);
                }
                () = sleep_until(soonest) => break,
            }
        }
        if waiting.iter().all(|ask| ask.reply.is_closed()) {
            continue;
        }
        let start = Instant::now();
        let queue = read(&client).await.map(Arc::new);
        last_took = start.elapsed();
        last_ended = Some(Instant::now());
        for ask in waiting {
            let _ = ask.reply.send(queue.clone());
        }
    }
}

async fn read(client: &Client) -> Result<Queue, Error> {
    const ROUTE: &str = "/queue";
    let _question = client.pulse.ask();
    let request = client.http.get([client.server.base(), ROUTE].concat());
    let mut response = timeout(NO_BYTE_FOR, client.send(request))
        .await
        .map_err(|_| Error::Slow)??;
    let mut outline = Outline::default();
    loop {
        let chunk = timeout(NO_BYTE_FOR, response.chunk())
            .await
            .map_err(|_| Error::Slow)?;
        let Some(chunk) = chunk.map_err(|error| client.transport_error(&error))? else {
            break;
        };
        client.pulse.hear();
        outline.add(&chunk);
        if outline.kept.len() > MAX_OUTLINE {
            return Err(Error::Strange(ROUTE.into()));
        }
    }
    tasks::by_size(outline.kept.len(), move || {
        serde_json::from_slice(&outline.kept)
    })
    .await
    .map_err(|_| Error::Strange(ROUTE.into()))
}

/// The queue's JSON with everything inside each job's graph left out as it arrives. A job from ComfyUI's page brings
/// its whole canvas, so a long queue runs to hundreds of megabytes, and may hold a bare NaN that no parser takes.
#[derive(Default)]
struct Outline {
    kept: Vec<u8>,
    depth: usize,
    inside: Inside,
}

#[derive(Clone, Copy, Default)]
enum Inside {
    #[default]
    Structure,
    String,
    Escape,
}

impl Outline {
    /// The depth of an entry's own elements: in the object, in a list, in the entry.
    const ENTRY: usize = 3;

    fn add(&mut self, chunk: &[u8]) {
        for &byte in chunk {
            let depth_before = self.depth;
            match (self.inside, byte) {
                (Inside::Structure, b'{' | b'[') => self.depth += 1,
                (Inside::Structure, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
                (Inside::Structure, b'"') | (Inside::Escape, _) => self.inside = Inside::String,
                (Inside::String, b'"') => self.inside = Inside::Structure,
                (Inside::String, b'\\') => self.inside = Inside::Escape,
                _ => {}
            }
            if self.depth.min(depth_before) <= Self::ENTRY {
                self.kept.push(byte);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn graphs_are_left_out_wherever_the_body_is_cut() {
        let body = r#"{"queue_running":[[7,"a]",{"1":{"text":"}\"]\\","x":[NaN]}},["9"]]],"queue_pending":[[9,"c",{}],[8,"b",{}]]}"#;
        for size in [1, 2, 7, body.len()] {
            let mut outline = Outline::default();
            body.as_bytes()
                .chunks(size)
                .for_each(|chunk| outline.add(chunk));
            assert_eq!(
                outline.kept,
                br#"{"queue_running":[[7,"a]",{},[]]],"queue_pending":[[9,"c",{}],[8,"b",{}]]}"#
            );
            let queue: Queue = serde_json::from_slice(&outline.kept).unwrap();
            assert!(matches!(
                queue.place_of("c"),
                Some(Place::Waiting { ahead: 2, .. })
            ));
        }
    }
}
