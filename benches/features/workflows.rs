//! Workflows and presets: importing them, and having many.

use std::{collections::HashMap, time::Instant};

use serde_json::{Value, json};

use crate::{
    CHAT,
    common::{self, BINARY, request},
    request_row, row,
    support::{self, comfy::Comfy, process},
    user,
};

/// An API graph with a chain of this many nodes before its sampler.
pub(crate) fn long_graph(nodes: usize) -> Value {
    let mut graph: Value = serde_json::from_str(
        &include_str!("../../workflows/checkpoint.json")
            .replace("{{", "")
            .replace("}}\"", "\""),
    )
    .unwrap();
    for node in 0..nodes {
        let before = graph["sample"]["inputs"]["positive"].take();
        graph[node.to_string()] = json!({"class_type": "FluxGuidance", "inputs": {"conditioning": before, "guidance": 3.5}});
        graph["sample"]["inputs"]["positive"] = json!([node.to_string(), 0]);
    }
    graph
}

/// The same graph in the editor's format. Its boxes keep their defaults.
pub(crate) fn as_editor_file(graph: &Value) -> Value {
    let graph = graph.as_object().unwrap();
    let numbers: HashMap<&str, usize> = graph.keys().map(String::as_str).zip(1..).collect();
    let mut links = Vec::new();
    let mut nodes = Vec::new();
    for (name, node) in graph {
        let mut inputs = Vec::new();
        for (input, value) in node["inputs"].as_object().unwrap() {
            if let Some(source) = value[0].as_str() {
                links.push(json!([
                    links.len() + 1,
                    numbers[source],
                    value[1],
                    numbers[&**name],
                    inputs.len(),
                    "*"
                ]));
                inputs.push(json!({"name": input, "link": links.len()}));
            }
        }
        let text = if node["inputs"]["text"].is_string() {
            json!([name])
        } else {
            json!([])
        };
        nodes.push(json!({"id": numbers[&**name], "type": node["class_type"], "inputs": inputs, "widgets_values": text}));
    }
    json!({"nodes": nodes, "links": links})
}

pub(crate) async fn import(name: &str, file: &Value, nodes: usize, comfy: &str) {
    let home = tempfile::tempdir().unwrap();
    std::fs::write(home.path().join("export.json"), file.to_string()).unwrap();
    row(name, &format!("{nodes} nodes"), None, async || {
        let mut command = process::command(BINARY, home.path());
        let name = uuid::Uuid::new_v4().to_string();
        command.args([
            "import",
            "export.json",
            "--yes",
            "--comfyui",
            comfy,
            "--name",
            &name,
        ]);
        let start = Instant::now();
        let output = command.output().unwrap();
        assert!(
            output.status.success(),
            "{}",
            String::from_utf8_lossy(&output.stderr)
        );
        start.elapsed()
    })
    .await;
}

/// A typed drawing that names two of this many characters.
pub(crate) async fn presets(count: usize, upstream: &str, comfy: &Comfy) {
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("presets");
    std::fs::create_dir(&folder).unwrap();
    for number in 0..count {
        let preset =
            format!("kind = 'character'\naliases = ['friend {number}']\nprompt = 'a green coat'");
        std::fs::write(folder.join(format!("person{number}.toml")), preset).unwrap();
    }
    let proxy = common::drawthru(home.path(), upstream, &comfy.server.url).await;
    let body = request("m", &[user("/draw person1 and friend 2 --size 64x64")]);
    let post = support::client()
        .post(format!("{}{CHAT}", proxy.url))
        .json(&body);
    request_row(
        "A drawing among presets",
        &count.to_string(),
        &proxy,
        post,
        "a green coat",
    )
    .await;
}

/// Each way of using this many workflows of 50 nodes that are saved in ComfyUI.
pub(crate) async fn saved(count: usize, upstream: &str) {
    let comfy = Comfy::start(Default::default());
    comfy.world().forgets = true;
    let file = as_editor_file(&long_graph(43));
    comfy.world().saved = (0..count)
        .map(|number| (format!("drawthru/saved{number}.json"), file.clone()))
        .collect();
    let home = tempfile::tempdir().unwrap();
    let size = count.to_string();
    let last = format!("saved{}", count - 1);
    row("`check` of saved workflows", &size, None, async || {
        let mut command = process::command(BINARY, home.path());
        command.args([
            "check",
            "--upstream",
            upstream,
            "--comfyui",
            &comfy.server.url,
        ]);
        let start = Instant::now();
        let said = String::from_utf8(command.output().unwrap().stdout).unwrap();
        assert!(said.contains(&format!("workflow {last} ")), "{said}");
        start.elapsed()
    })
    .await;

    let proxy = common::drawthru(home.path(), upstream, &comfy.server.url).await;
    let http = support::client();
    let order = request(
        "m",
        &[user(&format!("/draw a fox --workflow {last} --size 64x64"))],
    );
    let uses = [
        (
            "A drawing among saved workflows",
            http.post(format!("{}{CHAT}", proxy.url)).json(&order),
            "Open picture",
        ),
        (
            "The status of saved workflows",
            http.get(format!("{}/drawthru/status", proxy.url)),
            &*last,
        ),
    ];
    for (name, request, expected) in uses {
        request_row(name, &size, &proxy, request, expected).await;
    }
}

/// Until drawthru listens, which includes asking ComfyUI about this many checkpoints.
pub(crate) async fn start_up(checkpoints: usize, upstream: &str) {
    let comfy = Comfy::start(Default::default());
    comfy.world().forgets = true;
    comfy.world().models = (0..checkpoints)
        .map(|number| format!("checkpoints/model_{number}.safetensors"))
        .collect();
    row(
        "Start-up",
        &format!("{checkpoints} checkpoints"),
        None,
        async || {
            let home = tempfile::tempdir().unwrap();
            let start = Instant::now();
            let _started = common::drawthru(home.path(), upstream, &comfy.server.url).await;
            start.elapsed()
        },
    )
    .await;
}
