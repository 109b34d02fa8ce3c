//! What a conversation's earlier turns hold: our pictures, other images, and lines of ours.

use std::{collections::BTreeMap, ops::Range};

use bytes::Bytes;

use super::{
    markup::{self, Appearance, MAX_MARKS, Mark, Marks, Scope, cut},
    speaker, words,
};
use crate::{
    api::{Part, Request, Role, ThoughtField, Turn},
    pictures::Id,
    wire::json::Text,
    wording::{
        self,
        user::{NEWEST_KEPT, NOT_CHANGED, PROGRESS},
    },
};

/// An assistant turn that cannot go to the upstream as it is.
pub struct PastAnswer {
    /// None when only the reasoning changes.
    pub content: Option<Content>,
    /// The reasoning that had progress lines, without them.
    pub thoughts: Vec<(ThoughtField, String)>,
}

pub struct Content {
    pub text: String,
    pub marks: Marks,
    /// Whether the turn has images beside its text that no link shows to be ours.
    pub has_other_images: bool,
}

/// A picture that an edit could start from.
#[derive(Clone)]
pub enum Source {
    /// A link to a picture of ours, if a record bears that out.
    Drawn {
        id: Id,
        alt: String,
        appearance: Appearance,
    },
    /// An image part, by its URL as a JSON string.
    Attached(Bytes),
    /// Image data that another tool has put in an answer, by where it stands in that answer's text.
    Inline(Range<usize>),
}

/// An image part outside the assistant's turns.
pub struct Image {
    pub turn: usize,
    pub part: usize,
    pub role: Role,
    /// As a JSON string.
    pub url: Bytes,
}

#[derive(Debug)]
pub struct TooManyMarks;

/// Everything here is in the order of the conversation, and the keys are indexes of turns.
#[derive(Default)]
pub struct History {
    pub answers: BTreeMap<usize, PastAnswer>,
    /// The new texts of other turns, by the index of their part.
    pub reworded: BTreeMap<usize, Vec<(usize, String)>>,
    pub sources: Vec<(usize, Source)>,
    pub images: Vec<Image>,
    /// How many of `images` the user has been told about in a 📎 line.
    pub told: usize,
    /// The turn in which a new picture last failed, and how many `sources` came before that. It is cleared by a later
    /// answer that tells of a failed edit.
    failed_drawing: Option<(usize, usize)>,
    /// How many marks, images and edits have been counted against [`MAX_MARKS`].
    mark_count: usize,
}

/// What is taken out of the turns that are not the assistant's.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cleaning {
    /// Our pictures, which a model would imitate. Our notes stay, since a user who quotes one is asking about it.
    Pictures,
    /// Our notes too, where the frontend has folded the whole chat into one turn.
    FoldedChat,
    /// Our addresses and image data too, and inside code as well. This is for side requests.
    Everything,
}

impl History {
    /// With [`Scope::Everything`], no image data and no address of ours is left anywhere.
    pub fn read(request: &Request, scope: Scope) -> Result<Self, TooManyMarks> {
        let cleaning = match scope {
            Scope::Everything => Cleaning::Everything,
            Scope::Prose if request.turns().any(|turn| turn.role() == Role::Assistant) => {
                Cleaning::Pictures
            }
            Scope::Prose => Cleaning::FoldedChat,
        };
        let mut history = Self::default();
        for (index, turn) in request.turns().enumerate() {
            match turn.role() {
                Role::Assistant => history.read_answer(request, index, scope)?,
                role => {
                    for (place, part) in turn.parts().enumerate() {
                        match part {
                            Part::Text(text) => {
                                history.read_text(index, place, role, text, cleaning)?
                            }
                            Part::Image(url) => history.read_image(
                                index,
                                place,
                                role,
                                request.body().slice_ref(url.quoted()),
                            )?,
                            Part::Other => {}
                        }
                    }
                }
            }
        }
        Ok(history)
    }

