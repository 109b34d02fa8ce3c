//! `drawthru draw`.

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, anyhow, ensure};
use clap::{Arg, ArgAction, ArgGroup, ArgMatches, Command};
use indicatif::{ProgressBar, ProgressStyle};

use super::running::Running;
use crate::{
    app::App,
    chat::command,
    comfy,
    config::Config,
    draw::{Commission, Order, Progress, Source, Writer},
    files,
    pictures::{self, Format, Picture, preview},
    wording::options,
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// What to draw
    #[arg(required_unless_present = "workflow")]
    text: Vec<String>,
    /// The file to write: .png, .jpg or .webp [default: a new picture-N.png]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// A picture to start from. Repeat it for several
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Repaints only what is transparent or white in this picture
    #[arg(long, value_name = "FILE", requires = "image")]
    mask: Option<PathBuf>,
    #[command(flatten)]
    options: Options,
}

/// The options that `/draw` has too, each with its value as it was typed.
struct Options(Vec<(String, String)>);

const OPTIONS: &str = "options";

/// A flag that becomes one of [`Options`].
pub(super) fn option(name: impl Into<clap::builder::Str>) -> Arg {
    let name = name.into();
    let flag = Arg::new(name.clone()).long(name).action(ArgAction::Append);
    flag.allow_negative_numbers(true)
        .group(OPTIONS)
        .help_heading("As for /draw")
}

impl clap::Args for Options {
    fn augment_args(parser: Command) -> Command {
        let flags = options::SHARED
            .iter()
            .map(|help| option(help.name).value_name(help.value).help(help.text));
        let parser = parser
            .group(ArgGroup::new(OPTIONS).multiple(true))
            .args(flags);
        parser
            .after_help("A parameter of a workflow's own is an option too, such as --strength 0.5.")
    }

    fn augment_args_for_update(parser: Command) -> Command {
        Self::augment_args(parser)
    }
}

impl clap::FromArgMatches for Options {
    fn from_arg_matches(given: &ArgMatches) -> Result<Self, clap::Error> {
        let mut names: Vec<&str> = given
            .get_many::<clap::Id>(OPTIONS)
            .into_iter()
            .flatten()
            .map(clap::Id::as_str)
            .collect();
        names.sort_unstable();
        names.dedup();
        let values = |name: &str| {
            given
                .get_many::<String>(name)
                .into_iter()
                .flatten()
                .cloned()
                .collect::<Vec<_>>()
        };
        Ok(Self(
            names
                .into_iter()
                .flat_map(|name| {
                    values(name)
                        .into_iter()
                        .map(|value| (name.to_lowercase(), value))
                })
                .collect(),
        ))
    }

    fn update_from_arg_matches(&mut self, given: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(given).map(|options| *self = options)
    }
}

/// The result of a drawing, whichever process has made it.
pub(super) struct Drawn {
    pub pictures: Vec<Picture>,
    /// What was used, and any warnings.
    pub lines: Vec<String>,
}

fn read_picture(path: &Path) -> anyhow::Result<Picture> {
    let read = || {
        Ok::<_, anyhow::Error>(Picture::from_file(
            files::read(path, pictures::MAX_BYTES)?.into(),
        )?)
    };
    read().map_err(|why| anyhow!("{}: {why}", path.display()))
}

pub(super) async fn run(config: Config, args: Args) -> anyhow::Result<ExitCode> {
    let options = args
        .options
        .0
        .iter()
        .map(|(name, value)| (name.clone(), value.as_str()));
    let text = args.text.join(" ");
    let arguments = command::arguments(&text, options).map_err(|why| anyhow!(why))?;
    let source = |path: &PathBuf| Ok(Source::new(path.display().to_string(), read_picture(path)?));
    let commission = Commission {
        order: Order::read(&arguments, Writer::Person)?,
        sources: args
            .image
            .iter()
            .map(source)
            .collect::<anyhow::Result<_>>()?,
        mask: args.mask.as_deref().map(read_picture).transpose()?,
        ..Commission::default()
    };
    ensure!(
        commission.order.pictures.is_empty(),
        "a picture to start from is given with --image FILE"
    );
    check_output(args.output.as_deref())?;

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
    let mut app = None;
    let drawn = if let Some(proxy) = proxy {
        tokio::select! { drawn = proxy.draw(&arguments, &commission) => drawn, cancelled = interrupted => cancelled }
    } else {
        let app = app.insert(super::open(config).await?);
        tokio::select! { drawn = draw_here(app, commission, &bar) => drawn, cancelled = interrupted => cancelled }
    };
    bar.finish_and_clear();
    let written = drawn.and_then(|drawn| {
        write(&drawn.pictures, args.output.as_deref())
            .map(|()| eprintln!("{}", drawn.lines.join("\n")))
    });
    if let Some(app) = app {
        app.close().await;
    }
    written.map(|()| ExitCode::SUCCESS)
}

/// This comes before the drawing, so that none is made only to be lost.
fn check_output(output: Option<&Path>) -> anyhow::Result<()> {
    if let Some(output) = output {
        ensure!(
            format_of(output).is_some() && !output.is_dir(),
            "{} must be a file that ends in .png, .jpg or .webp",
            output.display()
        );
    }
    let folder = output.and_then(Path::parent).unwrap_or(Path::new(""));
    files::probe(folder)
        .with_context(|| format!("cannot write in {}", Path::new(".").join(folder).display()))
}

async fn draw_here(app: &App, commission: Commission, bar: &ProgressBar) -> anyhow::Result<Drawn> {
    app.gpu.start();
    let steps = ProgressStyle::with_template("{spinner} Drawing {bar:30} {pos}/{len} {elapsed}")?;
    let show = |progress| match progress {
        Progress::Job(comfy::Progress::Step(step, of)) => {
            bar.set_style(steps.clone());
            bar.set_length(of);
            bar.set_position(step);
        }
        other => bar.set_message(other.to_string()),
    };
    let finished = app.studio.draw(commission).finish(show).await?;
    Ok(Drawn {
        lines: [finished.summary()]
            .into_iter()
            .chain(finished.warnings())
            .collect(),
        pictures: finished
            .pictures
            .into_iter()
            .map(|(_, picture)| picture)
            .collect(),
    })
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
