//! What drawthru costs for the same chat through each API. Linux only; see `docs/performance.md`.
#![allow(clippy::unwrap_used)]

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{
    convert::Infallible,
    time::{Duration, Instant},
};

use axum::{Router, body::Body, extract::DefaultBodyLimit, response::IntoResponse, routing::post};
use bytes::Bytes;
use common::{cpu, percentile, turns};
use futures_util::{StreamExt, future::join_all, stream};
use serde_json::{Value, json};
use support::{apis, model, process::Process, server::Server};

const RUNS: usize = 3;
const TOKENS: usize = 150;
const TOKEN_TIME: Duration = Duration::from_millis(20);

/// One API, with what its upstream answers.
struct Api {
    name: &'static str,
    path: &'static str,
    /// The member of a request that has the conversation.
    list: &'static str,
    stream_type: &'static str,
    whole: String,
    frames: Vec<String>,
}

fn all_apis() -> [Api; 4] {
    let text = "Paris ".repeat(TOKENS);
    let words = || text.split_inclusive(' ');
    let saying = |text: &str| json!({"role": "assistant", "content": text});
    let chunks = model::stream(words().map(|word| json!({"content": word})), "stop");
    let responses = |name, frames| Api {
        name,
        path: "/v1/responses",
        list: "input",
        stream_type: "text/event-stream",
        whole: apis::response_object(&[apis::message(
            "The capital of France is Paris, on the Seine.",
        )])
        .to_string(),
        frames,
    };
    let events = apis::response_frames(&[apis::message(&text)]);
    let unnumbered = events
        .iter()
        .map(|event| event.replace("sequence_number", "other"))
        .collect();
    [
        Api {
            name: "Chat completions",
            path: "/v1/chat/completions",
            list: "messages",
            stream_type: "text/event-stream",
            whole: common::ANSWER.into(),
            frames: chunks.split_inclusive("\n\n").map(str::to_owned).collect(),
        },
        responses("Responses", events),
        responses("Responses, numbered by us", unnumbered),
        Api {
            name: "Ollama",
            path: "/api/chat",
            list: "messages",
            stream_type: "application/x-ndjson",
            whole: apis::last_line(saying("The capital of France is Paris, on the Seine.")),
            frames: words()
                .map(|word| apis::line(saying(word)))
                .chain([apis::last_line(saying(""))])
                .collect(),
        },
    ]
}

fn upstream(api: &Api) -> Server {
    let whole = Bytes::from(api.whole.clone());
    let frames: Vec<Bytes> = api.frames.iter().cloned().map(Bytes::from).collect();
    let stream_type = api.stream_type;
    let answer = async move |body: Bytes| {
        assert!(memchr::memmem::rfind(&body, b"draw_picture").is_some());
        if body.starts_with(br#"{"stream":false"#) {
            return ([("content-type", "application/json")], whole).into_response();
        }
        let paced = stream::iter(frames).then(async |frame| {
            tokio::time::sleep(TOKEN_TIME).await;
            Ok::<_, Infallible>(frame)
        });
        ([("content-type", stream_type)], Body::from_stream(paced)).into_response()
    };
    Server::new(
        Router::new()
            .route(api.path, post(answer))
            .layer(DefaultBodyLimit::disable()),
    )
}

/// CPU in µs for each request or, of a stream, each token. The clients begin requests for two seconds.
async fn measure(proxy: &Process, api: &Api, stream: bool, chat: &[Value], clients: u64) -> f64 {
    let body = Bytes::from(json!({"stream": stream, "model": "m", api.list: chat}).to_string());
    let http = support::client();
    let url = format!("{}{}", proxy.url, api.path);
    let before = cpu(proxy.child.id());
    let end = Instant::now() + Duration::from_secs(2);
    let client = async |place: u64| {
        tokio::time::sleep(Duration::from_micros(500 * place)).await;
        let mut count = 0;
        while Instant::now() < end {
            let answer = http
                .post(&url)
                .body(body.clone())
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap();
            assert!(
                answer.matches("Paris").count() >= if stream { TOKENS } else { 1 },
                "{answer}"
            );
            count += if stream { TOKENS } else { 1 };
        }
        count
    };
    let count: usize = join_all((0..clients).map(client)).await.into_iter().sum();
    (cpu(proxy.child.id()) - before).as_secs_f64() * 1e6 / count as f64
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let comfy = support::comfy::Comfy::start(Default::default());
    let home = tempfile::tempdir().unwrap();
    let apis = all_apis();
    let mut results = [const { [const { Vec::new() }; 3] }; 4];
    for place in (0..apis.len()).cycle().take(apis.len() * RUNS) {
        let api = &apis[place];
        let upstream = upstream(api);
        let proxy = common::drawthru(home.path(), &upstream.url, &comfy.server.url).await;
        let works = [
            (false, turns(1), 16),
            (false, turns(401), 4),
            (true, turns(1), 200),
        ];
        for (column, (stream, chat, clients)) in works.into_iter().enumerate() {
            results[place][column].push(measure(&proxy, api, stream, &chat, clients).await);
        }
    }
    println!("| API | 1 KB chat | 400 KB history | A token |\n|---|--:|--:|--:|");
    for (api, runs) in apis.iter().zip(results) {
        let [small, large, token] = runs.map(|mut runs| percentile(&mut runs, 0.5));
        println!("| {} | {small:.1} | {large:.0} | {token:.1} |", api.name);
    }
}
