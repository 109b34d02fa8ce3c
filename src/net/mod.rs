//! The HTTP client and bodies that both sides share.

mod body;
pub mod budget;
mod failure;
pub mod hosts;
pub mod outlet;

use std::{error::Error, time::Duration};

pub use body::{PIECE, ReadError, read};
use bytes::Bytes;
pub use failure::{Failure, Side, error_body};
use http_body_util::{BodyExt, combinators::UnsyncBoxBody};
use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, HeaderMap, HeaderValue},
};

use crate::config::Endpoint;

pub type Body = UnsyncBoxBody<Bytes, std::io::Error>;
pub type Response = hyper::Response<Body>;

pub const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// A client for requests of our own, which does only what it is told: no proxy from the environment, no redirect, no
/// retry. Each request has its own connection, since a pooled one fails after a server's restart.
pub fn client(server: &Endpoint) -> reqwest::ClientBuilder {
    let builder = reqwest::Client::builder()
        .no_proxy()
        .redirect(reqwest::redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_LIMIT)
        .pool_max_idle_per_host(0);
    // The default would drop an upload to a server that reads nothing for 30 s, which happens while it loads a model.
    #[cfg(target_os = "linux")]
    let builder = builder.tcp_user_timeout(None);
    // Loading the system's certificates fails where there are none, and plain HTTP needs none.
    if server.url.scheme() == "http" {
        builder.tls_certs_only([])
    } else {
        builder
    }
}

fn causes<'e>(error: &'e (dyn Error + 'static)) -> impl Iterator<Item = &'e (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost cause, which says what happened and, unlike the outer ones, holds no URL.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    causes(error)
        .last()
        .map(ToString::to_string)
        .unwrap_or_default()
}

/// Whether nothing listens at the address, as opposed to something that is slow or out of reach.
pub fn is_refused(error: &(dyn Error + 'static)) -> bool {
    causes(error)
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>())
        .any(|io| io.kind() == std::io::ErrorKind::ConnectionRefused)
}

/// A header as text; empty when it is missing or is not text.
pub fn header(headers: &HeaderMap, name: impl hyper::header::AsHeaderName) -> &str {
    headers
        .get(name)
        .and_then(|value| value.to_str().ok())
        .unwrap_or_default()
}

pub fn respond(status: StatusCode, headers: HeaderMap, body: Body) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    *response.headers_mut() = headers;
    response
}

/// A body of one run of bytes.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    body::InMemory::new(bytes.into(), Vec::new()).boxed_unsync()
}

/// A body that is these runs of bytes, one after the other.
pub fn joined(runs: Vec<Bytes>) -> Body {
    body::InMemory::new(Bytes::new(), runs).boxed_unsync()
}

/// A response that has no header but its type.
pub fn typed(status: StatusCode, content_type: &'static str, bytes: impl Into<Bytes>) -> Response {
    respond(
        status,
        HeaderMap::from_iter([(CONTENT_TYPE, HeaderValue::from_static(content_type))]),
        full(bytes),
    )
}
