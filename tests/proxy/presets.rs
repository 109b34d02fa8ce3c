//! Characters and styles.

use crate::{
    graphs::{basic, graph},
    prelude::*,
};

const MIRA: &str = "kind = 'character'\naliases = ['the captain']\nprompt = 'm1ra, red hair'\nnegative = 'glasses'\n";

fn cast(rig: Rig) -> Rig {
    rig.comfy.world().models.extend([
        "loras/mira_v2.safetensors".into(),
        "loras/ink.safetensors".into(),
    ]);
    rig.write(
        "presets/Mira.toml",
        format!("{MIRA}picture = 'mira.png'\nloras = {{ mira_v2 = 0.9 }}"),
    );
    rig.write("presets/mira.png", paint(8, 8, "mira"));
    rig.write(
        "presets/old_tom.TOML",
        "\u{feff}kind = 'Character'\r\nprompt = 'grey beard'\r\npicture = 'tom.png'\r\n",
    );
    rig.write("presets/tom.png", paint(8, 8, "tom"));
    rig.write(
        "presets/ink.toml",
        "kind = 'style'\nprompt = 'ink drawing of {{prompt}} <lora:ink:0.5>'",
    );
    rig.write(
        "presets/oil.toml",
        "kind = 'style'\nprompt = 'oil painting'\nnegative = 'photo'",
    );
    rig
}

fn text(rig: &Rig, side: &str) -> Value {
    rig.last_graph()[side]["inputs"]["text"].clone()
}

#[tokio::test]
async fn characters_apply_by_name_with_their_words_loras_and_pictures() {
    let rig = cast(Rig::bare("").with_models(&KLEIN)).run().await;
    rig.will_call(&[("draw_picture", json!({"prompt": "Old Tom hails the Captain's boat.", "style": "ink", "width": 64, "height": 64}))]);
    let answer = rig.say("x").await;
    let prompt = "ink drawing of Old Tom hails the Captain's boat. Old Tom: grey beard. the Captain: m1ra, red hair";
    assert_eq!(text(&rig, "positive"), prompt);
    assert_eq!(
        rig.take_uploads(),
        [paint(8, 8, "tom"), paint(8, 8, "mira")]
    );
    assert_has(rig.last_graph(), &["source2", "source3"]);
    assert_lacks(rig.last_graph(), &["source4", "{{"]);
    let record = rig.record(answer.link());
    assert_eq!(
        json!([
            record["version"],
            record["settings"]["prompt"],
            record["checkpoint"],
            record["presets"],
            record["sources"]
        ]),
        json!([
            1,
            prompt,
            "flux-2-klein-4b.safetensors",
            ["old_tom", "Mira", "ink"],
            ["the picture of old_tom", "the picture of Mira"]
        ])
    );
    assert_eq!(
        record["loras"],
        json!([{"name": "mira_v2.safetensors", "strength": 0.9}, {"name": "ink.safetensors", "strength": 0.5}])
    );
    assert_has(
        rig.upstream.last().tool("draw_picture").unwrap(),
        &["Mira, old_tom", "ink, oil"],
    );

    rig.say("/draw an admiral --size 64x64").await.link();
    assert_eq!(text(&rig, "positive"), "an admiral");
    assert!(rig.take_uploads().is_empty());
}

#[tokio::test]
async fn a_style_holds_for_its_conversation_until_another_or_none_is_chosen() {
    let rig = cast(Rig::prepare("draw.style = 'oil'")).run().await;
    let mut history = Vec::new();
    let turns = [
        ("draw a fox", "a fox. oil painting"),
        ("/draw an owl --style INK", "ink drawing of an owl"),
        ("draw an elk", "ink drawing of an elk"),
        ("/draw a cat", "ink drawing of a cat"),
        ("/draw a dog --style none", "a dog"),
        ("draw a hen", "a hen"),
    ];
    for (said, prompt) in turns {
        history.push(user(said));
        history.push(assistant(&rig.chat(&history).await.text));
        assert_eq!(text(&rig, "positive"), prompt);
    }
    rig.say("draw Mira").await.link();
    assert_eq!(
        json!([text(&rig, "positive"), text(&rig, "negative")]),
        json!(["Mira. Mira: m1ra, red hair. oil painting", "glasses, photo"])
    );

    rig.will_call(&[
        ("draw_picture", json!({"prompt": "a ram", "style": "ink"})),
        (
            "draw_picture",
            json!({"prompt": "a ewe", "style": "made up"}),
        ),
    ]);
    rig.say("x").await;
    let graphs = rig.comfy.world().graphs.clone();
    assert_has(
        json!(graphs[graphs.len() - 2..]),
        &["ink drawing of a ram", "ink drawing of a ewe"],
    );
}

