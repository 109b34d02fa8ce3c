//! What a request to the Images API asks for, from JSON or from a form.

use bytes::Bytes;
use hyper::StatusCode;
use serde_json::Value;

use crate::{
    chat::command::parse_size,
    draw::{Arguments, CatalogSnapshot, MAX_PROMPT, given_text},
    net::Failure,
    pictures::{Format, Picture},
    server::form::Form,
    wire::json::{Document, Json, Shape},
    workflow::{Param, Purpose},
};

const MAX_N: u64 = 10;
/// The fields that are read beside the tool's parameters and the images. Any other costs nothing to pass over.
const OWN_FIELDS: [&str; 6] = [
    "n",
    "size",
    "negative_prompt",
    "response_format",
    "output_format",
    "stream",
];
const SHAPE: Shape = Shape(&[("images", Shape::FLAT)]);

fn bad(message: impl ToString) -> Failure {
    Failure::client(StatusCode::BAD_REQUEST, message)
}

fn is_read(name: &str) -> bool {
    name != "image" && (OWN_FIELDS.contains(&name) || Param::named(name).is_some())
}

/// The form in which the pictures go back.
#[derive(Clone, Copy)]
pub(super) enum Packaging {
    Url,
    /// Converted to this format, if one is given.
    Base64(Option<Format>),
}

/// A request that has been read and found sound.
pub(super) struct Wish {
    pub arguments: Arguments,
    pub source: Option<Picture>,
    pub count: u64,
    pub packaging: Packaging,
}

#[derive(Default)]
struct Fields {
    values: Arguments,
    /// Only the first is read.
    image: Option<Picture>,
    images: usize,
    has_mask: bool,
}

impl Wish {
    /// This takes time in proportion to the body.
    pub(super) fn read(
        content_type: &str,
        body: &Bytes,
        purpose: Purpose,
        snapshot: &CatalogSnapshot,
    ) -> Result<Self, Failure> {
        let fields = match Form::new(content_type, body) {
            Some(form) => Fields::from_form(form)?,
            None => Fields::from_json(body)?,
        };
        if purpose == Purpose::Edit && fields.images != 1 {
            return Err(bad(format!(
                "an edit takes one image, and this has {}",
                fields.images
            )));
        }
        if fields.has_mask || fields.text("stream").is_some_and(|stream| stream == "true") {
            return Err(bad("mask and stream are not supported"));
        }
        let count = fields
            .text("n")
            .map_or(Some(1), |n| n.parse().ok())
            .filter(|n| (1..=MAX_N).contains(n));
        Ok(Self {
            count: count.ok_or_else(|| bad(format!("n must be from 1 to {MAX_N}")))?,
            packaging: fields.packaging()?,
            arguments: fields.arguments(snapshot, purpose)?,
            source: if purpose == Purpose::Edit {
                fields.image
            } else {
                None
            },
        })
    }
}

impl Fields {
    fn from_form(form: Form) -> Result<Self, Failure> {
        let mut fields = Self::default();
        for field in form {
            let (name, bytes) =
                field.map_err(|why| bad(format!("the form cannot be read: {why}")))?;
            if name == "image" || name.starts_with("image[") {
                fields.add_image(|| Picture::new(bytes))?;
            } else if name == "mask" {
                fields.has_mask |= !bytes.is_empty();
            } else if is_read(&name) {
                check_length(&name, &bytes)?;
                fields
                    .values
                    .insert(name, String::from_utf8_lossy(&bytes).into());
            }
        }
        Ok(fields)
    }

    fn from_json(body: &[u8]) -> Result<Self, Failure> {
        let document = Document::parse(body, &SHAPE)
            .ok()
            .filter(|document| document.root().is_object());
        let document = document
            .ok_or_else(|| bad("the body is not a JSON object of a request's size and shape"))?;
        let root = document.root();
        let mut fields = Self {
            has_mask: root.get("mask").is_some_and(|mask| !mask.is_blank()),
            ..Self::default()
        };
        for name in OWN_FIELDS
            .into_iter()
            .chain(Param::ALL.map(Param::name))
            .filter(|name| is_read(name))
        {
            if let Some(value) = root.get(name) {
                check_length(name, value.raw())?;
                let value = serde_json::from_slice(value.raw())
                    .map_err(|why| bad(format!("{name} cannot be read: {why}")))?;
                fields.values.insert(name.into(), value);
            }
        }
        let listed = root
            .items("images")
            .filter_map(|image| image.get("image_url"));
        for url in listed.chain(root.get("image")).filter_map(Json::text) {
            fields.add_image(|| Picture::from_data_url(&url.decode()))?;
        }
        Ok(fields)
    }

    fn add_image(
        &mut self,
        read: impl FnOnce() -> Result<Picture, crate::pictures::Error>,
    ) -> Result<(), Failure> {
        self.images += 1;
        if self.image.is_none() {
            self.image = Some(read().map_err(bad)?);
        }
        Ok(())
    }

    fn text(&self, key: &str) -> Option<String> {
        given_text(&self.values, key).filter(|text| text != "auto")
    }

    fn packaging(&self) -> Result<Packaging, Failure> {
        let format = self.text("output_format").map(|name| {
            Format::named(&name).ok_or_else(|| bad("output_format must be png, jpeg or webp"))
        });
        let format = format.transpose()?;
        match self.text("response_format").as_deref() {
            None | Some("b64_json") => Ok(Packaging::Base64(format)),
            Some("url") => Ok(Packaging::Url),
            Some(_) => Err(bad("response_format must be b64_json or url")),
        }
    }

    fn arguments(
        &self,
        snapshot: &CatalogSnapshot,
        purpose: Purpose,
    ) -> Result<Arguments, Failure> {
        let mut arguments = self.values.clone();
        arguments.retain(|name, _| Param::named(name).is_some_and(|param| param != Param::Model));
        arguments.extend(
            self.text("negative_prompt")
                .map(|negative| ("negative".into(), negative.into())),
        );
        if let Some(size) = self.text("size") {
            let (width, height) = parse_size(&size).ok_or_else(|| {
                bad(format!(
                    "size must be like 1024x1024, or auto, not {size:?}"
                ))
            })?;
            arguments.extend([
                ("width".into(), width.into()),
                ("height".into(), height.into()),
            ]);
        }
        // Clients send OpenAI's names, or none, and those mean the default.
        if let Some(model) = self.text("model") {
            let fits = |name: &String| {
                snapshot
                    .named(name)
                    .is_some_and(|workflow| workflow.purpose() == purpose)
            };
            match [model.clone(), format!("{model}-edit")]
                .into_iter()
                .find(fits)
            {
                Some(workflow) => arguments.insert("workflow".into(), Value::String(workflow)),
                None => arguments.insert("model".into(), Value::String(model)),
            };
        }
        Ok(arguments)
    }
}

fn check_length(name: &str, value: &[u8]) -> Result<(), Failure> {
    if value.len() > MAX_PROMPT {
        Err(bad(format!("{name} is longer than 64 KiB")))
    } else {
        Ok(())
    }
}
