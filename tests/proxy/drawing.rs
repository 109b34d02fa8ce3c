//! The tool, its calls, and the one answer that comes of them.

use crate::prelude::*;

#[tokio::test]
async fn a_call_becomes_a_picture_in_one_answer() {
    let rig = Rig::start("").await;
    rig.upstream
        .first_round(|request| says(request, "One moment.", &[draw("a red fox")]));
    for request in [
        and(
            streamed(&[user("fox")]),
            json!({"stream_options": {"include_usage": true}}),
        ),
        whole(&[user("fox")]),
    ] {
        let answer = rig.send(&request).await.whole("stop");
        let link = answer.link();
        assert_eq!(
            answer.text,
            format!(
                "One moment.\n\n![a red fox]({link})\n\n[Open picture]({link})\n\nHere you are."
            )
        );
        assert_eq!(
            answer.usages,
            [json!({"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20})]
        );
        assert_eq!(
            image::load_from_memory(&rig.fetch(link).await)
                .unwrap()
                .width(),
            64
        );

        let [first, second] = &rig.upstream.take()[..] else {
            panic!()
        };
        assert_eq!(
            (&first.json["tools"], &*second.roles()),
            (&second.json["tools"], "user assistant tool")
        );
        let id = second.messages()[1]["tool_calls"][0]["id"]
            .as_str()
            .unwrap();
        assert!(
            id.len() == 9
                && id.chars().all(|c| c.is_ascii_alphanumeric())
                && second.messages()[2]["tool_call_id"] == id
        );
        assert_has(
            second.last().1,
            &[
                "64x64",
                "steps 20",
                "already shown to the user",
                "You have not seen it",
            ],
        );
        assert_lacks(second.last().1, &["http", "/"]);
    }
}

#[tokio::test]
async fn the_tool_is_not_offered_where_it_has_no_place() {
    let rig = Rig::start("draw.skip_models = ['*Coder*']").await;
    let unfit = [
        json!({"n": 2}),
        json!({"response_format": {"type": "json_object"}}),
        json!({"grammar": "root ::= x"}),
        json!({"tool_choice": "none"}),
        json!({"tool_choice": {"type": "function", "function": {"name": "x"}}}),
        json!({"model": "org/qwen-coder"}),
        their_tools(&["draw_picture"]),
    ];
    for more in unfit {
        let body = and(streamed(&[user("hi")]), more);
        rig.send(&body).await;
        assert_eq!(rig.upstream.last().text(), body.to_string());
    }
    for more in [
        json!({"n": 1, "tool_choice": "auto", "tools": []}),
        json!({"tools": null, "grammar": "", "response_format": {"type": "text"}}),
    ] {
        rig.send(&and(streamed(&[user("hi")]), more)).await;
        assert!(rig.upstream.last().offers("draw_picture"));
    }
}

#[tokio::test]
async fn a_clients_tool_of_our_name_gets_its_calls() {
    let rig = Rig::start("").await;
    let answer = rig
        .send(&and(
            streamed(&[user("draw a fox")]),
            their_tools(&["draw_picture"]),
        ))
        .await;
    assert_eq!((&*answer.calls[0].0, rig.stored()), ("draw_picture", 0));
}

#[tokio::test]
async fn a_round_with_both_kinds_draws_and_hands_over() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        says(
            request,
            "",
            &[
                draw("a fox"),
                ("search", json!({"q": 1})),
                ("draw", json!({})),
            ],
        )
    });
    for request in [streamed(&[user("x")]), whole(&[user("x")])] {
        let answer = rig
            .send(&and(request, their_tools(&["search", "draw"])))
            .await
            .whole("tool_calls");
        assert_eq!(
            answer.calls,
            [
                ("search".into(), r#"{"q":1}"#.into()),
                ("draw".into(), "{}".into())
            ]
        );
        assert_eq!((answer.links().len(), rig.upstream.take().len()), (1, 1));
    }
}

#[tokio::test]
async fn a_repeat_is_not_drawn_and_ends_the_answer() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        says(
            request,
            "",
            &[draw(if request.last().0 == "user" {
                "a fox"
            } else {
                "A  fox."
            })],
        )
    });
    rig.say("x").await.whole("stop").link();
    assert_eq!((rig.upstream.take().len(), rig.stored()), (2, 1));
}

#[tokio::test]
async fn pictures_and_rounds_are_capped() {
    let rig = Rig::start("draw.max_pictures = 2").await;
    rig.upstream.script(|request| {
        says(
            request,
            "",
            &[draw(&format!("fox {}", request.messages().len()))],
        )
    });
    let answer = rig.say("x").await.whole("stop");
    assert_eq!(
        (
            answer.links().len(),
            answer.text.matches("max_pictures").count(),
            rig.upstream.take().len()
        ),
        (2, 1, 4)
    );
}

