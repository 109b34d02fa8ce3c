//! Reads why a server refused a request.
//!
//! The words only choose what is tried first and what the user is told. A refusal that has none of them is `Unknown`,
//! and is retried all the same.

use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageFault {
    Blind,
    /// The server gave no reason that we can read.
    NotAccepted,
    WrongRole,
    TooLarge,
    TooMany,
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// Nothing that we could leave out would help: a key, a rate limit, a filter, an unknown model, a crash.
    Final,
    ContextFull,
    Image(ImageFault),
    NoTools,
    /// Something about a tool, but not that there can be none.
    Tool,
    ToolChoice,
    History,
    Unknown,
}

/// Some servers quote the whole request in a refusal. One that long is read by its opening alone.
pub fn parse(body: &str) -> Option<Value> {
    if body.len() > 512 * 1024 {
        return None;
    }
    serde_json::from_str(body).ok()
}

/// The message in any of the servers' envelopes, or the body itself.
pub fn message(body: &str) -> String {
    fn inside(value: &Value) -> Option<String> {
        match value {
            Value::String(text) => Some(message(text)),
            Value::Array(items) => inside(items.first()?),
            // OpenRouter's own message is only "Provider returned error".
            _ => [&value["metadata"]["raw"], &value["error"], &value["message"], &value["detail"], &value["msg"]]
                .into_iter()
                .filter(|inner| !inner.is_null())
                .find_map(inside),
        }
    }
    let envelope = parse(body).filter(|value| value.is_object() || value.is_array());
    envelope.as_ref().and_then(inside).unwrap_or_else(|| body.trim().chars().take(2000).collect())
}

/// The status that an error inside a 200 gives for itself. Without one it counts as a plain refusal, and bare text as a
/// crash.
pub fn inner_status(body: &str) -> u16 {
    let Some(body) = parse(body) else { return 500 };
    let code = [&body["error"]["code"], &body["error"]["status"], &body["code"]].into_iter().find_map(Value::as_u64);
    code.and_then(|code| u16::try_from(code).ok()).filter(|code| (400..600).contains(code)).unwrap_or(400)
}

/// A refusal's words in lower case, with single spaces between and around them.
struct Words(String);

impl Words {
    fn new(text: &str) -> Self {
        let words: Vec<&str> = text.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
        Self(format!(" {} ", words.join(" ").to_lowercase()))
    }

    /// A refusal may quote a tool's name or the model's, and "llama-vision" is no word about images.
    fn of(body: &str, model: &str) -> Self {
        let envelope = parse(body).unwrap_or_default();
        let labels = ["code", "type"].map(|key| envelope["error"][key].as_str().unwrap_or_default());
        let text = format!("{} {}", message(body), labels.join(" "));
        let tools = ["draw_picture", "edit_picture", "generate_image", "edit_image"];
        let Self(words) = Self::new(&tools.iter().fold(text, |text, name| text.replace(name, "tool")));
        let Self(name) = Self::new(model);
        Self(if name.trim().contains(' ') { words.replace(&name, " ") } else { words })
    }

    /// Whether a word begins with one of the phrases, which `|` separates.
    fn any(&self, phrases: &str) -> bool {
        phrases.split('|').any(|phrase| self.0.contains(&format!(" {phrase}")))
    }
}

const NEVER_OURS: &str = "api key|unauthorized|unauthenticated|authentication|rate limit|too many \
                          requests|quota|credit|billing|safety|policy|policies|moderation|content \
                          filter|filtered|flagged|nsfw|prohibited|inappropriate|output modalit|model not \
                          found|unknown model|no such model|invalid model|not a valid model|no router";
const CONTEXT: &str = "context length|context size|context window|context limit|maximum context|n ctx|prompt is too \
                       long|prompt too long|input is too long|too many tokens|maximum model length|token \
                       limit|maximum number of tokens|max seq len";
/// Not "picture", which is our own schema's word, and may be quoted back.
const IMAGES: &str = "image|vision|visual|multimodal|multi modal|mmproj";
const TOOLS: &str = "tool|function";
const CANNOT: &str = "not support|unsupported|doesn t support|only support|not enabled|disabled|not a multimodal|not \
                      a vision|not multimodal|no endpoints|not available|not capable|text only|no vision|requires";

pub fn classify(status: u16, body: &str, model: &str) -> Cause {
    let words = Words::of(body, model);
    let is_crash = status >= 500;
    let no_model =
        words.any("model") && words.any("not found|does not exist") && !words.any(IMAGES) && !words.any(TOOLS);
    if !(is_crash || matches!(status, 400 | 404 | 413 | 415 | 422)) || words.any(NEVER_OURS) || no_model {
        Cause::Final
    } else if words.any(CONTEXT) {
        Cause::ContextFull
    } else if is_crash && words.any("out of memory|failed to start|exited") {
        Cause::Final
    } else if words.any("tool choice") && !words.any("auto tool choice") {
        Cause::ToolChoice
    } else if words.any("not support tool|not support function") {
        Cause::NoTools
    } else if let Some(fault) = image_fault(status, &words) {
        Cause::Image(fault)
    } else if words.any(
        "tool call id|tool call arguments|thought signature|reasoning content|alternate|jinja exception|after \
         role|role tool",
    ) {
        Cause::History
    } else if words.any(TOOLS) && words.any(CANNOT) && !words.any("schema|parameters|parallel") {
        Cause::NoTools
    } else if words.any("tool|function call") {
        Cause::Tool
    } else if is_crash {
        Cause::Final
    } else {
        Cause::Unknown
    }
}

fn image_fault(status: u16, words: &Words) -> Option<ImageFault> {
    if status == 413 {
        return Some(ImageFault::TooLarge);
    }
    if !words.any(IMAGES) {
        return words.any("invalid url value").then_some(ImageFault::Unreadable);
    }
    // The first that fits counts: "unsupported image format" is not "images are unsupported".
    let kinds = [
        ("at most 0 |unknown variant", ImageFault::Blind),
        (
            "for messages with role|assistant turn|assistant message|tool message|tool role|role tool",
            ImageFault::WrongRole,
        ),
        (
            "too many|at most|only one|only 1 |single image|one image|more than one|multiple images|number of \
             images|images per",
            ImageFault::TooMany,
        ),
        (
            "format|base64 encoded|decod|corrupt|failed to load|invalid image|unsupported image|identify|mime|media \
             type|download|fetch|webp|gif |too small|not a valid",
            ImageFault::Unreadable,
        ),
        ("too large|too big|exceed|dimension|resolution|pixels|mb ", ImageFault::TooLarge),
        ("detail|parameter|remote|animated", ImageFault::NotAccepted),
        (CANNOT, ImageFault::Blind),
    ];
    let fault = kinds.into_iter().find(|(phrases, _)| words.any(phrases)).map(|(_, fault)| fault);
    fault.or((status >= 500 && !words.any("image model")).then_some(ImageFault::NotAccepted))
}
