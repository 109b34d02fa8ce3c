//! The picture store, its links, and what the model is sent of earlier turns.

use std::{fs, time::SystemTime};

use crate::prelude::*;

#[tokio::test]
async fn a_picture_is_served_with_its_pixels_and_without_its_graph() {
    for (settings, has_graph) in [("", false), ("pictures.keep_workflow = true", true)] {
        let rig = Rig::start(settings).await;
        let answer = rig.say("draw a secret").await;
        let response = rig.http.get(answer.link()).send().await.unwrap();
        assert_has(
            format!("{:?}", response.headers()),
            &["image/png", "immutable", "\"cross-origin\""],
        );
        assert_eq!(
            status_of(
                rig.http
                    .get(answer.link())
                    .header("if-none-match", &response.headers()["etag"])
            )
            .await,
            304
        );
        let served = response.bytes().await.unwrap();
        let original = rig.comfy.world().files.values().next().cloned().unwrap();
        assert_eq!(
            image::load_from_memory(&served).unwrap(),
            image::load_from_memory(&original).unwrap()
        );
        assert_eq!(
            String::from_utf8_lossy(&served).contains("a secret"),
            has_graph
        );
        for hidden in [
            answer.link().replace(".png", ".json"),
            rig.url("/drawthru/pictures/"),
        ] {
            assert_eq!(status_of(rig.http.get(hidden)).await, 404);
        }
    }
}

#[tokio::test]
async fn the_links_base_is_the_best_that_is_known() {
    let base = async |rig: &Rig, headers: &[(&str, &str)]| {
        let request = headers.iter().fold(
            rig.post(CHAT, &whole(&[user("/draw a")])),
            |request, (name, value)| request.header(*name, *value),
        );
        answer_to(request)
            .await
            .link()
            .split("/drawthru/pictures")
            .next()
            .unwrap()
            .to_owned()
    };
    let rig = Rig::start("allow_anonymous = true").await;
    assert_eq!(
        base(&rig, &[("host", "box.lan:9")]).await,
        "http://box.lan:9"
    );
    assert_eq!(
        base(
            &rig,
            &[
                ("x-forwarded-host", "a.example, b"),
                ("x-forwarded-proto", "https"),
                ("x-forwarded-prefix", "/ai/")
            ]
        )
        .await,
        "https://a.example/ai"
    );
    assert_eq!(
        base(
            &rig,
            &[("forwarded", "for=x;host=\"a.example:8\";proto=https")]
        )
        .await,
        "https://a.example:8"
    );
    assert_eq!(
        base(&rig, &[("x-forwarded-host", "x) ![a](y")]).await,
        rig.url("")
    );
    assert_eq!(
        base(&rig, &[("host", "host.docker.internal:8190")]).await,
        "http://localhost:8190"
    );
    assert_has(rig.log(), &["set public_url"]);
    assert_eq!(
        base(
            &Rig::start("public_url = 'https://p.example/d/'").await,
            &[("x-forwarded-host", "a")]
        )
        .await,
        "https://p.example/d"
    );
}

#[tokio::test]
async fn pictures_are_replayed_exactly_as_first_sent_after_a_restart_and_under_another_host() {
    let rig = Rig::start("").await;
    rig.comfy.next_job(Fate::Batch(2));
    rig.upstream
        .first_round(|request| says(request, "Two, then.", &[draw("a fox"), draw("an owl")]));
    let answer = rig.say("x").await;
    let first_sent = rig.upstream.last();
    let text = answer
        .text
        .replace(&rig.url(""), "https://other.example/path");
    let rig = rig.run().await;
    rig.upstream.script(obliging);
    rig.chat(&[user("x"), assistant(&text), user("thanks")])
        .await;
    let replayed = rig.upstream.last();
    assert_eq!(replayed.roles(), "user assistant tool tool assistant user");
    assert!(
        replayed
            .text()
            .starts_with(first_sent.text().split("],\"tools\"").next().unwrap()),
        "{}",
        replayed.text()
    );
    assert_eq!(replayed.messages()[4], assistant("Here you are."));
}

