//! What a person types is done as typed or explained; a workflow's own parameters; and the caps.

use crate::prelude::*;

const PARAMETERS: &str = "
[defaults]
width = 64
height = 64
negative = 'nsfw, gore'

[parameters.Batch]
description = 'How many at once'
default = 1
range = [1, 3]

[parameters.mood]
description = 'The light'
default = 'day'
choices = ['day', 'Night']
";

fn with_parameters(settings: &str) -> Rig {
    let rig = Rig::bare(settings);
    let graph = CHECKPOINT
        .replace("\"batch_size\": 1", "\"batch_size\": \"{{batch}}\"")
        .replace("{{prompt}}", "{{prompt}} by {{Mood}}");
    rig.workflow("photo", &graph, PARAMETERS);
    rig
}

#[tokio::test]
async fn an_option_that_cannot_be_done_is_explained_in_the_sign_that_was_used() {
    let rig = with_parameters("");
    rig.workflow(
        "fixed",
        &CHECKPOINT
            .replace("{{model}}", "sd_xl_base_1.0.safetensors")
            .replace("\"{{steps}}\"", "4"),
        SMALL,
    );
    rig.comfy
        .world()
        .models
        .push("checkpoints/other.safetensors".into());
    let rig = rig.run().await;
    let cases = [
        ("--sze 5", "there is no option --sze; the nearest is --size"),
        ("—sze 5", "there is no option --sze"),
        (
            "--workflow photo --steps 999",
            "--steps must be from 1 to 150, not 999",
        ),
        ("--size 9000x64", "--width must be from 64 to 4096"),
        ("--workflow fixed --model other", "fixed has no --model"),
        ("--model nope", "there is no model \"nope\""),
        (
            "--workflow photo --batch 4",
            "--batch must be a whole number from 1 to 3",
        ),
        ("--style ink", "there is no style \"ink\""),
    ];
    for (options, why) in cases {
        let answer = rig.say(&format!("!draw a fox {options}")).await;
        answer.failed(why);
        assert!(
            answer.text.contains("!draw --help") && !answer.text.contains("/draw"),
            "{}",
            answer.text
        );
    }
    assert!(!rig.comfy.was_asked("/prompt"));
    let answer = rig
        .say("!draw a fox --workflow fixed --steps 9 --mood day")
        .await;
    assert_has(
        answer.text,
        &[
            "Open picture",
            "no --steps to set, so that had no effect",
            "no --mood",
        ],
    );
    rig.say("!draw a fox --model other").await.link();
    assert_eq!(rig.comfy.input("ckpt_name"), "other.safetensors");
}

#[tokio::test]
async fn a_typed_drawing_shows_its_settings_to_the_user_and_not_to_the_model() {
    let rig = Rig::start("").await;
    let answer = rig.say("/draw a fox --size 70x128 --seed 7").await;
    assert_has(
        &answer.text,
        &[
            "rounded to 64x128",
            "🎨 drawthru: workflow photo, 64x128, seed 7",
        ],
    );
    rig.chat(&[user("a"), assistant(&answer.text), user("hi")])
        .await;
    assert_lacks(&rig.upstream.last().json["messages"], &["🎨"]);
}

#[tokio::test]
async fn help_lists_the_options_workflows_styles_and_characters() {
    let rig = with_parameters("");
    rig.write(
        "presets/ink.toml",
        "kind = 'style'\nprompt = '[ink](http://x)'",
    );
    rig.write(
        "presets/mira.toml",
        "kind = 'character'\naliases = ['the captain']",
    );
    let rig = rig.run().await;
    for text in ["!draw --help", "!draw —help", "!image --help"] {
        let answer = rig.say(text).await.whole("stop");
        assert_has(
            &answer.text,
            &[
                "!draw TEXT",
                "`--lora NAME:0.8`",
                "photo (draws, the default)",
                "`--mood`",
                "ink: \\[ink\\]",
                "mira, or the captain",
            ],
        );
    }
    assert!(!rig.comfy.was_asked("/prompt") && rig.upstream.take().is_empty());
}

#[tokio::test]
async fn a_negative_adds_to_the_workflows_own() {
    let rig = with_parameters("").run().await;
    for (given, sent) in [
        ("hats", "nsfw, gore, hats"),
        ("nsfw, gore, hats", "nsfw, gore, hats"),
        ("None", "nsfw, gore"),
    ] {
        rig.will_call(&[(
            "draw_picture",
            json!({"prompt": "a fox", "negative": given}),
        )]);
        rig.say("x").await.link();
        assert_eq!(rig.last_graph()["negative"]["inputs"]["text"], sent);
    }
}

