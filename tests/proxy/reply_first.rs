//! Rounds that run before or beside their drawings.

use std::sync::atomic::{AtomicBool, Ordering};

use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{
    gpu::{shared, unloads},
    prelude::*,
};

const COLD: &str = "gpu.warm_up = false";
const FAILS: Fate = Fate::Raises("ValueError", "no");

/// The answer's paragraphs, with a word for each picture and each warning.
fn outline(answer: &Answer) -> String {
    let words = answer
        .text
        .split("\n\n")
        .filter_map(|paragraph| match paragraph.trim() {
            text if text.is_empty() || text.starts_with("[Open") => None,
            text if text.starts_with("![") => Some("PICTURE"),
            text if text.starts_with("> ⚠️") => Some("WARNING"),
            text => Some(text),
        });
    words.collect::<Vec<_>>().join(" ")
}

fn is_loaded(rig: &Rig) -> bool {
    !rig.card.lock().unwrap().models.is_empty()
}

#[tokio::test]
async fn four_pictures_in_four_rounds_cost_one_unload_and_no_reload() {
    for request in [streamed, whole] {
        let rig = shared(Kind::LlamaSwap, COLD).await;
        rig.upstream.script(|request| one_by_one(request, 4));
        let answer = rig.send(&request(&[user("go")])).await.whole("stop");
        assert_eq!(
            outline(&answer),
            "PICTURE Drew 1. PICTURE Drew 2. PICTURE Drew 3. PICTURE Drew 4."
        );
        assert_eq!((unloads(&rig), is_loaded(&rig)), (1, false));

        // The next message begins with the very messages of the last round, so the prompt cache holds.
        let rounds = rig.upstream.take();
        assert_eq!(rounds.len(), 5);
        rig.upstream.script(obliging);
        rig.chat(&[user("go"), assistant(&answer.text), user("thanks")])
            .await;
        assert_eq!(rig.upstream.last().messages()[..9], *rounds[4].messages());
    }
}

#[tokio::test]
async fn what_the_model_was_promised_is_what_is_drawn() {
    let rig = shared(Kind::LlamaSwap, COLD).await;
    let answer = rig.say("draw a fox").await.whole("stop");
    let told = rig.upstream.last().last().1.to_owned();
    let name = answer.link().rsplit('/').next().unwrap().get(..5).unwrap();
    assert_has(
        &told,
        &[
            &format!("named p{name}"),
            "64x64",
            &format!("seed {}", rig.comfy.input("seed")),
        ],
    );
    assert_eq!(rig.record(answer.link())["call"]["result"], told);
}

#[tokio::test]
async fn nothing_of_an_early_round_is_sent_before_its_picture() {
    for settings in ["gpu.share = true", ""] {
        let rig = Rig::prepare(settings);
        rig.upstream.setup().kind = Kind::LlamaSwap;
        let rig = rig.run().await;
        rig.upstream.script(|request| match request.last().0 {
            "tool" => says(request, "Look.", &[("search", json!({}))]),
            _ => obliging(request),
        });
        let job = rig.comfy.slow_job();
        let body = and(streamed(&[user("draw a fox")]), their_tools(&["search"]));
        let mut response = rig.post(CHAT, &body).send().await.unwrap();
        let mut rounds = 0;
        until("both rounds have run", || {
            rounds += rig.upstream.take().len();
            rounds == 2 && !rig.comfy.is_idle()
        })
        .await;
        let mut before = read_until(&mut response, "Drawing").await;
        before += &read_until(&mut response, "\n\n").await;
        assert_lacks(before, &["Look", "search"]);
        job.cancel();
        let after = response.text().await.unwrap();
        let places =
            ["Open picture", "Look", "search", "[DONE]"].map(|part| after.find(part).unwrap());
        assert!(places.is_sorted(), "{after}");
        assert!(rig.upstream.take().is_empty());
    }
}

