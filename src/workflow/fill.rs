//! Placeholders, and putting values in their place.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Graph, Parameters, texts_in};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Param {
    Prompt,
    Negative,
    Width,
    Height,
    Steps,
    Cfg,
    Sampler,
    Scheduler,
    Denoise,
    Seed,
    Model,
    Image,
    Image2,
    Image3,
    Image4,
    Mask,
}

pub type Values = BTreeMap<Param, Value>;
/// The values of a workflow's own parameters, by their names in lower case.
pub type OwnValues = BTreeMap<String, Value>;

impl Param {
    pub const ALL: [Self; 16] = {
        use Param::*;
        [
            Prompt, Negative, Width, Height, Steps, Cfg, Sampler, Scheduler, Denoise, Seed, Model,
            Image, Image2, Image3, Image4, Mask,
        ]
    };
    /// The slots for pictures, in the order in which they are filled.
    pub const IMAGES: [Self; 4] = [Self::Image, Self::Image2, Self::Image3, Self::Image4];

    /// Whether a file is uploaded for it.
    pub fn is_picture(self) -> bool {
        self == Self::Mask || Self::IMAGES.contains(&self)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Prompt => "prompt",
            Self::Negative => "negative",
            Self::Width => "width",
            Self::Height => "height",
            Self::Steps => "steps",
            Self::Cfg => "cfg",
            Self::Sampler => "sampler",
            Self::Scheduler => "scheduler",
            Self::Denoise => "denoise",
            Self::Seed => "seed",
            Self::Model => "model",
            Self::Image => "image",
            Self::Image2 => "image2",
            Self::Image3 => "image3",
            Self::Image4 => "image4",
            Self::Mask => "mask",
        }
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|param| param.name().eq_ignore_ascii_case(name))
    }

    pub fn placeholder(self) -> String {
        format!("{{{{{self}}}}}")
    }

    /// The placeholder for a side that is `factor` times the picture's.
    pub(super) fn scaled_placeholder(self, factor: f64) -> String {
        match (factor * 1e4).round() / 1e4 {
            1.0 => self.placeholder(),
            factor => format!("{{{{{self}*{factor}}}}}"),
        }
    }
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// `{{name}}`, or `{{width*1.5}}` for a side in proportion to the picture's.
#[derive(Clone, Copy)]
pub(super) struct Placeholder<'t> {
    name: &'t str,
    factor: Option<f64>,
}

impl<'t> Placeholder<'t> {
    /// The placeholder that `text` begins with, and the text after it. Braces around anything else are text.
    fn read(text: &'t str) -> Option<(Self, &'t str)> {
        let inside = text.strip_prefix("{{")?.trim_start();
        let (name, rest) =
            inside.split_at(inside.find(|c: char| !(c.is_alphanumeric() || "_-".contains(c)))?);
        let mut placeholder = Self { name, factor: None };
        let mut rest = rest.trim_start();
        let is_side = matches!(Param::named(name), Some(Param::Width | Param::Height));
        if is_side && let Some(times) = rest.strip_prefix('*') {
            let (factor, after) =
                times.split_at(times.find(|c: char| !(c.is_ascii_digit() || ". ".contains(c)))?);
            placeholder.factor = Some(factor.trim().parse().ok()?);
            rest = after;
        }
        let after = rest.strip_prefix("}}")?;
        if name.is_empty() {
            None
        } else {
            Some((placeholder, after))
        }
    }

    fn filling(self, values: &Values, own: &OwnValues) -> Option<Value> {
        let value = match Param::named(self.name) {
            Some(param) => values.get(&param)?,
            None => own.get(&self.name.to_lowercase())?,
        };
        match self.factor {
            // A latent has one cell for eight pixels.
            Some(factor) => Some(
                ((value.as_f64()? * factor / 8.0).round() as u64)
                    .saturating_mul(8)
                    .into(),
            ),
            None => Some(value.clone()),
        }
    }
}

