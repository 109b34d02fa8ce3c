//! Placeholders, and putting values in their place.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};
use serde_json::Value;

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
}

pub type Values = BTreeMap<Param, Value>;

impl Param {
    pub const ALL: [Self; 12] = {
        use Param::*;
        [
            Prompt, Negative, Width, Height, Steps, Cfg, Sampler, Scheduler, Denoise, Seed, Model,
            Image,
        ]
    };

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
}

impl fmt::Display for Param {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// The name in the `{{name}}` that `text` begins with, and the text after it. Braces around anything but one word are
/// text.
fn enclosed(text: &str) -> Option<(&str, &str)> {
    let inside = text.strip_prefix("{{")?.trim_start();
    let (name, rest) =
        inside.split_at(inside.find(|c: char| !(c.is_alphanumeric() || "_-".contains(c)))?);
    let after = rest.trim_start().strip_prefix("}}")?;
    if name.is_empty() {
        None
    } else {
        Some((name, after))
    }
}

/// The text before the first `{{name}}`, the name, and the text after it.
fn split(text: &str) -> Option<(&str, &str, &str)> {
    memchr::memchr_iter(b'{', text.as_bytes()).find_map(|start| {
        let (before, rest) = text.split_at(start);
        let (name, after) = enclosed(rest)?;
        Some((before, name, after))
    })
}

/// The placeholder of ours that `text` begins with.
pub(super) fn leading_placeholder(text: &str) -> Option<&str> {
    let (name, after) = enclosed(text)?;
    Param::named(name)?;
    Some(text.split_at(text.len() - after.len()).0)
}

/// The names in the placeholders of a value, at any depth.
pub(super) fn placeholders(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => std::iter::successors(split(text), |(_, _, rest)| split(rest))
            .map(|(_, name, _)| name)
            .collect(),
        Value::Array(items) => items.iter().flat_map(placeholders).collect(),
        Value::Object(members) => members.values().flat_map(placeholders).collect(),
        _ => Vec::new(),
    }
}

/// A value as it reads inside a text.
pub fn plain(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), str::to_owned)
}

/// A value that is exactly a placeholder takes the type of what fills it. What is filled in is never scanned again.
pub(super) fn fill(value: &mut Value, values: &Values) {
    let lookup = |name| Param::named(name).and_then(|param| values.get(&param));
    match value {
        Value::String(text) => {
            if let Some(("", name, "")) = split(text) {
                if let Some(filling) = lookup(name) {
                    *value = filling.clone();
                }
                return;
            }
            let mut filled = String::new();
            let mut rest = text.as_str();
            while let Some((before, name, after)) = split(rest) {
                filled.extend([before, &lookup(name).map(plain).unwrap_or_default()]);
                rest = after;
            }
            *value = (filled + rest).into();
        }
        Value::Array(items) => items.iter_mut().for_each(|item| fill(item, values)),
        Value::Object(members) => members.values_mut().for_each(|member| fill(member, values)),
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
        fill(&mut graph, &values);
        let text = "art, say \"{{seed}}\" #18446744073709551615";
        assert_eq!(
            graph,
            json!({"a": u64::MAX, "b": [text], "c": "{say \"{{seed}}\"} {a|b} {{two words}}"})
        );
    }
}
