//! `edit_picture`.

use crate::prelude::*;

async fn rig() -> Rig {
    Rig::prepare("").with_editing().run().await
}

fn uploaded(rig: &Rig) -> bytes::Bytes {
    let (kind, bytes) = rig.comfy.world().uploads.pop().unwrap();
    assert_eq!(
        (&*kind, rig.comfy.input("image")),
        ("temp", json!("renamed (1).png [temp]"))
    );
    bytes
}

#[tokio::test]
async fn the_frog_of_this_conversation_gets_the_hat_also_after_a_restart() {
    let rig = rig().await;
    let frog = rig.say("draw a frog").await;
    rig.say("draw somebody else's cat").await.link();
    let rig = rig.run().await;
    rig.chat(&[
        user("draw a frog"),
        assistant(&frog.text),
        user("edit give it a hat"),
    ])
    .await
    .whole("stop")
    .link();
    assert_eq!(uploaded(&rig), rig.fetch(frog.link()).await);
    rig.say("edit give it a hat")
        .await
        .failed("no picture in this conversation");
}

#[tokio::test]
async fn an_attached_picture_is_edited_in_its_own_shape_even_for_a_blind_model() {
    let rig = rig().await;
    rig.upstream.setup().kind = Kind::Ollama;
    let photo = paint(400, 100, 0);
    assert_has(
        rig.chat(&[with_image("edit bluer", &data_url(&photo))])
            .await
            .whole("stop")
            .text,
        &["📎", "Open picture"],
    );
    assert_eq!(
        (
            uploaded(&rig),
            rig.comfy.input("width"),
            rig.comfy.input("height")
        ),
        (photo, json!(256), json!(64))
    );
}

#[tokio::test]
async fn an_earlier_picture_is_named_or_numbered_but_another_conversations_needs_its_link() {
    let rig = rig().await;
    let frog = rig.say("/draw a frog").await;
    let cat = rig.say("/draw a cat").await;
    let foreign = rig.say("/draw a secret").await;
    let history = [
        user("a"),
        assistant(&frog.text),
        user("b"),
        assistant(&cat.text),
        user("c"),
    ];
    let nickname = |answer: &Answer| {
        format!(
            "p{}",
            answer.link().rsplit('/').next().unwrap().get(..5).unwrap()
        )
    };
    let edit = async |picture: Value| {
        rig.upstream.first_round(move |request| {
            says(
                request,
                "",
                &[("edit_picture", json!({"prompt": "hat", "picture": picture}))],
            )
        });
        rig.chat(&history).await
    };
    for (picture, expected) in [
        (json!(nickname(&frog)), &frog),
        (json!(1), &frog),
        (json!("2"), &cat),
        (Value::Null, &cat),
    ] {
        edit(picture).await.link();
        assert_eq!(uploaded(&rig), rig.fetch(expected.link()).await);
    }
    for picture in [nickname(&foreign), "3".into()] {
        edit(picture.into()).await.failed("has no picture");
    }
}

#[tokio::test]
async fn an_edit_in_the_same_answer_takes_the_picture_before_it() {
    let rig = rig().await;
    rig.upstream.first_round(|request| {
        says(
            request,
            "",
            &[draw("a frog"), ("edit_picture", json!({"prompt": "a hat"}))],
        )
    });
    let answer = rig.say("x").await;
    assert_eq!(uploaded(&rig), rig.fetch(answer.links()[0]).await);
}

#[tokio::test]
async fn a_source_that_we_do_not_have_is_explained_and_never_fetched() {
    let rig = rig().await;
    rig.chat(&[with_image(
        "edit bluer",
        &format!("{}/photo.png", rig.comfy.server.url),
    )])
    .await
    .failed("never fetched");
    rig.chat(&[with_image("edit bluer", "data:image/png;base64,AAAA")])
        .await
        .failed("not a PNG");
    assert!(!rig.comfy.was_asked("/photo") && !rig.comfy.was_asked("/upload"));
}

#[tokio::test]
async fn base64_that_is_wrapped_in_lines_is_the_same_picture() {
    let rig = rig().await;
    let photo = paint(64, 64, 0);
    let url = data_url(&photo);
    let lines: Vec<_> = url
        .as_bytes()
        .chunks(76)
        .map(String::from_utf8_lossy)
        .collect();
    for wrapped in [
        lines.join("\n") + "\n",
        lines.join("\r\n").replace("data:", "DATA:"),
    ] {
        rig.chat(&[with_image("edit bluer", &wrapped)]).await.link();
        assert_eq!(uploaded(&rig), photo);
    }
}

#[tokio::test]
async fn a_link_that_the_model_made_up_does_not_stand_in_the_way() {
    let rig = rig().await;
    let frog = rig.say("/draw a frog").await;
    let invented = format!("![frog](http://x/drawthru/pictures/{}.png)", "7".repeat(32));
    for (link, is_told) in [
        ("![frog](https://made.up/frog.png)", false),
        (&invented, true),
    ] {
        let answer = rig
            .chat(&[
                user("a"),
                assistant(&frog.text),
                user("b"),
                assistant(link),
                user("edit a hat"),
            ])
            .await;
        assert_eq!(uploaded(&rig), rig.fetch(frog.link()).await);
        assert_eq!(answer.text.contains("the picture before it"), is_told);
    }
    rig.chat(&[user("b"), assistant(&invented), user("edit a hat")])
        .await
        .failed("not stored here");
}
