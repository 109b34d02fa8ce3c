//! A request's body: read whole, or passed on as it comes.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::{Body, Incoming},
};
use tokio::time::timeout;

use super::STALL_LIMIT;
use crate::{
    chat::MAX_BODY,
    net::{self, Failure},
    upstream::Payload,
};

async fn next(body: &mut Incoming) -> Result<Option<Bytes>, Failure> {
    if body.is_end_stream() {
        return Ok(None);
    }
    let stalled = |_| Failure::client(StatusCode::REQUEST_TIMEOUT, "the request's body stopped coming");
    let broken = |why| {
        Failure::client(StatusCode::BAD_REQUEST, format!("the request's body cannot be read: {}", net::cause(&why)))
    };
    let frame = timeout(STALL_LIMIT, body.frame()).await.map_err(stalled)?.transpose().map_err(broken)?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

pub(super) async fn read(mut body: Incoming) -> Result<Bytes, Failure> {
    let too_large =
        || Failure::client(StatusCode::PAYLOAD_TOO_LARGE, format!("the request is larger than {} MiB", MAX_BODY >> 20));
    let announced =
        usize::try_from(body.size_hint().lower()).ok().filter(|size| *size <= MAX_BODY).ok_or_else(too_large)?;
    let mut whole = Vec::with_capacity(announced);
    while let Some(chunk) = next(&mut body).await? {
        let size = Some(whole.len() + chunk.len()).filter(|size| *size <= MAX_BODY).ok_or_else(too_large)?;
        if size > whole.capacity() {
            whole.reserve_exact((size * 2).min(MAX_BODY) - whole.len());
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(whole.into())
}

/// A body that came in one piece can be sent twice, and so over a reused connection. Any other streams.
pub(super) async fn pass(mut body: Incoming) -> Result<Payload, Failure> {
    let first = next(&mut body).await?;
    if first.is_none() || body.is_end_stream() {
        return Ok(Payload::Whole(first.into_iter().collect()));
    }
    let rest = stream::try_unfold(body, async |mut body| match next(&mut body).await {
        Ok(chunk) => Ok(chunk.map(|chunk| (chunk, body))),
        Err(failure) => Err(failure.message),
    });
    Ok(Payload::Stream(reqwest::Body::wrap_stream(stream::iter(first.map(Ok)).chain(rest))))
}
