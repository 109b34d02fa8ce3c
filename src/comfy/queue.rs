//! ComfyUI's queue, and taking a job of ours out of it.

use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Comfy, Error};

const RECHECK: Duration = Duration::from_millis(200);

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
    pub(super) fn place_of(&self, id: &str) -> Option<Place> {
        if self.queue_running.iter().any(|job| job[1] == id) {
            return Some(Place::Running);
        }
        // The pending jobs come in heap order.
        let ours = self.queue_pending.iter().find(|job| job[1] == id)?[0].as_f64();
        let ahead = self.queue_running.len() + self.queue_pending.iter().filter(|job| job[0].as_f64() < ours).count();
        Some(Place::Waiting { ahead, running: self.queue_running.first().map(|job| job[1].to_string()) })
    }
}

impl Comfy {
    pub(super) async fn queue(&self) -> Result<Queue, Error> {
        self.json(self.get("/queue")).await
    }

    /// Returns once the job has left the queue, or ComfyUI has.
    pub(super) async fn withdraw(&self, id: &str) {
        let deadline = Instant::now() + self.timeout.max(Duration::from_secs(60));
        while Instant::now() < deadline {
            let _ = self.bytes(self.post("/queue", &json!({"delete": [id]}))).await;
            match self.insist(|| self.queue()).await.map(|queue| queue.place_of(id)) {
                // An old ComfyUI ignores the id and stops whoever is running, hence the look at the queue. A job that
                // is only starting forgets the interrupt, hence the loop.
                Ok(Some(Place::Running)) => drop(self.bytes(self.post("/interrupt", &json!({"prompt_id": id}))).await),
                Ok(Some(Place::Waiting { .. })) | Err(Error::Slow) => {}
                Ok(None) | Err(_) => return,
            }
            sleep(RECHECK).await;
        }
        tracing::warn!("ComfyUI has not let go of the cancelled job {id}");
    }

    /// Waits for everybody's jobs to end, for `limit` at most. Returns whether they did.
    pub async fn wait_until_idle(&self, limit: Duration) -> bool {
        let idle = async {
            loop {
                // A refused connection needs no second look, and chats are waiting.
                let queue = match self.queue().await {
                    Err(Error::Status { .. } | Error::Slow) => self.insist(|| self.queue()).await,
                    queue => queue,
                };
                if !queue.is_ok_and(|queue| queue.queue_running.len() + queue.queue_pending.len() > 0) {
                    return;
                }
                sleep(RECHECK).await;
            }
        };
        tokio::time::timeout(limit, idle).await.is_ok()
    }
}
