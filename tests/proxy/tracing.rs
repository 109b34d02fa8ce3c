//! Where `import` puts the placeholders.

use drawthru::workflow::import::Proposal;

use crate::{graphs::*, prelude::*};

fn proposed(graph: &Value) -> Proposal {
    propose_alone(graph.to_string().as_bytes())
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
        .slots()
        .iter()
        .map(|(param, slots)| format!("{param}={}", nodes(slots)))
        .collect::<Vec<_>>()
        .join(" ")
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
        "prompt=6 width=5+s height=5+s steps=s cfg=g seed=n model=4"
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
        "prompt=6 negative=7 steps=3 cfg=3 sampler=3 scheduler=3 seed=3 model=4 image=src image2=ref"
    );
    assert_lacks(proposal.graph_text(), &["fur.png", "PreviewImage"]);
}

#[test]
fn the_prompt_goes_into_its_own_box_and_fixed_text_and_enhancers_stay() {
    let text = |value: &str| json!({"value": value});
    let proposal = proposed(&basic(&[
        (
            "system",
            "PrimitiveStringMultiline",
            text("You are an assistant that writes long and careful prompts: {idea}"),
        ),
        ("idea", "PrimitiveStringMultiline", text("a castle")),
        (
            "put",
            "StringReplace",
            json!({"string": ["system", 0], "find": "{idea}", "replace": ["idea", 0]}),
        ),
        (
            "llm",
            "TextGenerate",
            json!({"prompt": ["put", 0], "clip": ["4", 1]}),
        ),
        (
            "join",
            "StringConcatenate",
            json!({"string_a": ["llm", 0], "string_b": "as a woodcut on old paper", "delimiter": ", "}),
        ),
        ("6", "CLIPTextEncode", json!({"text": ["join", 0]})),
    ]));
    assert_has(slots(&proposal), &["prompt=idea negative=7"]);
    assert_has(
        proposal.graph_text(),
        &["You are an assistant", "woodcut", "TextGenerate"],
    );
    assert_has(
        proposal.warnings.concat(),
        &["node join keeps a string_b of its own"],
    );
}

#[test]
fn a_prompt_with_no_box_is_replaced_with_a_warning_and_an_exported_placeholder_is_restored() {
    let computed = proposed(&basic(&[
        ("dice", "RandomLine", json!({"file": 1, "line": 2})),
        ("6", "CLIPTextEncode", json!({"text": ["dice", 0]})),
    ]));
    assert_has(slots(&computed), &["prompt=6"]);
    assert_has(computed.warnings.concat(), &["computed by other nodes"]);
    let typed = proposed(&basic(&[(
        "6",
        "CLIPTextEncode",
        json!({"text": "ink, prompt, at dusk"}),
    )]));
    assert_has(typed.graph_text(), &["ink, {{prompt}}, at dusk"]);
}

#[tokio::test]
async fn the_prompt_and_the_size_reach_a_second_pass_in_proportion() {
    let proposal = proposed(&basic(&[
        (
            "big",
            "LatentUpscale",
            json!({"samples": ["3", 0], "width": 192, "height": 96, "upscale_method": "area", "crop": "center"}),
        ),
        (
            "refiner",
            "CheckpointLoaderSimple",
            json!({"ckpt_name": "refiner.safetensors"}),
        ),
        (
            "other",
            "CLIPTextEncode",
            json!({"text": "stone towers", "clip": ["refiner", 1]}),
        ),
        (
            "again",
            "KSampler",
            sampler(
                json!({"model": ["refiner", 0], "positive": ["other", 0], "latent_image": ["big", 0]}),
            ),
        ),
        (
            "decode",
            "VAEDecode",
            json!({"samples": ["again", 0], "vae": ["4", 2]}),
        ),
        (
            "last",
            "SaveImage",
            json!({"images": ["decode", 0], "filename_prefix": ["6", 0]}),
        ),
    ]));
    assert_eq!(
        slots(&proposal),
        "prompt=6+other negative=7 width=5+big height=5+big seed=3+again model=4"
    );
    assert_has(
        proposal.changes.concat(),
        &["left out node 9", "fixed file name"],
    );
    assert_has(proposal.warnings.concat(), &["several samplers"]);

    let rig = Rig::bare("").with_models(&[
        "checkpoints/sd_xl_base_1.0.safetensors",
        "checkpoints/refiner.safetensors",
    ]);
    rig.workflow("two", &proposal.graph_text(), &proposal.sidecar_text());
    let rig = rig.run().await;
    rig.say("/draw a fox --size 64x208").await.link();
    let big = &rig.last_graph()["big"]["inputs"];
    assert_eq!([&big["width"], &big["height"]], [96, 312]);
}

