//! What the dialects' writers have in common.

use crate::wire::{
    json::{self, Document, Json, Shape},
    sse,
};

/// Cuts text into pieces that each fit in a frame. aiohttp, and with it Open WebUI, fails on a long line.
pub(super) fn in_pieces(mut text: &str) -> impl Iterator<Item = &str> {
    const LONGEST: usize = 16 * 1024;
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(text.floor_char_boundary(LONGEST));
        text = rest;
        if piece.is_empty() { None } else { Some(piece) }
    })
}

/// Runs `work` on the data of a server-sent event, if that is JSON.
pub(super) fn with_data(raw: &[u8], shape: &Shape, work: impl FnOnce(Json)) {
    if let sse::Event::Data(data) = sse::Event::read(&json::lossy(raw))
        && let Ok(document) = Document::parse(data.as_bytes(), shape)
    {
        work(document.root());
    }
}

/// Puts spaces for line breaks, which mean nothing between JSON's tokens but would end a field of an event.
pub(super) fn on_one_line(text: &str) -> String {
    text.replace(['\n', '\r'], " ")
}

/// A JSON array of these elements, or None if there are none.
pub(super) fn array_if_any(elements: &[String]) -> Option<String> {
    if elements.is_empty() {
        return None;
    }
    Some(format!("[{}]", elements.join(",")))
}
