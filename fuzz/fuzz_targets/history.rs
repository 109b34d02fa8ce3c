//! A request that was JSON is still JSON under every plan. The input is tried as a request, and as a turn's text.
#![no_main]

use std::sync::LazyLock;

use drawthru::{
    chat::{
        conversation::Conversation,
        markup::{self, Scope},
        recovery::{Images, Past, Plan, Tools},
        side_requests::SideRequests,
        words::Sender,
    },
    draw::Tool,
};
use serde_json::{json, value::RawValue};

static SIDE_REQUESTS: LazyLock<SideRequests> = LazyLock::new(|| SideRequests::new(&[]));

libfuzzer_sys::fuzz_target!(|text: &str| {
    for marks in [Scope::Prose, Scope::Everything].map(|scope| markup::scan(text, scope)) {
        assert!(
            marks
                .windows(2)
                .all(|pair| pair[0].0.end <= pair[1].0.start)
        );
        assert!(
            marks
                .iter()
                .all(|(range, _)| text.get(range.clone()).is_some())
        );
    }
    let link = "[Open picture](/drawthru/pictures/0123456789abcdef0123456789abcdef.png)";
    let picture = format!("{text}{}{link}", markup::gap_after(text));
    assert_eq!(
        markup::scan(&picture, Scope::Prose).last().unwrap().0.end,
        picture.len(),
        "our picture is missed"
    );

    let [answer, prompt] = ["assistant", "user"]
        .map(|role| json!({"role": role, "content": text, "reasoning_content": text}));
    let chats = [
        json!({"messages": [answer, prompt]}),
        json!({"messages": [prompt, answer]}),
        json!({"messages": [prompt]}),
    ];
    for body in chats
        .map(|chat| chat.to_string())
        .into_iter()
        .chain([text.to_owned()])
    {
        let Ok(mut conversation) = Conversation::read(body.into(), &SIDE_REQUESTS, Sender::Other)
        else {
            continue;
        };
        conversation.offer(&[Tool {
            name: "draw_picture",
            schema: "{}".into(),
        }]);
        for images in [Images::All, Images::UserTurns, Images::Newest, Images::None] {
            let plan = Plan {
                tools: Tools::Forced,
                past: Past::Calls,
                images,
                ..Plan::BARE
            };
            serde_json::from_slice::<&RawValue>(&conversation.compose(plan, &[]).concat()).unwrap();
        }
    }
});
