//! Passing a request and its response through unread.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    body::{Body, Frame, SizeHint},
    header::{self, HeaderMap, HeaderName, HeaderValue},
    upgrade::OnUpgrade,
};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use crate::net::{self, Response};

/// Removes the headers that concern one connection, and those that `unwanted` picks.
fn scrub(headers: &mut HeaderMap, unwanted: fn(&str) -> bool) {
    let named = |name: &str| {
        let lists = headers
            .get_all(header::CONNECTION)
            .into_iter()
            .filter_map(|list| list.to_str().ok());
        lists
            .flat_map(|list| list.split(','))
            .any(|listed| listed.trim().eq_ignore_ascii_case(name))
    };
    let has_list = headers.contains_key(header::CONNECTION);
    let goes = |name: &str| {
        matches!(
            name,
            "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade"
        ) || name.starts_with("proxy-")
            || unwanted(name)
            || (has_list && named(name))
    };
    let doomed: Vec<HeaderName> = headers
        .keys()
        .filter(|name| goes(name.as_str()))
        .cloned()
        .collect();
    for name in doomed {
        headers.remove(name);
    }
}

/// Makes a client's headers fit for the upstream. Cookies are those of any other program on this host name, and the
/// origin has been judged already.
pub fn outbound(headers: &mut HeaderMap) {
    scrub(headers, |name| {
        matches!(
            name,
            "host" | "cookie" | "expect" | "origin" | "sec-fetch-site"
        )
    });
}

/// Takes a response's headers, fit for the client.
pub fn take_headers<B>(response: &mut hyper::Response<B>) -> HeaderMap {
    let mut headers = std::mem::take(response.headers_mut());
    scrub(&mut headers, |name| {
        name == "set-cookie" || name.starts_with("access-control-")
    });
    headers
}

/// Puts back the headers that ask for, or agree to, a switch of protocols.
pub fn ask_for_upgrade(headers: &mut HeaderMap, protocol: HeaderValue) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(header::UPGRADE, protocol);
}

/// The response as it comes. `on_frame` is told of each piece, and is dropped when the body has ended or the client has
/// left.
pub fn relay(
    mut response: super::Response,
    on_frame: impl Fn() + Send + Unpin + 'static,
) -> Response {
    let status = response.status();
    let headers = take_headers(&mut response);
    net::respond(
        status,
        headers,
        Relayed {
            body: response.into_body(),
            on_frame,
            broken: None,
        }
        .boxed_unsync(),
    )
}

/// Answers a 101 in kind, and copies bytes both ways until one side closes.
pub fn tunnel(mut response: super::Response, client: OnUpgrade) -> Response {
    let protocol = response.headers().get(header::UPGRADE).cloned();
    let status = response.status();
    let mut headers = take_headers(&mut response);
    ask_for_upgrade(
        &mut headers,
        protocol.unwrap_or(HeaderValue::from_static("websocket")),
    );
    if let Some((mut upstream, early)) = response.into_body().into_upgraded() {
        tokio::spawn(async move {
            let mut client = TokioIo::new(client.await.map_err(io::Error::other)?);
            client.write_all(&early).await?;
            tokio::io::copy_bidirectional(&mut client, &mut upstream).await
        });
    }
    net::respond(status, headers, net::full(""))
}

struct Relayed<T> {
    body: super::ResponseBody,
    on_frame: T,
    broken: Option<io::Error>,
}

impl<T: Fn() + Unpin> Body for Relayed<T> {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, io::Error>>> {
        if let Some(error) = self.broken.take() {
            return Poll::Ready(Some(Err(error)));
        }
        match ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose() {
            Ok(frame) => {
                (self.on_frame)();
                Poll::Ready(frame.map(Ok))
            }
            // hyper discards what it has not written when a body fails, so it is given a turn to write first.
            Err(error) => {
                self.broken = Some(error);
                cx.waker().wake_by_ref();
                Poll::Pending
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.broken.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
