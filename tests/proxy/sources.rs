//! Several pictures, masks, and pictures in every form.

use image::{ImageFormat, Rgba, RgbaImage};
use reqwest::multipart::{Form, Part};

use crate::{graphs::*, prelude::*};

async fn klein() -> Rig {
    Rig::bare("draw.max_side = 64")
        .with_models(&KLEIN)
        .run()
        .await
}

async fn one_slot() -> Rig {
    Rig::prepare("").with_editing().run().await
}

fn photos(count: usize) -> (Vec<bytes::Bytes>, Vec<String>) {
    let photos: Vec<_> = (0..count).map(|number| paint(64, 64, number)).collect();
    let urls = photos.iter().map(|photo| data_url(photo)).collect();
    (photos, urls)
}

/// Opaque in `colour` on the left, and transparent black on the right.
fn half(colour: u8) -> RgbaImage {
    RgbaImage::from_fn(64, 64, |x, _| {
        if x < 32 {
            Rgba([colour, colour, colour, 255])
        } else {
            Rgba([0; 4])
        }
    })
}

fn sides(file: &[u8]) -> [[u8; 4]; 2] {
    let image = image::load_from_memory(file).unwrap().into_rgba8();
    [image.get_pixel(0, 0).0, image.get_pixel(63, 0).0]
}

#[tokio::test]
async fn all_pictures_of_the_latest_message_are_used_and_empty_slots_are_taken_out() {
    let rig = klein().await;
    let (photos, urls) = photos(6);
    let history = [
        with_images("hi", &urls[..1]),
        assistant("Nice."),
        with_images("edit join them", &urls[1..3]),
    ];
    rig.chat(&history).await.link();
    assert_eq!(rig.take_uploads(), photos[1..3]);
    assert_lacks(rig.last_graph(), &["source3", "encoded4", "{{"]);
    assert_has(
        rig.upstream.last().last().1,
        &["made from picture 2 and picture 3"],
    );

    let answer = rig.chat(&[with_images("/draw join them", &urls)]).await;
    assert_eq!(rig.take_uploads(), photos[..4]);
    assert_has(
        answer.text,
        &["no room for 2 more", "made from picture 1 and"],
    );

    rig.will_call(&[(
        "edit_picture",
        json!({"prompt": "join", "picture": [3, "first"]}),
    )]);
    rig.chat(&history).await.link();
    assert_eq!(rig.take_uploads(), [photos[2].clone(), photos[0].clone()]);
}

#[tokio::test]
async fn a_picture_that_finds_no_room_is_told_of() {
    let rig = one_slot().await;
    let (photos, urls) = photos(2);
    let answer = rig.chat(&[with_images("edit join them", &urls)]).await;
    assert_eq!(rig.take_uploads(), photos[..1]);
    assert_has(
        answer.text,
        &["retouch takes one picture, so there is no room for picture 2"],
    );
    assert_has(rig.upstream.last().last().1, &["no room for picture 2"]);
    assert_has(
        rig.chat(&[with_images("/draw a --workflow photo", &urls)])
            .await
            .text,
        &["photo takes no picture"],
    );
}

#[tokio::test]
async fn an_edit_after_a_failed_drawing_does_not_take_an_older_picture() {
    let rig = one_slot().await;
    let frog = rig.say("/draw a frog").await;
    let mut history = vec![user("a"), assistant(&frog.text), user("draw a cat")];
    rig.comfy.next_job(Fate::Raises("E", "no"));
    history.extend([
        assistant(&rig.chat(&history).await.text),
        user("edit a hat"),
    ]);
    let refused = rig.chat(&history).await;
    refused.failed("the last drawing failed, so its picture cannot be edited. To edit the one before it, ask for picture 1");

    // Having been told, the user who asks again means the frog. A failed edit does not stand in the way either.
    history.extend([assistant(&refused.text), user("edit the frog, then")]);
    rig.chat(&history).await.link();
    assert_eq!(rig.take_uploads(), [rig.fetch(frog.link()).await]);

    rig.comfy.next_job(Fate::Raises("E", "no"));
    rig.will_call(&[draw("a cat"), ("edit_picture", json!({"prompt": "a hat"}))]);
    rig.chat(&history[..3])
        .await
        .failed("the last drawing failed");
    assert!(rig.take_uploads().is_empty());
}

