//! The model server.

mod abilities;
mod connection;
mod faults;
pub mod forward;
mod keys;
mod pool;
pub mod refusal;
pub mod unload;
mod upload;

use std::{io, sync::Arc, time::Duration};

pub use abilities::Abilities;
use bytes::Bytes;
use connection::SendError;
pub use connection::{AT_ONCE, ResponseBody};
use faults::Faults;
use hyper::{
    Method, Uri,
    header::{AUTHORIZATION, CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue},
};
use pool::Pool;
use serde_json::Value;

use crate::{
    config,
    metrics::Metrics,
    net::{self, budget::WhenFull},
    tasks,
};

pub type Response = hyper::Response<ResponseBody>;

/// The headers in which a client may present a key.
pub const KEY_HEADERS: [HeaderName; 2] = [AUTHORIZATION, HeaderName::from_static("x-api-key")];

#[derive(Debug, thiserror::Error)]
#[error("the upstream at {server} did not answer: {cause}")]
pub struct Error {
    server: String,
    cause: String,
    /// Nothing listens at the address, as opposed to something that is slow or out of reach.
    is_down: bool,
}

impl From<Error> for net::Failure {
    fn from(error: Error) -> Self {
        Self::upstream(error)
    }
}

pub enum Payload {
    /// All of the body, in pieces.
    Whole(Vec<Bytes>),
    Stream(net::Body),
}

pub struct Upstream {
    pool: Arc<Pool>,
    /// For requests of our own.
    client: reqwest::Client,
    origin: String,
    host: HeaderValue,
    /// What `/v1` stands for.
    base: String,
    chat: Uri,
    key: Option<HeaderValue>,
    learnt: abilities::Learnt,
    keys: keys::Keys,
    pub faults: Faults,
}

impl Upstream {
    pub fn new(config: &config::Upstream, metrics: Arc<Metrics>) -> io::Result<Self> {
        let origin = config.url.origin().to_owned();
        let given = config
            .url
            .base()
            .trim_end_matches("/chat/completions")
            .trim_end_matches("/models");
        let base = if given == origin {
            format!("{origin}/v1")
        } else {
            given.to_owned()
        };
        Ok(Self {
            pool: Pool::new(&origin)?,
            client: net::client(&config.url).build().map_err(io::Error::other)?,
            host: origin
                .rsplit('/')
                .next()
                .unwrap_or_default()
                .parse()
                .map_err(io::Error::other)?,
            chat: format!("{}/chat/completions", base.trim_start_matches(&origin))
                .parse()
                .map_err(io::Error::other)?,
            key: config.url.authorization(config.api_key.as_ref()),
            learnt: abilities::Learnt::default(),
            keys: keys::Keys::default(),
            faults: Faults::new(metrics),
            origin,
            base,
        })
    }

    /// The URL that `/v1` stands for.
    pub fn base(&self) -> &str {
        &self.base
    }

    /// Whether a key of our own replaces the clients'.
    pub fn has_key(&self) -> bool {
        self.key.is_some()
    }

    /// Whether the upstream has been seen to want a key, and gets each client's own.
    pub fn wants_clients_key(&self) -> bool {
        !self.has_key() && self.keys.is_guarded()
    }

    /// The upstream's path and query for a client's.
    pub fn target_for(&self, target: &str) -> Result<Uri, net::Failure> {
        let in_api = target
            .strip_prefix("/v1")
            .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']));
        let target = in_api.map_or(target.to_owned(), |rest| {
            [self.base.trim_start_matches(&self.origin), rest].concat()
        });
        target
            .try_into()
            .map_err(|why| net::Failure::client(hyper::StatusCode::BAD_REQUEST, why))
    }

    /// Where a chat goes, by its API's path and with the query that its client gave.
    pub fn chat_target(&self, path: &str, query: Option<&str>) -> Result<Uri, net::Failure> {
        match query {
            // Most requests are of this kind, so its target is made only once.
            None if path == "/v1/chat/completions" => Ok(self.chat.clone()),
            None => self.target_for(path),
            Some(query) => self.target_for(&format!("{path}?{query}")),
        }
    }

    /// A route of the server's own API, which stands beside `/v1`.
    fn admin_url(&self, path: &str) -> String {
        [self.base.strip_suffix("/v1").unwrap_or(&self.origin), path].concat()
    }

