//! Reading a whole body, and sending one that is in memory.

use std::{
    error::Error,
    io,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};

use super::{
    budget::{self, Charge, WhenFull},
    cause,
};

/// The most that is handed to a connection at once. hyper copies each frame into a buffer that never shrinks.
pub const PIECE: usize = 64 * 1024;
/// A fast peer would otherwise keep the thread to itself for all of a large body.
const PIECES_BETWEEN_PAUSES: usize = 32;
/// A buffer has at most this many times the bytes that have come. An announced length alone reserves nothing.
const GROWTH: usize = 8;

#[derive(Debug, thiserror::Error)]
pub enum ReadError<E: Error + 'static> {
    #[error("it is larger than {} MiB", .0 >> 20)]
    TooLarge(usize),
    #[error("other bodies take up the {} MiB that drawthru keeps for them. Try again", budget::LIMIT >> 20)]
    NoRoom,
    #[error("{}", cause(.0))]
    Broken(#[from] E),
}

/// A whole body, if it has at most `limit` bytes.
pub async fn read<B>(
    mut body: B,
    limit: usize,
    when_full: WhenFull,
) -> Result<Bytes, ReadError<B::Error>>
where
    B: Body<Data = Bytes, Error: Error + 'static> + Unpin,
{
    let expected = match body.size_hint().exact() {
        Some(announced) if announced > limit as u64 => return Err(ReadError::TooLarge(limit)),
        Some(announced) => announced as usize,
        None => limit,
    };
    let mut whole = Vec::new();
    let mut charge = Charge::default();
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let chunk = frame?.into_data().unwrap_or_default();
        let size = whole.len() + chunk.len();
        if size > limit {
            return Err(ReadError::TooLarge(limit));
        }
        // A body that came in one piece is in the connection's own buffer, and needs no other.
        if whole.is_empty() && body.is_end_stream() {
            return Ok(chunk);
        }
        if size > whole.capacity() {
            let capacity = capacity_for(size, expected);
            charge
                .raise(capacity, when_full)
                .await
                .map_err(|_| ReadError::NoRoom)?;
            whole.reserve_exact(capacity - whole.len());
        }
        whole.extend_from_slice(&chunk);
    }
    Ok(charge.attach(whole))
}

/// The capacity of a buffer that must hold `size` bytes. Capacities are counted back from the expected size, so that the
/// last growth copies only a small part of the body.
fn capacity_for(size: usize, expected: usize) -> usize {
    let mut capacity = expected.max(size);
    while capacity / GROWTH >= size {
        capacity /= GROWTH;
    }
    capacity
}

/// A body that is in memory, in any number of runs.
pub(super) struct InMemory {
    current: Bytes,
    later: std::vec::IntoIter<Bytes>,
    left: usize,
    pieces_since_pause: usize,
}

impl InMemory {
    pub(super) fn new(first: Bytes, later: Vec<Bytes>) -> Self {
        let left = first.len() + later.iter().map(Bytes::len).sum::<usize>();
        Self {
            current: first,
            later: later.into_iter(),
            left,
            pieces_since_pause: 0,
        }
    }
}

impl Body for InMemory {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        while self.current.is_empty() {
            let Some(next) = self.later.next() else {
                return Poll::Ready(None);
            };
            self.current = next;
        }
        if self.pieces_since_pause == PIECES_BETWEEN_PAUSES {
            self.pieces_since_pause = 0;
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let length = self.current.len().min(PIECE);
        self.pieces_since_pause += 1;
        self.left -= length;
        Poll::Ready(Some(Ok(Frame::data(self.current.split_to(length)))))
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_grows_with_what_has_come_and_ends_at_the_announced_length() {
        let sizes = [1, 1000, 12_500_000, 12_500_001, 100_000_000];
        assert_eq!(
            sizes.map(|size| capacity_for(size, 100_000_000)),
            [5, 3051, 12_500_000, 100_000_000, 100_000_000]
        );
    }
}
