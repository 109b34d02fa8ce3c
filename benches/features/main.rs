//! Everything else that users call, each at one size and at ten times that. Linux only; see `docs/performance.md`.
#![allow(clippy::unwrap_used)]

#[path = "../common/mod.rs"]
mod common;
mod shapes;
#[path = "../../tests/support/mod.rs"]
mod support;
mod workflows;

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use common::{percentile, prose, request, turns};
use serde_json::{Value, json};
use support::{
    comfy::{Comfy, Fate},
    process::Process,
};

use workflows::{as_editor_file, import, long_graph, presets};

const CHAT: &str = "/v1/chat/completions";

struct Bench {
    proxy: Process,
    comfy: Comfy,
    http: reqwest::Client,
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn after(answer: &str) -> Value {
    request(
        "m",
        &[
            user("Draw."),
            json!({"role": "assistant", "content": answer}),
            user("Thanks."),
        ],
    )
}

/// A PNG with smooth areas and grain, about as large as a real picture's.
fn picture(side: u32) -> Bytes {
    let wave = |x: u32, y: u32, pace: f32| {
        (100.0 + 50.0 * ((x as f32 / pace).sin() + (y as f32 / pace / 1.3).cos())) as u8
            + rand::random_range(0..14)
    };
    let mut png = std::io::Cursor::new(Vec::new());
    image::RgbImage::from_fn(side, side, |x, y| {
        image::Rgb([wave(x, y, 9.0), wave(y, x, 23.0), wave(x, y, 61.0)])
    })
    .write_to(&mut png, image::ImageFormat::Png)
    .unwrap();
    png.into_inner().into()
}

/// Repeats `once` for a second and a half, and prints the median of the times that it returns.
async fn row(name: &str, size: &str, pid: Option<u32>, mut once: impl AsyncFnMut() -> Duration) {
    if !common::is_picked(name) {
        return;
    }
    once().await;
    let (before, start, mut times) = (pid.map(common::cpu), Instant::now(), Vec::new());
    while start.elapsed() < Duration::from_millis(1500) || times.len() < 5 {
        times.push(once().await.as_secs_f64() * 1e3);
    }
    let cpu = pid.zip(before).map(|(pid, before)| {
        format!(
            "{:.2}",
            (common::cpu(pid) - before).as_secs_f64() * 1e3 / times.len() as f64
        )
    });
    println!(
        "| {name} | {size} | {:.2} | {} |",
        percentile(&mut times, 0.5),
        cpu.unwrap_or_default()
    );
}

/// A row for a request to `proxy`, whose answer must have `expected`.
async fn request_row(
    name: &str,
    size: &str,
    proxy: &Process,
    request: reqwest::RequestBuilder,
    expected: &str,
) {
    row(name, size, Some(proxy.child.id()), async || {
        let start = Instant::now();
        let response = request.try_clone().unwrap().send().await.unwrap();
        let answer = response.text().await.unwrap();
        assert!(answer.contains(expected), "{answer}");
        start.elapsed()
    })
    .await;
}

impl Bench {
    async fn post(&self, path: &str, body: &Bytes, expected: &str) -> String {
        let text = self
            .http
            .post(format!("{}{path}", self.proxy.url))
            .body(body.clone())
            .send()
            .await
            .unwrap()
            .text()
            .await
            .unwrap();
        assert!(text.contains(expected), "{text}");
        text
    }

    async fn chat(&self, name: &str, size: &str, body: Value, expected: &str) {
        let post = self
            .http
            .post(format!("{}{CHAT}", self.proxy.url))
            .json(&body);
        request_row(name, size, &self.proxy, post, expected).await;
    }

