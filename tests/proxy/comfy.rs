//! ComfyUI's traps.

use crate::prelude::*;

#[tokio::test]
async fn with_comfyui_down_chat_works_and_drawing_says_what_is_wrong() {
    let rig = Rig::bare("");
    rig.comfy.kill();
    let rig = rig.run().await;
    assert_has(rig.say("hi").await.whole("stop").text, &["stand-in"]);
    rig.say("draw a fox")
        .await
        .whole("stop")
        .failed(&format!("cannot be reached at {}", rig.comfy.server.url));
    assert_has(
        rig.upstream.last().last().1,
        &["Nothing was drawn", "cannot be reached"],
    );
    rig.comfy.server.start();
    rig.say("/draw a fox --size 64x64").await.link();
}

#[tokio::test]
async fn it_draws_without_a_socket() {
    let rig = Rig::start("").await;
    rig.comfy.world().no_socket = true;
    rig.say("draw a fox").await.link();
}

#[tokio::test]
async fn the_same_job_twice_gives_a_picture_twice_though_the_first_file_is_gone() {
    let rig = Rig::start("").await;
    for _ in 0..2 {
        rig.fetch(rig.say("/draw a fox --seed 1").await.link())
            .await;
        rig.comfy.world().files.clear();
    }
}

#[tokio::test]
async fn saved_pictures_win_over_previews_and_a_batch_comes_whole() {
    let rig = Rig::bare("");
    let saver =
        r#"{"9": {"class_type": "Image Saver (custom)", "inputs": {}}, "_comment": "mine","#;
    rig.workflow("photo", &CHECKPOINT.replacen('{', saver, 1), SMALL);
    let rig = rig.run().await;
    rig.comfy.next_job(Fate::Batch(5));
    assert_eq!(rig.say("draw a fox").await.links().len(), 5);
}

#[tokio::test]
async fn a_failure_gives_the_node_and_the_reason_and_no_more() {
    let rig = Rig::start("").await;
    rig.comfy
        .next_job(Fate::Raises("ValueError", "bad latent\n"));
    let answer = rig.say("draw a fox").await.whole("stop");
    answer.failed("node 3 (KSampler): bad latent");
    assert_lacks(
        answer.raw + rig.upstream.last().text(),
        &["nodes.py", "tensor", "Try "],
    );

    rig.comfy.next_job(Fate::GivesNothing);
    rig.say("/draw a fox").await.failed("no node saved");
    rig.comfy.next_job(Fate::Gives("<svg onload=x>".into()));
    rig.say("/draw a fox")
        .await
        .failed("not a PNG, JPEG or WebP");
    rig.comfy.next_job(Fate::Gives(paint(16_385, 1, 0)));
    rig.say("/draw a fox").await.failed("16,384 px");
    rig.comfy
        .next_job(Fate::Gives(vec![0; (64 << 20) + 1].into()));
    rig.say("/draw a fox").await.failed("64 MiB");
}

#[tokio::test]
async fn out_of_memory_names_a_smaller_size_and_another_workflow() {
    let rig = Rig::prepare("");
    rig.workflow("sketch", CHECKPOINT, SMALL);
    let rig = rig.run().await;
    for (kind, message) in [
        ("torch.OutOfMemoryError", "Allocation on device"),
        ("RuntimeError", "DefaultCPUAllocator: can't allocate memory"),
        ("torch.AcceleratorError", "CUDA error: out of memory"),
    ] {
        rig.comfy.next_job(Fate::Raises(kind, message));
        rig.say("/draw a fox --size 512x256")
            .await
            .failed("out of memory. Try a smaller size such as 368x176, or the workflow sketch");
    }
}

#[tokio::test]
async fn an_interrupted_job_is_not_started_again() {
    let rig = Rig::start("").await;
    rig.comfy.next_job(Fate::Interrupted);
    rig.upstream
        .script(|request| says(request, "", &[draw(&request.roles())]));
    rig.say("x").await.whole("stop").failed("interrupted");
    assert_has(rig.upstream.last().last().1, &["do not start it again"]);
    assert_eq!(rig.comfy.world().graphs.len(), 1);
}

