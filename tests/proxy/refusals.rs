//! Models that cannot see or cannot call, on servers that each refuse in their own way.

use crate::prelude::*;

const PHOTO: &str = "data:image/png;base64,AAAA";
const BLIND: &str = r#"{"error":{"code":500,"message":"image input is not supported"}}"#;

fn refuse_when(rig: &Rig, status: u16, body: &str, refuses: fn(&Request) -> bool) {
    let refusal = Reply::json(status, body);
    rig.upstream.script(move |request| {
        if refuses(request) {
            refusal.clone()
        } else {
            says(request, "Fine.", &[])
        }
    });
}

fn has_images(request: &Request) -> bool {
    !request.images().is_empty()
}

fn two_photos() -> [Value; 3] {
    [
        with_image("a", PHOTO),
        assistant("b"),
        with_image("c", "data:image/png;base64,NEWEST"),
    ]
}

/// Has a server refuse as `kind` says, and asserts the right outcome. `model` keeps what is learnt apart.
async fn assert_outcome(rig: &Rig, model: &str, kind: &str, status: u16, body: &str) {
    let ask = async |messages: &[Value], refuses| {
        refuse_when(rig, status, body, refuses);
        let answer = rig
            .send(&and(streamed(messages), json!({"model": model})))
            .await;
        let attempts = rig.upstream.take();
        assert!(attempts.len() <= 4, "{body}");
        (answer, attempts)
    };
    let reason = match kind {
        "image_unsupported" => "cannot see",
        "image_too_large" => "too large",
        "too_many_images" => "too many",
        "image_corrupt_or_bad_format" => "unreadable",
        "image_on_wrong_role" => "only from the user",
        _ => "",
    };
    if !reason.is_empty() {
        let (answer, attempts) = ask(&two_photos(), has_images).await;
        let last = attempts.last().unwrap();
        assert!(
            answer.text.starts_with("> 📎")
                && answer.text.contains(reason)
                && last.offers("draw_picture"),
            "{body}: {}",
            answer.raw
        );
        assert!([0, 2].iter().all(|&turn| {
            last.messages()[turn]["content"]
                .as_str()
                .unwrap()
                .contains("You have not seen it")
        }));
        assert_eq!(answer.whole("stop").text.matches('📎').count(), 1);
        return;
    }
    let drawn = [
        user("a"),
        assistant(&rig.say("/draw a fox").await.text),
        with_image("c", PHOTO),
    ];
    match kind {
        "tools_unsupported" | "context_overflow" | "history_rejected" => {
            let refuses: fn(&Request) -> bool = match kind {
                "history_rejected" => |request| request.text().contains("tool_calls"),
                _ => |request| request.text().contains("draw_picture"),
            };
            let (answer, attempts) = ask(&drawn, refuses).await;
            assert!(
                answer.text == "Fine." && attempts.last().unwrap().images().contains(&PHOTO),
                "{body}: {}",
                answer.raw
            );
        }
        "tool_choice_unsupported" => {
            let (answer, attempts) = ask(&[user("/image a fox")], |request| {
                request.json.get("tool_choice").is_some()
            })
            .await;
            let [_, unforced] = &attempts[..] else {
                panic!("{body}: {} attempts", attempts.len())
            };
            assert!(
                answer.links().len() == 1 && unforced.offers("draw_picture"),
                "{body}: {}",
                answer.raw
            );
            assert!(
                ask(&[user("hi")], |_| false).await.1[0].offers("draw_picture"),
                "{body}"
            );
        }
        _ => {
            let (answer, attempts) = ask(&drawn, |_| true).await;
            assert_eq!((answer.status, &*answer.raw), (status, body));
            assert!(kind == "other" || attempts.len() == 1, "{body}");
        }
    }
    if kind == "context_overflow" {
        assert!(
            ask(&drawn, |_| true)
                .await
                .1
                .iter()
                .all(|attempt| attempt.images().contains(&PHOTO)),
            "{body}"
        );
    }
}

#[tokio::test]
async fn each_known_refusal_has_its_right_outcome() {
    let rig = Rig::start("").await;
    for (number, line) in include_str!("../fixtures/refusals.jsonl")
        .lines()
        .enumerate()
    {
        let row: Value = serde_json::from_str(line).unwrap();
        let status = row["status"].as_u64().unwrap_or(400) as u16;
        assert_outcome(
            &rig,
            &number.to_string(),
            row["kind"].as_str().unwrap(),
            status,
            row["body"].as_str().unwrap(),
        )
        .await;
    }
}

