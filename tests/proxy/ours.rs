//! What is offered with no workflow of the user's: ComfyUI's templates, GGUF files, and the choice of a default.

use crate::{graphs::*, prelude::*};

const NOVA: [&str; 3] = [
    "diffusion_models/New/Nova2_int8.safetensors",
    "text_encoders/nova_text_fp8.safetensors",
    "vae/nova_vae.safetensors",
];

/// A template for a model that no release knows.
fn nova(name: &str, more: &[(i64, &str, Value, &[&str])]) -> (Value, Value) {
    let own: [(i64, &str, Value, &[&str]); 6] = [
        (
            4,
            "UNETLoader",
            json!(["nova2_bf16.safetensors", "default"]),
            &[],
        ),
        (
            10,
            "CLIPLoader",
            json!(["nova_text_bf16.safetensors", "wan"]),
            &[],
        ),
        (11, "VAELoader", json!(["nova_vae.safetensors"]), &[]),
        (6, "CLIPTextEncode", json!(["a castle"]), &["clip<10"]),
        (7, "CLIPTextEncode", json!([name]), &["clip<10"]),
        (8, "VAEDecode", json!([]), &["samples<3", "vae<11"]),
    ];
    let own = own
        .into_iter()
        .filter(|node| !more.iter().any(|other| other.0 == node.0));
    let entry = json!({"name": name, "title": "Nova 2", "tags": ["Text to Image"]});
    (
        entry,
        saved(&own.chain(more.iter().cloned()).collect::<Vec<_>>()),
    )
}

#[tokio::test]
async fn an_unknown_model_gets_the_plainest_local_template_whose_files_are_there() {
    let rig = Rig::bare("")
        .with_models(&[&NOVA[..], &["checkpoints/sd_xl_base_1.0.safetensors"]].concat());
    let enhanced = nova(
        "plain",
        &[
            (20, "PrimitiveStringMultiline", json!(["a castle"]), &[]),
            (
                21,
                "CLIPLoader",
                json!(["missing_llm.safetensors", "wan"]),
                &[],
            ),
            (22, "TextGenerate", json!([]), &["clip<21", "prompt<20"]),
            (
                23,
                "ComfySwitchNode",
                json!([true]),
                &["on_false<20", "on_true<22"],
            ),
            (6, "CLIPTextEncode", json!([""]), &["clip<10", "text<23"]),
        ],
    );
    let longer = [
        (20, "ImageInvert", json!([]), &["image<8"][..]),
        (21, "ImageInvert", json!([]), &["image<20"]),
        (9, "SaveImage", json!([]), &["images<21"]),
    ];
    let (entry, file) = nova("a_service", &[]);
    rig.comfy.world().templates = vec![
        nova("a_longer_one", &longer),
        nova(
            "another_vae",
            &[(11, "VAELoader", json!(["other.safetensors"]), &[])],
        ),
        nova(
            "an_untagged_service",
            &[
                (8, "StabilityStableImageUltraNode", json!([]), &[]),
                (5, "EmptyLatentImage", json!([]), &[]),
            ],
        ),
        (and(entry, json!({"tags": ["Text to Image", "API"]})), file),
        enhanced,
    ];
    let rig = rig.run().await;
    assert_eq!(
        rig.offered().await,
        ["nova2", "sdxl", "sdxl-edit", "sdxl-inpaint"]
    );
    let asked = rig.comfy.times_asked("/templates");
    rig.say("draw a fox").await.link();
    assert_has(
        rig.last_graph(),
        &[
            "New/Nova2_int8",
            "nova_text_fp8",
            "a fox",
            "\"plain\"",
            "PreviewImage",
        ],
    );
    assert_lacks(rig.last_graph(), &["Save", "TextGenerate"]);
    rig.comfy
        .world()
        .models
        .push("loras/new.safetensors".into());
    rig.say("/draw a fox <lora:new>").await.link();
    assert_eq!(rig.comfy.times_asked("/templates"), asked);

    let tool = rig.upstream.last().tool("draw_picture").cloned();
    rig.comfy.world().templates.reverse();
    let rig = rig.run().await;
    rig.say("hi").await;
    assert_eq!(rig.upstream.last().tool("draw_picture").cloned(), tool);
}

#[tokio::test]
async fn templates_are_not_read_for_known_models_and_a_missing_file_is_named() {
    let rig = Rig::bare("").run().await;
    assert!(!rig.comfy.was_asked("/templates"));
    let rig = Rig::bare("").with_models(&NOVA[..2]);
    rig.comfy.world().templates = vec![nova("nova_t2i", &[])];
    let rig = rig.run().await;
    rig.say("/draw a fox").await.failed("also needs nova");
}

