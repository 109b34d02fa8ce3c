//! The tools' descriptions. `tests/live/tool_use.py` measures what a change here does to a small model.

use crate::workflow::Purpose;

pub const DRAW_NAME: &str = "draw_picture";
pub const EDIT_NAME: &str = "edit_picture";

pub fn name_for(purpose: Purpose) -> &'static str {
    match purpose {
        Purpose::Draw => DRAW_NAME,
        Purpose::Edit => EDIT_NAME,
    }
}

pub const DRAW: &str = "Draws a picture when the user asks for one. Most messages need no picture: answer them directly in plain text.";
pub const REDRAW: &str =
    "It cannot alter a picture: for a change, call it again with the whole new description.";
pub const PROMPT: &str = "What the picture shows, in English: subject, setting, style.";

pub const EDIT: &str = "Changes a picture in this conversation when the user asks for that, even if you cannot see it.";
pub const EDIT_INSTRUCTION: &str =
    "The change to make, as an instruction in English, such as \"give the frog a hat\".";
pub const EDIT_DESCRIPTION: &str =
    "A description of the new picture that includes the requested change, in English.";
pub const PICTURE: &str = "Leave out for the latest picture. For an earlier one, give the name from its result, or \
                           its number in this conversation, from 1.";

pub const SEVERAL_PICTURES: &str =
    " To combine pictures, list them with commas, the main one first.";

pub const SEED: &str = "Leave out for a new picture. Give it only if the user names a seed or wants an earlier one again.";

pub const NEGATIVE: &str =
    "Only if the user says to leave something out of the picture: that thing. Default empty.";

/// Empty if there are none.
pub fn characters(names: &[&str]) -> String {
    if names.is_empty() {
        return String::new();
    }
    format!(
        "It knows how these look, so just put the name in the prompt: {}.",
        names.join(", ")
    )
}

pub fn style(names: &[&str]) -> String {
    format!(
        "Only if the user asks for one of these: {}. It stays for later pictures; \"none\" ends it.",
        names.join(", ")
    )
}

/// A parameter of the user's own.
pub fn own(description: &str, default: &str) -> String {
    let description = super::shorten(description, 160);
    let stop = if description.is_empty() || description.ends_with('.') {
        ""
    } else {
        "."
    };
    format!(
        "{description}{stop} Default {}.",
        super::shorten(default, 40)
    )
    .trim_start()
    .to_owned()
}

pub fn width(default: u32, short: u32, long: u32, (least, most): (f64, f64)) -> String {
    format!(
        "Pixels, default {default}, range {least}-{most}. Tall, vertical or portrait: \"width\": {short}, \"height\": \
         {long}. Wide: \"width\": {long}, \"height\": {short}."
    )
}

pub fn height(default: u32, (least, most): (f64, f64)) -> String {
    format!(
        "Pixels, default {default}, range {least}-{most}. More than the width for a tall picture."
    )
}

pub fn steps(default: u32, (least, most): (f64, f64)) -> String {
    format!(
        "More is finer and slower. Change only if asked. Default {default}, range {least}-{most}."
    )
}

pub fn cfg(default: f64, (least, most): (f64, f64)) -> String {
    format!(
        "Higher follows the prompt more strictly. Change only if asked. Default {default}, range {least}-{most}."
    )
}

pub fn denoise(default: f64, (least, most): (f64, f64)) -> String {
    format!(
        "How much is repainted: lower keeps more of the source. Default {default}, range {least}-{most}."
    )
}

pub fn sampler(default: &str) -> String {
    format!("Changes the texture. Only if the user names one. Default {default}.")
}

pub fn scheduler(default: &str) -> String {
    format!("Spaces the steps. Only if the user names one. Default {default}.")
}

pub fn model(default: &str) -> String {
    format!("The checkpoint, which sets the style. Only if the user names one. Default {default}.")
}

pub fn workflow(default: &str, described: &str) -> String {
    format!("Default {default}; each has its own default size and steps. {described}")
        .trim_end()
        .to_owned()
}