#[tokio::test]
async fn a_presets_workflow_beats_the_models_choice_and_not_a_persons() {
    let rig = Rig::prepare("").with_editing();
    rig.write(
        "presets/mira.toml",
        format!("{MIRA}workflow = 'retouch'\npicture = 'mira.png'"),
    );
    rig.write("presets/mira.png", paint(8, 8, 0));
    let rig = rig.run().await;
    rig.will_call(&[(
        "draw_picture",
        json!({"prompt": "Mira", "workflow": "photo"}),
    )]);
    for (said, workflow) in [
        ("x", "retouch"),
        ("/draw Mira --workflow retouch", "retouch"),
        ("/draw Mira --workflow photo", "photo"),
    ] {
        assert_eq!(rig.record(rig.say(said).await.link())["workflow"], workflow);
    }
    assert_eq!(rig.take_uploads().len(), 2);
}

#[tokio::test]
async fn presets_are_reloaded_checked_and_never_left_out_in_silence() {
    let rig = Rig::prepare("draw.style = 'gone'");
    rig.write("presets/mira.toml", "kind = 'person'");
    rig.write(
        "presets/tom.toml",
        "kind = 'character'\npicture = 'no.png'\nworkflow = 'nope'\nloras.absent = 1",
    );
    let (passed, said) = rig.cli(&["check"]);
    assert!(!passed);
    assert_has(
        said,
        &[
            "mira.toml: line 1: kind",
            "\"no.png\" cannot be read",
            "no workflow \"nope\"",
            "no LoRA \"absent\"",
            "draw.style is \"gone\"",
        ],
    );
    let rig = rig.run().await;
    rig.say("draw Mira")
        .await
        .failed("the preset mira cannot be read");
    rig.say("draw Tom")
        .await
        .failed("wants the workflow \"nope\"");
    rig.write("presets/mira.toml", MIRA);
    while rig.say("/draw Mira").await.links().is_empty() {
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    assert_has(
        rig.say("/draw Mira").await.text,
        &["draw.style was not applied", "preset mira"],
    );
}

#[tokio::test]
async fn many_presets_keep_the_tool_small() {
    let rig = Rig::prepare("");
    for number in 0..200 {
        rig.write(
            &format!("presets/character {number}.toml"),
            "kind = 'character'",
        );
        rig.write(&format!("presets/style {number}.toml"), "kind = 'style'");
    }
    let rig = rig.run().await;
    rig.say("hi").await;
    assert!(
        rig.upstream
            .last()
            .tool("draw_picture")
            .unwrap()
            .to_string()
            .len()
            < 2400
    );
}

#[tokio::test]
async fn a_name_or_a_text_inside_another_is_not_taken_for_it() {
    let rig = Rig::prepare("");
    rig.write("presets/mira.toml", MIRA);
    rig.write(
        "presets/old_mira.toml",
        "kind = 'character'\nprompt = 'grey hair'",
    );
    rig.write("presets/ink.toml", "kind = 'style'\nprompt = 'ink'");
    let rig = rig.run().await;
    rig.say("/draw old Mira in pink --style ink").await.link();
    assert_eq!(
        text(&rig, "positive"),
        "old Mira in pink. old Mira: grey hair. ink"
    );
}

#[tokio::test]
async fn a_reference_workflow_does_not_take_over_edits_and_an_upscaler_takes_no_style() {
    let rig = cast(Rig::prepare("draw.style = 'ink'"));
    let load = ("src", "LoadImage", json!({"image": "{{image}}"}));
    let guide = (
        "6",
        "IPAdapterEncoder",
        json!({"image": ["src", 0], "text": "{{prompt}}"}),
    );
    rig.workflow("a-story", &basic(&[load.clone(), guide]).to_string(), "");
    rig.workflow(
        "up",
        &graph(&[load, ("2", "PreviewImage", json!({"images": ["src", 0]}))]).to_string(),
        "",
    );
    let rig = rig.run().await;
    for (said, workflow) in [("edit bluer", "sdxl-edit"), ("/draw --workflow up", "up")] {
        let answer = rig
            .chat(&[with_image(said, &data_url(&paint(8, 8, 0)))])
            .await;
        assert_eq!(rig.record(answer.link())["workflow"], workflow);
    }
}
