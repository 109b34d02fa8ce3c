//! Drawing through the Responses API.

use crate::{
    gpu::{shared, unloads},
    prelude::*,
    response_reader::Response,
    support::apis::{function_call, message, reasoning, responds},
};

const PATH: &str = "/v1/responses";
const FRAMINGS: [bool; 2] = [true, false];

fn asking(input: impl Into<Value>, stream: bool) -> Value {
    json!({"model": "m", "input": input.into(), "stream": stream})
}

async fn send(rig: &Rig, body: &Value) -> Response {
    Response::to(rig.post(PATH, body)).await
}

fn picture_tool(settings: Value) -> Value {
    json!({"tools": [and(json!({"type": "image_generation"}), settings)]})
}

#[tokio::test]
async fn the_client_sees_one_response_with_the_picture_and_none_of_our_calls() {
    let rig = Rig::start("").await;
    rig.upstream.first_round(|request| {
        let call = function_call("draw_picture", &json!({"prompt": "a fox"}));
        responds(
            request,
            &[reasoning("They want a fox."), message("One moment."), call],
        )
    });
    for stream in FRAMINGS {
        let response = send(&rig, &asking("a fox, please", stream)).await;
        let link = response.link();
        let expected =
            format!("One moment.\n\n![a fox]({link})\n\n[Open picture]({link})\n\nHere you are.");
        assert_eq!(response.text(), expected);
        assert!(!response.raw.contains("draw_picture"), "{}", response.raw);
        assert_eq!(
            response.output()[0]["content"][0]["text"],
            "They want a fox."
        );
        assert_eq!(
            response.object["usage"],
            json!({"input_tokens": 10, "output_tokens": 10, "total_tokens": 20})
        );
        let picture = &response.object["drawthru"]["pictures"][0];
        assert_eq!(
            (&picture["workflow"], &picture["seed"]),
            (&json!("photo"), &rig.comfy.input("seed"))
        );

        let second = rig.upstream.last();
        assert_eq!(
            second.roles(),
            "user reasoning assistant function_call function_call_output"
        );
        assert_eq!(second.tool("draw_picture").unwrap()["strict"], false);
    }
}

#[tokio::test]
async fn an_answer_without_a_picture_keeps_its_bytes() {
    const RECORDED: &str = include_str!("../fixtures/recorded/ollama_responses_text.sse");
    let rig = Rig::start("").await;
    rig.upstream.script(|_| Reply::sse(RECORDED));
    for path in [PATH, "/responses", "/drawthru/inline/v1/responses"] {
        let body = r#"{ "input": "Hi", "stream":true, "top_p": 1.0}"#;
        let answer = rig
            .http
            .post(rig.url(path))
            .body(body)
            .send()
            .await
            .unwrap();
        assert_eq!(answer.text().await.unwrap(), RECORDED);
        let sent = rig.upstream.last();
        assert_eq!(sent.target, PATH);
        assert!(
            sent.text()
                .starts_with(&format!("{},\"tools\":[", body.trim_end_matches('}')))
        );
    }
}

#[tokio::test]
async fn the_servers_own_streams_are_numbered_as_sdks_need() {
    const LLAMA_TEXT: &str = include_str!("../fixtures/recorded/llamacpp_responses_text.sse");
    let rig = Rig::start("").await;
    for call in [
        include_str!("../fixtures/recorded/llamacpp_responses_call.sse"),
        include_str!("../fixtures/recorded/ollama_responses_call.sse"),
    ] {
        rig.upstream.script(move |request| {
            Reply::sse(if request.last().0 == "tool" {
                LLAMA_TEXT
            } else {
                call
            })
        });
        let response = send(&rig, &asking("Draw a fox.", true)).await;
        assert!(
            response
                .text()
                .ends_with(&format!("({})\n\nHello!", response.link()))
        );
        assert_eq!(response.object["tools"], json!([]));

        // The same call is the client's when the tool is.
        let theirs = json!({"tools": [{"type": "function", "name": "draw_picture"}]});
        let response = send(&rig, &and(asking("Draw a fox.", true), theirs)).await;
        assert_eq!(response.items("function_call").len(), 1);
    }
    rig.upstream.script(|_| Reply::sse(LLAMA_TEXT));
    let response = send(&rig, &asking("Hi", true)).await;
    assert_eq!(response.text(), "Hello!");
    assert!(LLAMA_TEXT.contains(response.output()[0]["id"].as_str().unwrap()));
}

