//! The client's images that are neither PNG nor JPEG. llama.cpp refuses a WebP, and with it the whole request.

use std::collections::BTreeMap;

use super::history::Image;
use crate::{
    pictures::{self, Format, Picture, preview},
    wire::json::Text,
};

/// Maps the index of each odd image in the history to a JPEG's data URL, or to None if we cannot read it either.
pub(super) type Converted = BTreeMap<usize, Option<String>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Oddity {
    /// A WebP, a GIF or a BMP.
    Convertible,
    Unknown,
}

/// None for a PNG, a JPEG and a link. The label of a data URL is often wrong, so this goes by how its data begins.
pub(super) fn oddity(image: &Image) -> Option<Oddity> {
    let url = Text::new(&image.url).escaped();
    let data = &url[pictures::data_start(url)?..];
    let begins = |starts: &[&str]| {
        starts
            .iter()
            .any(|start| data.starts_with(start.as_bytes()))
    };
    if begins(&["iVBOR", "/9j/", r"\/9j\/"]) {
        None
    } else if begins(&["UklGR", "R0lGOD", "Qk"]) {
        Some(Oddity::Convertible)
    } else {
        Some(Oddity::Unknown)
    }
}

/// Converts the odd ones among `images`. This decodes each, so it must not run on the thread that serves.
pub(super) fn convert(images: &[Image]) -> Converted {
    let as_jpeg = |image: &Image| {
        let picture = Picture::from_data_url(&Text::new(&image.url).decode()).ok()?;
        Some(preview::convert(&picture, Format::Jpeg).ok()?.data_url())
    };
    let odd = images
        .iter()
        .enumerate()
        .filter(|(_, image)| oddity(image).is_some());
    odd.map(|(place, image)| (place, as_jpeg(image))).collect()
}
