//! What we have no reason to touch passes byte for byte.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use crate::prelude::*;

#[tokio::test]
async fn unknown_fields_reach_upstream_unchanged() {
    let rig = Rig::start("").await;
    let start = r#"{ "z":0.70, "big":18446744073709551616,"messages":[ {"content":"\ud83d \/","role":"user"} ], "tools":[{"b":1,"a":2} "#;
    rig.http
        .post(rig.url(CHAT))
        .body(format!("{start}] }}"))
        .send()
        .await
        .unwrap();
    let seen = rig.upstream.last();
    assert!(
        seen.text().starts_with(&format!(
            r#"{start},{{"type":"function","function":{{"name":"draw_picture""#
        )),
        "{}",
        seen.text()
    );
    assert!(seen.text().ends_with("}] }"));
}

#[tokio::test]
async fn a_body_that_is_no_chat_is_the_upstreams_to_judge() {
    let rig = Rig::start("").await;
    rig.upstream.script(|_| Reply::json(422, "not for me"));
    for body in [
        &b"{\"messages\":"[..],
        b"[]",
        b"",
        b"{\"messages\":7}",
        b"\xff\xfe",
    ] {
        let answer = answer_to(rig.http.post(rig.url(CHAT)).body(body)).await;
        assert_eq!(
            (answer.status, &*answer.raw, &*rig.upstream.last().body),
            (422, "not for me", body)
        );
    }
}

#[tokio::test]
async fn recorded_streams_arrive_byte_for_byte() {
    let rig = Rig::start("").await;
    let names = [
        "llamacpp_plain_usage",
        "llamacpp_reasoning",
        "llamacpp_parallel_tool_calls",
        "llamacpp_error_event_midway",
        "llamacpp_router_unloaded_midway",
        "ollama_parallel_tool_calls",
        "ollama_runner_killed_midway",
        "ollama_reasoning",
    ];
    for body in names.map(recorded) {
        let pieces: Vec<Step> = body
            .as_bytes()
            .chunks(97)
            .map(|piece| Step::Send(piece.to_vec().into()))
            .collect();
        rig.upstream.script(move |_| Reply::events(pieces.clone()));
        assert_eq!(rig.say_with_tools("hi").await.raw, body);
    }
}

#[tokio::test]
async fn a_whole_answer_and_an_error_keep_status_headers_and_body() {
    let rig = Rig::start("").await;
    for (status, body) in [
        (
            200,
            r#"{ "choices":[{"message":{"content":"\u00e9"}}], "x":1.0 }"#,
        ),
        (429, "slow down"),
        (503, "<html>"),
        (307, ""),
    ] {
        let headers = vec![
            ("retry-after", "7"),
            ("location", "/there"),
            ("set-cookie", "a=b"),
            ("access-control-allow-origin", "*"),
        ];
        rig.upstream.script(move |_| Reply {
            headers: headers.clone(),
            ..Reply::json(status, body)
        });
        for request in [rig.post(CHAT, &whole(&[user("hi")])), rig.get("/ui")] {
            let response = request.send().await.unwrap();
            assert_has(
                format!("{:?}", response.headers()),
                &["retry-after", "/there"],
            );
            assert_lacks(
                format!("{:?}", response.headers()),
                &["cookie", "access-control"],
            );
            assert_eq!(
                (
                    response.status().as_u16(),
                    &*response.text().await.unwrap(),
                    rig.upstream.take().len()
                ),
                (status, body, 1)
            );
        }
    }
}

#[tokio::test]
async fn v1_maps_onto_the_base_url_and_other_paths_onto_its_origin() {
    for (given, base) in [
        ("", "/v1"),
        ("/v1/", "/v1"),
        ("/v1/chat/completions", "/v1"),
        ("/v1beta/openai/", "/v1beta/openai"),
    ] {
        let rig = Rig::prepare("");
        let mut command = rig.command(BINARY);
        command.args(["--upstream", &format!("{}{given}", rig.upstream.server.url)]);
        let rig = rig.run_as(&mut command).await;
        for path in [
            "/v1/responses?a=%20b",
            "/upstream/a%2Fb/x",
            "/v1x",
            "/chat/completions",
        ] {
            rig.post(path, &whole(&[user("hi")])).send().await.unwrap();
        }
        let targets: Vec<String> = rig
            .upstream
            .take()
            .into_iter()
            .filter(|seen| seen.method == "POST")
            .map(|seen| seen.target)
            .collect();
        assert_eq!(
            targets,
            [
                &format!("{base}/responses?a=%20b"),
                "/upstream/a%2Fb/x",
                "/v1x",
                &format!("{base}/chat/completions")
            ]
        );
    }
}

