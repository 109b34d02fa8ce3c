//! One graph, from posting it to having its pictures.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Comfy, Error,
    outcome::{self, Outputs},
    queue::Place,
    socket::{Event, Socket},
};
use crate::{pictures::Picture, workflow::Graph};

const POLL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Queued { ahead: usize },
    Running,
    Step(u64, u64),
}

/// Something that must not be dropped while the job is in ComfyUI's queue: the GPU turn.
type Hold = Arc<dyn Send + Sync>;

/// A job that may be in the queue. Dropping it withdraws the job, whatever ended the drawing.
struct Ticket {
    comfy: Comfy,
    id: String,
    posting: Option<JoinHandle<Result<Value, Error>>>,
    hold: Option<Hold>,
}

impl Ticket {
    /// The request is a task of its own: were it dropped halfway, the job could arrive after its withdrawal.
    async fn post(&mut self, graph: &Graph) -> Result<(), Error> {
        let body = json!({"prompt": graph.0, "client_id": self.id, "prompt_id": self.id});
        let comfy = self.comfy.clone();
        let posting = self.posting.insert(tokio::spawn(async move {
            let patience = comfy.timeout + Duration::from_secs(60);
            let (route, _, reply) = comfy.exchange(comfy.post("/prompt", &body).timeout(patience)).await?;
            serde_json::from_slice(&reply).map_err(|_| Error::Strange(route))
        }));
        let posted = timeout(self.comfy.timeout, posting).await.map_err(|_| Error::Stalled(self.comfy.timeout))?;
        self.posting = None;
        let reply = posted.map_err(|_| Error::Vanished)??;
        match reply["prompt_id"].as_str() {
            Some(id) => id.clone_into(&mut self.id),
            None => self.hold = None,
        }
        outcome::rejection(&reply).map_or(Ok(()), Err)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else { return };
        let (comfy, id, posting) = (self.comfy.clone(), std::mem::take(&mut self.id), self.posting.take());
        self.comfy.tasks.spawn(async move {
            let reply = match posting {
                Some(posting) => posting.await.ok().and_then(Result::ok).unwrap_or_default(),
                None => Value::Null,
            };
            comfy.withdraw(reply["prompt_id"].as_str().unwrap_or(&id)).await;
            drop(hold);
        });
    }
}

enum Seen {
    At(Place),
    Ended(Result<Outputs, Error>),
}

/// What the socket and the polls tell each other.
struct Watch<'a> {
    id: &'a str,
    report: &'a (dyn Fn(Progress) + Sync),
    moved: Notify,
    look_now: Notify,
}

impl Comfy {
    /// Runs a graph. Dropping the future cancels the job; `hold` lives until the job has left the queue.
    pub async fn run(
        &self,
        mut graph: Graph,
        hold: Hold,
        report: &(dyn Fn(Progress) + Sync),
    ) -> Result<Vec<Picture>, Error> {
        let mut outputs = self.run_once(&graph, hold.clone(), report).await?;
        if !outputs.cached.is_empty() {
            // An input that the node does not know changes nothing but its cache key, so only that node runs again.
            for node in &outputs.cached {
                graph.set(node, "drawthru_rerun", uuid::Uuid::new_v4().to_string().into());
            }
            outputs = self.run_once(&graph, hold.clone(), report).await?;
        }
        let (mut pictures, mut fault) = (Vec::new(), None);
        for file in &outputs.files {
            let fetched = self.insist(|| self.bytes(self.get("/view").query(file).timeout(self.timeout))).await;
            match fetched.and_then(|(_, bytes)| Ok(Picture::new(bytes)?)) {
                Ok(picture) => pictures.push(picture),
                Err(why) => fault = Some(why),
            }
        }
        // One output that is a video, or is gone, must not cost the others.
        match fault {
            Some(why) if pictures.is_empty() => return Err(why),
            Some(why) => tracing::warn!("an output was left out: {why}"),
            None => {}
        }
        Ok(pictures)
    }

    async fn run_once(&self, graph: &Graph, hold: Hold, report: &(dyn Fn(Progress) + Sync)) -> Result<Outputs, Error> {
        let id = uuid::Uuid::new_v4().to_string();
        let socket = self.connect(&id).await;
        let mut ticket = Ticket { comfy: self.clone(), id, posting: None, hold: Some(hold) };
        ticket.post(graph).await?;
        let watch = Watch { id: &ticket.id, report, moved: Notify::new(), look_now: Notify::new() };
        let stalled = async { while timeout(self.timeout, watch.moved.notified()).await.is_ok() {} };
        let outcome = tokio::select! {
            ended = self.poll(&watch) => ended?,
            never = listen(socket, &watch) => match never {},
            () = stalled => return Err(Error::Stalled(self.timeout)),
        };
        ticket.hold = None;
        outcome
    }

    /// The job's outcome or, as the outer error, why it could not be followed to its end.
    async fn poll(&self, watch: &Watch<'_>) -> Result<Result<Outputs, Error>, Error> {
        let mut last_place = None;
        loop {
            match self.insist(|| self.look(watch.id)).await {
                Ok(Seen::Ended(outcome)) => return Ok(outcome),
                Ok(Seen::At(place)) => {
                    if last_place.as_ref() != Some(&place) {
                        watch.moved.notify_one();
                        match place {
                            Place::Waiting { ahead: 0, .. } => {}
                            Place::Waiting { ahead, .. } => (watch.report)(Progress::Queued { ahead }),
                            Place::Running => (watch.report)(Progress::Running),
                        }
                    }
                    last_place = Some(place);
                }
                // One slow poll is not a dead server.
                Err(Error::Slow) => {}
                Err(error) => return Err(error),
            }
            tokio::select! {
                () = sleep(POLL) => {}
                () = watch.look_now.notified() => {}
            }
        }
    }

    /// A job moves from queue to history under one lock, so one that is in neither, asked in that order, is lost.
    async fn look(&self, id: &str) -> Result<Seen, Error> {
        if let Some(place) = self.queue().await?.place_of(id) {
            return Ok(Seen::At(place));
        }
        // A server in front of ComfyUI may lag, so the entry gets a moment to appear.
        for pause in [10, 40, 200, 750, 1000] {
            let history: Value = self.json(self.get(&format!("/history/{id}"))).await?;
            if let Some(outcome) = outcome::read(&history[id]) {
                return Ok(Seen::Ended(outcome));
            }
            sleep(Duration::from_millis(pause)).await;
        }
        Ok(Seen::Ended(Err(Error::Vanished)))
    }
}

async fn listen(socket: Option<Socket>, watch: &Watch<'_>) -> std::convert::Infallible {
    if let Some(mut socket) = socket {
        while let Some(event) = socket.next(watch.id).await {
            watch.moved.notify_one();
            match event {
                Event::Working => {}
                Event::Step(step, steps) => (watch.report)(Progress::Step(step, steps)),
                Event::Ended => watch.look_now.notify_one(),
            }
        }
        watch.look_now.notify_one();
    }
    std::future::pending().await
}
