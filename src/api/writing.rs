//! What the dialects' writers have in common.

/// Cuts text into pieces that each fit in a frame. aiohttp, and with it Open WebUI, fails on a long line.
pub(super) fn in_pieces(mut text: &str) -> impl Iterator<Item = &str> {
    const LONGEST: usize = 16 * 1024;
    std::iter::from_fn(move || {
        let (piece, rest) = text.split_at(text.floor_char_boundary(LONGEST));
        text = rest;
        Some(piece).filter(|piece| !piece.is_empty())
    })
}
