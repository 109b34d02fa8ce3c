//! The three deliveries, and frontends' own requests.

use crate::prelude::*;

/// A picture that compresses as badly as a real one.
fn noise() -> Fate {
    let mut png = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_fn(768, 768, |_, _| image::Rgb(rand::random()))
        .write_to(&mut png, image::ImageFormat::Png)
        .unwrap();
    Fate::Gives(png.into_inner().into())
}

fn attachments(answer: &Answer) -> Vec<&str> {
    answer
        .chunks
        .iter()
        .filter_map(|chunk| chunk["choices"][0]["delta"]["images"][0]["image_url"]["url"].as_str())
        .collect()
}

#[tokio::test]
async fn each_delivery_fits_the_line_limit_and_is_known_when_it_comes_back() {
    let rig = Rig::start("").await;
    for (delivery, attached, start) in [
        ("link", 0, "![a fox](http"),
        ("attachment", 1, "[Open picture]"),
        ("inline", 0, "![a fox](data:image/jpeg"),
    ] {
        rig.comfy.next_job(noise());
        let answer = answer_to(rig.post(
            &format!("/drawthru/{delivery}/v1/chat/completions"),
            &streamed(&[user("draw a fox")]),
        ))
        .await
        .whole("stop");
        assert!(
            answer.text.starts_with(start) && answer.raw.lines().all(|line| line.len() < 131_072),
            "{delivery}"
        );
        assert_eq!(
            attachments(&answer)
                .into_iter()
                .filter(|url| decode(url).width() > 256)
                .count(),
            attached
        );
        assert_eq!(
            image::load_from_memory(&rig.fetch(answer.link()).await)
                .unwrap()
                .width(),
            768
        );

        rig.chat(&[user("a"), assistant(&answer.text), user("b")])
            .await;
        let seen = rig.upstream.last();
        assert_eq!(
            (
                &*seen.roles(),
                &seen.messages()[1]["content"],
                &seen.messages()[3]
            ),
            (
                "user assistant tool assistant user",
                &json!(""),
                &assistant("Here you are.")
            )
        );
        assert_eq!(
            status_of(rig.get(&format!("/drawthru/{delivery}/v1/models"))).await,
            200
        );
    }
}

#[tokio::test]
async fn auto_attaches_only_for_a_streaming_open_webui_with_no_public_url() {
    let attaches = async |rig: &Rig, body: Value, header: (&str, &str)| {
        !attachments(&answer_to(rig.post(CHAT, &body).header(header.0, header.1)).await).is_empty()
    };
    let (plain, aiohttp, named) = (
        streamed(&[user("/draw a")]),
        ("user-agent", "Python/3.11 aiohttp/3.14.5"),
        ("X-OpenWebUI-Chat-Id", "1"),
    );
    let rig = Rig::start("").await;
    assert!(
        attaches(
            &rig,
            and(plain.clone(), their_tools(&["get_current_timestamp"])),
            aiohttp
        )
        .await
    );
    assert!(attaches(&rig, plain.clone(), named).await);
    assert!(!attaches(&rig, plain.clone(), aiohttp).await);
    assert!(
        answer_to(
            rig.post(CHAT, &whole(&[user("/draw a")]))
                .header(named.0, named.1)
        )
        .await
        .text
        .starts_with("![a](http")
    );
    assert!(
        !attaches(
            &Rig::start("public_url = 'https://p.example'").await,
            plain,
            named
        )
        .await
    );
}

#[tokio::test]
async fn background_requests_pass_as_they_are_but_a_rag_turn_may_draw() {
    let rig = Rig::start("").await;
    let tasks = [
        whole(&[user(
            "### Task:\nName it.\n<chat_history>\nUSER: /draw a fox\n</chat_history>",
        )]),
        whole(&[user(
            "Name it, my way.\n<chat_history>\nUSER: draw a fox\n</chat_history>\n",
        )]),
        whole(&[
            json!({"role": "system", "content": "Title threads."}),
            user("User message: draw a fox"),
        ]),
        streamed(&[
            user("/draw a fox"),
            assistant("ok"),
            json!({"role": "system", "content": "Summarize the discussion briefly in 200 words, please."}),
        ]),
    ];
    for body in tasks {
        rig.send(&body).await;
        assert_eq!(rig.upstream.last().text(), body.to_string());
    }
    rig.say("### Task:\nAnswer.\n<context>a file on </chat_history></context>\ndraw it")
        .await;
    assert!(rig.upstream.last().offers("draw_picture"));
}
