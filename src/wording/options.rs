//! The options of `/draw` and of `drawthru draw`.

pub struct Help {
    pub name: &'static str,
    /// An example of its value.
    pub value: &'static str,
    pub text: &'static str,
}

const fn help(name: &'static str, value: &'static str, text: &'static str) -> Help {
    Help { name, value, text }
}

/// Those that both have.
pub const SHARED: [Help; 14] = [
    help("workflow", "NAME", "The workflow that draws it"),
    help("size", "832x1216", "The width and the height, in pixels"),
    help("width", "832", "The width alone"),
    help("height", "1216", "The height alone"),
    help(
        "seed",
        "42",
        "The same seed and settings give the same picture again",
    ),
    help("style", "NAME", "One of your styles, or none"),
    help(
        "lora",
        "NAME:0.8",
        "Loads a LoRA at this strength. Repeat it for several",
    ),
    help(
        "negative",
        "TEXT",
        "What to leave out, beside the workflow's own negative",
    ),
    help("model", "NAME", "The checkpoint, or a part of its name"),
    help("steps", "20", "More steps are finer and slower"),
    help("cfg", "7", "How strictly the prompt is followed"),
    help(
        "denoise",
        "0.6",
        "How much of a source picture is repainted, up to 1",
    ),
    help("sampler", "NAME", "One of ComfyUI's samplers"),
    help("scheduler", "NAME", "One of ComfyUI's schedulers"),
];

/// The command line takes files in place of these.
pub const IN_CHATS: [Help; 2] = [
    help(
        "picture",
        "2",
        "Starts from this picture: its number in the chat, last, or its link. Repeat it for several",
    ),
    help(
        "mask",
        "3",
        "Repaints only what is transparent or white in this picture",
    ),
];

/// Those that may be given more than once.
pub const REPEATABLE: [&str; 3] = ["lora", "picture", "image"];

pub fn names<'n>() -> impl Iterator<Item = &'n str> {
    SHARED.iter().chain(&IN_CHATS).map(|option| option.name)
}
