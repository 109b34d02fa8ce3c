use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    drawthru::cli::Cli::from_arguments()
        .run()
        .unwrap_or_else(|error| {
            eprintln!("drawthru: {error:#}");
            ExitCode::FAILURE
        })
}