#[tokio::test]
async fn a_failed_drawing_voids_all_that_was_built_on_it() {
    let rig = shared(Kind::LlamaSwap, COLD).await;
    rig.upstream.script(|request| match request.last() {
        ("tool", result) if !result.starts_with("Done") => says(request, "Sorry.", &[]),
        _ => one_by_one(request, 3),
    });
    // Which of the jobs that start together ComfyUI gets first is not settled, so the fault goes by the prompt.
    rig.comfy.world().fails_on = Some("number 2");
    let answer = rig.say("go").await.whole("stop");
    assert_eq!(outline(&answer), "PICTURE Drew 1. WARNING Sorry.");
    assert_eq!(rig.stored(), 1);
    let last = rig.upstream.last();
    assert_eq!(last.roles(), "user assistant tool assistant tool");
    assert_lacks(last.text(), &["Drew 2", "number 3"]);
    assert_eq!(rig.metric("early_rounds_total").await, 3);
    assert_eq!(
        rig.metric("wasted_rounds_total{reason=\"drawing_differed\"}")
            .await,
        2
    );
    assert_eq!(unloads(&rig), 1);
}

#[tokio::test]
async fn a_batch_or_an_upscaler_breaks_one_promise_and_is_then_foreseen() {
    for (fate, truth) in [
        (Fate::Batch(2), "2 pictures"),
        (Fate::Gives(paint(128, 128, 0)), "128x128"),
    ] {
        let rig = shared(Kind::LlamaSwap, COLD).await;
        rig.comfy.world().fates.extend([fate.clone(), fate]);
        rig.say("draw a fox").await.whole("stop");
        let rounds = rig.upstream.take();
        assert_eq!(rounds.len(), 3);
        assert_has(rounds[2].last().1, &[truth]);

        rig.say("draw an owl").await.whole("stop");
        assert_eq!((rig.upstream.take().len(), is_loaded(&rig)), (2, false));
    }
}

#[tokio::test]
async fn an_edit_of_a_picture_that_is_only_promised_shares_its_unload() {
    let rig = Rig::prepare(&format!("gpu.share = true\n{COLD}")).with_editing();
    rig.upstream.setup().kind = Kind::LlamaSwap;
    let rig = rig.run().await;
    rig.upstream
        .script(|request| match request.messages().len() {
            3 => says(request, "", &[("edit_picture", json!({"prompt": "a hat"}))]),
            _ => obliging(request),
        });
    let answer = rig.say("draw a fox").await.whole("stop");
    assert_eq!(outline(&answer), "PICTURE PICTURE Here you are.");
    let uploaded = rig.comfy.world().uploads[0].1.clone();
    assert_eq!(uploaded, rig.fetch(answer.links()[0]).await);
    assert_eq!((unloads(&rig), is_loaded(&rig)), (1, false));
}

#[tokio::test]
async fn a_late_round_is_cancelled_and_its_model_is_not_waited_for_again() {
    let rig = shared(Kind::Ollama, "gpu.reply_first = '100ms'").await;
    let card = rig.card.clone();
    rig.upstream.script(move |request| {
        let mut reply = obliging(request);
        if request.last().0 == "tool" && card.lock().unwrap().unloads == 0 {
            reply.steps.insert(3, Step::Await(CancellationToken::new()));
        }
        reply
    });
    for requests in [3, 2] {
        let answer = rig.say("draw a fox").await.whole("stop");
        assert_eq!(outline(&answer), "PICTURE Here you are.");
        assert_eq!(
            (rig.upstream.take().len(), is_loaded(&rig)),
            (requests, true)
        );
    }
    assert_eq!(unloads(&rig), 2);
}

#[tokio::test]
async fn a_refused_or_cut_early_round_is_asked_for_again_after_the_picture() {
    let cut = Reply::events(vec![
        Step::Send(event(json!({"content": "Half"}), None).into()),
        Step::Abort,
    ]);
    for bad in [Reply::json(500, "busy"), cut] {
        let rig = shared(Kind::LlamaSwap, COLD).await;
        let card = rig.card.clone();
        rig.upstream.script(move |request| {
            let is_early = request.last().0 == "tool" && card.lock().unwrap().unloads == 0;
            if is_early {
                bad.clone()
            } else {
                obliging(request)
            }
        });
        assert_eq!(
            outline(&rig.say("draw a fox").await.whole("stop")),
            "PICTURE Here you are."
        );
    }
}

#[tokio::test]
async fn the_round_follows_the_picture_when_that_is_asked_for_or_it_is_reviewed() {
    for settings in ["gpu.reply_first = '0s'", "review.enabled = true"] {
        let rig = shared(Kind::LlamaSwap, settings).await;
        let job = rig.comfy.slow_job();
        let answer = rig.begin("draw a fox");
        until("the job runs", || !rig.comfy.is_idle()).await;
        assert_eq!(rig.upstream.take().len(), 1);
        job.cancel();
        assert_eq!(outline(&answer.await.unwrap()), "PICTURE Here you are.");
    }
}

