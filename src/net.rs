//! The HTTP client and bodies that both sides share.

use std::{error::Error, time::Duration};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};

use crate::{
    config::Endpoint,
    openai::{Side, error_body},
};

pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;
pub type Response = hyper::Response<Body>;

/// A client that does only what it is told: no proxy from the environment, no redirect, no retry, no time limit.
pub fn client(server: &Endpoint) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(Duration::from_secs(10))
        // llama.cpp, vLLM and SGLang close an idle connection after 5 s.
        .pool_idle_timeout(Duration::from_secs(4));
    // The default would drop an upload to a server that reads nothing for 30 s, as one that is loading does not.
    #[cfg(target_os = "linux")]
    let builder = builder.tcp_user_timeout(None);
    // Loading the system's certificates fails where there are none, and plain HTTP needs none.
    if server.url.scheme() == "http" { builder.tls_certs_only([]) } else { builder }
}

/// The innermost cause, which says what happened and, unlike the outer ones, holds no URL.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    std::iter::successors(Some(error), |&error| error.source()).last().map(ToString::to_string).unwrap_or_default()
}

/// Whether nothing listens at the address, as opposed to something that is slow or out of reach.
pub fn is_refused(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&error| error.source());
    causes.any(|cause| {
        cause.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == std::io::ErrorKind::ConnectionRefused)
    })
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("it is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("{}", cause(.0))]
    Broken(#[from] reqwest::Error),
}

/// A response's body, if it has at most `limit` bytes.
pub async fn read(response: &mut reqwest::Response, limit: usize) -> Result<Bytes, ReadError> {
    let expected = response.content_length().map_or(0, |length| usize::try_from(length).unwrap_or(usize::MAX));
    if expected > limit {
        return Err(ReadError::TooLarge(limit));
    }
    let mut body = Vec::with_capacity(expected);
    while let Some(chunk) = response.chunk().await? {
        if body.len() + chunk.len() > limit {
            return Err(ReadError::TooLarge(limit));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body.into())
}

/// A header as text; empty when it is missing or is not text.
pub fn header(headers: &HeaderMap, name: impl hyper::header::AsHeaderName) -> &str {
    headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

pub fn respond(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    response
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn typed(status: StatusCode, content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    respond(status, HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]), full(bytes))
}

/// An error of our own, on its way to the client.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub side: Side,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, side: Side, message: impl ToString) -> Self {
        Self { status, side, message: message.to_string() }
    }

    pub fn client(status: StatusCode, message: impl ToString) -> Self {
        Self::new(status, Side::Client, message)
    }

    pub fn upstream(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, Side::Upstream, message)
    }

    pub fn into_response(self) -> Response {
        typed(self.status, "application/json", error_body(self.side, &self.message).to_string())
    }
}