#[tokio::test]
async fn gguf_files_work_with_their_node_pack_and_its_absence_is_told() {
    let rig = Rig::bare("").with_models(&[
        "diffusion_models/z_image_turbo-Q5_K_S.gguf",
        "text_encoders/Qwen3-4B-mmproj-F16.gguf",
        "text_encoders/Qwen3-4B.i1-Q5_K_S.gguf",
        "vae/ae.safetensors",
        "diffusion_models/nova2-Q8_0.gguf",
        NOVA[1],
        NOVA[2],
    ]);
    rig.comfy.world().templates = vec![nova("nova_t2i", &[])];
    assert_has(
        rig.cli(&["check"]).1,
        &["GGUF files need ComfyUI-GGUF, which is not installed"],
    );
    rig.comfy.world().has_gguf = true;
    let rig = rig.run().await;
    rig.say("/draw a fox --size 64x64").await.link();
    assert_has(
        rig.last_graph(),
        &["UnetLoaderGGUF", "CLIPLoaderGGUF", "i1-Q5_K_S"],
    );
    rig.say("/draw a fox --workflow nova2").await.link();
    assert_has(
        rig.last_graph(),
        &["UnetLoaderGGUF", "nova2-Q8_0", "\"CLIPLoader\""],
    );
}

#[tokio::test]
async fn a_checkpoints_size_tells_its_family_when_its_name_does_not() {
    let cases = [
        ("waiCUTE_v80", 6_938_040_682, Some((1024, 25))),
        (
            "Juggernaut_RunDiffusionPhoto2_Lightning_4Steps",
            7_105_348_284,
            Some((1024, 6)),
        ),
        ("Illuminati", 2_580_067_000, Some((512, 20))),
        ("deliberate_full", 7_703_324_286, Some((512, 20))),
        ("sam3.1_multiplex_fp16", 1_745_546_848, None),
        ("next_years_model", 20_000_000_000_u64, None),
    ];
    for (name, size, expected) in cases {
        let rig = Rig::bare("").with_models(&[&format!("checkpoints/{name}.safetensors")]);
        rig.comfy
            .world()
            .sizes
            .insert(format!("{name}.safetensors"), size);
        let rig = rig.run().await;
        let answer = rig.say("/draw a fox --height 64").await;
        let Some((width, steps)) = expected else {
            answer.failed("no model that drawthru can use");
            continue;
        };
        assert_eq!(
            json!([rig.comfy.input("width"), rig.comfy.input("steps")]),
            json!([width, steps]),
            "{name}"
        );
        assert_has(rig.cli(&["check"]).1, &["is a guess from the file's size"]);
    }
}

#[tokio::test]
async fn a_lone_toml_changes_a_built_in_and_keeps_it_on_offer() {
    let rig = Rig::prepare("");
    rig.write(
        "workflows/SDXL.toml",
        "[defaults]\nsteps = 9\nwidth = 64\nheight = 64",
    );
    rig.write("workflows/typo.toml", "");
    let rig = rig.run().await;
    assert_eq!(
        rig.offered().await,
        ["photo", "sdxl", "sdxl-edit", "sdxl-inpaint"]
    );
    rig.say("/draw a fox --workflow sdxl").await.link();
    assert_eq!(
        json!([rig.comfy.input("steps"), rig.comfy.input("scheduler")]),
        json!([9, "karras"])
    );
    assert_has(rig.cli(&["check"]).1, &["typo.toml has no effect"]);
}

#[tokio::test]
async fn an_edit_prefers_instructions_and_never_needs_a_mask_unless_one_is_named() {
    let edit = |latent: (&str, Value), denoise: f64| {
        let source = ("src", "LoadImage", json!({"image": "{{image}}"}));
        let sampler = ("3", "KSampler", sampler(json!({"denoise": denoise})));
        basic(&[source, ("5", latent.0, latent.1), sampler])
            .to_string()
            .replace("a NaN castle", "{{prompt}}")
    };
    let encode = json!({"pixels": ["src", 0], "vae": ["4", 2]});
    let masked = edit(
        (
            "VAEEncodeForInpaint",
            and(
                encode.clone(),
                json!({"mask": ["src", 1], "grow_mask_by": 0}),
            ),
        ),
        1.0,
    );
    for (settings, order) in [
        ("", ["c-instruct", "b-repaint", "a-mask"]),
        (
            "draw.default_edit = 'B-repaint'",
            ["b-repaint", "c-instruct", "a-mask"],
        ),
    ] {
        let rig = Rig::bare(settings);
        rig.workflow("a-mask", &masked, "");
        rig.workflow("b-repaint", &edit(("VAEEncode", encode.clone()), 0.5), "");
        rig.workflow("c-instruct", &edit(("VAEEncode", encode.clone()), 1.0), "");
        let mut offered = rig.run().await.offered().await;
        offered.retain(|name| !name.starts_with("sdxl"));
        assert_eq!(offered, order);
    }
    let rig = Rig::bare("");
    rig.workflow("a-mask", &masked, "");
    assert_eq!(
        rig.run().await.offered().await,
        ["sdxl", "sdxl-edit", "sdxl-inpaint", "a-mask"]
    );
}
