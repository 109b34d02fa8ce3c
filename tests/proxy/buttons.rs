//! Frontends' own image buttons, and what else calls us from outside a chat.

use crate::prelude::*;

const BASE: &str = "/drawthru/images";

async fn json_of(request: reqwest::RequestBuilder) -> Value {
    request.send().await.unwrap().json().await.unwrap()
}

fn settings(rig: &Rig) -> Value {
    [
        "width",
        "height",
        "steps",
        "cfg",
        "sampler_name",
        "scheduler",
    ]
    .map(|name| rig.comfy.input(name))
    .into()
}

#[tokio::test]
async fn sillytavern_connects_lists_the_workflows_and_draws() {
    let rig = Rig::prepare("draw.default = 'turbo'");
    let turbo = "[defaults]\nwidth = 128\nheight = 128\nsteps = 4\ncfg = 1\nsampler = 'euler'\nscheduler = 'simple'";
    rig.workflow("turbo", CHECKPOINT, turbo);
    let rig = rig.run().await;
    let probe = rig.http.request(
        reqwest::Method::OPTIONS,
        rig.url(&format!("{BASE}/v1/images/generations")),
    );
    assert_eq!(status_of(probe).await, 204);
    let models = json_of(rig.get(&format!("{BASE}/v1/models"))).await;
    assert_eq!(
        [&models["data"][0]["id"], &models["data"][1]["id"]],
        ["turbo", "photo"]
    );

    let draw = |body: &Value| {
        json_of(
            rig.post(&format!("{BASE}/sdapi/v1/txt2img"), body)
                .header("user-agent", "node-fetch"),
        )
    };
    let untouched = json!({"model": "turbo", "prompt": "a fox", "negative_prompt": "blurry", "width": 512, "height": 512, "steps": 20,
        "cfg_scale": 7, "batch_size": 1, "sampler_name": "DDIM", "scheduler": "normal"});
    let answer = draw(&untouched).await;
    assert_eq!(decode(answer["images"][0].as_str().unwrap()).width(), 128);
    assert_eq!(settings(&rig), json!([128, 128, 4, 1.0, "euler", "simple"]));
    assert!(answer["warnings"][0].as_str().unwrap().contains("steps 20"));
    assert_eq!(rig.last_graph()["negative"]["inputs"]["text"], "blurry");

    let chosen = json!({"width": 192, "height": 512, "steps": 6, "sampler_name": "euler_a", "scheduler": "karras", "batch_size": 2});
    assert_eq!(
        draw(&and(untouched, chosen)).await["images"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    assert_eq!(
        settings(&rig),
        json!([192, 512, 6, 7.0, "euler_ancestral", "karras"])
    );
}

#[tokio::test]
async fn without_the_images_api_the_routes_are_the_upstreams() {
    let rig = Rig::start("draw.images_api = false").await;
    status_of(rig.post("/sdapi/v1/txt2img", &json!({"prompt": "a fox"}))).await;
    assert_eq!(rig.upstream.last().target, "/sdapi/v1/txt2img");
}

#[tokio::test]
async fn only_open_webuis_default_size_stands_for_the_workflows() {
    let rig = Rig::start("").await;
    for (agent, size, width) in [
        ("Python/3.11 aiohttp/3.14.5", "512x512", 64),
        ("aiohttp", "128x128", 128),
        ("curl", "512x512", 512),
    ] {
        let body = json!({"model": "dall-e-2", "prompt": "a fox", "n": 1, "size": size, "response_format": "b64_json"});
        let answer = json_of(
            rig.post("/images/generations", &body)
                .header("user-agent", agent),
        )
        .await;
        assert_eq!(
            decode(answer["data"][0]["b64_json"].as_str().unwrap()).width(),
            width
        );
    }
}

#[tokio::test]
async fn what_open_webui_has_drawn_is_not_drawn_again() {
    let rig = Rig::start("").await;
    let notice = "Be brief.\n<context>The requested image has been created by the system successfully.</context>";
    assert!(
        rig.chat(&[
            json!({"role": "system", "content": notice}),
            user("draw a fox")
        ])
        .await
        .links()
        .is_empty()
    );
    assert!(!rig.upstream.last().offers("draw_picture"));
    status_of(rig.post(
        "/v1/responses",
        &json!({"instructions": notice, "input": "draw a fox"}),
    ))
    .await;
    assert!(!rig.upstream.last().offers("draw_picture"));
}

#[tokio::test]
async fn a_chat_completion_names_its_pictures() {
    let rig = Rig::start("").await;
    for request in [streamed, whole] {
        let answer = rig.send(&request(&[user("/draw a fox --seed 7")])).await;
        let named: Vec<&Value> = answer
            .chunks
            .iter()
            .filter_map(|chunk| chunk.get("drawthru"))
            .collect();
        let picture = json!({"url": answer.link(), "workflow": "photo", "seed": 7, "width": 64, "height": 64, "prompt": "a fox"});
        assert_eq!(named, [&json!({"pictures": [picture]})]);
    }
}

#[tokio::test]
async fn a_command_to_anthropics_api_passes_through_and_is_logged() {
    let rig = Rig::start("").await;
    for (text, is_logged) in [("Hello", false), ("/draw a secret", true)] {
        let body = whole(&[user(text)]);
        assert_eq!(status_of(rig.post("/v1/messages", &body)).await, 200);
        assert_eq!(rig.upstream.last().json, body);
        assert_eq!(rig.log().contains("/v1/messages passes through"), is_logged);
    }
    assert!(!rig.log().contains("secret"));
}
