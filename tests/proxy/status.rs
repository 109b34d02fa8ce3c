//! What an operator learns from the status, the log and the metrics.

use crate::{gpu::shared, prelude::*};

const SHAPES: &str = "mat1 and mat2 shapes cannot be multiplied";

/// Waits for this verdict, and returns the status that has it.
async fn until_verdict(rig: &Rig, level: &str, headline: &str) -> Value {
    rig.until_status(|status| status["verdict"]["headline"] == headline)
        .await;
    let status = rig.status().await;
    assert_eq!(status["verdict"]["level"], level);
    status
}

async fn until_ready(rig: &Rig) -> Value {
    until_verdict(rig, "ok", "Ready to draw").await
}

#[tokio::test]
async fn a_server_that_goes_down_and_comes_back_shows_in_the_verdict_and_the_metrics() {
    let rig = Rig::start("").await;
    let gauges = async || {
        [
            rig.metric("server_up{server=\"upstream\"}").await,
            rig.metric("server_up{server=\"comfyui\"}").await,
        ]
    };
    let status = until_ready(&rig).await;
    assert_eq!(status["comfyui"]["devices"][0]["free"], 23_u64 << 30);
    assert_eq!(gauges().await, [1, 1]);

    rig.comfy.kill();
    until_verdict(&rig, "fault", "ComfyUI is down").await;
    assert_eq!(gauges().await, [1, 0]);
    rig.upstream.server.kill();
    until_verdict(&rig, "fault", "The model server and ComfyUI are both down").await;
    rig.comfy.server.start();
    until_verdict(&rig, "fault", "The model server is down").await;
    assert_eq!(gauges().await, [0, 1]);
    rig.upstream.server.start();
    until_ready(&rig).await;
}

#[tokio::test]
async fn the_log_follows_both_servers_while_nobody_looks() {
    let rig = Rig::start("").await;
    rig.until_logged("pictures: kept in").await;
    rig.comfy.kill();
    rig.upstream.server.kill();
    assert_eq!(rig.say("hi").await.status, 502);
    rig.until_logged("the upstream is down: the upstream at")
        .await;
    rig.until_logged("ComfyUI is down: ComfyUI cannot be reached")
        .await;
    rig.comfy.server.start();
    rig.upstream.server.start();
    rig.until_logged("the upstream is up").await;
    rig.until_logged("ComfyUI is up").await;
    assert_eq!(rig.log().matches(" is down").count(), 2);
    assert_eq!(
        rig.metric("upstream_errors_total{kind=\"no_answer\"}")
            .await,
        1
    );
    until_ready(&rig).await;
}

#[tokio::test]
async fn a_server_that_hangs_is_not_shown_as_up_and_does_not_hold_the_status() {
    let rig = Rig::start("").await;
    until_ready(&rig).await;
    let hang = rig.comfy.hang_at("/");
    until_verdict(&rig, "warning", "ComfyUI is not ready").await;
    hang.cancel();
    until_ready(&rig).await;
}

#[tokio::test]
async fn failed_drawings_spoil_the_verdict_until_one_succeeds() {
    let rig = Rig::start("").await;
    let fail = async || {
        rig.comfy.next_job(Fate::Raises("RuntimeError", SHAPES));
        rig.say("/draw a fox").await;
    };
    fail().await;
    until_verdict(&rig, "warning", "The last drawing failed").await;
    fail().await;
    rig.say("/draw a fox --steps 999").await;
    fail().await;
    let status = until_verdict(&rig, "fault", "The last 3 drawings failed").await;
    let reason = format!("ComfyUI failed in node 3 (KSampler): {SHAPES}");
    assert_has(&status["verdict"]["detail"], &[&reason]);
    assert_has(rig.log(), &[&format!("nothing was drawn: {reason}")]);

    rig.say("/draw a fox").await.link();
    let status = until_ready(&rig).await;
    let last = status["last_drawings"].as_array().unwrap();
    let outcomes: Vec<&Value> = last.iter().map(|drawing| &drawing["outcome"]).collect();
    assert_eq!(outcomes, ["done", "failed", "refused", "failed", "failed"]);
    assert_eq!(last[1]["workflow"], "photo");
    assert_eq!(last[1]["reason"], reason);
    assert_eq!(rig.metric("drawings_total{outcome=\"failed\"}").await, 3);
}

