//! `drawthru draw`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use indicatif::{ProgressBar, ProgressStyle};

use super::running::Running;
use crate::{
    chat::command::parse_draw,
    comfy,
    config::Config,
    draw::{Order, Progress},
    files,
    pictures::{Format, Picture, preview},
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to draw. Inside its quotes it may have the options of /draw, such as --size 832x1216
    #[arg(required = true)]
    text: Vec<String>,
    /// The file to write: .png, .jpg or .webp [default: a new picture-N.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The workflow to use
    #[arg(long, value_name = "NAME")]
    workflow: Option<String>,
    /// The picture's size
    #[arg(long, value_name = "WxH")]
    size: Option<String>,
    /// The seed of an earlier picture, to draw it again
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
}

pub(super) async fn run(config: Config, args: Args) -> anyhow::Result<ExitCode> {
    let options = [("workflow", args.workflow), ("size", args.size), ("seed", args.seed.map(|seed| seed.to_string()))];
    let options = options.into_iter().filter_map(|(name, value)| Some(format!("--{name} \"{}\"", value?)));
    let text = args.text.into_iter().chain(options).collect::<Vec<_>>().join(" ");
    let arguments = parse_draw(&text).map_err(|why| anyhow!(why))?;
    if let Some(output) = &args.output {
        ensure!(
            format_of(output).is_some() && !output.is_dir(),
            "{} must be a file that ends in .png, .jpg or .webp",
            output.display()
        );
    }
    // Before the drawing, so that none is made only to be lost.
    let folder = args.output.as_deref().and_then(Path::parent).unwrap_or(Path::new(""));
    files::probe(folder).with_context(|| format!("cannot write in {}", Path::new(".").join(folder).display()))?;

    let bar = ProgressBar::new_spinner().with_message("Drawing");
    bar.enable_steady_tick(Duration::from_millis(120));
    let mut signal = super::signals()?;
    let interrupted = async move {
        signal().await;
        Err(anyhow!("cancelled"))
    };
    // On a shared GPU only the serving process knows whose answers are running, so it must do the drawing.
    let proxy = if config.gpu.share { Running::find(&config).await.ok() } else { None };
    let (drawn, studio) = if let Some(proxy) = proxy {
        (tokio::select! { drawn = proxy.draw(&text) => drawn, cancelled = interrupted => cancelled }, None)
    } else {
        let studio = super::open(config).await?;
        studio.gpu.start();
        let steps = ProgressStyle::with_template("{spinner} Drawing {bar:30} {pos}/{len} {elapsed}")?;
        let drawing =
            studio.draw(Order { arguments, typed: true, ..Order::default() }).finish(|progress| match progress {
                Progress::Job(comfy::Progress::Step(step, of)) => {
                    bar.set_style(steps.clone());
                    bar.set_length(of);
                    bar.set_position(step);
                }
                other => bar.set_message(other.to_string()),
            });
        let drawn = async {
            Ok(drawing.await?)
                .map(|done| (done.settings(), done.pictures.into_iter().map(|(_, picture)| picture).collect()))
        };
        (tokio::select! { drawn = drawn => drawn, cancelled = interrupted => cancelled }, Some(studio))
    };
    bar.finish_and_clear();
    let written = drawn
        .and_then(|(settings, pictures)| write(&pictures, args.output.as_deref()).map(|()| eprintln!("{settings}")));
    if let Some(studio) = studio {
        studio.close().await;
    }
    written.map(|()| ExitCode::SUCCESS)
}

fn format_of(path: &Path) -> Option<Format> {
    Format::named(path.extension()?.to_str()?)
}

/// Only the file that was named is ever replaced.
fn write(pictures: &[Picture], output: Option<&Path>) -> anyhow::Result<()> {
    for (place, picture) in pictures.iter().enumerate() {
        let picture = preview::convert(picture, output.and_then(format_of).unwrap_or(picture.format))?;
        let stem = output.map_or("picture".into(), |output| output.with_extension(""));
        let numbered =
            |number: u32| PathBuf::from(format!("{}-{number}.{}", stem.display(), picture.format.extension()));
        let path = output
            .filter(|_| place == 0)
            .map(Path::to_owned)
            .or_else(|| (1..u32::MAX).map(numbered).find(|path| !path.exists()))
            .unwrap_or_default();
        files::write_whole(&path, &picture.bytes, files::Readers::All)
            .with_context(|| format!("cannot write {}", path.display()))?;
        println!("{}", path.display());
    }
    Ok(())
}
