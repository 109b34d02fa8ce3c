//! `drawthru check`.

use std::process::ExitCode;

use console::style;
use hyper::header::HeaderMap;

use crate::{
    check::{self, Finding, Level},
    config::Config,
};

pub(super) async fn run(config: Config) -> anyhow::Result<ExitCode> {
    let exposure = config.validate_exposure().err().map(|why| Finding {
        level: Level::Fault,
        subject: "access".into(),
        text: why.to_string(),
    });
    let app = super::open(config).await?;
    let mut findings = check::run(&app, &HeaderMap::new()).await;
    findings.extend(exposure);
    let width = findings
        .iter()
        .map(|finding| finding.subject.to_string().chars().count())
        .max()
        .unwrap_or_default();
    for Finding {
        level,
        subject,
        text,
    } in &findings
    {
        let mark = match level {
            Level::Ok => style("ok").green(),
            Level::Warning => style("warning").yellow(),
            Level::Fault => style("FAULT").red().bold(),
        };
        let text = text.replace('\n', &format!("\n{:7}  {:width$}  ", "", ""));
        println!("{mark:7}  {:width$}  {text}", subject.to_string());
    }
    let faults = findings
        .iter()
        .filter(|finding| finding.level == Level::Fault)
        .count();
    if faults > 0 {
        println!("\nFaults to fix: {faults}.");
        return Ok(ExitCode::FAILURE);
    }
    println!(
        "\nReady. Start drawthru, and paste {}/v1 into your frontend.",
        super::local_url(app.config.listen)
    );
    Ok(ExitCode::SUCCESS)
}