#[tokio::test]
async fn an_upstream_that_lists_its_models_but_fails_its_chats_is_not_ready() {
    let rig = Rig::start("").await;
    let cut = |_: &Request| {
        Reply::events(vec![
            Step::Send(event(json!({"content": "a"}), None).into()),
            Step::Abort,
        ])
    };
    rig.upstream.script(cut);
    let response = rig.post(CHAT, &streamed(&[user("hi")])).send().await;
    assert!(response.unwrap().text().await.is_err());
    let status = until_verdict(&rig, "warning", "The model server failed its last chat").await;
    assert_has(&status["verdict"]["detail"], &["broke off"]);

    let error = "data: {\"error\":{\"message\":\"no\"}}\n\ndata: [DONE]\n\n";
    for end in [error, ""] {
        let body = event(json!({"content": "a"}), None) + end;
        rig.upstream
            .script(move |_| Reply::events(vec![Step::Send(body.clone().into())]));
        let response = rig.post(CHAT, &streamed(&[user("hi")])).send().await;
        assert!(response.unwrap().text().await.unwrap().ends_with(end));
    }

    rig.upstream.script(|_| Reply::json(502, "no secret model"));
    for _ in 0..3 {
        rig.say("secret").await;
    }
    let line = "the upstream answered POST /v1/chat/completions with 502 Bad Gateway";
    answer_to(rig.post("/api/show", &json!({}))).await;
    assert_has(&rig.status().await["verdict"]["detail"], &["the error 502"]);
    assert_eq!(rig.log().matches(line).count(), 1);
    assert_lacks(rig.log(), &["secret"]);
    assert_eq!(
        rig.metric("upstream_errors_total{kind=\"status_5xx\"}")
            .await,
        3
    );
    assert_eq!(rig.metric("upstream_errors_total{kind=\"cut\"}").await, 3);

    rig.upstream.script(obliging);
    rig.say("hi").await;
    until_ready(&rig).await;
}

#[tokio::test]
async fn what_is_drawn_and_what_waits_is_listed_and_then_its_times() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let job = rig.comfy.slow_job();
    let first = rig.begin("/draw a fox");
    rig.until_status(|status| status["open_drawings"][0]["steps"].is_array())
        .await;
    let second = rig.begin("/draw an owl");
    let queued = "In ComfyUI's queue, with 1 ahead";
    rig.until_status(|status| status["open_drawings"][1]["doing"] == queued)
        .await;
    let open = &rig.status().await["open_drawings"];
    assert_eq!(open[0]["workflow"], "photo");
    assert_eq!([&open[0]["waits"], &open[1]["waits"]], [false, true]);

    second.abort();
    rig.until_status(|status| status["last_drawings"][0]["outcome"] == "cancelled")
        .await;
    job.cancel();
    first.await.unwrap().link();
    rig.say("hi").await;
    rig.until_status(|status| status["last_drawings"][0]["stages"]["free"].is_f64())
        .await;
    let status = rig.status().await;
    assert_eq!(status["open_drawings"], json!([]));
    let seconds = |value: &Value| value.as_f64().unwrap();
    for drawing in status["last_drawings"].as_array().unwrap() {
        let stages = ["wait", "unload", "render"].map(|stage| seconds(&drawing["stages"][stage]));
        assert!(stages[2] > 0.0 && stages.iter().sum::<f64>() <= seconds(&drawing["seconds"]));
    }
}

#[tokio::test]
async fn defaults_and_problems_are_marked_and_only_the_owner_reads_the_details() {
    let rig = Rig::prepare("api_keys = ['owner', 'guest']\ndraw.style = 'ink'");
    rig.workflow("still", &CHECKPOINT.replace("\"{{seed}}\"", "7"), "");
    rig.write("presets/ink.toml", "kind = 'style'");
    rig.write(
        "presets/mira.toml",
        "kind = 'character'\npicture = 'gone.png'",
    );
    let rig = rig.run().await;
    let read = async |key| loop {
        let response = rig.get("/drawthru/status").bearer_auth(key).send().await;
        let status: Value = response.unwrap().json().await.unwrap();
        if status["verdict"]["headline"] == "Something in the setup needs fixing" {
            break status;
        }
    };
    let named = |list: &Value, name: &str| {
        let mut entries = list.as_array().unwrap().iter();
        entries.find(|entry| entry["name"] == name).unwrap().clone()
    };
    let status = read("owner").await;
    assert_eq!(status["key"], "drawthru");
    let workflows = ["photo", "still", "sdxl-edit"].map(|name| named(&status["workflows"], name));
    assert_eq!(
        workflows.each_ref().map(|workflow| &workflow["is_default"]),
        [true, false, true]
    );
    assert_has(&workflows[1]["problems"], &["warning", "fixed seed"]);
    assert_eq!(named(&status["presets"], "ink")["is_default"], true);
    assert_has(named(&status["presets"], "mira"), &["fault", "gone.png"]);

    let status = read("guest").await;
    assert_eq!(
        named(&status["presets"], "mira")["problems"][0]["level"],
        "fault"
    );
    assert_lacks(
        status,
        &["gone.png", "fixed seed", rig.home.path().to_str().unwrap()],
    );
}

