//! Runs a piece of work inside its own response body. So a slow client slows the upstream, a client that leaves drops
//! everything that was being done for it, and a token passes through no further task.

use std::{
    collections::VecDeque,
    future::poll_fn,
    io,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::{Body, Frame},
    header::{self, HeaderMap, HeaderValue},
};
use tokio::time::{Instant, Sleep};

use super::{PIECE, Response, respond};
use crate::wire::{frames::Syntax, sse};

/// How long an answer that has become ours may stay silent before its status is sent.
pub const SILENCE: Duration = Duration::from_secs(2);

/// How the work ends its response.
pub enum Exit {
    /// With another response altogether. Only possible while the outlet is not open.
    Respond(Response),
    Complete,
    /// The body breaks off, as the upstream's did.
    Cut,
}

/// The kind of body that we write when the upstream has not begun one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Medium {
    Stream(Syntax),
    #[default]
    Json,
}

impl Medium {
    /// The longest silence once keep-alives have begun.
    fn pace(self) -> Duration {
        match self {
            // When its tab comes back into view, llama.cpp's UI drops a stream that has been silent for 0.3 s.
            Self::Stream(Syntax::Events) => Duration::from_millis(250),
            Self::Stream(Syntax::Lines) | Self::Json => SILENCE,
        }
    }

    fn filler(self) -> Bytes {
        // JSON may begin with any amount of white space. Clients parse every line, so an empty one would be an error.
        Bytes::from_static(match self {
            Self::Stream(Syntax::Events) => sse::KEEP_ALIVE,
            Self::Stream(Syntax::Lines) => b" ",
            Self::Json => b"\n",
        })
    }

    fn headers(self) -> HeaderMap {
        let content_type = match self {
            Self::Stream(syntax) => syntax.media_type(),
            Self::Json => "application/json",
        };
        let mut headers = HeaderMap::new();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
        headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-cache"));
        headers.insert("x-accel-buffering", HeaderValue::from_static("no"));
        headers
    }
}

#[derive(Default)]
struct Shared {
    /// Whether the client gets a 200, whatever happens from here on.
    is_open: bool,
    /// The upstream's headers, if it was the upstream that opened the response.
    headers: Option<Box<HeaderMap>>,
    medium: Medium,
    /// What is to be sent next. It is kept out of `later` because there is mostly just one token, which then needs no queue.
    first: Option<Bytes>,
    later: VecDeque<Bytes>,
    /// When a keep-alive is next due, if they are on.
    due: Option<Instant>,
}

impl Shared {
    fn put(&mut self, bytes: Bytes) {
        self.is_open = true;
        match self.first {
            None => self.first = Some(bytes),
            Some(_) => self.later.push_back(bytes),
        }
        if let Some(due) = &mut self.due {
            *due = Instant::now() + self.medium.pace();
        }
    }

    fn next(&mut self) -> Option<Bytes> {
        let first = self.first.as_mut()?;
        if first.len() > PIECE {
            Some(first.split_to(PIECE))
        } else {
            std::mem::replace(&mut self.first, self.later.pop_front())
        }
    }
}

/// Where the work writes. The response's head waits until it opens the outlet, or ends.
#[derive(Clone)]
pub struct Outlet(Arc<Mutex<Shared>>);