#[tokio::test]
async fn hop_by_hop_headers_and_cookies_stay_behind() {
    let rig = Rig::start("").await;
    let head = "Host: localhost\r\nConnection: close, X-Hop\r\nX-Hop: 1\r\nProxy-Connection: x\r\nTE: trailers\r\nCookie: s=1\r\nX-Kept: 1\r\nAuthorization: Bearer own";
    rig.raw(&format!("GET /logs HTTP/1.1\r\n{head}\r\n\r\n"))
        .await;
    let headers = format!("{:?}", rig.upstream.last().headers);
    assert_has(&headers, &["x-kept", "Bearer own"]);
    assert_lacks(
        &headers,
        &["x-hop", "proxy-connection", "\"te\"", "cookie", "localhost"],
    );
}

#[tokio::test]
async fn dot_segments_are_refused() {
    let rig = Rig::start("").await;
    for path in [
        "/v1/../logs",
        "/v1/%2e%2E/logs",
        "/v1/..%2flogs",
        "/v1/a\\b",
        "/drawthru/pictures/../metrics",
    ] {
        assert_has(
            rig.raw(&format!("GET {path} HTTP/1.0\r\n\r\n")).await,
            &[" 400 "],
        );
    }
    assert!(rig.upstream.take().is_empty());
}

#[tokio::test]
async fn uploads_and_websockets_pass() {
    let rig = Rig::start("").await;
    let upload: Vec<u8> = (0..5_000_000_u32).map(|n| (n % 251) as u8).collect();
    rig.http
        .post(rig.url("/v1/audio/transcriptions"))
        .body(upload.clone())
        .send()
        .await
        .unwrap();
    let seen = rig.upstream.last();
    assert!(seen.body == upload && seen.headers["content-length"] == "5000000");

    let url = rig.url("/upstream/m/ws").replace("http", "ws");
    let (mut socket, _) = tokio_tungstenite::client_async(url, rig.connect().await)
        .await
        .unwrap();
    socket.send("ping".into()).await.unwrap();
    assert_eq!(socket.next().await.unwrap().unwrap(), "ping".into());
}

#[tokio::test]
async fn the_off_base_url_changes_nothing() {
    let rig = Rig::start("").await;
    let body = streamed(&[
        user("x"),
        assistant("![a](http://x/a.png)"),
        user("/draw a fox"),
    ]);
    rig.post("/drawthru/off/v1/chat/completions", &body)
        .send()
        .await
        .unwrap();
    let seen = rig.upstream.last();
    assert_eq!((seen.text(), &*seen.target), (&*body.to_string(), CHAT));
}

#[tokio::test]
async fn tokens_arrive_as_they_come_and_a_client_that_leaves_closes_the_upstream() {
    let rig = Rig::start("").await;
    let call = json!({"tool_calls": [{"index": 0, "id": "a", "function": {"name": "search", "arguments": "{"}}]});
    let start = event(json!({"content": "Hi"}), None) + &event(call, None);
    rig.upstream.script(move |_| {
        Reply::events(vec![
            Step::Send(start.clone().into()),
            Step::Await(CancellationToken::new()),
        ])
    });
    for path in [CHAT, "/v1/responses"] {
        let request = and(streamed(&[user("hi")]), their_tools(&["search"]));
        read_until(
            &mut rig.post(path, &request).send().await.unwrap(),
            "search",
        )
        .await;
        until("the stream is closed", || rig.upstream.open() == 0).await;
    }

    rig.upstream.script(|request| Reply {
        gate: Some(CancellationToken::new()),
        ..obliging(request)
    });
    let waiting = rig.begin("hi");
    until("the request has arrived", || rig.upstream.open() == 1).await;
    waiting.abort();
    until("the request is closed", || rig.upstream.open() == 0).await;
}

#[tokio::test]
async fn a_cut_stream_arrives_cut() {
    let rig = Rig::start("").await;
    rig.upstream.script(|_| {
        Reply::events(vec![
            Step::Send(event(json!({"content": "Once"}), None).into()),
            Step::Abort,
        ])
    });
    for path in [CHAT, "/v1/responses"] {
        let mut response = rig
            .post(path, &streamed(&[user("hi")]))
            .send()
            .await
            .unwrap();
        read_until(&mut response, "Once").await;
        assert!(response.chunk().await.is_err());
    }
}

