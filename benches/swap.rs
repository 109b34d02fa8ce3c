//! What a picture costs on one GPU, with a stand-in whose return to the model is slow. See `docs/performance.md`.
#![allow(clippy::unwrap_used)]

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use support::{
    SharedCard,
    comfy::Comfy,
    model,
    process::{self, Process},
    upstream::{Kind, Step, Upstream},
};
use tokio::time::sleep;

const JOB: Duration = Duration::from_secs(2);
/// The tokens of one round.
const ROUND: Duration = Duration::from_millis(300);
/// Loading the model and reading the chat again.
const RETURN: Duration = Duration::from_secs(3);
/// How long the user looks at the picture.
const LOOK: Duration = Duration::from_secs(8);

const OLD_ORDER: &str = "gpu.reply_first = '0s'\n";
const SHARE: &str = "gpu.share = true\n";

/// A model that draws as many pictures as the first message says, and is slow after each unload.
fn upstream(card: SharedCard) -> Upstream {
    let upstream = Upstream::start(card.clone());
    upstream.setup().kind = Kind::LlamaSwap;
    let unloads_seen = Mutex::new(0);
    upstream.script(move |request| {
        let unloads = card.lock().unwrap().unloads;
        let is_cold = std::mem::replace(&mut *unloads_seen.lock().unwrap(), unloads) < unloads;
        let count = request.messages()[0]["content"]
            .as_str()
            .unwrap()
            .parse()
            .unwrap();
        let mut reply = match request.last() {
            (_, "Thanks.") => model::says(request, "Gladly.", &[]),
            _ => model::one_by_one(request, count),
        };
        reply
            .steps
            .insert(0, Step::Pause(if is_cold { RETURN + ROUND } else { ROUND }));
        reply
    });
    upstream
}

/// The text of a streamed answer, and how long it took.
async fn chat(proxy: &Process, messages: &[Value]) -> (String, f64) {
    let start = Instant::now();
    let request = support::client().post(format!("{}/v1/chat/completions", proxy.url));
    let body = json!({"model": "m", "stream": true, "messages": messages});
    let stream = request
        .json(&body)
        .send()
        .await
        .unwrap()
        .text()
        .await
        .unwrap();
    let chunks = stream
        .lines()
        .filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let text = chunks
        .filter_map(|chunk| Some(chunk["choices"][0]["delta"]["content"].as_str()?.to_owned()));
    (text.collect(), start.elapsed().as_secs_f64())
}

async fn row(name: &str, settings: &str, pictures: u32) -> String {
    let card = SharedCard::default();
    let upstream = upstream(card.clone());
    let comfy = Comfy::start(card.clone());
    comfy.world().step_time = JOB / 20;
    let home = tempfile::tempdir().unwrap();
    let command = process::command(common::BINARY, home.path());
    let proxy = common::start(
        command,
        home.path(),
        &upstream.server.url,
        &comfy.server.url,
        settings,
    )
    .await;
    sleep(Duration::from_secs(1)).await;

    let user = |text: &str| json!({"role": "user", "content": text});
    let ask = user(&pictures.to_string());
    let (text, took) = chat(&proxy, std::slice::from_ref(&ask)).await;
    assert_eq!(text.matches("[Open picture]").count(), pictures as usize);
    assert!(text.ends_with(&format!("Drew {pictures}.")) || pictures == 0);
    sleep(LOOK).await;
    let answer = json!({"role": "assistant", "content": text});
    let (reply, next) = chat(&proxy, &[ask, answer, user("Thanks.")]).await;
    assert_eq!(reply, "Gladly.");

    let card = card.lock().unwrap();
    assert!(card.violations.is_empty() || !settings.contains(SHARE));
    let work = (JOB * pictures + ROUND * (pictures + 1)).as_secs_f64();
    let ratio = took / work;
    format!(
        "| {name} | {pictures} | {took:.2} | {ratio:.2} | {} | {next:.2} |",
        card.unloads
    )
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    println!(
        "| Order | Pictures | Answer s | Times its work | Unloads | Next message s |\n|---|--:|--:|--:|--:|--:|"
    );
    println!("{}", row("Nothing drawn", SHARE, 0).await);
    let orders = [
        ("Reply first", SHARE.to_owned()),
        ("Reply after", [SHARE, OLD_ORDER].concat()),
        ("Two GPUs, reply beside", String::new()),
        ("Two GPUs, reply after", OLD_ORDER.to_owned()),
    ];
    for (name, settings) in orders {
        for pictures in [1, 4] {
            println!("{}", row(name, &settings, pictures).await);
        }
    }
}
