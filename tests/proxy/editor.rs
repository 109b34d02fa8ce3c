//! The editor's format: converting it, and offering what is saved in ComfyUI's page.

use drawthru::workflow::editor;

use crate::{graphs::*, prelude::*};

fn converted(file: &Value) -> Value {
    editor::convert(file, &installed(), &Default::default())
        .unwrap()
        .graph
        .0
        .into()
}

fn refusal(file: &Value) -> String {
    propose(file).err().unwrap().to_string()
}

fn subgraph(id: &str, inputs: &[&str], sheet: Value) -> Value {
    let inputs: Value = inputs.iter().map(|name| json!({"name": name})).collect();
    and(sheet, json!({"id": id, "name": id, "inputs": inputs}))
}

fn with_subgraphs(file: Value, subgraphs: &[Value]) -> Value {
    and(file, json!({"definitions": {"subgraphs": subgraphs}}))
}

#[test]
fn values_get_their_names_and_new_boxes_their_defaults() {
    let graph = converted(&saved(&[
        (5, "EmptyLatentImage", json!([128, 64]), &[]),
        (
            10,
            "TextGenerate",
            json!(["{a|b}", 9, "on", 0.5, 1, 0.9, 0.1, 1.0, 7, 0, true]),
            &[],
        ),
        (11, "CustomCombo", json!(["B", 1, "A", "B"]), &[]),
    ]));
    let links = json!({"model": ["4", 0], "positive": ["6", 0], "negative": ["7", 0], "latent_image": ["5", 0]});
    assert_eq!(graph["3"]["inputs"], sampler(links));
    assert_eq!(graph["5"]["inputs"]["batch_size"], 1);
    let enhancer = &graph["10"]["inputs"];
    assert_eq!(
        json!([
            enhancer["prompt"],
            enhancer["sampling_mode.seed"],
            enhancer["thinking"]
        ]),
        json!(["a", 7, true])
    );
    assert_eq!(
        graph["11"]["inputs"],
        json!({"choice": "B", "index": 1, "option1": "A", "option2": "B"})
    );
}

#[test]
fn links_lead_through_reroutes_variables_primitives_and_bypassed_nodes() {
    let sockets = [
        "model:MODEL<23",
        "positive<6",
        "negative<7",
        "latent_image<5",
        "steps<24",
        "seed<25",
    ];
    let file = saved(&[
        (
            20,
            "LoraLoader",
            json!(["x.safetensors", 1, 1]),
            &["clip:CLIP<4.1", "model:MODEL<4"],
        ),
        (21, "SetNode", json!(["base"]), &["MODEL<20"]),
        (22, "GetNode", json!(["base"]), &[]),
        (23, "Reroute", json!([]), &["<22"]),
        (24, "PrimitiveNode", json!([30, "fixed"]), &[]),
        (25, "PrimitiveInt", json!([99, "fixed"]), &[]),
        (3, "KSampler", sampler_values(), &sockets),
    ]);
    let graph = converted(&with_mode(with_mode(file, 20, 4), 25, 2));
    let inputs = &graph["3"]["inputs"];
    assert_eq!(
        json!([inputs["model"], inputs["steps"], inputs["seed"]]),
        json!([["4", 0], 30, 5])
    );
    assert_eq!(graph.as_object().unwrap().len(), 7);
}

#[test]
fn nested_subgraphs_unfold_and_a_promoted_box_takes_the_outermost_value() {
    let inner = sheet(&[
        (
            1,
            "CLIPTextEncode",
            json!(["inner"]),
            &["clip<-10.0", "text<-10.1"],
        ),
        (-20, "", json!([]), &["out<1"]),
    ]);
    let outer = sheet(&[
        (2, "inner", json!(["middle"]), &["clip<-10.0", "text<-10.1"]),
        (-20, "", json!([]), &["out<2"]),
    ]);
    let file = saved(&[
        (6, "outer", json!(["{as|typed}"]), &["clip<4.1"]),
        (7, "outer", json!([]), &["clip<4.1"]),
    ]);
    let definitions = [
        subgraph("inner", &["clip", "text"], inner),
        subgraph("outer", &["clip", "text"], outer),
    ];
    let graph = converted(&with_subgraphs(file, &definitions));
    assert_eq!(graph["3"]["inputs"]["positive"], json!(["6:2:1", 0]));
    assert_eq!(
        graph["6:2:1"]["inputs"],
        json!({"text": "{as|typed}", "clip": ["4", 1]})
    );
    assert_eq!(graph["7:2:1"]["inputs"]["text"], "middle");
}

