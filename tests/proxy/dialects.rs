//! Each server's way of streaming a call, and what each wants sent back.

use crate::prelude::*;

fn calls(fragments: Value) -> Vec<Value> {
    fragments
        .as_array()
        .unwrap()
        .iter()
        .map(|fragment| json!({"tool_calls": [fragment]}))
        .collect()
}

fn function(name: &str, prompt: &str) -> Value {
    json!({"name": name, "arguments": json!({"prompt": prompt}).to_string()})
}

/// The names of the calls that the client was handed.
fn called(answer: &Answer) -> Vec<&str> {
    answer.calls.iter().map(|(name, _)| name.as_str()).collect()
}

/// Asserts that the stream draws exactly these prompts.
async fn draws(body: String, prompts: &[&str]) -> Request {
    let rig = Rig::start("").await;
    rig.upstream.first_round(move |_| Reply::sse(body.clone()));
    let answer = rig.say_with_tools("x").await;
    let alts: Vec<&str> = answer
        .text
        .split("![")
        .skip(1)
        .map(|rest| rest.split(']').next().unwrap())
        .collect();
    assert_eq!(
        (&*alts, answer.calls.len(), answer.dones, &*answer.finishes),
        (prompts, 0, 1, &["stop".to_owned()][..]),
        "{}",
        answer.raw
    );
    assert_lacks(&answer.raw, &["draw_picture", "tool_call"]);
    let second = rig.upstream.last();
    assert_eq!(
        second.roles(),
        format!("user assistant{}", " tool".repeat(prompts.len()))
    );
    second
}

macro_rules! dialects {
    ($($name:ident: $body:expr => $prompts:expr;)*) => {$(
        #[tokio::test]
        async fn $name() {
            draws($body, &$prompts).await;
        }
    )*};
}

const D: &str = "draw_picture";

/// A stream with each of these fragments of calls in a delta of its own.
fn calling(fragments: Value) -> String {
    stream(calls(fragments), "tool_calls")
}

fn fox_call() -> Vec<Value> {
    calls(json!([{"index": 0, "id": "a", "function": function(D, "fox")}]))
}

dialects! {
    llama_cpp_in_fragments: recorded("llamacpp_tool_call").replace("generate_image", D) => ["What to draw"];
    ollama_whole_in_one_delta: recorded("ollama_parallel_tool_calls").replace("generate_image", D) => ["a dog", "a bird"];
    no_index: calling(json!([{"id": "a", "function": function(D, "fox")}, {"id": "b", "function": function(D, "owl")}])) => ["fox", "owl"];
    no_index_and_an_empty_id: calling(json!([{"id": "", "function": function(D, "fox")}, {"id": "", "function": function(D, "owl")}])) => ["fox", "owl"];
    index_0_for_every_call: calling(json!([{"index": 0, "id": "a", "function": function(D, "fox")}, {"index": 0, "id": "b", "function": function(D, "owl")}])) => ["fox", "owl"];
    arguments_as_an_object: calling(json!([{"index": 0, "function": {"name": D, "arguments": {"prompt": "fox"}}}])) => ["fox"];
    arguments_encoded_twice: calling(json!([{"index": 0, "function": {"name": D, "arguments": json!("{\"prompt\":\"fox\"}").to_string()}}])) => ["fox"];
    name_in_every_delta: calling(json!([{"index": 0, "function": {"name": D, "arguments": "{\"prompt\":"}}, {"index": 0, "function": {"name": D, "arguments": "\"fox\"}"}}])) => ["fox"];
    name_late: calling(json!([{"index": 0, "id": "a", "function": function("", "fox")}, {"index": 0, "function": {"name": D}}])) => ["fox"];
    name_in_pieces: calling(json!([{"index": 0, "function": {"name": "draw"}}, {"index": 0, "function": {"name": "_pic"}}, {"index": 0, "function": function("ture", "fox")}])) => ["fox"];
    two_objects_under_one_index: calling(json!([{"index": 0, "function": function(D, "fox")}, {"index": 0, "function": function("", "owl")}])) => ["fox", "owl"];
    a_stray_name_after_the_arguments: calling(json!([{"index": 0, "id": "a", "function": function(D, "fox")}, {"index": 0, "id": "a", "function": {"name": "_2"}}])) => ["fox"];
    an_empty_object_first: calling(json!([{"index": 0, "function": {"name": D, "arguments": "{}"}}, {"index": 0, "function": function("", "fox")}])) => ["fox"];
    an_emoji_split_between_deltas: calling(json!([{"index": 0, "function": {"name": D, "arguments": "{\"prompt\":\"HIGH"}}, {"index": 0, "function": {"arguments": "LOW\"}"}}]))
        .replace("HIGH", "\\ud83e").replace("LOW", "\\udd8a") => ["🦊"];
    finish_stop_with_calls: stream(fox_call(), "stop") => ["fox"];
    empty_choices_and_a_choice_without_delta: format!("data: {{\"id\":\"\",\"choices\":[]}}\n\ndata: {{\"choices\":[{{\"index\":0}}]}}\n\n{}", stream(fox_call(), "tool_calls")) => ["fox"];
    comments_and_crlf: stream(fox_call(), "tool_calls").replace("\n\n", "\r\n\r\n: ping\r\n\r\n") => ["fox"];
    no_done_after_the_finish: stream(fox_call(), "tool_calls").replace("data: [DONE]\n\n", "") => ["fox"];
    no_finish_before_done: event(fox_call().remove(0), None) + "data: [DONE]" => ["fox"];
    a_namespace_before_the_name: calling(json!([{"index": 0, "function": {"name": "functions."}}, {"index": 0, "function": function(D, "fox")}])) => ["fox"];
    a_marker_after_the_name: calling(json!([{"index": 0, "function": function("draw_picture<|channel|>commentary", "fox")}])) => ["fox"];
    leaked_as_text: stream(["\n<tool", "_call>[{\"name\": \"draw_picture\", ", "\"arguments\": {\"prompt\": \"fox\"}}]</tool_call>"].map(|text| json!({"content": text})), "stop") => ["fox"];
}

