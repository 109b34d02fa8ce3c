//! Putting a job in ComfyUI's queue, and making sure that it leaves again.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};

use super::{
    Comfy, Error,
    client::Outage,
    outcome,
    queue::{Pace, Place},
};
use crate::workflow::Graph;

/// Something that must not be dropped while the job is in ComfyUI's queue: the lease of the GPU.
pub(super) type Hold = Arc<dyn Send + Sync>;

/// A job that may be in the queue. Dropping the ticket withdraws the job, whatever ended the drawing.
pub(super) struct Ticket {
    comfy: Comfy,
    pub(super) id: String,
    posting: Option<JoinHandle<Result<Value, Error>>>,
    /// None once the job is known not to be in the queue.
    hold: Option<Hold>,
}

impl Ticket {
    /// Posts the graph. The request is a task of its own: were it dropped halfway, the job could arrive after its
    /// withdrawal.
    pub(super) async fn post(
        comfy: &Comfy,
        id: String,
        graph: &Graph,
        hold: Hold,
    ) -> Result<Self, Error> {
        let body = json!({"prompt": graph.0, "client_id": id, "prompt_id": id});
        let request = comfy
            .client
            .post("/prompt", &body)
            .timeout(comfy.timeout + Duration::from_secs(60));
        let client = comfy.client.clone();
        let mut ticket = Self {
            comfy: comfy.clone(),
            id,
            posting: None,
            hold: Some(hold),
        };
        let posting = ticket.posting.insert(tokio::spawn(async move {
            let reply = client.exchange(request).await?;
            serde_json::from_slice(&reply.body).map_err(|_| Error::Strange(reply.route))
        }));
        let posted = timeout(comfy.timeout, posting)
            .await
            .map_err(|_| Error::Stalled(comfy.timeout))?;
        ticket.posting = None;
        let reply = posted.map_err(|_| Error::Vanished)??;
        match reply["prompt_id"].as_str() {
            Some(id) => id.clone_into(&mut ticket.id),
            None => ticket.hold = None,
        }
        match outcome::rejection(&reply) {
            Some(rejection) => Err(rejection),
            None => Ok(ticket),
        }
    }

    /// For a job that has left the queue by itself.
    pub(super) fn close(mut self) {
        self.hold = None;
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let Some(hold) = self.hold.take() else { return };
        let comfy = self.comfy.clone();
        let id = std::mem::take(&mut self.id);
        let posting = self.posting.take();
        self.comfy.tasks.spawn(async move {
            let reply = match posting {
                Some(posting) => posting.await.ok().and_then(Result::ok).unwrap_or_default(),
                None => Value::Null,
            };
            let id = reply["prompt_id"].as_str().unwrap_or(&id);
            let limit = comfy.timeout.max(Duration::from_secs(60));
            if timeout(limit, withdraw(&comfy, id)).await.is_err() {
                tracing::warn!("ComfyUI has not let go of the cancelled job {id}");
            }
            drop(hold);
        });
    }
}

/// Returns once the job has left the queue, or ComfyUI has ended. No other failure shows that the job is gone.
async fn withdraw(comfy: &Comfy, id: &str) {
    let client = &comfy.client;
    let mut outage = Outage::default();
    loop {
        let _ = client
            .fetch(client.post("/queue", &json!({"delete": [id]})))
            .await;
        match comfy
            .queue
            .look(Pace::Prompt)
            .await
            .map(|queue| queue.place_of(id))
        {
            Ok(None) => return,
            // An old ComfyUI ignores the id and stops whoever is running, hence the look at the queue. A job that is
            // only starting forgets the interrupt, hence the loop.
            Ok(Some(Place::Running)) => {
                outage.end();
                let _ = client
                    .fetch(client.post("/interrupt", &json!({"prompt_id": id})))
                    .await;
            }
            Err(down @ Error::Down(_)) => {
                if outage.endure(down).is_err() {
                    return;
                }
            }
            Ok(Some(Place::Waiting { .. })) | Err(_) => outage.end(),
        }
        sleep(Duration::from_millis(200)).await;
    }
}
