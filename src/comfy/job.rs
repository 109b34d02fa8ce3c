//! One graph, from posting it to having its pictures.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use serde_json::Value;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    Comfy, Error,
    client::{Outage, insist},
    outcome::{self, File, Outcome, Outputs},
    queue::{Pace, Place},
    socket::{Event, Socket},
    ticket::{Hold, Ticket},
};
use crate::{
    pictures::{self, Picture},
    tasks,
    workflow::Graph,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Queued { ahead: usize },
    Running,
    Step(u64, u64),
}

impl Comfy {
    /// Runs a graph, and returns each of its outputs or why it cannot be had. Dropping the future cancels the job;
    /// `hold` lives until the job has left the queue. `report` is called whenever the job has moved.
    pub async fn run(
        &self,
        mut graph: Graph,
        hold: Arc<dyn Send + Sync>,
        report: &(dyn Fn(Option<Progress>) + Sync),
    ) -> Result<Vec<Result<Picture, Error>>, Error> {
        let mut outputs = self.run_once(&graph, hold.clone(), report).await?;
        if !outputs.cached.is_empty() {
            // An input that the node does not know changes nothing but its cache key, so only that node runs again.
            for node in &outputs.cached {
                graph.set(
                    node,
                    "drawthru_rerun",
                    uuid::Uuid::new_v4().to_string().into(),
                );
            }
            outputs = self.run_once(&graph, hold.clone(), report).await?;
        }
        let mut pictures = Vec::new();
        for file in &outputs.files {
            pictures.push(self.download(file).await);
        }
        Ok(pictures)
    }

    async fn download(&self, file: &File) -> Result<Picture, Error> {
        let fetched = insist(|| {
            self.client
                .fetch(self.client.get("/view").query(file).timeout(self.timeout))
        })
        .await;
        let bytes = match fetched {
            Err(Error::TooLarge(_)) => return Err(pictures::Error::TooManyBytes.into()),
            fetched => fetched?.body,
        };
        Ok(tasks::by_size(bytes.len(), move || Picture::new(bytes)).await?)
    }

    async fn run_once(
        &self,
        graph: &Graph,
        hold: Hold,
        report: &(dyn Fn(Option<Progress>) + Sync),
    ) -> Result<Outputs, Error> {
        let client_id = uuid::Uuid::new_v4().to_string();
        let socket = Socket::connect(&self.client, &client_id).await;
        let ticket = Ticket::post(self, client_id.clone(), graph, hold).await?;
        let job = Job {
            comfy: self,
            id: &ticket.id,
            report,
            moved: Notify::new(),
            ended: Notify::new(),
            was_heard: AtomicBool::new(false),
        };
        let stalled = async { while timeout(self.timeout, job.moved.notified()).await.is_ok() {} };
        let outcome = tokio::select! {
            outcome = job.follow() => outcome?,
            never = job.listen(socket, &client_id) => match never {},
            () = stalled => return Err(Error::Stalled(self.timeout)),
        };
        ticket.close();
        match outcome {
            Outcome::Succeeded(outputs) => Ok(outputs),
            Outcome::Failed(error) => Err(error),
        }
    }
}

/// A job that has been posted. Its socket gives speed and progress; the queue and the history decide.
struct Job<'a> {
    comfy: &'a Comfy,
    id: &'a str,
    report: &'a (dyn Fn(Option<Progress>) + Sync),
    moved: Notify,
    /// The socket has said that the job is over.
    ended: Notify,
    /// Whether the socket has told of the job since the last failed request.
    was_heard: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    InQueue,
    /// A look at the queue has not found the job, so only the history can say more.
    LeftQueue,
}

enum Seen {
    At(Place),
    Ended(Outcome),
    Nothing,
}

impl Job<'_> {
    fn note_movement(&self, progress: Option<Progress>) {
        self.moved.notify_one();
        (self.report)(progress);
    }

    /// The job's outcome, or why it could not be followed to its end.
    async fn follow(&self) -> Result<Outcome, Error> {
        let mut stage = Stage::InQueue;
        let mut last_place = None;
        let mut outage = Outage::default();
        loop {
            match self.look(&mut stage).await {
                Ok(Seen::Ended(outcome)) => return Ok(outcome),
                Ok(Seen::At(place)) => {
                    outage.end();
                    if last_place.as_ref() != Some(&place) {
                        self.note_movement(match place {
                            Place::Waiting { ahead: 0, .. } => None,
                            Place::Waiting { ahead, .. } => Some(Progress::Queued { ahead }),
                            Place::Running => Some(Progress::Running),
                        });
                    }
                    last_place = Some(place);
                }
                // One slow poll is not a dead server.
                Ok(Seen::Nothing) | Err(Error::Slow) => {}
                // Nor is any failure, while the socket shows that the job is going on.
                Err(_) if self.was_heard.swap(false, Ordering::Relaxed) => outage.end(),
                Err(error) => outage.endure(error)?,
            }
        }
    }

    async fn look(&self, stage: &mut Stage) -> Result<Seen, Error> {
        if *stage == Stage::InQueue {
            let queue = tokio::select! {
                biased;
                () = self.ended.notified() => return Ok(self.history().await?.map_or(Seen::Nothing, Seen::Ended)),
                queue = self.comfy.queue.look(Pace::Routine) => queue?,
            };
            if let Some(place) = queue.place_of(self.id) {
                return Ok(Seen::At(place));
            }
            *stage = Stage::LeftQueue;
        } else {
            sleep(Duration::from_millis(500)).await;
        }
        // A job moves from queue to history under one lock, so one that is in neither, asked in that order, is lost.
        Ok(Seen::Ended(
            self.history()
                .await?
                .unwrap_or(Outcome::Failed(Error::Vanished)),
        ))
    }

    /// The job's entry is written a moment after its last event but one, and a server in front of ComfyUI may lag.
    async fn history(&self) -> Result<Option<Outcome>, Error> {
        let client = &self.comfy.client;
        for pause in [10, 40, 200, 750, 1000] {
            let history: Value = client
                .json(client.get(&format!("/history/{}", self.id)))
                .await?;
            if let Some(outcome) = outcome::read(&history[self.id]) {
                return Ok(Some(outcome));
            }
            let _ = timeout(Duration::from_millis(pause), self.ended.notified()).await;
        }
        Ok(None)
    }

    /// A socket that closes is opened again, since without it a long job would seem to make no progress.
    async fn listen(&self, mut socket: Option<Socket>, client_id: &str) -> Infallible {
        loop {
            while let Some(open) = &mut socket
                && let Some(event) = open.next(self.id).await
            {
                self.comfy.client.pulse.hear();
                self.was_heard.store(true, Ordering::Relaxed);
                match event {
                    Event::Working => self.note_movement(None),
                    Event::Step(step, steps) => {
                        self.note_movement(Some(Progress::Step(step, steps)))
                    }
                    Event::Ended => self.ended.notify_one(),
                }
            }
            drop(socket);
            sleep(Duration::from_secs(3)).await;
            socket = Socket::connect(&self.comfy.client, client_id).await;
        }
    }
}