#[test]
fn an_output_behind_a_muted_node_is_not_chosen() {
    let file = saved(&[
        (20, "ImageInvert", json!([]), &["image<8"]),
        (21, "ImageInvert", json!([]), &["image<20"]),
        (22, "SaveImage", json!(["final"]), &["images<21"]),
    ]);
    assert!(propose(&file).unwrap().graph.has("22"));
    let muted = with_mode(file, 20, 2);
    assert!(!propose(&muted).unwrap().graph.has("22"));
    assert_has(
        refusal(&with_mode(saved(&[]), 5, 2)),
        &["node 3", "needs the input latent_image"],
    );
}

#[test]
fn what_cannot_be_converted_is_named_unless_the_picture_can_do_without() {
    assert!(propose(&saved(&[(20, "Fancy Label", json!(["hi"]), &[])])).is_ok());
    let cases = [
        (
            saved(&[(8, "Fancy Decode", json!([]), &["samples<3"])]),
            "node 8 is a Fancy Decode",
        ),
        (
            saved(&[(3, "workflow>Team", json!([]), &[])]),
            "node 3 is the group node \"Team\"",
        ),
        (
            saved(&[(5, "EmptyLatentImage", json!(["portrait", 64, 64, 1]), &[])]),
            "node 5 (EmptyLatentImage) has boxes",
        ),
    ];
    for (file, cause) in cases {
        assert_has(refusal(&file), &[cause, "import --last"]);
    }
}

#[test]
fn a_cyclic_huge_or_deep_file_is_refused_with_the_cause() {
    let circle = saved(&[
        (20, "Reroute", json!([]), &["<21"]),
        (21, "Reroute", json!([]), &["<20"]),
        (9, "SaveImage", json!([]), &["images<20"]),
    ]);
    assert_has(refusal(&circle), &["leads in a circle"]);
    let cycle = saved(&[(5, "VAEEncode", json!([]), &["pixels<8", "vae<4.2"])]);
    assert_has(refusal(&cycle), &["depends on its own result"]);
    let uses = |id: &str, count: i64| {
        sheet(
            &(0..count)
                .map(|node| (node, id, json!([]), &[][..]))
                .collect::<Vec<_>>(),
        )
    };
    let itself = with_subgraphs(uses("a", 1), &[subgraph("a", &[], uses("a", 1))]);
    assert_has(refusal(&itself), &["\"a\" contains itself"]);
    let levels: Vec<Value> = (0..20)
        .map(|level| subgraph(&level.to_string(), &[], uses(&(level + 1).to_string(), 10)))
        .collect();
    assert_has(
        refusal(&with_subgraphs(uses("0", 10), &levels)),
        &["larger than 4 MiB"],
    );
    assert_has(
        propose_alone("[".repeat(100_000).as_bytes()).err().unwrap(),
        &["recursion limit"],
    );
    assert_has(
        propose_alone(&vec![b' '; 5 << 20]).err().unwrap(),
        &["larger than 4 MiB"],
    );
}

#[tokio::test]
async fn a_workflow_saved_in_comfyui_is_offered_and_follows_each_save() {
    let rig = Rig::bare("").run().await;
    let save = |path: &str, file: Value| drop(rig.comfy.world().saved.insert(path.into(), file));
    save("private.json", saved(&[]));
    save(
        "drawthru/Ink & wash.json",
        saved(&[(
            6,
            "CLIPTextEncode",
            json!(["ink, {{prompt}}"]),
            &["clip<4.1"],
        )]),
    );
    rig.until_status(|status| status["workflows"][0]["name"] == "Ink & wash")
        .await;
    assert_eq!(
        rig.offered().await,
        ["Ink & wash", "sdxl-edit", "sdxl-inpaint"]
    );
    assert_has(
        &rig.status().await["workflows"][0],
        &["saved in ComfyUI", "prompt in 6 CLIPTextEncode.text"],
    );
    rig.say("draw a fox").await.link();
    assert_eq!(rig.last_graph()["6"]["inputs"]["text"], "ink, a fox");

    save(
        "drawthru/Ink & wash.json",
        saved(&[(
            6,
            "CLIPTextEncode",
            json!(["wash, {{prompt}}"]),
            &["clip<4.1"],
        )]),
    );
    rig.say("/draw an owl").await.link();
    assert_eq!(rig.last_graph()["6"]["inputs"]["text"], "wash, an owl");

    save("drawthru/Ink & wash.json", with_mode(saved(&[]), 9, 2));
    rig.say("/draw an elk").await.link();
    assert_has(
        rig.log(),
        &[
            "drawthru/Ink & wash, saved in ComfyUI: no node saves",
            "the old version stays",
        ],
    );
    rig.comfy.world().saved.clear();
    rig.until_status(|status| status["workflows"][0]["name"] == "sdxl")
        .await;
}

