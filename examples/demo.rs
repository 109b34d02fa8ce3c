//! drawthru between two stand-ins, to see the flow or to try a frontend with no GPU and no model.

#[path = "../tests/support/mod.rs"]
mod support;

use std::{process::ExitCode, time::Duration};

use clap::Parser;
use support::{SharedCard, comfy::Comfy, model, upstream::Upstream};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "127.0.0.1:8190")]
    listen: String,
}

fn main() -> anyhow::Result<ExitCode> {
    let Args { listen } = Args::parse();
    let card = SharedCard::default();
    let upstream = Upstream::start(card.clone());
    let comfy = Comfy::start(card);
    upstream.script(|request| model::obliging(request).paced(Duration::from_millis(40)));
    upstream.setup().forgets = true;
    comfy.world().forgets = true;
    comfy.world().step_time = Duration::from_millis(100);
    // A config of its own keeps the user's settings and pictures out of it.
    let folder = tempfile::tempdir()?;
    let config = folder.path().join("drawthru.toml");
    std::fs::write(&config, "pictures.dir = 'pictures'")?;

    println!("drawthru is real here; the model and ComfyUI are both stand-ins.");
    println!(
        "The model calls the tool when a message begins with \"draw\" or \"edit\", and every picture is a gradient.\n"
    );
    println!("Base URL: http://{listen}/v1\n");
    let body = r#"{"model":"stand-in","messages":[{"role":"user","content":"draw a fox"}]}"#;
    println!(
        "curl http://{listen}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n"
    );
    let flags = [
        "drawthru",
        "--listen",
        &listen,
        "--upstream",
        &upstream.server.url,
        "--comfyui",
        &comfy.server.url,
        "--config",
        &config.to_string_lossy(),
    ];
    drawthru::cli::Cli::parse_from(flags).run()
}
