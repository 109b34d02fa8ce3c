//! What goes on around an answer on one GPU: the warm-up, the jobs of ComfyUI's own page, and showing the wait.

use std::time::Duration;

use crate::{
    gpu::{shared, unloads},
    prelude::*,
};

const TITLE: &str = "### Task:\nGenerate a title.\n<chat_history>\nUSER: a fox\n</chat_history>";

fn is_warm_up(request: &Request) -> bool {
    request.json["max_tokens"] == 1
}

/// A model whose warm-up goes on until it is cancelled.
fn never_warm(request: &Request) -> Reply {
    Reply {
        gate: is_warm_up(request).then(CancellationToken::new),
        ..obliging(request)
    }
}

/// The requests up to the next warm-up, and that one.
async fn until_warm_up(rig: &Rig) -> Vec<Request> {
    let mut requests = Vec::new();
    until("a warm-up has come", || {
        requests.extend(rig.upstream.take());
        requests.last().is_some_and(is_warm_up)
    })
    .await;
    requests
}

/// How many warm-ups were done, have failed and were cancelled.
async fn outcomes(rig: &Rig) -> Vec<u64> {
    let mut counts = Vec::new();
    for outcome in ["done", "failed", "cancelled"] {
        counts.push(
            rig.metric(&format!("warm_ups_total{{outcome=\"{outcome}\"}}"))
                .await,
        );
    }
    counts
}

/// Several times as long as a warm-up waits.
async fn assert_no_warm_up(rig: &Rig) {
    tokio::time::sleep(Duration::from_secs(4)).await;
    assert!(!rig.upstream.take().iter().any(is_warm_up));
}

#[tokio::test]
async fn the_last_request_is_sent_again_for_one_token_once_comfyui_is_free() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let limits = json!({"max_completion_tokens": 900});
    rig.send(&and(streamed(&[user("draw a fox")]), limits))
        .await
        .link();
    let [_, last, warm_up] = &until_warm_up(&rig).await[..] else {
        panic!("not two rounds and a warm-up");
    };
    let one_token = json!({"max_tokens": 1, "max_completion_tokens": 1});
    assert_eq!(warm_up.json, and(last.json.clone(), one_token));
    assert_eq!(unloads(&rig), 1);
    assert_no_warm_up(&rig).await;
    assert_eq!(outcomes(&rig).await, [1, 0, 0]);
}

#[tokio::test]
async fn a_warm_up_that_is_refused_counts_as_failed() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.upstream.script(|request| {
        if is_warm_up(request) {
            Reply::json(400, "no")
        } else {
            obliging(request)
        }
    });
    rig.say("draw a fox").await.link();
    until_warm_up(&rig).await;
    assert_no_warm_up(&rig).await;
    assert_eq!(outcomes(&rig).await, [0, 1, 0]);
}

#[tokio::test]
async fn a_warm_up_reads_what_the_next_message_begins_with() {
    let rig = shared(Kind::LlamaSwap, "draw.reply_after = false").await;
    let mut chat = Vec::new();
    let mut warmed = Vec::new();
    for text in ["draw a fox", "draw an owl"] {
        chat.push(user(text));
        chat.push(assistant(&rig.chat(&chat).await.text));
        warmed = until_warm_up(&rig).await.pop().unwrap().messages().to_vec();
    }
    chat.push(user("thanks"));
    rig.chat(&chat).await;
    assert_eq!(warmed.len(), 7);
    assert_eq!(rig.upstream.last().messages()[..7], warmed);
}

#[tokio::test]
async fn a_warm_up_gives_way_to_a_title_and_comes_again_after_it() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.upstream.script(never_warm);
    rig.say("draw a fox").await.link();
    until_warm_up(&rig).await;
    rig.send(&whole(&[user(TITLE)])).await.whole("stop");
    let requests = until_warm_up(&rig).await;
    assert_eq!((requests.len(), rig.upstream.open()), (2, 1));

    // A drawing does not wait for it either.
    rig.say("/draw an owl").await.link();
    assert_no_warm_up(&rig).await;
    assert_eq!(outcomes(&rig).await, [0, 0, 2]);
}

#[tokio::test]
async fn no_warm_up_follows_what_it_would_not_help() {
    let drawing = || (CHAT, streamed(&[user("draw a fox")]));
    let other_model = and(whole(&[user(TITLE)]), json!({"model": "small"}));
    let rows = [
        ("", vec![drawing(), (CHAT, streamed(&[user("hi")]))]),
        ("", vec![drawing(), (CHAT, other_model)]),
        ("", vec![(CHAT, streamed(&[user("/draw a fox")]))]),
        (
            "",
            vec![("/v1/images/generations", json!({"prompt": "a fox"}))],
        ),
        ("gpu.warm_up = false", vec![drawing()]),
        ("gpu.reply_first = '0s'", vec![drawing()]),
        ("gpu.ignore_models = ['m']", vec![drawing()]),
    ];
    let row = async |(settings, requests): (&str, Vec<(&str, Value)>)| {
        let rig = shared(Kind::LlamaSwap, settings).await;
        for (path, body) in requests {
            assert_eq!(answer_to(rig.post(path, &body)).await.status, 200);
        }
        // On a slow machine, one may have come between two requests.
        rig.upstream.take();
        assert_no_warm_up(&rig).await;
    };
    futures_util::future::join_all(rows.map(row)).await;
}

