//! What the user is told.

use super::shorten;
use crate::upstream::refusal::ImageFault;

/// How our lines begin, which is also how they are known when they come back.
pub const CLIP: &str = "📎 drawthru: ";
pub const WARNING: &str = "⚠️ drawthru: ";
pub const NOTE: &str = "🎨 drawthru: ";
pub const PROGRESS: &str = "[drawthru] ";
pub const NEWEST_KEPT: &str = " It got the newest.";
const NOT_DRAWN: &str = "nothing was drawn";
pub const NOT_CHANGED: &str = " No picture was changed.";
pub const OPEN: &str = "Open picture";

/// Text from elsewhere, on one line and with no meaning in markdown.
pub(super) fn inert(text: &str) -> String {
    let text = shorten(text, 600);
    let mut out = String::new();
    let mut letters = text.chars().peekable();
    while let Some(letter) = letters.next() {
        let in_word = out.ends_with(char::is_alphanumeric)
            && letters.peek().is_some_and(|next| next.is_alphanumeric());
        if "\\`*[]<&~|$".contains(letter) || (letter == '_' && !in_word) {
            out.push('\\');
        }
        out.push(letter);
    }
    out
}

/// A ⚠️ line. `text` may come from anywhere.
pub fn warning(text: &str) -> String {
    format!("> {WARNING}{}.", inert(text.trim_end_matches('.')))
}

/// Alt text of letters, digits and mild punctuation only: frontends disagree on how anything else is escaped.
pub fn alt(prompt: &str) -> String {
    let is_mild = |c: char| !c.is_ascii() || c.is_ascii_alphanumeric() || ",.-".contains(c);
    let mild: String = prompt
        .chars()
        .take(400)
        .map(|c| if is_mild(c) { c } else { ' ' })
        .collect();
    Some(shorten(&mild, 80))
        .filter(|alt| !alt.is_empty())
        .unwrap_or_else(|| "picture".into())
}

/// Why images were left out, to follow "because".
pub fn refused_because(fault: ImageFault) -> &'static str {
    match fault {
        ImageFault::Blind => "this model cannot see images",
        ImageFault::NotAccepted => {
            "the server refused the request until images were left out, so the model cannot see them"
        }
        ImageFault::WrongRole => "the server takes images only from the user",
        ImageFault::TooLarge => "the server refused the request as too large",
        ImageFault::TooMany => "there were too many images for the server",
        ImageFault::Unreadable => "the server found an image unreadable",
    }
}

/// The 📎 line.
pub fn images_removed(count: usize, fault: ImageFault) -> String {
    let what = if count == 1 {
        "1 image".into()
    } else {
        format!("{count} images")
    };
    format!(
        "> {CLIP}the model did not get {what}, because {}.",
        refused_because(fault)
    )
}

pub fn not_drawn(why: &str) -> String {
    warning(&format!("{NOT_DRAWN}: {why}"))
}

/// Whether a line of ours says that a drawing went wrong, and not just that there were too many.
pub fn tells_of_failed_drawing(line: &str) -> bool {
    line.contains(NOT_DRAWN) && !line.contains("(draw.max_pictures)")
}

pub fn not_edited(why: &str) -> String {
    not_drawn(why) + NOT_CHANGED
}

/// A 🎨 line.
pub fn note(text: &str) -> String {
    format!("> {NOTE}{}.", inert(text))
}

/// `left` names the pictures that found no slot.
pub fn no_room(workflow: &str, room: usize, left: &str) -> String {
    let takes = match room {
        0 => "no picture".into(),
        1 => "one picture".into(),
        _ => format!("{room} pictures"),
    };
    format!("the workflow {workflow} takes {takes}, so there is no room for {left}")
}

pub fn too_many_sources(most: usize, left: usize) -> String {
    format!("a picture can be made from {most} others at most, so there is no room for {left} more")
}

pub fn source_not_drawn(earlier: Option<usize>) -> String {
    let advice =
        earlier.map(|number| format!(". To edit the one before it, ask for picture {number}"));
    format!(
        "the last drawing failed, so its picture cannot be edited{}",
        advice.unwrap_or_default()
    )
}

pub fn output_lost(why: &str) -> String {
    format!("one of the workflow's outputs is missing: {why}")
}

pub fn not_saved(why: &std::io::Error) -> String {
    warning(&format!(
        "the picture could not be saved in pictures.dir ({}), so this copy is the only one. Save it yourself",
        why.kind()
    ))
}

pub fn no_reply(why: &str) -> String {
    warning(&format!("the model could not finish its answer: {why}"))
}

pub fn too_many_pictures(limit: usize) -> String {
    format!("one answer may have {limit} pictures at most (draw.max_pictures)")
}

pub fn no_such_picture(name: &str, count: usize) -> String {
    format!(
        "this conversation has no picture {:?}; give a number from 1 to {count}, or none for the latest",
        shorten(name, 40)
    )
}

/// What is wrong with a command, and how it goes. `sign` is the one that it was typed with.
pub fn usage(why: &str, sign: char) -> String {
    format!(
        "{why}. Write it like this: {sign}draw a red fox --size 832x1216 --seed 42, or see {sign}draw --help"
    )
}

/// Why a typed order cannot be drawn, and where to look.
pub fn see_help(why: &str, sign: char) -> String {
    format!("{why}. See {sign}draw --help")
}

pub const CUT_SHORT: &str =
    "the model ran out of tokens in the middle of its call. Raise the response length (max_tokens)";
pub const OUT_OF_TOKENS: &str = "the model ran out of tokens before it said anything. If it was about to draw, raise \
                                 the response length (max_tokens)";
pub const BAD_ARGUMENTS: &str = "the call's arguments are not a JSON object";
pub const NOTHING_TO_EDIT: &str = "there is no picture in this conversation to edit";
pub const SOURCE_GONE: &str = "the picture to edit is not stored here. Attach it";
pub const DEAD_LINK_SKIPPED: &str =
    "the latest link leads to no stored picture, so the picture before it is edited";
pub const MADE_UP_LINK: &str = "the model made up a link to a picture. No such picture was drawn";
pub const CALLS_FAILED: &str =
    "the server failed on a tool call twice, so the model answers without the drawing tool";
pub const TOO_MANY_ROUNDS: &str =
    "the model kept calling the drawing tool, so its answer was ended here";
pub const STREAM_CUT: &str = "the upstream's stream ended in the middle";
pub const COMMAND_BYPASSED: &str = "a drawing command cannot be part of a background response or of a conversation that the upstream keeps";
pub const BLIND_AND_STRUCTURED: &str =
    "this model cannot see images, and a structured answer has no room to say so";

pub const WAITING_FOR_GPU: &str = "Waiting for the GPU";
pub const WAITING_FOR_ANSWERS: &str = "Waiting for other answers to finish";
pub const WRITING_CALL: &str = "Writing the prompt";
pub const REPLYING_FIRST: &str = "Writing the reply, while the language model is loaded";
pub const UNLOADING: &str = "Unloading the language model";
pub const LOADING: &str = "Loading the language model";
pub const STARTING: &str = "Starting ComfyUI";
pub const DRAWING: &str = "Drawing";
pub const REVIEWING: &str = "Checking the picture";
pub const AS_TYPED: &str = "The model made no call, so the text is drawn as typed";

pub fn queued(ahead: usize) -> String {
    format!("In ComfyUI's queue, with {ahead} ahead")
}

pub fn step(step: u64, steps: u64) -> String {
    format!("Drawing, step {step}/{steps}")
}

pub fn retrying(attempt: usize) -> String {
    format!("Drawing it again, try {attempt}")
}
