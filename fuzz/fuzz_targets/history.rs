//! A request that was JSON is still JSON under every plan. The input is tried as a request, and as a turn's text.
#![no_main]

use bytes::Bytes;
use drawthru::{
    chat::{
        compose::Conversation,
        ladder::{Images, Plan},
        markup,
    },
    openai::request::ChatRequest,
    upstream::refusal::ImageFault,
};
use serde_json::{json, value::RawValue};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let marks = markup::scan(text);
    assert!(marks.windows(2).all(|pair| pair[0].0.end <= pair[1].0.start));
    assert!(marks.iter().all(|(range, _)| text.get(range.clone()).is_some()));
    let picture = format!("{text}{}![a](b)", markup::gap_after(text));
    assert_eq!(markup::scan(&picture).last().unwrap().0.end, picture.len(), "a picture after this text would be code");

    let turns = ["assistant", "user"].map(|role| json!({"role": role, "content": text, "reasoning_content": text}));
    for body in [text.to_owned(), json!({"messages": turns}).to_string()].map(Bytes::from) {
        let Ok(request) = ChatRequest::parse(&body) else { continue };
        let tools = request.has_room_for_tools();
        let conversation = Conversation { tools: vec!["{}".into()], ..Conversation::new(request) };
        for images in [Images::All, Images::UserTurns, Images::Newest, Images::None] {
            let plan = Plan { tools, forced: tools, replay: tools, shown: false, images, fault: ImageFault::Blind };
            serde_json::from_slice::<&RawValue>(&conversation.compose(plan).concat()).unwrap();
        }
    }
});
