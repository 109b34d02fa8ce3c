//! Tells which item of one upstream stream an event is about.

use std::collections::HashMap;

use crate::wire::json::Json;

/// llama-server gives its events no index, and Ollama gives a message and a call the same one. So an id counts first.
#[derive(Default)]
pub(super) struct Roster {
    by_id: HashMap<Vec<u8>, usize>,
    by_index: HashMap<u64, usize>,
}

impl Roster {
    /// Files the item that `event` adds under `number`.
    pub(super) fn enter(&mut self, event: Json, number: usize) {
        self.by_id
            .extend(ids_in(event).map(|id| (id.to_vec(), number)));
        if let Some(index) = event.number_at("output_index") {
            self.by_index.insert(index, number);
        }
    }

    pub(super) fn find(&self, event: Json) -> Option<usize> {
        let by_id = ids_in(event).find_map(|id| self.by_id.get(id));
        by_id
            .or_else(|| self.by_index.get(&event.number_at("output_index")?))
            .copied()
    }
}

fn ids_in(event: Json<'_>) -> impl Iterator<Item = &[u8]> {
    let of_item = event
        .get("item")
        .into_iter()
        .flat_map(|item| [item.text_at("id"), item.text_at("call_id")]);
    [event.text_at("item_id")]
        .into_iter()
        .chain(of_item)
        .map(|id| id.escaped())
        .filter(|id| !id.is_empty())
}
