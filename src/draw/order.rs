//! What is to be drawn. The tools, the commands, the Images API and the command line all have their arguments read here.

use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::{Error, MAX_PROMPT};
use crate::{
    pictures::Id,
    wording::shorten,
    workflow::{parameter::without_zero_fraction, plain},
};

/// An order as it arrives, with values of any type.
pub type Arguments = Map<String, Value>;

/// Words that models put where they mean to give nothing.
const FILLERS: [&str; 5] = ["none", "null", "n/a", "empty", "default"];

/// Well above what any workflow takes.
const MOST_NAMED: usize = 16;

/// Who wrote an order, which decides what becomes of a mistake in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Writer {
    /// Its mistakes are mended, and its tool result says so.
    #[default]
    Model,
    /// A client of the Images API. What cannot be read is refused, and the rest is mended with a warning.
    Program,
    /// Who gets what they typed, or the reason why not.
    Person,
}

impl Writer {
    /// An argument's name as this writer knows it.
    pub(super) fn calls(self, name: &str) -> String {
        match self {
            Self::Person => format!("--{}", shorten(name, 40)),
            Self::Model | Self::Program => shorten(name, 40),
        }
    }
}

/// All that was asked for, with its types. Whether a workflow can do it is not known yet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Order {
    pub writer: Writer,
    /// With a `<lora:…>` tag for each LoRA. It is empty for a workflow that takes no words.
    pub prompt: String,
    pub negative: Option<String>,
    pub workflow: Option<String>,
    pub model: Option<String>,
    pub style: Option<String>,
    pub width: Option<u32>,
    pub height: Option<u32>,
    pub steps: Option<u32>,
    pub cfg: Option<f64>,
    pub denoise: Option<f64>,
    pub sampler: Option<String>,
    pub scheduler: Option<String>,
    /// None for a random one.
    pub seed: Option<u64>,
    /// What the conversation's pictures are called that it starts from.
    pub pictures: Vec<String>,
    pub mask: Option<String>,
    /// Any other argument, which may be a parameter of a workflow's own.
    pub own: BTreeMap<String, String>,
}

/// A value as text, whatever its type. None when it is blank.
pub fn as_text(value: &Value) -> Option<String> {
    let text = match value {
        Value::Null => return None,
        Value::Array(items) => items.iter().map(plain).collect::<Vec<_>>().join(", "),
        value => plain(value),
    };
    Some(text).filter(|text| !text.trim().is_empty())
}

fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

/// Reads a size such as `832x1216`.
fn size(text: &str) -> Option<(u32, u32)> {
    let (width, height) = text.split_once(['x', 'X', '×'])?;
    Some((width.trim().parse().ok()?, height.trim().parse().ok()?))
        .filter(|(width, height)| *width > 0 && *height > 0)
}

impl Order {
    pub fn read(arguments: &Arguments, writer: Writer) -> Result<Self, Error> {
        let mut order = Self {
            writer,
            ..Self::default()
        };
        let mut tags = String::new();
        for (name, value) in arguments {
            let Some(text) = as_text(value) else { continue };
            if text.len() > MAX_PROMPT {
                return Err(Error::LongPrompt);
            }
            let name = name.to_lowercase();
            let is_filler = FILLERS
                .iter()
                .any(|filler| text.trim().eq_ignore_ascii_case(filler));
            match name.as_str() {
                "prompt" => order.prompt = text,
                "style" if text.trim().eq_ignore_ascii_case("none") => order.style = Some(text),
                _ if is_filler && writer == Writer::Model => {}
                // Programs put 0 for "the default".
                "width" | "height" | "steps" | "cfg" | "denoise"
                    if writer == Writer::Program && text.trim().parse() == Ok(0.0) => {}
                "width" | "height"
                    if writer == Writer::Person && arguments.contains_key("size") =>
                {
                    return Err(Error::Invalid(format!(
                        "--{name} and --size cannot both be given"
                    )));
                }
                "lora" => tags.extend(list(&text).map(|lora| format!(" <lora:{lora}>"))),
                _ => {
                    if let Err(wanted) = order.set(&name, &text)
                        && writer != Writer::Model
                    {
                        let given = shorten(&text, 80);
                        return Err(Error::Invalid(format!(
                            "{} takes {wanted}, not {given:?}",
                            writer.calls(&name)
                        )));
                    }
                }
            }
        }
        order.take_links();
        if order.pictures.len() > MOST_NAMED {
            return Err(Error::Invalid(format!(
                "more than {MOST_NAMED} pictures are named"
            )));
        }
        order.prompt += &tags;
        Ok(order)
    }