#[test]
fn a_size_is_followed_through_rounding_and_a_packs_chooser() {
    let round = |source: Value| json!({"expression": "a // 16 * 16", "values.a": source});
    let proposal = proposed(&basic(&[
        (
            "pick",
            "AspectChooser",
            json!({"size": "portrait 832 x 1216"}),
        ),
        ("w", "ComfyMathExpression", round(json!(["pick", 0]))),
        ("h", "ComfyMathExpression", round(json!(["pick", 1]))),
        (
            "5",
            "EmptyLatentImage",
            json!({"width": ["w", 0], "height": ["h", 0]}),
        ),
    ]));
    assert_has(slots(&proposal), &["width=w height=h"]);
    assert_has(proposal.sidecar_text(), &["width = 832\nheight = 1216"]);
}

#[test]
fn several_results_stay_several_and_an_edits_keep_what_tells_them_apart() {
    let twins = [
        ("above", "CLIPTextEncode", json!({"text": "From above."})),
        (
            "twin",
            "KSampler",
            sampler(json!({"positive": ["above", 0]})),
        ),
        ("decode", "VAEDecode", json!({"samples": ["twin", 0]})),
        ("second", "SaveImage", json!({"images": ["decode", 0]})),
        ("copy", "SaveImage", json!({"images": ["decode", 0]})),
    ];
    let proposal = proposed(&basic(&twins));
    assert_has(
        proposal.changes.concat(),
        &["2 pictures, from nodes 9, second"],
    );
    assert_lacks(proposal.graph_text(), &["From above", "castle"]);
    let source = [
        ("src", "LoadImage", json!({"image": "a.png"})),
        ("5", "VAEEncode", json!({"pixels": ["src", 0]})),
    ];
    let edit = proposed(&basic(&[&twins[..], &source].concat()));
    assert_has(
        edit.graph_text(),
        &["From above. {{prompt}}", "a NaN castle {{prompt}}"],
    );
}

#[test]
fn a_region_moves_with_the_canvas_and_a_mask_with_no_source_stays() {
    let proposal = proposed(&basic(&[
        (
            "area",
            "ConditioningSetArea",
            json!({"conditioning": ["6", 0], "width": 64, "height": 64, "x": 32, "y": 0}),
        ),
        ("stencil", "LoadImage", json!({"image": "stencil.png"})),
        (
            "masked",
            "SetLatentNoiseMask",
            json!({"samples": ["5", 0], "mask": ["stencil", 1]}),
        ),
        (
            "3",
            "KSampler",
            sampler(json!({"positive": ["area", 0], "latent_image": ["masked", 0]})),
        ),
    ]));
    let area = json!({"conditioning": ["6", 0], "width": "{{width*0.5}}", "height": "{{height}}", "x": "{{width*0.25}}", "y": 0});
    assert_eq!(proposal.graph.0["area"]["inputs"], area);
    assert_has(proposal.warnings.concat(), &["still loads \"stencil.png\""]);
}

#[test]
fn an_old_export_gains_the_boxes_that_its_nodes_have_now() {
    let old = basic(&[("5", "EmptyLatentImage", json!({"width": 128, "height": 64}))]);
    assert_eq!(
        propose(&old).unwrap().graph.input("5", "batch_size"),
        Some(&json!(1))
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
        "prompt=6 negative=7 width=5 height=5 steps=3 sampler=3 scheduler=3 seed=3 model=4"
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
        &["node box keeps a text of its own"],
    );
    assert_has(slots(&proposal), &["image=src mask=src_mask"]);
    let silly = basic(&[])
        .to_string()
        .replace("a NaN castle", "100% %prompt%, %style%");
    assert_has(
        propose_alone(silly.as_bytes()).err().unwrap(),
        &["node 6", "%style%"],
    );
}

