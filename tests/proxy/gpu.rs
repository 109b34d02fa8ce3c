//! Turns on one GPU. The stand-ins note whenever both have it, or an unload cuts a request.

use std::time::Duration;

use crate::prelude::*;

pub(crate) async fn shared(kind: Kind, settings: &str) -> Rig {
    run_sharing(Rig::prepare(&format!("gpu.share = true\n{settings}")), kind).await
}

/// Starts a rig that has `gpu.share`, and waits until its first turn has begun.
pub(crate) async fn run_sharing(rig: Rig, kind: Kind) -> Rig {
    rig.upstream.setup().kind = kind;
    let rig = rig.run().await;
    rig.until_status(|status| status["gpu"]["holder"] == "upstream")
        .await;
    rig
}

/// Asserts that nothing went wrong, and returns the number of unloads.
#[track_caller]
pub(crate) fn unloads(rig: &Rig) -> usize {
    let card = rig.card.lock().unwrap();
    assert_eq!(card.violations, [""; 0]);
    card.unloads
}

/// Has the answer to "long" wait for the token.
async fn long_answer(rig: &Rig) -> (CancellationToken, tokio::task::JoinHandle<Answer>) {
    let end = CancellationToken::new();
    let gate = end.clone();
    rig.upstream.script(move |request| {
        let mut reply = obliging(request);
        reply.steps.splice(
            1..1,
            (request.last().1 == "long").then(|| Step::Await(gate.clone())),
        );
        reply
    });
    let answer = rig.begin("long");
    until("the long answer runs", || rig.upstream.open() == 1).await;
    (end, answer)
}

#[tokio::test]
async fn each_kind_of_server_is_unloaded_and_comfyuis_memory_is_awaited() {
    for kind in [
        Kind::LlamaSwap,
        Kind::Ollama,
        Kind::LlamaRouter,
        Kind::LmStudio,
    ] {
        let rig = shared(kind, "").await;
        rig.upstream.setup().key = Some("k");
        let answer = answer_to(
            rig.post(CHAT, &streamed(&[user("draw a fox")]))
                .bearer_auth("k"),
        )
        .await
        .whole("stop");
        assert_has(answer.text, &["Open picture", "Here you are."]);
        assert_eq!(unloads(&rig), 1, "{kind:?}");
        until("the drawing is logged", || {
            rig.log().contains("drawing done")
        })
        .await;
        assert_lacks(rig.log(), &["free=0.00s", "fox"]);
    }
}

#[tokio::test]
async fn unload_url_covers_any_other_server() {
    for (kind, path) in [
        (Kind::Plain, "/sleep?level=1"),
        (Kind::KoboldCpp, "/sleep?level=1"),
        (Kind::Plain, "/v1/model/unload"),
    ] {
        let rig = Rig::prepare("");
        rig.upstream.setup().kind = kind;
        rig.write(
            "drawthru.toml",
            format!(
                "[gpu]\nshare = true\nunload_url = '{}{path}'",
                rig.upstream.server.url
            ),
        );
        let rig = rig.run().await;
        // The first finds nothing loaded.
        rig.say("/draw a fox").await.link();
        let before = unloads(&rig);
        rig.say("draw a fox").await.link();
        assert_eq!(unloads(&rig), before + 1, "{kind:?}");
    }
}

#[tokio::test]
async fn a_failed_unload_is_reported_and_nothing_is_drawn() {
    for (kind, why) in [
        (Kind::LlamaSwap, "it is stuck"),
        (Kind::Plain, "set gpu.unload_url"),
        (Kind::KoboldCpp, "set gpu.unload_url"),
    ] {
        let rig = shared(kind, "").await;
        rig.upstream.setup().fails_to_unload = true;
        rig.say("draw a fox").await.whole("stop").failed(why);
        assert!(!rig.comfy.was_asked("/prompt"));
    }
}

