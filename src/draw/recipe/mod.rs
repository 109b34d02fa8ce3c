//! From an order to all that goes into its picture. Nothing here does I/O, so a recipe can be known before it is drawn.

mod cast;
pub mod loras;
pub(super) mod values;
mod workflow;

use std::path::PathBuf;

use cast::Cast;

use super::{CatalogSnapshot, Error, Order, Writer};
use crate::{
    pictures::{Id, Making},
    wording::{self, model::Drawn, shorten},
    workflow::{OwnValues, Param, Purpose, Values, Workflow, plain},
};

/// All that is known of a picture to start from, short of its pixels.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outline {
    /// What the user and the model are told that it is, such as "picture 2".
    pub label: String,
    /// Its id, if it is one of ours.
    pub id: Option<Id>,
    pub size: (u32, u32),
    /// The workflow that drew it, and its checkpoint.
    pub workflow: Option<String>,
    pub checkpoint: Option<String>,
}

/// An order, and what its conversation adds to it.
pub struct Terms<'a> {
    pub order: &'a Order,
    pub sources: Vec<&'a Outline>,
    pub has_mask: bool,
    /// The style that the conversation has chosen so far.
    pub style: Option<&'a str>,
}

/// What fills a slot for a picture.
#[derive(Clone, Debug, PartialEq)]
pub enum Filling {
    /// An index into [`Terms::sources`].
    Source(usize),
    /// A preset's picture.
    Reference(PathBuf),
}

/// All that goes into one picture, and what the user and the model are to be told of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Recipe {
    pub workflow: String,
    /// A value for each placeholder but the pictures.
    pub values: Values,
    pub own: OwnValues,
    pub fillings: Vec<(Param, Filling)>,
    pub making: Making,
    /// What each filling is called.
    labels: Vec<String>,
    pub notes: Notes,
}

/// Where a recipe is not what was asked for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Notes {
    writer: Writer,
    /// For the user, and for the model.
    pub remarks: Vec<String>,
    /// Mistakes in the order that were worked around. Only the model or the program that wrote it is told.
    pub mended: Vec<String>,
}

impl Notes {
    /// The picture can be drawn all the same, and whoever asked is told.
    fn has_no_effect(&mut self, problem: String) {
        let notes = if self.writer == Writer::Person {
            &mut self.remarks
        } else {
            &mut self.mended
        };
        notes.push(format!("{problem}, so that had no effect"));
    }

    /// Something cannot be done as it was asked. A person's order fails, since they would rather hear that than get
    /// something else. For a model or a program it is noted, and the caller falls back.
    fn cannot(&mut self, problem: String) -> Result<(), Error> {
        if self.writer == Writer::Person {
            return Err(Error::Invalid(problem));
        }
        self.mended.push(problem);
        Ok(())
    }
}

