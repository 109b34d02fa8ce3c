use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    drawthru::cli::Cli::parse().run().unwrap_or_else(|error| {
        eprintln!("drawthru: {error:#}");
        ExitCode::FAILURE
    })
}
