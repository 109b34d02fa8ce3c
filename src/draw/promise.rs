//! A drawing's result, settled before it is drawn, so that the model can go on meanwhile.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use super::{Finished, Studio, describe_settings, settings, settings::Terms};
use crate::{
    pictures::{Format, Id},
    wording,
    workflow::{Param, Values},
};

/// What a drawing is expected to give. Whatever is built on it must be held back until it has been kept.
#[derive(Clone)]
pub struct Promise {
    /// The pictures' ids, whose formats may yet change.
    pub ids: Vec<Id>,
    /// None when only the drawing can tell.
    pub size: Option<(u32, u32)>,
    workflow: String,
    values: Values,
}

impl Promise {
    pub fn prompt(&self) -> &str {
        let prompt = self.values.get(&Param::Prompt);
        prompt
            .and_then(|prompt| prompt.as_str())
            .unwrap_or_default()
    }

    pub fn seed(&self) -> Option<u64> {
        self.values.get(&Param::Seed)?.as_u64()
    }

    /// What the model is told.
    pub fn tool_result(&self) -> String {
        let names: Vec<String> = self.ids.iter().map(|id| id.nickname()).collect();
        let settings = describe_settings(&self.workflow, self.size, &self.values);
        wording::model::drawn(&names, &settings, &[], &[])
    }

    /// Whether all that [`Self::tool_result`] says has come true.
    pub(super) fn is_kept_by(&self, finished: &Finished) -> bool {
        let has_size = self
            .size
            .is_none_or(|size| size == finished.pictures[0].1.size);
        has_size
            && self.ids.len() == finished.pictures.len()
            && self.workflow == finished.workflow
            && self.values == finished.values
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
            keeps_size: self.of(&finished.workflow).keeps_size
                && given_size(&finished.values) == Some(finished.pictures[0].1.size),
        };
        let mut habits = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        habits.insert(finished.workflow.clone(), habit);
    }

    fn of(&self, workflow: &str) -> Habit {
        let habits = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        habits.get(workflow).copied().unwrap_or(Habit {
            pictures: 1,
            keeps_size: true,
        })
    }
}

fn given_size(values: &Values) -> Option<(u32, u32)> {
    let side = |param| u32::try_from(values.get(&param)?.as_u64()?).ok();
    side(Param::Width).zip(side(Param::Height))
}

impl Studio {
    /// None when the order would be refused, or its workflow is not known yet.
    pub fn promise(&self, terms: &Terms) -> Option<Promise> {
        settings::check(terms.arguments).ok()?;
        let snapshot = self.catalog.snapshot();
        let workflow = settings::choose_workflow(&snapshot, terms).ok()?;
        let values = settings::values(workflow, terms).ok()?;
        let habit = self.habits.of(&workflow.name);
        Some(Promise {
            ids: (0..habit.pictures)
                .map(|_| Id::random(Format::Png))
                .collect(),
            size: if habit.keeps_size {
                given_size(&values)
            } else {
                None
            },
            workflow: workflow.name.clone(),
            values,
        })
    }
}
