//! ComfyUI.

mod client;
mod discover;
mod hosting;
mod job;
mod library;
mod memory;
mod outcome;
mod pulse;
mod queue;
mod socket;
mod ticket;

use std::{collections::HashMap, sync::Arc, time::Duration};

use client::{Client, insist};
pub use discover::{Device, Listing};
pub use hosting::Hosting;
use hyper::{Method, StatusCode};
pub use job::Progress;
pub use library::Saved;
pub use memory::{Expectation, Reading};
pub use outcome::Complaint;
pub use pulse::SILENCE;
use queue::{Pace, Watcher};
use reqwest::multipart;
use serde::de::IgnoredAny;
use tokio_util::task::TaskTracker;

use crate::{
    config,
    pictures::{self, Picture},
};

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Nothing listens at the address, so ComfyUI holds no job and no memory.
    #[error(
        "ComfyUI cannot be reached at {0} (connection refused). Start it, or correct comfyui.url"
    )]
    Down(String),
    #[error("ComfyUI cannot be reached at {server} ({cause}). Start it, or correct comfyui.url")]
    Unreachable { server: String, cause: String },
    #[error("ComfyUI did not answer in time")]
    Slow,
    #[error("ComfyUI refused the key ({0}). Set comfyui.api_key")]
    Key(StatusCode),
    #[error("ComfyUI answered {route} with {status}")]
    Status { route: String, status: StatusCode },
    #[error("the answer to {0} is not ComfyUI's. Check comfyui.url")]
    Strange(String),
    #[error("ComfyUI's answer to {0} is larger than 64 MiB")]
    TooLarge(String),
    #[error("ComfyUI rejected the workflow: {0}")]
    Rejected(Complaint),
    #[error("ComfyUI failed in {0}")]
    Failed(Complaint),
    #[error("ComfyUI ran out of memory")]
    OutOfMemory,
    #[error("the job was interrupted in ComfyUI")]
    Interrupted,
    #[error("the job vanished from ComfyUI, which was restarted or had its queue cleared")]
    Vanished,
    #[error("ComfyUI made no progress for {} (comfyui.timeout)", humantime::format_duration(*.0))]
    Stalled(Duration),
    #[error("ComfyUI has not given the GPU's memory back in {0:?}")]
    MemoryKept(Duration),
    #[error("the workflow ran, but no node saved or previewed a picture")]
    NoPicture,
    #[error("ComfyUI's result cannot be used: {0}")]
    Picture(Arc<pictures::Error>),
}

impl From<pictures::Error> for Error {
    fn from(error: pictures::Error) -> Self {
        Self::Picture(Arc::new(error))
    }
}

/// A handle to the one ComfyUI. Its clones share the watcher of the queue.
#[derive(Clone)]
pub struct Comfy {
    client: Client,
    queue: Watcher,
    /// The longest time with no progress.
    timeout: Duration,
    /// Withdrawals, which outlive the drawing that they belong to.
    tasks: TaskTracker,
}

impl Comfy {
    pub fn new(config: &config::Comfy, tasks: TaskTracker) -> reqwest::Result<Self> {
        let client = Client::new(config)?;
        Ok(Self {
            queue: Watcher::start(client.clone()),
            client,
            timeout: config.timeout,
            tasks,
        })
    }

    /// A handle for questions that have nothing to do with jobs. Their answers do not hide a job's silence.
    pub fn with_own_pulse(&self) -> Self {
        Self {
            client: Client {
                pulse: Arc::default(),
                ..self.client.clone()
            },
            ..self.clone()
        }
    }

    /// Returns once ComfyUI has been asked for [`SILENCE`] and has answered nothing.
    pub async fn silence(&self) {
        self.client.pulse.silence().await;
    }

    /// Whether nobody has a job in the queue.
    pub async fn is_idle(&self) -> Result<bool, Error> {
        Ok(self.queue.look(Pace::Prompt).await?.is_empty())
    }

    /// The id of the newest job that has ended. It is not worth waiting long for.
    pub async fn last_job(&self) -> Result<Option<String>, Error> {
        let request = self
            .client
            .get("/history?max_items=1")
            .timeout(Duration::from_secs(2));
        let jobs: HashMap<String, IgnoredAny> = self.client.json(request).await?;
        Ok(jobs.into_keys().next())
    }

    /// Puts a picture in ComfyUI's temporary folder, and returns what LoadImage calls it.
    pub async fn upload(&self, picture: &Picture) -> Result<String, Error> {
        let name = format!(
            "drawthru-{}.{}",
            uuid::Uuid::new_v4().simple(),
            picture.format.extension()
        );
        let send = || {
            let file = multipart::Part::stream_with_length(
                picture.bytes.clone(),
                picture.bytes.len() as u64,
            );
            let form = multipart::Form::new()
                .text("type", "temp")
                .part("image", file.file_name(name.clone()));
            self.client.json(
                self.client
                    .request(Method::POST, "/upload/image")
                    .multipart(form)
                    .timeout(self.timeout),
            )
        };
        let outcome::File {
            filename,
            subfolder,
            kind,
        } = insist(send).await?;
        let folder = if subfolder.is_empty() {
            String::new()
        } else {
            format!("{subfolder}/")
        };
        Ok(format!("{folder}{filename} [{kind}]"))
    }
}
