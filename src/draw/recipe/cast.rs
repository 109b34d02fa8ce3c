//! The characters and the style that apply to one order.

use std::{cmp::Reverse, collections::HashSet, ops::Range, path::Path};

use super::{Notes, Terms};
use crate::{
    draw::{
        CatalogSnapshot, Error, names,
        preset::{Haystack, NO_STYLE, Preset, PresetKind},
    },
    workflow::around_prompt,
};

pub(super) struct Cast<'s> {
    /// In the order in which the prompt names them, each with where it does.
    characters: Vec<(Range<usize>, &'s Preset)>,
    style: Option<&'s Preset>,
    /// What the conversation has chosen from this order on.
    pub chosen_style: Option<String>,
}

/// A preset that was asked for and cannot be read must not be left out in silence.
fn refuse_broken(
    snapshot: &CatalogSnapshot,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<(), Error> {
    match snapshot.broken_presets.iter().find(|name| is_wanted(name)) {
        Some(name) => Err(Error::Invalid(format!(
            "the preset {name} cannot be read; \"drawthru check\" says why"
        ))),
        None => Ok(()),
    }
}

/// The characters in the order in which the prompt names them. "Old Mira" does not name Mira too.
fn mentioned(snapshot: &CatalogSnapshot, mut prompt: Haystack) -> Vec<(Range<usize>, &Preset)> {
    let all = snapshot.presets_of(PresetKind::Character);
    let mut names: Vec<_> = all
        .flat_map(|preset| preset.names().map(move |name| (name, preset)))
        .collect();
    names.sort_by_key(|(name, _)| Reverse(name.len()));
    let mut found: Vec<_> = names
        .into_iter()
        .filter_map(|(name, preset)| Some((prompt.take(name)?, preset)))
        .collect();
    found.sort_by_key(|(place, _)| place.start);
    let mut seen = HashSet::new();
    found.retain(|(_, preset)| seen.insert(&preset.name));
    found
}

impl<'s> Cast<'s> {
    pub(super) fn of(
        snapshot: &'s CatalogSnapshot,
        terms: &Terms,
        prompt: &str,
        notes: &mut Notes,
    ) -> Result<Self, Error> {
        let haystack = Haystack::new(prompt);
        refuse_broken(snapshot, |name| haystack.find(name).is_some())?;
        let characters = mentioned(snapshot, haystack);
        let mut cast = Self {
            characters,
            style: None,
            chosen_style: None,
        };

        let unknown = |name| {
            names::unknown(
                "style",
                name,
                snapshot
                    .presets_of(PresetKind::Style)
                    .map(|style| &*style.name),
            )
        };
        if let Some(name) = &terms.order.style {
            if cast.choose_style(snapshot, name)? {
                return Ok(cast);
            }
            notes.cannot(unknown(name))?;
        }
        if let Some(name) = terms.style {
            if cast.choose_style(snapshot, name)? {
                return Ok(cast);
            }
            notes.remarks.push(format!(
                "this conversation's style {name} no longer exists, and was not applied"
            ));
        }
        if let Some(name) = &snapshot.default_style {
            if !cast.choose_style(snapshot, name)? {
                notes
                    .remarks
                    .push(format!("draw.style was not applied: {}", unknown(name)));
            }
            // A conversation that has not chosen follows the setting, also when that changes.
            cast.chosen_style = None;
        }
        Ok(cast)
    }

    /// Applies the style of this name, or no style for [`NO_STYLE`]. Returns whether the name is known.
    fn choose_style(&mut self, snapshot: &'s CatalogSnapshot, name: &str) -> Result<bool, Error> {
        refuse_broken(snapshot, |broken| {
            broken.to_lowercase() == name.trim().to_lowercase()
        })?;
        self.style = snapshot
            .presets_of(PresetKind::Style)
            .find(|style| style.is_named(name));
        self.chosen_style = match self.style {
            Some(style) => Some(style.name.clone()),
            None if name.trim().eq_ignore_ascii_case(NO_STYLE) => Some(NO_STYLE.into()),
            None => None,
        };
        Ok(self.chosen_style.is_some())
    }

    /// Drops the characters and the style, for a workflow that takes no words. The conversation keeps its chosen style.
    pub(super) fn dismiss(&mut self) {
        self.characters.clear();
        self.style = None;
    }

    /// The characters, and then the style.
    pub(super) fn presets(&self) -> impl Iterator<Item = &'s Preset> {
        self.characters
            .iter()
            .map(|(_, preset)| *preset)
            .chain(self.style)
    }

    pub(super) fn negatives(&self) -> impl Iterator<Item = &'s str> {
        self.presets().map(|preset| preset.negative.as_str())
    }

    /// Each preset that has a picture: its name, and the file.
    pub(super) fn pictures(&self) -> impl Iterator<Item = (&'s str, &'s Path)> {
        self.presets()
            .filter_map(|preset| Some((preset.name.as_str(), preset.picture.as_deref()?)))
    }

    /// `words` with each character's looks after it, under the name that it has there, and then the style. A style that
    /// has `{{prompt}}` goes around the rest.
    pub(super) fn prompt(&self, words: &str) -> String {
        let written = Haystack::new(words);
        let mut prompt = words.to_owned();
        let add = |prompt: &mut String, label: &str, text: &str| {
            // A model may have written it out already.
            if !text.trim().is_empty() && written.find(text).is_none() {
                *prompt = format!(
                    "{}. {label}{}",
                    prompt.trim_end_matches(['.', ',', ' ', '\n']),
                    text.trim()
                );
            }
        };
        for (place, character) in &self.characters {
            add(
                &mut prompt,
                &format!("{}: ", words.get(place.clone()).unwrap_or_default()),
                &character.prompt,
            );
        }
        let Some(style) = self.style else {
            return prompt;
        };
        match around_prompt(&style.prompt, &prompt) {
            Some(whole) => whole,
            None => {
                add(&mut prompt, "", &style.prompt);
                prompt
            }
        }
    }
}