#[tokio::test]
async fn stop_cancels_an_early_round_and_its_drawing() {
    for share in [true, false] {
        let rig = Rig::prepare(&format!("gpu.share = {share}\ngpu.reply_first = '1h'"));
        rig.upstream.setup().kind = Kind::LlamaSwap;
        let rig = rig.run().await;
        rig.upstream.script(|request| {
            let mut reply = obliging(request);
            if request.last().0 == "tool" {
                reply.steps.insert(1, Step::Await(CancellationToken::new()));
            }
            reply
        });
        let _job = rig.comfy.slow_job();
        let request = rig.post(CHAT, &streamed(&[user("draw a fox")]));
        let answer = tokio::spawn(answer_to(request.header("x-conversation-id", "1")));
        let mut rounds = Vec::new();
        until("the early round runs", || {
            rounds.extend(rig.upstream.take());
            rounds.len() == 2 && rig.comfy.is_idle() == share
        })
        .await;
        // With it, llama-server would not stop.
        assert!(!rounds[1].headers.contains_key("x-conversation-id"));
        answer.abort();
        until("all has stopped", || {
            rig.upstream.open() == 0 && rig.comfy.is_idle()
        })
        .await;
        assert_eq!(rig.stored(), 0);
    }
}

#[tokio::test]
async fn with_random_failures_no_word_is_said_of_a_picture_that_does_not_exist() {
    let rig = shared(Kind::LlamaSwap, "").await;
    rig.upstream.script(|request| one_by_one(request, 3));
    let mut random = StdRng::seed_from_u64(12);
    let fates = [Fate::Succeeds, Fate::Succeeds, FAILS, Fate::GivesNothing];
    let fates = (0..200).map(|_| fates[random.random_range(0..fates.len())].clone());
    rig.comfy.world().fates.extend(fates);
    let answers = futures_util::future::join_all((0..8).map(|_| rig.say("go"))).await;
    let mut pictures = 0;
    for answer in answers {
        let outline = outline(&answer.whole("stop"));
        pictures += outline.matches("PICTURE").count();
        let told = outline
            .replace("PICTURE Drew ", "")
            .replace("WARNING Missed ", "");
        assert_eq!(told, "1. 2. 3.", "{outline}");
    }
    assert!((1..24).contains(&pictures));
    assert_eq!(rig.stored(), pictures);
    assert!(unloads(&rig) > 0);
}

#[tokio::test]
async fn a_chat_that_comes_during_an_early_round_does_not_get_ahead_of_the_drawing() {
    let rig = shared(Kind::LlamaSwap, "gpu.reply_first = '1h'").await;
    let reply = CancellationToken::new();
    let gate = reply.clone();
    rig.upstream.script(move |request| Reply {
        gate: Some(gate.clone()).filter(|_| request.last().0 == "tool"),
        ..obliging(request)
    });
    let drawing = rig.begin("draw a fox");
    rig.until_status(|status| status["gpu"]["drawings_waiting"] == 1)
        .await;
    let chat = rig.begin("hi");
    rig.until_status(|status| status["gpu"]["requests_waiting"] == 1)
        .await;
    reply.cancel();
    chat.await.unwrap().whole("stop");
    assert_eq!(unloads(&rig), 1);
    assert_lacks(drawing.await.unwrap().reasoning, &["other answers"]);
}

#[tokio::test]
async fn a_round_that_meets_llama_swaps_stale_connection_is_sent_again() {
    for settings in ["gpu.share = true\ngpu.warm_up = false", ""] {
        let rig = Rig::prepare(settings);
        rig.upstream.setup().kind = Kind::LlamaSwap;
        let rig = rig.run().await;
        let is_stale = AtomicBool::new(true);
        rig.upstream.script(move |request| {
            if request.last().0 == "tool" && is_stale.swap(false, Ordering::Relaxed) {
                return Reply::json(502, "");
            }
            obliging(request)
        });
        let answer = rig.say("draw a fox").await.whole("stop");
        assert_eq!(outline(&answer), "PICTURE Here you are.");
        assert_eq!(is_loaded(&rig), settings.is_empty());
    }
}
