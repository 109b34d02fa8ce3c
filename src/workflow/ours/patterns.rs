//! `workflows/models.toml`: how a model file is recognised by its name.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;

pub(super) static PATTERNS: LazyLock<Patterns> = LazyLock::new(|| {
    toml::from_str(include_str!("../../../workflows/models.toml"))
        .expect("the embedded patterns are loaded by a test")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Patterns {
    not_xl: Vec<String>,
    pub unloadable: Vec<String>,
    pub precisions: Vec<String>,
    pub checkpoints: Vec<Pattern>,
    pub bases: Vec<Pattern>,
    pub sizes: Vec<Size>,
    pub files: BTreeMap<String, Pattern>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Pattern {
    pub family: String,
    like: Vec<String>,
    also: Vec<String>,
    unlike: Vec<String>,
}

/// What a checkpoint is taken for when only its size can tell.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Size {
    pub below_gb: f64,
    /// What is put before its name, for the patterns to find.
    pub folder: String,
}

impl Pattern {
    /// How well a name from [`Patterns::normalize`] fits, where 0 is best.
    pub(super) fn rank(&self, name: &str) -> Option<usize> {
        let has = |part: &String| name.contains(part);
        let fits =
            (self.also.is_empty() || self.also.iter().any(has)) && !self.unlike.iter().any(has);
        if fits {
            self.like.iter().position(has)
        } else {
            None
        }
    }
}

impl Patterns {
    /// A name as the patterns see it.
    pub(super) fn normalize(&self, name: &str) -> String {
        let name = format!(
            "/{}",
            name.to_lowercase()
                .replace('\\', "/")
                .replace(['-', '_', '.', ' '], "")
        );
        self.not_xl.iter().fold(name, |name, word| {
            name.replace(word, &word.replace("xl", "x l"))
        })
    }
}
