//! `drawthru import`.

use std::{
    io::{IsTerminal, Write},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context, ensure};
use console::style;

use crate::{
    config::Config,
    files, pictures,
    wording::shorten,
    workflow::{
        folder,
        import::{self, Proposal},
    },
};

#[derive(clap::Args)]
pub(super) struct Args {
    file: PathBuf,
    /// What to call the workflow [default: the file's name]
    #[arg(long)]
    name: Option<String>,
    /// Write it without asking. A workflow of the same name is never replaced this way
    #[arg(long, short)]
    yes: bool,
}

pub(super) fn run(config: &Config, args: &Args) -> anyhow::Result<ExitCode> {
    let read = files::read(&args.file, pictures::MAX_BYTES).map_err(import::Error::from);
    let proposal = read
        .and_then(|bytes| import::propose(&bytes))
        .map_err(|why| anyhow::anyhow!("{}: {why}", args.file.display()))?;
    let name = args.name.clone().unwrap_or_else(|| {
        args.file
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    });
    let is_odd = |c: char| c.is_control() || "/\\:*?\"<>|".contains(c);
    ensure!(
        !(name.trim().is_empty() || name.starts_with('.') || name.contains(is_odd)),
        "{name:?} cannot be a file's name; choose another with --name"
    );
    show(&proposal);

    let dir = &config.draw.workflows;
    let present = folder::list(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    let graph = dir.join(format!("{name}.json"));
    let sidecar = dir.join(format!("{name}.toml"));
    let old = present
        .iter()
        .filter(|(other, _)| other.to_lowercase() == name.to_lowercase())
        .flat_map(|(_, entry)| entry.paths());
    let mut old: Vec<_> = old.collect();
    if sidecar.exists() {
        old.push(&sidecar);
    }
    let can_ask = !args.yes && std::io::stdin().is_terminal();
    if let Some(taken) = old.first() {
        let replace = can_ask && agrees(&format!("Replace {}?", taken.display()))?;
        ensure!(
            replace,
            "{} exists, and is left as it is; choose another name with --name",
            taken.display()
        );
    } else {
        ensure!(
            args.yes || agrees(&format!("Write {}?", graph.display()))?,
            "nothing was written; --yes writes without asking"
        );
    }
    // The graph last: it is what makes a running drawthru load the pair.
    for (path, text) in [
        (&sidecar, proposal.sidecar_text()),
        (&graph, proposal.graph_text()),
    ] {
        let path = old
            .iter()
            .find(|old| {
                old.extension()
                    .zip(path.extension())
                    .is_some_and(|(a, b)| a.eq_ignore_ascii_case(b))
            })
            .map_or(path.as_path(), |old| old);
        files::write_whole(path, text.as_bytes(), files::Readers::All)
            .with_context(|| format!("cannot write {}", path.display()))?;
        println!("Wrote {}", path.display());
    }
    if present.is_empty() {
        println!("With a workflow of your own, the built-in ones are no longer offered.");
    }
    println!("\"drawthru check\" tests it against ComfyUI.");
    Ok(ExitCode::SUCCESS)
}

fn show(proposal: &Proposal) {
    for (param, slots) in &proposal.slots {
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