#[tokio::test]
async fn an_editor_file_in_the_folder_waits_for_comfyui_and_takes_its_toml() {
    let rig = Rig::bare("");
    let sum = (
        21,
        "StringConcatenate",
        json!(["a castle", "in a woodcut style", ", "]),
        &[][..],
    );
    let file = saved(&[
        sum,
        (6, "CLIPTextEncode", json!([""]), &["clip<4.1", "text<21"]),
    ]);
    rig.workflow("mine", &file.to_string(), "defaults.steps = 7");
    let (passed, said) = rig.cli(&["check"]);
    assert!(passed, "{said}");
    assert_has(
        said,
        &[
            "traced: prompt in 21 StringConcatenate.string_a",
            "keeps a string_b",
        ],
    );

    rig.comfy.world().outages.push(("/", 502));
    assert_has(
        rig.cli(&["check"]).1,
        &["mine.json: this is ComfyUI's editor format"],
    );
    let rig = rig.run().await;
    rig.comfy.world().outages.clear();
    rig.say("/draw a fox").await.link();
    assert_eq!(
        json!([rig.comfy.input("steps"), rig.comfy.input("cfg")]),
        json!([7, 4.5])
    );
}

#[test]
fn check_refuses_what_comfyui_would_and_nothing_else() {
    let with_prompt = |changes: &[(&str, &str, Value)]| {
        basic(changes)
            .to_string()
            .replace("a NaN castle", "{{prompt}}")
    };
    let cases = [
        (
            (
                "8",
                "VAEDecode",
                json!({"samples": ["gone", 0], "vae": ["4", 2]}),
            ),
            Some("linked to node gone"),
        ),
        (
            ("8", "VAEDecode", json!({"samples": ["3", 0]})),
            Some("needs the input vae"),
        ),
        (
            (
                "8",
                "VAEDecode",
                json!({"samples": ["3", 0], "vae": ["4", 1]}),
            ),
            Some("takes VAE and is linked to CLIP"),
        ),
        (
            (
                "8",
                "VAEDecode",
                json!({"samples": ["3", 5], "vae": ["4", 2]}),
            ),
            Some("output 5 of node 3"),
        ),
        (
            ("8", "BatchImagesNode", json!({})),
            Some("needs the input images"),
        ),
        (
            ("3", "KSampler", sampler(json!({"steps": 0}))),
            Some("does not take 0 for steps"),
        ),
        (
            ("x", "UnetLoaderGGUF", json!({})),
            Some("install ComfyUI-GGUF"),
        ),
        (("unused", "VAEDecode", json!({})), None),
    ];
    for (change, fault) in cases {
        let rig = Rig::bare("");
        rig.workflow("w", &with_prompt(&[change]), "");
        let (passed, said) = rig.cli(&["check"]);
        assert!(
            fault.map_or(passed, |fault| !passed && said.contains(fault)),
            "{said}"
        );
    }
    let rig = Rig::bare("");
    let combo = (
        "combo",
        "CustomCombo",
        json!({"choice": "ugly", "index": 0, "option1": "ugly"}),
    );
    rig.workflow(
        "w",
        &with_prompt(&[
            combo,
            (
                "7",
                "CLIPTextEncode",
                json!({"text": ["combo", 0], "clip": ["4", 1]}),
            ),
        ]),
        "",
    );
    assert!(rig.cli(&["check"]).0);
}

#[tokio::test]
async fn a_half_done_save_leaves_ours_drawing_and_a_typed_parameter_survives() {
    let rig = Rig::bare("draw.max_side = 64");
    rig.comfy
        .world()
        .saved
        .insert("drawthru/wip.json".into(), with_mode(saved(&[]), 9, 2));
    rig.write("workflows/wip.toml", "parameters.mood.default = 'warm'");
    let rig = rig.run().await;
    assert_has(
        rig.say("/draw a fox").await.text,
        &[
            "Open picture",
            "sdxl drew this, since the saved workflow wip",
        ],
    );
    let typed = saved(&[(
        6,
        "CLIPTextEncode",
        json!(["{{prompt}}, {{mood}} light"]),
        &["clip<4.1"],
    )]);
    rig.comfy
        .world()
        .saved
        .insert("drawthru/wip.json".into(), typed);
    rig.say("/draw a fox --mood cold").await.link();
    assert_eq!(rig.last_graph()["6"]["inputs"]["text"], "a fox, cold light");
}