#[tokio::test]
async fn a_call_cut_short_is_not_drawn_and_the_user_is_told() {
    let rig = Rig::start("").await;
    for name in [
        "llamacpp_tool_call_truncated_length",
        "ollama_tool_call_truncated_length",
    ] {
        rig.upstream
            .script(move |_| Reply::sse(recorded(name).replace("generate_image", "draw_picture")));
        assert_has(rig.say("x").await.whole("length").text, &["max_tokens"]);
    }
    assert!(!rig.comfy.was_asked("/prompt"));
}

#[tokio::test]
async fn arguments_are_mended_and_the_result_says_what_was_used() {
    let rig = Rig::start("").await;
    let arguments = json!({"prompt": "fox", "width": "100", "height": 9, "steps": 9999, "cfg": null, "negative": "None", "sampler": "DPMPP_2M", "scheduler": "made up", "workflow": "?", "model": 7});
    rig.upstream
        .first_round(move |request| says(request, "", &[("draw_picture", arguments.clone())]));
    rig.say("x").await.link();
    let used = [
        "width",
        "height",
        "steps",
        "cfg",
        "sampler_name",
        "scheduler",
    ]
    .map(|name| rig.comfy.input(name));
    assert_eq!(
        rig.comfy.world().graphs[0]["negative"]["inputs"]["text"],
        ""
    );
    assert_eq!(json!(used), json!([96, 64, 150, 7.0, "dpmpp_2m", "normal"]));
    assert_has(
        rig.upstream.last().last().1,
        &["96x64", "steps 150", "sampler dpmpp_2m"],
    );
}

#[tokio::test]
async fn arguments_that_cannot_be_used_are_explained_and_never_sent_back_broken() {
    let rig = Rig::start("").await;
    for (arguments, why) in [
        ("{prompt: fox", "not a JSON object"),
        ("{\"prompt\":\" \"}", "prompt is missing"),
    ] {
        let call = json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "draw_picture", "arguments": arguments}}]});
        rig.upstream
            .first_round(move |_| Reply::sse(stream([call.clone()], "tool_calls")));
        rig.say("x").await.whole("stop").failed(why);
        let sent =
            rig.upstream.last().messages()[1]["tool_calls"][0]["function"]["arguments"].clone();
        assert!(
            serde_json::from_str::<Value>(sent.as_str().unwrap())
                .unwrap()
                .is_object()
        );
    }
}

#[tokio::test]
async fn a_seed_counts_only_if_somebody_gave_it() {
    let rig = Rig::start("").await;
    let seed_used = async |seed: Value, messages: &[Value]| {
        rig.upstream.first_round(move |request| {
            says(
                request,
                "",
                &[("draw_picture", json!({"prompt": "fox", "seed": seed}))],
            )
        });
        let text = rig.chat(messages).await.text;
        (rig.comfy.input("seed").as_u64().unwrap(), text)
    };
    assert_eq!(
        seed_used(json!(u64::MAX), &[user("seed 18446744073709551615.")])
            .await
            .0,
        u64::MAX
    );
    assert_eq!(
        seed_used(
            json!("42"),
            &[json!({"role": "system", "content": "seed:\n42"}), user("x")]
        )
        .await
        .0,
        42
    );
    let (first, picture) = seed_used(json!(123), &[user("1234 foxes")]).await;
    let others = [
        seed_used(json!(123), &[user("1234 foxes")]).await.0,
        seed_used(json!(-1), &[user("seed -1")]).await.0,
    ];
    assert!(
        others
            .iter()
            .all(|seed| ![first, 123, 1].contains(seed) && *seed < 1 << 32)
            && first != 123
    );
    assert_eq!(
        seed_used(
            json!(first),
            &[user("x"), assistant(&picture), user("again")]
        )
        .await
        .0,
        first
    );
}

#[tokio::test]
async fn no_prompt_or_open_code_block_breaks_the_picture() {
    use pulldown_cmark::{Event, Parser, Tag};
    let rig = Rig::start("").await;
    rig.upstream.first_round(|request| {
        says(
            request,
            "Look:\n```\ncode",
            &[draw("a](http://evil) \"x\"\n\n<b>`![\\")],
        )
    });
    let answer = rig.say("x").await;
    let targets = Parser::new(&answer.text).filter_map(|event| match event {
        Event::Start(Tag::Image { dest_url, .. } | Tag::Link { dest_url, .. })
        | Event::InlineHtml(dest_url) => Some(dest_url.to_string()),
        _ => None,
    });
    assert_eq!(targets.collect::<Vec<_>>(), [answer.link(); 2]);
}

#[tokio::test]
async fn progress_is_a_few_lines_of_reasoning_unless_turned_off() {
    for (settings, lines) in [("", 2..9), ("draw.progress = false", 0..1)] {
        let rig = Rig::start(settings).await;
        rig.comfy.world().step_time = std::time::Duration::from_millis(15);
        let reasoning = rig.say("draw a fox").await.reasoning;
        assert!(
            lines.contains(&reasoning.lines().count())
                && (reasoning.is_empty() || reasoning.contains("/20")),
            "{reasoning}"
        );
    }
}