    /// The links to pictures of ours, each with its turn and its alt text.
    pub fn drawn(&self) -> impl DoubleEndedIterator<Item = (usize, Id, &str)> {
        self.sources
            .iter()
            .filter_map(|(turn, source)| match source {
                Source::Drawn { id, alt, .. } => Some((*turn, *id, alt.as_str())),
                Source::Attached(_) | Source::Inline(_) => None,
            })
    }

    /// Whether the last thing that was to be drawn has failed.
    pub fn ends_in_failure(&self) -> bool {
        self.failed_drawing
            .is_some_and(|(_, before)| before == self.sources.len())
    }

    fn count(&mut self, marks: usize) -> Result<(), TooManyMarks> {
        self.mark_count += marks;
        if self.mark_count > MAX_MARKS {
            Err(TooManyMarks)
        } else {
            Ok(())
        }
    }

    fn read_image(
        &mut self,
        turn: usize,
        part: usize,
        role: Role,
        url: Bytes,
    ) -> Result<(), TooManyMarks> {
        if role != Role::System {
            self.sources.push((turn, Source::Attached(url.clone())));
        }
        self.images.push(Image {
            turn,
            part,
            role,
            url,
        });
        self.count(1)
    }

    /// Takes in what a mark says of the conversation.
    fn note(&mut self, turn: usize, text: &str, range: &Range<usize>, mark: &Mark) {
        match mark {
            Mark::Picture {
                id,
                alt,
                appearance,
            } => {
                let alt = wording::shorten(cut(text, alt.clone()), 200);
                self.sources.push((
                    turn,
                    Source::Drawn {
                        id: *id,
                        alt,
                        appearance: *appearance,
                    },
                ));
            }
            Mark::Address(Some(id)) => {
                self.sources.push((
                    turn,
                    Source::Drawn {
                        id: *id,
                        alt: String::new(),
                        appearance: Appearance::Linked,
                    },
                ));
            }
            Mark::ImageData { .. } => self.sources.push((turn, Source::Inline(range.clone()))),
            Mark::Note if cut(text, range.clone()).contains(NOT_CHANGED) => {
                self.failed_drawing = self.failed_drawing.filter(|(failed, _)| *failed == turn);
            }
            Mark::Note if wording::user::tells_of_failed_drawing(cut(text, range.clone())) => {
                self.failed_drawing = Some((turn, self.sources.len()));
            }
            Mark::Clip => {
                let spared = usize::from(cut(text, range.clone()).contains(NEWEST_KEPT));
                self.told = self.images.len().saturating_sub(spared);
            }
            Mark::Address(None) | Mark::Note | Mark::Progress => {}
        }
    }

    fn read_answer(
        &mut self,
        request: &Request,
        index: usize,
        scope: Scope,
    ) -> Result<(), TooManyMarks> {
        let turn = request.turn(index);
        let with_progress = turn
            .thoughts()
            .filter(|(_, thought)| markup::may_be_ours(thought.escaped()));
        let thoughts: Vec<_> = with_progress
            .filter_map(|(field, thought)| Some((field, without_progress(&thought.decode())?)))
            .collect();
        let content = self.read_content(request, index, scope)?;
        if content.is_some() || !thoughts.is_empty() {
            self.answers.insert(index, PastAnswer { content, thoughts });
            self.count(1)?;
        }
        Ok(())
    }

    fn read_content(
        &mut self,
        request: &Request,
        index: usize,
        scope: Scope,
    ) -> Result<Option<Content>, TooManyMarks> {
        let turn = request.turn(index);
        let has_images = turn.images().next().is_some();
        if !has_images
            && !turn
                .texts()
                .any(|text| markup::may_have_marks(text.escaped()))
        {
            return Ok(None);
        }
        let text = whole_text(turn);
        let mut marks = markup::scan(&text, scope);
        self.count(marks.len())?;
        marks.retain(|(_, mark)| scope == Scope::Everything || !matches!(mark, Mark::Address(_)));
        if !has_images && marks.is_empty() {
            return Ok(None);
        }
        for (range, mark) in &marks {
            self.note(index, &text, range, mark);
        }
        let has_other_images = has_images
            && !marks
                .iter()
                .any(|(_, mark)| matches!(mark, Mark::Picture { .. }));
        if has_other_images {
            for url in turn.images() {
                self.sources.push((
                    index,
                    Source::Attached(request.body().slice_ref(url.quoted())),
                ));
                self.count(1)?;
            }
        }
        Ok(Some(Content {
            text,
            marks,
            has_other_images,
        }))
    }

