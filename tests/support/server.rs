//! A server on loopback that can be killed and started again.

use std::{net::SocketAddr, sync::Mutex};

use axum::{Router, serve::ListenerExt};
use tokio::{net::TcpSocket, sync::oneshot};

pub struct Server {
    pub url: String,
    router: Router,
    /// Keeps the port ours, and refusing connections, while the server is down.
    reserved: TcpSocket,
    running: Mutex<Option<(oneshot::Sender<()>, std::thread::JoinHandle<()>)>>,
}

fn bound(address: SocketAddr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    #[cfg(target_os = "macos")]
    socket.set_reuseport(true).unwrap();
    socket.bind(address).unwrap();
    socket
}

impl Server {
    pub fn new(router: Router) -> Self {
        let reserved = bound(([127, 0, 0, 1], 0).into());
        let server = Self {
            url: format!("http://{}", reserved.local_addr().unwrap()),
            router,
            reserved,
            running: Mutex::default(),
        };
        server.start();
        server
    }

    /// On a runtime of its own, so that killing it drops every connection and task.
    pub fn start(&self) {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        let listener = {
            let _inside = runtime.enter();
            bound(self.reserved.local_addr().unwrap())
                .listen(4096)
                .unwrap()
                .tap_io(|stream| stream.set_nodelay(true).unwrap())
        };
        let ((kill, killed), router) = (oneshot::channel(), self.router.clone());
        let thread = std::thread::spawn(move || {
            runtime.spawn(axum::serve(listener, router).into_future());
            let _ = runtime.block_on(killed);
        });
        *self.running.lock().unwrap() = Some((kill, thread));
    }

    pub fn kill(&self) {
        if let Some((kill, thread)) = self.running.lock().unwrap().take() {
            drop(kill);
            thread.join().unwrap();
        }
    }
}