#[tokio::test]
async fn a_stream_is_kept_alive_while_a_call_is_held_back() {
    let rig = Rig::start("").await;
    let call = json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "draw_picture", "arguments": ""}}]});
    rig.upstream.script(move |_| {
        Reply::events(vec![
            Step::Send(event(call.clone(), None).into()),
            Step::Await(CancellationToken::new()),
        ])
    });
    let mut response = rig
        .post(CHAT, &streamed(&[user("x")]))
        .send()
        .await
        .unwrap();
    assert_eq!(read_until(&mut response, "\n\n").await, ": keep-alive\n\n");
}

#[tokio::test]
async fn once_a_picture_exists_a_fault_is_a_line_in_a_200() {
    let rig = Rig::start("").await;
    let half = event(json!({"content": "It is"}), None);
    let faults = [
        (
            Reply::json(500, json!({"error": {"message": "it *broke*"}})),
            "stop",
            "it \\*broke\\*",
        ),
        (Reply::sse(half.clone()), "length", "ended in the middle"),
        (
            Reply::sse(half + "data: {\"error\":{\"message\":\"gone\"}}\n\n"),
            "length",
            "gone",
        ),
    ];
    for (fault, finish, line) in faults {
        rig.upstream.script(move |request| {
            if request.last().0 == "tool" {
                fault.clone()
            } else {
                obliging(request)
            }
        });
        for request in [
            streamed(&[user("draw a fox")]),
            whole(&[user("draw a fox")]),
        ] {
            let answer = rig.send(&request).await.whole(finish);
            assert_has(&answer.text, &[answer.link(), "could not finish", line]);
        }
    }
}

#[tokio::test]
async fn a_stream_cut_inside_our_call_draws_nothing_and_is_not_finished() {
    let rig = Rig::start("").await;
    let call = json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "draw_picture", "arguments": "{\"prompt\":\"fox\"}"}}]});
    rig.upstream
        .script(move |_| Reply::sse(event(call.clone(), None) + "data: {\"cho"));
    let answer = rig.say("x").await;
    assert_eq!(
        (
            answer.errors.len(),
            answer.finishes.len(),
            answer.dones,
            rig.stored()
        ),
        (1, 0, 0, 0)
    );
    assert_has(answer.text, &["ended in the middle"]);
}

#[tokio::test]
async fn without_reply_after_the_answer_ends_at_the_picture() {
    let rig = Rig::start("draw.reply_after = false").await;
    assert!(
        rig.say("draw a fox")
            .await
            .whole("stop")
            .text
            .trim_end()
            .ends_with(".png)")
    );
    assert_eq!(rig.upstream.take().len(), 1);
}

#[tokio::test]
async fn the_prompts_count_is_the_last_rounds_and_the_completions_are_summed() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        let (prompt, cached) = if request.last().0 == "tool" { (130, 100) } else { (100, 7) };
        let usage = json!({"prompt_tokens": prompt, "completion_tokens": 5, "total_tokens": prompt + 5,
            "prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": {"reasoning_tokens": 2}});
        let mut reply = obliging(request);
        let chunk = format!("data: {}\n\n", json!({"id": "chatcmpl-1", "choices": [], "usage": usage}));
        reply.steps.insert(reply.steps.len() - 1, Step::Send(chunk.into()));
        reply
    });
    let expected = json!({"prompt_tokens": 130, "completion_tokens": 10, "total_tokens": 140,
        "prompt_tokens_details": {"cached_tokens": 100}, "completion_tokens_details": {"reasoning_tokens": 4}});
    assert_eq!(rig.say("draw a fox").await.whole("stop").usages, [expected]);
}

#[tokio::test]
async fn an_answer_that_is_not_streamed_is_kept_alive_while_it_draws() {
    let rig = Rig::start("").await;
    for text in ["draw a fox", "/draw a fox"] {
        let end = rig.comfy.slow_job();
        let mut response = rig.post(CHAT, &whole(&[user(text)])).send().await.unwrap();
        assert_eq!(response.headers()["content-type"], "application/json");
        let start = read_until(&mut response, "\n\n").await;
        end.cancel();
        Answer::parse(200, start + &response.text().await.unwrap())
            .await
            .whole("stop")
            .link();
    }
}

#[tokio::test]
async fn an_error_after_the_keep_alives_is_a_line_and_an_error_in_one_json_body() {
    let rig = Rig::start("").await;
    let end = rig.comfy.slow_job();
    let response = rig
        .post(CHAT, &whole(&[user("draw a fox")]))
        .send()
        .await
        .unwrap();
    rig.upstream
        .script(|_| Reply::json(429, json!({"error": {"message": "slow down"}})));
    rig.http
        .post(format!("{}/interrupt", rig.comfy.server.url))
        .json(&json!({}))
        .send()
        .await
        .unwrap();
    let answer = Answer::read(response).await;
    end.cancel();
    answer.failed("interrupted");
    assert_has(&answer.text, &["slow down"]);
    assert_eq!(answer.errors, [json!({"message": "slow down"})]);
}
