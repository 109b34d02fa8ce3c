//! Runs an answer inside its own response body. So a slow client slows the upstream, a client that leaves drops
//! everything that was being done for it, and a token passes through no further task.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::{Body, Frame},
    header::{self, HeaderMap, HeaderName, HeaderValue},
};
use tokio::time::{Instant, Sleep};

use crate::{
    net::{self, Response},
    wire::sse,
};

/// How long the headers of a request that we hold may wait for the upstream's status.
pub(super) const HEADERS_WAIT: Duration = Duration::from_secs(9);
const SILENCE: Duration = Duration::from_secs(5);

pub(super) enum Ending {
    /// Only possible while the outlet is not open.
    Whole(Response),
    Complete,
    /// The stream breaks off, as the upstream's did.
    Cut,
}

#[derive(Default)]
struct Shared {
    headers: Option<HeaderMap>,
    open: bool,
    queue: VecDeque<Bytes>,
    /// When a keep-alive is next due, if they are on.
    due: Option<Instant>,
}

#[derive(Clone, Default)]
pub(super) struct Outlet(Arc<Mutex<Shared>>);

impl Outlet {
    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the client has been sent a 200.
    pub(super) fn is_open(&self) -> bool {
        self.shared().open
    }

    pub(super) fn open(&self, headers: HeaderMap) {
        let mut shared = self.shared();
        if !std::mem::replace(&mut shared.open, true) {
            shared.headers = Some(headers);
        }
    }

    pub(super) fn open_as_ours(&self) {
        self.shared().open = true;
    }

    /// Opens the stream if need be.
    pub(super) fn put(&self, bytes: Bytes) {
        if !bytes.is_empty() {
            let mut shared = self.shared();
            shared.open = true;
            shared.queue.push_back(bytes);
            shared.due = shared.due.map(|_| Instant::now() + SILENCE);
        }
    }

    pub(super) fn keep_alive(&self, on: bool) {
        let mut shared = self.shared();
        let wait = if shared.open { SILENCE } else { HEADERS_WAIT };
        shared.due = on.then(|| shared.due.unwrap_or_else(|| Instant::now() + wait));
    }

    /// Waits until the client has taken what was put. No waker is needed: the body polls again once it has.
    pub(super) async fn drained(&self) {
        poll_fn(|_| if self.shared().queue.is_empty() { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    /// The response of `work`, which writes to this outlet.
    pub(super) async fn respond(self, work: Pin<Box<dyn Future<Output = Ending> + Send>>) -> Response {
        let mut reply = Reply { outlet: self, work, ending: None, timer: None };
        poll_fn(|cx| {
            reply.advance(cx);
            if reply.ending.is_some() || reply.outlet.is_open() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        if let Some(Ending::Whole(response)) = reply.ending {
            return response;
        }
        let headers = reply.outlet.shared().headers.take().unwrap_or_else(|| {
            let own = [
                (header::CONTENT_TYPE, "text/event-stream"),
                (header::CACHE_CONTROL, "no-cache"),
                (NO_BUFFERING, "no"),
            ];
            own.into_iter().map(|(name, value)| (name, HeaderValue::from_static(value))).collect()
        });
        net::respond(StatusCode::OK, headers, reply.boxed_unsync())
    }
}

const NO_BUFFERING: HeaderName = HeaderName::from_static("x-accel-buffering");

struct Reply {
    outlet: Outlet,
    work: Pin<Box<dyn Future<Output = Ending> + Send>>,
    ending: Option<Ending>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Reply {
    fn advance(&mut self, cx: &mut Context) {
        if let Poll::Ready(ending) = self.work.as_mut().poll(cx) {
            self.ending = Some(ending);
            return;
        }
        let Some(due) = self.outlet.shared().due else { return };
        let timer = self.timer.get_or_insert_with(|| Box::pin(tokio::time::sleep_until(due)));
        timer.as_mut().reset(due);
        if timer.as_mut().poll(cx).is_ready() {
            self.outlet.put(Bytes::from_static(sse::KEEP_ALIVE));
        }
    }

    fn next(&self) -> Poll<Bytes> {
        self.outlet.shared().queue.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Result<Frame<Bytes>, io::Error>>> {
        if self.ending.is_none() && self.outlet.shared().queue.is_empty() {
            self.advance(cx);
        }
        Poll::Ready(match (self.next(), &self.ending) {
            (Poll::Pending, Some(Ending::Cut)) => Some(Err(io::ErrorKind::UnexpectedEof.into())),
            (Poll::Pending, Some(_)) => None,
            (bytes, _) => Some(Ok(Frame::data(ready!(bytes)))),
        })
    }
}
