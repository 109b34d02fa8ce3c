//! Which of the conversation's pictures an edit means.

use super::{conversation::Conversation, history::Source};
use crate::{
    draw::{self, Arguments},
    pictures::{Id, Picture, Store},
    tasks,
    wire::json::Text,
    wording::user as to_user,
};

/// Words that models put for "the latest".
const LATEST: [&str; 5] = ["latest", "last", "current", "none", "null"];

/// The picture that an edit means.
pub(super) struct Found {
    pub source: Source,
    /// It stands in for a later one, whose link leads nowhere.
    pub skips_dead_link: bool,
}

/// Only this conversation's pictures can be named. `drawn` are those of the answer that is being made.
pub(super) fn find(
    conversation: &Conversation,
    drawn: impl Iterator<Item = Id>,
    arguments: &Arguments,
) -> Result<Found, String> {
    let Conversation {
        history, records, ..
    } = conversation;
    // A link with no record is one that the model made up, or that of a picture that has been deleted.
    let is_dead =
        |source: &Source| matches!(source, Source::Drawn { id, .. } if !records.contains_key(id));
    let earlier = history.sources.iter().map(|(_, source)| source);
    let now: Vec<Source> = drawn
        .map(|id| Source::Drawn {
            id,
            alt: String::new(),
        })
        .collect();
    let ends_in_dead_link = now.is_empty() && earlier.clone().next_back().is_some_and(is_dead);
    let all: Vec<&Source> = earlier
        .filter(|source| !is_dead(source))
        .chain(&now)
        .collect();
    if all.is_empty() && ends_in_dead_link {
        return Err(to_user::SOURCE_GONE.into());
    }
    let place = choose(
        &all,
        &draw::given_text(arguments, "picture").unwrap_or_default(),
    )?;
    Ok(Found {
        source: all[place].clone(),
        skips_dead_link: ends_in_dead_link && place + 1 == all.len(),
    })
}

/// The source's pixels, or why they cannot be had.
pub(super) async fn load(source: Source, store: &Store) -> Result<Picture, String> {
    match source {
        Source::Drawn { id, .. } => store.picture(id).await.ok_or(to_user::SOURCE_GONE.into()),
        Source::Other => Err(to_user::SOURCE_GONE.into()),
        Source::Attached(url) => {
            let decode = |url: &[u8]| Picture::from_data_url(&Text::new(url).decode());
            let picture = tasks::by_size(url.len(), move || decode(&url)).await;
            picture.map_err(|why| why.to_string())
        }
    }
}

/// The place in `sources` of the picture that the model calls `name`, or why there is none.
fn choose(sources: &[&Source], name: &str) -> Result<usize, String> {
    let latest = sources
        .len()
        .checked_sub(1)
        .ok_or(to_user::NOTHING_TO_EDIT)?;
    let name = name.to_lowercase();
    let is_named = |source: &&Source| matches!(source, Source::Drawn { id, .. } if name.contains(&id.nickname()));
    let number = name
        .trim_start_matches("picture")
        .trim_matches([' ', '#'])
        .parse::<usize>()
        .ok();
    if let Some(place) = sources.iter().position(is_named) {
        Ok(place)
    } else if let Some(number) = number.filter(|number| (1..=sources.len()).contains(number)) {
        Ok(number - 1)
    } else if latest == 0 || name.is_empty() || LATEST.iter().any(|word| name.contains(word)) {
        Ok(latest)
    } else {
        Err(to_user::no_such_picture(&name, sources.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_picture_is_named_or_numbered_or_is_the_latest() {
        let id = Id::parse("abcde123456789abcdef0123456789ab.png").unwrap();
        let sources = [
            &Source::Other,
            &Source::Drawn {
                id,
                alt: String::new(),
            },
            &Source::Other,
        ];
        let rows = [
            ("", Some(2)),
            ("PABCDE", Some(1)),
            ("Picture #1", Some(0)),
            ("the last one", Some(2)),
            ("4", None),
            ("0", None),
        ];
        for (name, place) in rows {
            assert_eq!(choose(&sources, name).ok(), place, "{name}");
        }
        assert_eq!(choose(&sources[..1], "the frog"), Ok(0));
        assert!(choose(&[], "").is_err());
    }
}