#[tokio::test]
async fn the_second_to_last_is_not_the_last_and_a_superseded_picture_is_no_source() {
    let rig = klein().await;
    rig.will_call(&[draw("a frog"), ("edit_picture", json!({"prompt": "a hat"}))]);
    let both = rig.say("x").await;
    let frog = rig.take_uploads();
    let history = [user("x"), assistant(&both.text), user("y")];
    rig.will_call(&[(
        "edit_picture",
        json!({"prompt": "blue", "picture": "the second to last"}),
    )]);
    rig.chat(&history).await.link();
    assert_eq!(rig.take_uploads(), frog);
    rig.will_call(&[("edit_picture", json!({"prompt": "blue"}))]);
    let blue = rig.chat(&history).await;
    assert_eq!(rig.take_uploads(), [rig.fetch(both.links()[1]).await]);
    assert_eq!(
        rig.record(blue.link())["sources"],
        json!([both.links()[1].rsplit('/').next()])
    );
}

#[tokio::test]
async fn a_link_of_ours_is_a_source_in_any_chat() {
    let rig = one_slot().await;
    let frog = rig.say("/draw a frog").await;
    let link = frog.link();
    for message in [
        user(&format!("edit a hat for {link}")),
        user(&format!("/draw a hat {link}")),
        user(&format!("/draw a hat --picture {link}")),
        user(&format!("/draw a hat ![a frog]({link})")),
        with_image("edit a hat", link),
    ] {
        rig.chat(&[message]).await.link();
        assert_eq!(rig.take_uploads(), [rig.fetch(link).await]);
        assert_lacks(rig.comfy.input("text"), &["http", "frog"]);
    }
    rig.chat(&[with_image("/draw a hat --picture cat_1.png", link)])
        .await
        .failed("has no picture");
}

#[tokio::test]
async fn an_edit_stays_with_the_family_and_the_checkpoint_that_drew_the_picture() {
    let models = [
        "checkpoints/a_xl.safetensors",
        "checkpoints/SD1.5/a.safetensors",
        "checkpoints/SD1.5/b.safetensors",
    ];
    let rig = Rig::bare("draw.max_side = 64")
        .with_models(&models)
        .run()
        .await;
    let frog = rig.say("/draw a frog --model SD1.5/b").await;
    let hat = rig
        .chat(&[user("a"), assistant(&frog.text), user("edit a hat")])
        .await;
    let record = rig.record(hat.link());
    assert_eq!(
        [&record["workflow"], &record["checkpoint"]],
        ["sd15-edit", "SD1.5/b.safetensors"]
    );
}

#[tokio::test]
async fn a_transparent_picture_gets_a_ground_and_any_format_or_place_will_do() {
    let rig = one_slot().await;
    for (colour, ground) in [(0, [255, 255, 255, 0]), (255, [0; 4])] {
        rig.chat(&[with_image(
            "edit bluer",
            &data_url(&encoded(half(colour), ImageFormat::Png)),
        )])
        .await
        .link();
        assert_eq!(
            sides(&rig.take_uploads()[0]),
            [[colour, colour, colour, 255], ground]
        );
    }
    let red = RgbaImage::from_pixel(64, 64, Rgba([255, 0, 0, 255]));
    let url = |format| data_url(&encoded(red.clone(), format));
    let in_answer = |answer: Value| vec![user("a"), answer, user("edit bluer")];
    let apart = json!({"role": "assistant", "content": "", "images": [{"type": "image_url", "image_url": {"url": url(ImageFormat::Png)}}]});
    for history in [
        vec![with_image("edit bluer", &url(ImageFormat::Gif))],
        vec![with_image("edit bluer", &url(ImageFormat::Bmp))],
        in_answer(assistant(&format!(
            "A chart: ![chart]({})",
            url(ImageFormat::Png)
        ))),
        in_answer(assistant(&format!(
            "<img src=\"{}\" width=9>",
            url(ImageFormat::Png)
        ))),
        in_answer(apart),
    ] {
        rig.chat(&history).await.link();
        assert_eq!(sides(&rig.take_uploads()[0])[0], [255, 0, 0, 255]);
    }
}

