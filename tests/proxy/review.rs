//! The review loop.

use std::sync::Mutex;

use crate::prelude::*;

/// Has the reviewer give these replies in turn, and draws. Returns the seeds drawn and the tool result.
async fn reviewed(rig: &Rig, replies: &[&'static str]) -> (Vec<u64>, String) {
    let replies = Mutex::new(replies.iter().rev().copied().collect::<Vec<_>>());
    rig.upstream.script(move |request| {
        if request.images().is_empty() {
            return obliging(request);
        }
        let reply = replies.lock().unwrap().pop().unwrap();
        match reply {
            "CRASH" => Reply::json(500, "crash"),
            "BLIND" => Reply::json(500, "image input is not supported"),
            verdict => says(request, verdict, &[]),
        }
    });
    rig.say("draw a fox").await.whole("stop").link();
    let seeds = std::mem::take(&mut rig.comfy.world().graphs)
        .iter()
        .map(|graph| graph["sample"]["inputs"]["seed"].as_u64().unwrap())
        .collect();
    (seeds, rig.upstream.last().last().1.to_owned())
}

#[tokio::test]
async fn a_rejected_picture_is_drawn_again_and_neither_stored_nor_shown() {
    let rig = Rig::start("review.enabled = true").await;
    let (seeds, result) = reviewed(&rig, &["<think>hm</think>**RETRY**: no fox", "KEEP"]).await;
    assert!(seeds.len() == 2 && seeds[0] != seeds[1] && rig.stored() == 1);
    assert_has(
        result,
        &[
            "try 1 was rejected (no fox)",
            "try 2 was kept",
            &format!("seed {}", seeds[1]),
        ],
    );
}

#[tokio::test]
async fn the_last_try_is_kept_and_so_is_any_picture_in_doubt() {
    let rig = Rig::start("[review]\nenabled = true\nmax_tries = 3").await;
    for (replies, tries) in [
        (&["RETRY", "RETRY"][..], 3),
        (&["What a fox"], 1),
        (&["CRASH"], 1),
        (&["BLIND"], 1),
        (&[], 1),
    ] {
        assert_eq!(reviewed(&rig, replies).await.0.len(), tries);
    }
}

#[tokio::test]
async fn when_a_retry_fails_the_earlier_picture_is_kept() {
    let rig = Rig::start("review.enabled = true").await;
    rig.comfy
        .world()
        .fates
        .extend([Fate::Succeeds, Fate::Raises("E", "bad")]);
    let (seeds, result) = reviewed(&rig, &["RETRY"]).await;
    assert_has(result, &[&format!("seed {}", seeds[0]), "next try failed"]);
}

#[tokio::test]
async fn the_reviewer_gets_the_request_and_a_preview_unless_the_seed_was_given() {
    let rig = Rig::start("[review]\nenabled = true\nmodel = 'judge'\nprompt = 'Judge it.'").await;
    let arguments = json!({"prompt": "a fox", "width": 1024, "height": 1024, "seed": 5});
    rig.upstream
        .first_round(move |request| says(request, "KEEP", &[("draw_picture", arguments.clone())]));
    rig.say("x").await.link();
    let review = &rig.upstream.take()[1];
    assert_eq!(
        (
            &review.json["model"],
            decode(review.images()[0]).width(),
            review.offers("draw_picture")
        ),
        (&json!("judge"), 768, false)
    );
    assert_has(review.last().1, &["Judge it.", "a fox"]);
    rig.say("seed 5").await.link();
    assert_eq!(rig.upstream.take().len(), 2);
}
