//! One HTTP/1.1 exchange with the upstream. ureq-proto does the protocol, and this moves its bytes.
//!
//! Whoever reads a response reads the socket, with no task or channel between, which is most of what a token would
//! otherwise cost. It is also known here whether a byte of an answer has come, on which resending depends.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::FutureExt;
use hyper::{
    Request, Response, StatusCode,
    body::{Body, Frame, SizeHint},
    header::CONTENT_LENGTH,
};
use hyper_rustls::MaybeHttpsStream;
use hyper_util::rt::TokioIo;
use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
};
use tokio_util::either::Either;
use ureq_proto::{
    BodyMode,
    client::{
        Call, RecvBodyResult, RecvResponseResult,
        state::{RecvBody, RecvResponse},
    },
};

use super::{
    pool::Pool,
    upload::{self, Upload},
};
use crate::net;

/// A connection that the server had closed before it got the request fails within a round trip and this margin. No model
/// has worked on a request that fails so soon.
pub const AT_ONCE: Duration = Duration::from_millis(500);
const MAX_HEAD: usize = 256 * 1024;

/// Boxed, since a TLS stream's kilobyte of state would else be part of every connection.
pub(super) type Socket = Either<TcpStream, Box<TokioIo<MaybeHttpsStream<TokioIo<TcpStream>>>>>;

pub(super) struct Connection {
    socket: Socket,
    /// What has been read and not yet understood. Between tokens there is nothing.
    unread: Vec<u8>,
    /// How long connecting took, which is at least one round trip.
    latency: Duration,
}

/// Why a request got no response.
pub(super) enum SendError {
    /// The connection closed at once and without a byte, as one does that the server had closed already.
    Stale(io::Error),
    /// The server may have begun work on the request.
    Broken(io::Error),
    /// The request itself is at fault, as when its client has left in the middle of an upload.
    Unsent(io::Error),
}

fn closed_early() -> io::Error {
    io::Error::new(
        io::ErrorKind::UnexpectedEof,
        "the connection closed before the message was complete",
    )
}

impl Connection {
    pub(super) fn new(socket: Socket, latency: Duration) -> Self {
        Self {
            socket,
            unread: Vec::new(),
            latency,
        }
    }