#[tokio::test]
async fn made_up_wordings_have_the_right_outcome_too() {
    let rig = Rig::start("").await;
    let rows = [
        ("image_unsupported", 400, "Ungültige Anfrage"),
        ("image_unsupported", 415, ""),
        (
            "image_unsupported",
            500,
            "this checkpoint has no vision encoder",
        ),
        (
            "image_unsupported",
            400,
            r#"[{"error":{"message":"Image input modality is not enabled for models/gemma"}}]"#,
        ),
        (
            "image_too_large",
            400,
            r#"{"error":{"message":"Provider returned error","metadata":{"raw":"{\"error\":\"image dimensions exceed 8000 pixels\"}"}}}"#,
        ),
        ("tools_unsupported", 422, "Extra inputs are not permitted"),
        (
            "tools_unsupported",
            404,
            "No endpoints found that support tool use. Try disabling \"draw_picture\".",
        ),
        (
            "tool_choice_unsupported",
            400,
            "this model does not support tool_choice",
        ),
        (
            "content_policy",
            400,
            "Your image was rejected by our safety system",
        ),
        ("bad_key", 400, "API key not valid"),
        ("rate_limit", 429, "too many images per minute"),
        ("crash", 500, "internal error"),
        ("crash", 500, "CUDA out of memory while encoding the image"),
    ];
    for (number, (kind, status, body)) in rows.into_iter().enumerate() {
        assert_outcome(&rig, &number.to_string(), kind, status, body).await;
    }
    assert_outcome(
        &rig,
        "llama-3.2-vision",
        "model_not_found",
        404,
        "The model `llama-3.2-vision` does not exist",
    )
    .await;
    assert_outcome(
        &rig,
        "smol-tools",
        "crash",
        500,
        "smol-tools is not available",
    )
    .await;
}

#[tokio::test]
async fn the_newest_image_is_tried_alone_first() {
    let rig = Rig::start("").await;
    refuse_when(&rig, 400, "At most 1 image(s) may be provided", |request| {
        request.images().len() > 1
    });
    assert_has(
        rig.send(&whole(&two_photos())).await.whole("stop").text,
        &["did not get 1 image", "It got the newest", "Fine."],
    );
    assert_eq!(
        rig.upstream.last().images(),
        ["data:image/png;base64,NEWEST"]
    );
}

#[tokio::test]
async fn a_screenshot_in_a_tool_turn_goes_before_the_users_photo() {
    let rig = Rig::start("").await;
    refuse_when(
        &rig,
        400,
        "Image URLs are only allowed for messages with role 'user'",
        |request| request.text().contains("SHOT"),
    );
    rig.chat(&[
        with_image("a", PHOTO),
        and(with_image("b", "data:SHOT"), json!({"role": "tool"})),
    ])
    .await
    .whole("stop");
    assert_eq!(rig.upstream.last().images(), [PHOTO]);
}

#[tokio::test]
async fn a_blind_model_is_remembered_and_the_user_is_told_once() {
    let rig = Rig::start("").await;
    refuse_when(&rig, 500, BLIND, |request| {
        has_images(request) && request.json["model"] == "m"
    });
    let mut history = vec![with_image("what is it?", PHOTO)];
    history.extend([assistant(&rig.chat(&history).await.text), user("well?")]);
    assert_eq!(rig.upstream.take().len(), 2);

    assert_eq!(rig.chat(&history).await.text, "Fine.");
    let [only] = &rig.upstream.take()[..] else {
        panic!()
    };
    assert_has(only.text(), &["You have not seen it"]);
    assert_eq!(only.messages()[1], assistant("Fine."));

    rig.send(&and(streamed(&history), json!({"model": "other"})))
        .await;
    assert_eq!(rig.upstream.last().images(), [PHOTO]);
    history.extend([assistant("Fine."), with_image("and this?", PHOTO)]);
    assert_has(rig.chat(&history).await.text, &["📎"]);
}

