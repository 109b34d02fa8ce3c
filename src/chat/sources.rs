//! Which of the conversation's pictures an edit means.

use std::collections::HashSet;

use super::{
    conversation::Conversation,
    history,
    ledger::Ledger,
    markup::{Appearance, cut},
    places::{Place, place_in_words},
};
use crate::{
    api::Role,
    draw::{Order, Outline, Source, Writer},
    pictures::{self, Id, Making, Picture, Store},
    tasks,
    wire::json::Text,
    wording::user as to_user,
    workflow::Param,
};

/// A picture that an order could start from.
#[derive(Clone)]
pub(super) struct Candidate {
    /// Its size is not known until it is loaded.
    pub outline: Outline,
    /// One past the last turn for a picture of the answer that is being made.
    turn: usize,
    source: history::Source,
    /// The files of the pictures that it was made from.
    made_from: Vec<String>,
}

/// The pictures that an order means.
#[derive(Default)]
pub(super) struct Found {
    pub pictures: Vec<Candidate>,
    pub mask: Option<Candidate>,
    /// What the user must be told before they are used.
    pub warnings: Vec<String>,
}

/// The conversation's pictures, oldest first. Their numbers are their places here, from 1.
pub(super) struct Gallery<'c> {
    conversation: &'c Conversation,
    ledger: &'c Ledger,
    pictures: Vec<Candidate>,
    /// The latest link is one that the model made up, or that of a picture that has been deleted.
    ends_in_dead_link: bool,
}

fn drawn_candidate(
    id: Id,
    turn: usize,
    appearance: Appearance,
    workflow: Option<&str>,
    making: &Making,
) -> Candidate {
    Candidate {
        outline: Outline {
            id: Some(id),
            workflow: workflow.map(str::to_owned),
            checkpoint: making.checkpoint.clone(),
            ..Outline::default()
        },
        turn,
        source: history::Source::Drawn {
            id,
            alt: String::new(),
            appearance,
        },
        made_from: making.sources.clone(),
    }
}

impl<'c> Gallery<'c> {
    pub(super) fn new(conversation: &'c Conversation, ledger: &'c Ledger) -> Self {
        let mut pictures = Vec::new();
        let mut ends_in_dead_link = false;
        for (turn, source) in &conversation.history.sources {
            let candidate = match source {
                history::Source::Drawn { id, appearance, .. } => {
                    conversation.records.get(id).map(|record| {
                        let mut candidate = drawn_candidate(
                            *id,
                            *turn,
                            *appearance,
                            Some(&record.workflow),
                            &record.making,
                        );
                        let chosen = record
                            .settings
                            .get(Param::Model.name())
                            .and_then(|model| model.as_str());
                        candidate.outline.checkpoint =
                            candidate.outline.checkpoint.or(chosen.map(str::to_owned));
                        candidate
                    })
                }
                other => Some(Candidate {
                    outline: Outline::default(),
                    turn: *turn,
                    source: other.clone(),
                    made_from: Vec::new(),
                }),
            };
            ends_in_dead_link = candidate.is_none() && ledger.pictures.is_empty();
            pictures.extend(candidate);
        }
        let now = conversation.request.last_index() + 1;
        pictures.extend(ledger.pictures.iter().map(|entry| {
            drawn_candidate(
                entry.id,
                now,
                Appearance::Shown,
                Some(&entry.workflow),
                &entry.making,
            )
        }));
        for (number, picture) in (1..).zip(&mut pictures) {
            let nickname = picture.outline.id.map(|id| format!(" ({})", id.nickname()));
            picture.outline.label = format!("picture {number}{}", nickname.unwrap_or_default());
        }
        Self {
            conversation,
            ledger,
            pictures,
            ends_in_dead_link,
        }
    }

    /// The pictures that the order names, or else those of the latest message that has any.
    pub(super) fn for_edit(&self, order: &Order) -> Result<Found, String> {
        let means_latest = match &order.pictures[..] {
            [] => true,
            [name] => place_in_words(&name.to_lowercase()) == Some(Place::FromEnd(1)),
            _ => false,
        };
        let mut found = Found::default();
        if means_latest {
            self.refuse_after_failure()?;
            found.warnings.extend(self.dead_link_warning()?);
        }
        found.mask = order
            .mask
            .as_ref()
            .map(|name| self.named(name, order.writer))
            .transpose()?;
        found.pictures = if order.pictures.is_empty() {
            self.latest(found.mask.as_ref())?
        } else {
            order
                .pictures
                .iter()
                .map(|name| self.named(name, order.writer))
                .collect::<Result<_, _>>()?
        };
        // A picture counts once: one of ours by its id, any other by its label.
        let mut seen = HashSet::new();
        found
            .pictures
            .retain(|picture| seen.insert(picture.outline.id.ok_or(picture.outline.label.clone())));
        let most = Param::IMAGES.len();
        if found.pictures.len() > most {
            let excess = found.pictures.len() - most;
            found.warnings.push(to_user::too_many_sources(most, excess));
            let prefers_newest = order.pictures.is_empty()
                && found
                    .pictures
                    .iter()
                    .all(|picture| picture.outline.id.is_some());
            if prefers_newest {
                found.pictures.drain(..excess);
            } else {
                found.pictures.truncate(most);
            }
        }
        Ok(found)
    }

    /// Whether a picture is attached to what the user has written since the last answer.
    pub(super) fn has_new_attachment(&self) -> bool {
        let request = &self.conversation.request;
        self.pictures.last().is_some_and(|picture| {
            let is_answered = (picture.turn..request.last_index())
                .any(|turn| request.turn(turn).role() == Role::Assistant);
            matches!(picture.source, history::Source::Attached(_)) && !is_answered
        })
    }