#[test]
fn the_nodes_of_other_apis_become_plain_ones_and_a_dropped_pass_is_told_of() {
    let proposal = proposed(&basic(&[
        ("src", "ETN_LoadImageBase64", json!({"image": "iVBOR"})),
        ("5", "VAEEncode", json!({"pixels": ["src", 0]})),
        (
            "3",
            "PackSampler",
            json!({"positive": ["6", 0], "samples": ["5", 0], "steps": 4}),
        ),
        ("9", "ETN_SendImageWebSocket", json!({"images": ["8", 0]})),
    ]));
    assert_has(slots(&proposal), &["prompt=6", "image=src"]);
    assert_eq!(
        [proposal.graph.class("src"), proposal.graph.class("9")],
        ["LoadImage", "PreviewImage"]
    );
    let proposal = proposed(&basic(&[
        (
            "again",
            "KSampler",
            sampler(json!({"latent_image": ["3", 0]})),
        ),
        ("peek", "PreviewImage", json!({"images": ["again", 0]})),
    ]));
    assert_has(proposal.warnings.concat(), &["node again was left out"]);
}

#[test]
fn a_node_that_names_files_is_an_output_whatever_it_is_called() {
    let inputs = json!({"images": ["8", 0], "filename_prefix": "ComfyUI"});
    let proposal = proposed(&basic(&[("9", "end_workflow", inputs)]));
    assert_has(slots(&proposal), &["prompt=6"]);
}

#[test]
fn of_two_joined_encoders_the_one_with_only_a_style_stays() {
    let proposal = proposed(&basic(&[
        (
            "style",
            "CLIPTextEncode",
            json!({"text": "masterpiece, best quality, watercolour style"}),
        ),
        (
            "both",
            "ConditioningConcat",
            json!({"conditioning_to": ["6", 0], "conditioning_from": ["style", 0]}),
        ),
        ("3", "KSampler", sampler(json!({"positive": ["both", 0]}))),
    ]));
    assert_has(slots(&proposal), &["prompt=6 "]);
}

#[test]
fn an_editor_files_id_is_the_same_as_a_whole_number_a_float_or_a_text() {
    let expected = propose(&saved(&[])).unwrap().graph;
    let spellings: [fn(&Value) -> Value; 2] = [|id| json!(id.as_f64()), |id| json!(id.to_string())];
    for respell in spellings {
        let mut in_nodes = saved(&[]);
        for node in in_nodes["nodes"].as_array_mut().unwrap() {
            node["id"] = respell(&node["id"]);
            for socket in node["inputs"].as_array_mut().unwrap() {
                socket["link"] = respell(&socket["link"]);
            }
        }
        assert_eq!(propose(&in_nodes).unwrap().graph, expected);

        let mut in_links = saved(&[]);
        for link in in_links["links"].as_array_mut().unwrap() {
            // The link's own id, its origin's and its target's.
            for place in [0, 1, 3] {
                link[place] = respell(&link[place]);
            }
        }
        assert_eq!(propose(&in_links).unwrap().graph, expected);
    }
}

#[test]
fn the_mask_of_a_base64_loader_gets_a_loader_of_files() {
    let proposal = proposed(&basic(&[
        ("src", "ETN_LoadImageBase64", json!({"image": "iVBOR"})),
        (
            "5",
            "VAEEncodeForInpaint",
            json!({"pixels": ["src", 0], "mask": ["src", 1]}),
        ),
    ]));
    let graph: Value = serde_json::from_str(&proposal.graph_text()).unwrap();
    assert_eq!(graph["src_mask"]["class_type"], "LoadImage");
    assert_eq!(graph["src_mask"]["inputs"]["image"], "{{mask}}");
}
