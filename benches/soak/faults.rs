//! Mixed load through all three APIs, with faults on every side, for `SOAK_SECONDS` (600). It fails unless every answer is honest and memory,
//! tasks and file descriptors stay flat.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use rand::{random_bool, random_range};
use serde_json::json;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    time::{sleep, timeout},
};

use crate::{
    capped_drawthru, common,
    support::{
        self, SharedCard,
        comfy::{Comfy, Fate},
        model,
        process::{self, Process},
        upstream::{Kind, Reply, Step, Upstream},
    },
};

const SETTINGS: &str = "comfyui.timeout = '3s'\npictures.dir = 'pictures'\npictures.max_size = '1MB'\n[gpu]\nshare = true\nwait = '4s'";
const SPELLS: u32 = 10;

/// Each API's path, the member that has its conversation, and what an answer has that ends well.
const APIS: [(&str, &str, &str); 3] = [
    (
        "/v1/chat/completions",
        "messages",
        r#""finish_reason":"stop""#,
    ),
    ("/v1/responses", "input", r#""total_tokens""#),
    ("/api/chat", "messages", r#""done_reason":"stop""#),
];

struct Soak {
    proxy: Process,
    upstream: Upstream,
    comfy: Comfy,
    counts: RefCell<BTreeMap<&'static str, usize>>,
}

fn millis(most: u64) -> Duration {
    Duration::from_millis(random_range(0..most))
}

impl Soak {
    async fn chat(&self, http: &reqwest::Client, text: &str) -> &'static str {
        let streamed = random_bool(0.7);
        let mut messages = common::turns(random_range(0..20) * 2);
        messages.push(json!({"role": "user", "content": text}));
        let (path, list, good_end) = APIS[random_range(0..APIS.len())];
        // Responses that are stored rightly take up memory, so few are, or they would hide a leak.
        let body =
            json!({"model": "m", "stream": streamed, "store": random_bool(0.05), list: messages});
        let request = http.post(format!("{}{path}", self.proxy.url)).json(&body);
        let response = request.send().await.expect("drawthru did not answer");
        let status = response.status();
        let Ok(answer) = response.text().await else {
            return "cut, as the upstream's was";
        };
        if let Some((_, rest)) = answer.split_once("[Open picture](") {
            let picture = http
                .get(rest.split(')').next().unwrap())
                .send()
                .await
                .unwrap();
            // A slow answer may outlast its picture under this max_size.
            if picture.status() == 404 {
                return "picture, since deleted";
            }
            image::load_from_memory(&picture.bytes().await.unwrap()).unwrap();
            return "picture";
        }
        if answer.contains("drawthru: ") {
            return "clear error";
        }
        assert!(
            status == 200 && !text.contains("draw") && answer.contains(good_end),
            "a false success: {answer}"
        );
        "chat"
    }

    async fn user(&self, end: Instant) {
        let http = support::client();
        while Instant::now() < end {
            let text = [
                "hi",
                "hi",
                "hi",
                "hi",
                "draw a fox",
                "/draw a fox",
                "edit it, and draw",
            ][random_range(0..7)];
            let outcome = match random_range(0..20) {
                0..=2 => timeout(millis(300), self.chat(&http, text))
                    .await
                    .unwrap_or("left"),
                3 => {
                    self.misbehave(
                        format!(
                            "Content-Length: 9999\r\n\r\n{{\"messages\":[{}",
                            " ".repeat(100)
                        ),
                        "trickled",
                    )
                    .await
                }
                4 if random_bool(0.2) => {
                    let body =
                        common::request("script", &[json!({"role": "user", "content": "flood"})])
                            .to_string();
                    self.misbehave(
                        format!("Content-Length: {}\r\n\r\n{body}", body.len()),
                        "stalled",
                    )
                    .await
                }
                5 if random_bool(0.2) => {
                    let status = http.get(format!("{}/drawthru/status", self.proxy.url));
                    assert_eq!(status.send().await.unwrap().status(), 200);
                    "status"
                }
                _ => timeout(Duration::from_secs(120), self.chat(&http, text))
                    .await
                    .expect("a request never ended"),
            };
            *self.counts.borrow_mut().entry(outcome).or_default() += 1;
        }
    }

    async fn misbehave(&self, rest: String, outcome: &'static str) -> &'static str {
        let mut socket = TcpStream::connect(self.proxy.url.trim_start_matches("http://"))
            .await
            .unwrap();
        socket
            .write_all(
                format!("POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n{rest}")
                    .as_bytes(),
            )
            .await
            .unwrap();
        sleep(millis(1000)).await;
        outcome
    }

    async fn faults(&self, end: Instant) {
        while Instant::now() < end {
            sleep(millis(6000)).await;
            match random_range(0..5) {
                0 => {
                    self.comfy.kill();
                    sleep(millis(1500)).await;
                    self.comfy.server.start();
                }
                1 => {
                    self.upstream.server.kill();
                    sleep(millis(300)).await;
                    self.upstream.server.start();
                }
                2 => {
                    let hang = self.comfy.hang_at(
                        ["/prompt", "/queue", "/history", "/view", "/free", "/"]
                            [random_range(0..6)],
                    );
                    sleep(millis(5000)).await;
                    hang.cancel();
                }
                _ => self.comfy.world().fates.extend([
                    Fate::Raises("torch.OutOfMemoryError", ""),
                    Fate::Interrupted,
                    Fate::Runs(Default::default()),
                ]),
            }
        }
    }

    /// MiB, tasks and descriptors, once the GPU is back and idle connections have closed.
    async fn at_rest(&self) -> [f64; 3] {
        self.chat(&support::client(), "hi").await;
        sleep(Duration::from_secs(9)).await;
        assert!(self.comfy.is_idle(), "a job was left behind");
        let (http, pid) = (support::client(), self.proxy.child.id());
        let get = async |path| {
            http.get(format!("{}/drawthru/{path}", self.proxy.url))
                .send()
                .await
                .unwrap()
                .text()
                .await
                .unwrap()
        };
        assert!(
            get("status").await.contains("\"working\":0"),
            "a turn is still held"
        );
        let tasks = get("metrics")
            .await
            .lines()
            .find_map(|line| line.strip_prefix("drawthru_tasks ")?.parse().ok())
            .unwrap();
        [
            process::mebibytes(pid, "VmRSS"),
            tasks,
            std::fs::read_dir(format!("/proc/{pid}/fd"))
                .unwrap()
                .count() as f64,
        ]
    }
}

pub(crate) async fn run() {
    let time = Duration::from_secs(
        std::env::var("SOAK_SECONDS").map_or(600, |seconds| seconds.parse().unwrap()),
    );
    let (card, home) = (SharedCard::default(), tempfile::tempdir().unwrap());
    let (upstream, comfy) = (Upstream::start(card.clone()), Comfy::start(card));
    upstream.setup().forgets = true;
    upstream.setup().kind = Kind::LlamaSwap;
    comfy.world().forgets = true;
    let flood = Reply::events(vec![
        Step::Send(
            model::event(json!({"content": "x".repeat(60_000)}), None).into()
        );
        1000
    ]);
    upstream.script(move |request| {
        if request.last().1 == "flood" {
            flood.clone()
        } else {
            model::obliging(request).paced(millis(4))
        }
    });
    let soak = Soak {
        proxy: capped_drawthru(
            home.path(),
            &upstream.server.url,
            &comfy.server.url,
            SETTINGS,
        )
        .await,
        upstream,
        comfy,
        counts: RefCell::default(),
    };

    let mut readings = Vec::new();
    for spell in 1..=SPELLS {
        let end = Instant::now() + time / SPELLS;
        tokio::join!(soak.faults(end), join_all((0..32).map(|_| soak.user(end))));
        let reading @ [memory, tasks, descriptors] = soak.at_rest().await;
        println!(
            "{spell:2}: {memory:.1} MiB, {tasks} tasks, {descriptors} descriptors; {:?}",
            soak.counts.borrow()
        );
        readings.push(reading);
    }
    let (early, late) = readings.split_at(readings.len() / 2);
    for (column, (name, slack)) in [("memory", 8.0), ("tasks", 3.0), ("descriptors", 3.0)]
        .into_iter()
        .enumerate()
    {
        let most = |readings: &[[f64; 3]]| {
            readings
                .iter()
                .map(|reading| reading[column])
                .fold(0.0, f64::max)
        };
        assert!(most(late) <= most(early) + slack, "{name} grew");
    }
    assert!(!soak.proxy.log().contains("panicked"));
}
