//! A command that is understood has a prompt, which is a part of what was sent.
#![no_main]

use drawthru::{
    chat::{
        command::{self, Typed},
        words::{self, Sender},
    },
    draw::recipe::loras,
};
use serde_json::json;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Typed::Order(order) = command::read(text) {
        assert!(!order.prompt.is_empty() || order.workflow.is_some());
        let _ = loras::take_tags(&order.prompt);
    }
    let body = json!({"messages": [{"role": "user", "content": text}]}).to_string();
    let request = drawthru_fuzz::parse(&drawthru_fuzz::DIALECTS[0], &body).unwrap();
    for sender in [Sender::SillyTavern, Sender::Other] {
        if let Some(command) = words::unanswered_command(&request, sender) {
            assert!(text.contains(&command.text));
        }
    }
    words::reword_image_command(text);
});