#[tokio::test]
async fn a_webp_that_the_server_refuses_is_converted_and_only_what_nobody_can_read_is_left_out() {
    let rig = one_slot().await;
    rig.upstream.script(|request| {
        let body = request.json.to_string();
        if body.contains("base64,UklGR") || body.contains("base64,AAAA") {
            Reply::json(400, "Failed to load image or audio file")
        } else {
            says(request, "I see.", &[])
        }
    });
    let png = data_url(&paint(8, 8, 0));
    let webp = data_url(&encoded(half(9), ImageFormat::WebP));
    let answer = rig
        .chat(&[with_images("look", &[png.clone(), webp.clone()])])
        .await;
    assert_eq!(answer.text, "I see.");
    assert_has(
        &rig.upstream.last().json,
        &[&png, "data:image/jpeg;base64,"],
    );
    let answer = rig
        .chat(&[with_images(
            "look",
            &[png.clone(), "data:image/heic;base64,AAAA".into(), webp],
        )])
        .await;
    assert_has(answer.text, &["did not get 1 image"]);
    assert_has(
        &rig.upstream.last().json,
        &[&png, "data:image/jpeg;base64,", "An image was removed"],
    );
}

#[tokio::test]
async fn a_mask_comes_through_the_images_api_the_command_line_and_a_chat() {
    let rig = Rig::bare("draw.max_side = 64").run().await;
    let photo = paint(64, 64, 0);
    let transparent = encoded(half(77), ImageFormat::Png);
    let white = encoded(
        image::GrayImage::from_fn(64, 64, |x, _| [if x < 32 { 0 } else { 255 }].into()),
        ImageFormat::Png,
    );
    let is_masked = || {
        let [source, mask] = &rig.take_uploads()[..] else {
            panic!()
        };
        assert_eq!(
            (source, sides(mask)),
            (&photo, [[0, 0, 0, 255], [255, 255, 255, 0]])
        );
        assert_has(
            rig.last_graph(),
            &["SetLatentNoiseMask", "ImageCompositeMasked"],
        );
    };
    let edit = async |mask: Vec<u8>| {
        let form = Form::new()
            .text("prompt", "a hat")
            .text("model", "sdxl")
            .part("image[]", Part::stream(photo.clone()));
        answer_to(
            rig.http
                .post(rig.url("/v1/images/edits"))
                .multipart(form.part("mask", Part::bytes(mask))),
        )
        .await
    };
    assert_eq!(edit(transparent.clone()).await.status, 200);
    is_masked();
    let files = [
        rig.write("a.png", &photo),
        rig.write("m.png", &white),
        rig.write("out.png", ""),
    ];
    assert!(
        rig.cli(&[
            "draw", "a hat", "--image", &files[0], "--mask", &files[1], "-o", &files[2]
        ])
        .0
    );
    is_masked();
    rig.chat(&[with_images(
        "/draw a hat --mask 2",
        &[data_url(&photo), data_url(&white)],
    )])
    .await
    .link();
    is_masked();
    assert_has(
        edit(paint(8, 8, 0).into()).await.raw,
        &["the mask is 8x8 and the picture is 64x64"],
    );
    assert_has(
        edit(encoded(image::GrayImage::new(64, 64), ImageFormat::Png))
            .await
            .raw,
        &["marks nothing"],
    );
}

#[tokio::test]
async fn the_images_api_takes_several_pictures_and_refuses_those_that_find_no_room() {
    let (photos, _) = photos(2);
    for (rig, status, uploads) in [
        (klein().await, 200, &photos[..]),
        (one_slot().await, 400, &[]),
    ] {
        let form = photos
            .iter()
            .fold(Form::new().text("prompt", "join"), |form, photo| {
                form.part("image[]", Part::stream(photo.clone()))
            });
        assert_eq!(
            status_of(rig.http.post(rig.url("/v1/images/edits")).multipart(form)).await,
            status
        );
        assert_eq!(rig.take_uploads(), uploads);
    }
}

