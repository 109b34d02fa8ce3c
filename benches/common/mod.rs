//! What the benchmarks share: a scripted upstream that costs little, and what Linux knows of a process.
#![allow(dead_code, unreachable_pub)]

use std::{
    convert::Infallible,
    fs,
    path::Path,
    sync::LazyLock,
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::Body,
    extract::DefaultBodyLimit,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use crate::support::{
    model,
    process::{self, Process},
    server::Server,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_drawthru");
pub const ANSWER: &str = r#"{"id":"chatcmpl-1","object":"chat.completion","created":1,"model":"m","choices":[{"index":0,"message":{"role":"assistant","content":"The capital of France is Paris, on the Seine."},"finish_reason":"stop"}],"usage":{"prompt_tokens":200,"completion_tokens":12,"total_tokens":212}}"#;
pub static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// Answers with [`ANSWER`], or follows a model name such as `script:text:250:20:`, which asks for 250 tokens 20 ms
/// apart. Each token is the time at which it was sent. The body is searched, not parsed, to spare the shared cores.
pub fn upstream() -> Server {
    async fn chat(body: Bytes) -> Response {
        let ends = [
            &body[..body.len().min(4096)],
            &body[body.len().saturating_sub(4096)..],
        ];
        let has = |text: &str| {
            ends.into_iter()
                .find_map(|end| Some(&end[memchr::memmem::find(end, text.as_bytes())?..]))
        };
        let offered = [(
            "x-tool-offered",
            if has("draw_picture").is_some() {
                "yes"
            } else {
                "no"
            },
        )];
        let Some(script) = has("script:") else {
            return (offered, [("content-type", "application/json")], ANSWER).into_response();
        };
        let script: Vec<String> = String::from_utf8_lossy(script)
            .split(':')
            .take(4)
            .map(str::to_owned)
            .collect();
        let (is_call, count, pause) = (
            script[1] == "call",
            script[2].parse().unwrap(),
            Duration::from_millis(script[3].parse().unwrap()),
        );
        let tokens = stream::iter(0..count).then(move |place: usize| async move {
            if place > 0 && !pause.is_zero() {
                tokio::time::sleep(pause).await;
            }
            let token = format!("@{} ", START.elapsed().as_micros());
            let function = if place == 0 {
                json!({"name": "write_file", "arguments": token})
            } else {
                json!({"arguments": token})
            };
            model::event(
                if is_call {
                    json!({"tool_calls": [{"index": 0, "function": function}]})
                } else {
                    json!({"content": token})
                },
                None,
            )
        });
        let events = tokens.chain(stream::iter([
            model::event(json!({}), Some("stop")) + "data: [DONE]\n\n"
        ]));
        (
            offered,
            [("content-type", "text/event-stream")],
            Body::from_stream(events.map(Ok::<_, Infallible>)),
        )
            .into_response()
    }
    let routes = Router::new()
        .route("/health", get(async || "ok"))
        .route("/v1/chat/completions", post(chat));
    Server::new(routes.layer(DefaultBodyLimit::disable()))
}

/// drawthru with its default settings.
pub async fn drawthru(home: &Path, upstream: &str, comfy: &str) -> Process {
    start(process::command(BINARY, home), home, upstream, comfy, "").await
}

/// Runs `command`, which starts drawthru, with these servers and settings.
pub async fn start(
    mut command: std::process::Command,
    home: &Path,
    upstream: &str,
    comfy: &str,
    settings: &str,
) -> Process {
    let config = home.join("drawthru.toml");
    fs::write(&config, settings).unwrap();
    command
        .args(["--listen", "127.0.0.1:0", "--upstream", upstream])
        .args(["--comfyui", comfy, "--config"])
        .arg(config);
    Process::start(&mut command, home).await
}

/// User and system time of all threads, in steps of 10 ms.
pub fn cpu(pid: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let ticks: u64 = stat
        .rsplit(')')
        .next()
        .unwrap()
        .split(' ')
        .skip(12)
        .take(2)
        .map(|field| field.parse::<u64>().unwrap())
        .sum();
    Duration::from_millis(ticks * 10)
}

pub fn percentile(values: &mut [f64], share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Text with the quotes, line breaks, markdown and accents of a real chat.
pub fn prose(size: usize, seed: u64) -> String {
    let words = "the of and a to in is that it for with model picture \"quoted\" café `code` **bold** [link](x) line.\n drawing, 42 — image!";
    let (words, mut random, mut text) = (
        words.split(' ').collect::<Vec<_>>(),
        StdRng::seed_from_u64(seed),
        String::new(),
    );
    while text.len() < size {
        text.extend([words[random.random_range(0..words.len())], " "]);
    }
    text
}

/// A conversation of turns of 1 KB, ending with the user's.
pub fn turns(count: u64) -> Vec<Value> {
    (0..count).map(|turn| json!({"role": if (count - turn) % 2 == 1 { "user" } else { "assistant" }, "content": prose(920, turn)})).collect()
}

pub fn request(model: &str, messages: &[Value]) -> Value {
    json!({"model": model, "stream": model.starts_with("script"), "messages": messages})
}

pub fn data_url(size: usize) -> String {
    use base64::Engine;
    let mut bytes = vec![0; size / 4 * 3];
    StdRng::seed_from_u64(0).fill(&mut bytes[..]);
    format!(
        "data:image/jpeg;base64,{}",
        base64::prelude::BASE64_STANDARD.encode(bytes)
    )
}

/// The words on the command line, which pick the rows to run.
pub fn is_picked(name: &str) -> bool {
    let words: Vec<String> = std::env::args()
        .skip(1)
        .filter(|word| !word.starts_with('-'))
        .collect();
    words.is_empty() || words.iter().any(|word| name.contains(word))
}