#[tokio::test]
async fn what_only_looks_like_our_call_arrives_byte_for_byte() {
    let rig = Rig::start("").await;
    let texts = |pieces: [&str; 2]| stream(pieces.map(|text| json!({"content": text})), "stop");
    let longer_name = calling(
        json!([{"index": 0, "function": {"name": D}}, {"index": 0, "function": function("_2", "fox")}]),
    );
    for body in [
        longer_name,
        texts(["<", "think>"]),
        texts(["<tool_call>", r#"{"name":"search","arguments":{}}"#]),
        texts(["<tool_call>", "draw_picture is a tool"]),
    ] {
        let sent = body.clone();
        rig.upstream.script(move |_| Reply::sse(sent.clone()));
        assert_eq!(rig.say_with_tools("x").await.raw, body);
    }
}

#[tokio::test]
async fn reasoning_goes_back_under_the_name_that_it_came_with() {
    for (field, other) in [
        ("reasoning_content", "reasoning"),
        ("reasoning", "reasoning_content"),
    ] {
        let thoughts = ["Let me ", "draw."].map(|text| json!({field: text}));
        let asked = draws(
            stream(thoughts.into_iter().chain(fox_call()), "tool_calls"),
            &["fox"],
        )
        .await
        .messages()[1]
            .clone();
        assert_eq!(
            (&asked[field], asked.get(other)),
            (&json!("Let me draw."), None)
        );
    }
}

#[tokio::test]
async fn geminis_signature_goes_back_also_from_a_delta_of_its_own() {
    let extra = json!({"google": {"thought_signature": "c2ln"}});
    let body =
        calling(json!([{"id": "a", "function": function(D, "fox")}, {"extra_content": extra}]));
    assert_eq!(
        draws(body, &["fox"]).await.messages()[1]["tool_calls"][0]["extra_content"],
        extra
    );
}

#[tokio::test]
async fn openrouters_reasoning_details_are_joined_and_follow_the_calls_new_id() {
    let details = [
        json!({"type": "reasoning.text", "index": 0, "text": "Let me ", "signature": ""}),
        json!({"type": "reasoning.text", "index": 0, "text": "draw.", "signature": "c2ln"}),
        json!({"type": "reasoning.encrypted", "index": 0, "id": "a", "data": "x"}),
    ];
    let deltas = details
        .map(|detail| json!({"reasoning_details": [detail]}))
        .into_iter()
        .chain(fox_call());
    let asked = draws(stream(deltas, "tool_calls"), &["fox"])
        .await
        .messages()[1]
        .clone();
    let joined =
        json!({"type": "reasoning.text", "index": 0, "text": "Let me draw.", "signature": "c2ln"});
    assert_eq!(
        asked["reasoning_details"],
        json!([joined, {"type": "reasoning.encrypted", "index": 0, "id": asked["tool_calls"][0]["id"], "data": "x"}])
    );
}

#[tokio::test]
async fn ollamas_role_in_every_delta_and_a_new_id_each_round_do_not_reach_the_client() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        let name = if request.last().0 == "tool" {
            "ollama_reasoning"
        } else {
            "ollama_parallel_tool_calls"
        };
        Reply::sse(recorded(name).replace("generate_image", D))
    });
    // The recording of the second round ends where its max_tokens did.
    assert_eq!(rig.say("x").await.whole("length").links().len(), 2);
}

#[tokio::test]
async fn the_clients_calls_are_told_apart_with_no_index_and_no_id() {
    let rig = Rig::start("").await;
    let calls = [
        (D, "fox"),
        ("weather", "a"),
        ("weather", "b"),
        ("time", "c"),
    ]
    .map(|(name, prompt)| json!({"id": "", "function": function(name, prompt)}));
    rig.upstream
        .script(move |_| Reply::sse(calling(json!(calls))));
    let answer = rig.say_with_tools("x").await.whole("tool_calls");
    assert_eq!(called(&answer), ["weather", "weather", "time"]);
}

#[tokio::test]
async fn a_leaked_call_that_was_cut_short_is_explained() {
    let rig = Rig::start("").await;
    rig.upstream.script(|_| {
        Reply::sse(stream(
            [json!({"content": "<tool_call>{\"name\":\"draw_picture\",\"argu"})],
            "length",
        ))
    });
    rig.say("x").await.whole("length").failed("max_tokens");
}

#[tokio::test]
async fn the_clients_calls_are_numbered_in_order_though_the_first_is_named_last() {
    let rig = Rig::start("").await;
    let late = [(0, D), (1, ""), (2, "time"), (1, "weather")]
        .map(|(index, name)| json!({"index": index, "function": function(name, "x")}));
    rig.upstream
        .script(move |_| Reply::sse(calling(json!(late))));
    let answer = rig.say_with_tools("x").await.whole("tool_calls");
    assert_eq!(called(&answer), ["weather", "time"]);
}