#[tokio::test]
async fn an_upscaler_needs_no_prompt_and_a_needed_slot_is_named() {
    let rig = Rig::prepare("");
    let invert = graph(&[
        ("1", "LoadImage", json!({"image": "a.png"})),
        ("2", "ImageInvert", json!({"image": ["1", 0]})),
        ("3", "PreviewImage", json!({"images": ["2", 0]})),
    ]);
    let inpaint = basic(&[
        ("src", "LoadImage", json!({"image": "a.png"})),
        (
            "5",
            "VAEEncodeForInpaint",
            json!({"pixels": ["src", 0], "mask": ["src", 1], "vae": ["4", 2]}),
        ),
    ]);
    for (name, file) in [("invert.json", invert), ("fill.json", inpaint)] {
        assert!(
            rig.cli(&["import", &rig.write(name, file.to_string()), "--yes"])
                .0
        );
    }
    let rig = rig.run().await;
    let (_, urls) = photos(1);
    rig.chat(&[with_images("/draw --workflow invert", &urls)])
        .await
        .link();
    rig.chat(&[with_images("/draw a hat --workflow fill", &urls)])
        .await
        .failed("fill needs a mask");
    rig.chat(&[with_image(
        "/draw a hat --workflow fill",
        &data_url(&encoded(half(9), ImageFormat::Png)),
    )])
    .await
    .link();
    assert_eq!(
        rig.record(rig.chat(&[with_images("edit bluer", &urls)]).await.link())["workflow"],
        "sdxl-edit"
    );
}

#[test]
fn import_numbers_the_pictures_and_leaves_one_alone_when_told_to() {
    let encode = |source: &str| json!({"pixels": [source, 0], "vae": ["4", 2]});
    let export = basic(&[
        ("c", "LoadImage", json!({"image": "logo.png"})),
        ("b", "LoadImage", json!({"image": "coat.png"})),
        ("a", "LoadImage", json!({"image": "man.png"})),
        ("5", "VAEEncode", encode("a")),
        ("eb", "VAEEncode", encode("b")),
        ("ec", "VAEEncode", encode("c")),
        (
            "rb",
            "ReferenceLatent",
            json!({"conditioning": ["6", 0], "latent": ["eb", 0]}),
        ),
        (
            "rc",
            "ReferenceLatent",
            json!({"conditioning": ["rb", 0], "latent": ["ec", 0]}),
        ),
        ("3", "KSampler", sampler(json!({"positive": ["rc", 0]}))),
    ]);
    let rig = Rig::bare("");
    let file = rig.write("w.json", export.to_string());
    let files = |name: &str, flags: &[&str]| {
        assert!(
            rig.cli(&[&["import", &file, "--yes", "--name", name], flags].concat())
                .0
        );
        let graph: Value = serde_json::from_slice(
            &std::fs::read(rig.path(&format!("workflows/{name}.json"))).unwrap(),
        )
        .unwrap();
        json!(["a", "b", "c"].map(|node| &graph[node]["inputs"]["image"]))
    };
    assert_eq!(
        files("all", &[]),
        json!(["{{image}}", "{{image2}}", "{{image3}}"])
    );
    assert_eq!(
        files("kept", &["--keep-picture", "coat.png"]),
        json!(["{{image}}", "coat.png", "{{image2}}"])
    );
    assert_has(
        rig.cli(&["import", &file, "--keep-picture", "z"]).1,
        &["has the id \"z\""],
    );
}

#[tokio::test]
async fn one_edit_of_two_pictures_is_no_repeat_and_a_failure_after_a_picture_counts() {
    let rig = one_slot().await;
    let (photos, urls) = photos(2);
    let night = |picture| {
        (
            "edit_picture",
            json!({"prompt": "night", "picture": picture}),
        )
    };
    rig.upstream.script(
        move |request| match request.json.to_string().matches("Done:").count() {
            done @ 0..2 => says(request, "", &[night(done + 1)]),
            _ => says(request, "Done.", &[]),
        },
    );
    rig.chat(&[with_images("x", &urls)]).await;
    assert_eq!(rig.take_uploads(), photos);

    let rig = one_slot().await;
    rig.comfy.world().fails_on = Some("dragon");
    rig.will_call(&[draw("a fox"), draw("a dragon")]);
    let half = rig.say("x").await;
    rig.will_call(&[("edit_picture", json!({"prompt": "wings"}))]);
    rig.chat(&[user("x"), assistant(&half.text), user("y")])
        .await
        .failed("the last drawing failed");
}