#[tokio::test]
async fn a_conversation_goes_on_however_the_client_refers_to_the_answer() {
    let rig = Rig::prepare("").with_editing().run().await;
    for stream in FRAMINGS {
        let first = send(&rig, &asking("draw a fox", stream)).await;
        let references = first
            .output()
            .iter()
            .map(|item| json!({"type": "item_reference", "id": item["id"]}));
        let between = |answer: Vec<Value>| {
            asking(
                [vec![user("draw a fox")], answer, vec![user("edit it blue")]].concat(),
                stream,
            )
        };
        for next in [
            between(first.output().to_vec()),
            between(vec![assistant(&first.text())]),
            between(references.collect()),
            and(
                asking("edit it blue", stream),
                json!({"previous_response_id": first.object["id"]}),
            ),
        ] {
            rig.upstream.take();
            let edited = send(&rig, &next).await;
            assert_eq!(
                rig.record(edited.link())["sources"][0],
                first.link().rsplit('/').next().unwrap()
            );
            assert_eq!(
                edited.object["previous_response_id"],
                next["previous_response_id"]
            );
            let sent = rig.upstream.take().remove(0);
            assert_eq!(
                sent.roles(),
                "user function_call function_call_output assistant user"
            );
            assert_eq!(sent.messages()[4]["content"][0]["type"], "input_image");
            assert!(
                !sent.text().contains("/pictures/")
                    && !sent.text().contains("previous_response_id")
            );
        }
    }
}

#[tokio::test]
async fn a_chain_keeps_the_upstreams_own_start_and_every_later_answer() {
    let rig = Rig::start("").await;
    let mut previous = json!("resp_of_the_upstream");
    let structured = json!({"text": {"format": {"type": "json_object"}}});
    for next in [
        asking("draw a fox", true),
        asking("thanks", true),
        and(asking("as JSON", false), structured),
        asking("bye", true),
    ] {
        previous = send(&rig, &and(next, json!({"previous_response_id": previous})))
            .await
            .object["id"]
            .clone();
        assert!(previous.as_str().unwrap().starts_with("resp_drawthru_"));
    }
    let sent = rig.upstream.last();
    assert_eq!(sent.json["previous_response_id"], "resp_of_the_upstream");
    assert_eq!(
        sent.roles(),
        "user function_call function_call_output assistant user assistant user assistant user"
    );
}

#[tokio::test]
async fn a_response_is_kept_only_for_its_key_and_only_if_it_may_be() {
    let rig = Rig::start("").await;
    let draw = asking("/draw a fox", false);
    let kept = Response::to(rig.post(PATH, &draw).bearer_auth("a")).await;
    let unkept = Response::to(
        rig.post(PATH, &and(draw, json!({"store": false})))
            .bearer_auth("a"),
    )
    .await;
    for (earlier, key, status) in [(&kept, "a", 200), (&kept, "b", 400), (&unkept, "a", 400)] {
        let next = and(
            asking("thanks", false),
            json!({"previous_response_id": earlier.object["id"]}),
        );
        let answer = rig.post(PATH, &next).bearer_auth(key).send().await.unwrap();
        assert_eq!(answer.status(), status);
        assert_eq!(
            answer.text().await.unwrap().contains("is not known"),
            status == 400
        );
    }
}

#[tokio::test]
async fn the_image_generation_tool_gives_an_item_that_can_come_back() {
    let rig = Rig::prepare("").with_editing().run().await;
    for stream in FRAMINGS {
        let tool = picture_tool(json!({"size": "128x64", "output_format": "jpeg"}));
        let first = send(&rig, &and(asking("draw a fox", stream), tool.clone())).await;
        let [item] = first.items("image_generation_call")[..] else {
            panic!("{}", first.raw)
        };
        let picture = decode(item["result"].as_str().unwrap());
        assert_eq!((picture.width(), picture.height()), (128, 64));
        assert!(
            item["result"].as_str().unwrap().starts_with("/9j/") && !first.text().contains("![")
        );
        assert_eq!(first.object["tools"], tool["tools"]);
        assert!(!rig.upstream.last().text().contains("image_generation"));

        let by_id = json!({"type": "image_generation_call", "id": item["id"]});
        for input in [
            vec![user("edit it blue"), by_id],
            [first.output(), &[user("edit it blue")]].concat(),
        ] {
            let edited = send(&rig, &and(asking(input, stream), tool.clone())).await;
            assert_eq!(
                rig.record(edited.link())["sources"],
                json!([first.link().rsplit('/').next()])
            );
            assert!(!rig.upstream.last().text().contains("image_generation"));
        }
    }
}

