//! `/v1/images/*`, as the clients call it.

use reqwest::multipart::{Form, Part};

use crate::prelude::*;

const GENERATIONS: &str = "/v1/images/generations";

async fn data(request: reqwest::RequestBuilder) -> Vec<Value> {
    let answer = answer_to(request).await;
    answer.chunks[0]["data"]
        .as_array()
        .unwrap_or_else(|| panic!("{}", answer.raw))
        .clone()
}

#[tokio::test]
async fn generations_default_to_base64_and_take_any_models_name() {
    let rig = Rig::prepare("");
    rig.workflow("wide", CHECKPOINT, "[defaults]\nwidth = 192\nheight = 64");
    let rig = rig.run().await;
    let open_webui =
        json!({"model": "dall-e-2", "n": 1, "size": "128x64", "response_format": "b64_json"});
    let librechat = json!({"model": "gpt-image-1", "size": "auto", "quality": "auto", "background": "auto", "output_format": "jpeg"});
    for (request, width, start) in [
        (open_webui, 128, "iVBOR"),
        (librechat, 64, "/9j/"),
        (json!({"model": "wide"}), 192, "iVBOR"),
    ] {
        let data = data(rig.post(GENERATIONS, &and(request, json!({"prompt": "a fox"})))).await;
        let base64 = data[0]["b64_json"].as_str().unwrap();
        assert_eq!(
            (
                data.len(),
                decode(base64).width(),
                base64.starts_with(start)
            ),
            (1, width, true)
        );
    }
    let urls = data(rig.post(
        GENERATIONS,
        &json!({"prompt": "a fox", "n": 2, "seed": 1, "response_format": "url"}),
    ))
    .await;
    assert_ne!(
        rig.fetch(urls[0]["url"].as_str().unwrap()).await,
        rig.fetch(urls[1]["url"].as_str().unwrap()).await
    );
    assert!(rig.upstream.take().is_empty());
}

#[tokio::test]
async fn edits_take_a_form_or_json() {
    let rig = Rig::prepare("").with_editing().run().await;
    let photo = paint(64, 64, 0);
    let url = rig.url("/v1/images/edits");
    let form = |field| {
        Form::new()
            .text("model", "")
            .text("prompt", "bluer")
            .text("size", "auto")
            .part(field, Part::stream(photo.clone()).file_name("a.png"))
    };
    let as_json = json!({"prompt": "bluer", "images": [{"image_url": data_url(&photo)}]});
    for request in [
        rig.http.post(&url).multipart(form("image")),
        rig.http.post(&url).multipart(form("image[]")),
        rig.http.post(&url).json(&as_json),
    ] {
        assert_eq!(data(request).await.len(), 1);
        assert_eq!(rig.comfy.world().uploads.pop().unwrap().1, photo);
    }
    for (form, why) in [
        (form("file"), "one image"),
        (form("image").text("mask", "x"), "mask"),
    ] {
        assert_has(
            answer_to(rig.http.post(&url).multipart(form)).await.raw,
            &[why],
        );
    }
}

#[tokio::test]
async fn a_failure_names_its_cause_and_tells_sdks_not_to_retry() {
    let rig = Rig::start("").await;
    rig.comfy.next_job(Fate::Raises("E", "bad latent"));
    let cases = [
        (json!({}), 502, "bad latent"),
        (json!({"prompt": ""}), 400, "prompt"),
        (json!({"size": "big"}), 400, "size"),
        (json!({"n": 11}), 400, "n must"),
    ];
    for (more, status, why) in cases {
        let response = rig
            .post(GENERATIONS, &and(json!({"prompt": "a fox"}), more))
            .send()
            .await
            .unwrap();
        assert_eq!(
            (
                response.status().as_u16(),
                response.headers()["x-should-retry"].as_bytes()
            ),
            (status, &b"false"[..])
        );
        assert_has(response.text().await.unwrap(), &[why]);
    }
}

#[tokio::test]
async fn turned_off_it_is_the_upstreams() {
    let rig = Rig::start("draw.images_api = false").await;
    rig.post(GENERATIONS, &json!({"prompt": "a fox"}))
        .send()
        .await
        .unwrap();
    assert_eq!(rig.upstream.last().target, GENERATIONS);
}

#[tokio::test]
async fn what_is_missing_from_an_answer_is_named_in_it() {
    let rig = Rig::start("").await;
    rig.comfy
        .world()
        .fates
        .extend([Fate::Raises("E", "bad latent"), Fate::AlsoGives(None)]);
    let answer = answer_to(rig.post(GENERATIONS, &json!({"prompt": "a fox", "n": 2}))).await;
    assert_eq!(answer.chunks[0]["data"].as_array().unwrap().len(), 1);
    assert_has(
        &answer.chunks[0]["warnings"],
        &["bad latent", "outputs is missing"],
    );
}

/// This takes the 45 s for which a failure can still have its own status.
#[tokio::test]
async fn a_slow_drawing_is_kept_alive() {
    let rig = Rig::start("").await;
    let end = rig.comfy.slow_job();
    let response = rig
        .post(GENERATIONS, &json!({"prompt": "a fox"}))
        .send()
        .await
        .unwrap();
    end.cancel();
    let body: Value = response.json().await.unwrap();
    assert_eq!(
        decode(body["data"][0]["b64_json"].as_str().unwrap()).width(),
        64
    );
}
