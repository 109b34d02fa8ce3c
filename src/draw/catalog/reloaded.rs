//! Things that are loaded from files, and loaded again when those change.

use std::collections::BTreeMap;

/// Things by name. `Stamp` tells one version of a file from another.
pub(super) struct Reloaded<Stamp, T>(BTreeMap<String, Entry<Stamp, T>>);

struct Entry<Stamp, T> {
    stamp: Stamp,
    /// The last version that loaded.
    value: Option<T>,
    /// Why the newest did not.
    fault: Option<String>,
}

impl<Stamp, T> Default for Reloaded<Stamp, T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<Stamp: PartialEq + Clone, T> Reloaded<Stamp, T> {
    /// Forgets what is no longer listed, and returns what must be loaded. None if nothing has changed.
    pub(super) fn compare(
        &mut self,
        listed: BTreeMap<String, Stamp>,
    ) -> Option<Vec<(String, Stamp)>> {
        let before = self.0.len();
        self.0.retain(|name, _| listed.contains_key(name));
        let is_new = |(name, stamp): &(String, Stamp)| {
            self.0.get(name).is_none_or(|entry| entry.stamp != *stamp)
        };
        let new: Vec<_> = listed.into_iter().filter(is_new).collect();
        if new.is_empty() && self.0.len() == before {
            None
        } else {
            Some(new)
        }
    }

    /// A version that does not load is logged, and leaves the old one in use.
    pub(super) fn store(&mut self, name: String, stamp: Stamp, loaded: Result<T, String>) {
        let old = self.0.remove(&name);
        let (old_value, old_fault) = old.map_or((None, None), |old| (old.value, old.fault));
        let (value, fault) = match loaded {
            Ok(value) => (Some(value), None),
            Err(fault) => (old_value, Some(fault)),
        };
        if let Some(fault) = fault
            .as_ref()
            .filter(|fault| old_fault.as_ref() != Some(fault))
        {
            let remark = if value.is_some() {
                " (the old version stays)"
            } else {
                ""
            };
            tracing::error!("{fault}{remark}");
        }
        self.0.insert(
            name,
            Entry {
                stamp,
                value,
                fault,
            },
        );
    }

    /// Each name, and its thing unless no version has ever loaded.
    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, Option<&T>)> {
        self.0
            .iter()
            .map(|(name, entry)| (name.as_str(), entry.value.as_ref()))
    }

    /// The entry of this name in any letter case, if it has loaded.
    pub(super) fn get(&self, name: &str) -> Option<(&Stamp, &T)> {
        let (_, entry) = self
            .0
            .iter()
            .find(|(other, _)| other.to_lowercase() == name.to_lowercase())?;
        Some((&entry.stamp, entry.value.as_ref()?))
    }

    /// The names of which no version has loaded.
    pub(super) fn never_loaded(&self) -> Vec<String> {
        self.iter()
            .filter(|(_, value)| value.is_none())
            .map(|(name, _)| name.into())
            .collect()
    }

    pub(super) fn faults(&self) -> impl Iterator<Item = String> {
        self.0.values().filter_map(|entry| entry.fault.clone())
    }
}
