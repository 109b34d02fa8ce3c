//! Accepting connections, and letting them end.

mod access;
mod body;
mod form;
mod images;
mod own;
mod proxy;
mod routes;

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use hyper::{Method, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;

use crate::{draw::Studio, net};

const HEAD_LIMIT: Duration = Duration::from_secs(30);
/// A client that takes or gives no byte for this long is gone, and may be holding the GPU.
const STALL_LIMIT: Duration = Duration::from_secs(60);
/// How long running answers have after a signal to stop.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// Serves until `stop`, then lets running answers finish, until `hurry` or for [`DRAIN_LIMIT`].
pub async fn serve(studio: Arc<Studio>, listener: TcpListener, stop: CancellationToken, hurry: CancellationToken) {
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(connection(studio.clone(), stream, stop.child_token()))),
                    // Out of file descriptors, most likely, until a connection ends.
                    Err(why) => {
                        tracing::warn!("a connection could not be accepted: {why}");
                        sleep(Duration::from_millis(250)).await;
                    }
                },
            }
        }
    };
    stop.run_until_cancelled(async { tokio::join!(accept, studio.catalog.watch()) }).await;
    drop(listener);
    let drained = async { while connections.join_next().await.is_some() {} };
    if !matches!(timeout(DRAIN_LIMIT, hurry.run_until_cancelled(drained)).await, Ok(Some(()))) {
        tracing::warn!("{} answers are cut short", connections.len());
    }
    connections.shutdown().await;
    studio.close().await;
}

async fn connection(studio: Arc<Studio>, stream: TcpStream, stop: CancellationToken) {
    // Without this each token would wait up to 40 ms for the one after it.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(STALL_LIMIT));
    let is_answering = AtomicBool::new(false);
    let service = service_fn(|request: hyper::Request<_>| {
        is_answering.store(request.method() != Method::GET, Ordering::Relaxed);
        let studio = &studio;
        async move { Ok::<_, Infallible>(routes::handle(studio, request).await) }
    });
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT);
    // A token is cheaper to copy beside its framing than to gather with it.
    builder.writev(false);
    // An idle connection keeps its buffers.
    builder.max_buf_size(2 * net::PIECE);
    let mut served = std::pin::pin!(builder.serve_connection(TokioIo::new(Box::pin(stream)), service).with_upgrades());
    studio.metrics.connections.inc();
    if stop.run_until_cancelled(&mut served).await.is_none() {
        served.as_mut().graceful_shutdown();
        // A GET that is still going is a log stream, which never ends.
        let grace = if is_answering.load(Ordering::Relaxed) { DRAIN_LIMIT * 2 } else { Duration::from_secs(1) };
        let _ = timeout(grace, served).await;
    }
    studio.metrics.connections.dec();
}