#[tokio::test]
async fn a_running_answer_ends_first_and_new_requests_are_held_but_not_those_that_load_nothing() {
    let rig = shared(Kind::LlamaSwap, "gpu.ignore_models = ['cpu*']").await;
    let (end, long) = long_answer(&rig).await;
    let drawing = rig.begin("/draw a fox");
    rig.until_status(|status| status["gpu"]["drawings_waiting"] == 1)
        .await;
    let requests = [
        rig.post(CHAT, &whole(&[user("hi")])),
        rig.post("/drawthru/off/v1/embeddings", &json!({})),
        rig.get("/props"),
        rig.get("/upstream/m/x"),
        rig.get("/slots?model=m"),
    ];
    let held = requests.map(|request| tokio::spawn(status_of(request)));
    rig.until_status(|status| status["gpu"]["requests_waiting"] == 5)
        .await;

    let on_cpu = and(whole(&[user("hi")]), json!({"model": "cpu-embed"}));
    let audio = || rig.http.post(rig.url("/v1/audio/transcriptions"));
    let form = reqwest::multipart::Form::new()
        .text("file", "x".repeat(1 << 20))
        .text("model", "cpu-whisper");
    for request in [
        rig.get("/v1/models"),
        rig.get("/logs/stream"),
        rig.post(CHAT, &on_cpu),
        rig.post("/v1/embeddings", &on_cpu),
        rig.get("/slots?model=cpu-embed"),
        audio().multipart(form),
        audio()
            .header("content-type", "application/x-www-form-urlencoded")
            .body("model=cpu-whisper"),
    ] {
        assert_eq!(status_of(request).await, 200);
    }
    end.cancel();
    long.await.unwrap().whole("stop");
    assert_has(
        drawing.await.unwrap().raw,
        &["Waiting for other answers", "Open picture"],
    );
    for request in held {
        assert_eq!(request.await.unwrap(), 200);
    }
    assert!(
        unloads(&rig) == 1
            && rig
                .card
                .lock()
                .unwrap()
                .models
                .contains(&"cpu-embed".into())
    );
}

#[tokio::test]
async fn eight_drawings_among_running_chats_cost_two_unloads_at_most() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.upstream
        .script(|request| obliging(request).paced(Duration::from_millis(20)));
    let answers: Vec<_> = (0..16)
        .map(|n| {
            rig.begin(&if n % 2 == 0 {
                format!("draw fox {n}")
            } else {
                "hi".into()
            })
        })
        .collect();
    for answer in answers {
        answer.await.unwrap().whole("stop");
    }
    assert!(rig.stored() == 8 && unloads(&rig) <= 2);
}

#[tokio::test]
async fn a_series_of_draw_commands_costs_one_unload_and_stopping_frees_the_gpu() {
    let mut rig = shared(Kind::LlamaSwap, "").await;
    rig.say("hi").await;
    for _ in 0..4 {
        rig.say("/draw a fox").await.link();
    }
    assert!(unloads(&rig) == 1 && rig.card.lock().unwrap().comfy);
    rig.process().terminate();
    assert!(rig.process().child.wait().unwrap().success() && !rig.card.lock().unwrap().comfy);
}

#[tokio::test]
async fn what_a_killed_process_left_on_the_gpu_is_freed_by_the_next() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.say("/draw a fox").await.link();
    let rig = rig.run().await;
    rig.say("hi").await.whole("stop");
    assert_eq!(unloads(&rig), 0);
}

#[tokio::test]
async fn the_picture_reaches_the_client_before_the_model_is_loaded_again() {
    let rig = shared(Kind::LlamaSwap, "gpu.reply_first = '0s'").await;
    let _never = rig.comfy.hang_at("/free");
    let mut response = rig
        .post(CHAT, &streamed(&[user("draw a fox")]))
        .send()
        .await
        .unwrap();
    read_until(&mut response, "Open picture").await;
    assert_eq!(rig.upstream.take().len(), 1);
}

#[tokio::test]
async fn a_drawing_that_waited_too_long_fails_and_lets_the_held_requests_go() {
    let rig = shared(Kind::LlamaSwap, "gpu.wait = '1s'").await;
    let (end, long) = long_answer(&rig).await;
    let drawing = rig.begin("/draw a fox");
    rig.until_status(|status| status["gpu"]["drawings_waiting"] == 1)
        .await;
    rig.say("hi").await.whole("stop");
    drawing.await.unwrap().failed("gpu.wait");
    end.cancel();
    long.await.unwrap().whole("stop");
    assert_eq!(unloads(&rig), 0);
}

