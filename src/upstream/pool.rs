//! Connections to the upstream, for what clients send through us.
//!
//! This is hyper without reqwest around it. reqwest does not tell whether a connection was reused, rewrites paths, and
//! passes each token through a task of its own. Here whoever reads a response drives its connection.

use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Waker, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::{
    Request, Response, Uri,
    body::{Body, Frame, Incoming, SizeHint},
    client::conn::http1,
};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tokio::net::TcpStream;
use tokio_util::io::InspectReader;
use tower::ServiceExt;

use crate::net;

/// llama.cpp, vLLM and SGLang close an idle connection after 5 s.
const IDLE: Duration = Duration::from_secs(3);

/// A connection that the server had closed before it got the request fails within a round trip and this margin.
const AT_ONCE: Duration = Duration::from_millis(500);

type Driver = Pin<Box<dyn Future<Output = hyper::Result<()>> + Send>>;

pub(super) struct Connection {
    sender: http1::SendRequest<net::Body>,
    /// None once the connection has closed, or has been upgraded.
    driver: Option<Driver>,
    /// Whether a byte has come since the last request was sent.
    has_answered: Arc<AtomicBool>,
    /// How long connecting took, which is at least one round trip.
    latency: Duration,
}

/// Why a request got no response.
pub(super) enum SendError {
    /// The connection closed at once and without a byte, as one does that the server had closed already.
    Stale(io::Error),
    /// The server may have begun work on the request.
    Broken(io::Error),
}

impl Connection {
    fn drive(&mut self, cx: &mut Context) {
        self.driver
            .take_if(|driver| driver.as_mut().poll(cx).is_ready());
    }

    /// Only the connection can make `poll` ready, so only the connection needs to wake us.
    fn poll_with<T>(
        &mut self,
        cx: &mut Context,
        mut poll: impl FnMut(&mut Context) -> Poll<T>,
    ) -> Poll<T> {
        let quiet = &mut Context::from_waker(Waker::noop());
        if let Poll::Ready(ready) = poll(quiet) {
            return Poll::Ready(ready);
        }
        self.drive(cx);
        // tokio may also hold `poll` back for the sake of other tasks, and then wakes through this context.
        if tokio::task::coop::has_budget_remaining() {
            poll(quiet)
        } else {
            poll(cx)
        }
    }

    fn is_usable(&mut self) -> bool {
        self.drive(&mut Context::from_waker(Waker::noop()));
        self.driver.is_some() && self.sender.is_ready()
    }
}

pub(super) struct Pool {
    origin: Uri,
    tcp: HttpConnector,
    tls: Option<HttpsConnector<HttpConnector>>,
    /// The most recently used last.
    idle: Mutex<Vec<(Connection, Instant)>>,
}

impl Pool {
    pub(super) fn new(origin: &str) -> io::Result<Arc<Self>> {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(net::CONNECT_LIMIT));
        tcp.set_keepalive(Some(Duration::from_secs(60)));
        tcp.enforce_http(false);
        let secure = origin.starts_with("https").then(|| {
            HttpsConnectorBuilder::new()
                .with_provider_and_platform_verifier(rustls::crypto::aws_lc_rs::default_provider())
        });
        let tls = secure
            .transpose()
            .map_err(io::Error::other)?
            .map(|tls| tls.https_only().enable_http1().wrap_connector(tcp.clone()));
        let pool = Arc::new(Self {
            origin: origin.parse().map_err(io::Error::other)?,
            tcp,
            tls,
            idle: Mutex::default(),
        });
        let swept = Arc::downgrade(&pool);
        tokio::spawn(async move {
            while swept
                .upgrade()
                .map(|pool| pool.idle().retain(|(_, since)| since.elapsed() < IDLE))
                .is_some()
            {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        });
        Ok(pool)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Connection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn reuse(&self) -> Option<Connection> {
        std::iter::from_fn(|| self.idle().pop())
            .find_map(|(mut connection, _)| connection.is_usable().then_some(connection))
    }

    pub(super) async fn connect(&self) -> io::Result<Connection> {
        let start = Instant::now();
        let stream: MaybeHttpsStream<TokioIo<TcpStream>> = match &self.tls {
            Some(tls) => tokio::time::timeout(
                net::CONNECT_LIMIT * 2,
                tls.clone().oneshot(self.origin.clone()),
            )
            .await?
            .map_err(io::Error::other)?,
            None => self
                .tcp
                .clone()
                .oneshot(self.origin.clone())
                .await
                .map_err(io::Error::other)?
                .into(),
        };
        let latency = start.elapsed();
        let has_answered = Arc::new(AtomicBool::new(false));
        let flag = has_answered.clone();
        // Boxed, since a TLS stream's kilobyte of state would else be part of every connection.
        let watched = InspectReader::new(TokioIo::new(Box::new(stream)), move |bytes: &[u8]| {
            if !bytes.is_empty() {
                flag.store(true, Ordering::Relaxed);
            }
        });
        let (sender, driver) = http1::handshake(TokioIo::new(watched))
            .await
            .map_err(io::Error::other)?;
        Ok(Connection {
            sender,
            driver: Some(Box::pin(driver.with_upgrades())),
            has_answered,
            latency,
        })
    }

    pub(super) async fn send(
        self: &Arc<Self>,
        mut connection: Connection,
        request: Request<net::Body>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let start = Instant::now();
        connection.has_answered.store(false, Ordering::Relaxed);
        let mut response = std::pin::pin!(connection.sender.send_request(request));
        match poll_fn(|cx| connection.poll_with(cx, |cx| response.as_mut().poll(cx))).await {
            Ok(response) => Ok(response.map(|body| ResponseBody {
                body,
                connection: Some(connection),
                pool: self.clone(),
            })),
            Err(why)
                if !connection.has_answered.load(Ordering::Relaxed)
                    && start.elapsed() < connection.latency + AT_ONCE =>
            {
                Err(SendError::Stale(io::Error::other(why)))
            }
            Err(why) => Err(SendError::Broken(io::Error::other(why))),
        }
    }
}

/// A response's body. Dropping it before its end closes the connection.
pub struct ResponseBody {
    body: Incoming,
    connection: Option<Connection>,
    pool: Arc<Pool>,
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self {
            body,
            connection,
            pool,
        } = &mut *self;
        let Some(live) = connection else {
            return Poll::Ready(None);
        };
        let frame = ready!(live.poll_with(cx, |cx| Pin::new(&mut *body).poll_frame(cx)));
        if frame.is_none() || body.is_end_stream() {
            let ended = connection
                .take()
                .and_then(|mut connection| connection.is_usable().then_some(connection));
            pool.idle()
                .extend(ended.map(|connection| (connection, Instant::now())));
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
