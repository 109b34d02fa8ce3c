//! `/image` and `/draw`, as they are typed.

use serde_json::Value;

use super::markup::{self, Mark, Scope, cut};
use crate::{
    draw::{self, Arguments, MAX_PROMPT, Order, Writer},
    pictures,
    wording::{
        options::{self, REPEATABLE},
        shorten,
    },
    workflow::parameter::is_in_name,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Draw,
    Image,
}

/// A command as it was found in the user's words.
pub struct Command {
    /// `/`, or `!` for frontends that keep `/` for themselves.
    pub sign: char,
    pub verb: Verb,
    pub text: String,
}

/// What the text of a command comes to.
#[derive(Clone, Debug, PartialEq)]
pub enum Typed {
    Order(Box<Order>),
    Help,
    /// With what is wrong.
    Mistake(String),
}

/// The command that `text` begins with, and what follows it.
pub fn split(text: &str) -> Option<(Verb, &str)> {
    let after_sign = text.strip_prefix(['/', '!'])?;
    [(Verb::Draw, "draw"), (Verb::Image, "image")]
        .into_iter()
        .find_map(|(verb, name)| {
            let (word, rest) = after_sign.split_at_checked(name.len())?;
            let is_whole_word = rest.is_empty() || rest.starts_with(char::is_whitespace);
            if word.eq_ignore_ascii_case(name) && is_whole_word {
                Some((verb, rest))
            } else {
                None
            }
        })
}

/// The name of the option that `text` begins with, and what follows it. Phones and Open WebUI turn `--` into a dash.
fn option(text: &str) -> Option<(String, &str)> {
    let after_dash = text.strip_prefix(['-', '—', '–'])?;
    let is_one_hyphen = text.starts_with('-') && !after_dash.starts_with('-');
    let rest = after_dash.strip_prefix('-').unwrap_or(after_dash);
    let (name, rest) = rest.split_at(rest.find(|c| !is_in_name(c)).unwrap_or(rest.len()));
    let name = name.to_lowercase();
    let is_name = if is_one_hyphen {
        options::names().any(|known| known == name)
    } else {
        name.starts_with(|c: char| c.is_ascii_alphabetic())
    };
    let is_whole_word =
        rest.is_empty() || rest.starts_with(|c: char| "=:".contains(c) || c.is_whitespace());
    if is_name && is_whole_word {
        Some((name, rest.trim_start_matches(['=', ':']).trim_start()))
    } else {
        None
    }
}

fn split_word(text: &str) -> (&str, &str) {
    text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()))
}

/// An option's value and what follows it: something in quotes, one word, or for a negative all up to the next option.
fn value<'t>(name: &str, text: &'t str) -> (&'t str, &'t str) {
    if let Some(quoted) = text.strip_prefix(['"', '“']) {
        // A quote that is never closed ends at the next option.
        return quoted
            .split_once(['"', '”'])
            .unwrap_or_else(|| up_to_option(quoted));
    }
    if option(text).is_some() {
        return ("", text);
    }
    if name == "negative" {
        up_to_option(text)
    } else {
        split_word(text)
    }
}

fn up_to_option(text: &str) -> (&str, &str) {
    let mut rest = split_word(text).1;
    while !rest.is_empty() && option(rest.trim_start()).is_none() {
        rest = split_word(rest.trim_start()).1;
    }
    text.split_at(text.len() - rest.len())
}

/// The prompt, and each option with its value in the order in which they were typed.
fn words_and_options(mut text: &str) -> (String, Vec<(String, &str)>) {
    let mut prompt = String::new();
    let mut options = Vec::new();
    while !text.is_empty() {
        if let Some((name, rest)) = option(text.trim_start()) {
            let (given, rest) = value(&name, rest);
            options.push((name, given));
            text = rest;
        } else {
            let rest = split_word(text.trim_start()).1;
            prompt += text.split_at(text.len() - rest.len()).0;
            text = rest;
        }
    }
    (prompt.trim().into(), options)
}

