//! Reads server-sent events.

use std::borrow::Cow;

pub const KEEP_ALIVE: &[u8] = b": keep-alive\n\n";

#[derive(Debug, PartialEq, Eq)]
pub enum Event<'a> {
    Data(Cow<'a, str>),
    /// Text that is no event: how llama-swap and llama.cpp's router report a fault once the stream has begun.
    Stray(&'a str),
    Comment,
}

/// The error in a text that is no event, if it is one.
pub fn stray_error(text: &str) -> Option<&str> {
    if text.starts_with('{') || text.contains("error") {
        Some(text.trim_start_matches("error:"))
    } else {
        None
    }
}

impl<'a> Event<'a> {
    /// Reads the text of one event.
    pub fn read(event: &'a str) -> Self {
        let event = event.trim_start_matches('\u{feff}');
        let mut data: Option<Cow<str>> = None;
        let mut stray = false;
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', event.as_bytes()).chain([event.len()]) {
            let line = event.get(start..end).unwrap_or_default();
            start = end + 1;
            match (line.strip_prefix("data:").map(str::trim_ascii), &mut data) {
                (Some(value), Some(data)) => data.to_mut().extend(["\n", value]),
                (Some(value), None) => data = Some(Cow::Borrowed(value)),
                (None, _) => {
                    stray |= !line.is_empty()
                        && ![":", "event:", "id:", "retry:"]
                            .iter()
                            .any(|f| line.starts_with(f));
                }
            }
        }
        match data {
            Some(data) => Self::Data(data),
            None if stray => Self::Stray(event.trim()),
            None => Self::Comment,
        }
    }
}
