//! Settings and subcommands.

use std::fs;

use crate::{prelude::*, support::process};

#[test]
fn a_bad_setting_stops_the_start_with_file_line_and_key() {
    let cases = [
        (
            "\n[comfyui]\nurll = 'x'",
            "line 3: comfyui.urll: unknown field",
        ),
        ("[gpu]\n\nwait = 300", "line 3: gpu.wait: expected a time"),
        ("[draw]\nmax_pictures = 0", "line 2: draw.max_pictures"),
        (
            "[draw]\ndefault = 'foto'",
            "line 2: draw.default: there is no workflow \"foto\"",
        ),
        (
            "pictures.max_size = '20'",
            "line 1: pictures.max_size: expected a size",
        ),
        ("[upstream]\napi_key = sk-SECRET", "line 2: api_key"),
        (
            "upstream.api_key = 123456",
            "line 1: upstream.api_key: a key must be in quotes",
        ),
        (
            "public_url = 'ftp://x'",
            "line 1: public_url: the URL must begin",
        ),
        (
            "allowed_origins = ['chat.example']",
            "line 1: allowed_origins",
        ),
    ];
    for (settings, message) in cases {
        let (started, said) = Rig::bare(settings).cli(&[]);
        assert_has(&said, &[&format!("drawthru.toml, {message}")]);
        assert!(!started && !said.contains("SECRET") && !said.contains("123456"));
    }
}

#[test]
fn a_windows_path_in_double_quotes_is_never_misread() {
    for path in [r"C:\Users\me\pictures", r"D:\temp\new"] {
        let (started, said) = Rig::bare(&format!("pictures.dir = \"{path}\"")).cli(&[]);
        assert!(!started);
        assert_has(said, &["line 1: pictures.dir", "in single quotes"]);
    }
}

