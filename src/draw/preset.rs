//! A character or a style: `NAME.toml` in the presets folder.

use std::{
    collections::BTreeMap,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::Deserialize;

use crate::{
    files,
    pictures::{self, Picture},
    workflow::{Lora, folder},
};

/// Chosen as a style, this ends the style so far.
pub const NO_STYLE: &str = "none";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Preset {
    #[serde(skip)]
    pub name: String,
    pub kind: PresetKind,
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default)]
    pub prompt: String,
    #[serde(default)]
    pub negative: String,
    /// A reference, for workflows that take one.
    pub picture: Option<PathBuf>,
    /// For new pictures. An edit keeps its own.
    pub workflow: Option<String>,
    #[serde(default)]
    loras: BTreeMap<String, f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum PresetKind {
    /// It applies when its name stands in the prompt.
    Character,
    /// It applies when it has been chosen.
    Style,
}

impl TryFrom<String> for PresetKind {
    type Error = String;

    fn try_from(kind: String) -> Result<Self, String> {
        match kind.to_lowercase().as_str() {
            "character" => Ok(Self::Character),
            "style" => Ok(Self::Style),
            _ => Err(format!("{kind:?} must be \"character\" or \"style\"")),
        }
    }
}

/// Text as names are compared: in lower case, with `_`, `-` and white space all alike. Lengths stay as they are.
fn folded(text: &str) -> String {
    let fold = |c: char| match c {
        '_' | '-' | '\t'..='\r' => ' ',
        _ => c
            .to_lowercase()
            .next()
            .filter(|lower| lower.len_utf8() == c.len_utf8())
            .unwrap_or(c),
    };
    text.chars().map(fold).collect()
}

/// A prompt in which names are looked for.
pub(super) struct Haystack(String);

impl Haystack {
    pub(super) fn new(prompt: &str) -> Self {
        Self(folded(prompt))
    }

    /// Where the name stands as a word. Chinese and Japanese have no spaces, so there it may stand anywhere.
    fn places(&self, name: &str) -> Vec<Range<usize>> {
        let name = folded(name.trim());
        let joins = |c: char| c.is_alphanumeric() && c < '\u{2e80}';
        let is_word = |place: &Range<usize>| {
            let begins_inside =
                self.0.split_at(place.start).0.ends_with(joins) && name.starts_with(joins);
            let ends_inside =
                self.0.split_at(place.end).1.starts_with(joins) && name.ends_with(joins);
            !(name.is_empty() || begins_inside || ends_inside)
        };
        self.0
            .match_indices(&name)
            .map(|(start, _)| start..start + name.len())
            .filter(is_word)
            .collect()
    }

    /// Where the name first stands as a word.
    pub(super) fn find(&self, name: &str) -> Option<Range<usize>> {
        self.places(name).into_iter().next()
    }

    /// The same, and blanks the name out wherever it stands.
    pub(super) fn take(&mut self, name: &str) -> Option<Range<usize>> {
        let places = self.places(name);
        for place in &places {
            self.0
                .replace_range(place.clone(), &" ".repeat(place.len()));
        }
        places.into_iter().next()
    }
}

impl Preset {
    /// An error begins with the file's path.
    pub(super) fn load(name: &str, file: &folder::File) -> Result<Self, String> {
        let mut preset: Self = file.read(files::from_toml)?;
        if preset.kind == PresetKind::Style && name.eq_ignore_ascii_case(NO_STYLE) {
            return Err(file.blame(&"\"none\" means no style; rename the file"));
        }
        if preset.loras.values().any(|strength| !strength.is_finite()) {
            return Err(file.blame(&"loras: a strength must be a number, such as 0.8"));
        }
        preset.name = name.into();
        preset.picture = preset
            .picture
            .map(|picture| file.path.with_file_name("").join(picture));
        Ok(preset)
    }

    /// Its name, and then its aliases.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        [&self.name]
            .into_iter()
            .chain(&self.aliases)
            .map(String::as_str)
    }

    pub fn is_named(&self, name: &str) -> bool {
        self.names()
            .any(|own| folded(own.trim()) == folded(name.trim()))
    }

    pub fn loras(&self) -> impl Iterator<Item = Lora> {
        self.loras.iter().map(|(name, strength)| Lora {
            name: name.clone(),
            strength: *strength,
            clip_strength: None,
        })
    }
}

/// Reads a preset's picture. This waits for the disk. The error names the file, and not where it lies.
pub fn read_picture(path: &Path) -> Result<Picture, String> {
    let bytes = files::read(path, pictures::MAX_BYTES).map_err(|why| why.to_string());
    let picture =
        bytes.and_then(|bytes| Picture::from_file(bytes.into()).map_err(|why| why.to_string()));
    picture.map_err(|why| {
        format!(
            "the preset's picture {:?} cannot be read: {why}",
            path.file_name().unwrap_or_default()
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_only_as_a_word() {
        let rows = [
            ("MIRA's boat", "mira", Some(0..4)),
            ("an admiral, a miracle", "mira", None),
            ("admiral Mira", "mira", Some(8..12)),
            ("İ Old\nTom", "old_tom", Some(3..10)),
            ("Émile", "émile", Some(0..6)),
            ("画小明在海边", "小明", Some(3..9)),
            ("anything", " ", None),
        ];
        for (prompt, name, place) in rows {
            assert_eq!(Haystack::new(prompt).find(name), place, "{prompt}");
        }
    }
}
