//! Smaller copies of a picture, for models and for clients that cannot take the original. Run these through
//! [`Picture::process`].

use std::io::Cursor;

use image::{DynamicImage, ImageDecoder, Limits, Rgb, RgbImage, imageops};
use jpeg_encoder::{ColorType, Encoder};

use super::{Error, Format, Picture};

/// The pixels as they are shown, after any turn that the EXIF data asks for.
pub(super) fn decode(picture: &Picture) -> Result<DynamicImage, Error> {
    let mut decoder = picture.decoder()?;
    Limits::default().reserve(decoder.total_bytes())?;
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    Ok(image)
}

/// JPEG has no transparency, so the picture is laid on white.
fn flatten(image: DynamicImage) -> RgbImage {
    if !image.color().has_alpha() {
        return image.into_rgb8();
    }
    let image = image.into_rgba8();
    RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u16::from);
        Rgb([red, green, blue].map(|channel| (255 - (255 - channel) * alpha / 255) as u8))
    })
}

fn jpeg(image: &RgbImage, scale: f64, quality: u8) -> Result<Picture, Error> {
    let side = |length: u32| ((f64::from(length) * scale).round() as u32).max(1);
    let width = side(image.width());
    let height = side(image.height());
    // A box filter is quicker, and is jagged only where it has few pixels to average.
    let image = match scale {
        ..0.5 => &imageops::thumbnail(image, width, height),
        ..1.0 => &imageops::resize(image, width, height, imageops::Triangle),
        _ => image,
    };
    let mut bytes = Vec::new();
    // Not `image`'s encoder, which takes three times as long and makes larger files. A side has at most 16,384 px.
    Encoder::new(&mut bytes, quality).encode(
        image,
        image.width() as u16,
        image.height() as u16,
        ColorType::Rgb,
    )?;
    Ok(Picture {
        bytes: bytes.into(),
        format: Format::Jpeg,
        size: image.dimensions(),
    })
}

/// A JPEG of about 768 px, with no side made shorter than 512. Not WebP, which llama.cpp cannot read.
pub fn for_model(picture: &Picture) -> Result<Picture, Error> {
    let (width, height) = picture.size;
    let scale = (768.0 / f64::from(width.max(height))).max(512.0 / f64::from(width.min(height)));
    jpeg(&flatten(decode(picture)?), scale, 85)
}

/// The picture itself if it has at most `limit` bytes, or else the best JPEG that has.
pub fn within(picture: &Picture, limit: usize) -> Result<Picture, Error> {
    if picture.bytes.len() <= limit {
        return Ok(picture.clone());
    }
    let image = flatten(decode(picture)?);
    let mut scale = (1344.0 / f64::from(image.width().max(image.height()))).min(1.0);
    loop {
        let copy = jpeg(&image, scale, 75)?;
        if copy.bytes.len() <= limit || copy.size.0.max(copy.size.1) <= 16 {
            return Ok(copy);
        }
        scale *= (limit as f64 / copy.bytes.len() as f64).sqrt().max(0.7) * 0.95;
    }
}

/// The picture in `format`, at its full size.
pub fn convert(picture: &Picture, format: Format) -> Result<Picture, Error> {
    if format == picture.format {
        Ok(picture.clone())
    } else {
        encode_anew(picture, format)
    }
}

/// The picture's pixels, and nothing else of its file.
pub(super) fn encode_anew(picture: &Picture, format: Format) -> Result<Picture, Error> {
    let image = decode(picture)?;
    if format == Format::Jpeg {
        jpeg(&flatten(image), 1.0, 92)
    } else {
        encode(&image, format)
    }
}

pub(super) fn encode(image: &DynamicImage, format: Format) -> Result<Picture, Error> {
    let mut bytes = Cursor::new(Vec::new());
    image.write_to(&mut bytes, format.codec())?;
    Ok(Picture {
        bytes: bytes.into_inner().into(),
        format,
        size: (image.width(), image.height()),
    })
}
