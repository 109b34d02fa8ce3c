//! Servers that die, disks that fail, signals, and limits.

use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::prelude::*;

const STAGES: [&str; 6] = ["/upload", "/ws", "/prompt", "/queue", "/history", "/view"];

async fn shared_gpu(settings: &str) -> Rig {
    let rig = Rig::prepare(&format!("gpu.share = true\n{settings}")).with_editing();
    let rig = crate::gpu::run_sharing(rig, Kind::LlamaSwap).await;
    rig.comfy.world().requests.clear();
    rig
}

/// Starts an edit, and returns once it hangs at `stage`.
async fn edit_until(
    rig: &Rig,
    stage: &'static str,
) -> (CancellationToken, tokio::task::JoinHandle<Answer>) {
    let hang = rig.comfy.hang_at(stage);
    // With a socket, a job that ends is followed without the queue.
    rig.comfy.world().no_socket = stage == "/queue";
    let answer = tokio::spawn(answer_to(rig.post(
        CHAT,
        &streamed(&[with_image(
            "/draw a --workflow retouch",
            &data_url(&paint(8, 8, 0)),
        )]),
    )));
    until(stage, || rig.comfy.was_asked(stage)).await;
    (hang, answer)
}

/// Asserts that no job or turn is left over, and that both sides work.
async fn assert_recovered(rig: &Rig) {
    rig.say("hi").await.whole("stop");
    assert!(rig.comfy.is_idle() && rig.card.lock().unwrap().violations.is_empty());
    rig.say("/draw a fox").await.link();
}

#[tokio::test]
async fn comfyui_killed_or_restarted_at_any_stage_ends_in_a_clear_message() {
    let cases = STAGES
        .into_iter()
        .flat_map(|stage| [(stage, false), (stage, true)])
        .filter(|case| *case != ("/ws", true));
    futures_util::future::join_all(cases.map(async |(stage, restarts)| {
        let rig = shared_gpu("").await;
        let (hang, answer) = edit_until(&rig, stage).await;
        rig.comfy.kill();
        hang.cancel();
        if restarts {
            rig.comfy.server.start();
        }
        let answer = answer.await.unwrap().whole("stop");
        // An upload is sent again, and a file that was saved outlives a restart.
        if restarts && ["/upload", "/view"].contains(&stage) {
            assert_eq!(answer.links().len(), 1)
        } else {
            answer.failed("ComfyUI")
        }
        if !restarts {
            rig.comfy.server.start();
        }
        assert_recovered(&rig).await;
    }))
    .await;
}

#[tokio::test]
async fn comfyui_hung_at_any_stage_ends_in_a_clear_message_or_a_picture() {
    futures_util::future::join_all(STAGES.map(async |stage| {
        let rig = shared_gpu("comfyui.timeout = '3s'").await;
        let (hang, answer) = edit_until(&rig, stage).await;
        let answer = answer.await.unwrap().whole("stop");
        if stage == "/ws" {
            assert_eq!(answer.links().len(), 1)
        } else {
            answer.failed("ComfyUI")
        }
        hang.cancel();
        assert_recovered(&rig).await;
    }))
    .await;
}

#[tokio::test]
async fn the_upstream_dying_during_a_drawing_does_not_lose_the_picture() {
    let rig = shared_gpu("review.enabled = true").await;
    let (end, answer) = (rig.comfy.slow_job(), rig.begin("draw a fox"));
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.upstream.server.kill();
    end.cancel();
    assert_has(
        answer.await.unwrap().whole("stop").text,
        &["Open picture", "did not answer"],
    );
    rig.say("/draw a fox").await.link();
    rig.upstream.server.start();
    assert_recovered(&rig).await;
}

#[tokio::test]
async fn a_picture_that_cannot_be_stored_comes_inline_with_no_dead_link() {
    let rig = Rig::prepare("");
    rig.write("pictures", "a file where the folder should be");
    let rig = rig.run().await;
    let answer = rig.say("draw a fox").await.whole("stop");
    assert_eq!(decode(answer.text.split(')').next().unwrap()).width(), 64);
    assert!(answer.links().is_empty() && answer.text.contains("could not be saved"));
}

#[tokio::test]
async fn every_link_that_was_sent_outlives_a_kill_at_any_moment() {
    let (mut rig, mut links) = (Rig::start("").await, Vec::new());
    for round in 0..12 {
        let requests = (0..4).map(|_| rig.post(CHAT, &whole(&[user("/draw a fox")])).send());
        let mut answers: Vec<_> = requests
            .map(|request| tokio::spawn(async { request.await.ok()?.text().await.ok() }))
            .collect();
        let first = answers.remove(0).await.unwrap();
        tokio::time::sleep(Duration::from_millis(round * 2)).await;
        rig.process().kill();
        for raw in futures_util::future::join_all(answers)
            .await
            .into_iter()
            .flatten()
            .chain([first])
            .flatten()
        {
            links.push(Answer::parse(200, raw).await.link().to_owned());
        }
        rig = rig.run().await;
    }
    for link in links {
        image::load_from_memory(&rig.fetch(&link).await).unwrap();
        assert!(
            rig.path(&format!("pictures/{}", link.rsplit('/').next().unwrap()))
                .with_extension("json")
                .exists()
        );
    }
}

