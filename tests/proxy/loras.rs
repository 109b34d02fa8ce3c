//! LoRAs in a prompt.

use crate::prelude::*;

const FILES: [&str; 4] = [
    "checkpoints/sd_xl_base_1.0.safetensors",
    "loras/People\\Mira_v2.safetensors",
    "loras/ink.safetensors",
    "loras/flux_film.safetensors",
];

#[tokio::test]
async fn a_tag_or_an_option_loads_a_lora_between_the_loader_and_all_that_use_it() {
    let rig = Rig::prepare("").with_models(&FILES).run().await;
    let answer = rig
        .say("/draw a fox <lora:mira_V2:0.8> at dusk --lora INK.safetensors")
        .await;
    let graph = rig.last_graph();
    let inputs = |node: &str| &graph[node]["inputs"];
    assert_eq!(
        inputs("positive"),
        &json!({"clip": ["drawthru_lora_1", 1], "text": "a fox at dusk"})
    );
    assert_eq!(inputs("sample")["model"], json!(["drawthru_lora_1", 0]));
    assert_has(
        inputs("drawthru_lora_1"),
        &[
            "Mira_v2",
            "\"strength_model\":0.8",
            "[\"drawthru_lora_2\",0]",
        ],
    );
    assert_has(
        inputs("drawthru_lora_2"),
        &["ink", "[\"checkpoint\",0]", "[\"checkpoint\",1]"],
    );
    assert_eq!(inputs("decode")["vae"], json!(["checkpoint", 2]));
    assert_eq!(
        rig.record(answer.link())["loras"][1],
        json!({"name": "ink.safetensors", "strength": 1.0})
    );
    assert_lacks(&answer.text, &["⚠️"]);
}

#[tokio::test]
async fn a_lora_reaches_a_model_behind_a_guider_and_one_that_is_there_is_not_doubled() {
    let rig = Rig::bare("")
        .with_models(&[&KLEIN[..], &FILES[1..]].concat())
        .run()
        .await;
    rig.say("draw a fox <lora:ink:0.5>").await.link();
    let graph = rig.last_graph();
    assert_eq!(
        graph["guider"]["inputs"]["model"],
        json!(["drawthru_lora_1", 0])
    );

    rig.workflow(
        "inked",
        &graph.to_string().replace("a fox", "{{prompt}}"),
        "",
    );
    rig.until_status(|status| status["workflows"][0]["name"] == "inked")
        .await;
    rig.say("/draw a fox --lora ink:0.2").await.link();
    assert_eq!(
        rig.last_graph().to_string().matches("LoraLoader").count(),
        1
    );
    assert_eq!(rig.comfy.input("strength_model"), 0.2);
}

#[tokio::test]
async fn a_missing_lora_lists_near_names_and_one_for_another_model_is_told_of() {
    let rig = Rig::prepare("").with_models(&FILES);
    rig.comfy.world().metadata = [
        (
            "flux_film.safetensors".into(),
            json!({"modelspec.architecture": "flux-1-dev/lora"}),
        ),
        (
            "ink.safetensors".into(),
            json!({"ss_base_model_version": "sdxl_base_v1-0"}),
        ),
    ]
    .into();
    let rig = rig.run().await;
    rig.say("draw a fox <lora:mira:1>")
        .await
        .failed("choose from People\\\\Mira_v2");
    rig.say("/draw a fox --lora ink:strong")
        .await
        .failed("cannot be read");
    assert!(!rig.comfy.was_asked("/prompt"));
    let answer = rig.say("draw a fox <lora:flux_film> <lora:ink>").await;
    assert_eq!(answer.text.matches("was made for").count(), 1);
    assert_has(
        &answer.text,
        &[
            "flux_film.safetensors was made for Flux.1",
            "is SDXL",
            "Open picture",
        ],
    );
    assert_has(rig.upstream.last().last().1, &["was made for Flux.1"]);
}
