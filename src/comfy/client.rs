//! Requests to ComfyUI, and what their failures mean.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{
    Method, StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};
use reqwest::RequestBuilder;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{Error, pulse::Pulse};
use crate::{
    config::{self, Endpoint},
    net::{self, ReadError, budget::WhenFull},
    pictures, tasks,
    workflow::import::without_nan,
};

/// How long a question may take. Garbage collection after a job stalls ComfyUI for seconds.
pub(super) const TIMEOUT: Duration = Duration::from_secs(10);
/// How long connections may be refused before ComfyUI counts as dead.
const DEAD_AFTER: Duration = Duration::from_secs(3);
/// How long other failures may last. They are often those of a proxy, with a healthy ComfyUI behind it.
const LOST_AFTER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct Client {
    pub(super) http: reqwest::Client,
    pub(super) server: Endpoint,
    pub(super) pulse: Arc<Pulse>,
}

/// A success, or a 400, in which ComfyUI gives its reasons.
pub(super) struct Reply {
    /// For messages.
    pub(super) route: String,
    pub(super) status: StatusCode,
    pub(super) body: Bytes,
}

impl Client {
    pub(super) fn new(config: &config::Comfy) -> reqwest::Result<Self> {
        let key = config.url.authorization(config.api_key.as_ref());
        let headers: HeaderMap = key.map(|key| (AUTHORIZATION, key)).into_iter().collect();
        let http = net::client(&config.url).default_headers(headers).build()?;
        Ok(Self {
            http,
            server: config.url.clone(),
            pulse: Arc::default(),
        })
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http
            .request(method, [self.server.base(), path].concat())
            .timeout(TIMEOUT)
    }

    pub(super) fn get(&self, path: &str) -> RequestBuilder {
        self.request(Method::GET, path)
    }

    pub(super) fn post(&self, path: &str, body: &Value) -> RequestBuilder {
        self.request(Method::POST, path).json(body)
    }

    pub(super) fn transport_error(&self, error: &reqwest::Error) -> Error {
        let server = self.server.to_string();
        if net::is_refused(error) {
            Error::Down(server)
        } else if error.is_timeout() && !error.is_connect() {
            Error::Slow
        } else {
            Error::Unreachable {
                server,
                cause: net::cause(error),
            }
        }
    }

    /// The response, if it is a success or a 400.
    pub(super) async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response, Error> {
        let _question = self.pulse.ask();
        let response = request
            .send()
            .await
            .map_err(|error| self.transport_error(&error))?;
        let status = response.status();
        let is_usable = status.is_success() || status == StatusCode::BAD_REQUEST;
        // Any other status is that of a proxy in front, and says nothing of ComfyUI.
        if is_usable || status == StatusCode::INTERNAL_SERVER_ERROR {
            self.pulse.hear();
        }
        match status {
            _ if is_usable => Ok(response),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Error::Key(status)),
            // llama-swap's answer while it has ComfyUI stopped.
            StatusCode::CONFLICT => Err(Error::Down(self.server.to_string())),
            _ => Err(Error::Status {
                route: response.url().path().to_owned(),
                status,
            }),
        }
    }

    pub(super) async fn exchange(&self, request: RequestBuilder) -> Result<Reply, Error> {
        let _question = self.pulse.ask();
        let response = self.send(request).await?;
        let route = response.url().path().to_owned();
        let status = response.status();
        match net::read(
            reqwest::Body::from(response),
            pictures::MAX_BYTES,
            WhenFull::Overdraw,
        )
        .await
        {
            Ok(body) => Ok(Reply {
                route,
                status,
                body,
            }),
            Err(ReadError::Broken(error)) => Err(self.transport_error(&error)),
            Err(ReadError::TooLarge(_) | ReadError::NoRoom) => Err(Error::TooLarge(route)),
        }
    }

    /// The reply, if it is a success.
    pub(super) async fn fetch(&self, request: RequestBuilder) -> Result<Reply, Error> {
        match self.exchange(request).await? {
            Reply {
                route,
                status: status @ StatusCode::BAD_REQUEST,
                ..
            } => Err(Error::Status { route, status }),
            reply => Ok(reply),
        }
    }

    pub(super) async fn json<T: DeserializeOwned + Send + 'static>(
        &self,
        request: RequestBuilder,
    ) -> Result<T, Error> {
        let Reply { route, body, .. } = self.fetch(request).await?;
        // A failed node's inputs may hold a bare NaN.
        tasks::by_size(body.len(), move || {
            serde_json::from_str(&without_nan(&String::from_utf8_lossy(&body)))
        })
        .await
        .map_err(|_| Error::Strange(route))
    }
}

/// An unbroken series of failed requests.
#[derive(Default)]
pub(super) struct Outage {
    since: Option<Instant>,
}

impl Outage {
    /// Notes a failure. Returns it if there is no point in trying again.
    pub(super) fn endure(&mut self, error: Error) -> Result<(), Error> {
        let limit = match &error {
            Error::Down(_) => DEAD_AFTER,
            Error::Unreachable { .. } => LOST_AFTER,
            Error::Status { status, .. }
                if status.is_server_error() || *status == StatusCode::TOO_MANY_REQUESTS =>
            {
                LOST_AFTER
            }
            _ => Duration::ZERO,
        };
        if self.since.get_or_insert_with(Instant::now).elapsed() < limit {
            Ok(())
        } else {
            Err(error)
        }
    }

    pub(super) fn end(&mut self) {
        self.since = None;
    }
}

/// Repeats a request that is safe to repeat, for as long as its failure may be a passing one.
pub(super) async fn insist<T, F: Future<Output = Result<T, Error>>>(
    request: impl Fn() -> F,
) -> Result<T, Error> {
    let mut outage = Outage::default();
    loop {
        match request().await {
            Ok(reply) => return Ok(reply),
            Err(error) => outage.endure(error)?,
        }
        sleep(Duration::from_millis(250)).await;
    }
}
