//! A request's body: read whole, or passed on as it comes.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, BodyStream, Limited, StreamBody};
use hyper::{
    StatusCode,
    body::{Body, Frame, Incoming, SizeHint},
};
use tokio::time::Sleep;

use super::STALL_LIMIT;
use crate::{
    chat::MAX_BODY,
    net::{self, Failure, ReadError, Side, budget::WhenFull},
    upstream::Payload,
};

/// A body that fails when it stops coming.
struct Watched {
    body: Incoming,
    /// Runs while no frame is ready.
    silence: Option<Pin<Box<Sleep>>>,
}

impl Watched {
    fn new(body: Incoming) -> Self {
        Self {
            body,
            silence: None,
        }
    }
}

impl Body for Watched {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        if let Poll::Ready(frame) = Pin::new(&mut self.body).poll_frame(cx) {
            self.silence = None;
            return Poll::Ready(frame.map(|frame| frame.map_err(io::Error::other)));
        }
        ready!(
            self.silence
                .get_or_insert_with(|| Box::pin(tokio::time::sleep(STALL_LIMIT)))
                .as_mut()
                .poll(cx)
        );
        Poll::Ready(Some(Err(io::ErrorKind::TimedOut.into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn refusal(why: &ReadError<io::Error>) -> Failure {
    let (status, side) = match why {
        ReadError::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, Side::Client),
        ReadError::NoRoom => (StatusCode::SERVICE_UNAVAILABLE, Side::Proxy),
        ReadError::Broken(why) if why.kind() == io::ErrorKind::TimedOut => {
            (StatusCode::REQUEST_TIMEOUT, Side::Client)
        }
        ReadError::Broken(_) => (StatusCode::BAD_REQUEST, Side::Client),
    };
    Failure::new(
        status,
        side,
        format!("the request's body cannot be read: {why}"),
    )
}

/// The whole body, within the limit for one and the budget for all.
pub(super) async fn read(body: Incoming) -> Result<Bytes, Failure> {
    let mut body = Watched::new(body);
    let outcome = net::read(&mut body, MAX_BODY, WhenFull::Wait).await;
    if matches!(outcome, Err(ReadError::NoRoom)) {
        // A client that is still sending would get a broken pipe in place of the reason.
        let mut rest = Limited::new(body, MAX_BODY);
        while let Some(Ok(_)) = rest.frame().await {}
    }
    outcome.map_err(|why| refusal(&why))
}

/// A body that came in one piece can be sent twice, and so over a reused connection. Any other streams.
pub(super) async fn pass(body: Incoming) -> Result<Payload, Failure> {
    let mut body = Watched::new(body);
    let first = body
        .frame()
        .await
        .transpose()
        .map_err(|why| refusal(&why.into()))?;
    if first.is_none() || body.is_end_stream() {
        let data = first.and_then(|frame| frame.into_data().ok());
        return Ok(Payload::Whole(data.into_iter().collect()));
    }
    let frames = stream::iter(first.map(Ok)).chain(BodyStream::new(body));
    Ok(Payload::Stream(StreamBody::new(frames).boxed_unsync()))
}
