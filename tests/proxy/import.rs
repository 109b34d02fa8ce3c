//! `drawthru import`, on made-up graphs with the shapes of today's exports.

use drawthru::workflow::import::{Proposal, propose};

use crate::{prelude::*, support::comfy::with_text};

fn graph(nodes: &[(&str, &str, Value)]) -> Value {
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
fn basic(changes: &[(&str, &str, Value)]) -> Value {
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

fn sampler(changes: Value) -> Value {
    let links = json!({"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": ["5", 0]});
    and(
        and(
            json!({"seed": 5, "steps": 12, "cfg": 4.5, "sampler_name": "heun", "scheduler": "karras", "denoise": 1}),
            links,
        ),
        changes,
    )
}

fn proposed(graph: &Value) -> Proposal {
    propose(graph.to_string().as_bytes())
        .map_err(|why| why.to_string())
        .unwrap()
}

/// Each placeholder's nodes, as `name=node+node`.
fn slots(proposal: &Proposal) -> String {
    let nodes = |slots: &[String]| {
        slots
            .iter()
            .map(|slot| slot.split(' ').next().unwrap())
            .collect::<Vec<_>>()
            .join("+")
    };
    proposal
        .slots
        .iter()
        .map(|(param, slots)| format!("{param}={}", nodes(slots)))
        .collect::<Vec<_>>()
        .join(" ")
}

#[tokio::test]
async fn an_export_a_png_and_a_sillytavern_file_import_and_draw() {
    let rig = Rig::bare("");
    let export = basic(&[]).to_string();
    let png = with_text(
        paint(8, 8, 0),
        "prompt",
        &export.replace("\"inputs\"", "\"is_changed\": [NaN], \"inputs\""),
    );
    let silly = export
        .replace("a NaN castle", "%prompt%")
        .replace("\"seed\":5", "\"seed\":\"%seed%\"");
    let wrapped = format!("\u{feff}{{\"prompt\": {export}}}");
    for (name, bytes) in [
        ("My export.json", wrapped.into_bytes()),
        ("saved.PNG", png.to_vec()),
        ("silly.json", silly.into_bytes()),
    ] {
        let (imported, said) = rig.cli(&["import", &rig.write(name, bytes), "--yes"]);
        assert!(imported && said.contains("6 CLIPTextEncode.text"), "{said}");
    }
    let rig = rig.run().await;
    for name in ["My export", "saved", "silly"] {
        rig.say(&format!("/draw a {name} --seed 5 --workflow \"{name}\""))
            .await
            .link();
        assert_eq!(
            rig.comfy.world().graphs.pop().unwrap().to_string(),
            export.replace("NaN castle", name)
        );
    }
}

#[test]
fn nothing_is_written_or_replaced_unasked() {
    let rig = Rig::prepare("");
    let file = rig.write("photo.json", basic(&[]).to_string());
    let cases: [(&[&str], &str); 4] = [
        (&["--yes"], "exists"),
        (&["--yes", "--name", "PHOTO"], "exists"),
        (&["--name", "new"], "--yes"),
        (&["--yes", "--name", "../x"], "--name"),
    ];
    for (flags, message) in cases {
        let (imported, said) = rig.cli(&[&["import", &file], flags].concat());
        assert!(!imported && said.contains(message), "{said}");
    }
    assert!(
        rig.path("workflows").read_dir().unwrap().count() == 2
            && std::fs::read_to_string(rig.path("workflows/photo.json")).unwrap() == CHECKPOINT
    );
}

#[test]
fn a_file_that_cannot_be_imported_says_what_to_do() {
    let no_prompt = graph(&[
        ("1", "LoadImage", json!({"image": "a.png"})),
        ("2", "SaveImage", json!({"images": ["1", 0]})),
    ]);
    let cases = [
        (
            br#"{"id": "x", "nodes": [], "links": []}"#.to_vec(),
            "Export (API)",
        ),
        (no_prompt.to_string().into(), "type {{prompt}} into"),
        (paint(8, 8, 0).to_vec(), "output folder"),
        (
            basic(&[("9", "Note", json!({}))]).to_string().into(),
            "add a Save Image",
        ),
    ];
    for (file, remedy) in cases {
        assert_has(propose(&file).err().unwrap(), &[remedy]);
    }
}

#[test]
fn a_zeroed_negative_does_not_destroy_the_prompt_and_guiders_are_followed() {
    let proposal = proposed(&basic(&[
        (
            "7",
            "ConditioningZeroOut",
            json!({"conditioning": ["6", 0]}),
        ),
        (
            "1:2",
            "FluxGuidance",
            json!({"conditioning": ["6", 0], "guidance": 3}),
        ),
        (
            "g",
            "CFGGuider",
            json!({"positive": ["1:2", 0], "negative": ["7", 0], "cfg": 1}),
        ),
        ("n", "RandomNoise", json!({"noise_seed": 1})),
        (
            "s",
            "Flux2Scheduler",
            json!({"steps": 4, "width": 128, "height": 64}),
        ),
        (
            "3",
            "SamplerCustomAdvanced",
            json!({"guider": ["g", 0], "noise": ["n", 0], "sigmas": ["s", 0], "latent_image": ["5", 0]}),
        ),
    ]));
    assert_eq!(
        slots(&proposal),
        "prompt=6 width=5+s height=5+s steps=s cfg=g seed=n"
    );
}

#[test]
fn defaults_are_read_through_primitives_switches_and_selectors() {
    let proposal = proposed(&basic(&[
        ("on", "PrimitiveBoolean", json!({"value": false})),
        ("both", "PrimitiveInt", json!({"value": 30})),
        (
            "lora",
            "LoraLoaderModelOnly",
            json!({"lora_name": "missing.safetensors", "model": ["4", 0]}),
        ),
        (
            "model",
            "ComfySwitchNode",
            json!({"switch": ["on", 0], "on_false": ["4", 0], "on_true": ["lora", 0]}),
        ),
        (
            "steps",
            "ComfySwitchNode",
            json!({"switch": ["on", 0], "on_false": ["both", 0], "on_true": 4}),
        ),
        (
            "size",
            "ResolutionSelector",
            json!({"aspect_ratio": "16:9 (Widescreen)", "megapixels": 1, "multiple": 8}),
        ),
        (
            "5",
            "EmptySD3LatentImage",
            json!({"width": ["size", 0], "height": ["size", 1]}),
        ),
        (
            "3",
            "KSampler",
            sampler(json!({"model": ["model", 0], "steps": ["steps", 0], "seed": ["both", 0]})),
        ),
    ]));
    assert_has(
        proposal.sidecar_text(),
        &[
            "size_step = 8",
            "width = 1368\nheight = 768\nsteps = 30\ncfg = 4.5",
        ],
    );
    assert_eq!((proposal.graph.0.len(), proposal.warnings.len()), (7, 0));
}

#[test]
fn sides_are_kept_through_a_two_sided_node_and_an_edit_keeps_its_sources_size() {
    let proposal = proposed(&basic(&[
        ("ref", "LoadImage", json!({"image": "fur.png"})),
        ("src", "LoadImage", json!({"image": "sofa.png"})),
        ("peek", "PreviewImage", json!({"images": ["src", 0]})),
        (
            "6",
            "TextEncodeQwenImageEditPlus",
            json!({"prompt": "furry", "image1": ["src", 0], "image2": ["ref", 0]}),
        ),
        (
            "net",
            "ControlNetApplyAdvanced",
            json!({"positive": ["6", 0], "negative": ["7", 0]}),
        ),
        ("size", "GetImageSize", json!({"image": ["src", 0]})),
        (
            "5",
            "EmptyLatentImage",
            json!({"width": ["size", 0], "height": ["size", 1]}),
        ),
        (
            "3",
            "KSampler",
            sampler(json!({"positive": ["net", 0], "negative": ["net", 1]})),
        ),
    ]));
    assert_eq!(
        slots(&proposal),
        "prompt=6 negative=7 steps=3 cfg=3 sampler=3 scheduler=3 seed=3 image=src"
    );
    assert_lacks(proposal.graph_text(), &["fur.png", "PreviewImage"]);
    assert_has(proposal.warnings.concat(), &["image2 of node 6"]);
}

#[test]
fn it_says_what_it_is_unsure_of() {
    let proposal = proposed(&basic(&[
        (
            "llm",
            "TextGenerate",
            json!({"prompt": "castle", "clip": ["4", 1]}),
        ),
        ("6", "CLIPTextEncode", json!({"text": ["llm", 0]})),
        (
            "again",
            "KSampler",
            sampler(json!({"latent_image": ["3", 0], "denoise": 0.4})),
        ),
        ("last", "SaveImage", json!({"images": ["again", 0]})),
    ]));
    assert_eq!(
        slots(&proposal),
        "prompt=6 negative=7 width=5 height=5 seed=3+again"
    );
    assert_has(
        proposal.warnings.concat(),
        &["node last was taken", "computed", "several samplers"],
    );
}

#[test]
fn bundles_are_followed_and_a_setting_with_no_readable_value_stays_linked() {
    let proposal = proposed(&basic(&[
        (
            "in",
            "ToBasicPipe",
            json!({"positive": ["6", 0], "negative": ["7", 0]}),
        ),
        ("out", "FromBasicPipe", json!({"basic_pipe": ["in", 0]})),
        ("cfg", "Parameters", json!({"cfg": 6, "steps": 28})),
        (
            "3",
            "KSampler",
            sampler(json!({"positive": ["out", 3], "negative": ["out", 4], "cfg": ["cfg", 0]})),
        ),
    ]));
    assert_eq!(
        slots(&proposal),
        "prompt=6 negative=7 width=5 height=5 steps=3 sampler=3 scheduler=3 seed=3"
    );
    assert_has(
        proposal.warnings.concat(),
        &["the cfg of node 3 is computed"],
    );
}

#[test]
fn a_mask_a_second_text_and_a_sillytavern_variable_do_not_pass_in_silence() {
    let proposal = proposed(&basic(&[
        ("src", "LoadImage", json!({"image": "a.png"})),
        (
            "5",
            "VAEEncodeForInpaint",
            json!({"pixels": ["src", 0], "mask": ["src", 1]}),
        ),
        (
            "box",
            "CLIPTextEncode",
            json!({"text": "sun", "clip": ["4", 1]}),
        ),
        (
            "both",
            "ConditioningCombine",
            json!({"conditioning_1": ["6", 0], "conditioning_2": ["box", 0]}),
        ),
        ("3", "KSampler", sampler(json!({"positive": ["both", 0]}))),
    ]));
    assert_has(
        proposal.warnings.concat(),
        &["mask of node src", "node box keeps a text of its own"],
    );
    let silly = basic(&[])
        .to_string()
        .replace("a NaN castle", "100% %prompt%, %style%");
    assert_has(
        propose(silly.as_bytes()).err().unwrap(),
        &["node 6", "%style%"],
    );
}