    /// Reads once, and has `take` look at all that is unread. `take` returns how much it has used, and its result.
    /// None at the end of the stream.
    fn poll_read<T>(
        &mut self,
        cx: &mut Context,
        take: impl FnOnce(&[u8]) -> io::Result<(usize, T)>,
    ) -> Poll<io::Result<Option<T>>> {
        thread_local! {
            /// Shared by all connections, so that a waiting stream holds no buffer, and this one stays in the cache.
            static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; net::PIECE]);
        }
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(scratch);
            match ready!(Pin::new(&mut self.socket).poll_read(cx, &mut buffer)) {
                // Many servers close TLS without saying so. A body that has a length shows by that whether it is whole.
                Err(why) if why.kind() == io::ErrorKind::UnexpectedEof => {}
                outcome => outcome?,
            }
            let new = buffer.filled();
            if new.is_empty() {
                return Poll::Ready(Ok(None));
            }
            if !self.unread.is_empty() {
                self.unread.extend_from_slice(new);
                return Poll::Ready(self.take_unread(take).map(Some));
            }
            let (used, result) = take(new)?;
            self.unread.extend_from_slice(&new[used..]);
            Poll::Ready(Ok(Some(result)))
        })
    }

    fn take_unread<T>(
        &mut self,
        take: impl FnOnce(&[u8]) -> io::Result<(usize, T)>,
    ) -> io::Result<T> {
        let (used, result) = take(&self.unread)?;
        self.unread = self.unread.split_off(used);
        if self.unread.len() > MAX_HEAD {
            return Err(io::Error::other("a head of more than 256 KiB"));
        }
        Ok(result)
    }

    /// Whether the server has neither closed the connection nor sent anything unasked.
    pub(super) fn is_quiet(&mut self) -> bool {
        poll_fn(|cx| self.poll_read(cx, |_| Ok((0, ()))))
            .now_or_never()
            .is_none()
    }

    /// Sends a request. The connection goes back to `pool` once the response has been read to its end.
    pub(super) async fn send(
        mut self,
        request: Request<net::Body>,
        pool: &Arc<Pool>,
    ) -> Result<Response<ResponseBody>, SendError> {
        let start = Instant::now();
        let (mut call, upload) = upload::begin(request).map_err(SendError::Unsent)?;
        let mut upload = Some(upload);
        let mut has_answered = false;
        let head = poll_fn(|cx| {
            upload::advance(&mut upload, &mut self.socket, cx).map_err(SendError::Unsent)?;
            loop {
                let read = self.poll_read(cx, |input| {
                    has_answered = true;
                    read_head(&mut call, input)
                });
                let read = ready!(read).and_then(|read| read.ok_or_else(closed_early));
                if let Some(head) = read.map_err(SendError::Broken)? {
                    return Poll::Ready(Ok(head));
                }
            }
        });
        match head.await {
            Ok(head) => Ok(self.respond(head, call, upload, pool)),
            Err(SendError::Broken(why))
                if !has_answered && start.elapsed() < self.latency + AT_ONCE =>
            {
                Err(SendError::Stale(why))
            }
            Err(error) => Err(error),
        }
    }

    fn respond(
        self,
        mut head: Response<()>,
        call: Call<RecvResponse>,
        upload: Option<Upload>,
        pool: &Arc<Pool>,
    ) -> Response<ResponseBody> {
        let mut body = ResponseBody {
            connection: Some(self),
            call: None,
            upload: upload.map(Box::new),
            pool: pool.clone(),
        };
        match call.proceed() {
            Some(RecvResponseResult::RecvBody(call)) => {
                if call.body_mode() == BodyMode::Chunked {
                    head.headers_mut().remove(CONTENT_LENGTH);
                }
                body.call = Some(call);
            }
            Some(RecvResponseResult::Cleanup(call)) if !call.must_close_connection() => {
                body.release()
            }
            _ if head.status() == StatusCode::SWITCHING_PROTOCOLS => {}
            _ => body.connection = None,
        }
        head.map(|()| body)
    }
}

/// Passes over any interim responses.
fn read_head(
    call: &mut Call<RecvResponse>,
    input: &[u8],
) -> io::Result<(usize, Option<Response<()>>)> {
    let mut used = 0;
    loop {
        let (more, head) = call
            .try_response(&input[used..], false)
            .map_err(io::Error::other)?;
        used += more;
        if more == 0 || head.is_some() {
            return Ok((used, head));
        }
    }
}

fn read_body(call: &mut Call<RecvBody>, input: &[u8]) -> io::Result<(usize, Vec<u8>)> {
    let mut data = vec![0; input.len()];
    let (used, length) = call.read(input, &mut data).map_err(io::Error::other)?;
    data.truncate(length);
    Ok((used, data))
}

/// A response's body. Dropping it before its end closes the connection.
pub struct ResponseBody {
    connection: Option<Connection>,
    /// None once the body has ended.
    call: Option<Call<RecvBody>>,
    /// What is left of the request, if the server answered before it had read it all.
    upload: Option<Box<Upload>>,
    pool: Arc<Pool>,
}

impl ResponseBody {
    fn release(&mut self) {
        if let Some(connection) = self.connection.take()
            && self.upload.is_none()
            && connection.unread.is_empty()
        {
            self.pool.keep(connection);
        }
    }

    fn end(&mut self) {
        match self.call.take().and_then(Call::<RecvBody>::proceed) {
            Some(RecvBodyResult::Cleanup(call)) if !call.must_close_connection() => self.release(),
            _ => self.connection = None,
        }
    }

