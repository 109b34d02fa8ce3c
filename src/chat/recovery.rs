//! What goes into each attempt, and what is left out after a refusal.

use crate::upstream::refusal::{Cause, ImageFault};

/// The most attempts at one round. A round that tries converted images gets one more.
const MAX_ATTEMPTS: usize = 4;

/// Which of the client's images are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Images {
    All,
    /// With those that are neither PNG nor JPEG converted, or left out if they cannot be.
    Readable,
    UserTurns,
    Newest,
    None,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tools {
    None,
    Offered,
    /// The model must call the drawing tool.
    Forced,
}

/// The form in which the model gets our earlier calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Past {
    Calls,
    Notes,
}

/// Whether the model gets to see the latest picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Latest {
    Attached,
    LeftOut,
}

/// What goes into one attempt. Two plans are equal when their requests would be, so a plan never asks for what the
/// request does not have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub tools: Tools,
    pub past: Past,
    pub latest: Latest,
    pub images: Images,
    /// Why images are left out, if any are.
    pub fault: ImageFault,
}

/// How many of the client's images may be left out.
#[derive(Clone, Copy, Default)]
pub struct Removable {
    pub all: usize,
    pub outside_user_turns: usize,
    /// Those that are neither PNG nor JPEG, in a format that we can read.
    pub convertible: usize,
    /// Those in a format that we cannot read either.
    pub unknown: usize,
}

impl Plan {
    /// The client's request as it came.
    pub const BARE: Self = Self {
        tools: Tools::None,
        past: Past::Notes,
        latest: Latest::LeftOut,
        images: Images::All,
        fault: ImageFault::Blind,
    };

    fn unforced(self) -> Self {
        if self.tools == Tools::Forced {
            Self {
                tools: Tools::Offered,
                ..self
            }
        } else {
            self
        }
    }

    fn without_latest(self) -> Self {
        Self {
            latest: Latest::LeftOut,
            ..self
        }
    }

    fn without_calls(self) -> Self {
        Self {
            past: Past::Notes,
            ..self.unforced()
        }
    }

    fn without_tools(self) -> Self {
        Self {
            tools: Tools::None,
            past: Past::Notes,
            ..self
        }
    }

    fn without_ours(self) -> Self {
        self.without_tools().without_latest()
    }

    fn with_images(self, images: Images, fault: ImageFault, removable: Removable) -> Self {
        let loses_more = match images {
            _ if self.images == Images::None => false,
            Images::Readable => self.images == Images::All,
            Images::Newest => removable.all > 1,
            Images::UserTurns => removable.outside_user_turns > 0 && self.images == Images::All,
            Images::All | Images::None => removable.all > 0,
        };
        if loses_more {
            Self {
                images,
                fault,
                ..self.without_latest()
            }
        } else {
            self.without_latest()
        }
    }
}

/// What a round's refusals said of the model. It counts only once an attempt has succeeded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Lessons {
    pub is_blind: bool,
    pub has_no_tools: bool,
    /// Our tools were left out because the server failed on a call twice, which the user must be told.
    pub calls_failed: bool,
}

/// Owns the plan through all rounds of an answer. What one round had to leave out stays out of the next.
pub struct Recovery {
    plan: Plan,
    removable: Removable,
    /// [`Past::Notes`] once the server has refused our earlier calls.
    best_past: Past,
    /// The plans of this round that were refused.
    tried: Vec<Plan>,
    /// The last plan that a refusal gave a reason for. A guess that did not help is taken back, so that nothing is
    /// blamed that was not the cause.
    reasoned: Plan,
    lessons: Lessons,
}

impl Recovery {
    pub fn new(plan: Plan, removable: Removable) -> Self {
        Self {
            plan,
            removable,
            best_past: Past::Calls,
            tried: Vec::new(),
            reasoned: plan,
            lessons: Lessons::default(),
        }
    }

    /// What goes into the next attempt.
    pub fn plan(&self) -> Plan {
        self.plan
    }

    /// What this round's refusals have said so far.
    pub fn lessons(&self) -> Lessons {
        self.lessons
    }

    /// The plan with which a round begins. `earlier_calls` is the number of our calls that its request can replay.
    pub fn first_plan(&self, earlier_calls: usize) -> Plan {
        let can_replay = self.plan.tools != Tools::None && earlier_calls > 0;
        Plan {
            past: if can_replay {
                self.best_past
            } else {
                Past::Notes
            },
            ..self.plan
        }
    }

    /// Moves on to [`Self::first_plan`].
    pub fn begin_round(&mut self, earlier_calls: usize) {
        self.plan = self.first_plan(earlier_calls);
        self.reasoned = self.plan;
        self.tried.clear();
        self.lessons = Lessons::default();
    }

    /// A tool is forced for one round, never two.
    pub fn end_round(&mut self) {
        self.plan = self.plan.unforced();
    }

    /// Moves on to the next plan that could get past `cause`, if there is one.
    pub fn retry(&mut self, cause: Cause) -> Option<Plan> {
        let refused = self.plan;
        let has_repeated = self.tried.last() == Some(&refused)
            || self.tried.windows(2).any(|pair| pair[0] == pair[1]);
        self.tried.push(refused);
        let has_converted = self.removable.convertible > 0
            && self
                .tried
                .iter()
                .any(|plan| plan.images == Images::Readable);
        let attempts_left = MAX_ATTEMPTS + usize::from(has_converted) - self.tried.len();
        if attempts_left == 0 {
            return None;
        }
        // A model that garbles a call seldom does so twice.
        if cause == Cause::CallFailed && refused.tools != Tools::None && !has_repeated {
            return Some(refused);
        }
        let mut options = self.options(refused, cause);
        // If the request has nothing to leave out for this cause, the refusal was misread.
        let is_misread = options.is_empty()
            && !matches!(cause, Cause::Final | Cause::ContextFull | Cause::CallFailed);
        let is_guess = cause == Cause::Unknown || is_misread;
        if is_guess {
            options = self.options(self.reasoned, Cause::Unknown);
        }
        // The last attempt leaves out all that could help.
        let next = *if attempts_left == 1 {
            options.last()
        } else {
            options.first()
        }?;
        if !is_guess {
            self.reasoned = next;
            self.lessons.is_blind |= cause == Cause::Image(ImageFault::Blind);
            self.lessons.has_no_tools |= cause == Cause::NoTools;
            self.lessons.calls_failed |= cause == Cause::CallFailed && next.tools == Tools::None;
        }
        if refused.past == Past::Calls && next.past == Past::Notes {
            self.best_past = Past::Notes;
        }
        self.plan = next;
        Some(next)
    }

