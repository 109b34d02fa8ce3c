//! Seeded properties of the parsers, with no server.

use std::sync::Arc;

use bytes::Bytes;
use drawthru::{
    api::{
        Dialect, Finish, Framing, PictureToolRunner, Request, calls::Toolbox,
        completions::Completions, ollama::Ollama, responses::Responses,
    },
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

use crate::{
    prelude::{Value, assistant, json, stream, user},
    response_reader::Response,
    support::apis,
};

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

fn delta() -> impl Strategy<Value = Value> {
    prop_oneof![
        "(<tool_call>|<|\\{|call:|draw|`|\n|\\PC){0,6}".prop_map(|text| json!({"content": text})),
        "\\PC{0,6}".prop_map(|text| json!({"reasoning_content": text, "unknown": [1.5]})),
        (0..3, "|draw|draw_|search", "\\PC{0,4}").prop_map(|(index, name, text)| json!({"tool_calls": [{"index": index, "function": {"name": name, "arguments": text}}]})),
    ]
}

fn responses() -> Arc<dyn Dialect> {
    Arc::new(Responses::new(PictureToolRunner::Us))
}

const TEXT: &str = "(<tool_call>|<|\\{|draw| |`|\n|\\PC){1,8}";

fn item() -> impl Strategy<Value = Value> {
    prop_oneof![
        TEXT.prop_map(|text| apis::message(&text)),
        "\\PC{1,6}".prop_map(|text| apis::reasoning(&text)),
        "draw|search".prop_map(|name| apis::function_call(&name, &json!({"a": 1}))),
    ]
}

fn ollama_message() -> impl Strategy<Value = Value> {
    prop_oneof![
        TEXT.prop_map(|text| json!({"content": text})),
        "\\PC{0,6}".prop_map(|text| json!({"content": "", "thinking": text})),
        "draw|search".prop_map(
            |name| json!({"tool_calls": [{"function": {"name": name, "arguments": {}}}]})
        ),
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
    fn the_other_apis_streams_are_unchanged_too(
        items in vec(item(), 0..5), messages in vec(ollama_message(), 0..8), cuts in vec(any::<Index>(), 0..20), length: Index,
    ) {
        let lines = messages.into_iter().map(apis::line).chain([apis::last_line(json!({}))]).collect();
        let streams = [(responses(), apis::response_frames(&items).concat()), (Arc::new(Ollama), lines)];
        for (dialect, body) in streams {
            let request = request(dialect, r#"{"messages":[{}],"input":"Hi"}"#);
            for sent in [body.as_bytes(), &body.as_bytes()[..length.index(body.len())]] {
                prop_assert_eq!(&relayed_for(&request, sent, &cuts).0.take(), sent);
            }
        }
    }

    #[test]
    fn a_response_is_whole_wherever_our_call_stands(mut items in vec(item(), 0..5), place: Index, cuts in vec(any::<Index>(), 0..20)) {
        let others = items.clone();
        items.insert(place.index(items.len() + 1), apis::function_call("draw_picture", &json!({"prompt": "a"})));
        let request = request(responses(), r#"{"input":"Hi"}"#);
        let (answer, round) = relayed_for(&request, apis::response_frames(&items).concat().as_bytes(), &cuts);
        prop_assert_eq!(&round.ours[0].arguments, r#"{"prompt":"a"}"#);
        let response = Response::parse(String::from_utf8(answer.end(Ok(Finish::Stop)).into()).unwrap());
        prop_assert_eq!(response.text(), round.text);
        let is_kept = |item: &&Value| item["type"] != "message";
        prop_assert!(response.output().iter().filter(is_kept).eq(others.iter().filter(is_kept)));
    }

    #[test]
    fn our_call_is_hidden_among_ollamas_lines(mut messages in vec(ollama_message(), 0..8), place: Index, cuts in vec(any::<Index>(), 0..20)) {
        let theirs = messages.iter().filter(|message| message.get("tool_calls").is_some()).count();
        let call = json!({"tool_calls": [{"function": {"name": "draw_picture", "arguments": {"prompt": "a"}}}]});
        messages.insert(place.index(messages.len() + 1), call);
        let body: String = messages.into_iter().map(apis::line).chain([apis::last_line(json!({}))]).collect();
        let (answer, round) = relayed_for(&request(Arc::new(Ollama), r#"{"messages":[{}]}"#), body.as_bytes(), &cuts);
        let sent = String::from_utf8(answer.end(Ok(Finish::Stop)).into()).unwrap();
        prop_assert_eq!((round.ours.len(), sent.matches("tool_calls").count(), sent.matches(r#""done":true"#).count()), (1, theirs, 1));
        let said = |line| serde_json::from_str::<Value>(line).unwrap()["message"]["content"].as_str().unwrap_or_default().to_owned();
        prop_assert_eq!(sent.lines().map(said).collect::<String>(), round.text);
    }

    #[test]
    fn a_request_with_no_image_gains_the_tool_and_nothing_else(texts in vec("[^!;i]{0,30}", 1..5), pretty: bool) {
        let body = json!({"x": [0.5, {"content": []}], "messages": texts.iter().flat_map(|text| [assistant(text), user(text)]).collect::<Vec<_>>()});
        let body = if pretty { format!("{body:#}") } else { body.to_string() };
        let as_items = body.replace("messages", "input").replace(r#""role""#, r#""type":"message","role""#);
        let schema = r#"{"function":{}}"#;
        let flat = r#"{"type":"function","strict":false}"#;
        for (dialect, body, tool) in [(responses(), &as_items, flat), (Arc::new(Completions), &body, schema), (Arc::new(Ollama), &body, schema)] {
            let mut conversation = Conversation::read(request(dialect, body), &SideRequests::new(&[]), Sender::Other).unwrap();
            conversation.offer(&[Tool { name: "draw_picture", schema: schema.into() }]);
            let plan = Plan { tools: Tools::Offered, past: Past::Calls, ..Plan::BARE };
            let expected = format!("{},\"tools\":[{tool}]}}", body.strip_suffix('}').unwrap());
            prop_assert_eq!(conversation.compose(plan, &[]).concat(), expected.into_bytes());
        }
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
