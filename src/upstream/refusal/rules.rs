//! What servers' refusals say, and what each means. The first rule that fits counts.

use super::{Cause, ImageFault};

/// Phrases in lower case, with one space for whatever stands between two words. One of them must be there.
type AnyOf = &'static [&'static str];

pub(super) enum Statuses {
    Any,
    /// 500 and above.
    Crash,
    Only(u16),
}

pub(super) struct Rule {
    pub cause: Cause,
    pub statuses: Statuses,
    /// The refusal must hold a phrase from each of these.
    pub has: &'static [AnyOf],
    /// It must hold no phrase from any of these.
    pub lacks: &'static [AnyOf],
    /// A refusal that this rule, and no earlier one, fits. A test holds it to that.
    #[cfg_attr(not(test), expect(dead_code))]
    pub example: (u16, &'static str),
}

const ANY: Rule = Rule {
    cause: Cause::Unknown,
    statuses: Statuses::Any,
    has: &[],
    lacks: &[],
    example: (0, ""),
};
const CRASH: Rule = Rule {
    statuses: Statuses::Crash,
    ..ANY
};

/// Not "picture", which is our own schema's word, and may be quoted back.
const IMAGES: AnyOf = &[
    "image*",
    "vision",
    "visual",
    "multimodal",
    "multi modal",
    "mmproj",
];
const TOOLS: AnyOf = &["tool", "tools", "function", "functions"];
const TOOL_CALLS: AnyOf = &["tool", "tools", "function call*"];
const CANNOT: AnyOf = &[
    "not support*",
    "unsupported",
    "doesn t support",
    "only support*",
    "not enabled",
    "disabled",
    "not a multimodal",
    "not a vision",
    "not multimodal",
    "no endpoints",
    "not available",
    "not capable",
    "text only",
    "no vision",
    "requires",
];

pub(super) const RULES: &[Rule] = &[
    // First, since such an error quotes what the model wrote, which may hold any word.
    Rule {
        cause: Cause::CallFailed,
        has: &[&[
            "error parsing tool call*",
            "failed to parse input at pos",
            "failed to parse json",
            "failed to parse xml",
            "xml syntax error",
            "produced output that does not match",
        ]],
        example: (
            500,
            r#"error parsing tool call: raw='{"prompt":"a safety pin"}]'"#,
        ),
        ..CRASH
    },
    Rule {
        cause: Cause::Final,
        has: &[&[
            "api key*",
            "unauthorized",
            "unauthenticated",
            "authentication",
            "rate limit*",
            "too many requests",
            "quota*",
            "credit*",
            "billing",
            "safety",
            "policy",
            "policies",
            "moderation",
            "content filter*",
            "filtered",
            "flagged",
            "nsfw",
            "prohibited",
            "inappropriate",
            "output modalit*",
            "model not found",
            "unknown model",
            "no such model",
            "invalid model",
            "not a valid model",
            "no router",
        ]],
        example: (400, "Your image was rejected by our safety system"),
        ..ANY
    },
    Rule {
        cause: Cause::Final,
        has: &[&["model", "models"], &["not found", "does not exist"]],
        lacks: &[IMAGES, TOOLS],
        example: (404, "The model `x` does not exist"),
        ..ANY
    },
    Rule {
        cause: Cause::ContextFull,
        has: &[&[
            "context length",
            "context size",
            "context window",
            "context limit",
            "maximum context",
            "n ctx",
            "prompt is too long",
            "prompt too long",
            "input is too long",
            "too many tokens",
            "maximum model length",
            "token limit",
            "maximum number of tokens",
            "max seq len",
        ]],
        example: (400, "the request exceeds the available context size"),
        ..ANY
    },
    Rule {
        cause: Cause::Final,
        has: &[&["out of memory", "failed to start", "exited"]],
        example: (500, "out of memory while encoding the image"),
        ..CRASH
    },
    Rule {
        cause: Cause::ToolChoice,
        has: &[&["tool choice"]],
        lacks: &[&["auto tool choice"]],
        example: (400, "this model does not support tool_choice"),
        ..ANY
    },
    // Before the rules for images, since the model's name may have "vision" in it.
    Rule {
        cause: Cause::NoTools,
        has: &[&[
            "not support tools",
            "not support tool use",
            "not support tool calling",
            "not support functions",
            "not support function calling",
        ]],
        example: (400, "llama3.2-vision:latest does not support tools"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::TooLarge),
        statuses: Statuses::Only(413),
        example: (413, ""),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::Unreadable),
        has: &[&["invalid url value"]],
        example: (500, "Invalid url value"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::Blind),
        has: &[IMAGES, &["at most 0", "unknown variant"]],
        example: (400, "At most 0 image(s) may be provided"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::WrongRole),
        has: &[
            IMAGES,
            &[
                "for messages with role",
                "assistant turn*",
                "assistant message*",
                "tool message*",
                "tool role",
                "role tool",
            ],
        ],
        example: (
            400,
            "Image URLs are only allowed for messages with role 'user'",
        ),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::TooMany),
        has: &[
            IMAGES,
            &[
                "too many",
                "at most",
                "only one",
                "only 1",
                "single image",
                "one image",
                "more than one",
                "multiple images",
                "number of images",
                "images per",
            ],
        ],
        example: (400, "At most 5 image(s) may be provided"),
        ..ANY
    },
    // "Unsupported image format" is not "images are unsupported".
    Rule {
        cause: Cause::Image(ImageFault::Unreadable),
        has: &[
            IMAGES,
            &[
                "format*",
                "base64 encoded",
                "decod*",
                "corrupt*",
                "failed to load",
                "invalid image",
                "unsupported image",
                "identify",
                "mime*",
                "media type",
                "download*",
                "fetch*",
                "webp",
                "gif",
                "too small",
                "not a valid",
            ],
        ],
        example: (400, "Unsupported image format"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::TooLarge),
        has: &[
            IMAGES,
            &[
                "too large",
                "too big",
                "exceed*",
                "dimension*",
                "resolution",
                "pixels",
                "mb",
            ],
        ],
        example: (400, "image exceeds 5 MB maximum"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::NotAccepted),
        has: &[IMAGES, &["detail", "parameter*", "remote", "animated"]],
        example: (400, "image detail \"original\" is not supported"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::Blind),
        has: &[IMAGES, CANNOT],
        example: (500, "image input is not supported"),
        ..ANY
    },
    Rule {
        cause: Cause::Image(ImageFault::NotAccepted),
        has: &[IMAGES],
        lacks: &[&["image model*"]],
        example: (500, "failed to process image"),
        ..CRASH
    },
    Rule {
        cause: Cause::History,
        has: &[&[
            "tool call id*",
            "tool call arguments",
            "thought signature",
            "reasoning content",
            "alternate",
            "jinja exception",
            "after role",
            "role tool",
        ]],
        example: (500, "Jinja Exception: roles must alternate"),
        ..ANY
    },
    Rule {
        cause: Cause::NoTools,
        has: &[TOOLS, CANNOT],
        lacks: &[&["schema*", "parameters", "parallel", "strict", "role"]],
        example: (500, "tools param requires --jinja flag"),
        ..ANY
    },
    Rule {
        cause: Cause::CallFailed,
        has: &[TOOL_CALLS],
        example: (500, "invalid tool call in the output"),
        ..CRASH
    },
    Rule {
        cause: Cause::Tool,
        has: &[TOOL_CALLS],
        example: (400, "tools[0] has an invalid schema"),
        ..ANY
    },
    Rule {
        cause: Cause::Final,
        example: (500, "internal error"),
        ..CRASH
    },
];
