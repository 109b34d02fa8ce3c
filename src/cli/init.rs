//! `drawthru init`.

use std::process::ExitCode;

use anyhow::{Context, ensure};

use crate::{
    config::{self, Config, Flags},
    files,
};

const TEMPLATE: &str = include_str!("../../config/complete.toml");

pub(super) fn run(flags: &Flags) -> anyhow::Result<ExitCode> {
    let path = flags.file().unwrap_or_else(config::default_file);
    ensure!(
        !path.exists(),
        "{} exists already, and is left as it is",
        path.display()
    );
    let mut document: toml_edit::DocumentMut = TEMPLATE.parse()?;
    for (_, key, given) in flags.given() {
        if let Some(value) = key
            .split('.')
            .fold(document.as_item_mut(), |table, step| &mut table[step])
            .as_value_mut()
        {
            let comment = value.decor().clone();
            *value = given.into();
            *value.decor_mut() = comment;
        }
    }
    let text = document.to_string();
    files::from_toml::<Config>(&text)
        .map_err(|why| anyhow::anyhow!("nothing was written, since a flag is wrong: {why}"))?;
    files::write_whole(&path, text.as_bytes(), files::Readers::Owner)
        .with_context(|| format!("cannot write {}", path.display()))?;
    println!(
        "Wrote {}. Edit it, then run \"drawthru check\".",
        path.display()
    );
    Ok(ExitCode::SUCCESS)
}