    /// The socket of a connection that has switched protocols, and what has come on it already.
    pub(super) fn into_upgraded(self) -> Option<(Socket, Vec<u8>)> {
        self.connection
            .map(|connection| (connection.socket, connection.unread))
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let this = &mut *self;
        while let (Some(connection), Some(call)) = (&mut this.connection, &mut this.call) {
            if this.upload.is_some() {
                upload::advance(&mut this.upload, &mut connection.socket, cx)?;
            }
            let ends_with_connection = call.body_mode() == BodyMode::CloseDelimited;
            let mut data = Vec::new();
            if !connection.unread.is_empty() {
                data = connection.take_unread(|input| read_body(call, input))?;
            }
            let is_complete = |call: &Call<RecvBody>| !ends_with_connection && call.can_proceed();
            let mut has_ended = is_complete(call);
            if data.is_empty() && !has_ended {
                match ready!(connection.poll_read(cx, |input| read_body(call, input)))? {
                    Some(read) => data = read,
                    None if ends_with_connection => has_ended = true,
                    None => return Poll::Ready(Some(Err(closed_early()))),
                }
            }
            if has_ended || is_complete(call) {
                this.end();
            }
            if !data.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(data.into()))));
            }
        }
        Poll::Ready(None)
    }

    fn is_end_stream(&self) -> bool {
        self.call.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        match self.call.as_ref().map(Call::<RecvBody>::body_mode) {
            None => SizeHint::with_exact(0),
            Some(BodyMode::LengthDelimited(left)) => SizeHint::with_exact(left),
            Some(_) => SizeHint::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// The body that is read of `reply` when it comes in pieces of `size` bytes, and whether the connection is kept.
    async fn exchange(method: &str, reply: &'static str, size: usize) -> (Option<Bytes>, bool) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let pool = Pool::new(&format!("http://{}", listener.local_addr().unwrap())).unwrap();
        let server = tokio::spawn(async move {
            let (mut socket, _) = listener.accept().await.unwrap();
            socket.set_nodelay(true).unwrap();
            assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            for piece in reply.trim_end_matches("<close>").as_bytes().chunks(size) {
                let _ = socket.write_all(piece).await;
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Some(socket).filter(|_| !reply.ends_with("<close>"))
        });
        let request = Request::builder()
            .method(method)
            .header("host", "h")
            .body(net::full(""))
            .unwrap();
        let body = match pool.connect().await.unwrap().send(request, &pool).await {
            Ok(response) => response
                .into_body()
                .collect()
                .await
                .ok()
                .map(|body| body.to_bytes()),
            Err(_) => None,
        };
        let _socket = server.await.unwrap();
        tokio::time::sleep(Duration::from_millis(5)).await;
        (body, pool.reuse().is_some())
    }

    #[tokio::test]
    async fn each_framing_is_read_wherever_it_is_cut_and_only_a_clean_connection_is_kept() {
        #[rustfmt::skip]
        let rows = [
            ("GET", "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi", Some("hi"), true),
            ("GET", "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1;x=y\r\nh\r\n1\r\ni\r\n0\r\nt: 1\r\n\r\n", Some("hi"), true),
            ("GET", "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi", Some("hi"), true),
            ("HEAD", "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n", Some(""), true),
            ("GET", "HTTP/1.1 204 No Content\r\n\r\n", Some(""), true),
            ("GET", "HTTP/1.0 200 OK\r\n\r\nhi<close>", Some("hi"), false),
            ("GET", "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nhi", Some("hi"), false),
            ("GET", "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi<close>", Some("hi"), false),
            ("GET", "HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nhi there", Some("hi"), false),
            ("GET", "HTTP/1.1 200 OK\r\ncontent-length: 3\r\n\r\nhi<close>", None, false),
            ("GET", "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nhi\r\n<close>", None, false),
            ("GET", "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n", None, false),
        ];
        for (method, reply, body, is_kept) in rows {
            for size in [1, 7, 1000] {
                assert_eq!(
                    exchange(method, reply, size).await,
                    (body.map(Bytes::from), is_kept),
                    "{reply:?} by {size}"
                );
            }
        }
    }
}
