//! Finds the thing that a name means, and what to offer when there is none.

use crate::wording::shorten;

const MOST_OFFERED: usize = 8;

/// A file's name in lower case: with its folders, with its folders and no ending, alone, and alone with no ending.
fn forms(file: &str) -> [String; 4] {
    let path = file.trim().to_lowercase().replace('\\', "/");
    let name = path.rsplit('/').next().unwrap_or_default().to_owned();
    let stem = |name: &str| {
        name.rsplit_once('.')
            .map_or(name, |(stem, _)| stem)
            .to_owned()
    };
    [path.clone(), stem(&path), name.clone(), stem(&name)]
}

/// The files that have this name, whatever their folder, letter case and ending. A name with a folder is the most exact.
pub(super) fn files_named<'f>(files: &'f [String], name: &str) -> Vec<&'f String> {
    let [given, given_stem, ..] = forms(name);
    let is_ending = |ending: &str| ["safetensors", "ckpt", "pt"].contains(&ending);
    let has_ending = given
        .rsplit_once('.')
        .is_some_and(|(_, ending)| is_ending(ending));
    let all: Vec<_> = files.iter().map(|file| (forms(file), file)).collect();
    let matching = |form: usize| {
        let is_meant =
            |forms: &[String; 4]| forms[form] == given || (has_ending && forms[form] == given_stem);
        all.iter()
            .filter(|(forms, _)| is_meant(forms))
            .map(|(_, file)| *file)
            .collect::<Vec<_>>()
    };
    (0..4)
        .map(matching)
        .find(|found| !found.is_empty())
        .unwrap_or_default()
}

/// The choice that `name` means, or the only one that contains it.
pub(super) fn choice<'c>(choices: &'c [String], name: &str) -> Option<&'c String> {
    let [part, ..] = forms(name);
    let mut containing = choices
        .iter()
        .filter(|choice| forms(choice)[0].contains(&part));
    match (
        files_named(choices, name).first(),
        containing.next(),
        containing.next(),
    ) {
        (Some(exact), _, _) => Some(exact),
        (None, only, None) => only,
        (None, _, Some(_)) => None,
    }
}

/// Says that there is no `what` of this name, and offers the nearest of `known`.
pub(super) fn unknown<'k>(
    what: &str,
    name: &str,
    known: impl IntoIterator<Item = &'k str>,
) -> String {
    let name = shorten(name, 80);
    let [.., given] = forms(&name);
    let mut known: Vec<&str> = known.into_iter().collect();
    known.sort_by_cached_key(|other| {
        let [.., stem] = forms(other);
        let likeness = strsim::jaro_winkler(&given, &stem) + f64::from(stem.contains(&given));
        std::cmp::Reverse((likeness * 1000.0) as u32)
    });
    match known.len() {
        0 => format!("there is no {what} {name:?}, nor any other"),
        1..=MOST_OFFERED => format!(
            "there is no {what} {name:?}; choose from {}",
            known.join(", ")
        ),
        _ => format!(
            "there is no {what} {name:?}; the nearest are {}",
            known[..MOST_OFFERED].join(", ")
        ),
    }
}

/// Says that there is no such option, and offers the nearest of `known`.
pub(super) fn unknown_option<'k>(typed: &str, known: impl Iterator<Item = &'k str>) -> String {
    let likeness = |known: &&str| {
        (strsim::normalized_damerau_levenshtein(typed.trim_start_matches('-'), known) * 100.0)
            as u32
    };
    match known
        .max_by_key(likeness)
        .filter(|nearest| likeness(nearest) >= 50)
    {
        Some(nearest) => format!("there is no option {typed}; the nearest is --{nearest}"),
        None => format!("there is no option {typed}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_found_whatever_its_folder_case_and_ending() {
        let files = [
            "People\\Mira_v2.1.safetensors",
            "a/ink.pt",
            "b/Ink.safetensors",
        ]
        .map(String::from);
        let rows = [
            ("mira_V2.1", 1),
            ("Mira_v2.1.ckpt", 1),
            ("people/mira_v2.1", 1),
            ("mira_v2", 0),
            ("ink", 2),
            ("B\\ink", 1),
        ];
        for (name, count) in rows {
            assert_eq!(files_named(&files, name).len(), count, "{name}");
        }
    }
}