#[test]
fn a_bad_flag_or_variable_is_named() {
    let rig = Rig::bare("");
    let cases: [(&[&str], &str); 4] = [
        (&["--config", "nowhere.toml"], "nowhere.toml: No such file"),
        (
            &["--listen", "8190"],
            "--listen: listen: expected an address",
        ),
        (
            &["--listen", "0.0.0.0:0"],
            "set api_keys, or allow_anonymous",
        ),
        (
            &["--listen", "127.0.0.1:1", "--upstream", "localhost:1"],
            "drawthru itself listens on",
        ),
    ];
    for (flags, message) in cases {
        let (started, said) = rig.cli(flags);
        assert!(!started && said.contains(message), "{said}");
    }
    for (name, value) in [
        ("DRAWTHRU_GPU__SHARE", "perhaps"),
        ("DRAWTHRU_UPSTREAM_URL", "x"),
    ] {
        assert_has(outcome(rig.command(BINARY).env(name, value)).1, &[name]);
    }
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file_and_paths_start_from_the_file() {
    let rig = Rig::prepare("");
    let file = rig.write(
        "other/my.toml",
        "listen = '127.0.0.1:1'\nupstream.api_key = 'file'\ndraw.workflows = '../workflows'\npictures.dir = 'kept'",
    );
    let mut command = rig.command(BINARY);
    command.envs([
        ("DRAWTHRU_UPSTREAM__URL", "127.0.0.1:1"),
        ("DRAWTHRU_UPSTREAM__API_KEY", "007"),
        ("DRAWTHRU_API_KEYS", "1, 2"),
    ]);
    command.envs([
        ("DRAWTHRU_DRAW__REPLY_AFTER", "false"),
        ("DRAWTHRU_DRAW__MAX_PICTURES", "2"),
        ("DRAWTHRU_PORT", "tcp://x"),
    ]);
    command.args(["--config", &file, "--upstream", &rig.upstream.server.url]);
    let rig = rig.run_as(&mut command).await;
    answer_to(
        rig.post(CHAT, &whole(&[user("draw a fox")]))
            .bearer_auth("2"),
    )
    .await
    .link();
    let [only] = &rig.upstream.take()[..] else {
        panic!()
    };
    assert!(
        only.headers["authorization"] == "Bearer 007"
            && rig.path("other/kept").read_dir().unwrap().count() >= 2
    );
}

#[test]
fn every_shipped_config_loads() {
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/config"))
        .unwrap()
        .flatten()
    {
        let text = fs::read_to_string(file.path()).unwrap();
        let examples = text.lines().map(|line| {
            line.strip_prefix("# ")
                .filter(|rest| rest.contains(" = "))
                .unwrap_or(line)
        });
        for text in [&text, &examples.collect::<Vec<_>>().join("\n")] {
            drawthru::files::from_toml::<drawthru::config::Config>(text)
                .map(drop)
                .unwrap();
        }
    }
}

#[test]
fn init_writes_the_flags_into_a_commented_config_and_overwrites_nothing() {
    let rig = Rig::bare("mine");
    assert!(
        !rig.cli(&["init"]).0 && fs::read_to_string(rig.path("drawthru.toml")).unwrap() == "mine"
    );
    fs::remove_dir_all(rig.path("")).unwrap();
    assert!(
        rig.cli(&[
            "init",
            "--upstream",
            &rig.upstream.server.url,
            "--comfyui",
            &rig.comfy.server.url
        ])
        .0
    );
    assert_has(
        fs::read_to_string(rig.path("drawthru.toml")).unwrap(),
        &[&format!(
            "url = \"{}\"  # the base URL",
            rig.upstream.server.url
        )],
    );
    let (sound, said) = outcome(process::command(BINARY, rig.home.path()).arg("check"));
    assert!(sound && said.contains("workflow sdxl"), "{said}");
}

#[test]
fn check_gives_a_remedy_for_each_fault_and_touches_no_gpu() {
    let rig = Rig::prepare("gpu.share = true\nreview.enabled = true");
    rig.upstream.setup().kind = Kind::LlamaSwap;
    rig.card.lock().unwrap().models.push("m".into());
    let (sound, said) = rig.cli(&["check"]);
    assert!(
        sound && rig.card.lock().unwrap().unloads == 0 && !rig.comfy.was_asked("/free"),
        "{said}"
    );
    assert_has(said, &["unloads through llama-swap", "two model loads"]);

    rig.upstream.setup().kind = Kind::Plain;
    rig.workflow(
        "odd",
        &CHECKPOINT
            .replace("{{model}}", "gone.safetensors")
            .replace("VAEDecode", "FancyDecode"),
        "",
    );
    fs::remove_dir(rig.path("pictures")).unwrap();
    rig.write("pictures", "a file");
    let (sound, said) = rig.cli(&["check"]);
    assert!(!sound);
    assert_has(
        said,
        &[
            "\"gone.safetensors\"; install it",
            "no FancyDecode; update",
            "set pictures.dir",
            "set gpu.unload_url",
            "Faults to fix: 4.",
        ],
    );

    rig.upstream.server.kill();
    rig.comfy.kill();
    rig.write(
        "drawthru.toml",
        format!(
            "[gpu]\nshare = true\nunload_url = '{}/sleep'",
            rig.upstream.server.url
        ),
    );
    assert_has(
        rig.cli(&["check"]).1,
        &[
            "correct --upstream or upstream.url",
            "correct comfyui.url",
            "correct gpu.unload_url",
        ],
    );
}

#[test]
fn draw_writes_a_file_and_replaces_none_unasked() {
    let rig = Rig::prepare("");
    let size = |name| image::image_dimensions(rig.home.path().join(name)).unwrap();
    assert!(
        rig.cli(&["draw", "a fox"]).0
            && rig.cli(&["draw", "a", "fox", "--size", "128x64"]).0
            && rig
                .cli(&["draw", "a fox --size 64x128", "-o", "out/a.JPG"])
                .0
    );
    assert_eq!(
        ["picture-1.png", "picture-2.png", "out/a.JPG"].map(size),
        [(64, 64), (128, 64), (64, 128)]
    );
    rig.comfy.next_job(Fate::Raises("E", "bad latent"));
    for (arguments, why) in [
        (&["draw", "a", "-o", "a.txt"][..], ".png"),
        (&["draw", "a"], "bad latent"),
    ] {
        let (drawn, said) = rig.cli(arguments);
        assert!(!drawn && said.contains(why), "{said}");
    }
}

#[tokio::test]
async fn health_says_whether_drawthru_is_serving() {
    let rig = Rig::start("api_keys = ['k']").await;
    assert!(
        rig.cli(&[
            "health",
            "--listen",
            rig.url("").trim_start_matches("http://")
        ])
        .0
    );
    assert!(
        !rig.cli(&[
            "health",
            "--listen",
            rig.comfy.server.url.trim_start_matches("http://"),
            "--comfyui",
            "127.0.0.1:1"
        ])
        .0
    );
}
