//! Models that miss their server's parser, or call what is not there.

use crate::prelude::*;

const CALL: &str = "<function=draw_picture><parameter=prompt>a fox</parameter></function>";

/// `text` in deltas of three letters.
fn in_pieces(field: &str, text: &str) -> Vec<Value> {
    let letters: Vec<char> = text.chars().collect();
    letters
        .chunks(3)
        .map(|piece| json!({field: String::from_iter(piece)}))
        .collect()
}

#[tokio::test]
async fn a_call_in_the_text_is_drawn_and_the_words_around_it_stay() {
    let rig = Rig::start("").await;
    let text = format!("One moment.\n{CALL}\nThere.");
    rig.upstream
        .first_round(move |request| match request.json["stream"].as_bool() {
            Some(true) => Reply::sse(stream(in_pieces("content", &text), "stop")),
            _ => says(request, &text, &[]),
        });
    for request in [
        streamed(&[user("x")]),
        whole(&[user("x")]),
        streamed(&[user("/image a fox")]),
    ] {
        let answer = rig.send(&request).await.whole("stop");
        assert!(
            answer.text.starts_with("One moment.\n\nThere.\n\n![a fox]")
                && answer.links().len() == 1,
            "{}",
            answer.raw
        );
        let asked = rig.upstream.last().messages()[1].clone();
        assert_eq!(asked["content"], "One moment.\n\nThere.");
        assert_eq!(
            asked["tool_calls"][0]["function"]["arguments"],
            r#"{"prompt":"a fox"}"#
        );
    }
}

#[tokio::test]
async fn a_call_that_ends_the_reasoning_of_an_empty_answer_is_drawn() {
    let rig = Rig::start("").await;
    let thought = in_pieces("reasoning_content", &format!("I will draw. {CALL}\n"));
    let cases = [
        (thought.clone(), 1),
        (
            in_pieces("content", &format!("<think>I will draw. {CALL}</think>\n")),
            1,
        ),
        ([thought, in_pieces("content", "Or not.")].concat(), 0),
        (in_pieces("reasoning_content", &format!("{CALL} No.")), 0),
    ];
    for (deltas, pictures) in cases {
        rig.upstream
            .first_round(move |_| Reply::sse(stream(deltas.clone(), "stop")));
        assert_eq!(rig.say("x").await.whole("stop").links().len(), pictures);
    }
}

#[tokio::test]
async fn ordinary_text_is_held_for_a_token_and_arrives_unchanged() {
    let rig = Rig::start("").await;
    let quoted = stream(
        in_pieces(
            "content",
            &format!("Call it so: [a] {{b}} <c> draw\n```\n{CALL}\n```\n`{CALL}` edit"),
        ),
        "stop",
    );
    let sent = quoted.clone();
    rig.upstream.script(move |_| Reply::sse(sent.clone()));
    assert_eq!(rig.say("x").await.raw, quoted);

    let start = ["{\"na", "me\": \"search"]
        .map(|text| event(json!({"content": text}), None))
        .concat();
    rig.upstream.script(move |_| {
        Reply::events(vec![
            Step::Send(start.clone().into()),
            Step::Await(CancellationToken::new()),
        ])
    });
    read_until(
        &mut rig
            .post(CHAT, &streamed(&[user("x")]))
            .send()
            .await
            .unwrap(),
        "search",
    )
    .await;
}

#[tokio::test]
async fn a_client_that_sent_no_tools_is_never_handed_a_call() {
    let rig = Rig::start("").await;
    rig.upstream
        .first_round(|request| says(request, "", &[("web_search", json!({"q": "fox"}))]));
    for request in [streamed(&[user("x")]), whole(&[user("x")])] {
        let answer = rig.send(&request).await.whole("stop");
        assert_eq!(
            (answer.calls.len(), &*answer.text),
            (0, "That did not work.")
        );
        assert_has(
            rig.upstream.last().last().1,
            &["no tool named \"web_search\"", "draw_picture"],
        );
    }
}

#[tokio::test]
async fn a_picture_is_never_written_inside_open_thinking() {
    let rig = Rig::start("").await;
    rig.upstream
        .first_round(|request| says(request, "<think>I will draw.", &[draw("a fox")]));
    let answer = rig.say("x").await;
    assert!(
        answer
            .text
            .starts_with("<think>I will draw.\n</think>\n\n![a fox]"),
        "{}",
        answer.text
    );
    let first_sent = rig.upstream.last().messages()[1].clone();
    rig.upstream.script(obliging);
    rig.chat(&[user("x"), assistant(&answer.text), user("y")])
        .await;
    assert_eq!(rig.upstream.last().messages()[1], first_sent);

    let answer = rig
        .chat(&[user("/draw a fox"), assistant("<think>\n")])
        .await;
    assert!(
        answer.text.starts_with("</think>\n\n![a fox]"),
        "{}",
        answer.text
    );
}

#[tokio::test]
async fn one_500_for_a_garbled_call_does_not_cost_the_tool_and_two_are_told_of() {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    let rig = Rig::start("").await;
    let garbled = || {
        Reply::json(
            500,
            json!({"error": {"message": "error parsing tool call: raw='{\"prompt\":\"an image\"}]'"}}),
        )
    };
    let attempts = AtomicUsize::new(0);
    rig.upstream.script(move |request| {
        if attempts.fetch_add(1, SeqCst) == 0 {
            garbled()
        } else {
            obliging(request)
        }
    });
    let answer = rig.say("draw a fox").await.whole("stop");
    assert!(answer.links().len() == 1 && !answer.text.contains('⚠'));

    rig.upstream.script(move |request| {
        if request.offers("draw_picture") {
            garbled()
        } else {
            obliging(request)
        }
    });
    assert_has(
        rig.say("draw a fox").await.whole("stop").text,
        &["without the drawing tool", "stand-in"],
    );
    rig.upstream.script(obliging);
    rig.say("draw a fox").await.link();
}

#[tokio::test]
async fn a_link_to_our_pictures_that_the_model_made_up_gets_a_warning() {
    let rig = Rig::start("").await;
    let real = rig.say("/draw a fox").await.link().to_owned();
    let invented = rig.url(&format!("/drawthru/pictures/{}.png", "7".repeat(32)));
    let cases = [
        (format!("Here: ![fox]({invented})"), true),
        (
            format!("See {}.", rig.url("/drawthru/pictures/fox.png")),
            true,
        ),
        (format!("Again: ![fox]({real})"), false),
        (format!("Links look like `{invented}`."), false),
    ];
    for (text, is_told) in cases {
        let said = text.clone();
        rig.upstream
            .script(move |request| says(request, &said, &[]));
        for request in [streamed(&[user("x")]), whole(&[user("x")])] {
            let answer = rig.send(&request).await.whole("stop");
            assert!(
                answer.text.starts_with(&text) && answer.text.contains("made up a link") == is_told,
                "{}",
                answer.text
            );
        }
    }
}
