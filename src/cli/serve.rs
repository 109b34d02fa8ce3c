//! `drawthru`: serving.

use std::{process::ExitCode, time::Duration};

use anyhow::Context;
use hyper::header::HeaderMap;
use tokio::net::{TcpListener, TcpSocket};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use crate::{
    allocator,
    check::{self, Finding, Level},
    comfy::Hosting,
    config::Config,
    server,
};

fn listen(address: std::net::SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    // On Windows this would let two servers have one port.
    socket.set_reuseaddr(cfg!(unix))?;
    socket.bind(address)?;
    socket.listen(4096)
}

pub(super) async fn run(config: Config) -> anyhow::Result<ExitCode> {
    config.validate_exposure()?;
    // Each stream takes two descriptors, and the usual soft limit is 1,024.
    let _ = rlimit::increase_nofile_limit(1 << 16);
    let mut signal = super::signals()?;
    let listener = listen(config.listen).with_context(|| {
        format!(
            "cannot listen on {}; choose another address with --listen",
            config.listen
        )
    })?;
    let url = super::local_url(listener.local_addr()?);
    let app = super::open(config).await?;
    app.gpu.start();
    app.store.prune_soon();

    // The first chat should get the real tool, but a server that hangs must not delay the start.
    if let Ok(Ok(Hosting::Standalone)) =
        tokio::time::timeout(Duration::from_secs(1), app.comfy.hosting()).await
    {
        let _ = tokio::time::timeout(Duration::from_secs(2), app.catalog.ask_comfy()).await;
    }
    tracing::info!("the base URL to paste into your frontend is {url}/v1");
    tracing::info!("the status page is {url}/drawthru/");
    let checked = app.clone();
    let _check = AbortOnDropHandle::new(tokio::spawn(async move {
        for Finding {
            level,
            subject,
            text,
        } in check::run(&checked, &HeaderMap::new()).await
        {
            if level == Level::Ok {
                tracing::info!("{subject}: {text}")
            } else {
                tracing::warn!("{subject}: {text}")
            }
        }
    }));

    let _collector = AbortOnDropHandle::new(tokio::spawn(allocator::give_back_memory()));
    let stop = CancellationToken::new();
    let hurry = CancellationToken::new();
    let signals = async {
        signal().await;
        tracing::info!(
            "stopping; running answers have {:?} to finish, or until a second signal",
            server::DRAIN_LIMIT
        );
        stop.cancel();
        signal().await;
        hurry.cancel();
        signal().await;
    };
    tokio::select! {
        served = tokio::spawn(server::serve(app, listener, stop.clone(), hurry.clone())) => served?,
        () = signals => {}
    }
    Ok(ExitCode::SUCCESS)
}