impl Outlet {
    pub fn new(medium: Medium) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            medium,
            ..Shared::default()
        })))
    }

    fn shared(&self) -> MutexGuard<'_, Shared> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether the client gets a 200, whatever happens from here on.
    pub fn is_open(&self) -> bool {
        self.shared().is_open
    }

    /// Opens the response with the upstream's headers, unless it is open already.
    pub fn open_with(&self, headers: HeaderMap) {
        let mut shared = self.shared();
        if !shared.is_open {
            shared.is_open = true;
            shared.headers = Some(Box::new(headers));
        }
    }

    /// Opens the response as a stream of our own.
    pub fn open(&self) {
        self.shared().is_open = true;
    }

    /// Queues bytes for the client, which opens the response unless they are empty.
    pub fn put(&self, bytes: Bytes) {
        if !bytes.is_empty() {
            self.shared().put(bytes);
        }
    }

    /// Fills every silence from now on. If the response is not open yet, the first keep-alive opens it after `wait`, and
    /// until then it can still have another status.
    pub fn keep_alive(&self, medium: Medium, wait: Duration) {
        let mut shared = self.shared();
        let due = Instant::now() + if shared.is_open { medium.pace() } else { wait };
        shared.medium = medium;
        shared.due = Some(shared.due.map_or(due, |earlier| earlier.min(due)));
    }

    /// Ends the keep-alives.
    pub fn allow_silence(&self) {
        self.shared().due = None;
    }

    /// Waits until the client has taken what was put. No waker is needed: the body polls again once it has.
    pub async fn drained(&self) {
        poll_fn(|_| {
            if self.shared().first.is_none() {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
    }

    /// Ends with a JSON body, which has a length and these headers unless keep-alives have opened the response.
    pub fn end_with_json(&self, mut headers: HeaderMap, runs: Vec<Bytes>) -> Exit {
        if self.is_open() {
            for run in runs {
                self.put(run);
            }
            return Exit::Complete;
        }
        headers.insert(
            header::CONTENT_TYPE,
            HeaderValue::from_static("application/json"),
        );
        Exit::Respond(respond(StatusCode::OK, headers, super::joined(runs)))
    }

    /// The response of `work`, which writes to this outlet.
    pub async fn respond(self, work: Pin<Box<dyn Future<Output = Exit> + Send>>) -> Response {
        let mut body = Working {
            outlet: self,
            stage: Stage::Working(work),
            timer: None,
        };
        poll_fn(|cx| {
            body.advance(cx);
            if matches!(body.stage, Stage::Working(_)) && !body.outlet.is_open() {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
        .await;
        if let Stage::Responded(response) = body.stage {
            return *response;
        }
        let headers = {
            let mut shared = body.outlet.shared();
            shared
                .headers
                .take()
                .map_or_else(|| shared.medium.headers(), |headers| *headers)
        };
        respond(StatusCode::OK, headers, body.boxed_unsync())
    }
}

enum Stage {
    Working(Pin<Box<dyn Future<Output = Exit> + Send>>),
    Responded(Box<Response>),
    Complete,
    /// The body is about to fail.
    Cutting,
    Cut,
}

struct Working {
    outlet: Outlet,
    stage: Stage,
    timer: Option<Pin<Box<Sleep>>>,
}

impl Working {
    fn advance(&mut self, cx: &mut Context) {
        let Stage::Working(work) = &mut self.stage else {
            return;
        };
        if let Poll::Ready(exit) = work.as_mut().poll(cx) {
            self.stage = match exit {
                Exit::Respond(response) => Stage::Responded(Box::new(response)),
                Exit::Complete => Stage::Complete,
                Exit::Cut => Stage::Cutting,
            };
            return;
        }
        let mut shared = self.outlet.shared();
        let Some(due) = shared.due else { return };
        let timer = self
            .timer
            .get_or_insert_with(|| Box::pin(tokio::time::sleep_until(due)));
        timer.as_mut().reset(due);
        if timer.as_mut().poll(cx).is_ready() {
            let filler = shared.medium.filler();
            shared.put(filler);
        }
    }
}

impl Body for Working {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, io::Error>>> {
        let mut next = self.outlet.shared().next();
        if next.is_none() {
            self.advance(cx);
            next = self.outlet.shared().next();
        }
        match (next, &self.stage) {
            (Some(bytes), _) => Poll::Ready(Some(Ok(Frame::data(bytes)))),
            (None, Stage::Working(_)) => Poll::Pending,
            (None, Stage::Complete) => Poll::Ready(None),
            // hyper discards what it has not written when a body fails, even the head, so it gets a turn to write first.
            (None, Stage::Cutting) => {
                self.stage = Stage::Cut;
                cx.waker().wake_by_ref();
                Poll::Pending
            }
            (None, Stage::Cut | Stage::Responded(_)) => {
                Poll::Ready(Some(Err(io::ErrorKind::UnexpectedEof.into())))
            }
        }
    }
}