    /// Notes the new text of a part outside the assistant's turns, if it needs one.
    fn read_text(
        &mut self,
        turn: usize,
        part: usize,
        role: Role,
        text: Text,
        cleaning: Cleaning,
    ) -> Result<(), TooManyMarks> {
        let may_have_marks = match cleaning {
            Cleaning::Everything => markup::may_have_marks(text.escaped()),
            Cleaning::Pictures | Cleaning::FoldedChat => markup::may_be_ours(text.escaped()),
        };
        let may_ask = role == Role::User
            && cleaning != Cleaning::Everything
            && words::may_ask_for_image(text);
        if !may_have_marks && !may_ask {
            return Ok(());
        }
        let old = text.decode();
        let mut new = None;
        if may_have_marks {
            new = self.clean(turn, role, &old, cleaning)?;
        }
        if may_ask {
            new = words::reword_image_command(new.as_deref().unwrap_or(&old)).or(new);
        }
        if let Some(new) = new {
            self.reworded.entry(turn).or_default().push((part, new));
            self.count(1)?;
        }
        Ok(())
    }

    /// The text without what is ours, if it has any.
    fn clean(
        &mut self,
        turn: usize,
        role: Role,
        text: &str,
        cleaning: Cleaning,
    ) -> Result<Option<String>, TooManyMarks> {
        let cleans_all = cleaning == Cleaning::Everything;
        let scope = if cleans_all {
            Scope::Everything
        } else {
            Scope::Prose
        };
        let marks = markup::scan(text, scope);
        self.count(marks.len())?;
        let is_folded =
            cleaning == Cleaning::FoldedChat && speaker::names_in(text).next().is_some();
        let mut cleaned = String::new();
        let mut at = 0;
        for (range, mark) in &marks {
            let stand_in = match mark {
                Mark::Picture {
                    alt, appearance, ..
                } if *appearance == Appearance::Shown || cleans_all => {
                    wording::model::picture_was_here(cut(text, alt.clone()))
                }
                Mark::ImageData { alt } if cleans_all => {
                    wording::model::image_was_here(cut(text, alt.clone()))
                }
                Mark::Address(_) if cleans_all => String::new(),
                Mark::Clip | Mark::Note | Mark::Progress if is_folded || cleans_all => {
                    String::new()
                }
                // A link that the user has pasted stays as it is, and is a picture to start from.
                Mark::Picture { .. } | Mark::Address(_) if role == Role::User => {
                    self.note(turn, text, range, mark);
                    continue;
                }
                _ => continue,
            };
            if role == Role::User {
                self.note(turn, text, range, mark);
            }
            cleaned.extend([cut(text, at..range.start), &stand_in]);
            at = end_of_mark(text, range, mark);
        }
        Ok(if at > 0 {
            Some(cleaned + cut(text, at..text.len()))
        } else {
            None
        })
    }
}

/// Where a mark ends, counting the blank line that we write after a note.
pub(super) fn end_of_mark(text: &str, range: &Range<usize>, mark: &Mark) -> usize {
    let has_blank_line = matches!(mark, Mark::Clip | Mark::Note)
        && cut(text, range.end..text.len()).starts_with('\n');
    range.end + usize::from(has_blank_line)
}

/// All texts of a turn as one.
pub(super) fn whole_text(turn: Turn) -> String {
    let mut texts = turn.texts().map(Text::decode);
    let first = texts.next().unwrap_or_default().into_owned();
    texts.fold(first, |whole, text| whole + "\n\n" + &text)
}

fn without_progress(reasoning: &str) -> Option<String> {
    let kept: String = reasoning
        .split_inclusive('\n')
        .filter(|line| !line.starts_with(PROGRESS))
        .collect();
    if kept.len() < reasoning.len() {
        Some(kept)
    } else {
        None
    }
}