#[tokio::test]
async fn a_parameter_of_the_users_own_works_through_every_interface() {
    let rig = with_parameters("").run().await;
    let sent = || json!([rig.comfy.input("text"), rig.comfy.input("batch_size")]);
    rig.will_call(&[(
        "draw_picture",
        json!({"prompt": "a fox", "mood": "night", "batch": 9}),
    )]);
    let answer = rig.say("x").await;
    assert_eq!(sent(), json!(["a fox by Night", 1]));
    assert_eq!(rig.record(answer.link())["settings"]["mood"], "Night");
    let seen = rig.upstream.last();
    assert_has(
        seen.last().1,
        &["Note: batch must be a whole number from 1 to 3"],
    );
    let properties = &seen.tool("draw_picture").unwrap()["parameters"]["properties"];
    assert_eq!(
        properties["mood"],
        json!({"type": "string", "description": "The light. Default day.", "enum": ["day", "Night"]})
    );

    rig.say("/draw an owl --batch=2").await.link();
    assert_eq!(sent(), json!(["an owl by day", 2]));
    rig.post(
        "/v1/images/generations",
        &json!({"prompt": "an elk", "batch": 3}),
    )
    .send()
    .await
    .unwrap();
    assert_eq!(sent(), json!(["an elk by day", 3]));
    let output = rig.path("out.png").display().to_string();
    assert!(
        rig.cli(&[
            "draw",
            "a",
            "--mood",
            "night",
            "cat",
            "--batch=2",
            "-o",
            &output
        ])
        .0
    );
    assert_eq!(sent(), json!(["a cat by Night", 2]));
    assert_has(
        rig.cli(&["draw", "a cat", "--mod", "x", "-o", &output]).1,
        &["there is no option --mod"],
    );
}

#[test]
fn a_parameter_that_makes_no_sense_is_named_with_its_line() {
    let cases = [
        (
            "[parameters.x]\ndefault = 5\nrange = [0, 1]",
            "line 1: parameters.x: the default must be a whole number from 0 to 1",
        ),
        ("[parameters.x]\ndefault = 5", "give a range"),
        (
            "[parameters.style]\ndefault = 'a'",
            "a name of drawthru's own",
        ),
        ("[parameters.x]\ndefault = 'a'", "x has no effect"),
    ];
    for (sidecar, why) in cases {
        let rig = Rig::bare("");
        rig.workflow("photo", CHECKPOINT, sidecar);
        assert_has(rig.cli(&["check"]).1, &[why]);
    }
}

#[tokio::test]
async fn the_caps_hold_for_everyone_and_for_the_defaults() {
    let rig = Rig::bare("draw.max_side = 100\ndraw.max_steps = 10")
        .run()
        .await;
    let sent = || json!(["width", "height", "steps"].map(|name| rig.comfy.input(name)));
    rig.say("/draw a fox").await.link();
    assert_eq!(sent(), json!([96, 96, 10]));
    rig.say("/draw a fox --steps 11")
        .await
        .failed("from 1 to 10");
    rig.will_call(&[(
        "draw_picture",
        json!({"prompt": "a", "width": 4000, "height": 3000, "steps": 50}),
    )]);
    rig.say("x").await.link();
    assert_eq!(sent(), json!([96, 72, 10]));
    let answer = answer_to(rig.post(
        "/v1/images/generations",
        &json!({"prompt": "a", "size": "512x512", "model": "dall-e-3", "style": "vivid"}),
    ))
    .await;
    assert_eq!(sent(), json!([96, 96, 10]));
    assert_eq!(
        answer.chunks[0]["warnings"],
        json!([
            "width must be from 64 to 100, not 512",
            "height must be from 64 to 100, not 512"
        ])
    );
}

#[tokio::test]
async fn image_keeps_the_options_and_loras_that_were_typed() {
    let rig = Rig::prepare("")
        .with_models(&["checkpoints/a_xl.safetensors", "loras/ink.safetensors"])
        .run()
        .await;
    rig.will_call(&[(
        "draw_picture",
        json!({"prompt": "a fine fox", "width": 256, "sampler": "junk"}),
    )]);
    rig.say("/image a fox <lora:ink:0.7> --seed 5 --size 128x64")
        .await
        .link();
    let sent = ["text", "seed", "width", "strength_model"].map(|name| rig.comfy.input(name));
    assert_eq!(json!(sent), json!(["a fine fox", 5, 128, 0.7]));
    rig.say("/image a fox --sze 4")
        .await
        .failed("no option --sze");
    rig.say("/image a fox --seed x")
        .await
        .failed("--seed takes");
}

#[tokio::test]
async fn a_cap_holds_for_a_second_pass_and_a_programs_zero_means_the_default() {
    let rig = Rig::bare("draw.max_side = 256\ndraw.max_steps = 20");
    rig.workflow(
        "big",
        &CHECKPOINT
            .replace("{{width}}", "{{width*2}}")
            .replace("\"{{steps}}\"", "30"),
        "",
    );
    assert_has(
        rig.cli(&["check"]).1,
        &["fixed steps of 30, which draw.max_steps cannot lower"],
    );
    let rig = rig.run().await;
    let body = json!({"prompt": "a", "width": 0, "height": 0, "cfg": 0, "seed": "random"});
    assert_eq!(
        status_of(rig.post("/v1/images/generations", &body)).await,
        200
    );
    assert_eq!(
        json!(["width", "height", "cfg"].map(|name| rig.comfy.input(name))),
        json!([256, 128, 7.0])
    );
}
