//! A request that was JSON is still JSON under every plan, in any dialect. The input is tried as a request, and as a turn's text.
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
use drawthru_fuzz::{DIALECTS, parse};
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
        vec![&answer, &prompt],
        vec![&prompt, &answer],
        vec![&prompt],
    ];
    let bodies = chats.map(|turns| json!({"messages": turns, "input": turns}).to_string());
    let bodies = bodies.iter().map(String::as_str).chain([text]);
    let requests =
        bodies.flat_map(|body| DIALECTS.iter().filter_map(|dialect| parse(dialect, body)));
    for request in requests {
        let Ok(mut conversation) = Conversation::read(request, &SIDE_REQUESTS, Sender::Other)
        else {
            continue;
        };
        conversation.offer(&[Tool {
            name: "draw_picture",
            schema: r#"{"function":{}}"#.into(),
        }]);
        for images in [Images::All, Images::UserTurns, Images::Newest, Images::None] {
            let plan = Plan {
                tools: Tools::Forced,
                past: Past::Calls,
                images,
                ..Plan::BARE
            };
            serde_json::from_slice::<&RawValue>(&conversation.compose(plan, &[]).concat()).unwrap();
            serde_json::from_slice::<&RawValue>(&conversation.compose_warm_up(plan, &[]).concat())
                .unwrap();
        }
    }
});