    /// Sends a request, once more if a reused connection was plainly stale: llama-server closes the connection after
    /// every stream, whatever its headers say. A body that cannot be sent twice gets a new connection from the start.
    pub async fn send(
        &self,
        method: Method,
        target: &Uri,
        headers: &HeaderMap,
        payload: Payload,
    ) -> Result<Response, Error> {
        let request = |body| {
            let mut request = hyper::Request::new(body);
            *request.method_mut() = method.clone();
            *request.uri_mut() = target.clone();
            *request.headers_mut() = self.with_key(headers.clone());
            request.headers_mut().insert(HOST, self.host.clone());
            request
        };
        let body = match payload {
            Payload::Stream(body) => body,
            Payload::Whole(runs) => {
                if let Some(connection) = self.pool.reuse() {
                    match connection
                        .send(request(net::joined(runs.clone())), &self.pool)
                        .await
                    {
                        Err(SendError::Stale(_)) => {}
                        sent => return self.conclude(&method, target, sent),
                    }
                }
                net::joined(runs)
            }
        };
        let anew = async {
            let connection = self.pool.connect().await.map_err(SendError::Broken)?;
            connection.send(request(body), &self.pool).await
        };
        let sent = Box::pin(anew).await;
        self.conclude(&method, target, sent)
    }

    fn conclude(
        &self,
        method: &Method,
        target: &Uri,
        sent: Result<Response, SendError>,
    ) -> Result<Response, Error> {
        let response = match sent {
            Ok(response) => response,
            Err(SendError::Unsent(why)) => return Err(self.error(&why)),
            Err(SendError::Stale(why) | SendError::Broken(why)) => {
                let error = self.error(&why);
                self.faults.note_no_answer(&error);
                return Err(error);
            }
        };
        self.keys.note(response.status());
        self.faults.note_response(method, target, response.status());
        Ok(response)
    }

    fn with_key(&self, mut headers: HeaderMap) -> HeaderMap {
        if let Some(key) = &self.key {
            headers.remove(&KEY_HEADERS[1]);
            headers.insert(AUTHORIZATION, key.clone());
        }
        headers
    }

    fn error(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        Error {
            server: self.origin.clone(),
            cause: net::cause(error),
            is_down: net::is_refused(error),
        }
    }

    /// A request of our own making. The reply is null when it is not JSON.
    pub async fn ask(&self, ask: Ask<'_>) -> Result<(hyper::StatusCode, Value), Error> {
        let mut request = self
            .client
            .request(ask.method, ask.url)
            .timeout(ask.timeout);
        // The key is for the upstream alone, and `gpu.unload_url` may be elsewhere.
        let is_upstream = ask
            .url
            .strip_prefix(&self.origin)
            .is_some_and(|path| path.starts_with('/'));
        request = request.headers(if is_upstream {
            self.with_key(ask.credentials.clone())
        } else {
            ask.credentials.clone()
        });
        if let Some(body) = ask.body {
            request = request.header(CONTENT_TYPE, "application/json").body(body);
        }
        let response = request.send().await.map_err(|why| self.error(&why))?;
        let status = response.status();
        if is_upstream {
            self.keys.note(status);
        }
        let body =
            match net::read(reqwest::Body::from(response), 16 << 20, WhenFull::Overdraw).await {
                Err(net::ReadError::Broken(why)) => return Err(self.error(&why)),
                body => body.unwrap_or_default(),
            };
        Ok((
            status,
            tasks::by_size(body.len(), move || {
                serde_json::from_slice(&body).unwrap_or_default()
            })
            .await,
        ))
    }
}

pub struct Ask<'a> {
    pub method: Method,
    pub url: &'a str,
    /// The client's, which are used when the upstream has no key of its own.
    pub credentials: &'a HeaderMap,
    pub body: Option<String>,
    pub timeout: Duration,
}

impl<'a> Ask<'a> {
    pub fn get(url: &'a str, credentials: &'a HeaderMap) -> Self {
        Self {
            method: Method::GET,
            url,
            credentials,
            body: None,
            timeout: Duration::from_secs(10),
        }
    }

    pub fn post(url: &'a str, credentials: &'a HeaderMap, body: String) -> Self {
        Self {
            method: Method::POST,
            body: Some(body),
            ..Self::get(url, credentials)
        }
    }
}

/// The part of a client's headers that goes with requests made on its behalf.
pub fn credentials(headers: &HeaderMap) -> HeaderMap {
    KEY_HEADERS
        .into_iter()
        .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())))
        .collect()
}