#[tokio::test]
async fn only_a_request_on_a_plainly_stale_connection_is_sent_again() {
    // What the server does with the second request on a connection before it closes it.
    let deaths = [
        ("", 0, 200, 3),
        ("", 1500, 502, 2),
        ("HTTP/1.1 200 O", 0, 502, 2),
        ("garbage\r\n\r\n", 0, 502, 2),
    ];
    for (last_words, work_ms, status, posts_seen) in deaths {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let rig = Rig::prepare("");
        let mut command = rig.command(BINARY);
        command.args(["--upstream", &listener.local_addr().unwrap().to_string()]);
        let posts = Arc::new(AtomicUsize::new(0));
        let counted = posts.clone();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                let posts = counted.clone();
                tokio::spawn(async move {
                    let mut buffer = vec![0; 65536];
                    for reply in ["HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}", last_words] {
                        if !(socket.read(&mut buffer).await.is_ok_and(|size| size > 0)
                            && buffer.starts_with(b"POST"))
                        {
                            return;
                        }
                        posts.fetch_add(1, SeqCst);
                        socket.write_all(reply.as_bytes()).await.unwrap();
                    }
                    tokio::time::sleep(Duration::from_millis(work_ms)).await;
                });
            }
        });
        let rig = rig.run_as(&mut command).await;
        assert_eq!(rig.say("hi").await.status, 200);
        assert_eq!(
            (rig.say("hi").await.status, posts.load(SeqCst)),
            (status, posts_seen),
            "{last_words:?} {work_ms}"
        );
    }
}

#[tokio::test]
async fn an_upstream_that_is_down_is_named() {
    let rig = Rig::start("").await;
    rig.upstream.server.kill();
    let answer = rig.say("hi").await;
    assert_eq!(
        (answer.status, &answer.errors[0]["code"]),
        (502, &json!("upstream"))
    );
    assert_has(
        &answer.errors[0]["message"],
        &[&rig.upstream.server.url, "refused"],
    );
}

#[tokio::test]
async fn a_request_has_one_true_length_whether_or_not_it_was_edited() {
    let rig = Rig::start("").await;
    for (path, size) in [
        (CHAT, 1),
        (CHAT, 100_000),
        ("/v1/embeddings", 1),
        ("/v1/embeddings", 100_000),
    ] {
        for more in [json!({}), json!({"n": 2})] {
            rig.post(path, &and(whole(&[user(&"x".repeat(size))]), more))
                .send()
                .await
                .unwrap();
            let seen = rig.upstream.last();
            assert_eq!(
                seen.headers
                    .get_all("content-length")
                    .iter()
                    .collect::<Vec<_>>(),
                [&seen.body.len().to_string()]
            );
        }
    }
}

#[tokio::test]
async fn no_header_is_sent_twice() {
    // hyper's server would fold equal lengths into one, and nginx refuses them.
    let (listener, rig) = (
        TcpListener::bind("127.0.0.1:0").await.unwrap(),
        Rig::prepare("upstream.api_key = 'k'"),
    );
    let mut command = rig.command(BINARY);
    command.args(["--upstream", &listener.local_addr().unwrap().to_string()]);
    let rig = rig.run_as(&mut command).await;
    let _client = tokio::spawn(
        rig.post(CHAT, &and(whole(&[user("hi")]), json!({"n": 2})))
            .bearer_auth("theirs")
            .send(),
    );
    let mut head = String::new();
    while !head.starts_with("post") {
        let mut buffer = vec![0; 4096];
        let size = listener
            .accept()
            .await
            .unwrap()
            .0
            .read(&mut buffer)
            .await
            .unwrap();
        head = String::from_utf8_lossy(&buffer[..size]).to_lowercase();
    }
    assert_eq!(
        [
            "content-length:",
            "host:",
            "authorization:",
            "accept-encoding:"
        ]
        .map(|name| head.matches(name).count()),
        [1; 4]
    );
}

#[tokio::test]
async fn an_upload_of_unknown_length_passes_and_an_early_answer_to_one_arrives() {
    let rig = Rig::start("").await;
    let pieces = |count| {
        futures_util::stream::iter((0..count).map(|_| Ok::<_, std::io::Error>(vec![7_u8; 50_000])))
    };
    rig.http
        .put(rig.url("/v1/files"))
        .body(reqwest::Body::wrap_stream(pieces(40)))
        .send()
        .await
        .unwrap();
    assert_eq!(rig.upstream.last().body, vec![7; 2_000_000]);

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut command = rig.command(BINARY);
    command.args(["--upstream", &listener.local_addr().unwrap().to_string()]);
    tokio::spawn(async move {
        let mut deaf = Vec::new();
        while let Ok((mut socket, _)) = listener.accept().await {
            assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            socket
                .write_all(b"HTTP/1.1 401 No\r\nContent-Length: 2\r\n\r\nno")
                .await
                .unwrap();
            deaf.push(socket);
        }
    });
    let rig = rig.run_as(&mut command).await;
    let answer = rig.chat(&[user(&"x".repeat(30 << 20))]).await;
    assert_eq!((answer.status, &*answer.raw), (401, "no"));
}