#[tokio::test]
async fn a_cancelled_job_keeps_the_gpu_until_it_has_left_the_queue() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let end = CancellationToken::new();
    rig.comfy.next_job(Fate::Deaf(end.clone()));
    let drawing = rig.begin("/draw a fox");
    until("the job runs", || !rig.comfy.is_idle()).await;
    drawing.abort();
    let chat = rig.begin("hi");
    until("it was interrupted in vain", || {
        rig.comfy.world().interrupts.len() >= 3
    })
    .await;
    assert_eq!(rig.status().await["gpu"]["requests_waiting"], 1);
    end.cancel();
    chat.await.unwrap().whole("stop");
    assert_eq!(unloads(&rig), 0);
}

#[tokio::test]
async fn a_held_stream_is_kept_alive_and_a_late_error_is_a_line_and_an_event() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let end = rig.comfy.slow_job();
    let _drawing = rig.begin("/draw a fox");
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.upstream
        .script(|_| Reply::json(429, json!({"error": {"message": "slow down"}})));
    let mut held = rig
        .post(CHAT, &streamed(&[user("hi")]))
        .send()
        .await
        .unwrap();
    let start = read_until(&mut held, "Waiting for the GPU").await
        + &read_until(&mut held, ": keep-alive").await;
    end.cancel();
    let answer = Answer::parse(200, start + &held.text().await.unwrap()).await;
    assert_eq!(
        (
            answer.text.contains("slow down"),
            &*answer.errors,
            answer.dones
        ),
        (true, &[json!({"message": "slow down"})][..], 0)
    );
}

#[tokio::test]
async fn somebody_elses_job_is_awaited_and_left_alone() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.say("/draw a fox").await.link();
    let end = rig.comfy.slow_job();
    rig.comfy.queue_foreign_job("theirs").await;
    let chat = rig.begin("hi");
    rig.until_status(|status| status["gpu"]["changing_hands"] == true)
        .await;
    end.cancel();
    chat.await.unwrap().whole("stop");
    assert!(unloads(&rig) == 0 && rig.comfy.world().interrupts.is_empty());
}

#[tokio::test]
async fn a_review_is_upstream_work() {
    let rig = shared(Kind::LlamaSwap, "[review]\nenabled = true\nmax_tries = 2").await;
    rig.upstream.script(|request| {
        if request.images().is_empty() {
            obliging(request)
        } else {
            says(request, "RETRY", &[])
        }
    });
    rig.say("draw a fox").await.whole("stop").link();
    assert_eq!(unloads(&rig), 2);
}

#[tokio::test]
async fn a_comfyui_that_is_down_costs_no_unload() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.comfy.kill();
    rig.say("draw a fox")
        .await
        .whole("stop")
        .failed("cannot be reached");
    assert_eq!(unloads(&rig), 0);
}

#[tokio::test]
async fn a_comfyui_that_llama_swap_runs_is_started_by_its_root_and_never_unloaded() {
    let rig = Rig::prepare("gpu.share = true");
    rig.upstream.setup().kind = Kind::LlamaSwap;
    rig.card.lock().unwrap().models.push("comfyui_auto".into());
    rig.comfy.world().hosted = Some(false);
    let mut command = rig.command(BINARY);
    command.args(["--comfyui", &format!("{}/comfyui", rig.comfy.server.url)]);
    let rig = rig.run_as(&mut command).await;
    rig.say("draw a fox").await.whole("stop").link();
    assert!(
        unloads(&rig) == 1
            && rig
                .card
                .lock()
                .unwrap()
                .models
                .contains(&"comfyui_auto".into())
    );
    assert_eq!(
        rig.comfy
            .world()
            .requests
            .iter()
            .map(|(path, _)| &**path)
            .find(|path| *path != "/running"),
        Some("/comfyui/")
    );
}

#[tokio::test]
async fn the_draw_subcommand_takes_its_turn_through_the_running_proxy() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let (end, long) = long_answer(&rig).await;
    let mut command = rig.command(BINARY);
    command.args([
        "draw",
        "a fox",
        "--listen",
        rig.url("").trim_start_matches("http://"),
    ]);
    let drawn = tokio::task::spawn_blocking(move || outcome(&mut command));
    rig.until_status(|status| status["gpu"]["drawings_waiting"] == 1)
        .await;
    end.cancel();
    long.await.unwrap().whole("stop");
    assert!(
        drawn.await.unwrap().0
            && unloads(&rig) == 1
            && rig.home.path().join("picture-1.png").exists()
    );
}

