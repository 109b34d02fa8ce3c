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

use hyper::{Method, body::Body, header::CONTENT_LENGTH, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutWriter;
use tokio_util::sync::CancellationToken;

use crate::{app::App, net};

const HEAD_LIMIT: Duration = Duration::from_secs(30);
/// A client that takes or gives no byte for this long is gone, and may be holding the GPU.
const STALL_LIMIT: Duration = Duration::from_secs(60);
/// How long running answers have after a signal to stop.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(60);

/// How long answers then have to hand over the pictures that they hold.
const HANDOVER_LIMIT: Duration = Duration::from_secs(3);

/// Serves until `stop`, then lets running answers finish, until `hurry` or for [`DRAIN_LIMIT`].
pub async fn serve(
    app: Arc<App>,
    listener: TcpListener,
    stop: CancellationToken,
    hurry: CancellationToken,
) {
    let mut connections = JoinSet::new();
    let accept = async {
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(connection(app.clone(), stream, stop.clone()))),
                    // Out of file descriptors, most likely, until a connection ends.
                    Err(why) => {
                        tracing::warn!("a connection could not be accepted: {why}");
                        sleep(Duration::from_millis(250)).await;
                    }
                },
            }
        }
    };
    stop.run_until_cancelled(async {
        tokio::join!(accept, app.catalog.watch(), app.monitor.run(&app))
    })
    .await;
    drop(listener);
    if timeout(
        DRAIN_LIMIT,
        hurry.run_until_cancelled(drain(&mut connections)),
    )
    .await
        != Ok(Some(()))
    {
        tracing::warn!("{} answers are cut short", connections.len());
        app.closing.cancel();
        let _ = timeout(HANDOVER_LIMIT, drain(&mut connections)).await;
    }
    connections.shutdown().await;
    app.close().await;
}

async fn drain(connections: &mut JoinSet<()>) {
    while connections.join_next().await.is_some() {}
}

/// Whether a response may be a log stream, which never ends. A download has a length.
fn may_be_endless(method: &Method, response: &net::Response) -> bool {
    method == Method::GET
        && !response.headers().contains_key(CONTENT_LENGTH)
        && response.body().size_hint().exact().is_none()
}

async fn connection(app: Arc<App>, stream: TcpStream, stop: CancellationToken) {
    // Without this each token would wait up to 40 ms for the one after it.
    let _ = stream.set_nodelay(true);
    let mut stream = TimeoutWriter::new(stream);
    stream.set_timeout(Some(STALL_LIMIT));
    let is_endless = AtomicBool::new(false);
    let service = service_fn(|request: hyper::Request<_>| {
        let method = request.method().clone();
        let app = &app;
        let is_endless = &is_endless;
        is_endless.store(method == Method::GET, Ordering::Relaxed);
        async move {
            let response = routes::handle(app, request).await;
            is_endless.store(may_be_endless(&method, &response), Ordering::Relaxed);
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_LIMIT);
    // A token is cheaper to copy beside its framing than to gather with it.
    builder.writev(false);
    // An idle connection keeps its buffers.
    builder.max_buf_size(2 * net::PIECE);
    let mut served = std::pin::pin!(
        builder
            .serve_connection(TokioIo::new(Box::pin(stream)), service)
            .with_upgrades()
    );
    app.metrics.connections.inc();
    if stop.run_until_cancelled(&mut served).await.is_none() {
        served.as_mut().graceful_shutdown();
        if timeout(Duration::from_secs(1), &mut served).await.is_err()
            && !is_endless.load(Ordering::Relaxed)
        {
            let _ = served.await;
        }
    }
    app.metrics.connections.dec();
}
