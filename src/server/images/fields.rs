//! What a request to the Images API asks for, from JSON or from a form.

use bytes::Bytes;
use hyper::StatusCode;

use super::{
    Door,
    buttons::{self, Button},
};
use crate::{
    draw::{Arguments, CatalogSnapshot, MAX_PROMPT, Order, Source, Writer, as_text},
    net::Failure,
    pictures::{self, Format, Picture},
    server::form::Form,
    wire::json::{Document, Json, Shape},
    wording::{options, shorten},
    workflow::{Param, Purpose},
};

const MAX_N: u64 = 10;
/// Fields of `txt2img` that are the workflow's to decide, each with the values that ask for nothing.
const NOT_APPLIED: [(&str, &[&str]); 4] = [
    ("clip_skip", &["1", "0", "-1"]),
    ("n_iter", &["1"]),
    ("enable_hr", &["false"]),
    ("override_settings", &["{}"]),
];
/// The fields that are the API's own, and no part of an order.
const API_FIELDS: [&str; 5] = [
    "n",
    "negative_prompt",
    "response_format",
    "output_format",
    "stream",
];
/// How OpenAI's models' names begin. Clients send them whatever the server, and they mean the default.
const OPENAI_MODELS: [&str; 3] = ["dall-e", "gpt-image", "chatgpt-image"];
const OPENAI_STYLES: [&str; 2] = ["vivid", "natural"];
const SHAPE: Shape = Shape(&[
    ("images", Shape::FLAT),
    ("image", Shape::FLAT),
    ("mask", Shape::FLAT),
]);

fn bad(message: impl ToString) -> Failure {
    Failure::client(StatusCode::BAD_REQUEST, message)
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
    pub order: Order,
    pub sources: Vec<Source>,
    pub mask: Option<Picture>,
    pub count: u64,
    pub packaging: Packaging,
    /// What will not be as it was asked for.
    pub warnings: Vec<String>,
}

struct Fields<'s> {
    door: Door,
    snapshot: &'s CatalogSnapshot,
    values: Arguments,
    sources: Vec<Source>,
    mask: Option<Picture>,
}

impl Wish {
    /// This decodes pictures, so it belongs off the thread that serves.
    pub(super) fn read(
        content_type: &str,
        body: &Bytes,
        door: Door,
        button: Option<Button>,
        snapshot: &CatalogSnapshot,
    ) -> Result<Self, Failure> {
        let mut fields = Fields {
            door,
            snapshot,
            values: Arguments::new(),
            sources: Vec::new(),
            mask: None,
        };
        match Form::new(content_type, body) {
            Some(form) => fields.read_form(form)?,
            None => fields.read_json(body)?,
        }
        let warnings = fields.settle_names(button);
        if (door == Door::OpenAi(Purpose::Edit) || fields.mask.is_some())
            && fields.sources.is_empty()
        {
            return Err(bad("an edit takes at least one image, and this has none"));
        }
        if fields.text("stream").is_some_and(|stream| stream == "true") {
            return Err(bad("stream is not supported"));
        }
        let count = fields
            .text("n")
            .map_or(Some(1), |n| n.parse().ok())
            .filter(|n| (1..=MAX_N).contains(n));
        Ok(Self {
            count: count.ok_or_else(|| bad(format!("n must be from 1 to {MAX_N}")))?,
            packaging: fields.packaging()?,
            order: fields.order()?,
            sources: fields.sources,
            mask: fields.mask,
            warnings,
        })
    }
}

