//! Makes a picture or a mask fit for ComfyUI's LoadImage. Run these through [`Picture::process`].

use image::{ImageDecoder, Pixel, Rgba, RgbaImage};

use super::{Error, Format, Picture, preview};

/// The pixels, if any of them is not opaque. Only a file that has room for transparency is decoded.
fn with_transparency(picture: &Picture) -> Result<Option<RgbaImage>, Error> {
    let decoder = picture.decoder()?;
    if !decoder.color_type().has_alpha() {
        return Ok(None);
    }
    let image = preview::decode(picture)?.into_rgba8();
    if image.pixels().all(|pixel| pixel[3] == u8::MAX) {
        return Ok(None);
    }
    Ok(Some(image))
}

/// LoadImage drops the transparency and shows what lies under it, which is most often black. So the picture is laid on
/// white, or on black if it is nearly white itself. Its transparency stays, for workflows that read it as a mask.
pub fn on_a_ground(picture: Picture) -> Result<Picture, Error> {
    const NEARLY_WHITE: u64 = 224;
    let Some(mut image) = with_transparency(&picture)? else {
        return Ok(picture);
    };
    let cover: u64 = image.pixels().map(|pixel| u64::from(pixel[3])).sum();
    let light: u64 = image
        .pixels()
        .map(|pixel| u64::from(pixel[3]) * u64::from(pixel.to_luma()[0]))
        .sum();
    let ground = if light > cover * NEARLY_WHITE { 0 } else { 255 };
    for Rgba([red, green, blue, alpha]) in image.pixels_mut() {
        let alpha = u32::from(*alpha);
        for channel in [red, green, blue] {
            *channel = ((u32::from(*channel) * alpha + ground * (255 - alpha)) / 255) as u8;
        }
    }
    preview::encode(&image.into(), Format::Png)
}

/// A mask in which the part to repaint is both transparent and white, since ComfyUI's nodes read one or the other.
fn mask_from(mut image: RgbaImage, repaint: fn(&Rgba<u8>) -> u8) -> Result<Picture, Error> {
    if image.pixels().all(|pixel| repaint(pixel) == 0) {
        return Err(Error::EmptyMask);
    }
    for pixel in image.pixels_mut() {
        let level = repaint(pixel);
        *pixel = Rgba([level, level, level, u8::MAX - level]);
    }
    preview::encode(&image.into(), Format::Png)
}

/// The transparent part of a picture as a mask. None if it has none.
pub fn transparent_part(picture: &Picture) -> Result<Option<Picture>, Error> {
    with_transparency(picture)?
        .map(|image| mask_from(image, |pixel| u8::MAX - pixel[3]))
        .transpose()
}

/// A mask for a picture of `size`. Its transparent part is repainted, as in OpenAI's API, or else its white part.
pub fn mask(given: &Picture, size: (u32, u32)) -> Result<Picture, Error> {
    if given.size != size {
        return Err(Error::MaskSize(given.size.0, given.size.1, size.0, size.1));
    }
    match transparent_part(given)? {
        Some(mask) => Ok(mask),
        None => mask_from(preview::decode(given)?.into_rgba8(), |pixel| {
            pixel.to_luma()[0]
        }),
    }
}
