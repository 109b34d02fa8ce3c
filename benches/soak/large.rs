//! Large and junk requests, while another client reads a token every 5 ms. It fails if one of those is 50 ms late, if a
//! request takes five times its size, or if the memory is not given back.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::sleep;

use crate::{
    capped_drawthru,
    common::{self, START},
    support::{self, comfy::Comfy, process::Process},
};

const CHAT: &str = "/v1/chat/completions";
const IMAGES: &str = "/v1/images/generations";
const MIB: usize = 1 << 20;
const MOST_DELAY: Duration = Duration::from_millis(50);
const MOST_TIMES_ITS_SIZE: f64 = 5.0;

/// A client on a thread of its own, which keeps the longest time that a token took from the upstream to it.
struct Bystander(Arc<Mutex<Duration>>);

impl Bystander {
    fn start(proxy: &Process) -> Self {
        let worst = Arc::new(Mutex::new(Duration::ZERO));
        let (url, kept) = (format!("{}{CHAT}", proxy.url), worst.clone());
        let read = async move {
            let endless = common::request("script:text:1000000:5:", &common::turns(1));
            let request = support::client().post(url).json(&endless);
            let mut response = request.send().await.unwrap();
            while let Ok(Some(chunk)) = response.chunk().await {
                let Some(sent) = first_token(&chunk) else {
                    continue;
                };
                let mut worst = kept.lock().unwrap();
                *worst = (START.elapsed() - sent).max(*worst);
            }
        };
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        std::thread::spawn(move || runtime.enable_all().build().unwrap().block_on(read));
        Self(worst)
    }

    fn worst_delay(&self) -> Duration {
        *self.0.lock().unwrap()
    }
}

/// When the oldest token in this chunk was sent.
fn first_token(chunk: &[u8]) -> Option<Duration> {
    let (_, rest) = std::str::from_utf8(chunk).ok()?.split_once('@')?;
    Some(Duration::from_micros(rest.split_once(' ')?.0.parse().ok()?))
}

struct Case {
    name: &'static str,
    path: &'static str,
    /// Makes a body of about this many bytes.
    body: fn(usize) -> String,
    status: u16,
}

fn fill(unit: &str, size: usize) -> String {
    unit.repeat(size / unit.len())
}

fn after_answer(answer: String) -> String {
    let user = json!({"role": "user", "content": "Thanks."});
    let answer = json!({"role": "assistant", "content": answer});
    common::request("m", &[user.clone(), answer, user]).to_string()
}

fn with_an_image(text: String) -> String {
    after_answer(format!("{text}![a]({})", common::data_url(100)))
}

const CASES: [Case; 8] = [
    Case {
        name: "Prose with one image",
        path: CHAT,
        body: |size| with_an_image(fill("Some \"prose\", and more.\n", size * 8 / 9)),
        status: 200,
    },
    Case {
        name: "`![]()`, over and over",
        path: CHAT,
        body: |size| with_an_image(fill("![]()", size)),
        status: 200,
    },
    Case {
        name: "One inline image",
        path: CHAT,
        body: |size| after_answer(format!("![a]({})", common::data_url(size))),
        status: 200,
    },
    Case {
        name: "Too many inline images",
        path: CHAT,
        body: |size| after_answer(fill("![](data:image)", size)),
        status: 413,
    },
    Case {
        name: "Short messages",
        path: CHAT,
        body: |size| {
            let message = json!({"role": "user", "content": "word ".repeat(80)});
            let messages = fill(&format!("{message},"), size);
            format!("{{\"messages\":[{messages}{message}]}}")
        },
        status: 200,
    },
    Case {
        name: "Empty messages",
        path: CHAT,
        body: |size| format!("{{\"messages\":[{}{{}}]}}", fill("{},", size)),
        status: 413,
    },
    Case {
        name: "A `/draw` that is too long",
        path: CHAT,
        body: |size| {
            let command = format!("/draw {}", fill("a\n", size * 2 / 3));
            common::request("m", &[json!({"role": "user", "content": command})]).to_string()
        },
        status: 200,
    },
    Case {
        name: "Junk in an Images request",
        path: IMAGES,
        body: |size| format!("{{\"prompt\":\"a\",\"junk\":[{}0]}}", fill("0,", size)),
        status: 200,
    },
];

struct Outcome {
    statuses: Vec<u16>,
    delay: Duration,
    /// In MiB, above what the process had before.
    peak: f64,
    left: f64,
}

/// Sends `body` from `clients` at once to a fresh process.
async fn send(path: &str, body: &Bytes, clients: usize) -> Outcome {
    let (upstream, comfy) = (common::upstream(), Comfy::start(Default::default()));
    let home = tempfile::tempdir().unwrap();
    let proxy = capped_drawthru(home.path(), &upstream.url, &comfy.server.url, "").await;
    let bystander = Bystander::start(&proxy);
    sleep(Duration::from_millis(300)).await;
    let before = proxy.mebibytes("VmRSS");
    let client = async |_| {
        let request = support::client().post(format!("{}{path}", proxy.url));
        let response = request.body(body.clone()).send().await.unwrap();
        let status = response.status().as_u16();
        response.bytes().await.unwrap();
        status
    };
    let statuses = join_all((0..clients).map(client)).await;
    // Giving memory back must not delay anybody either.
    sleep(Duration::from_secs(7)).await;
    Outcome {
        statuses,
        delay: bystander.worst_delay(),
        peak: proxy.mebibytes("VmHWM") - before,
        left: proxy.mebibytes("VmRSS") - before,
    }
}

impl Outcome {
    fn report(&self, name: &str, size: usize) -> bool {
        println!(
            "| {name} | {} | {:.0} | {:.0} | {:.0} |",
            size / MIB,
            self.delay.as_secs_f64() * 1e3,
            self.peak,
            self.left
        );
        let times = self.peak * MIB as f64 / size as f64;
        self.delay < MOST_DELAY && times < MOST_TIMES_ITS_SIZE && self.left < 30.0
    }
}

pub(crate) async fn run() {
    println!("| Request | MiB | Longest delay ms | Peak MiB | Left MiB |\n|---|--:|--:|--:|--:|");
    let mut all_held = true;
    for case in &CASES {
        let body = Bytes::from((case.body)(120 * MIB));
        let outcome = send(case.path, &body, 1).await;
        assert_eq!(outcome.statuses, [case.status], "{}", case.name);
        all_held &= outcome.report(case.name, body.len());
    }

    let (body, clients) = (Bytes::from((CASES[0].body)(100 * MIB)), 30);
    let outcome = send(CHAT, &body, clients).await;
    all_held &= outcome.report("The first, from 30 clients at once", body.len() * clients);
    let count = |wanted| outcome.statuses.iter().filter(|&&s| s == wanted).count();
    println!("Of those, {} were refused for lack of room.", count(503));
    assert!(count(200) > 0 && count(200) + count(503) == clients);
    assert!(all_held, "a row is over its limit");
}