impl Recipe {
    /// Chooses the workflow and settles every value. The seed is a new one each time, unless the order has one.
    pub fn settle<'s>(
        snapshot: &'s CatalogSnapshot,
        terms: &Terms,
    ) -> Result<(Self, &'s Workflow), Error> {
        let order = terms.order;
        let mut notes = Notes {
            writer: order.writer,
            ..Notes::default()
        };
        let (words, tagged) = loras::take_tags(&order.prompt)?;
        let mut cast = Cast::of(snapshot, terms, &words, &mut notes)?;
        let workflow = workflow::choose(snapshot, terms, &cast, &mut notes)?;
        let has_words = !words.trim().is_empty();
        if workflow.uses(Param::Prompt) {
            if !has_words {
                return Err(Error::NoPrompt);
            }
        } else {
            cast.dismiss();
            if has_words && order.writer == Writer::Person {
                notes.remarks.push(format!(
                    "the workflow {} takes no words, so yours had no effect",
                    workflow.name
                ));
            }
        }
        if let Some(broken) = snapshot.broken_saved.first()
            && workflow.is_ours()
            && order.workflow.is_none()
        {
            let name = &workflow.name;
            notes.remarks.push(format!("{name} drew this, since the saved workflow {broken} cannot be used; \"drawthru check\" says why"));
        }
        let (prompt, in_presets) = loras::take_tags(&cast.prompt(&words))?;
        let wanted = cast
            .presets()
            .flat_map(|preset| preset.loras())
            .chain(in_presets)
            .chain(tagged);
        let mut recipe = Self {
            workflow: workflow.name.clone(),
            values: Values::new(),
            own: values::own(snapshot, workflow, order, &mut notes)?,
            fillings: Vec::new(),
            making: Making {
                checkpoint: None,
                loras: loras::find_all(wanted, snapshot.installed.as_deref())?,
                presets: cast.presets().map(|preset| preset.name.clone()).collect(),
                style: cast.chosen_style.clone(),
                sources: Vec::new(),
            },
            labels: Vec::new(),
            notes,
        };
        let source = recipe.fill_slots(workflow, terms, &cast)?;
        let settings = values::Settings {
            workflow,
            order,
            source,
            limits: snapshot.limits,
        };
        recipe.values = settings.values(prompt, cast.negatives(), &mut recipe.notes)?;
        let checkpoint = recipe.values.get(&Param::Model).map(plain);
        recipe.making.checkpoint = checkpoint.or(workflow.main_model().map(str::to_owned));
        Ok((recipe, workflow))
    }

    /// The sources come first, and the presets' pictures get what room is left. Returns the picture that is edited.
    fn fill_slots<'t>(
        &mut self,
        workflow: &Workflow,
        terms: &Terms<'t>,
        cast: &Cast,
    ) -> Result<Option<&'t Outline>, Error> {
        let room = workflow.slots().count();
        let count = terms.sources.len();
        // When the order names no picture and all the sources are ours, the newest get the room.
        let prefers_newest = terms.order.pictures.is_empty()
            && terms.sources.iter().all(|source| source.id.is_some());
        let first = if prefers_newest {
            count.saturating_sub(room)
        } else {
            0
        };
        let (taken, left): (Vec<_>, Vec<_>) = terms
            .sources
            .iter()
            .enumerate()
            .partition(|(place, _)| (first..first + room).contains(place));
        if !left.is_empty() {
            let labels: Vec<&str> = left
                .iter()
                .map(|(_, source)| source.label.as_str())
                .collect();
            let problem = wording::user::no_room(&workflow.name, room, &labels.join(", "));
            // A client of the Images API would never see a remark.
            if terms.order.writer == Writer::Program {
                return Err(Error::Invalid(problem));
            }
            self.notes.remarks.push(problem);
        }
        let mut slots = workflow.slots();
        for ((place, source), slot) in taken.iter().zip(&mut slots) {
            self.fillings.push((slot, Filling::Source(*place)));
            self.labels.push(source.label.clone());
            self.making.sources.push(
                source
                    .id
                    .map_or_else(|| source.label.clone(), |id| id.to_string()),
            );
        }
        for (name, path) in cast.pictures() {
            let label = format!("the picture of {name}");
            match slots.next() {
                Some(slot) => {
                    self.fillings
                        .push((slot, Filling::Reference(path.to_owned())));
                    self.labels.push(label.clone());
                    self.making.sources.push(label);
                }
                // A workflow with no place for a reference is not expected to use one.
                None if room > taken.len() => {
                    self.notes
                        .remarks
                        .push(wording::user::no_room(&workflow.name, room, &label))
                }
                None => {}
            }
        }
        match (workflow.purpose(), self.fillings.is_empty()) {
            (Purpose::Edit, true) => Err(Error::Invalid(format!(
                "the workflow {} needs a picture to start from",
                workflow.name
            ))),
            (Purpose::Edit, false) => Ok(taken.first().map(|(_, source)| **source)),
            (Purpose::Draw, _) => Ok(None),
        }
    }

    pub fn seed(&self) -> Option<u64> {
        self.values.get(&Param::Seed)?.as_u64()
    }

    /// The same with another seed, if the workflow takes one.
    pub(super) fn with_seed(mut self, seed: u64) -> Self {
        self.values
            .entry(Param::Seed)
            .and_modify(|old| *old = seed.into());
        self
    }

    /// The width and the height that the workflow is given.
    pub(super) fn size(&self) -> Option<(u32, u32)> {
        let side = |param| u32::try_from(self.values.get(&param)?.as_u64()?).ok();
        side(Param::Width).zip(side(Param::Height))
    }

    /// What the model is told of it. `size` is the picture's own, since a workflow may scale it.
    pub(super) fn for_model(&self, size: Option<(u32, u32)>) -> Drawn<'_> {
        let is_shown =
            |param: &Param| !matches!(param, Param::Prompt | Param::Width | Param::Height);
        Drawn {
            settings: self.line(size, is_shown),
            deviations: self
                .notes
                .remarks
                .iter()
                .chain(&self.notes.mended)
                .map(String::as_str)
                .collect(),
            ..Drawn::default()
        }
    }

    /// What a person needs to draw it again.
    pub(super) fn summary(&self, size: (u32, u32)) -> String {
        self.line(Some(size), |param| {
            matches!(param, Param::Seed | Param::Model)
        })
    }

    fn line(&self, size: Option<(u32, u32)>, is_shown: impl Fn(&Param) -> bool) -> String {
        let mut parts = vec![format!("workflow {}", self.workflow)];
        parts.extend(size.map(|(width, height)| format!("{width}x{height}")));
        let known = self
            .values
            .iter()
            .filter(|(param, _)| is_shown(param))
            .map(|(param, value)| (param.name(), value));
        for (name, value) in
            known.chain(self.own.iter().map(|(name, value)| (name.as_str(), value)))
        {
            if *value != "" {
                parts.push(format!("{name} {}", shorten(&plain(value), 100)));
            }
        }
        parts.extend(
            self.making
                .presets
                .iter()
                .map(|preset| format!("preset {preset}")),
        );
        parts.extend(
            self.making
                .loras
                .iter()
                .map(|lora| format!("LoRA {} at {}", lora.name, lora.strength)),
        );
        if !self.labels.is_empty() {
            parts.push(format!("made from {}", self.labels.join(" and ")));
        }
        parts.join(", ")
    }
}