    /// Refuses to edit the latest picture after a failed drawing, since the user means the one that was never drawn.
    fn refuse_after_failure(&self) -> Result<(), String> {
        let has_drawn_since = !self.ledger.pictures.is_empty();
        if self.ledger.lacks_latest
            || (self.conversation.history.ends_in_failure() && !has_drawn_since)
        {
            return Err(to_user::source_not_drawn(
                Some(self.pictures.len()).filter(|count| *count > 0),
            ));
        }
        Ok(())
    }

    fn dead_link_warning(&self) -> Result<Option<String>, String> {
        if !self.ends_in_dead_link {
            Ok(None)
        } else if self.pictures.is_empty() {
            Err(to_user::SOURCE_GONE.into())
        } else {
            Ok(Some(to_user::DEAD_LINK_SKIPPED.into()))
        }
    }

    /// The pictures of the latest message that has any, less those that a later one of them was made from.
    fn latest(&self, mask: Option<&Candidate>) -> Result<Vec<Candidate>, String> {
        let others = self
            .pictures
            .iter()
            .filter(|picture| mask.is_none_or(|mask| mask.outline.label != picture.outline.label));
        let last = others.clone().next_back().ok_or(to_user::NOTHING_TO_EDIT)?;
        let request = &self.conversation.request;
        // Where a frontend folds the whole chat into one turn, each answer's picture stands in the user's text.
        let is_folded = |picture: &Candidate| {
            let is_in_prompt = picture.turn <= request.last_index()
                && request.turn(picture.turn).role() == Role::User;
            is_in_prompt
                && matches!(
                    picture.source,
                    history::Source::Drawn {
                        appearance: Appearance::Shown,
                        ..
                    }
                )
        };
        if is_folded(last) {
            return Ok(vec![last.clone()]);
        }
        let message = others.filter(|picture| picture.turn == last.turn && !is_folded(picture));
        let used: HashSet<&String> = message
            .clone()
            .flat_map(|picture| &picture.made_from)
            .collect();
        let is_superseded = |picture: &&Candidate| {
            picture
                .outline
                .id
                .is_some_and(|id| used.contains(&id.to_string()))
        };
        Ok(message
            .filter(|picture| !is_superseded(picture))
            .cloned()
            .collect())
    }

    /// The picture that a link, a nickname or a place names. Whoever has a link may use its picture, even one of another chat.
    fn named(&self, name: &str, writer: Writer) -> Result<Candidate, String> {
        let linked = Id::in_url(name);
        let name = name.to_lowercase();
        let is_named = |picture: &&Candidate| match (picture.outline.id, linked) {
            (Some(id), Some(linked)) => id == linked,
            (Some(id), None) => name.contains(&id.nickname()),
            (None, _) => false,
        };
        if let Some(picture) = self.pictures.iter().find(is_named) {
            return Ok(picture.clone());
        }
        if let Some(id) = linked {
            let mut picture = drawn_candidate(id, 0, Appearance::Linked, None, &Making::default());
            picture.outline.label = format!("the linked picture ({})", id.nickname());
            return Ok(picture);
        }
        let count = self.pictures.len();
        let place = match place_in_words(&name) {
            _ if count == 0 => return Err(to_user::NOTHING_TO_EDIT.into()),
            Some(Place::FromStart(number)) => number.checked_sub(1),
            Some(Place::FromEnd(number)) => count.checked_sub(number),
            // A model that describes the only picture can mean no other.
            None if count == 1 && writer == Writer::Model => Some(0),
            None => None,
        };
        let picture = place.and_then(|place| self.pictures.get(place));
        picture
            .cloned()
            .ok_or_else(|| to_user::no_such_picture(&name, count))
    }
}

impl Candidate {
    /// The picture with its pixels, or why they cannot be had.
    pub(super) async fn load(
        self,
        conversation: &Conversation,
        store: &Store,
    ) -> Result<Source, String> {
        let stored = async |id| {
            store
                .picture(id)
                .await
                .ok_or(to_user::SOURCE_GONE.to_owned())
        };
        let picture = match self.source {
            history::Source::Drawn { id, .. } => stored(id).await?,
            history::Source::Attached(url) => match linked(Text::new(&url)) {
                Some(id) => stored(id).await?,
                None => {
                    decoded(url.len(), move || {
                        Picture::from_data_url(&Text::new(&url).decode())
                    })
                    .await?
                }
            },
            history::Source::Inline(range) => {
                let content = conversation
                    .history
                    .answers
                    .get(&self.turn)
                    .and_then(|answer| answer.content.as_ref());
                let url =
                    data_url_in(content.map_or("", |content| cut(&content.text, range))).to_owned();
                decoded(url.len(), move || Picture::from_data_url(&url)).await?
            }
        };
        Ok(Source {
            outline: Outline {
                size: picture.size,
                ..self.outline
            },
            picture,
        })
    }
}

async fn decoded(
    size: usize,
    decode: impl FnOnce() -> Result<Picture, pictures::Error> + Send + 'static,
) -> Result<Picture, String> {
    tasks::apart(size, decode)
        .await
        .map_err(|why| why.to_string())
}

/// The picture of ours that an image part links to.
fn linked(url: Text) -> Option<Id> {
    if url.escaped().len() > 4096 {
        None
    } else {
        Id::in_url(&url.decode())
    }
}

/// The data URL in a markdown image or an HTML tag.
fn data_url_in(markup: &str) -> &str {
    let url = markup.split_at(markup.rfind("data:").unwrap_or_default()).1;
    url.split([')', '"', '\'', '>']).next().unwrap_or_default()
}
