//! Writes a request to the upstream. It goes on beside the reading of the response, which may begin before it has ended.

use std::{
    borrow::BorrowMut,
    collections::VecDeque,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::{
    Method, Request,
    body::Body,
    header::{CONTENT_LENGTH, HeaderValue, TRANSFER_ENCODING},
    http::request::Parts,
};
use tokio::io::AsyncWrite;
use ureq_proto::client::{Call, SendRequestResult, state::RecvResponse};

use super::connection::Socket;
use crate::net;

/// How many runs of bytes are handed to the system at once.
const GATHER: usize = 12;
/// A chunk is queued as its size, its data and a line break.
const RUNS_PER_CHUNK: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Framing {
    Length,
    Chunks,
}

/// The part of a request that has not been written.
pub(super) struct Upload {
    queue: VecDeque<Bytes>,
    /// None once all of it is in the queue.
    body: Option<net::Body>,
    framing: Framing,
    /// The server has stopped reading. Its response, if it sent one, says why.
    is_refused: bool,
}

/// Writes the request's head to memory. Returns what reads its response, and what is to be sent.
pub(super) fn begin(request: Request<net::Body>) -> io::Result<(Call<RecvResponse>, Upload)> {
    let (mut head, body) = request.into_parts();
    let announced = head
        .headers
        .remove(CONTENT_LENGTH)
        .and_then(|length| length.to_str().ok()?.parse().ok());
    let length = body.size_hint().exact().or(announced);
    match length {
        None => drop(
            head.headers
                .insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked")),
        ),
        Some(0) if ![Method::POST, Method::PUT, Method::PATCH].contains(&head.method) => {}
        Some(length) => drop(head.headers.insert(CONTENT_LENGTH, length.into())),
    }
    let mut written = vec![0; room_for(&head)];
    let (size, call) = write_head(Request::from_parts(head, ()), length, &mut written)
        .map_err(io::Error::other)?;
    written.truncate(size);
    let mut queue = VecDeque::with_capacity(GATHER);
    queue.push_back(written.into());
    let framing = if length.is_some() {
        Framing::Length
    } else {
        Framing::Chunks
    };
    let call = call.ok_or_else(|| io::Error::other("the request cannot be written"))?;
    Ok((
        call,
        Upload {
            queue,
            body: Some(body),
            framing,
            is_refused: false,
        },
    ))
}

/// Enough bytes for the head once it is written.
fn room_for(head: &Parts) -> usize {
    let target = head
        .uri
        .path_and_query()
        .map_or(0, |target| target.as_str().len());
    let fields: usize = head
        .headers
        .iter()
        .map(|(name, value)| name.as_str().len() + value.len() + 4)
        .sum();
    head.method.as_str().len() + target + fields + 32
}

/// The call is told that the whole body has gone, so that it can read a response at any time.
fn write_head(
    head: Request<()>,
    length: Option<u64>,
    out: &mut [u8],
) -> Result<(usize, Option<Call<RecvResponse>>), ureq_proto::Error> {
    let mut call = Call::new(head)?;
    call.allow_non_standard_methods(true);
    call.force_send_body();
    let mut call = call.proceed();
    let size = call.write(out)?;
    let call = match call.proceed()? {
        Some(SendRequestResult::RecvResponse(call)) => Some(call),
        Some(SendRequestResult::SendBody(mut call)) => {
            match length {
                Some(length) => call.consume_direct_write(length as usize)?,
                None => drop(call.write(&[], &mut [0; 8])?),
            }
            call.proceed()
        }
        Some(SendRequestResult::Await100(_)) | None => None,
    };
    Ok((size, call))
}

/// Writes what can be written now, and takes the upload away once it is complete. It fails only if the body does.
pub(super) fn advance<U: BorrowMut<Upload>>(
    upload: &mut Option<U>,
    socket: &mut Socket,
    cx: &mut Context,
) -> io::Result<()> {
    if let Some(unfinished) = upload
        && unfinished.borrow_mut().poll(socket, cx)?.is_ready()
    {
        *upload = None;
    }
    Ok(())
}

impl Upload {
    fn poll(&mut self, socket: &mut Socket, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.is_refused {
            let gathered = self.gather(cx)?;
            self.is_refused = ready!(self.write_queue(socket, cx)).is_err();
            ready!(gathered);
            if self.body.is_none() && !self.is_refused {
                return Poll::Ready(Ok(()));
            }
        }
        Poll::Pending
    }

    /// Moves what the body has ready into the queue, until that is full.
    fn gather(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while self.queue.len() + RUNS_PER_CHUNK <= GATHER
            && let Some(body) = &mut self.body
        {
            let frame = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
            let data = frame.map(|frame| frame.into_data().unwrap_or_default());
            match (data, self.framing) {
                (Some(data), _) if data.is_empty() => {}
                (Some(data), Framing::Length) => self.queue.push_back(data),
                (Some(data), Framing::Chunks) => {
                    self.queue
                        .extend([format!("{:x}\r\n", data.len()).into(), data, "\r\n".into()])
                }
                (None, Framing::Length) => self.body = None,
                (None, Framing::Chunks) => {
                    self.queue.push_back("0\r\n\r\n".into());
                    self.body = None;
                }
            }
        }
        Poll::Ready(Ok(()))
    }

    fn write_queue(&mut self, socket: &mut Socket, cx: &mut Context) -> Poll<io::Result<()>> {
        while !self.queue.is_empty() {
            let mut slices = [IoSlice::new(&[]); GATHER];
            for (slice, run) in slices.iter_mut().zip(&self.queue) {
                *slice = IoSlice::new(run);
            }
            let mut written = ready!(
                Pin::new(&mut *socket).poll_write_vectored(cx, &slices[..self.queue.len()])
            )?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            while let Some(run) = self.queue.pop_front_if(|run| run.len() <= written) {
                written -= run.len();
            }
            if let Some(run) = self.queue.front_mut() {
                run.advance(written);
            }
        }
        Pin::new(socket).poll_flush(cx)
    }
}