    /// An error says what the argument takes.
    fn set(&mut self, name: &str, text: &str) -> Result<(), &'static str> {
        let word = Some(text.trim().to_owned());
        match name {
            "negative" => self.negative = word,
            "workflow" => self.workflow = word,
            "model" => self.model = word,
            "style" => self.style = word,
            "sampler" => self.sampler = word,
            "scheduler" => self.scheduler = word,
            "mask" if self.writer == Writer::Person => self.mask = word,
            "picture" | "pictures" | "image" => self
                .pictures
                .extend(list(&text.replace(" and ", ",")).map(str::to_owned)),
            "size" => {
                let (width, height) = size(text).ok_or("a width and a height, such as 832x1216")?;
                self.width = Some(width);
                self.height = Some(height);
            }
            "width" => self.width = Some(self.whole(text)?),
            "height" => self.height = Some(self.whole(text)?),
            "steps" => self.steps = Some(self.whole(text)?),
            "cfg" => self.cfg = Some(self.number(text)?),
            "denoise" => self.denoise = Some(self.number(text)?),
            "seed" => self.seed = seed(text)?,
            _ => drop(self.own.insert(name.into(), text.into())),
        }
        Ok(())
    }

    /// A model puts 0 for "the default".
    fn number(&self, text: &str) -> Result<f64, &'static str> {
        let number = text.trim().trim_end_matches("px").parse::<f64>().ok();
        let is_allowed =
            |number: &f64| number.is_finite() && (*number > 0.0 || self.writer == Writer::Person);
        number.filter(is_allowed).ok_or("a number")
    }

    fn whole(&self, text: &str) -> Result<u32, &'static str> {
        let is_whole = |number: &f64| {
            *number >= 0.0 && (number.fract() == 0.0 || self.writer == Writer::Model)
        };
        let number = self
            .number(text)
            .ok()
            .filter(is_whole)
            .ok_or("a whole number")?;
        Ok(number.round() as u32)
    }

    /// A link of ours in the prompt names a picture, and is no part of the description.
    fn take_links(&mut self) {
        let is_link = |word: &&str| Id::in_url(word).is_some();
        let (links, words): (Vec<&str>, Vec<&str>) = self
            .prompt
            .split_inclusive(char::is_whitespace)
            .partition(is_link);
        if !links.is_empty() {
            self.pictures
                .extend(links.iter().map(|link| link.trim().to_owned()));
            self.prompt = words.concat().trim().to_owned();
        }
    }

    /// A person's order with the prompt that a model has written for it. If the person gave no options, the model's count.
    pub fn worded_by(&self, model: Self) -> Self {
        let tags = self
            .prompt
            .split_inclusive('>')
            .filter_map(|part| Some(part.split_at(part.to_ascii_lowercase().rfind("<lora:")?).1));
        let prompt = tags.fold(model.prompt.clone(), |prompt, tag| {
            format!("{prompt} {tag}")
        });
        let bare = Self {
            writer: self.writer,
            prompt: self.prompt.clone(),
            ..Self::default()
        };
        Self {
            prompt,
            ..if *self == bare { model } else { self.clone() }
        }
    }

    /// The order as a model would have written it.
    pub fn to_arguments(&self) -> Arguments {
        let known = json!({
            "prompt": self.prompt,
            "negative": self.negative,
            "width": self.width,
            "height": self.height,
            "steps": self.steps,
            "cfg": self.cfg,
            "sampler": self.sampler,
            "scheduler": self.scheduler,
            "denoise": self.denoise,
            "seed": self.seed,
            "model": self.model,
            "style": self.style,
            "workflow": self.workflow,
            "picture": as_text(&json!(self.pictures)),
        });
        let known = known
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null());
        let own = self
            .own
            .iter()
            .map(|(name, value)| (name.clone(), value.as_str().into()));
        known
            .map(|(name, value)| (name.clone(), value.clone()))
            .chain(own)
            .collect()
    }
}

/// A seed is read exactly. A negative one asks for a random one.
fn seed(text: &str) -> Result<Option<u64>, &'static str> {
    let digits = without_zero_fraction(text);
    match digits.parse::<u64>() {
        Ok(seed) => Ok(Some(seed)),
        Err(_) if digits.parse::<i64>().is_ok() || digits.eq_ignore_ascii_case("random") => {
            Ok(None)
        }
        Err(_) => Err("a whole number"),
    }
}
