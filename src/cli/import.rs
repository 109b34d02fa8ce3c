//! `drawthru import`.

use std::{
    io::{IsTerminal, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, anyhow, bail, ensure};
use console::style;
use serde_json::Value;
use tokio_util::task::TaskTracker;

use crate::{
    comfy::Comfy,
    config::Config,
    files, pictures,
    wording::shorten,
    workflow::{
        Installed, folder,
        import::{self, Context, Proposal},
    },
};

#[derive(clap::Args)]
pub(super) struct Args {
    /// A workflow or an API export of ComfyUI's, a PNG that it saved, a SillyTavern workflow, or a folder of these
    #[arg(required_unless_present = "last")]
    file: Option<PathBuf>,
    /// Take the last job that was run from ComfyUI's page. This works with every node pack
    #[arg(long, conflicts_with = "file")]
    last: bool,
    /// What to call the workflow [default: the file's name, or "last"]
    #[arg(long)]
    name: Option<String>,
    /// Leave this picture as a fixed reference: its loader's id, or its file's name. Repeat it for several
    #[arg(long, value_name = "NODE")]
    keep_picture: Vec<String>,
    /// Write it without asking. A workflow of the same name is never replaced this way
    #[arg(long, short)]
    yes: bool,
}

struct Importer<'a> {
    config: &'a Config,
    args: &'a Args,
    comfy: Comfy,
    /// Or why ComfyUI could not be asked. An API graph can do without.
    installed: anyhow::Result<Installed>,
}

pub(super) async fn run(config: &Config, args: &Args) -> anyhow::Result<ExitCode> {
    let comfy = Comfy::new(&config.comfyui, TaskTracker::new())?;
    let installed = if comfy.may_be_asked().await {
        comfy.classes().await.map_err(Into::into)
    } else {
        Err(anyhow!(
            "llama-swap has not started ComfyUI; open ComfyUI's page first"
        ))
    };
    let importer = Importer {
        config,
        args,
        comfy,
        installed,
    };
    match &args.file {
        None => importer.last_job().await?,
        Some(folder) if folder.is_dir() => importer.folder(folder).await?,
        Some(file) => importer.file(file).await?,
    }
    println!("\"drawthru check\" tests the workflows against ComfyUI.");
    Ok(ExitCode::SUCCESS)
}