#[tokio::test]
async fn a_comfyui_without_models_is_not_ready_to_draw() {
    let rig = Rig::bare("").with_models(&[]).run().await;
    until_verdict(&rig, "fault", "There is no workflow to draw with").await;
}

#[tokio::test]
async fn a_setup_that_cannot_chat_or_draw_is_not_ready_before_anybody_has_tried() {
    let wrong_key = Rig::prepare("upstream.api_key = 'wrong'");
    wrong_key.upstream.setup().key = Some("right");
    wrong_key.upstream.setup().open_paths = &["/v1/models"];
    until_verdict(
        &wrong_key.run().await,
        "fault",
        "The model server refuses chats",
    )
    .await;

    let lacks_a_node = Rig::bare("");
    lacks_a_node.workflow("odd", &CHECKPOINT.replace("VAEDecode", "FancyDecode"), "");
    until_verdict(
        &lacks_a_node.run().await,
        "fault",
        "The default workflow cannot run",
    )
    .await;

    let unlisted = Rig::bare("");
    unlisted.comfy.world().outages = vec![("/object_info", 500)];
    until_verdict(
        &unlisted.run().await,
        "warning",
        "ComfyUI has not listed its models",
    )
    .await;
}

#[tokio::test]
async fn the_status_says_when_a_frontend_needs_the_upstreams_key() {
    assert_eq!(until_ready(&Rig::start("").await).await["key"], "any");
    let rig = Rig::prepare("");
    rig.upstream.setup().key = Some("k");
    rig.upstream.setup().open_paths = &["/v1/models"];
    let rig = rig.run().await;
    rig.until_status(|status| status["key"] == "upstream").await;
    until_ready(&rig).await;
}

#[tokio::test]
async fn requests_are_counted_by_api() {
    let rig = Rig::start("").await;
    rig.say("hi").await;
    let body = json!({"model": "m", "input": "hi", "messages": [user("hi")], "prompt": "a fox"});
    for path in [
        "/v1/responses",
        "/api/chat",
        "/api/chat",
        "/v1/images/generations",
    ] {
        assert_eq!(status_of(rig.post(path, &body)).await, 200);
    }
    for (api, count) in [("completions", 1), ("responses", 1), ("ollama", 2)] {
        assert_eq!(
            rig.metric(&format!("chat_requests_total{{api=\"{api}\"}}"))
                .await,
            count
        );
    }
    assert_eq!(rig.metric("image_requests_total").await, 1);
}

#[tokio::test]
async fn nothing_that_an_operator_reads_has_anybodys_prompt_or_picture() {
    let rig = Rig::start("").await;
    let answer = rig.say("draw a secret").await;
    rig.comfy
        .next_job(Fate::Raises("ValueError", "cannot encode 'a Secret plan'"));
    assert_has(
        rig.say("/draw a secret plan").await.text,
        &["cannot encode"],
    );
    for mistake in [
        "<lora:secret:1>",
        "—secret plan",
        "--style secret",
        "--workflow secret",
    ] {
        assert_has(
            rig.say(&format!("/draw a fox {mistake}")).await.text,
            &["secret"],
        );
    }
    rig.until_logged("drawing refused").await;
    let mut all = rig.log();
    for path in [
        "health", "metrics", "", "page.js", "page.css", "status", "check",
    ] {
        let response = rig.get(&format!("/drawthru/{path}")).send().await.unwrap();
        all += &response.error_for_status().unwrap().text().await.unwrap();
    }
    assert_has(
        &all,
        &[
            "drawthru_drawings_total{outcome=\"done\"} 1",
            "nothing was drawn: ComfyUI failed in node 3 (KSampler): ValueError.",
            "wait=",
            "unload=",
            "render=",
            "free=",
        ],
    );
    assert_lacks(
        all.to_lowercase(),
        &["secret", answer.link().rsplit('/').next().unwrap()],
    );
}
