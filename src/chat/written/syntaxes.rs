//! How each family of models writes a call, as its chat template has it. A server that misses one leaves it in the
//! text, with its special tokens or without them. White space may stand before any step.

/// One step of a syntax.
pub(super) enum Step {
    Is(&'static str),
    OneOf(&'static [&'static str]),
    /// These steps, or nothing.
    Maybe(&'static [Step]),
    /// The name of a tool of ours.
    Name,
    /// The id that the model gave its call.
    Id,
    Arguments(Form),
}

pub(super) enum Form {
    /// A JSON object, or a string that holds one.
    Json,
    /// Each argument between tags: before its key, after its key, before its value, and after its value.
    Tagged([&'static str; 4]),
    /// A list of keys and values, as in a function call or a record.
    Listed {
        open: &'static str,
        assign: &'static str,
        close: &'static str,
    },
}

use Step::{Arguments, Id, Is, Maybe, Name, OneOf};

const JSON: Step = Arguments(Form::Json);
const PYTHON: Step = Arguments(Form::Listed {
    open: "(",
    assign: "=",
    close: ")",
});
const OPEN_TAG: Step = Maybe(&[Is("<tool_call>")]);
const CLOSE_TAG: Step = Maybe(&[Is("</tool_call>")]);
const JSON_OPENER: Step = Maybe(&[OneOf(&["<tool_call>", "[TOOL_CALLS]", "<|python_tag|>"])]);
const ARGUMENTS_KEY: Step = OneOf(&["\"arguments\"", "\"parameters\""]);
const NAMESPACE: Step = Maybe(&[Is("functions.")]);
/// Each call in a list is read by itself, with the bracket or the comma beside it.
const LIST_START: Step = Maybe(&[Is("[")]);
const LIST_END: Step = Maybe(&[OneOf(&[",", "]"])]);

/// The marks that strings stand between in a [`Form::Listed`], beside ordinary quotes.
pub(super) const STRING_MARKS: [&str; 2] = ["<|\"|>", "<escape>"];

#[rustfmt::skip]
pub(super) const SYNTAXES: &[&[Step]] = &[
    // Qwen 2.5 and 3, Mistral Nemo, Llama 3: {"name": "draw_picture", "arguments": {"prompt": "a fox"}}
    &[
        JSON_OPENER, LIST_START, Is("{"),
        Maybe(&[Is("\"type\""), Is(":"), Is("\"function\""), Is(",")]),
        Is("\"name\""), Is(":"), Is("\""), NAMESPACE, Name, Is("\""), Is(","), ARGUMENTS_KEY, Is(":"), JSON,
        Maybe(&[Is(","), Is("\"id\""), Is(":"), Is("\""), Id, Is("\"")]),
        Is("}"), LIST_END, CLOSE_TAG,
    ],
    // The same with its keys in the order of the alphabet.
    &[
        JSON_OPENER, LIST_START, Is("{"), Is("\"arguments\""), Is(":"), JSON, Is(","),
        Is("\"name\""), Is(":"), Is("\""), NAMESPACE, Name, Is("\""), Is("}"), LIST_END, CLOSE_TAG,
    ],
    // Qwen3-Coder, Qwen 3.5: <function=draw_picture><parameter=prompt>a fox</parameter></function>
    &[
        OPEN_TAG, Is("<function="), NAMESPACE, Name, Is(">"),
        Arguments(Form::Tagged(["<parameter=", ">", "", "</parameter>"])), Maybe(&[Is("</function>")]), CLOSE_TAG,
    ],
    // Llama 3.1 and 4: <function=draw_picture>{"prompt": "a fox"}</function>
    &[OPEN_TAG, Is("<function="), NAMESPACE, Name, Is(">"), JSON, Maybe(&[Is("</function>")]), CLOSE_TAG],
    // Llama 3.2 and 4: [draw_picture(prompt="a fox")]
    &[Maybe(&[Is("<|python_tag|>")]), LIST_START, Name, PYTHON, LIST_END],
    // GLM: <tool_call>draw_picture<arg_key>prompt</arg_key><arg_value>a fox</arg_value></tool_call>
    &[OPEN_TAG, Name, Arguments(Form::Tagged(["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"])), CLOSE_TAG],
    // Gemma 4, FunctionGemma: <|tool_call>call:draw_picture{prompt:<|"|>a fox<|"|>}<tool_call|>
    &[
        Maybe(&[OneOf(&["<|tool_call>", "<start_function_call>"])]), Is("call:"), Name,
        Arguments(Form::Listed { open: "{", assign: ":", close: "}" }),
        Maybe(&[OneOf(&["<tool_call|>", "<end_function_call>"])]),
    ],
    // Gemma 3, which has no tokens for calls. This fence is the call's own, and not one that quotes it.
    &[Is("```tool_code"), Maybe(&[Is("print(")]), Name, PYTHON, Maybe(&[Is(")")]), Is("```")],
    // Mistral Small 3.2, Devstral, Ministral: [TOOL_CALLS]draw_picture[ARGS]{"prompt": "a fox"}
    &[
        Maybe(&[OneOf(&["[TOOL_CALLS]", "<tool_call>"])]), Name,
        Maybe(&[Is("[CALL_ID]"), Id]), Maybe(&[Is("[ARGS]")]), JSON, CLOSE_TAG,
    ],
];

/// Whether a call could begin with this byte, apart from the names of the tools.
pub(super) fn may_open(byte: u8) -> bool {
    matches!(byte, b'<' | b'[' | b'{' | b'`' | b'c')
}
