//! Seeded properties of the parsers, with no server.

use bytes::Bytes;
use drawthru::{
    chat::{
        answer::Answer,
        compose::Conversation,
        ladder::{Images, Plan},
        markup,
        relay::{Mode, Relay, Round},
    },
    openai::request::ChatRequest,
    upstream::refusal::ImageFault,
    wire::sse::Framer,
};
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use crate::prelude::{assistant, json, stream, user};

/// What the client gets of a stream that arrives cut at `cuts`.
fn relayed(body: &[u8], cuts: &[Index]) -> (Bytes, Round) {
    let mut ends: Vec<usize> = cuts.iter().map(|cut| cut.index(body.len() + 1)).chain([0, body.len()]).collect();
    ends.sort_unstable();
    let (mut framer, mut answer, mut relay) =
        (Framer::default(), Answer::new(true, true, "m"), Relay::new(Mode::Live, &["draw_picture"], None));
    for mut chunk in ends.windows(2).map(|pair| &body[pair[0]..pair[1]]) {
        while let Some(event) = framer.next(&mut chunk).unwrap() {
            relay.event(&event, &mut answer).unwrap();
        }
    }
    relay.event(&framer.take_rest(), &mut answer).unwrap();
    let round = relay.end(false, &mut answer);
    (answer.take(), round)
}

fn delta() -> impl Strategy<Value = serde_json::Value> {
    prop_oneof![
        "(<tool_call>|<|\n|\\PC){0,6}".prop_map(|text| json!({"content": text})),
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
        let bytes = Bytes::from(body.clone());
        let conversation = Conversation { tools: vec!["7".into()], ..Conversation::new(ChatRequest::parse(&bytes).unwrap()) };
        let plan = Plan { tools: true, forced: false, replay: true, shown: false, images: Images::All, fault: ImageFault::Blind };
        prop_assert_eq!(conversation.compose(plan).concat(), format!("{},\"tools\":[7]}}", body.strip_suffix('}').unwrap()).into_bytes());
    }
}

/// At these sizes anything worse than linear would not end.
#[test]
fn megabytes_of_awkward_text_are_scanned_to_the_end() {
    let rising: String = (1..2000).map(|length| "`".repeat(length) + " ").collect();
    for awkward in ["![", "`", "` ``", "](", "![a](", "<img ", ";base64,", "[a](b)", "![\n"]
        .map(|unit| unit.repeat(1 << 19))
        .into_iter()
        .chain([rising])
    {
        let text = format!("x ![ {awkward}\n\n![a](b)");
        assert_eq!(markup::scan(&text).last().unwrap().1, markup::Mark::Image { alt: "a" });
    }
}
