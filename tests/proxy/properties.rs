//! Seeded properties of the parsers, with no server.

use std::sync::Arc;

use bytes::Bytes;
use drawthru::{
    api::{Dialect, Framing, Request, calls::Toolbox, completions::Completions},
    chat::{
        answer::Answer,
        conversation::Conversation,
        gate::{Gate, Mode, Round},
        markup::{self, Mark, Scope},
        recovery::{Past, Plan, Tools},
        relay::Relay,
        side_requests::SideRequests,
        words::Sender,
    },
    draw::Tool,
};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use crate::prelude::{assistant, json, stream, user};

fn request(dialect: Arc<dyn Dialect>, body: &str) -> Request {
    Request::parse(dialect, body.to_owned().into(), None).unwrap()
}

fn relayed(body: &[u8], cuts: &[Index]) -> (Bytes, Round) {
    let request = request(Arc::new(Completions), r#"{"messages":[{}]}"#);
    let (mut answer, round) = relayed_for(&request, body, cuts);
    (answer.take(), round)
}

/// What the client gets of a stream that arrives cut at `cuts`.
fn relayed_for(request: &Request, body: &[u8], cuts: &[Index]) -> (Answer, Round) {
    let mut ends: Vec<usize> = cuts
        .iter()
        .map(|cut| cut.index(body.len() + 1))
        .chain([0, body.len()])
        .collect();
    ends.sort_unstable();
    let mut answer = Answer::new(request, Framing::Stream, String::new());
    let toolbox = Toolbox {
        ours: vec!["draw_picture"],
        ..Toolbox::default()
    };
    let mut relay = Relay::new(
        &*request.dialect,
        Gate::new(Mode::Live, &toolbox, String::new()),
    );
    for chunk in ends.windows(2).map(|pair| &body[pair[0]..pair[1]]) {
        relay.push(chunk, &mut answer).unwrap();
    }
    relay.push_end(&mut answer).unwrap();
    let round = relay.finish(&mut answer);
    (answer, round)
}

fn delta() -> impl Strategy<Value = serde_json::Value> {
    prop_oneof![
        "(<tool_call>|<|\\{|call:|draw|`|\n|\\PC){0,6}".prop_map(|text| json!({"content": text})),
        "\\PC{0,6}".prop_map(|text| json!({"reasoning_content": text, "unknown": [1.5]})),
        (0..3, "|draw|draw_|search", "\\PC{0,4}").prop_map(|(index, name, text)| json!({"tool_calls": [{"index": index, "function": {"name": name, "arguments": text}}]})),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_stream_without_our_call_is_unchanged_wherever_it_is_cut_or_ends(
        deltas in vec(delta(), 0..8), end in "\n\n|\r\n\r\n|\r\r|\n\n: ping\n\n", cuts in vec(any::<Index>(), 0..20), length: Index,
    ) {
        let body = stream(deltas, "stop").replace("\n\n", &end).into_bytes();
        prop_assert_eq!(&relayed(&body, &cuts).0, &body);
        let cut_off = &body[..length.index(body.len())];
        prop_assert_eq!(&relayed(cut_off, &cuts).0, cut_off);
    }

    #[test]
    fn our_call_is_assembled_and_hidden_however_it_is_cut(pieces in vec("[a-zé🦊 ]{0,5}", 1..6), split in 0..12usize, cuts in vec(any::<Index>(), 0..20)) {
        let (start, rest) = "draw_picture".split_at(split);
        let names = [start, rest].map(|name| json!({"name": name}));
        let arguments = ["{\"prompt\":\"".to_owned()].into_iter().chain(pieces.clone()).chain(["\"}".to_owned()]).map(|text| json!({"arguments": text}));
        let fragments = names.into_iter().chain(arguments).map(|function| json!({"tool_calls": [{"index": 0, "function": function}]}));
        let (sent, round) = relayed(stream([json!({"content": "Hi"})].into_iter().chain(fragments), "tool_calls").as_bytes(), &cuts);
        prop_assert_eq!(&round.ours[0].arguments, &json!({"prompt": pieces.concat()}).to_string());
        let sent = String::from_utf8(sent.into()).unwrap();
        prop_assert!(sent.contains("Hi") && !sent.contains("tool_calls") && !sent.contains("[DONE]"));
    }

    #[test]
    fn a_request_with_no_image_gains_the_tool_and_nothing_else(texts in vec("[^!;i]{0,30}", 1..5), pretty: bool) {
        let body = json!({"x": [0.5, {"content": []}], "messages": texts.iter().flat_map(|text| [assistant(text), user(text)]).collect::<Vec<_>>()});
        let body = if pretty { format!("{body:#}") } else { body.to_string() };
        let mut conversation = Conversation::read(request(Arc::new(Completions), &body), &SideRequests::new(&[]), Sender::Other).unwrap();
        conversation.offer(&[Tool { name: "draw_picture", schema: "7".into() }]);
        let plan = Plan { tools: Tools::Offered, past: Past::Calls, ..Plan::BARE };
        prop_assert_eq!(conversation.compose(plan, &[]).concat(), format!("{},\"tools\":[7]}}", body.strip_suffix('}').unwrap()).into_bytes());
    }
}

/// At these sizes anything worse than linear would not end.
#[test]
fn megabytes_of_awkward_text_are_scanned_to_the_end() {
    let rising: String = (1..2000).map(|length| "`".repeat(length) + " ").collect();
    for awkward in [
        "![",
        "`",
        "` ``",
        "](",
        "![a](",
        "<img ",
        ";base64,",
        "[a](b)",
        "![\n",
        "://",
        "data:image;base64,A\n",
    ]
    .map(|unit| unit.repeat(1 << 19))
    .into_iter()
    .chain([rising])
    {
        let text = format!("x ![ {awkward}\n\n![a](data:image)");
        assert!(matches!(
            markup::scan(&text, Scope::Prose).last().unwrap().1,
            Mark::ImageData { .. }
        ));
    }
}