#[tokio::test]
async fn a_rejected_graph_is_explained_even_when_comfyui_takes_half_of_it() {
    let rig = Rig::bare("");
    rig.workflow(
        "missing",
        &CHECKPOINT.replace("{{model}}", "nope.safetensors"),
        SMALL,
    );
    rig.workflow(
        "half",
        &CHECKPOINT.replacen(
            '{',
            r#"{"9": {"class_type": "SaveImage", "inputs": {}},"#,
            1,
        ),
        SMALL,
    );
    let rig = rig.run().await;
    rig.say("/draw a --workflow missing")
        .await
        .failed("(CheckpointLoaderSimple): Value not in list: ckpt_name: \"nope.safetensors\"");
    rig.comfy.slow_job();
    rig.say("/draw a --workflow half")
        .await
        .failed("node 9 (SaveImage)");
    until("the half job is withdrawn", || rig.comfy.is_idle()).await;
}

#[tokio::test]
async fn stop_cancels_our_job_and_no_other() {
    let rig = Rig::start("").await;
    rig.comfy.slow_job();
    let running = rig.begin("/draw one");
    until("the first job runs", || rig.comfy.world().running.is_some()).await;
    let first = rig.comfy.world().running.clone().unwrap();
    let mut queued = rig
        .post(CHAT, &streamed(&[user("/draw two")]))
        .send()
        .await
        .unwrap();
    read_until(&mut queued, "with 1 ahead").await;

    drop(queued);
    until("the second job is deleted", || {
        rig.comfy.world().pending.is_empty()
    })
    .await;
    assert!(rig.comfy.world().interrupts.is_empty());
    running.abort();
    until("the first job is interrupted", || rig.comfy.is_idle()).await;
    assert!(rig.comfy.world().interrupts.iter().all(|id| *id == first));
}

#[tokio::test]
async fn a_job_that_arrives_after_the_client_left_is_withdrawn() {
    let rig = Rig::start("").await;
    let (posted, _never) = (rig.comfy.hang_at("/prompt"), rig.comfy.slow_job());
    let client = rig.begin("/draw a fox");
    until("the job is being posted", || rig.comfy.was_asked("/prompt")).await;
    client.abort();
    rig.until_status(|status| status["drawings"] == 0).await;
    posted.cancel();
    until("the job came and went", || {
        rig.comfy.world().graphs.len() == 1 && rig.comfy.is_idle()
    })
    .await;
}

#[tokio::test]
async fn only_a_job_that_makes_no_progress_times_out() {
    let rig = Rig::start("comfyui.timeout = '2s'").await;
    rig.comfy.world().step_time = std::time::Duration::from_millis(150);
    rig.say("/draw a slow fox").await.link();
    rig.comfy.world().step_time = Default::default();
    rig.comfy.slow_job();
    rig.say("/draw a fox").await.failed("no progress for 2s");
    until("the job is withdrawn", || rig.comfy.is_idle()).await;
}

#[tokio::test]
async fn comfyui_gets_its_own_key_under_its_own_path_and_nothing_of_the_clients() {
    let rig = Rig::prepare("comfyui.api_key = 'c-key'");
    let mut command = rig.command(BINARY);
    command.args(["--comfyui", &format!("{}/comfyui/", rig.comfy.server.url)]);
    let rig = rig.run_as(&mut command).await;
    answer_to(
        rig.post(CHAT, &streamed(&[user("draw a fox")]))
            .bearer_auth("secret")
            .header("x-mine", "secret"),
    )
    .await
    .link();
    assert!(
        rig.comfy
            .world()
            .requests
            .iter()
            .all(|(_, headers)| headers["authorization"] == "Bearer c-key"
                && !headers.contains_key("x-mine"))
    );
    assert!(rig.comfy.was_asked("/comfyui/ws") && !rig.comfy.was_asked("/prompt"));
}

#[tokio::test]
async fn an_output_that_is_lost_is_told_of_and_costs_no_other() {
    let rig = Rig::start("").await;
    for (other, why) in [
        (None, "404"),
        (Some(paint(16_385, 1, 0)), "16,384 px"),
        (Some("GIF89a".into()), "not a PNG"),
    ] {
        rig.comfy.next_job(Fate::AlsoGives(other));
        let answer = rig.say("draw a fox").await.whole("stop");
        assert_has(&answer.text, &[answer.link(), "outputs is missing", why]);
        assert_has(rig.upstream.last().last().1, &["Done", "missing", why]);
    }
}