#[tokio::test]
async fn a_model_that_can_neither_see_nor_call_still_answers() {
    let rig = Rig::start("").await;
    for (model, tools, images) in [
        ("clear", "m does not support tools", BLIND),
        ("vague", "no", "no"),
    ] {
        rig.upstream.script(move |request| {
            match (request.offers("draw_picture"), has_images(request)) {
                (true, _) => Reply::json(400, tools),
                (_, true) => Reply::json(400, images),
                _ => says(request, "Fine.", &[]),
            }
        });
        assert_has(
            rig.send(&and(streamed(&two_photos()), json!({"model": model})))
                .await
                .text,
            &["📎", "Fine."],
        );
    }
    rig.upstream.take();
    rig.send(&and(streamed(&two_photos()), json!({"model": "clear"})))
        .await;
    assert_eq!(rig.upstream.take().len(), 1);
}

#[tokio::test]
async fn a_refusal_of_the_clients_own_tools_is_the_clients() {
    let rig = Rig::start("").await;
    refuse_when(&rig, 400, "m does not support tools", |request| {
        request.offers("search")
    });
    let answer = rig
        .send(&and(streamed(&[user("x")]), their_tools(&["search"])))
        .await;
    assert_eq!(
        (answer.status, &*answer.raw),
        (400, "m does not support tools")
    );
}

#[tokio::test]
async fn the_first_error_is_the_one_that_the_client_gets() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        if has_images(request) {
            Reply::json(500, BLIND)
        } else {
            Reply::json(429, "later")
        }
    });
    let answer = rig.chat(&two_photos()).await;
    assert_eq!((answer.status, &*answer.raw), (500, BLIND));
}

#[tokio::test]
async fn a_refusal_after_llama_swaps_banner_is_recovered_from() {
    let rig = Rig::start("").await;
    let banner = "data: {\"choices\":[{\"delta\":{\"reasoning_content\":\"━━━━━\\n\"}}]}\n\n";
    rig.upstream.script(move |request| {
        if has_images(request) {
            Reply::sse(format!("{banner}{BLIND}"))
        } else {
            says(request, "Fine.", &[])
        }
    });
    let answer = rig.chat(&two_photos()).await;
    assert!(
        answer.raw.starts_with(banner)
            && answer.text.contains("cannot see")
            && answer.text.ends_with("Fine.")
            && answer.errors.is_empty()
    );

    let hopeless =
        format!("{banner}data: {{\"error\":{{\"message\":\"rate limit\"}}}}\n\ndata: [DONE]\n\n");
    let sent = hopeless.clone();
    rig.upstream.script(move |_| Reply::sse(sent.clone()));
    assert_eq!(rig.say("hi").await.raw, hopeless);
}

#[tokio::test]
async fn our_own_picture_is_left_out_quietly() {
    let rig = Rig::start("").await;
    let history = [
        user("a"),
        assistant(&rig.say("/draw a fox").await.text),
        user("nice"),
    ];
    refuse_when(&rig, 500, BLIND, has_images);
    assert_eq!(rig.chat(&history).await.text, "Fine.");
    assert_eq!(rig.upstream.last().messages().last(), Some(&user("nice")));
}

#[tokio::test]
async fn a_server_that_will_not_take_this_answers_call_back_gets_it_as_text() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        if request.last().0 == "tool" {
            Reply::json(500, "Jinja Exception: roles must alternate")
        } else {
            obliging(request)
        }
    });
    assert_has(
        rig.say("draw a fox").await.whole("stop").text,
        &["Open picture", "stand-in"],
    );
    assert_has(
        rig.upstream.last().last().1,
        &["From the drawing tool", "You have not seen it"],
    );
}

#[tokio::test]
async fn structured_output_gets_the_refusal_and_a_background_answer_no_note() {
    let rig = Rig::start("").await;
    refuse_when(&rig, 500, BLIND, has_images);
    assert_eq!(
        rig.send(&whole(&[with_image(
            "### Task:\nTitle\n<chat_history></chat_history>",
            PHOTO
        )]))
        .await
        .text,
        "Fine."
    );
    let answer = rig
        .send(&and(
            whole(&two_photos()),
            json!({"response_format": {"type": "json_schema"}}),
        ))
        .await;
    assert_eq!((answer.status, &*answer.raw), (500, BLIND));
}

