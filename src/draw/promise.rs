//! A drawing's result, settled before it is drawn, so that the model can go on meanwhile.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use super::{Finished, Recipe, Studio, Terms};
use crate::{
    pictures::{Format, Id},
    wording::model::{self as to_model, Drawn},
};

/// What a drawing is expected to give. Whatever is built on it must be held back until it has been kept.
#[derive(Clone)]
pub struct Promise {
    /// The pictures' ids, whose formats may yet change.
    pub ids: Vec<Id>,
    /// None when only the drawing can tell.
    pub size: Option<(u32, u32)>,
    pub recipe: Recipe,
}

impl Promise {
    /// What the model is told.
    pub fn tool_result(&self) -> String {
        to_model::drawn(&Drawn {
            names: self.ids.iter().map(|id| id.nickname()).collect(),
            ..self.recipe.for_model(self.size)
        })
    }

    /// Whether all that [`Self::tool_result`] says has come true.
    pub(super) fn is_kept_by(&self, finished: &Finished) -> bool {
        let has_size = self
            .size
            .is_none_or(|size| size == finished.pictures[0].1.size);
        has_size
            && self.ids.len() == finished.pictures.len()
            && self.recipe == finished.recipe
            && finished.lost.is_empty()
            && finished.verdicts.is_empty()
    }
}

/// What a workflow does that its placeholders do not show.
#[derive(Clone, Copy)]
struct Habit {
    pictures: usize,
    /// Whether its pictures have always had the width and height that it was given.
    keeps_size: bool,
}

/// Each workflow's habit, as its drawings have shown it. So a batch or an upscaler breaks only one promise.
#[derive(Default)]
pub struct Habits(Mutex<HashMap<String, Habit>>);

impl Habits {
    pub(super) fn note(&self, finished: &Finished) {
        let habit = Habit {
            pictures: finished.pictures.len() + finished.lost.len(),
            keeps_size: self.of(&finished.recipe.workflow).keeps_size
                && finished.recipe.size() == Some(finished.pictures[0].1.size),
        };
        let mut habits = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        habits.insert(finished.recipe.workflow.clone(), habit);
    }

    fn of(&self, workflow: &str) -> Habit {
        let habits = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        habits.get(workflow).copied().unwrap_or(Habit {
            pictures: 1,
            keeps_size: true,
        })
    }
}

impl Studio {
    /// None when the order would be refused, or its workflow is not known yet.
    pub fn promise(&self, terms: &Terms) -> Option<Promise> {
        let (recipe, _) = Recipe::settle(&self.catalog.snapshot(), terms).ok()?;
        let habit = self.habits.of(&recipe.workflow);
        Some(Promise {
            ids: (0..habit.pictures)
                .map(|_| Id::random(Format::Png))
                .collect(),
            size: if habit.keeps_size {
                recipe.size()
            } else {
                None
            },
            recipe,
        })
    }
}