#[tokio::test]
async fn sigterm_lets_an_answer_finish_but_not_a_log_stream() {
    let mut rig = Rig::start("").await;
    rig.upstream.script(|request| {
        if request.method == "GET" {
            Reply::events(vec![Step::Await(CancellationToken::new())])
        } else {
            obliging(request)
        }
    });
    let (_log, end, answer) = (
        rig.get("/logs/stream").send().await.unwrap(),
        rig.comfy.slow_job(),
        rig.begin("draw a fox"),
    );
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.process().terminate();
    until("it is stopping", || rig.log().contains("stopping")).await;
    end.cancel();
    assert_has(
        answer.await.unwrap().whole("stop").text,
        &["Open picture", "Here you are."],
    );
    until("it has ended", || {
        rig.process()
            .child
            .try_wait()
            .unwrap()
            .is_some_and(|status| status.success())
    })
    .await;
    assert_lacks(rig.log(), &["cut short"]);
}

#[tokio::test]
async fn a_second_signal_withdraws_the_job_and_frees_the_gpu() {
    let mut rig = shared_gpu("").await;
    let (_never, _response) = (
        rig.comfy.slow_job(),
        rig.post(CHAT, &streamed(&[user("/draw a fox")]))
            .send()
            .await
            .unwrap(),
    );
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.process().terminate();
    until("it is stopping", || rig.log().contains("stopping")).await;
    rig.process().terminate();
    rig.process().child.wait().unwrap();
    assert!(rig.comfy.is_idle() && !rig.card.lock().unwrap().comfy);
}

/// A rig whose process runs under a `ulimit`.
async fn limited(limit: &str) -> Rig {
    let rig = Rig::prepare("");
    let mut command = rig.command("/bin/sh");
    command.args(["-c", &format!("ulimit {limit} && exec \"$0\""), BINARY]);
    rig.run_as(&mut command).await
}

