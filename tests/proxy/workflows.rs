//! The user's workflows, the built-in ones, and the tool that is made of them.

use crate::prelude::*;

const EVERY_FAMILY: [&str; 27] = [
    "checkpoints/noobaiXL_vPred10.safetensors",
    "checkpoints/dreamshaper_8.safetensors",
    "checkpoints/dreamshaper_8LCM.safetensors",
    "checkpoints/SDXL\\Juggernaut_X.safetensors",
    "checkpoints/unnamed.safetensors",
    "checkpoints/sd_xl_refiner_1.0.safetensors",
    "checkpoints/sd_xl_turbo_1.0_fp16.safetensors",
    "checkpoints/realvisxl_Lightning.safetensors",
    "checkpoints/flux1-dev-fp8.safetensors",
    "checkpoints/flux1-schnell-fp8.safetensors",
    "diffusion_models/Flux/FLUX1-DEV-fp8_e4m3fn.safetensors",
    "diffusion_models/flux1-schnell.sft",
    "diffusion_models/flux1-kontext-dev.safetensors",
    "diffusion_models/flux-2-klein-4b-fp8.safetensors",
    "diffusion_models/flux-2-klein-base-4b.safetensors",
    "diffusion_models/qwen_image_2512_bf16.safetensors",
    "diffusion_models/qwen_image_edit_2511_bf16.safetensors",
    "diffusion_models/Qwen-Image-Edit-2509.safetensors",
    "diffusion_models/z-image-turbo-fp8.safetensors",
    "text_encoders/clip_l.safetensors",
    "text_encoders/umt5_xxl_fp8.safetensors",
    "text_encoders/t5/t5xxl_fp8_e4m3fn.safetensors",
    "text_encoders/qwen_3_4b_fp8_mixed.safetensors",
    "text_encoders/qwen_2.5_vl_7b.safetensors",
    "vae/FLUX1/ae.safetensors",
    "vae/flux2-vae.safetensors",
    "vae/qwen_image_vae.safetensors",
];

#[tokio::test]
async fn every_built_in_workflow_finds_its_files_and_draws() {
    let rig = Rig::bare("");
    rig.comfy.world().models = EVERY_FAMILY.map(String::from).into();
    let metadata = json!({"modelspec.architecture": "stable-diffusion-xl-v1-base"});
    rig.comfy
        .world()
        .metadata
        .insert("unnamed.safetensors".into(), metadata);
    let rig = rig.run().await;
    let shipped = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/workflows"))
        .unwrap()
        .flatten();
    let mut shipped: Vec<String> = shipped
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".toml")?.to_owned()))
        .filter(|name| name != "models")
        .collect();
    shipped.sort();
    let mut names = rig.offered().await;
    assert_eq!(names[0], "z-image-turbo");
    names.sort();
    assert_eq!(names, shipped);

    let draw = async |options: &str| {
        rig.chat(&[with_image(
            &format!("/draw a fox --size 64x64 {options}"),
            &data_url(&paint(8, 8, 0)),
        )])
        .await
        .link();
        rig.comfy.world().graphs.pop().unwrap()
    };
    for name in shipped {
        let graph = draw(&format!("--workflow {name}")).await;
        assert_has(&graph, &["a fox", "PreviewImage"]);
        assert_lacks(&graph, &["{{", "Save", "umt5", "refiner"]);
    }
    assert_has(
        draw("--workflow flux-dev").await,
        &["Flux/FLUX1-DEV", "t5/t5xxl_fp8", "FLUX1/ae"],
    );
    assert_has(draw("--workflow qwen-image").await, &["2512"]);
    assert_has(
        draw("--model juggernaut").await,
        &["Juggernaut_X", "\"steps\":25", "karras"],
    );
    assert_has(draw("--model unnamed").await, &["\"steps\":25"]);
    assert_has(
        draw("--model dreamshaper_8").await,
        &["dreamshaper_8.", "\"cfg\":8.0"],
    );
}

#[tokio::test]
async fn the_schema_stays_small_and_plain_however_much_is_installed() {
    let rig = Rig::bare("draw.instructions = 'Prefer ink.'");
    rig.comfy.world().models = EVERY_FAMILY
        .map(String::from)
        .into_iter()
        .chain((0..300).map(|n| format!("checkpoints/a_long_name_for_model_{n}.safetensors")))
        .collect();
    let rig = rig.run().await;
    rig.say("hi").await;
    let tool = rig.upstream.last().tool("draw_picture").unwrap().clone();
    assert!(
        tool.to_string().len() < 3200,
        "{}: {tool}",
        tool.to_string().len()
    );
    assert_has(&tool["description"], &["Prefer ink."]);
    let keys = tool["parameters"]["properties"]
        .as_object()
        .unwrap()
        .values()
        .flat_map(|property| property.as_object().unwrap().keys());
    assert!(
        keys.into_iter()
            .all(|key| ["type", "description", "enum"].contains(&&**key))
    );
}

