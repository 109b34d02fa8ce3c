//! The stand-in's pictures.

use std::hash::{DefaultHasher, Hash, Hasher};

use bytes::Bytes;
use img_parts::png::{Png, PngChunk};

/// A gradient in colours that follow from `seed`.
pub fn paint(width: u32, height: u32, seed: impl Hash) -> Bytes {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    let [red, green, blue, ..] = hasher.finish().to_le_bytes();
    let image = image::RgbImage::from_fn(width, height, |x, y| {
        image::Rgb([
            red / 2 + (x * 127 / width) as u8,
            green / 2 + (y * 127 / height) as u8,
            blue,
        ])
    });
    let mut png = std::io::Cursor::new(Vec::new());
    image.write_to(&mut png, image::ImageFormat::Png).unwrap();
    png.into_inner().into()
}

pub fn with_text(png: Bytes, key: &str, text: &str) -> Bytes {
    let mut png = Png::from_bytes(png).unwrap();
    png.chunks_mut()
        .insert(1, PngChunk::new(*b"tEXt", format!("{key}\0{text}").into()));
    png.encoder().bytes()
}
