//! A parameter of the user's own: `[parameters.NAME]` in a workflow's TOML, for `{{NAME}}` in its graph.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Number, Value};

use super::{Param, plain};

/// By their names in lower case.
pub type Parameters = BTreeMap<String, Parameter>;

/// The names of the options that are not placeholders, and of the command line's own flags.
const RESERVED: [&str; 16] = [
    "workflow", "size", "style", "lora", "picture", "pictures", "help", "output", "config",
    "listen", "upstream", "comfyui", "version", "n", "stream", "images",
];

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Parameter {
    pub description: String,
    pub default: Value,
    pub domain: Domain,
}

/// What a parameter may be.
#[derive(Clone, Debug)]
pub enum Domain {
    Whole(i64, i64),
    Number(f64, f64),
    Choice(Vec<Value>),
    Text,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(default)]
    description: String,
    default: Value,
    range: Option<[Number; 2]>,
    choices: Option<Vec<Value>>,
}

impl TryFrom<Written> for Parameter {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written {
            description,
            default,
            range,
            choices,
        } = written;
        let domain = match (range, choices, &default) {
            (Some(_), Some(_), _) => return Err("give a range or choices, not both".into()),
            (None, Some(choices), _) => Domain::Choice(choices),
            (Some([least, most]), None, _) => match (least.as_i64(), most.as_i64()) {
                (Some(least), Some(most)) if default.is_i64() => Domain::Whole(least, most),
                _ => Domain::Number(
                    least.as_f64().unwrap_or_default(),
                    most.as_f64().unwrap_or_default(),
                ),
            },
            (None, None, Value::Bool(_)) => Domain::Choice(vec![false.into(), true.into()]),
            (None, None, Value::String(_)) => Domain::Text,
            (None, None, _) => {
                return Err("give a range, such as range = [0.0, 1.0], or choices".into());
            }
        };
        match domain.read(&plain(&default)) {
            Some(default) => Ok(Self {
                description,
                default,
                domain,
            }),
            None => Err(format!("the default must be {domain}")),
        }
    }
}

/// `2` for `2.0` and `2.00`. A float could not hold every whole number.
pub fn without_zero_fraction(number: &str) -> &str {
    match number.trim().split_once('.') {
        Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
        _ => number.trim(),
    }
}

impl Domain {
    /// The value that `given` stands for, if it is allowed.
    pub fn read(&self, given: &str) -> Option<Value> {
        let number = given.trim().parse::<f64>().ok();
        match self {
            Self::Whole(least, most) => {
                let whole = without_zero_fraction(given).parse::<i64>().ok()?;
                if (*least..=*most).contains(&whole) {
                    Some(whole.into())
                } else {
                    None
                }
            }
            Self::Number(least, most) => number
                .filter(|number| (*least..=*most).contains(number))
                .map(Into::into),
            Self::Choice(choices) => {
                let is_meant = |choice: &&Value| match choice.as_f64() {
                    Some(choice) => number == Some(choice),
                    None => plain(choice).to_lowercase() == given.trim().to_lowercase(),
                };
                choices.iter().find(is_meant).cloned()
            }
            Self::Text => Some(given.into()),
        }
    }
}

/// The words that follow "must be" in a message.
impl std::fmt::Display for Domain {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Whole(least, most) => write!(f, "a whole number from {least} to {most}"),
            Self::Number(least, most) => write!(f, "a number from {least} to {most}"),
            Self::Choice(choices) => write!(
                f,
                "one of {}",
                choices.iter().map(plain).collect::<Vec<_>>().join(", ")
            ),
            Self::Text => f.write_str("a text"),
        }
    }
}

/// Reads the table, with names that can serve as options.
pub(super) fn table<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Parameters, D::Error> {
    let mut parameters = Parameters::new();
    for (name, parameter) in Parameters::deserialize(deserializer)? {
        let name = name.to_lowercase();
        let is_word =
            name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_in_name);
        if !is_word {
            return Err(D::Error::custom(format!(
                "{name:?} must be a letter and then letters, digits, _ or -"
            )));
        }
        if Param::named(&name).is_some() || RESERVED.contains(&name.as_str()) {
            return Err(D::Error::custom(format!(
                "{name:?} is a name of drawthru's own; choose another"
            )));
        }
        parameters.insert(name, parameter);
    }
    Ok(parameters)
}

/// Whether a parameter's name may hold this character.
pub fn is_in_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-".contains(c)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_whole_number_may_end_in_zeros_after_one_point() {
        let read = |given| Domain::Whole(1, 30).read(given);
        assert_eq!(
            ["20", " 20.0", "20.00"].map(read),
            [20; 3].map(|whole| Some(whole.into()))
        );
        assert_eq!(["2.0.0", "2.5"].map(read), [None, None]);
    }
}