#[tokio::test]
async fn the_image_generation_tool_can_be_forced_refused_or_left_to_the_upstream() {
    let rig = Rig::start("").await;
    let forced = and(
        picture_tool(json!({})),
        json!({"tool_choice": {"type": "image_generation"}}),
    );
    let response = send(&rig, &and(asking("a heron", true), forced)).await;
    assert_eq!(
        response.items("image_generation_call")[0]["revised_prompt"],
        "a heron"
    );
    let transparent = picture_tool(json!({"background": "transparent"}));
    assert_eq!(
        status_of(rig.post(PATH, &and(asking("a logo", false), transparent))).await,
        400
    );

    let rig = Rig::start("draw.images_api = false").await;
    let body = and(asking("draw a fox", false), picture_tool(json!({})));
    send(&rig, &body).await;
    assert_eq!(rig.upstream.last().json, body);
}

#[tokio::test]
async fn the_clients_calls_and_the_upstreams_other_items_stay_beside_a_picture() {
    let rig = Rig::start("").await;
    let search = json!({"type": "web_search_call", "id": "ws_1", "status": "completed"});
    let theirs = and(
        function_call("save", &json!({"to": "disk"})),
        json!({"namespace": "files"}),
    );
    let output = [
        search,
        function_call("draw_picture", &json!({"prompt": "a fox"})),
        theirs.clone(),
    ];
    rig.upstream
        .first_round(move |request| responds(request, &output));
    for stream in FRAMINGS {
        let tools =
            json!({"tools": [{"type": "function", "name": "save"}, {"type": "web_search"}]});
        let response = send(&rig, &and(asking("go", stream), tools.clone())).await;
        assert_eq!(response.items("web_search_call").len(), 1);
        let [call] = response.items("function_call")[..] else {
            panic!("{}", response.raw)
        };
        assert!(
            ["id", "call_id", "namespace", "arguments"]
                .iter()
                .all(|name| call[name] == theirs[name])
        );

        let result =
            json!({"type": "function_call_output", "call_id": call["call_id"], "output": "saved"});
        send(
            &rig,
            &and(
                asking(
                    [&[user("go")], response.output(), &[result]].concat(),
                    stream,
                ),
                tools,
            ),
        )
        .await;
        let roles = "user function_call function_call_output web_search_call function_call function_call_output";
        assert_eq!(rig.upstream.last().roles(), roles);
    }
}

#[tokio::test]
async fn a_written_call_is_taken_out_of_the_text_and_of_the_final_object() {
    let rig = Rig::start("").await;
    rig.upstream
        .first_round(|request| says(request, "Sure thing. draw_picture(prompt='a red fox')", &[]));
    for stream in FRAMINGS {
        let response = send(&rig, &asking("go", stream)).await;
        assert!(
            response.text().starts_with("Sure thing.") && response.text().contains(response.link())
        );
        assert!(!response.raw.contains("draw_picture"));
    }
}

#[tokio::test]
async fn a_blind_model_and_its_user_are_told_of_the_image() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        if request.text().contains("input_image") {
            return Reply::json(500, json!({"error": {"message": "image input is not supported - hint: provide the mmproj"}}));
        }
        obliging(request)
    });
    let content = json!([{"type": "input_text", "text": "What is it?"}, {"type": "input_image", "image_url": data_url(&paint(8, 8, "a"))}]);
    for stream in FRAMINGS {
        let response = send(
            &rig,
            &asking(json!([{"role": "user", "content": content}]), stream),
        )
        .await;
        assert!(response.text().contains("📎") && response.text().ends_with("Say: draw a fox."));
        assert_eq!(response.object["status"], "completed");
        let sent = rig.upstream.last();
        assert!(sent.last().1.starts_with("What is it?\n\n[") && sent.offers("draw_picture"));
    }
}

#[tokio::test]
async fn a_request_without_room_for_a_tool_is_not_changed() {
    let rig = Rig::start("").await;
    for setting in [
        json!({"text": {"format": {"type": "json_schema", "schema": {}}}}),
        json!({"tool_choice": "none"}),
        json!({"conversation": "conv_1"}),
        json!({"background": true}),
    ] {
        let body = and(asking("draw a fox", false), setting);
        send(&rig, &body).await;
        assert_eq!(rig.upstream.last().json, body);
    }
}

