//! A command that is understood has a prompt, which is a part of what was sent.
#![no_main]

use drawthru::{
    api::completions::Request,
    chat::{
        command,
        words::{self, Sender},
    },
};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(arguments) = command::parse_draw(text) {
        assert!(!arguments["prompt"].as_str().unwrap().is_empty());
    }
    let body = json!({"messages": [{"role": "user", "content": text}]}).to_string();
    let request = Request::parse(body.into()).unwrap();
    for sender in [Sender::SillyTavern, Sender::Other] {
        if let Some((_, typed)) = words::unanswered_command(&request, sender) {
            assert!(text.contains(&typed));
        }
    }
    words::reword_image_command(text);
});