impl Fields<'_> {
    /// Any other field costs nothing to pass over.
    fn is_read(&self, name: &str) -> bool {
        let is_declared = || {
            self.snapshot
                .workflows
                .iter()
                .any(|workflow| workflow.parameters.contains_key(name))
        };
        let is_txt2img_field = || {
            NOT_APPLIED.iter().any(|(field, _)| name == *field)
                || buttons::TXT2IMG_FIELDS
                    .iter()
                    .any(|(theirs, _)| name == *theirs)
        };
        self.door == Door::Own
            || name == "prompt"
            || API_FIELDS.contains(&name)
            || options::SHARED.iter().any(|option| option.name == name)
            || (self.door == Door::Txt2Img && is_txt2img_field())
            || is_declared()
    }

    /// Leaves only fields that an order knows and that somebody has chosen. Returns warnings about the others.
    fn settle_names(&mut self, button: Option<Button>) -> Vec<String> {
        let mut warnings = Vec::new();
        if self.door == Door::Txt2Img {
            buttons::rename_txt2img(&mut self.values);
        }
        warnings.extend(button.and_then(|button| button.drop_defaults(&mut self.values)));
        if self.door == Door::Txt2Img {
            buttons::rename_sampling(&mut self.values);
            for (name, neutral) in NOT_APPLIED {
                if self
                    .values
                    .remove(name)
                    .is_some_and(|value| !neutral.contains(&value.to_string().as_str()))
                {
                    warnings.push(format!("{name} was not applied"));
                }
            }
        }
        warnings
    }

    fn read_form(&mut self, form: Form) -> Result<(), Failure> {
        for field in form {
            let (name, bytes) =
                field.map_err(|why| bad(format!("the form cannot be read: {why}")))?;
            if name == "image" || name.starts_with("image[") {
                self.add_image(|| Picture::from_file(bytes))?;
            } else if name == "mask" {
                if !bytes.is_empty() {
                    self.set_mask(Picture::from_file(bytes))?;
                }
            } else if self.is_read(&name) {
                check_length(&name, &bytes)?;
                self.values
                    .insert(name, String::from_utf8_lossy(&bytes).into());
            }
        }
        Ok(())
    }

    fn read_json(&mut self, body: &[u8]) -> Result<(), Failure> {
        let document = Document::parse(body, &SHAPE)
            .ok()
            .filter(|document| document.root().is_object());
        let document = document
            .ok_or_else(|| bad("the body is not a JSON object of a request's size and shape"))?;
        for field in document.root().children().filter(|field| !field.is("null")) {
            let name = field.key().decode();
            match &*name {
                "image" | "images" if field.is_array() => {
                    field
                        .children()
                        .try_for_each(|image| self.add_image(|| in_data_url(image)))?;
                }
                "image" => self.add_image(|| in_data_url(field))?,
                "mask" if field.is_blank() => {}
                "mask" => self.set_mask(in_data_url(field))?,
                name if self.is_read(name) => {
                    check_length(name, field.raw())?;
                    let value = serde_json::from_slice(field.raw())
                        .map_err(|why| bad(format!("{name} cannot be read: {why}")))?;
                    self.values.insert(name.into(), value);
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn add_image(
        &mut self,
        read: impl FnOnce() -> Result<Picture, pictures::Error>,
    ) -> Result<(), Failure> {
        let number = self.sources.len() + 1;
        if number > Param::IMAGES.len() {
            return Err(bad(format!(
                "an edit takes {} images at most",
                Param::IMAGES.len()
            )));
        }
        let picture = read().map_err(|why| bad(format!("image {number}: {why}")))?;
        self.sources
            .push(Source::new(format!("image {number}"), picture));
        Ok(())
    }

    fn set_mask(&mut self, mask: Result<Picture, pictures::Error>) -> Result<(), Failure> {
        match self
            .mask
            .replace(mask.map_err(|why| bad(format!("mask: {why}")))?)
        {
            Some(_) => Err(bad("an edit takes one mask")),
            None => Ok(()),
        }
    }

    fn text(&self, key: &str) -> Option<String> {
        as_text(self.values.get(key)?).filter(|text| text != "auto")
    }

    fn packaging(&self) -> Result<Packaging, Failure> {
        if self.door == Door::Txt2Img {
            return Ok(Packaging::Base64(Some(Format::Png)));
        }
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

    fn order(&self) -> Result<Order, Failure> {
        let mut arguments = self.values.clone();
        if self.door == Door::Own {
            return Order::read(&arguments, Writer::Person).map_err(bad);
        }
        arguments.retain(|name, value| {
            !API_FIELDS.contains(&name.as_str()) && (name == "prompt" || *value != "auto")
        });
        arguments.extend(
            self.text("negative_prompt")
                .map(|negative| ("negative".into(), negative.into())),
        );
        let mut order = Order::read(&arguments, Writer::Program).map_err(bad)?;
        order.style.take_if(|style| {
            OPENAI_STYLES.contains(&style.as_str()) && !self.snapshot.knows_style(style)
        });
        // The API has only `model`, so that may name a workflow too.
        if let Some(workflow) = order
            .model
            .take_if(|model| self.snapshot.named(model).is_some())
        {
            order.workflow.get_or_insert(workflow);
        }
        order
            .model
            .take_if(|model| OPENAI_MODELS.iter().any(|start| model.starts_with(start)));
        Ok(order)
    }
}

/// The picture in a data URL, or in an object that has one for its `image_url`.
fn in_data_url(image: Json) -> Result<Picture, pictures::Error> {
    let url = image.text().unwrap_or_else(|| image.text_at("image_url"));
    Picture::from_data_url(&url.decode())
}

fn check_length(name: &str, value: &[u8]) -> Result<(), Failure> {
    if value.len() > MAX_PROMPT {
        Err(bad(format!("{} is longer than 64 KiB", shorten(name, 40))))
    } else {
        Ok(())
    }
}