#[tokio::test]
async fn a_stream_that_breaks_in_our_call_ends_as_a_failed_response() {
    let rig = Rig::start("").await;
    rig.upstream.script(|request| {
        let mut reply = obliging(request);
        reply.steps.truncate(3);
        reply
    });
    let response = send(&rig, &asking("draw a fox", true)).await;
    assert_eq!(response.object["status"], "failed");
    assert!(response.object["error"]["message"].is_string() && response.text().contains("⚠️"));
}

#[tokio::test]
async fn the_reply_comes_before_the_unload() {
    let rig = shared(Kind::LlamaSwap, "gpu.warm_up = false").await;
    assert!(
        send(&rig, &asking("draw a fox", true))
            .await
            .text()
            .ends_with("Here you are.")
    );
    assert_eq!(
        (unloads(&rig), rig.card.lock().unwrap().models.len()),
        (1, 0)
    );
}

#[tokio::test]
async fn a_call_of_any_kind_is_the_clients_to_answer_and_a_citation_keeps_its_place() {
    let rig = Rig::start("").await;
    let mut words = message("See the atlas.");
    words["content"][0]["annotations"] =
        json!([{"type": "url_citation", "start_index": 8, "end_index": 13}]);
    let custom = json!({"type": "custom_tool_call", "id": "ctc_1", "call_id": "call_a", "name": "shell", "input": "ls"});
    let output = [
        words,
        custom.clone(),
        function_call("draw_picture", &json!({"prompt": "a fox"})),
    ];
    rig.upstream
        .script(move |request| responds(request, &output));
    for stream in FRAMINGS {
        let response = send(
            &rig,
            &and(
                asking("go", stream),
                json!({"tools": [{"type": "custom", "name": "shell"}]}),
            ),
        )
        .await;
        assert_eq!(
            (
                response.items("custom_tool_call"),
                rig.upstream.take().len()
            ),
            (vec![&custom], 1)
        );
        assert_eq!(
            response.output()[0]["content"][0]["annotations"][0]["start_index"],
            8
        );
        assert!(response.text().contains(response.link()));
    }
}

#[tokio::test]
async fn what_cannot_be_done_as_asked_is_refused() {
    let rig = Rig::start("").await;
    let drawn = send(&rig, &asking("/draw a fox", false)).await;
    let reference = |id: &Value| json!({"type": "item_reference", "id": id});
    let item = reference(&drawn.output()[0]["id"]);
    let either = json!({"tools": [{"type": "image_generation"}, {"type": "function", "name": "f"}], "tool_choice": "required"});
    for (body, why) in [
        (asking(json!([item, item, user("Hi")]), false), "twice"),
        (
            asking(json!([reference(&drawn.object["id"]), user("Hi")]), false),
            "is not known",
        ),
        (
            and(asking("/draw a fox", false), json!({"background": true})),
            "background",
        ),
        (and(asking("Hi", false), either), "tool_choice"),
    ] {
        let answer = rig.post(PATH, &body).send().await.unwrap();
        assert_eq!(answer.status(), 400);
        assert!(answer.text().await.unwrap().contains(why), "{body}");
    }
    send(
        &rig,
        &and(
            asking("Hi", false),
            and(picture_tool(json!({})), json!({"tool_choice": "none"})),
        ),
    )
    .await;
    assert_eq!(rig.upstream.last().json["tools"], json!([]));
}

#[tokio::test]
async fn an_error_after_the_opening_is_passed_on_with_it() {
    const STREAM: &str = "data: {\"type\":\"response.created\",\"sequence_number\":0,\"response\":{\"id\":\"r\"}}\n\n\
        data: {\"type\":\"error\",\"message\":\"Invalid API key\",\"code\":401}\n\n";
    let rig = Rig::start("").await;
    rig.upstream.script(|_| Reply::sse(STREAM));
    let answer = rig.post(PATH, &asking("Hi", true)).send().await.unwrap();
    assert_eq!(answer.text().await.unwrap(), STREAM);
}

#[tokio::test]
async fn a_trailing_reference_to_the_upstreams_item_stays_in_every_round() {
    let rig = Rig::start("").await;
    rig.will_call(&[("draw_picture", json!({"prompt": "a fox"}))]);
    send(
        &rig,
        &asking(
            json!([user("go"), {"type": "item_reference", "id": "msg_theirs"}]),
            false,
        ),
    )
    .await
    .link();
    assert_eq!(
        rig.upstream.last().roles(),
        "user item_reference function_call function_call_output"
    );
}