#[tokio::test]
async fn a_typed_picture_replays_as_a_call_and_never_twice() {
    let rig = Rig::start("").await;
    let picture = assistant(&rig.say("/draw a fox --steps 3").await.text);
    rig.chat(&[user("a"), picture.clone(), user("b"), picture, user("c")])
        .await;
    let seen = rig.upstream.last();
    assert_eq!(
        seen.roles(),
        "user assistant tool assistant user assistant user"
    );
    assert_eq!(
        seen.messages()[1]["tool_calls"][0]["function"],
        json!({"name": "draw_picture", "arguments": r#"{"prompt":"a fox","steps":3}"#})
    );
    assert_lacks(seen.text(), &["/drawthru/"]);
}

#[tokio::test]
async fn reasoning_and_signatures_go_back_only_to_their_model_and_progress_to_none() {
    let rig = Rig::start("").await;
    rig.comfy.world().step_time = std::time::Duration::from_millis(5);
    let call = json!({"index": 0, "id": "a", "extra_content": {"s": "SIGNED"}, "function": {"name": "draw_picture", "arguments": "{\"prompt\":\"fox\"}"}});
    rig.upstream.first_round(move |_| {
        Reply::sse(stream(
            [
                json!({"reasoning_content": "THOUGHT"}),
                json!({"tool_calls": [call]}),
            ],
            "tool_calls",
        ))
    });
    let answer = rig.say("x").await;
    assert_has(&answer.reasoning, &["THOUGHT\n[drawthru] "]);
    rig.upstream.script(obliging);
    rig.chat(&[
        user("x"),
        and(
            assistant(&answer.text),
            json!({"reasoning_content": answer.reasoning}),
        ),
        user("y"),
    ])
    .await;
    let same = rig.upstream.last();
    assert_has(&same.messages()[1], &["THOUGHT", "SIGNED"]);
    assert_eq!(same.messages()[3], assistant("Here you are."));
    rig.send(&and(
        streamed(&[user("x"), assistant(&answer.text), user("y")]),
        json!({"model": "other"}),
    ))
    .await;
    assert_lacks(
        rig.upstream.last().text(),
        &["THOUGHT", "SIGNED", "reasoning"],
    );
}

#[tokio::test]
async fn a_handed_over_round_comes_back_with_the_clients_call_in_place() {
    let rig = Rig::start("").await;
    let calls = json!({"tool_calls": [{"id": "c1", "type": "function", "function": {"name": "search", "arguments": "{}"}}]});
    let asked = and(assistant(&rig.say("/draw a fox").await.text), calls.clone());
    rig.chat(&[
        user("x"),
        asked,
        json!({"role": "tool", "tool_call_id": "c1", "content": "found"}),
    ])
    .await;
    let seen = rig.upstream.last();
    assert_eq!(
        (&*seen.roles(), &seen.messages()[3]),
        (
            "user assistant tool assistant tool",
            &and(assistant(""), calls)
        )
    );
}

#[tokio::test]
async fn ours_becomes_a_true_note_with_no_tool_or_no_record() {
    let rig = Rig::start("draw.skip_models = ['plain']").await;
    let history = [
        user("x"),
        assistant(&rig.say("/draw a fox").await.text),
        user("y"),
    ];
    rig.send(&and(streamed(&history), json!({"model": "plain"})))
        .await;
    assert_eq!(
        rig.upstream.last().messages()[1],
        assistant(
            "[A picture was drawn and shown to the user here: a fox. It is not part of this message.]"
        )
    );
    fs::remove_dir_all(rig.path("pictures")).unwrap();
    rig.chat(&history).await;
    assert_eq!(
        rig.upstream.last().messages()[1..],
        [
            assistant(
                "[An image stood here: a fox. It is not part of this message, and you have not seen it.]"
            ),
            user("y")
        ]
    );
}

#[tokio::test]
async fn no_image_reaches_the_upstream_in_an_assistant_turn_but_code_and_tool_turns_stay() {
    let rig = Rig::start("").await;
    let url = data_url(&paint(8, 8, 0));
    let code = "```\n![kept](x.png)\n```";
    let as_role = |role| and(with_image("See", &url), json!({"role": role}));
    let in_field = and(
        assistant("See"),
        json!({"images": [{"image_url": {"url": url}}]}),
    );
    let untouched = [
        as_role("tool"),
        assistant(code),
        user("![mine](http://x/y.png)"),
    ];
    rig.chat(
        &[
            &[
                assistant(&format!("A ![cat]({url}) and {code}")),
                as_role("assistant"),
                in_field,
            ][..],
            &untouched,
        ]
        .concat(),
    )
    .await;
    let seen = rig.upstream.last();
    for turn in &seen.messages()[..3] {
        assert_has(turn["content"].as_str().unwrap(), &["have not seen it"]);
        assert_lacks(turn, &["base64"]);
    }
    assert_eq!(seen.messages()[3..], untouched);
}

#[tokio::test]
async fn our_notes_are_taken_out_again() {
    let rig = Rig::start("").await;
    rig.comfy.next_job(Fate::Raises("E", "bad"));
    let with_reply = rig.say("draw a fox").await.text;
    let alone = rig.say("/draw").await.text;
    rig.chat(&[
        user("a"),
        assistant(&with_reply),
        user("b"),
        assistant(&alone),
        user("c"),
    ])
    .await;
    let seen = rig.upstream.last();
    assert_eq!(
        (&seen.messages()[1], &seen.messages()[3]),
        (
            &assistant("That did not work."),
            &assistant("[No answer was given, and nothing was drawn.]")
        )
    );
}

#[tokio::test]
async fn a_conversation_folded_into_a_user_turn_loses_our_markup() {
    let rig = Rig::start("").await;
    let picture = rig.say("/draw a fox").await.text;
    rig.say(&format!("AI: {picture}Me: nice")).await;
    assert_eq!(
        rig.upstream.last().last().1,
        "AI: [A picture was drawn and shown to the user here: a fox. It is not part of this message.]\n\nMe: nice"
    );
}

#[tokio::test]
async fn the_latest_picture_is_attached_to_the_next_user_turn() {
    let rig = Rig::start("").await;
    let old = rig.say("/draw a").await.text;
    let new = rig.say("/draw b --size 1536x768").await.text;
    rig.chat(&[
        user("a"),
        assistant(&old),
        user("b"),
        assistant(&new),
        user("c"),
        assistant("d"),
        user("e"),
    ])
    .await;
    let seen = rig.upstream.last();
    let [url] = seen.images()[..] else { panic!() };
    assert!(
        url.starts_with("data:image/jpeg")
            && (decode(url).width(), decode(url).height()) == (1024, 512)
    );
    assert_has(&seen.messages()[8], &["is attached", "\"c\""]);
    assert_eq!(seen.text().matches("is attached").count(), 1);
}

#[tokio::test]
async fn beyond_max_size_the_oldest_go_and_nothing_that_is_not_ours() {
    let rig = Rig::prepare("pictures.max_size = '25kB'");
    let record = include_str!("../fixtures/format-1/151ff7abe62a2bd64d526e1cea4c3f8f.json");
    let path = |digit: &str, ending: &str| format!("pictures/{}.{ending}", digit.repeat(32));
    let ours = ["1", "2", "3"].map(|digit| path(digit, "png"));
    // One named like an MD5 sum, one beside other JSON, and a copy beside its original.
    let theirs = [
        path("4", "png"),
        path("5", "png"),
        path("6", "png"),
        path("6", "jpg"),
        "pictures/.unfinished-novel".into(),
    ];
    for (digit, text) in [
        ("1", record),
        ("2", record),
        ("3", record),
        ("5", "{\"version\":1}"),
        ("6", record),
    ] {
        rig.write(&path(digit, "json"), text);
    }
    for (hours, name) in (1..).zip(ours.iter().chain(&theirs)) {
        let file = fs::File::open(rig.write(name, [0; 10_000])).unwrap();
        file.set_modified(SystemTime::now() - std::time::Duration::from_secs(3600 * hours))
            .unwrap();
    }
    let rig = rig.run().await;
    until("the deletion is logged", || {
        rig.log().contains("pictures.max_size: 1 (")
    })
    .await;
    assert_eq!(
        ours.map(|name| rig.path(&name).exists()),
        [true, true, false]
    );
    assert!(
        theirs.iter().all(|name| rig.path(name).exists()) && !rig.path(&path("3", "json")).exists()
    );
}

#[tokio::test]
async fn what_was_stored_in_format_1_opens_whole() {
    let rig = Rig::bare("");
    let mut picture = String::new();
    for file in fs::read_dir(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/fixtures/format-1"
    ))
    .unwrap()
    .flatten()
    {
        let name = file.file_name().into_string().unwrap();
        let folder = if name.starts_with("photo") {
            "workflows"
        } else {
            "pictures"
        };
        rig.write(&format!("{folder}/{name}"), fs::read(file.path()).unwrap());
        if name.ends_with(".png") {
            picture = format!("http://old/drawthru/pictures/{name}");
        }
    }
    let rig = rig.run().await;
    assert_eq!(
        image::load_from_memory(&rig.fetch(&picture).await)
            .unwrap()
            .width(),
        64
    );
    rig.chat(&[
        user("a"),
        assistant(&format!("![a fox]({picture})\n\n[Open picture]({picture})")),
        user("draw an owl"),
    ])
    .await;
    let seen = rig.upstream.last();
    assert_has(
        &seen.messages()[2],
        &["ba14tkqmv", "64x64, steps 2, cfg 8.0"],
    );
    assert_has(
        seen.last().1,
        &[
            "workflow photo, 768x512, negative blur, steps 12, cfg 5.5, sampler dpmpp_2m, scheduler karras",
        ],
    );
}

#[tokio::test]
async fn an_address_in_an_answer_is_text_and_stays() {
    let rig = Rig::start("").await;
    let readme = "# App\n\n![build](https://ci.example/b.svg) <img src=\"docs/a.png\"> [a](data:text/plain,hi)";
    let picture = rig.say("/draw a fox").await.text;
    rig.chat(&[
        user("a"),
        assistant(readme),
        user("b"),
        assistant(&format!("{picture}{readme}")),
        user("c"),
    ])
    .await;
    let seen = rig.upstream.last();
    assert_eq!(
        [&seen.messages()[1], &seen.messages()[5]],
        [&assistant(readme); 2]
    );
}
