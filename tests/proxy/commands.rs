//! `/image` and `/draw`.

use crate::prelude::*;

#[tokio::test]
async fn draw_needs_no_model() {
    let rig = Rig::start("review.enabled = true").await;
    for request in [
        streamed(&[user("!draw a \"fox\" --size 128x64 --seed 7")]),
        whole(&[user("/draw a \"fox\" --size 128x64 --seed 7")]),
    ] {
        rig.send(&request).await.whole("stop").link();
        assert_eq!(
            json!(["text", "width", "seed"].map(|name| rig.comfy.input(name))),
            json!(["a \"fox\"", 128, 7])
        );
    }
    assert!(rig.upstream.take().is_empty());
}

#[tokio::test]
async fn a_mistyped_command_says_how_it_goes() {
    let rig = Rig::start("").await;
    for (text, why) in [
        ("/draw", "say what to draw"),
        ("/image", "say what to draw"),
        ("/draw a --seed x", "--seed takes"),
        ("/draw a --workflow foto", "choose from photo"),
        ("/draw a --sampler x9", "no sampler"),
    ] {
        rig.say(text).await.whole("stop").failed(why);
    }
}

#[tokio::test]
async fn image_forces_the_tool_for_one_round_only() {
    let rig = Rig::start("").await;
    rig.upstream
        .first_round(|request| says(request, "Gladly.", &[draw("a fine fox")]));
    for request in [
        streamed(&[user("/image a fox")]),
        whole(&[user("!image a fox")]),
    ] {
        let answer = rig.send(&request).await.whole("stop");
        assert!(
            answer.text.starts_with("Gladly.\n\n![a fine fox]")
                && answer.text.ends_with("Here you are.")
        );
        let [first, second] = &rig.upstream.take()[..] else {
            panic!()
        };
        assert_eq!(
            (
                &first.json["tool_choice"]["function"]["name"],
                second.json.get("tool_choice")
            ),
            (&json!("draw_picture"), None)
        );
    }
}

#[tokio::test]
async fn image_is_drawn_as_typed_when_the_model_will_not_or_cannot() {
    let rig = Rig::start("draw.skip_models = ['skipped']").await;
    rig.upstream
        .script(|request| match request.json["model"].as_str() {
            Some("unwilling") => says(
                request,
                "Here is your fox: ![fox](http://made.up/fox.png)",
                &[],
            ),
            Some("full") => Reply::json(400, "maximum context length is 2048"),
            _ => Reply::json(400, "does not support tools"),
        });
    for (model, requests) in [("unwilling", 1), ("unable", 1), ("full", 1), ("skipped", 0)] {
        let answer = rig
            .send(&and(
                streamed(&[user("/image a fox")]),
                json!({"model": model}),
            ))
            .await
            .whole("stop");
        assert!(
            answer.text.starts_with("![a fox]") && answer.links().len() == 1,
            "{}",
            answer.raw
        );
        assert_eq!(rig.upstream.take().len(), requests, "{model}");
    }
}

#[tokio::test]
async fn image_is_drawn_as_typed_when_the_clients_own_tools_are_refused_too() {
    let rig = Rig::start("").await;
    rig.upstream
        .script(|_| Reply::json(400, "does not support tools"));
    rig.send(&and(
        streamed(&[user("/image a fox")]),
        their_tools(&["search"]),
    ))
    .await
    .whole("stop")
    .link();
}

#[tokio::test]
async fn a_bad_key_is_not_papered_over_and_an_old_command_is_not_run_again() {
    let rig = Rig::start("").await;
    assert!(
        rig.chat(&[user("/draw a fox"), assistant("ok"), user("hi")])
            .await
            .links()
            .is_empty()
    );
    rig.upstream.setup().key = Some("k");
    assert_eq!(
        (rig.say("/image a fox").await.status, rig.stored()),
        (401, 0)
    );
}
