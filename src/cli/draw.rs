//! `drawthru draw`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use clap::{Arg, ArgMatches, Command};
use indicatif::{ProgressBar, ProgressStyle};

use super::running::Running;
use crate::{
    chat::command::{self, parse_draw},
    comfy,
    config::Config,
    draw::{Order, Progress, Writer},
    files,
    pictures::{Format, Picture, preview},
    wording,
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to draw
    #[arg(required = true)]
    text: Vec<String>,
    /// The file to write: .png, .jpg or .webp [default: a new picture-N.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// A flag for each option of `/draw`, kept as it would be typed there.
struct Options(Vec<String>);

impl clap::Args for Options {
    fn augment_args(parser: Command) -> Command {
        let flag = |name| {
            Arg::new(name)
                .long(name)
                .allow_negative_numbers(true)
                .help_heading("As for /draw")
        };
        parser.args(command::options().map(flag))
    }

    fn augment_args_for_update(parser: Command) -> Command {
        Self::augment_args(parser)
    }
}

impl clap::FromArgMatches for Options {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(
            command::options()
                .filter_map(|name| Some(format!("--{name} \"{}\"", given.get_one::<String>(name)?)))
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(given).map(|options| *self = options)
    }
}

pub(super) async fn run(config: Config, args: Args) -> anyhow::Result<ExitCode> {
    let text = args
        .text
        .into_iter()
        .chain(args.options.0)
        .collect::<Vec<_>>()
        .join(" ");
    let arguments = parse_draw(&text).map_err(|why| anyhow!(why))?;
    if let Some(output) = &args.output {
        ensure!(
            format_of(output).is_some() && !output.is_dir(),
            "{} must be a file that ends in .png, .jpg or .webp",
            output.display()
        );
    }
    // Before the drawing, so that none is made only to be lost.
    let folder = args
        .output
        .as_deref()
        .and_then(Path::parent)
        .unwrap_or(Path::new(""));
    files::probe(folder)
        .with_context(|| format!("cannot write in {}", Path::new(".").join(folder).display()))?;

    let bar = ProgressBar::new_spinner().with_message("Drawing");
    bar.enable_steady_tick(Duration::from_millis(120));
    let mut signal = super::signals()?;
    let interrupted = async move {
        signal().await;
        Err(anyhow!("cancelled"))
    };
    // On a shared GPU only the serving process knows whose answers are running, so it must do the drawing.
    let proxy = if config.gpu.share {
        Running::find(&config).await.ok()
    } else {
        None
    };
    let (drawn, app) = if let Some(proxy) = proxy {
        (
            tokio::select! { drawn = proxy.draw(&text) => drawn, cancelled = interrupted => cancelled },
            None,
        )
    } else {
        let app = super::open(config).await?;
        app.gpu.start();
        let steps =
            ProgressStyle::with_template("{spinner} Drawing {bar:30} {pos}/{len} {elapsed}")?;
        let drawing = app
            .studio
            .draw(Order {
                arguments,
                writer: Writer::Person,
                ..Order::default()
            })
            .finish(|progress| match progress {
                Progress::Job(comfy::Progress::Step(step, of)) => {
                    bar.set_style(steps.clone());
                    bar.set_length(of);
                    bar.set_position(step);
                }
                other => bar.set_message(other.to_string()),
            });
        let drawn = async {
            let done = drawing.await?;
            let lines = [done.settings()]
                .into_iter()
                .chain(done.lost.iter().map(|why| wording::user::output_lost(why)));
            Ok((
                lines.collect::<Vec<_>>().join("\n"),
                done.pictures
                    .into_iter()
                    .map(|(_, picture)| picture)
                    .collect(),
            ))
        };
        (
            tokio::select! { drawn = drawn => drawn, cancelled = interrupted => cancelled },
            Some(app),
        )
    };
    bar.finish_and_clear();
    let written = drawn.and_then(|(settings, pictures)| {
        write(&pictures, args.output.as_deref()).map(|()| eprintln!("{settings}"))
    });
    if let Some(app) = app {
        app.close().await;
    }
    written.map(|()| ExitCode::SUCCESS)
}

fn format_of(path: &Path) -> Option<Format> {
    Format::named(path.extension()?.to_str()?)
}

/// Only the file that was named is ever replaced.
fn write(pictures: &[Picture], output: Option<&Path>) -> anyhow::Result<()> {
    for (place, picture) in pictures.iter().enumerate() {
        let picture = preview::convert(
            picture,
            output.and_then(format_of).unwrap_or(picture.format),
        )?;
        let stem = output.map_or("picture".into(), |output| output.with_extension(""));
        let numbered = |number: u32| {
            PathBuf::from(format!(
                "{}-{number}.{}",
                stem.display(),
                picture.format.extension()
            ))
        };
        let path = match output {
            Some(named) if place == 0 => named.to_owned(),
            _ => (1..u32::MAX)
                .map(numbered)
                .find(|path| !path.exists())
                .unwrap_or_default(),
        };
        files::write_whole(&path, &picture.bytes, files::Readers::All)
            .with_context(|| format!("cannot write {}", path.display()))?;
        println!("{}", path.display());
    }
    Ok(())
}