#[tokio::test]
async fn the_tool_has_only_what_some_workflow_can_use() {
    let rig = Rig::bare("draw.default = 'Zebra'").with_models(&[]);
    let graph = |inputs: &str| {
        format!(
            r#"{{"1": {{"class_type": "Save", "inputs": {{"text": "{{{{prompt}}}}", {inputs}}}}}}}"#
        )
    };
    rig.workflow(
        "ant",
        &graph(r#""seed": "{{seed}}""#),
        "description = 'Tiny things'",
    );
    rig.workflow(
        "zebra",
        &graph(r#""steps": "{{steps}}", "seed": 1"#),
        "defaults.steps = 9",
    );
    let rig = rig.run().await;
    rig.say("draw a fox").await.link();
    let seen = rig.upstream.last();
    let properties = seen.tool("draw_picture").unwrap()["parameters"]["properties"]
        .as_object()
        .unwrap();
    assert_eq!(
        properties.keys().collect::<Vec<_>>(),
        ["prompt", "steps", "seed", "workflow"]
    );
    assert_has(
        json!(properties),
        &["Default 9", "Default zebra", "ant: Tiny things"],
    );
    assert_has(
        &seen.tool("draw_picture").unwrap()["description"],
        &["cannot alter a picture"],
    );
    assert_eq!(
        rig.comfy.world().graphs[0],
        json!({"1": {"class_type": "Save", "inputs": {"text": "a fox", "steps": 9, "seed": 1}}})
    );
    assert_has(rig.log(), &["\"zebra\": node 1 has a fixed seed"]);
}

#[tokio::test]
async fn a_bad_workflow_is_refused_with_file_node_and_remedy() {
    let cases = [
        (
            r#"{"nodes": [], "links": []}"#.to_owned(),
            "",
            "bad.json: no node saves or previews a picture",
        ),
        (
            CHECKPOINT.replace("{{steps}}", "{{step}}"),
            "",
            "bad.json: node sample, input steps: unknown placeholder {{step}}; use one of prompt,",
        ),
        (
            CHECKPOINT.replace("{{prompt}}", "a cat"),
            "",
            "bad.json: no {{prompt}}",
        ),
        (
            CHECKPOINT.replace("\"{{seed}}\"", "{{seed}}"),
            "",
            "needs quotes",
        ),
        (
            " ".repeat(5 << 20),
            "",
            "bad.json: the file is larger than 4 MiB",
        ),
        (
            CHECKPOINT.into(),
            "[defaults]\nsteps = 'many'",
            "bad.toml: line 2: defaults.steps",
        ),
    ];
    for (graph, sidecar, message) in cases {
        let rig = Rig::bare("");
        rig.workflow("bad", &graph, sidecar);
        let rig = rig.run().await;
        assert_has(rig.log(), &[message]);
        rig.say("draw a fox").await.whole("stop").failed(message);
    }
}

#[tokio::test]
async fn changes_are_picked_up_and_a_bad_one_leaves_the_old_workflow() {
    let rig = Rig::bare("");
    rig.comfy.world().models.clear();
    let rig = rig.run().await;
    rig.say("/draw a fox").await.failed("Add a checkpoint");
    rig.comfy
        .world()
        .models
        .push("checkpoints/v1-5-pruned.safetensors".into());
    rig.until_status(|status| status["workflows"][0]["name"] == "sd15")
        .await;
    rig.workflow("mine", CHECKPOINT, SMALL);
    rig.until_status(|status| status["workflows"][0]["name"] == "mine")
        .await;
    assert_eq!(rig.offered().await, ["mine", "sd15-edit", "sd15-inpaint"]);
    rig.write("workflows/mine.json", "{");
    until("the change is logged", || {
        rig.log().contains("the old version stays")
    })
    .await;
    rig.say("/draw a fox").await.link();
}

#[tokio::test]
async fn files_as_people_save_them_work_as_clean_ones_do() {
    let windows = |text: &str| format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let rig = Rig::bare(&windows(
        "[draw]\nworkflows = 'Mes flux é'\ndefault = 'été 1'\ndelivery = 'Link'\n",
    ));
    rig.write(
        "Mes flux é/Été 1.JSON",
        windows(&CHECKPOINT.replace("{{prompt}}", "art, {{ Prompt }}")),
    );
    rig.write("Mes flux é/été 1.Toml", windows(SMALL));
    rig.write("Mes flux é/._Été 1.json", [0, 5, 22]);
    let rig = rig.run().await;
    rig.say("/draw a fox").await.link();
    assert_eq!(
        json!([rig.comfy.input("text"), rig.comfy.input("width")]),
        json!(["art, a fox", 64])
    );
    assert_lacks(rig.log(), &["ERROR", "WARN"]);
}

#[tokio::test]
async fn a_checkpoint_is_drawn_at_its_familys_size_and_steps() {
    let cases = [
        ("meinamix_lcm", 512, 6),
        ("SD1.5/ponynai3", 512, 20),
        ("Juggernaut-XI", 1024, 25),
        ("anythingmixXL", 1024, 25),
        ("sd_turbo", 512, 1),
    ];
    let rig = Rig::bare("draw.default = 'sdxl'");
    rig.comfy.world().models = cases
        .iter()
        .map(|(name, ..)| format!("checkpoints/{name}.safetensors"))
        .collect();
    let rig = rig.run().await;
    for (name, width, steps) in cases {
        rig.say(&format!("/draw a --height 64 --model {name}"))
            .await
            .link();
        assert_eq!(
            (rig.comfy.input("width"), rig.comfy.input("steps")),
            (json!(width), json!(steps)),
            "{name}"
        );
    }
    rig.chat(&[with_image("edit it", &data_url(&paint(8, 8, 0)))])
        .await
        .link();
    assert_has(rig.upstream.last().last().1, &["workflow sdxl-edit"]);
}
