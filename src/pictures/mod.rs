//! Pictures, in memory and on disk.

pub mod link;
pub mod preview;
mod pruning;
mod record;
pub mod source;
mod store;

use std::{borrow::Cow, fmt, io::Cursor, sync::LazyLock};

use base64::{
    Engine,
    engine::{DecodePaddingMode, GeneralPurposeConfig, Simd},
};
use bytes::Bytes;
use image::{ImageDecoder, ImageFormat, ImageReader, metadata::Orientation};
use img_parts::{DynImage, ImageEXIF};
pub use record::{Call, Caller, Making, Origin, Rank, Record};
pub use store::Store;

use crate::{net::budget, tasks};

pub const MAX_BYTES: usize = 64 << 20;
const MAX_SIDE: u32 = 16_384;
/// Where pictures are served.
pub const PATH: &str = "/drawthru/pictures/";

static BASE64: LazyLock<Simd> = LazyLock::new(|| {
    Simd::standard(
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    )
});

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the picture is larger than 64 MiB")]
    TooManyBytes,
    #[error("the picture is {0}x{1}, and the limit is 16,384 px a side")]
    TooManyPixels(u32, u32),
    #[error("the file is not a PNG, JPEG or WebP picture")]
    Unreadable,
    #[error("the file is not a PNG, JPEG, WebP, GIF or BMP picture")]
    UnknownFormat,
    #[error("the picture's data is not valid base64")]
    NotBase64,
    #[error("the mask is {0}x{1} and the picture is {2}x{3}; they must have one size")]
    MaskSize(u32, u32, u32, u32),
    #[error("the mask marks nothing; make the part to repaint transparent, or white on black")]
    EmptyMask,
    #[error("the picture is a link, and links are never fetched; attach the file itself")]
    Remote,
    #[error("the picture cannot be converted: {0}")]
    Codec(#[from] image::ImageError),
    #[error("the picture cannot be converted: {0}")]
    Jpeg(#[from] jpeg_encoder::EncodingError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Png,
    Jpeg,
    WebP,
}

impl Format {
    const ALL: [Self; 3] = [Self::Png, Self::Jpeg, Self::WebP];

    fn codec(self) -> ImageFormat {
        match self {
            Self::Png => ImageFormat::Png,
            Self::Jpeg => ImageFormat::Jpeg,
            Self::WebP => ImageFormat::WebP,
        }
    }

    /// The format with this name or file ending.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|format| Some(format.codec()) == ImageFormat::from_extension(name))
    }

    pub fn extension(self) -> &'static str {
        self.codec().extensions_str()[0]
    }

    pub fn mime(self) -> &'static str {
        self.codec().to_mime_type()
    }
}

/// A stored picture's file name. Its 128 random bits are the permission to see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Id {
    bits: u128,
    pub format: Format,
}

impl Id {
    pub fn random(format: Format) -> Self {
        Self {
            bits: rand::random(),
            format,
        }
    }

    /// The id that a file name is, if it is one.
    pub fn parse(name: &str) -> Option<Self> {
        let (hex, extension) = name.split_once('.')?;
        let format = Format::ALL
            .into_iter()
            .find(|format| format.extension() == extension)?;
        let is_hex = hex.len() == 32
            && hex
                .bytes()
                .all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        if !is_hex {
            return None;
        }
        Some(Self {
            bits: u128::from_str_radix(hex, 16).ok()?,
            format,
        })
    }

    /// The picture that a URL leads to, under any host.
    pub fn in_url(url: &str) -> Option<Self> {
        let name = url.rsplit_once(PATH)?.1;
        Self::parse(
            name.split(|c: char| !(c.is_ascii_alphanumeric() || c == '.'))
                .next()?,
        )
    }

    /// What the model calls the picture: too little of the id to make a link from.
    pub fn nickname(self) -> String {
        format!("p{:05x}", self.bits >> 108)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:032x}.{}", self.bits, self.format.extension())
    }
}

/// An encoded picture within the limits.
#[derive(Clone, Debug)]
pub struct Picture {
    pub bytes: Bytes,
    pub format: Format,
    /// As it is shown, after any turn that its EXIF data asks for.
    pub size: (u32, u32),
}

/// Where the base64 begins in a data URL, or in a text that is nothing else, as Ollama's images are. None for a link.
/// The text may still have JSON's escapes.
pub fn data_start(url: &[u8]) -> Option<usize> {
    let opening = &url[..url.len().min(256)];
    if opening
        .get(..5)
        .is_some_and(|scheme| scheme.eq_ignore_ascii_case(b"data:"))
    {
        return Some(memchr::memchr(b',', opening).map_or(url.len(), |comma| comma + 1));
    }
    let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/=\\\r\n".contains(byte);
    if opening.len() >= 32 && opening.iter().all(is_base64) {
        Some(0)
    } else {
        None
    }
}

fn check_sides(width: u32, height: u32) -> Result<(), Error> {
    if width.max(height) > MAX_SIDE {
        return Err(Error::TooManyPixels(width, height));
    }
    Ok(())
}