impl Importer<'_> {
    async fn last_job(&self) -> anyhow::Result<()> {
        if let Err(why) = &self.installed {
            bail!("{why}");
        }
        let job = self.comfy.last_page_job().await?;
        let job = job.context("no job has been run from ComfyUI's page since ComfyUI was started; run the workflow there first")?;
        let proposal = self.propose(&job).await.context("the last job")?;
        self.write("last", &proposal)
    }

    /// One file that fails does not stop the others.
    async fn folder(&self, folder: &Path) -> anyhow::Result<()> {
        ensure!(
            self.args.name.is_none(),
            "--name cannot be used with a folder"
        );
        let mut found = folder::list(folder, "png")?;
        // A picture beside a workflow of the same name is its sample.
        found.extend(folder::list(folder, "json")?);
        ensure!(
            !found.is_empty(),
            "there is no .json or .png file in {}",
            folder.display()
        );
        let mut failures = 0;
        for file in found.values() {
            println!("{}", style(file.path.display()).bold());
            if let Err(why) = self.file(&file.path).await {
                println!("  {}  {why:#}", style("skipped").red());
                failures += 1;
            }
            println!();
        }
        ensure!(
            failures == 0,
            "{failures} of {} files were not imported",
            found.len()
        );
        Ok(())
    }

    async fn file(&self, path: &Path) -> anyhow::Result<()> {
        let proposal = async {
            self.propose(&import::read(&files::read(path, pictures::MAX_BYTES)?)?)
                .await
        };
        let proposal = proposal
            .await
            .map_err(|why| anyhow!("{}: {why}", path.display()))?;
        self.write(
            &path.file_stem().unwrap_or_default().to_string_lossy(),
            &proposal,
        )
    }

    async fn propose(&self, file: &Value) -> anyhow::Result<Proposal> {
        let context = Context {
            kept_pictures: &self.args.keep_picture,
            ..Context::default()
        };
        match &self.installed {
            Ok(installed) => {
                let triggers = self.comfy.triggers(file, installed).await;
                Ok(import::propose(
                    file,
                    &Context {
                        installed: Some(installed),
                        triggers,
                        ..context
                    },
                )?)
            }
            Err(why) => match import::propose(file, &context) {
                Err(error @ import::Error::NeedsComfy) => bail!("{error}. {why}"),
                proposal => {
                    let mut proposal = proposal?;
                    proposal.warnings.push(format!("outputs that cannot run, and LoRAs' trigger words, may have been missed: {why}"));
                    Ok(proposal)
                }
            },
        }
    }

    fn write(&self, default_name: &str, proposal: &Proposal) -> anyhow::Result<()> {
        let name = self.args.name.as_deref().unwrap_or(default_name);
        let is_odd = |c: char| c.is_control() || "/\\:*?\"<>|".contains(c);
        ensure!(
            !(name.trim().is_empty() || name.starts_with('.') || name.contains(is_odd)),
            "{name:?} cannot be a file's name; choose another with --name"
        );
        show(proposal);

        let dir = &self.config.draw.workflows;
        // A file that is there already keeps the letter case of its name.
        let path_for = |ending: &str| -> anyhow::Result<PathBuf> {
            let present = folder::list(dir, ending)
                .with_context(|| format!("cannot read {}", dir.display()))?;
            let same = present
                .into_iter()
                .find(|(other, _)| other.to_lowercase() == name.to_lowercase());
            Ok(same.map_or_else(
                || dir.join(format!("{name}.{ending}")),
                |(_, file)| file.path,
            ))
        };
        let graph = path_for("json")?;
        let sidecar = path_for("toml")?;
        if let Some(taken) = [&graph, &sidecar].into_iter().find(|path| path.exists()) {
            let can_ask = !self.args.yes && std::io::stdin().is_terminal();
            let replace = can_ask && agrees(&format!("Replace {}?", taken.display()))?;
            ensure!(
                replace,
                "{} exists, and is left as it is; choose another name with --name",
                taken.display()
            );
        } else {
            let write = self.args.yes || agrees(&format!("Write {}?", graph.display()))?;
            ensure!(write, "nothing was written; --yes writes without asking");
        }
        // The graph last: it is what makes a running drawthru offer the pair.
        for (path, text) in [
            (&sidecar, proposal.sidecar_text()),
            (&graph, proposal.graph_text()),
        ] {
            files::write_whole(path, text.as_bytes(), files::Readers::All)
                .with_context(|| format!("cannot write {}", path.display()))?;
            println!("Wrote {}", path.display());
        }
        Ok(())
    }
}

fn show(proposal: &Proposal) {
    for (param, slots) in &proposal.slots() {
        let default = proposal
            .defaults
            .get(param)
            .map(|value| format!("  (default {})", shorten(&value.to_string(), 60)))
            .unwrap_or_default();
        println!(
            "  {:15} {}{}",
            style(param.placeholder()).cyan(),
            slots.join(", ").escape_debug(),
            style(default).dim()
        );
    }
    println!();
    for (label, lines) in [
        (style("changed").green(), &proposal.changes),
        (style("unsure").yellow(), &proposal.warnings),
    ] {
        lines
            .iter()
            .for_each(|line| println!("  {label:7}  {}", shorten(line, 300)));
    }
    if !(proposal.changes.is_empty() && proposal.warnings.is_empty()) {
        println!();
    }
}

fn agrees(question: &str) -> std::io::Result<bool> {
    print!("{question} [y/N] ");
    std::io::stdout().flush()?;
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}
