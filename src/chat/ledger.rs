//! What an answer has drawn so far, or will have if its promises are kept.

use std::collections::HashSet;

use crate::{
    draw::{Order, Recipe},
    pictures::{Id, Making},
};

#[derive(Clone, Default)]
pub(super) struct Ledger {
    pub pictures: Vec<Entry>,
    /// The [`gist`] of each order that was drawn.
    orders: HashSet<String>,
    pub seeds: Vec<u64>,
    /// The arguments of the calls that failed.
    pub failed: HashSet<String>,
    /// The last new picture that was asked for has failed, so an edit of the latest picture is refused.
    pub lacks_latest: bool,
    /// Somebody has stopped a job in ComfyUI, so no further one is started.
    pub was_interrupted: bool,
}

/// One picture.
#[derive(Clone)]
pub(super) struct Entry {
    pub id: Id,
    /// None when only the drawing can tell.
    pub size: Option<(u32, u32)>,
    pub workflow: String,
    pub making: Making,
}

impl Ledger {
    pub(super) fn note_drawing(
        &mut self,
        order: &Order,
        recipe: &Recipe,
        pictures: impl Iterator<Item = (Id, Option<(u32, u32)>)>,
    ) {
        self.orders.insert(gist(order));
        self.seeds.extend(recipe.seed());
        self.lacks_latest = false;
        self.pictures.extend(pictures.map(|(id, size)| Entry {
            id,
            size,
            workflow: recipe.workflow.clone(),
            making: recipe.making.clone(),
        }));
    }

    pub(super) fn has_drawn(&self, order: &Order) -> bool {
        self.orders.contains(&gist(order))
    }

    /// The style that this answer has chosen.
    pub(super) fn style(&self) -> Option<&str> {
        self.pictures
            .iter()
            .rev()
            .find_map(|entry| entry.making.style.as_deref())
    }
}

/// An order without what small models vary when they repeat a call.
fn gist(order: &Order) -> String {
    let lower = format!("{} {:?} {:?}", order.prompt, order.pictures, order.style).to_lowercase();
    let words = lower.split(|c: char| c.is_whitespace() || c.is_ascii_punctuation());
    words
        .filter(|word| !word.is_empty())
        .collect::<Vec<_>>()
        .join(" ")
}
