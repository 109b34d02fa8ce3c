//! The model server.

mod abilities;
pub mod forward;
pub mod refusal;
pub mod unload;

use std::{cell::Cell, convert::Infallible, time::Duration};

pub use abilities::Abilities;
use bytes::Bytes;
use hyper::{
    Method,
    header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use serde_json::Value;
use url::Url;

use crate::{config, net};

/// The headers in which a client may present a key.
pub const KEY_HEADERS: [HeaderName; 2] = [AUTHORIZATION, HeaderName::from_static("x-api-key")];

tokio::task_local! {
    /// Whether the request in hand had a connection made for it. reqwest does not tell.
    static CONNECTED: Cell<bool>;
}

#[derive(Debug, thiserror::Error)]
#[error("the upstream at {server} did not answer: {}", net::cause(.source))]
pub struct Error {
    server: String,
    source: reqwest::Error,
}

impl From<Error> for net::Failure {
    fn from(error: Error) -> Self {
        Self::upstream(error)
    }
}

pub enum Payload {
    /// All of the body, in pieces.
    Whole(Vec<Bytes>),
    Stream(reqwest::Body),
}

pub struct Upstream {
    pooled: reqwest::Client,
    /// Never reuses a connection.
    fresh: reqwest::Client,
    origin: String,
    /// What `/v1` stands for.
    base: String,
    chat: Url,
    key: Option<HeaderValue>,
    learnt: abilities::Learnt,
}

impl Upstream {
    pub fn new(config: &config::Upstream) -> reqwest::Result<Self> {
        let origin = config.url.origin().to_owned();
        let given = config.url.base().trim_end_matches("/chat/completions").trim_end_matches("/models");
        let base = if given == origin { format!("{origin}/v1") } else { given.to_owned() };
        let note_connection = tower::util::MapResponseLayer::new(|connection| {
            let _ = CONNECTED.try_with(|connected| connected.set(true));
            connection
        });
        Ok(Self {
            pooled: net::client(&config.url).connector_layer(note_connection).build()?,
            fresh: net::client(&config.url).pool_max_idle_per_host(0).build()?,
            chat: format!("{base}/chat/completions").parse().expect("a URL with a longer path is a URL"),
            key: config.url.authorization(config.api_key.as_ref()),
            learnt: abilities::learnt(),
            origin,
            base,
        })
    }

    pub fn base(&self) -> &str {
        &self.base
    }

    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Where a client's path and query lead.
    pub fn url_for(&self, target: &str) -> Result<Url, url::ParseError> {
        match target.strip_prefix("/v1").filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) {
            Some(rest) => [&self.base, rest].concat().parse(),
            None => [&self.origin, target].concat().parse(),
        }
    }

    pub fn chat_url(&self, query: Option<&str>) -> Url {
        let mut url = self.chat.clone();
        url.set_query(query);
        url
    }

    /// A route of the server's own API, which stands beside `/v1`.
    fn admin_url(&self, path: &str) -> String {
        [self.base.strip_suffix("/v1").unwrap_or(&self.origin), path].concat()
    }

    /// Sends a request, once more if it died on a reused connection: llama-server closes the connection after every
    /// stream, whatever its headers say. A body that cannot be sent twice gets a new connection from the start.
    pub async fn send(
        &self,
        method: Method,
        url: &Url,
        headers: &HeaderMap,
        payload: Payload,
    ) -> Result<reqwest::Response, Error> {
        let request = |body, length: Option<usize>| {
            let mut request = reqwest::Request::new(method.clone(), url.clone());
            *request.headers_mut() = self.with_key(headers.clone());
            request.headers_mut().extend(length.map(|length| (CONTENT_LENGTH, length.into())));
            *request.body_mut() = body;
            request
        };
        let sent = match payload {
            Payload::Stream(body) => self.fresh.execute(request(Some(body), None)).await,
            Payload::Whole(pieces) => {
                let length = (!pieces.is_empty()).then(|| pieces.iter().map(Bytes::len).sum());
                let first =
                    async { (self.pooled.execute(request(joined(&pieces), length)).await, CONNECTED.with(Cell::get)) };
                match CONNECTED.scope(Cell::new(false), first).await {
                    (Err(error), false) if !error.is_connect() => {
                        self.fresh.execute(request(joined(&pieces), length)).await
                    }
                    (sent, _) => sent,
                }
            }
        };
        sent.map_err(|source| self.error(source))
    }

    fn with_key(&self, mut headers: HeaderMap) -> HeaderMap {
        if let Some(key) = &self.key {
            headers.remove(&KEY_HEADERS[1]);
            headers.insert(AUTHORIZATION, key.clone());
        }
        headers
    }

    fn error(&self, source: reqwest::Error) -> Error {
        Error { server: self.origin.clone(), source: source.without_url() }
    }

    /// A request of our own making. The reply is null when it is not JSON.
    pub async fn ask(&self, ask: Ask<'_>) -> Result<(hyper::StatusCode, Value), Error> {
        let mut request = self.fresh.request(ask.method, ask.url).timeout(ask.patience);
        // The key is for the upstream alone, and `gpu.unload_url` may be elsewhere.
        let is_upstream = ask.url.strip_prefix(&self.origin).is_some_and(|path| path.starts_with('/'));
        request =
            request.headers(if is_upstream { self.with_key(ask.credentials.clone()) } else { ask.credentials.clone() });
        if let Some(body) = ask.body {
            request = request.header(CONTENT_TYPE, "application/json").body(body);
        }
        let mut response = request.send().await.map_err(|source| self.error(source))?;
        let body = match net::read(&mut response, 16 << 20).await {
            Err(net::ReadError::Broken(source)) => return Err(self.error(source)),
            body => body.unwrap_or_default(),
        };
        Ok((response.status(), serde_json::from_slice(&body).unwrap_or_default()))
    }
}

pub struct Ask<'a> {
    pub method: Method,
    pub url: &'a str,
    /// The client's, which are used when the upstream has no key of its own.
    pub credentials: &'a HeaderMap,
    pub body: Option<String>,
    pub patience: Duration,
}

impl<'a> Ask<'a> {
    pub fn get(url: &'a str, credentials: &'a HeaderMap) -> Self {
        Self { method: Method::GET, url, credentials, body: None, patience: Duration::from_secs(10) }
    }

    pub fn post(url: &'a str, credentials: &'a HeaderMap, body: String) -> Self {
        Self { method: Method::POST, body: Some(body), ..Self::get(url, credentials) }
    }
}

/// The part of a client's headers that goes with requests made on its behalf.
pub fn credentials(headers: &HeaderMap) -> HeaderMap {
    KEY_HEADERS.into_iter().filter_map(|name| Some((name.clone(), headers.get(name)?.clone()))).collect()
}

fn joined(pieces: &[Bytes]) -> Option<reqwest::Body> {
    match pieces {
        [] => None,
        [only] => Some(only.clone().into()),
        _ => {
            let owned: Vec<Result<Bytes, Infallible>> = pieces.iter().cloned().map(Ok).collect();
            Some(reqwest::Body::wrap_stream(futures_util::stream::iter(owned)))
        }
    }
}
