//! What the model is told.

use super::shorten;
use crate::upstream::refusal::ImageFault;

/// What there is to say of a drawing.
#[derive(Default)]
pub struct Drawn<'a> {
    pub names: Vec<String>,
    /// What was really used.
    pub settings: String,
    /// Where that is not what was asked for. What follows a semicolon is advice for a person.
    pub deviations: Vec<&'a str>,
    pub verdicts: &'a [String],
    /// Why each of the other outputs is missing.
    pub lost: &'a [String],
}

/// A tool result.
pub fn drawn(
    Drawn {
        names,
        settings,
        deviations,
        verdicts,
        lost,
    }: &Drawn,
) -> String {
    let deviations: String = deviations
        .iter()
        .map(|text| format!(" Note: {}.", text.split(';').next().unwrap_or_default()))
        .collect();
    let what = match &names[..] {
        [name] => format!("Done: the picture (named {name}) is"),
        _ => format!(
            "Done: {} pictures (named {}) are",
            names.len(),
            names.join(", ")
        ),
    };
    let review = if verdicts.is_empty() {
        String::new()
    } else {
        format!(" Review: {}.", verdicts.join("; "))
    };
    let lost = match lost {
        [] => String::new(),
        [why, ..] => format!(
            " Other outputs that are missing, as the user has been told: {} ({why}).",
            lost.len()
        ),
    };
    format!(
        "{what} already shown to the user. Settings: {settings}.{deviations}{review}{lost} You have not seen it, so do not describe \
         details or write a link. Do not call the tool again. Reply with one short sentence that names what you drew."
    )
}

/// The tool result of a drawing that failed.
pub fn not_drawn(why: &str) -> String {
    format!(
        "Nothing was drawn: {why}. The user has been shown this error. Do not say that there is a picture."
    )
}

pub const DO_NOT_RESTART: &str =
    "Someone stopped it on purpose: do not start it again unless the user asks.";
pub const REPEAT: &str =
    "Not drawn: you have already made this call in this answer. Answer in text now.";

/// The result of a call that nobody can answer.
pub fn no_such_tool(name: &str, ours: &[&str]) -> String {
    format!(
        "There is no tool named {:?}, so nothing was done. The only tools are: {}. Answer in text if none of them fits.",
        shorten(name, 80),
        ours.join(", ")
    )
}

/// Stands for `/image`, before its text.
pub const DRAW_THIS: &str = "Call draw_picture to draw this: ";

/// Stands for the prompt of somebody else's picture.
pub const UNKNOWN_PROMPT: &str = "a picture";

/// Strict servers want an assistant turn after a tool result, also where the answer ended at the picture.
pub const AFTER_PICTURE: &str = "Here it is.";
/// Stands for an answer that held nothing but our own notes.
pub const NO_ANSWER: &str = "[No answer was given, and nothing was drawn.]";

/// Stands for a picture of ours whose call cannot be replayed.
pub fn picture_was_here(description: &str) -> String {
    format!(
        "[A picture was drawn and shown to the user here{}. It is not part of this message.]",
        about(description)
    )
}

/// Stands for an image of which we know no more than its alt text.
pub fn image_was_here(alt: &str) -> String {
    format!(
        "[An image stood here{}. It is not part of this message, and you have not seen it.]",
        about(alt)
    )
}

fn about(text: &str) -> String {
    let text = shorten(text, 200).replace(['[', ']'], " ");
    if text.is_empty() || text.contains(";base64,") || text.contains(crate::pictures::PATH) {
        String::new()
    } else {
        format!(": {text}")
    }
}

/// This answer's own calls, for a server that will not take them back as calls.
pub fn results_as_text(results: &[&str]) -> String {
    format!("[From the drawing tool: {}]", results.join(" "))
}
pub const CALLING: &str = "I am using the drawing tool.";

pub const PICTURE_ATTACHED: &str =
    "[The last picture that you drew is attached. The user did not send it.]";

/// Goes into each message that has lost images.
pub fn images_removed(count: usize, fault: ImageFault) -> String {
    let (what, them) = if count == 1 {
        ("An image was".into(), "it")
    } else {
        (format!("{count} images were"), "them")
    };
    let why = match fault {
        ImageFault::Blind => "you cannot see images",
        other => super::user::refused_because(other),
    };
    format!(
        "[{what} removed from this message, because {why}. You have not seen {them}: say so, and do not guess at the \
         content.]"
    )
}

pub const REVIEW: &str = "You check a picture that was just drawn. Almost every picture should be kept. Answer RETRY \
                          only if the main subject is missing, the picture is mangled or mere noise, or it shows the \
                          wrong thing. Style, taste and small flaws are no reason. If in doubt, keep. Begin your \
                          answer with KEEP or RETRY, then give one short reason.";

pub fn review_request(instructions: &str, prompt: &str) -> String {
    format!("{instructions}\n\nThe request was: {prompt}")
}

/// The reviewer's verdicts, for the tool result.
pub fn kept(attempt: usize, reason: &str) -> String {
    format!("try {attempt} was kept{}", because(reason))
}

pub fn rejected(attempt: usize, reason: &str) -> String {
    format!("try {attempt} was rejected{}", because(reason))
}

fn because(reason: &str) -> String {
    if reason.is_empty() {
        String::new()
    } else {
        format!(" ({})", shorten(reason, 160))
    }
}

pub const NO_VERDICT: &str = "the reviewer gave no clear verdict";

pub fn last_try_kept(attempt: usize) -> String {
    format!("try {attempt}, the last allowed, was kept unchecked")
}

pub fn retry_failed(why: &str) -> String {
    format!("it is shown all the same, because the next try failed: {why}")
}