#[tokio::test]
async fn no_warm_up_follows_a_drawing_that_came_while_the_chat_still_drew() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let job = rig.comfy.slow_job();
    let chat = rig.begin("draw a fox");
    until("the job runs", || !rig.comfy.is_idle()).await;
    let typed = rig.begin("/draw an owl");
    rig.until_status(|status| status["gpu"]["working"] == 2)
        .await;
    job.cancel();
    chat.await.unwrap().link();
    typed.await.unwrap().link();
    assert_no_warm_up(&rig).await;
}

#[tokio::test]
async fn a_warm_up_gives_way_to_comfyuis_page() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.upstream.script(never_warm);
    rig.say("draw a fox").await.link();
    until_warm_up(&rig).await;
    let _job = rig.comfy.slow_job();
    rig.comfy.queue_foreign_job("page").await;
    until("it is cancelled", || rig.upstream.open() == 0).await;
}

#[tokio::test]
async fn a_chat_that_waits_for_comfyuis_page_holds_up_no_drawing_and_waits_only_so_long() {
    let rig = shared(Kind::LlamaSwap, "gpu.wait = '3s'").await;
    let _job = rig.comfy.slow_job();
    rig.comfy.queue_foreign_job("page").await;
    let asked = rig.comfy.times_asked("/queue");
    let chat = rig.begin("hi");
    until("it waits", || rig.comfy.times_asked("/queue") > asked + 2).await;
    assert_eq!(rig.status().await["gpu"]["working"], 0);
    chat.await.unwrap().whole("stop");
    assert_has(rig.log(), &["still running other jobs"]);
}

#[tokio::test]
async fn a_model_is_not_loaded_onto_a_job_from_comfyuis_page() {
    for kind in [Kind::LlamaSwap, Kind::Plain] {
        let rig = shared(kind, "").await;
        let job = rig.comfy.slow_job();
        rig.comfy.queue_foreign_job("page").await;
        let asked = rig.comfy.times_asked("/queue");
        let answer = rig.begin("hi");
        until("it waits", || rig.comfy.times_asked("/queue") > asked + 2).await;
        assert!(rig.upstream.take().is_empty());
        job.cancel();
        answer.await.unwrap().whole("stop");
        assert_eq!(unloads(&rig), 0);
    }
}

#[tokio::test]
async fn what_the_page_left_is_freed_for_a_load_and_for_nothing_else() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let frees = rig.comfy.times_asked("/free");
    rig.say("hi").await.whole("stop");
    let job = rig.comfy.slow_job();
    rig.comfy.queue_foreign_job("page").await;
    rig.say("hi").await.whole("stop");
    assert_eq!(rig.comfy.times_asked("/free"), frees);

    job.cancel();
    until("the job has ended", || rig.comfy.is_idle()).await;
    // The model's ttl runs out.
    {
        let mut card = rig.card.lock().unwrap();
        card.models.clear();
        card.violations.clear();
    }
    rig.say("hi").await.whole("stop");
    assert_eq!(unloads(&rig), 0);
}

/// Open WebUI's status lines, and the first word of each text between them.
fn as_open_webui_shows(answer: &Answer) -> Vec<String> {
    let shown = answer.chunks.iter().filter_map(|chunk| {
        let status = &chunk["event"]["data"];
        match status["description"].as_str() {
            Some(_) if status["done"] == true => Some("(no status)"),
            Some(line) => line.split(',').next(),
            None => chunk["choices"][0]["delta"]["content"]
                .as_str()?
                .split_whitespace()
                .next(),
        }
    });
    let mut shown: Vec<String> = shown.map(str::to_owned).collect();
    shown.dedup();
    shown
}

#[tokio::test]
async fn open_webui_gets_progress_as_a_status_line_that_ends() {
    let rig = shared(Kind::LlamaSwap, "").await;
    let say = |text| {
        rig.post(CHAT, &streamed(&[user(text)]))
            .header("x-openwebui-chat-id", "1")
    };
    let job = rig.comfy.slow_job();
    let drawing = tokio::spawn(answer_to(say("draw a fox")));
    until("the job runs", || !rig.comfy.is_idle()).await;
    let held = say("hi").send().await.unwrap();
    job.cancel();

    let drawing = drawing.await.unwrap().whole("stop");
    let shown = as_open_webui_shows(&drawing);
    assert_eq!(shown[0], "Writing the prompt");
    assert_eq!(
        shown[shown.len() - 6..],
        ["Drawing", "(no status)", "[Open", "Here", "you", "are."]
    );
    assert_eq!(drawing.reasoning, "");

    let held = as_open_webui_shows(&Answer::read(held).await.whole("stop"));
    assert_eq!(
        held[..4],
        [
            "Waiting for the GPU",
            "Loading the language model",
            "(no status)",
            "I"
        ]
    );
}
