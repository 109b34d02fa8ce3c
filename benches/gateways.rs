//! drawthru, nginx and vllm-router in turn before one scripted upstream. Linux only; see `docs/performance.md`.
#![allow(clippy::unwrap_used)]

mod common;
#[path = "../tests/support/mod.rs"]
mod support;

use std::{
    fmt::Write,
    path::Path,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use bytes::Bytes;
use common::{ANSWER, START, cpu, percentile, request, turns};
use futures_util::future::join_all;
use serde_json::{Value, json};
use support::process::mebibytes;

const NAMES: [&str; 3] = ["nginx", "vllm-router", "drawthru"];
const RUNS: usize = 5;

struct Work {
    name: &'static str,
    body: Bytes,
    clients: usize,
    /// For a stream. Other work is repeated for two seconds.
    tokens: Option<usize>,
    /// The gateway to compare with, whether by memory instead of CPU, and the ratio to stay under.
    target: (usize, bool, f64),
}

/// A history of 400 KB with the start of an image every hundred bytes.
fn with_stray_marks() -> Vec<Value> {
    let mut turns = turns(401);
    for turn in &mut turns {
        let letters: Vec<char> = turn["content"].as_str().unwrap().chars().collect();
        turn["content"] = letters
            .chunks(98)
            .map(|run| String::from_iter(run) + "![")
            .collect::<String>()
            .into();
    }
    turns
}

fn works() -> [Work; 6] {
    let photo = json!([{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": common::data_url(8_000_000)}}]);
    let work = |name, body: Value, clients, tokens, target| Work {
        name,
        body: body.to_string().into(),
        clients,
        tokens,
        target,
    };
    [
        work(
            "1 KB chat",
            request("m", &turns(1)),
            16,
            None,
            (1, false, 0.5),
        ),
        work(
            "400 KB history",
            request("m", &turns(401)),
            4,
            None,
            (1, false, 0.5),
        ),
        work(
            "400 KB with stray marks",
            request("m", &with_stray_marks()),
            4,
            None,
            (1, false, 0.5),
        ),
        work(
            "8 MB photo",
            request("m", &[json!({"role": "user", "content": photo})]),
            2,
            None,
            (1, false, 0.5),
        ),
        work(
            "2,000 open streams",
            request("script:text:5:1000:", &turns(1)),
            2000,
            Some(5),
            (1, true, 0.5),
        ),
        work(
            "200 streams at 50 tokens/s",
            request("script:text:250:20:", &turns(1)),
            200,
            Some(250),
            (0, false, 1.15),
        ),
    ]
}

struct Gateway {
    url: String,
    pid: u32,
    peer: Option<Child>,
    _own: Option<support::process::Process>,
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.peer
            .iter_mut()
            .for_each(|peer| drop((peer.kill(), peer.wait())));
    }
}

fn free_port() -> String {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
        .to_string()
}

async fn start(name: &str, home: &Path, upstream: &str, comfy: &str) -> Gateway {
    if name == "drawthru" {
        let own = common::drawthru(home, upstream, comfy).await;
        return Gateway {
            url: own.url.clone(),
            pid: own.child.id(),
            peer: None,
            _own: Some(own),
        };
    }
    let (port, mut command) = (free_port(), Command::new(name));
    if name == "nginx" {
        let config = format!(
            "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 8192; }}
            http {{ access_log off; client_max_body_size 128m; client_body_buffer_size 16m; keepalive_requests 1000000;
              client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
              upstream model {{ server {}; keepalive 256; keepalive_requests 1000000; }}
              server {{ listen 127.0.0.1:{port} backlog=4096; location / {{ proxy_pass http://model; proxy_http_version 1.1;
                proxy_set_header Connection ''; proxy_buffering off; }} }} }}",
            upstream.trim_start_matches("http://")
        );
        std::fs::write(home.join("nginx.conf"), config).unwrap();
        command
            .args(["-e", "stderr", "-c", "nginx.conf", "-p"])
            .arg(home);
    } else {
        command.args([
            "--host",
            "127.0.0.1",
            "--port",
            &port,
            "--worker-urls",
            upstream,
            "--policy",
            "round_robin",
        ]);
        command.args([
            "--prometheus-host",
            "127.0.0.1",
            "--prometheus-port",
            &free_port(),
        ]);
        command.args([
            "--log-level",
            "error",
            "--disable-retries",
            "--disable-circuit-breaker",
        ]);
    }
    let peer = command
        .stdout(Stdio::null())
        .spawn()
        .unwrap_or_else(|why| panic!("{name} must be on the PATH: {why}"));
    let gateway = Gateway {
        url: format!("http://127.0.0.1:{port}"),
        pid: peer.id(),
        peer: Some(peer),
        _own: None,
    };
    support::until(name, || {
        std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_ok()
    })
    .await;
    gateway
}

/// Checks every answer. Returns the microseconds that each request, or each token, took.
async fn drive(
    url: &str,
    work: &Work,
    clients: usize,
    time: Duration,
    offers_tool: bool,
) -> Vec<f64> {
    let (http, url, end) = (
        support::client(),
        format!("{url}/v1/chat/completions"),
        Instant::now() + time,
    );
    let ask = async || {
        let response = http
            .post(&url)
            .header("content-type", "application/json")
            .body(work.body.clone())
            .send()
            .await
            .unwrap();
        assert!(
            response.status() == 200
                && (!offers_tool || response.headers()["x-tool-offered"] == "yes")
        );
        response
    };
    let client = async |place: usize| {
        let mut times = Vec::new();
        let Some(tokens) = work.tokens else {
            while Instant::now() < end {
                let start = Instant::now();
                assert_eq!(ask().await.bytes().await.unwrap(), ANSWER);
                times.push(start.elapsed().as_secs_f64() * 1e6);
            }
            return times;
        };
        tokio::time::sleep(Duration::from_micros(500 * place as u64)).await;
        let (mut response, mut text) = (ask().await, String::new());
        while let Some(chunk) = response.chunk().await.unwrap() {
            text += std::str::from_utf8(&chunk).unwrap();
            while let Some((sent, rest)) = text
                .split_once('@')
                .and_then(|(_, token)| token.split_once(' '))
            {
                times.push(START.elapsed().as_secs_f64() * 1e6 - sent.parse::<f64>().unwrap());
                text = rest.to_owned();
            }
        }
        assert!(times.len() == tokens && text.ends_with("data: [DONE]\n\n"));
        times
    };
    join_all((0..clients).map(client)).await.concat()
}

/// CPU in µs for each request or token, peak MiB, and the added p50 and p99 in µs.
async fn measure(gateway: &Gateway, upstream: &str, work: &Work, is_ours: bool) -> [f64; 4] {
    let second = Duration::from_secs(1);
    let lone = async |url, is_ours| {
        if work.tokens.is_some() {
            Vec::new()
        } else {
            drive(url, work, 1, second, is_ours).await
        }
    };
    let (mut direct, mut through) = (
        lone(upstream, false).await,
        lone(&gateway.url, is_ours).await,
    );
    let before = cpu(gateway.pid);
    let loaded = drive(&gateway.url, work, work.clients, 2 * second, is_ours).await;
    let each = (cpu(gateway.pid) - before).as_secs_f64() * 1e6 / loaded.len() as f64;
    if work.tokens.is_some() {
        (direct, through) = (
            drive(upstream, work, work.clients, second, false).await,
            loaded,
        );
    }
    let [p50, p99] =
        [0.5, 0.99].map(|share| percentile(&mut through, share) - percentile(&mut direct, share));
    [each, mebibytes(gateway.pid, "VmHWM"), p50, p99]
}

fn chart(rows: &[(&Work, [[f64; 4]; 3])]) -> String {
    let height = rows.len() * 90 + 10;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='640' height='{height}' font-family='sans-serif' font-size='13'>\n"
    );
    svg += "<rect width='100%' height='100%' fill='white'/>\n";
    for (row, (work, results)) in rows.iter().enumerate() {
        let (top, by_memory) = (row * 90 + 22, work.target.1);
        let unit = if by_memory {
            "peak MiB"
        } else if work.tokens.is_some() {
            "CPU µs a token"
        } else {
            "CPU µs a request"
        };
        let values = results.map(|result| result[usize::from(by_memory)]);
        writeln!(
            svg,
            "<text x='10' y='{top}'><tspan font-weight='bold'>{}</tspan>, {unit}</text>",
            work.name
        )
        .unwrap();
        for (bar, value) in values.into_iter().enumerate() {
            let (y, width) = (
                top + 8 + bar * 19,
                470.0 * value / values.into_iter().fold(0.0, f64::max),
            );
            let colour = if bar == 2 { "#1f6feb" } else { "#aab2bd" };
            writeln!(
                svg,
                "<text x='10' y='{}'>{}</text><rect x='100' y='{y}' width='{width:.0}' height='15' fill='{colour}'/>",
                y + 12,
                NAMES[bar]
            )
            .unwrap();
            writeln!(
                svg,
                "<text x='{:.0}' y='{}'>{value:.1}</text>",
                width + 106.0,
                y + 12
            )
            .unwrap();
        }
    }
    svg + "</svg>\n"
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    rlimit::increase_nofile_limit(16_384).unwrap();
    let (upstream, comfy) = (
        common::upstream(),
        support::comfy::Comfy::start(Default::default()),
    );
    let (home, works, mut rows) = (tempfile::tempdir().unwrap(), works(), Vec::new());
    println!(
        "| Work | Gateway | CPU µs | Peak MiB | Added p50 µs | Added p99 µs |\n|---|---|--:|--:|--:|--:|"
    );
    for work in works.iter().filter(|work| common::is_picked(work.name)) {
        let mut runs = [const { Vec::new() }; 3];
        for place in (0..3).cycle().take(3 * RUNS) {
            let gateway = start(NAMES[place], home.path(), &upstream.url, &comfy.server.url).await;
            runs[place].push(measure(&gateway, &upstream.url, work, place == 2).await);
        }
        let medians = runs.map(|runs| {
            std::array::from_fn(|column| {
                percentile(
                    &mut runs.iter().map(|run| run[column]).collect::<Vec<_>>(),
                    0.5,
                )
            })
        });
        for (name, [cpu, memory, p50, p99]) in NAMES.iter().zip(medians) {
            println!(
                "| {} | {name} | {cpu:.1} | {memory:.0} | {p50:.0} | {p99:.0} |",
                work.name
            );
        }
        rows.push((work, medians));
    }
    println!("\n| Work | Measure | Ratio | Target |\n|---|---|--:|--:|");
    for (
        Work {
            name,
            target: (peer, by_memory, target),
            ..
        },
        results,
    ) in &rows
    {
        let (column, what) = if *by_memory {
            (1, "peak memory")
        } else {
            (0, "CPU")
        };
        println!(
            "| {name} | {what} against {} | {:.2} | {target} |",
            NAMES[*peer],
            results[2][column] / results[*peer][column]
        );
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("gateways.svg");
    std::fs::write(&path, chart(&rows)).unwrap();
    println!("\nThe chart is {}", path.display());
}
