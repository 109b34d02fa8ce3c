//! Opens connections to the upstream, and keeps the idle ones.

use std::{
    io,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use hyper::Uri;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{client::legacy::connect::HttpConnector, rt::TokioIo};
use tokio_util::either::Either;
use tower::ServiceExt;

use super::connection::Connection;
use crate::net;

/// llama.cpp, vLLM and SGLang close an idle connection after 5 s.
const IDLE: Duration = Duration::from_secs(3);

enum Connector {
    Plain(HttpConnector),
    Tls(HttpsConnector<HttpConnector>),
}

pub(super) struct Pool {
    origin: Uri,
    connector: Connector,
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
        // Loading the system's certificates fails where there are none, and plain HTTP needs none.
        let connector = if origin.starts_with("https") {
            let provider = rustls::crypto::aws_lc_rs::default_provider();
            let tls = HttpsConnectorBuilder::new()
                .with_provider_and_platform_verifier(provider)
                .map_err(io::Error::other)?;
            Connector::Tls(tls.https_only().enable_http1().wrap_connector(tcp))
        } else {
            Connector::Plain(tcp)
        };
        let pool = Arc::new(Self {
            origin: origin.parse().map_err(io::Error::other)?,
            connector,
            idle: Mutex::default(),
        });
        tokio::spawn(close_idle(Arc::downgrade(&pool)));
        Ok(pool)
    }

    fn idle(&self) -> MutexGuard<'_, Vec<(Connection, Instant)>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn keep(&self, connection: Connection) {
        self.idle().push((connection, Instant::now()));
    }

    /// An idle connection that is not known to have been closed.
    pub(super) fn reuse(&self) -> Option<Connection> {
        loop {
            let (mut connection, _) = self.idle().pop()?;
            if connection.is_quiet() {
                return Some(connection);
            }
        }
    }

    pub(super) async fn connect(&self) -> io::Result<Connection> {
        let start = Instant::now();
        let origin = self.origin.clone();
        let socket = match &self.connector {
            Connector::Plain(tcp) => Either::Left(
                tcp.clone()
                    .oneshot(origin)
                    .await
                    .map_err(io::Error::other)?
                    .into_inner(),
            ),
            Connector::Tls(tls) => {
                let stream =
                    tokio::time::timeout(net::CONNECT_LIMIT * 2, tls.clone().oneshot(origin))
                        .await?;
                Either::Right(Box::new(TokioIo::new(stream.map_err(io::Error::other)?)))
            }
        };
        Ok(Connection::new(socket, start.elapsed()))
    }
}

/// Ends with the pool.
async fn close_idle(pool: Weak<Pool>) {
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.idle().retain(|(_, since)| since.elapsed() < IDLE);
    }
}