#[tokio::test]
async fn a_picture_whose_chunks_cannot_be_parsed_keeps_its_pixels_and_loses_its_graph() {
    let rig = Rig::start("").await;
    let mut png = crate::support::comfy::with_text(paint(8, 8, 0), "prompt", "a secret").to_vec();
    let in_text = png.windows(6).position(|bytes| bytes == b"secret").unwrap();
    png[in_text] = b'S';
    rig.comfy.next_job(Fate::AlsoGives(Some(png.into())));
    let answer = rig.say("/draw a fox").await;
    let [mended, _] = answer.links()[..] else {
        panic!("{}", answer.text)
    };
    let served = rig.fetch(mended).await;
    assert_eq!(
        image::load_from_memory(&served).unwrap(),
        image::load_from_memory(&paint(8, 8, 0)).unwrap()
    );
    assert_lacks(String::from_utf8_lossy(&served), &["Secret"]);
}

#[tokio::test]
async fn seconds_of_502s_in_front_of_comfyui_interrupt_no_job() {
    let rig = Rig::start("").await;
    rig.comfy.world().no_socket = true;
    let end = rig.comfy.slow_job();
    let answer = rig.begin("/draw a fox");
    until("the job is followed", || rig.comfy.was_asked("/queue")).await;
    rig.comfy.world().outages = vec![("/", 502)];
    let asked = rig.comfy.times_asked("/queue");
    until("a dozen polls have failed", || {
        rig.comfy.times_asked("/queue") >= asked + 12
    })
    .await;
    rig.comfy.world().outages.clear();
    end.cancel();
    answer.await.unwrap().link();
    assert!(rig.comfy.world().interrupts.is_empty());
}

#[tokio::test]
async fn waiting_drawings_share_each_look_at_the_queue_and_an_idle_comfyui_is_left_alone() {
    let rig = Rig::start("").await;
    let end = rig.comfy.slow_job();
    let answers: Vec<_> = (0..32).map(|_| rig.begin("/draw a fox")).collect();
    until("all are queued", || rig.comfy.world().pending.len() == 31).await;
    let start = std::time::Instant::now();
    let asked = rig.comfy.times_asked("/queue");
    until("the queue was read again", || {
        rig.comfy.times_asked("/queue") >= asked + 4
    })
    .await;
    assert!(
        start.elapsed().as_millis() >= 1000,
        "each drawing reads the queue for itself"
    );
    end.cancel();
    for answer in answers {
        answer.await.unwrap().link();
    }
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    rig.comfy.world().requests.clear();
    tokio::time::sleep(std::time::Duration::from_secs(5)).await;
    // Only its health and the list of saved workflows are followed all the time.
    assert!(
        rig.comfy
            .world()
            .requests
            .iter()
            .all(|(path, _)| path.starts_with("/user") || path == "/system_stats")
    );
}

#[tokio::test]
async fn a_foreign_queue_beyond_any_limit_on_size_fails_no_drawing() {
    let rig = Rig::start("").await;
    rig.comfy.world().queued_graph = json!({"canvas": "x".repeat(3 << 20)});
    let end = rig.comfy.slow_job();
    for number in 0..23 {
        rig.comfy.queue_foreign_job(&number.to_string()).await;
    }
    let mut response = rig
        .post(CHAT, &streamed(&[user("/draw a fox")]))
        .send()
        .await
        .unwrap();
    read_until(&mut response, "with 23 ahead").await;
    rig.comfy.world().queued_graph = Value::Null;
    end.cancel();
    read_until(&mut response, "Open picture").await;
}

#[tokio::test]
async fn a_checkpoint_whose_metadata_cannot_be_read_is_not_taken_for_sd_15() {
    let rig = Rig::bare("");
    rig.comfy.world().models = vec!["checkpoints/dreamy.safetensors".into()];
    rig.comfy.world().metadata.insert(
        "dreamy.safetensors".into(),
        json!({"modelspec.architecture": "stable-diffusion-xl-v1-base"}),
    );
    rig.comfy.world().outages = vec![("/view_metadata", 502)];
    let rig = rig.run().await;
    assert_eq!(rig.status().await["workflows"], json!([]));
    rig.comfy.world().outages.clear();
    rig.until_status(|status| status["workflows"][0]["name"] == "sdxl")
        .await;

    rig.comfy.world().outages = vec![("/view_metadata", 502)];
    rig.comfy
        .world()
        .models
        .push("loras/new.safetensors".into());
    rig.say("/draw a fox --size 64x64 --workflow sdxl")
        .await
        .link();
}