#[tokio::test]
async fn a_chat_outwaits_any_number_of_drawings_that_move() {
    let rig = shared(Kind::LlamaSwap, "gpu.wait = '2s'").await;
    rig.comfy.world().step_time = Duration::from_millis(25);
    let start = rig.comfy.slow_job();
    let drawings: Vec<_> = (0..10).map(|_| rig.begin("/draw a fox")).collect();
    until("all are queued", || rig.comfy.world().pending.len() == 9).await;
    start.cancel();
    assert_has(rig.say("hi").await.whole("stop").text, &["stand-in"]);
    assert!(drawings.iter().all(tokio::task::JoinHandle::is_finished) && unloads(&rig) == 0);
}

#[tokio::test]
async fn a_comfyui_that_keeps_its_models_on_the_gpu_is_made_to_drop_them() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.comfy.world().keeps_models = true;
    rig.say("draw a fox").await.whole("stop").link();
    rig.say("hi").await.whole("stop");
    assert_eq!(unloads(&rig), 1);
}

/// Each case takes the 20 s that a silent ComfyUI is given.
#[tokio::test]
async fn chat_goes_ahead_of_a_comfyui_that_is_silent_at_any_stage() {
    let stages = ["/prompt", "/history", "/view", "/queue", "/system_stats"];
    futures_util::future::join_all(stages.map(async |stage| {
        let rig = shared(Kind::LlamaSwap, "").await;
        until("the check at start-up has ended", || {
            rig.log().contains("GPU:")
        })
        .await;
        rig.comfy.world().requests.clear();
        let hang = rig.comfy.hang_at(stage);
        let drawing = rig.begin("/draw a fox");
        until(stage, || rig.comfy.was_asked(stage)).await;
        // The request that hangs may have been the regular one about ComfyUI's health.
        rig.until_status(|status| {
            status["gpu"]["holder"] == "comfyui" || status["gpu"]["changing_hands"] == true
        })
        .await;
        // The drawing's connection may have been idle for just as long as drawthru allows.
        let chat = crate::support::client().post(rig.url(CHAT));
        let chat = answer_to(chat.json(&streamed(&[user("hi")]))).await;
        assert_has(chat.whole("stop").text, &["stand-in"]);
        assert_has(rig.log(), &["the upstream gets the GPU anyway"]);
        hang.cancel();
        drawing.await.unwrap().link();
        if stage == "/view" {
            until("its memory is freed after all", || {
                !rig.card.lock().unwrap().comfy
            })
            .await;
        }
    }))
    .await;
}

#[tokio::test]
async fn a_failing_queue_is_not_an_idle_one() {
    for status in [500, 502, 401] {
        let rig = shared(Kind::LlamaSwap, "").await;
        rig.say("/draw a fox").await.link();
        let end = rig.comfy.slow_job();
        rig.comfy.queue_foreign_job("theirs").await;
        rig.comfy.world().requests.clear();
        rig.comfy.world().outages = vec![("/queue", status)];
        let chat = rig.begin("hi");
        until("the queue has failed for seconds", || {
            rig.comfy.times_asked("/queue") >= 20
        })
        .await;
        assert!(!chat.is_finished() && !rig.comfy.was_asked("/free"));
        rig.comfy.world().outages.clear();
        end.cancel();
        chat.await.unwrap().whole("stop");
        assert_eq!(unloads(&rig), 0);
    }
}

#[tokio::test]
async fn a_llama_swap_that_fails_to_say_what_runs_may_still_host_comfyui() {
    let rig = Rig::prepare("gpu.share = true");
    rig.upstream.setup().kind = Kind::LlamaSwap;
    rig.comfy.world().hosted = Some(false);
    rig.comfy.world().outages = vec![("/running", 502)];
    let mut command = rig.command(BINARY);
    command.args(["--comfyui", &format!("{}/comfyui", rig.comfy.server.url)]);
    let rig = rig.run_as(&mut command).await;
    rig.say("hi").await.whole("stop");
    assert!(!rig.comfy.was_asked("/comfyui"));
    rig.say("/draw a fox").await.link();
}