    async fn requests(&self, scale: usize) {
        let parameters = json!({"type": "object", "properties": {"query": {"type": "string", "description": prose(250, 1)}}});
        let tool = |n| json!({"type": "function", "function": {"name": format!("tool_{n}"), "description": prose(300, n), "parameters": parameters}});
        let mut with_tools = request("m", &turns(1));
        with_tools["tools"] = (0..36 * scale as u64).map(tool).collect();
        self.chat(
            "The client's tools",
            &format!("{} KB", 25 * scale),
            with_tools,
            "Paris",
        )
        .await;

        let (draw, mut history) = (
            Bytes::from(request("m", &[user("/draw a fox --size 64x64")]).to_string()),
            Vec::new(),
        );
        for _ in 0..100 * scale * usize::from(common::is_picked("Pictures in history")) {
            let answer: Value =
                serde_json::from_str(&self.post(CHAT, &draw, "Open picture").await).unwrap();
            history.extend([answer["choices"][0]["message"].clone(), user("Another.")]);
        }
        self.chat(
            "Pictures in history",
            &(100 * scale).to_string(),
            request("m", &history),
            "Paris",
        )
        .await;
        let megabytes = format!("{scale} MB");
        // A text is read as markdown only if it holds image data or a mark of ours.
        let small_image = format!("\n\n![a]({})", common::data_url(100));
        self.chat(
            "An inline picture in history",
            &megabytes,
            after(&format!("![a]({})", common::data_url(scale * 1_000_000))),
            "Paris",
        )
        .await;
        self.chat(
            "`![` in history",
            &megabytes,
            after(&("![".repeat(scale * 500_000) + &small_image)),
            "Paris",
        )
        .await;
        self.chat(
            "Backticks in history",
            &megabytes,
            after(&("` `` ".repeat(scale * 200_000) + &small_image)),
            "Paris",
        )
        .await;
        let mut call = request(&format!("script:call:{}:0:", 2000 * scale), &turns(1));
        call["tools"] = json!([{"type": "function", "function": {"name": "write_file"}}]);
        self.chat(
            "A streamed call to a client's tool",
            &format!("{} fragments", 2000 * scale),
            call,
            "[DONE]",
        )
        .await;
    }

    /// Timed for the whole answer, of which the stand-in ComfyUI takes next to nothing.
    async fn edits(&self, side: u32) {
        let png = picture(side);
        let url = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(&png));
        let image = json!({"type": "image_url", "image_url": {"url": url}});
        let size = format!("{side} px, {:.1} MB", png.len() as f64 / 1e6);
        let edits = [
            (
                "An edit of an attached picture",
                json!([{"type": "text", "text": "/draw a fox"}, image]),
            ),
            (
                "An edit with a mask",
                json!([{"type": "text", "text": "/draw a fox --picture 1 --mask 2"}, image, image]),
            ),
        ];
        for (name, content) in edits {
            self.chat(
                name,
                &size,
                request("m", &[json!({"role": "user", "content": content})]),
                "Open picture",
            )
            .await;
        }
    }

    /// Timed from ComfyUI's finishing to the end of the answer.
    async fn pictures(&self, side: u32) {
        let (png, draw) = (
            picture(side),
            json!({"stream": true, "messages": [user("/draw a fox")]}),
        );
        let ways = [
            (
                "Picture as a link",
                "/drawthru/link/v1/chat/completions",
                &draw,
                "Open picture",
            ),
            (
                "Picture as an attachment",
                "/drawthru/attachment/v1/chat/completions",
                &draw,
                "image_url",
            ),
            (
                "Picture inline",
                "/drawthru/inline/v1/chat/completions",
                &draw,
                ";base64,",
            ),
            (
                "Picture from the Images API",
                "/v1/images/generations",
                &json!({"prompt": "a fox"}),
                "b64_json",
            ),
        ];
        for (name, path, body, expected) in ways {
            row(
                name,
                &format!("{side} px, {:.1} MB", png.len() as f64 / 1e6),
                Some(self.proxy.child.id()),
                async || {
                    self.comfy.next_job(Fate::Gives(png.clone()));
                    self.post(path, &body.to_string().into(), expected).await;
                    self.comfy.world().finished_at.unwrap().elapsed()
                },
            )
            .await;
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let (upstream, comfy, home) = (
        common::upstream(),
        Comfy::start(Default::default()),
        tempfile::tempdir().unwrap(),
    );
    comfy.world().forgets = true;
    let bench = Bench {
        proxy: common::drawthru(home.path(), &upstream.url, &comfy.server.url).await,
        comfy,
        http: support::client(),
    };
    println!("| What | Size | Median ms | drawthru's CPU ms |\n|---|---|--:|--:|");
    for (scale, side) in [(1, 1024), (10, 3238)] {
        bench.requests(scale).await;
        bench.shapes(scale).await;
        shapes::written_call(2000 * scale, &bench.comfy).await;
        bench.pictures(side).await;
        bench.edits(side).await;
        let nodes = 400 * scale;
        let graph = long_graph(nodes);
        import("`import`", &graph, nodes, &bench.comfy.server.url).await;
        import(
            "`import` of an editor file",
            &as_editor_file(&graph),
            nodes,
            &bench.comfy.server.url,
        )
        .await;
        presets(30 * scale, &upstream.url, &bench.comfy).await;
        workflows::saved(30 * scale, &upstream.url).await;
        workflows::start_up(30 * scale, &upstream.url).await;
    }
}
