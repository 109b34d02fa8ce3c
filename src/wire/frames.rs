//! Cuts a byte stream into frames, keeping every byte.

use std::borrow::Cow;

pub const MAX_EVENT: usize = 16 << 20;

/// How a stream's frames are set apart.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    /// Server-sent events.
    Events,
    /// A line of JSON each.
    Lines,
}

impl Syntax {
    pub fn media_type(self) -> &'static str {
        match self {
            Self::Events => "text/event-stream",
            Self::Lines => "application/x-ndjson",
        }
    }
}

#[derive(Debug)]
pub struct EventTooLarge;

pub struct Framer {
    syntax: Syntax,
    partial: Vec<u8>,
    in_line: bool,
    /// The last chunk ended in a CR, whose LF may open the next.
    after_cr: bool,
}

impl Framer {
    pub fn new(syntax: Syntax) -> Self {
        Self {
            syntax,
            partial: Vec::new(),
            in_line: false,
            after_cr: false,
        }
    }

    /// Takes the next whole frame, with its ending, off the front of `chunk`. When there is none, what is left of
    /// the chunk is kept for the next call. The frames, joined, are the stream.
    pub fn next<'c>(
        &mut self,
        chunk: &mut &'c [u8],
    ) -> Result<Option<Cow<'c, [u8]>>, EventTooLarge> {
        let end = match self.syntax {
            Syntax::Events => self.find_blank_line(chunk),
            Syntax::Lines => memchr::memchr(b'\n', chunk).map(|at| at + 1),
        };
        let (event, rest) = chunk.split_at(end.unwrap_or(chunk.len()));
        *chunk = rest;
        if self.partial.len() + event.len() > MAX_EVENT {
            return Err(EventTooLarge);
        }
        if end.is_some() && self.partial.is_empty() {
            return Ok(Some(Cow::Borrowed(event)));
        }
        self.partial.extend_from_slice(event);
        if end.is_none() {
            return Ok(None);
        }
        Ok(Some(Cow::Owned(self.take_rest())))
    }

    /// What came after the last whole frame.
    pub fn take_rest(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.partial)
    }

    fn find_blank_line(&mut self, chunk: &[u8]) -> Option<usize> {
        let first = *chunk.first()?;
        let mut at = usize::from(std::mem::take(&mut self.after_cr) && first == b'\n');
        if at == 1 && self.partial.is_empty() {
            return Some(1);
        }
        while let Some(length) = memchr::memchr2(b'\n', b'\r', &chunk[at..]) {
            let blank = length == 0 && !self.in_line;
            self.in_line = false;
            at += length;
            self.after_cr = chunk[at..] == *b"\r";
            at += if chunk[at..].starts_with(b"\r\n") {
                2
            } else {
                1
            };
            if blank {
                return Some(at);
            }
        }
        self.in_line |= at < chunk.len();
        None
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::wire::sse::Event;

    fn frame<'c>(chunks: impl Iterator<Item = &'c [u8]>) -> Vec<Vec<u8>> {
        let mut framer = Framer::new(Syntax::Events);
        let mut events = Vec::new();
        for mut chunk in chunks {
            while let Some(event) = framer.next(&mut chunk).unwrap() {
                events.push(event.into_owned());
            }
        }
        events.push(framer.take_rest());
        events
    }

    fn data(events: &[Vec<u8>]) -> Vec<String> {
        let read = |event: &Vec<u8>| match Event::read(&String::from_utf8_lossy(event)) {
            Event::Data(data) => Some(data.into_owned()),
            _ => None,
        };
        events.iter().filter_map(read).collect()
    }

    #[test]
    fn every_line_ending_and_a_bom_are_read() {
        let stream = "\u{feff}data: a\r\n\r\n: ping\n\ndata:b\rdata: c\r\rdata: d";
        assert_eq!(
            data(&frame(stream.as_bytes().chunks(1))),
            ["a", "b\nc", "d"]
        );
    }

    #[test]
    fn an_endless_event_is_refused() {
        let mut framer = Framer::new(Syntax::Events);
        let megabyte = vec![b'x'; 1 << 20];
        assert_eq!(
            (0..20).position(|_| framer.next(&mut &megabyte[..]).is_err()),
            Some(16)
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]
        #[test]
        fn where_a_stream_is_cut_makes_no_difference(stream in "(data: |é|x|\r|\n|\r\n|:){0,40}", size in 1..9usize) {
            let cut = frame(stream.as_bytes().chunks(size));
            prop_assert_eq!(cut.concat(), stream.as_bytes());
            prop_assert_eq!(data(&cut), data(&frame([stream.as_bytes()].into_iter())));
        }
    }
}
