//! Made-up graphs, in the shapes that ComfyUI exports and saves.

use drawthru::workflow::{
    Installed,
    import::{self, Context, Proposal},
};

use crate::{prelude::*, support::comfy::World};

pub(crate) fn graph(nodes: &[(&str, &str, Value)]) -> Value {
    nodes
        .iter()
        .map(|(id, class, inputs)| {
            (
                id.to_string(),
                json!({"class_type": class, "inputs": inputs}),
            )
        })
        .collect()
}

/// A plain graph, with nodes added or replaced.
pub(crate) fn basic(changes: &[(&str, &str, Value)]) -> Value {
    let plain = graph(&[
        (
            "4",
            "CheckpointLoaderSimple",
            json!({"ckpt_name": "sd_xl_base_1.0.safetensors"}),
        ),
        (
            "7",
            "CLIPTextEncode",
            json!({"text": "blurry", "clip": ["4", 1]}),
        ),
        (
            "6",
            "CLIPTextEncode",
            json!({"text": "a NaN castle", "clip": ["4", 1]}),
        ),
        (
            "5",
            "EmptyLatentImage",
            json!({"width": 128, "height": 64, "batch_size": 1}),
        ),
        ("3", "KSampler", sampler(json!({}))),
        (
            "8",
            "VAEDecode",
            json!({"samples": ["3", 0], "vae": ["4", 2]}),
        ),
        (
            "9",
            "SaveImage",
            json!({"filename_prefix": "%date:yyyy%", "images": ["8", 0]}),
        ),
    ]);
    and(plain, graph(changes))
}

pub(crate) fn sampler(changes: Value) -> Value {
    let links = json!({"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": ["5", 0]});
    and(
        and(
            json!({"seed": 5, "steps": 12, "cfg": 4.5, "sampler_name": "heun", "scheduler": "karras", "denoise": 1}),
            links,
        ),
        changes,
    )
}

/// The classes of the stand-in.
pub(crate) fn installed() -> Installed {
    Installed::parse(World::default().object_info().to_string().as_bytes()).unwrap()
}

/// What `import` makes of a file while ComfyUI is down.
pub(crate) fn propose_alone(file: &[u8]) -> Result<Proposal, import::Error> {
    import::propose(&import::read(file)?, &Context::default())
}

pub(crate) fn propose(file: &Value) -> Result<Proposal, import::Error> {
    import::propose(
        file,
        &Context {
            installed: Some(&installed()),
            ..Context::default()
        },
    )
}

/// A canvas of the editor's. A node is its id, its class, its values, and its sockets as `name:TYPE<node.output`.
pub(crate) fn sheet(nodes: &[(i64, &str, Value, &[&str])]) -> Value {
    let mut links = Vec::new();
    let mut saved = Vec::new();
    for (id, class, values, sockets) in nodes {
        let mut inputs = Vec::new();
        for (slot, socket) in sockets.iter().enumerate() {
            let (socket, from) = socket.split_once('<').unwrap();
            let (name, link_type) = socket.split_once(':').unwrap_or((socket, "*"));
            let (node, output) = from.split_once('.').unwrap_or((from, "0"));
            inputs.push(json!({"name": name, "type": link_type, "link": links.len()}));
            links.push(json!([
                links.len(),
                node.parse::<i64>().unwrap(),
                output.parse::<u64>().unwrap(),
                id,
                slot,
                link_type
            ]));
        }
        // A subgraph's outputs have links, and are no node.
        if *id != -20 {
            saved.push(json!({"id": id, "type": class, "mode": 0, "inputs": inputs, "widgets_values": values}));
        }
    }
    json!({"nodes": saved, "links": links})
}

/// A plain workflow as the editor saves it, with nodes added or replaced.
pub(crate) fn saved(changes: &[(i64, &str, Value, &[&str])]) -> Value {
    let plain: [(i64, &str, Value, &[&str]); 7] = [
        (
            4,
            "CheckpointLoaderSimple",
            json!(["sd_xl_base_1.0.safetensors"]),
            &[],
        ),
        (6, "CLIPTextEncode", json!(["a castle"]), &["clip:CLIP<4.1"]),
        (7, "CLIPTextEncode", json!(["blurry"]), &["clip:CLIP<4.1"]),
        (5, "EmptyLatentImage", json!([128, 64, 1]), &[]),
        (
            3,
            "KSampler",
            sampler_values(),
            &[
                "model:MODEL<4",
                "positive<6",
                "negative<7",
                "latent_image<5",
            ],
        ),
        (8, "VAEDecode", json!([]), &["samples<3", "vae<4.2"]),
        (9, "SaveImage", json!(["ComfyUI"]), &["images<8"]),
    ];
    let kept = plain
        .into_iter()
        .filter(|node| !changes.iter().any(|change| change.0 == node.0));
    sheet(&kept.chain(changes.iter().cloned()).collect::<Vec<_>>())
}

pub(crate) fn sampler_values() -> Value {
    json!([5, "randomize", 12, 4.5, "heun", "karras", 1])
}

/// The file with one node muted (2) or bypassed (4).
pub(crate) fn with_mode(mut file: Value, id: i64, mode: u8) -> Value {
    let nodes = file["nodes"].as_array_mut().unwrap();
    nodes.iter_mut().find(|node| node["id"] == id).unwrap()["mode"] = mode.into();
    file
}
