use std::process::ExitCode;

use clap::Parser;

fn main() -> ExitCode {
    drawthru::cli::Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("drawthru: {error:#}");
        ExitCode::FAILURE
    })
}
