//! The command `drawthru import`.

use crate::{graphs::*, prelude::*, support::comfy::with_text};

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
        ("1", "EmptyImage", json!({})),
        ("2", "SaveImage", json!({"images": ["1", 0]})),
    ]);
    let cases = [
        (
            br#"{"id": "x", "nodes": [], "links": []}"#.to_vec(),
            "while ComfyUI is running",
        ),
        (no_prompt.to_string().into(), "type {{prompt}} into"),
        (paint(8, 8, 0).to_vec(), "output folder"),
        (
            basic(&[("9", "Note", json!({}))]).to_string().into(),
            "add a Save Image",
        ),
    ];
    for (file, remedy) in cases {
        assert_has(propose_alone(&file).err().unwrap(), &[remedy]);
    }
}

#[tokio::test]
async fn an_editor_file_a_png_with_only_that_a_folder_and_the_last_job_import() {
    let rig = Rig::bare("");
    let file = saved(&[]).to_string();
    rig.write("in/one.JSON", format!("\u{feff}{file}"));
    rig.write("in/two.png", with_text(paint(8, 8, 0), "workflow", &file));
    rig.write("in/broken.json", "{");
    let (imported, said) = rig.cli(&["import", rig.path("in").to_str().unwrap(), "--yes"]);
    assert!(!imported);
    assert_has(
        said,
        &[
            "broken.json: not valid JSON",
            "1 of 3 files were not imported",
        ],
    );

    assert_has(
        rig.cli(&["import", "--last", "--yes"]).1,
        &["run the workflow there first"],
    );
    rig.comfy.world().page_job = Some(basic(&[]));
    assert!(rig.cli(&["import", "--last", "--yes"]).0);

    let rig = rig.run().await;
    for name in ["one", "two", "last"] {
        rig.say(&format!("/draw a {name} --workflow {name}"))
            .await
            .link();
        assert_has(
            rig.last_graph(),
            &[&format!("a {name}"), "heun", "sd_xl_base"],
        );
    }
}

#[test]
fn with_comfyui_down_an_editor_file_says_so_and_an_export_still_imports() {
    let rig = Rig::bare("");
    rig.comfy.kill();
    let (imported, said) = rig.cli(&[
        "import",
        &rig.write("a.json", saved(&[]).to_string()),
        "--yes",
    ]);
    assert!(!imported);
    assert_has(said, &["editor format", "ComfyUI cannot be reached"]);
    assert!(
        rig.cli(&[
            "import",
            &rig.write("b.json", basic(&[]).to_string()),
            "--yes"
        ])
        .0
    );
}

#[test]
fn trigger_words_stay_whether_a_loras_name_or_its_metadata_has_them() {
    let rig = Rig::bare("").with_models(&["loras/a.safetensors", "loras/b.safetensors"]);
    let tags = json!({"10_x": {"ohwx": 9, "castle": 4}}).to_string();
    rig.comfy.world().metadata = [
        (
            "a.safetensors".into(),
            json!({"modelspec.trigger_phrase": "tok man, unused"}),
        ),
        ("b.safetensors".into(), json!({"ss_tag_frequency": tags})),
    ]
    .into();
    let lora = |name: &str, source: &str| json!({"lora_name": name, "strength_model": 1, "model": [source, 0]});
    let text = "(Tok Man, ohwx:1.2) ink at a castle in InkWash style, embedding:fine";
    let export = basic(&[
        ("a", "LoraLoaderModelOnly", lora("a.safetensors", "4")),
        ("b", "LoraLoaderModelOnly", lora("b.safetensors", "a")),
        (
            "c",
            "LoraLoaderModelOnly",
            lora("styles/inkWash_v2-SDXL.safetensors", "b"),
        ),
        (
            "6",
            "CLIPTextEncode",
            json!({"text": text, "clip": ["4", 1]}),
        ),
        ("3", "KSampler", sampler(json!({"model": ["c", 0]}))),
    ]);
    assert!(
        rig.cli(&["import", &rig.write("w.json", export.to_string()), "--yes"])
            .0
    );
    let written = std::fs::read_to_string(rig.path("workflows/w.json")).unwrap();
    assert_has(
        written,
        &["\"Tok Man, ohwx, InkWash style, embedding:fine, {{prompt}}\""],
    );
}
