//! `/image` and `/draw`, as they are typed.

use serde_json::Value;

use crate::{
    draw::{Arguments, MAX_PROMPT},
    workflow::Param,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Draw,
    Image,
}

/// The command that `text` begins with, and what follows it. `!` is for frontends that keep `/` for themselves.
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

/// Fails, with the reason, for a prompt that is empty or too long.
pub fn check_prompt(prompt: &str) -> Result<(), String> {
    match prompt.trim().len() {
        0 => Err("say what to draw".into()),
        length if length > MAX_PROMPT => Err(crate::draw::Error::LongPrompt.to_string()),
        _ => Ok(()),
    }
}

/// Reads a size such as `832x1216`.
pub fn parse_size(size: &str) -> Option<(u32, u32)> {
    let (width, height) = size.split_once(['x', 'X', '×'])?;
    Some((width.trim().parse().ok()?, height.trim().parse().ok()?))
        .filter(|(width, height)| *width > 0 && *height > 0)
}

/// The names of the options that `/draw` takes.
pub fn options() -> impl Iterator<Item = &'static str> {
    let params = Param::ALL
        .into_iter()
        .filter(|param| !matches!(param, Param::Prompt | Param::Image));
    ["workflow", "size"]
        .into_iter()
        .chain(params.map(Param::name))
}

/// The name of the option that `text` begins with, and what follows it. Phones turn `--` into a dash.
fn option(text: &str) -> Option<(String, &str)> {
    let rest = text
        .strip_prefix("--")
        .or_else(|| text.strip_prefix(['—', '–']))?;
    let (name, rest) = rest.split_at(
        rest.find(|c: char| !c.is_ascii_alphabetic())
            .unwrap_or(rest.len()),
    );
    let name = name.to_lowercase();
    let known = options().any(|known| known == name);
    let is_whole_word =
        rest.is_empty() || rest.starts_with(|c: char| c == '=' || c.is_whitespace());
    if known && is_whole_word {
        Some((name, rest.trim_start_matches('=').trim_start()))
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
        return quoted.split_once(['"', '”']).unwrap_or((quoted, ""));
    }
    let mut rest = split_word(text).1;
    while name == "negative" && !rest.is_empty() && option(rest.trim_start()).is_none() {
        rest = split_word(rest.trim_start()).1;
    }
    text.split_at(text.len() - rest.len())
}

/// Anything that is not one of our options is part of the prompt, as typed.
pub fn parse_draw(mut text: &str) -> Result<Arguments, String> {
    check_prompt(text)?;
    let mut prompt = String::new();
    let mut arguments = Arguments::new();
    while !text.is_empty() {
        let Some((name, rest)) = option(text.trim_start()) else {
            let rest = split_word(text.trim_start()).1;
            prompt += text.split_at(text.len() - rest.len()).0;
            text = rest;
            continue;
        };
        let (given, rest) = value(&name, rest);
        text = rest;
        let wrong = |wanted: &str| format!("--{name} takes {wanted}, not {given:?}");
        let value = match name.as_str() {
            "size" => {
                let (width, height) =
                    parse_size(given).ok_or_else(|| wrong("a width and a height"))?;
                arguments.extend([
                    ("width".into(), width.into()),
                    ("height".into(), height.into()),
                ]);
                continue;
            }
            "seed" => given
                .parse::<u64>()
                .map(Value::from)
                .or_else(|_| given.parse::<i64>().map(Value::from))
                .map_err(|_| wrong("a whole number"))?,
            "width" | "height" | "steps" | "cfg" | "denoise" => {
                let number = given
                    .parse::<u32>()
                    .ok()
                    .map(Value::from)
                    .or_else(|| Some(given.parse::<f64>().ok()?.into()));
                number
                    .filter(Value::is_number)
                    .ok_or_else(|| wrong("a number"))?
            }
            _ if given.is_empty() => return Err(format!("--{name} needs a value")),
            _ => given.into(),
        };
        arguments.insert(name, value);
    }
    check_prompt(&prompt)?;
    arguments.shift_insert(0, "prompt".into(), prompt.trim().into());
    Ok(arguments)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn options_may_stand_anywhere_and_the_rest_is_the_prompt() {
        let text = "--size=832x1216 a fox -- red  --ar 2 --SEED 18446744073709551615 at dusk —workflow \"my photo\" \
                    --negative text, blur --cfg 4.5";
        let expected = json!({"prompt": "a fox -- red  --ar 2 at dusk", "width": 832, "height": 1216, "seed": u64::MAX,
            "workflow": "my photo", "negative": "text, blur", "cfg": 4.5});
        assert_eq!(Value::Object(parse_draw(text).unwrap()), expected);
    }

    #[test]
    fn a_bad_option_is_named() {
        assert_eq!(
            parse_draw("fox --size big").unwrap_err(),
            "--size takes a width and a height, not \"big\""
        );
        assert_eq!(
            parse_draw("fox --cfg NaN").unwrap_err(),
            "--cfg takes a number, not \"NaN\""
        );
        assert_eq!(parse_draw("--seed 1").unwrap_err(), "say what to draw");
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