/// What a person typed, as the arguments of an order. The command line has split off `more` options already.
pub fn arguments<'t>(
    text: &'t str,
    more: impl IntoIterator<Item = (String, &'t str)>,
) -> Result<Arguments, String> {
    let (prompt, options) = words_and_options(text);
    let mut arguments = Arguments::from_iter([("prompt".into(), prompt.into())]);
    for (name, given) in options.into_iter().chain(more) {
        let called = shorten(&name, 40);
        if name == "prompt" {
            return Err("there is no option --prompt; all that is no option is the prompt".into());
        }
        if given.trim().is_empty() {
            return Err(format!("--{called} has no value, or is no option"));
        }
        match arguments.get_mut(&name) {
            Some(Value::String(earlier)) if REPEATABLE.contains(&name.as_str()) => {
                earlier.extend([",", given])
            }
            Some(_) => return Err(format!("--{called} is given twice")),
            None => {
                arguments.insert(name, given.into());
            }
        }
    }
    Ok(arguments)
}

/// The text with each picture of ours that was pasted as markdown as one word.
fn with_bare_links(text: &str) -> String {
    let mut bare = String::new();
    let mut at = 0;
    for (range, mark) in markup::scan(text, Scope::Prose) {
        if let Mark::Picture { id, .. } = mark {
            bare += &format!("{} {}{id} ", cut(text, at..range.start), pictures::PATH);
            at = range.end;
        }
    }
    bare + cut(text, at..text.len())
}

/// Every word that has the form of an option is taken for one, so that a mistyped one is never drawn.
pub fn read(text: &str) -> Typed {
    if text.len() > MAX_PROMPT {
        return Typed::Mistake(draw::Error::LongPrompt.to_string());
    }
    let text = &with_bare_links(text);
    let (_, options) = words_and_options(text);
    if options.iter().any(|(name, _)| name == "help") {
        return Typed::Help;
    }
    let order = arguments(text, []).and_then(|arguments| {
        Order::read(&arguments, Writer::Person).map_err(|why| why.to_string())
    });
    match order {
        // Only a workflow that is named can be one that takes no words.
        Ok(order) if order.prompt.is_empty() && order.workflow.is_none() => {
            Typed::Mistake("say what to draw".into())
        }
        Ok(order) => Typed::Order(Box::new(order)),
        Err(why) => Typed::Mistake(why),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_may_stand_anywhere_and_the_rest_is_the_prompt() {
        let text = "--size=832x1216 a fox -- red—fox  --ar 2 --SEED 18446744073709551615 at dusk —workflow \"my photo\" \
                    --negative text, blur --cfg 4.5 --lora a:0.5 --lora b";
        let expected = json!({"prompt": "a fox -- red—fox at dusk <lora:a:0.5> <lora:b>", "width": 832, "height": 1216,
            "seed": u64::MAX, "workflow": "my photo", "negative": "text, blur", "cfg": 4.5, "ar": "2"});
        let Typed::Order(order) = read(text) else {
            panic!()
        };
        assert_eq!(Value::Object(order.to_arguments()), expected);
    }

    #[test]
    fn a_bad_option_is_named() {
        let rows = [
            (
                "fox --size big",
                "--size takes a width and a height, such as 832x1216, not \"big\"",
            ),
            ("fox --cfg NaN", "--cfg takes a number, not \"NaN\""),
            (
                "fox --steps 2.5",
                "--steps takes a whole number, not \"2.5\"",
            ),
            (
                "fox --style --seed 1",
                "--style has no value, or is no option",
            ),
            ("fox --seed 1 --seed 2", "--seed is given twice"),
            (
                "fox --negative \"blur -steps:x",
                "--steps takes a whole number, not \"x\"",
            ),
            (
                "fox --width 64 --size 64x64",
                "--width and --size cannot both be given",
            ),
            ("--seed 1", "say what to draw"),
        ];
        for (text, why) in rows {
            assert_eq!(read(text), Typed::Mistake(why.into()));
        }
        assert_eq!(read("—help"), Typed::Help);
    }

    #[test]
    fn a_command_is_a_whole_word_at_the_start() {
        assert_eq!(
            ["/draw a", "!DRAW a"].map(split),
            [Some((Verb::Draw, " a")); 2]
        );
        assert_eq!(
            ["/drawer a", "use /draw a", "/dr", "/draé"].map(split),
            [None; 4]
        );
    }
}
