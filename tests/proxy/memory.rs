//! What large and junk requests cost. The figures come from Linux.

use tokio::io::AsyncWriteExt;

use crate::prelude::*;

const MB: usize = 1 << 20;

fn head(length: usize) -> String {
    format!("POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n")
}

async fn bodies_held(rig: &Rig) -> usize {
    rig.metric("body_bytes").await as usize
}

#[tokio::test]
async fn no_request_takes_more_than_five_times_its_size() {
    let size = 12 * MB;
    let fill = |unit: &str| unit.repeat(size / unit.len());
    let after = |answer: String| whole(&[user("a"), assistant(&answer), user("b")]).to_string();
    let image = format!("![a]({})", data_url(&paint(8, 8, 0)));
    let cases = [
        (CHAT, after(fill("![]()") + &image), 200),
        (CHAT, after(fill("Some \"prose\".\n") + &image), 200),
        (CHAT, after(fill("![](data:image)")), 413),
        (
            CHAT,
            format!(
                "{{\"messages\":[{}{{}}]}}",
                fill(r#"{"role":"user","content":"some words"},"#)
            ),
            200,
        ),
        (CHAT, format!("{{\"messages\":[{}{{}}]}}", fill("{},")), 413),
        (
            CHAT,
            whole(&[user(&format!("/draw {}", fill("a\n")))]).to_string(),
            200,
        ),
        (
            "/v1/images/generations",
            format!("{{\"prompt\":\"a\",\"junk\":[{}0]}}", fill("0,")),
            200,
        ),
        (
            "/v1/images/generations",
            format!("{{\"prompt\":[{}0]}}", fill("0,")),
            400,
        ),
    ];
    for (row, (path, body, status)) in cases.into_iter().enumerate() {
        let mut rig = Rig::start("").await;
        rig.upstream.setup().forgets = true;
        rig.say("/draw a fox").await.link();
        let before = rig.process().mebibytes("VmHWM");
        let length = body.len();
        assert_eq!(
            answer_to(rig.http.post(rig.url(path)).body(body))
                .await
                .status,
            status,
            "row {row}"
        );
        let times = (rig.process().mebibytes("VmHWM") - before) * MB as f64 / length as f64;
        assert!(times < 5.0, "row {row} took {times:.1} times its size");
    }
}

#[tokio::test]
async fn an_announced_length_reserves_nothing() {
    let rig = Rig::start("").await;
    let mut sockets = Vec::new();
    for _ in 0..45 {
        let mut socket = rig.connect().await;
        socket
            .write_all((head(128 * MB) + "{").as_bytes())
            .await
            .unwrap();
        sockets.push(socket);
    }
    rig.chat(&[user(&"x".repeat(2 * MB))]).await.whole("stop");
    assert!(bodies_held(&rig).await < 3 * MB);
}

/// This takes the 20 s that a request waits for room.
#[tokio::test]
async fn past_the_budget_a_large_request_waits_and_is_refused_while_small_ones_pass() {
    let mut rig = Rig::start("").await;
    let mut hogs = Vec::new();
    for _ in 0..3 {
        let mut socket = rig.connect().await;
        socket
            .write_all((head(110 * MB) + &" ".repeat(40 * MB)).as_bytes())
            .await
            .unwrap();
        hogs.push(socket);
    }
    let large = whole(&[user(&"x".repeat(20 * MB))]);
    let refused = tokio::spawn(answer_to(rig.post(CHAT, &large)));
    rig.say("hi").await.whole("stop");
    let refused = refused.await.unwrap();
    assert!(
        refused.status == 503 && refused.raw.contains("512 MiB"),
        "{}",
        refused.raw
    );

    let waiting = tokio::spawn(answer_to(rig.post(CHAT, &large)));
    drop(hogs);
    waiting.await.unwrap().whole("stop");
    until("the memory is given back", || {
        rig.process().mebibytes("VmRSS") < 70.0
    })
    .await;
}

#[tokio::test]
async fn a_connection_keeps_nothing_of_a_picture_that_it_fetched() {
    let mut rig = Rig::start("").await;
    let path = format!("pictures/{}.png", "1".repeat(32));
    rig.write(&path, vec![7; 20 * MB]);
    let before = rig.process().mebibytes("VmHWM");
    let clients: Vec<_> = (0..30).map(|_| crate::support::client()).collect();
    for client in &clients {
        let response = client
            .get(rig.url(&format!("/drawthru/{path}")))
            .send()
            .await
            .unwrap();
        assert_eq!(response.bytes().await.unwrap().len(), 20 * MB);
    }
    assert!(rig.process().mebibytes("VmHWM") - before < 20.0);
}