    /// The plans not yet tried that could get past `cause`, the most sparing first.
    fn options(&self, from: Plan, cause: Cause) -> Vec<Plan> {
        let images = |images, fault| from.with_images(images, fault, self.removable);
        let unshown = from.without_latest();
        let no_images = images(Images::None, ImageFault::NotAccepted);
        let mut options = match cause {
            Cause::Final => vec![],
            Cause::ContextFull => vec![unshown, from.without_ours()],
            Cause::Image(fault @ ImageFault::Blind) => vec![images(Images::None, fault)],
            Cause::Image(ImageFault::NotAccepted) => vec![unshown, no_images],
            Cause::Image(fault @ ImageFault::WrongRole) => {
                vec![
                    images(Images::UserTurns, fault),
                    images(Images::None, fault),
                ]
            }
            Cause::Image(fault) => vec![
                unshown,
                images(Images::Newest, fault),
                images(Images::None, fault),
            ],
            Cause::NoTools => vec![from.without_tools()],
            Cause::ToolChoice => vec![from.unforced(), from.without_tools()],
            Cause::History | Cause::Tool | Cause::CallFailed => {
                vec![from.without_calls(), from.without_tools()]
            }
            Cause::Unknown if no_images == unshown => {
                vec![
                    unshown.unforced(),
                    unshown.without_calls(),
                    from.without_ours(),
                ]
            }
            // Our picture must not cost the user theirs.
            Cause::Unknown if from.latest == Latest::Attached => {
                vec![from.without_ours(), no_images, no_images.without_tools()]
            }
            Cause::Unknown => vec![no_images, from.without_ours(), no_images.without_tools()],
        };
        let may_be_the_format = match cause {
            Cause::Image(ImageFault::Unreadable) => {
                self.removable.convertible + self.removable.unknown > 0
            }
            Cause::Image(ImageFault::NotAccepted) | Cause::Unknown => {
                self.removable.convertible > 0
            }
            _ => false,
        };
        if may_be_the_format && from.images == Images::All {
            let readable = images(Images::Readable, ImageFault::Unreadable);
            // Converting costs nothing, so it comes first. Leaving an image out comes after our own picture has gone.
            if self.removable.unknown == 0 {
                let converted = Plan {
                    latest: from.latest,
                    ..readable
                };
                options.insert(0, converted);
            } else if options.first() == Some(&unshown) {
                options.insert(1, readable);
            } else {
                options.insert(0, readable);
            }
        }
        options.retain(|plan| !self.tried.contains(plan));
        options
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The plans that follow when each attempt is refused for the next of `causes`.
    fn course(first: Plan, images: usize, causes: &[Cause]) -> Vec<(Tools, Past, Images)> {
        let mut recovery = Recovery::new(
            first,
            Removable {
                all: images,
                ..Removable::default()
            },
        );
        recovery.begin_round(1);
        let plans = causes.iter().map_while(|&cause| recovery.retry(cause));
        plans
            .map(|plan| (plan.tools, plan.past, plan.images))
            .collect()
    }

    #[test]
    fn each_cause_has_its_course() {
        use Cause::{CallFailed, ContextFull, Final, History, Image, NoTools, ToolChoice, Unknown};
        let offered = Plan {
            tools: Tools::Offered,
            ..Plan::BARE
        };
        let forced = Plan {
            tools: Tools::Forced,
            ..Plan::BARE
        };
        let with_tools = |images| (Tools::Offered, Past::Calls, images);
        let no_calls = (Tools::Offered, Past::Notes, Images::All);
        let no_tools = |images| (Tools::None, Past::Notes, images);
        let too_many = Image(ImageFault::TooMany);
        let rows: [(Plan, usize, &[Cause], &[_]); 9] = [
            (offered, 2, &[Final], &[]),
            (offered, 2, &[ContextFull; 2], &[no_tools(Images::All)]),
            (
                offered,
                2,
                &[too_many; 2],
                &[with_tools(Images::Newest), with_tools(Images::None)],
            ),
            (
                offered,
                1,
                &[NoTools, Image(ImageFault::Blind)],
                &[no_tools(Images::All), no_tools(Images::None)],
            ),
            (forced, 0, &[ToolChoice], &[with_tools(Images::All)]),
            (
                offered,
                0,
                &[History; 3],
                &[no_calls, no_tools(Images::All)],
            ),
            (
                offered,
                1,
                &[Unknown; 5],
                &[
                    with_tools(Images::None),
                    no_tools(Images::All),
                    no_tools(Images::None),
                ],
            ),
            (
                offered,
                1,
                &[CallFailed; 4],
                &[with_tools(Images::All), no_calls, no_tools(Images::All)],
            ),
            (Plan::BARE, 1, &[CallFailed], &[]),
        ];
        for (first, images, causes, expected) in rows {
            assert_eq!(course(first, images, causes), expected, "{causes:?}");
        }
    }
}