/// The text before the first placeholder, the placeholder, and the text after it.
pub(super) fn split(text: &str) -> Option<(&str, Placeholder<'_>, &str)> {
    memchr::memchr_iter(b'{', text.as_bytes()).find_map(|start| {
        let (before, rest) = text.split_at(start);
        let (placeholder, after) = Placeholder::read(rest)?;
        Some((before, placeholder, after))
    })
}

/// The placeholder that `text` begins with, if it is one of ours or of `declared`.
pub(super) fn leading_placeholder<'t>(text: &'t str, declared: &Parameters) -> Option<&'t str> {
    let (placeholder, after) = Placeholder::read(text)?;
    let is_known = Param::named(placeholder.name).is_some()
        || declared.contains_key(&placeholder.name.to_lowercase());
    if is_known {
        Some(text.split_at(text.len() - after.len()).0)
    } else {
        None
    }
}

/// The names in the placeholders of a value, at any depth.
pub(super) fn placeholders(value: &Value) -> Vec<&str> {
    let in_text = |text| std::iter::successors(split(text), |(_, _, rest)| split(rest));
    texts_in(value)
        .into_iter()
        .flat_map(in_text)
        .map(|(_, placeholder, _)| placeholder.name)
        .collect()
}

pub(super) fn has_placeholder(value: &Value, param: Param) -> bool {
    placeholders(value)
        .into_iter()
        .any(|name| Param::named(name) == Some(param))
}

/// `text` with `prompt` in the place of its `{{prompt}}`. None if it has none.
pub fn around_prompt(text: &str, prompt: &str) -> Option<String> {
    let mut value = Value::from(text);
    if !has_placeholder(&value, Param::Prompt) {
        return None;
    }
    fill(
        &mut value,
        &Values::from([(Param::Prompt, prompt.into())]),
        &OwnValues::new(),
    );
    Some(plain(&value))
}

/// The number in a value such as `{{width*1.5}}`.
pub(super) fn factor(value: &Value) -> Option<f64> {
    split(value.as_str()?)?.1.factor
}

/// A value as it reads inside a text.
pub fn plain(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

impl Graph {
    /// The graph with these values in their placeholders.
    pub fn filled(mut self, values: &Values, own: &OwnValues) -> Self {
        self.values_mut().for_each(|value| fill(value, values, own));
        self
    }
}

/// A value that is exactly a placeholder takes the type of what fills it. What is filled in is never scanned again.
fn fill(value: &mut Value, values: &Values, own: &OwnValues) {
    match value {
        Value::String(text) => {
            if let Some(("", placeholder, "")) = split(text) {
                if let Some(filling) = placeholder.filling(values, own) {
                    *value = filling;
                }
                return;
            }
            let mut filled = String::new();
            let mut rest = text.as_str();
            while let Some((before, placeholder, after)) = split(rest) {
                filled += before;
                filled.extend(placeholder.filling(values, own).as_ref().map(plain));
                rest = after;
            }
            *value = (filled + rest).into();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, values, own)),
        Value::Object(members) => members
            .values_mut()
            .for_each(|member| fill(member, values, own)),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_whole_placeholder_takes_its_type_and_filled_text_is_not_scanned_again() {
        let values = Values::from([
            (Param::Prompt, json!("say \"{{seed}}\"")),
            (Param::Seed, json!(u64::MAX)),
        ]);
        let mut graph = json!({"a": "{{ Seed }}", "b": ["art, {{prompt}} #{{seed}}"], "c": "{{{prompt}}} {a|b} {{two words}}"});
        fill(&mut graph, &values, &OwnValues::new());
        let text = "art, say \"{{seed}}\" #18446744073709551615";
        assert_eq!(
            graph,
            json!({"a": u64::MAX, "b": [text], "c": "{say \"{{seed}}\"} {a|b} {{two words}}"})
        );
    }
}