#[tokio::test]
async fn ollama_is_asked_since_it_would_swallow_the_image() {
    let rig = Rig::start("").await;
    rig.upstream.setup().kind = Kind::Ollama;
    assert_has(rig.chat(&two_photos()).await.text, &["📎", "cannot see"]);
    assert!(!has_images(&rig.upstream.last()));
    assert_eq!(
        rig.send(&and(
            whole(&two_photos()),
            json!({"response_format": {"type": "json_object"}})
        ))
        .await
        .status,
        400
    );
    assert_lacks(
        rig.send(&and(whole(&two_photos()), json!({"model": "seeing"})))
            .await
            .text,
        &["📎"],
    );
    assert!(has_images(&rig.upstream.last()));
}

#[tokio::test]
async fn a_refusal_of_our_tool_that_also_speaks_of_images_is_not_put_down_to_them() {
    let rig = Rig::start("").await;
    for (model, body) in [
        ("a", "llama3.2-vision:latest does not support tools"),
        ("b", "unsupported: {'description': 'Draws a picture'}"),
    ] {
        refuse_when(&rig, 400, body, |request| request.offers("draw_picture"));
        for message in [user("hi"), with_image("hi", PHOTO)] {
            assert_eq!(
                rig.send(&and(streamed(&[message]), json!({"model": model})))
                    .await
                    .text,
                "Fine.",
                "{body}"
            );
        }
    }
}

#[tokio::test]
async fn our_picture_never_costs_the_user_theirs() {
    let rig = Rig::start("").await;
    let history = [
        user("a"),
        assistant(&rig.say("/draw a fox").await.text),
        with_image("c", PHOTO),
    ];
    for (status, body) in [
        (400, "Invalid request."),
        (500, "failed to process image"),
        (400, "too many images"),
    ] {
        refuse_when(&rig, status, body, |request| request.images().len() > 1);
        assert_eq!(
            (
                &*rig.chat(&history).await.text,
                rig.upstream.last().images()
            ),
            ("Fine.", vec![PHOTO])
        );
    }
}

#[tokio::test]
async fn an_image_that_was_the_newest_is_told_of_when_it_goes_too() {
    let rig = Rig::start("").await;
    refuse_when(&rig, 400, "At most 1 image", |request| {
        request.images().len() > 1
    });
    let mut history = two_photos().to_vec();
    for (next, is_news) in [(user("and?"), false), (with_image("d", PHOTO), true)] {
        history.extend([assistant(&rig.chat(&history).await.text), next]);
        assert_eq!(rig.chat(&history).await.text.contains('📎'), is_news);
    }
}

#[tokio::test]
async fn a_refused_option_does_not_mark_the_model_blind() {
    let rig = Rig::start("").await;
    refuse_when(
        &rig,
        400,
        "image detail \"original\" is not supported",
        |request| request.text().contains("NEWEST"),
    );
    assert_has(rig.chat(&two_photos()).await.text, &["📎"]);
    assert_eq!(rig.chat(&[with_image("a", PHOTO)]).await.text, "Fine.");
}

#[tokio::test]
async fn the_role_is_sent_once_though_the_refusal_came_after_it() {
    let rig = Rig::start("").await;
    let refusal = event(json!({"role": "assistant"}), None)
        + "data: {\"error\":{\"message\":\"tools are not supported\"}}\n\n";
    rig.upstream.script(move |request| {
        if request.offers("draw_picture") {
            Reply::sse(refusal.clone())
        } else {
            obliging(request)
        }
    });
    rig.say("hi").await.whole("stop");
}

#[tokio::test]
async fn a_server_that_only_imitates_ollama_keeps_its_images() {
    for kind in [Kind::OldLlamaServer, Kind::KoboldCpp] {
        let rig = Rig::start("").await;
        // The start-up check sends KoboldCpp an empty chat, which must not be taken for the last request.
        rig.until_logged("pictures: kept in").await;
        rig.upstream.setup().kind = kind;
        assert_lacks(rig.chat(&two_photos()).await.text, &["📎"]);
        assert_eq!(rig.upstream.last().images().len(), 2, "{kind:?}");
    }
}

#[tokio::test]
async fn a_refusal_that_no_success_bore_out_is_not_remembered() {
    let rig = Rig::start("review.enabled = true").await;
    refuse_when(&rig, 400, "m does not support tools", |_| true);
    rig.say("/image a fox").await.link();
    rig.upstream.script(|request| {
        if has_images(request) {
            Reply::json(500, BLIND)
        } else {
            obliging(request)
        }
    });
    rig.say("draw a fox").await.link();
    rig.upstream.script(obliging);
    rig.chat(&two_photos()).await;
    assert!(has_images(&rig.upstream.last()));
}