impl Picture {
    /// Reads the header only.
    pub fn new(bytes: Bytes) -> Result<Self, Error> {
        if bytes.len() > MAX_BYTES {
            return Err(Error::TooManyBytes);
        }
        let codec = image::guess_format(&bytes).ok();
        let format = Format::ALL
            .into_iter()
            .find(|format| Some(format.codec()) == codec)
            .ok_or(Error::Unreadable)?;
        let mut decoder = ImageReader::with_format(Cursor::new(&bytes), format.codec())
            .into_decoder()
            .map_err(|_| Error::Unreadable)?;
        let (width, height) = decoder.dimensions();
        check_sides(width, height)?;
        let size = match decoder.orientation() {
            Ok(
                Orientation::Rotate90
                | Orientation::Rotate270
                | Orientation::Rotate90FlipH
                | Orientation::Rotate270FlipH,
            ) => (height, width),
            _ => (width, height),
        };
        drop(decoder);
        Ok(Self {
            bytes,
            format,
            size,
        })
    }

    /// Reads a file from outside. A GIF or a BMP is decoded to make a PNG, so this belongs off the thread that serves.
    pub fn from_file(bytes: Bytes) -> Result<Self, Error> {
        match image::guess_format(&bytes) {
            Ok(codec @ (ImageFormat::Gif | ImageFormat::Bmp)) if bytes.len() <= MAX_BYTES => {
                let reader = || ImageReader::with_format(Cursor::new(&bytes), codec);
                let (width, height) = reader().into_dimensions()?;
                check_sides(width, height)?;
                Self::new(preview::encode(&reader().decode()?, Format::Png)?.bytes)
            }
            _ => Self::new(bytes).map_err(|why| match why {
                Error::Unreadable => Error::UnknownFormat,
                why => why,
            }),
        }
    }

    /// Reads the picture in a data URL, as [`Self::from_file`] does. Any other URL is refused, and never fetched.
    pub fn from_data_url(url: &str) -> Result<Self, Error> {
        let url = url.trim_start();
        let start = data_start(url.as_bytes()).ok_or(Error::Remote)?;
        Self::from_base64(url.get(start..).unwrap_or_default())
    }

    pub fn from_base64(data: &str) -> Result<Self, Error> {
        // MIME encoders wrap base64 in lines.
        let mut unwrapped = Cow::Borrowed(data.as_bytes());
        if memchr::memchr3(b'\n', b'\r', b' ', &unwrapped).is_some() {
            unwrapped
                .to_mut()
                .retain(|byte| !byte.is_ascii_whitespace());
        }
        if unwrapped.len() / 4 * 3 > MAX_BYTES + 2 {
            return Err(Error::TooManyBytes);
        }
        Self::from_file(budget::count(
            BASE64.decode(unwrapped).map_err(|_| Error::NotBase64)?,
        ))
    }

    /// Runs work on the picture's bytes or pixels off the thread that serves.
    pub async fn process<T: Send + 'static>(
        self,
        work: impl FnOnce(Self) -> T + Send + 'static,
    ) -> T {
        let decoded = self.size.0 as usize * self.size.1 as usize * 4;
        tasks::by_size(decoded.max(self.bytes.len()), move || work(self)).await
    }

    fn decoder(&self) -> image::ImageResult<impl ImageDecoder> {
        ImageReader::with_format(Cursor::new(&self.bytes), self.format.codec()).into_decoder()
    }

    pub fn base64(&self) -> String {
        BASE64.encode(&self.bytes)
    }

    pub fn data_url(&self) -> String {
        ["data:", self.format.mime(), ";base64,", &self.base64()].concat()
    }

    /// The same pixels without the graph, which holds the prompt. ComfyUI puts it in a PNG's text and in other formats'
    /// EXIF.
    pub fn without_graph(self) -> Result<Self, Error> {
        let Ok(Some(mut parts)) = DynImage::from_bytes(self.bytes.clone()) else {
            // Decoders forgive faults, such as a wrong checksum on a text chunk, that the chunk parser does not.
            return preview::encode_anew(&self, Format::Png);
        };
        match &mut parts {
            DynImage::Png(png) => png
                .chunks_mut()
                .retain(|chunk| ![b"tEXt", b"iTXt", b"zTXt", b"comf"].contains(&&chunk.kind())),
            DynImage::WebP(webp) => webp
                .chunks_mut()
                .iter_mut()
                .filter(|chunk| chunk.id() == *b"EXIF")
                .for_each(blank),
            DynImage::Jpeg(jpeg) => jpeg.set_exif(None),
        }
        Ok(Self {
            bytes: budget::count(parts.encoder().bytes()),
            ..self
        })
    }
}

/// Empties a WebP's EXIF chunk. Taking it out would mean rewriting the header that announces it and the animation.
fn blank(chunk: &mut img_parts::riff::RiffChunk) {
    const NO_ENTRIES: &[u8] = b"II*\0\x08\0\0\0\0\0\0\0\0\0";
    *chunk.content_mut() = img_parts::riff::RiffContent::Data(Bytes::from_static(NO_ENTRIES));
}
