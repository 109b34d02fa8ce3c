//! ComfyUI.

mod discover;
mod job;
mod memory;
mod outcome;
mod queue;
mod socket;

use std::time::Duration;

use bytes::Bytes;
use hyper::{
    Method, StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};
pub use job::Progress;
use reqwest::{RequestBuilder, multipart};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use tokio_util::task::TaskTracker;

use crate::{
    config, net,
    pictures::{self, Picture},
};

/// How long a question may take. Garbage collection after a job stalls ComfyUI for seconds.
const PATIENCE: Duration = Duration::from_secs(10);

/// How long ComfyUI, or a proxy before it, may fail before it counts as dead.
const GRACE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
pub enum Error {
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
    #[error("ComfyUI rejected the workflow: {0}")]
    Rejected(String),
    #[error("ComfyUI failed in {0}")]
    Failed(String),
    #[error("ComfyUI ran out of memory")]
    OutOfMemory,
    #[error("the job was interrupted in ComfyUI")]
    Interrupted,
    #[error("the job vanished from ComfyUI, which was restarted or had its queue cleared")]
    Vanished,
    #[error("ComfyUI made no progress for {} (comfyui.timeout)", humantime::format_duration(*.0))]
    Stalled(Duration),
    #[error("the workflow ran, but no node saved or previewed a picture")]
    NoPicture,
    #[error("ComfyUI's result cannot be used: {0}")]
    Picture(#[from] pictures::Error),
}

#[derive(Clone)]
pub struct Comfy {
    client: reqwest::Client,
    server: config::Endpoint,
    timeout: Duration,
    /// Withdrawals, which outlive the drawing that they belong to.
    tasks: TaskTracker,
}

impl Comfy {
    pub fn new(config: &config::Comfy, tasks: TaskTracker) -> reqwest::Result<Self> {
        let key = config.url.authorization(config.api_key.as_ref());
        let headers: HeaderMap = key.map(|key| (AUTHORIZATION, key)).into_iter().collect();
        let client = net::client(&config.url).default_headers(headers).build()?;
        Ok(Self { client, server: config.url.clone(), timeout: config.timeout, tasks })
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, [self.server.base(), path].concat()).timeout(PATIENCE)
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        self.request(Method::POST, path).json(body)
    }

    fn transport(&self, error: &reqwest::Error) -> Error {
        if error.is_timeout() && !error.is_connect() {
            return Error::Slow;
        }
        Error::Unreachable { server: self.server.to_string(), cause: net::cause(error) }
    }

    /// The route, for messages, and the body of a success or of a 400, in which ComfyUI gives its reasons.
    async fn exchange(&self, request: RequestBuilder) -> Result<(String, StatusCode, Bytes), Error> {
        let response = request.send().await.map_err(|error| self.transport(&error))?;
        let (route, status) = (response.url().path().to_owned(), response.status());
        match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Err(Error::Key(status)),
            _ if status.is_success() || status == StatusCode::BAD_REQUEST => {}
            _ => return Err(Error::Status { route, status }),
        }
        match net::read(reqwest::Body::from(response), pictures::MAX_BYTES, net::budget::WhenFull::Overdraw).await {
            Ok(body) => Ok((route, status, body)),
            Err(net::ReadError::Broken(error)) => Err(self.transport(&error)),
            Err(_) => Err(pictures::Error::TooManyBytes.into()),
        }
    }

    async fn bytes(&self, request: RequestBuilder) -> Result<(String, Bytes), Error> {
        match self.exchange(request).await? {
            (route, status @ StatusCode::BAD_REQUEST, _) => Err(Error::Status { route, status }),
            (route, _, body) => Ok((route, body)),
        }
    }

    /// A GET that is tried again, for [`GRACE`], while the failure may be a passing one.
    async fn insist<T, F: Future<Output = Result<T, Error>>>(&self, get: impl Fn() -> F) -> Result<T, Error> {
        let mut failing_since = None;
        loop {
            let outcome = get().await;
            let may_pass = match &outcome {
                Err(Error::Status { status, .. }) => status.is_server_error(),
                other => matches!(other, Err(Error::Unreachable { .. })),
            };
            if !may_pass || failing_since.get_or_insert_with(Instant::now).elapsed() >= GRACE {
                return outcome;
            }
            sleep(Duration::from_millis(250)).await;
        }
    }

    async fn json<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T, Error> {
        let (route, body) = self.bytes(request).await?;
        // A failed node's inputs, or somebody's graph, may hold a bare NaN.
        serde_json::from_str(&crate::workflow::import::without_nan(&String::from_utf8_lossy(&body)))
            .map_err(|_| Error::Strange(route))
    }

    /// Puts a picture in ComfyUI's temporary folder, and returns what LoadImage calls it.
    pub async fn upload(&self, picture: &Picture) -> Result<String, Error> {
        let name = format!("drawthru-{}.{}", uuid::Uuid::new_v4().simple(), picture.format.extension());
        let file =
            multipart::Part::stream_with_length(picture.bytes.clone(), picture.bytes.len() as u64).file_name(name);
        let form = multipart::Form::new().text("type", "temp").part("image", file);
        let stored: outcome::File =
            self.json(self.request(Method::POST, "/upload/image").multipart(form).timeout(self.timeout)).await?;
        let folder = if stored.subfolder.is_empty() { String::new() } else { format!("{}/", stored.subfolder) };
        Ok(format!("{folder}{} [{}]", stored.filename, stored.kind))
    }
}