#[tokio::test]
async fn running_out_of_file_descriptors_does_not_end_the_accept_loop() {
    let rig = limited("-n 64").await;
    let crowd = futures_util::future::join_all((0..100).map(|_| rig.connect())).await;
    until("accepting fails", || {
        rig.log().contains("could not be accepted")
    })
    .await;
    drop(crowd);
    rig.say("draw a fox").await.link();
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn each_limit_on_size_refuses_under_a_cap_on_memory() {
    let rig = limited("-d 300000").await;
    let head = format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\n");
    assert_has(
        rig.raw(&format!(
            "{head}Content-Length: 999999999999\r\nExpect: 100-continue\r\n\r\n"
        ))
        .await,
        &["HTTP/1.1 413", "128 MiB"],
    );

    let (mut socket, megabyte) = (
        rig.connect().await,
        format!("100000\r\n{}\r\n", " ".repeat(1 << 20)),
    );
    socket
        .write_all(format!("{head}Transfer-Encoding: chunked\r\n\r\n").as_bytes())
        .await
        .unwrap();
    let mut sent = 0;
    while sent < 1000 && socket.write_all(megabyte.as_bytes()).await.is_ok() {
        sent += 1;
    }
    assert!((128..200).contains(&sent), "{sent}");
    assert_eq!(
        status_of(
            rig.http
                .post(rig.url(CHAT))
                .body(format!("{{\"messages\":[{}0]}}", "0,".repeat(8 << 20)))
        )
        .await,
        413
    );

    let endless = bytes::Bytes::from(vec![b'x'; 1 << 20]);
    rig.upstream
        .script(move |_| Reply::events(vec![Step::Send(endless.clone()); 1000]));
    assert_has(&rig.say("hi").await.errors[0], &["16 MiB"]);
    rig.say("/draw a fox").await.link();
}

#[tokio::test]
async fn the_65th_drawing_is_refused() {
    let rig = Rig::start("").await;
    let _never = rig.comfy.slow_job();
    let _waiting: Vec<_> = (0..64).map(|_| rig.begin("/draw a fox")).collect();
    rig.until_status(|status| status["drawings"] == 64).await;
    rig.say("/draw a fox").await.failed("64 drawings");
}

#[tokio::test]
async fn a_stalled_reader_stalls_the_upstream() {
    let rig = Rig::start("").await;
    let token = bytes::Bytes::from(event(json!({"content": "x".repeat(1 << 20)}), None));
    rig.upstream
        .script(move |_| Reply::events(vec![Step::Send(token.clone()); 48]));
    let stalled = rig
        .post(CHAT, &streamed(&[user("hi")]))
        .send()
        .await
        .unwrap();
    // Another client has read all of the same stream meanwhile.
    let size = rig
        .post(CHAT, &streamed(&[user("hi")]))
        .send()
        .await
        .unwrap()
        .bytes()
        .await
        .unwrap()
        .len();
    assert_eq!(
        (rig.upstream.open(), stalled.bytes().await.unwrap().len()),
        (1, size)
    );
}

/// This takes the minute that a stalled client is given.
#[tokio::test]
async fn clients_that_trickle_or_stall_are_dropped_and_give_the_gpu_up() {
    let rig = shared_gpu("").await;
    let token = bytes::Bytes::from(event(json!({"content": "x".repeat(1 << 20)}), None));
    rig.upstream
        .script(move |_| Reply::events(vec![Step::Send(token.clone()); 1000]));
    let _stalled = rig
        .post(CHAT, &streamed(&[user("hi")]))
        .send()
        .await
        .unwrap();
    let trickling_head = async {
        let mut socket = rig.connect().await;
        socket.write_all(b"GET / HTTP/1.1\r\nX: ").await.unwrap();
        while socket.write_all(b"x").await.is_ok() {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    let half_a_body =
        format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{");
    let all = async {
        tokio::join!(
            trickling_head,
            rig.raw(&half_a_body),
            rig.say("/draw a fox")
        )
    };
    let ((), refusal, drawing) = tokio::time::timeout(Duration::from_secs(280), all)
        .await
        .unwrap();
    assert_has(refusal, &["HTTP/1.1 408"]);
    drawing.link();
}

#[tokio::test]
async fn a_hung_upstream_fails_the_unload_but_holds_no_picture_back() {
    let (rig, hang) = (shared_gpu("").await, CancellationToken::new());
    let end = rig.comfy.slow_job();
    let mut response = rig
        .post(CHAT, &streamed(&[user("draw a fox")]))
        .send()
        .await
        .unwrap();
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.upstream.setup().hangs = Some(hang.clone());
    end.cancel();
    read_until(&mut response, "Open picture").await;
    until("the next round hangs", || rig.upstream.open() == 1).await;
    drop(response);
    rig.say("/draw a fox").await.failed("could not be unloaded");
    hang.cancel();
    assert_recovered(&rig).await;
}

#[tokio::test]
async fn one_failed_request_loses_no_picture_no_job_and_no_memory() {
    let rig = shared_gpu("").await;
    rig.comfy.world().hiccups = vec!["/view", "/queue"];
    rig.say("/draw a fox").await.link();
    rig.comfy.world().hiccups = vec!["/queue", "/system_stats"];
    assert_recovered(&rig).await;

    let (_never, client) = (rig.comfy.slow_job(), rig.begin("/draw a fox"));
    until("the job runs", || !rig.comfy.is_idle()).await;
    rig.comfy.world().hiccups = vec!["/queue"; 2];
    client.abort();
    assert_recovered(&rig).await;
}

#[tokio::test]
async fn a_stop_hands_over_the_picture_that_is_stored() {
    let mut rig = Rig::start("").await;
    rig.upstream.script(|request| match request.last().0 {
        "tool" => Reply {
            gate: Some(CancellationToken::new()),
            ..obliging(request)
        },
        _ => obliging(request),
    });
    let waits_for_model = tokio::spawn(answer_to(rig.post(CHAT, &whole(&[user("draw a fox")]))));
    until("the first picture is stored", || rig.stored() == 1).await;
    rig.comfy
        .world()
        .fates
        .extend([Fate::Succeeds, Fate::Runs(CancellationToken::new())]);
    let waits_for_comfy = tokio::spawn(answer_to(
        rig.post("/v1/images/generations", &json!({"prompt": "a", "n": 2})),
    ));
    until("the second is drawn", || rig.comfy.world().fates.is_empty()).await;
    rig.process().terminate();
    until("it is stopping", || rig.log().contains("stopping")).await;
    tokio::time::sleep(Duration::from_millis(500)).await;
    rig.process().terminate();
    assert_has(
        waits_for_model.await.unwrap().whole("stop").text,
        &["Open picture", "is stopping"],
    );
    assert_has(
        waits_for_comfy.await.unwrap().raw,
        &["b64_json", "is stopping"],
    );
}

#[tokio::test]
async fn a_stop_lets_a_download_finish() {
    let mut rig = Rig::start("").await;
    let name = format!("{}.png", "1".repeat(32));
    rig.write(&format!("pictures/{name}"), vec![7; 40 << 20]);
    let download = rig
        .get(&format!("/drawthru/pictures/{name}"))
        .send()
        .await
        .unwrap();
    rig.process().terminate();
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(download.bytes().await.unwrap().len(), 40 << 20);
}

#[tokio::test]
async fn a_stream_that_breaks_right_behind_its_head_still_has_its_head() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        let broken = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\nzz\r\n";
        while let Ok((mut socket, _)) = listener.accept().await {
            let _ = socket.read(&mut [0; 16384]).await;
            let _ = socket.write_all(broken.as_bytes()).await;
            let _ = socket.read_to_end(&mut Vec::new()).await;
        }
    });
    let rig = Rig::prepare("");
    let mut command = rig.command(BINARY);
    let rig = rig.run_as(command.args(["--upstream", &url])).await;
    for (path, list) in [(CHAT, "messages"), ("/v1/responses", "input")] {
        let response = rig
            .post(path, &json!({"stream": true, list: [user("hi")]}))
            .send()
            .await
            .unwrap();
        assert_eq!(response.status(), 200);
        assert!(response.text().await.is_err());
    }
}
