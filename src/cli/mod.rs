//! The command line.

mod check;
mod draw;
mod import;
mod init;
mod running;
mod serve;

use std::{process::ExitCode, sync::Arc};

use clap::{
    CommandFactory, FromArgMatches, Parser, Subcommand,
    error::{ContextKind, ErrorKind},
};
use tracing_subscriber::EnvFilter;

use crate::{
    app::App,
    config::{Config, Flags},
};

/// Lets any chat model draw: a proxy between your chat frontend, your model server and ComfyUI.
///
/// With no command, it serves.
#[derive(Parser)]
#[command(version)]
pub struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(Subcommand)]
enum Command {
    /// Write a commented config file
    Init,
    /// Test both servers, the workflows, the presets and the picture folder
    Check,
    /// Draw a picture into a file
    Draw(draw::Args),
    /// Make a workflow from a file or a PNG that ComfyUI saved, from a folder of them, or from its last job
    Import(import::Args),
    /// Exit with 0 if drawthru is serving, for a container's health check
    Health,
}

impl Cli {
    /// Reads the process's arguments, and exits if they are wrong.
    pub fn from_arguments() -> Self {
        // Which parameters the workflows have is not known yet, so `draw` takes any flag, and the order is judged later.
        let mut parser = Self::command();
        let mut added = Vec::new();
        loop {
            let error = match parser
                .clone()
                .try_get_matches()
                .and_then(|matches| Self::from_arg_matches(&matches))
            {
                Ok(cli) => return cli,
                Err(error) => error,
            };
            let flag = error
                .get(ContextKind::InvalidArg)
                .map(ToString::to_string)
                .unwrap_or_default();
            match flag.strip_prefix("--") {
                Some(name)
                    if error.kind() == ErrorKind::UnknownArgument
                        && !name.is_empty()
                        && !added.contains(&flag) =>
                {
                    parser = parser.mut_subcommand("draw", |draw| {
                        draw.arg(draw::option(name.to_owned()).hide(true))
                    });
                }
                _ => error.exit(),
            }
            added.push(flag);
        }
    }

    pub fn run(self) -> anyhow::Result<ExitCode> {
        let level = if self.command.is_none() {
            "drawthru=info"
        } else {
            "off"
        };
        let filter = EnvFilter::try_from_env("DRAWTHRU_LOG").unwrap_or_else(|_| level.into());
        let log = tracing_subscriber::fmt()
            .with_env_filter(filter)
            .with_target(false)
            .with_writer(std::io::stderr);
        // Asking this also turns colours on in a Windows console.
        log.with_ansi(console::colors_enabled_stderr())
            .log_internal_errors(false)
            .init();
        // One thread: a second costs more in waking than it gives, and disk and image work has its own pool.
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .max_blocking_threads(8)
            .build()?;
        let outcome = match self.command {
            Some(Command::Init) => init::run(&self.flags),
            Some(Command::Import(args)) => {
                runtime.block_on(import::run(&Config::load(&self.flags)?, &args))
            }
            Some(Command::Check) => runtime.block_on(check::run(Config::load(&self.flags)?)),
            Some(Command::Draw(args)) => {
                runtime.block_on(draw::run(Config::load(&self.flags)?, args))
            }
            Some(Command::Health) => runtime
                .block_on(running::Running::find(&Config::load(&self.flags)?))
                .map(|_| ExitCode::SUCCESS),
            None => runtime.block_on(serve::run(Config::load(&self.flags)?)),
        };
        runtime.shutdown_timeout(std::time::Duration::from_secs(2));
        outcome
    }
}

async fn open(config: Config) -> anyhow::Result<Arc<App>> {
    let app = App::open(config).await?;
    match crate::check::unknown_default(&app).await {
        Some(error) => Err(error.into()),
        None => Ok(app),
    }
}

/// Ctrl-C or SIGTERM, from the moment that this is called.
fn signals() -> std::io::Result<impl AsyncFnMut() + Send> {
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = {
        use tokio::signal::unix::{SignalKind, signal};
        (
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
        )
    };
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (
        tokio::signal::windows::ctrl_c()?,
        tokio::signal::windows::ctrl_close()?,
    );
    Ok(async move || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Where a program on this machine reaches a server that listens on `address`.
fn local_url(address: std::net::SocketAddr) -> String {
    if address.ip().is_unspecified() {
        format!("http://127.0.0.1:{}", address.port())
    } else {
        format!("http://{address}")
    }
}
