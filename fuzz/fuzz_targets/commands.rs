//! A command that is understood has a prompt.
#![no_main]

use drawthru::{
    chat::command::{self, Command},
    openai::request::ChatRequest,
};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(arguments) = command::parse_draw(text) {
        assert!(!arguments["prompt"].as_str().unwrap().is_empty());
    }
    let body = json!({"messages": [{"role": "user", "content": text}]}).to_string().into();
    if let Some(Command::Image(prompt)) = Command::of(&ChatRequest::parse(&body).unwrap()) {
        assert!(!prompt.is_empty());
    }
});
