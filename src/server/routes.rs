//! Which request goes where.

use std::sync::Arc;

use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
};

use super::{
    access::{self, Needs},
    body, images, own, proxy,
};
use crate::{
    chat,
    config::Delivery,
    draw::Studio,
    net::{self, Failure, Response},
    pictures,
    upstream::forward,
};

enum Route {
    Chat,
    Images {
        edits: bool,
    },
    /// With the length of the base URL's prefix, which the upstream does not get.
    Proxy {
        prefix: usize,
    },
    Own,
}

pub(super) async fn handle(studio: &Arc<Studio>, request: Request<Incoming>) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let (mut response, is_foreign) = match dispatch(studio, request).await {
        Ok(response) => (response, false),
        Err(failure) => {
            let status = failure.status;
            let mut response = failure.into_response();
            if status == StatusCode::UNAUTHORIZED {
                response
                    .headers_mut()
                    .insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"drawthru\""));
            }
            (response, status == StatusCode::FORBIDDEN)
        }
    };
    if let Some(origin) = origin.filter(|_| !is_foreign) {
        access::allow_origin(response.headers_mut(), origin);
    }
    response
}

/// The upstream would resolve dot segments, and so turn `/v1/../logs` into a path that we had not judged.
fn has_dot_segment(path: &str) -> bool {
    path.contains(['.', '%', '\\']) && {
        let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        path.contains('\\') || decoded.split(['/', '\\']).any(|segment| matches!(segment, "." | ".."))
    }
}

fn is_api(path: &str) -> bool {
    path == "/v1" || path.starts_with("/v1/")
}

fn route(studio: &Studio, method: &Method, path: &str) -> (Route, Needs, Option<Delivery>) {
    let (mut rest, mut delivery, mut is_off) = (path, None, false);
    if let Some(own) = path.strip_prefix("/drawthru").filter(|own| own.is_empty() || own.starts_with('/')) {
        let base;
        (base, rest) = own.split_at(own.find("/v1").unwrap_or(0));
        (delivery, is_off) = (Delivery::try_from(base.trim_start_matches('/').to_owned()).ok(), base == "/off");
        if !(is_api(rest) && (is_off || delivery.is_some())) {
            let needs = if path.starts_with(pictures::PATH) {
                Needs::Nothing
            } else if own == "/health" {
                Needs::NoKey
            } else if own == "/check" {
                Needs::OwnersKey
            } else {
                Needs::AnyKey
            };
            return (Route::Own, needs, None);
        }
    }
    let (reads, draws) = (method == Method::POST && !is_off, studio.config.draw.images_api);
    let route = match rest {
        "/v1/chat/completions" | "/chat/completions" if reads => return (Route::Chat, Needs::AnyKey, delivery),
        "/v1/images/generations" if reads && draws => Route::Images { edits: false },
        "/v1/images/edits" if reads && draws => Route::Images { edits: true },
        _ => Route::Proxy { prefix: path.len() - rest.len() },
    };
    (route, if is_api(rest) { Needs::AnyKey } else { Needs::OwnersKey }, delivery)
}

async fn dispatch(studio: &Arc<Studio>, mut request: Request<Incoming>) -> Result<Response, Failure> {
    let path = request.uri().path();
    if !path.starts_with('/') || has_dot_segment(path) {
        return Err(Failure::client(
            StatusCode::BAD_REQUEST,
            "the path must begin with / and have no dot segment or backslash",
        ));
    }
    let (route, needs, delivery) = route(studio, request.method(), path);
    if request.method() == Method::OPTIONS && request.headers().contains_key(header::ACCESS_CONTROL_REQUEST_METHOD) {
        access::admit(&studio.config, Needs::NoKey, &mut request)?;
        return Ok(net::respond(StatusCode::NO_CONTENT, access::preflight(request.headers()), net::full("")));
    }
    let caller = access::admit(&studio.config, needs, &mut request)?;
    // The rarer routes are boxed, so that a connection is not as large as the largest.
    match route {
        Route::Own => Box::pin(own::handle(studio, request)).await,
        Route::Images { edits } => Ok(Box::pin(images::handle(studio, request, caller, edits)).await),
        Route::Proxy { prefix } => Box::pin(proxy::handle(studio, request, prefix)).await,
        Route::Chat => {
            let (head, body) = request.into_parts();
            let mut headers = head.headers;
            let host = headers.remove(header::HOST).unwrap_or(HeaderValue::from_static(""));
            forward::outbound(&mut headers);
            let client = chat::Client {
                target: studio.upstream.chat_target(head.uri.query())?,
                headers,
                host,
                delivery,
                caller,
            };
            Ok(chat::respond(studio.clone(), client, body::read(body).await?).await)
        }
    }
}
