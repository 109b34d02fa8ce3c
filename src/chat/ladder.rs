//! What to leave out of a request that was refused.

use crate::upstream::refusal::{Cause, ImageFault};

const MAX_ATTEMPTS: usize = 4;

/// Which of the client's images are sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Images {
    All,
    UserTurns,
    Newest,
    None,
}

/// What goes into one attempt. A flag is only ever set when the request has that thing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    pub tools: bool,
    pub forced: bool,
    /// Our earlier calls as calls, and not as notes.
    pub replay: bool,
    /// The latest picture, attached for the model to see.
    pub shown: bool,
    pub images: Images,
    pub fault: ImageFault,
}

/// The client's images that may be left out.
#[derive(Clone, Copy, Default)]
pub struct Removable {
    pub all: usize,
    pub outside_user_turns: usize,
}

impl Plan {
    fn without_tools(self) -> Self {
        Self { tools: false, forced: false, replay: false, ..self }
    }

    fn without_ours(self) -> Self {
        Self { shown: false, ..self.without_tools() }
    }

    fn with_images(self, images: Images, fault: ImageFault, removable: Removable) -> Self {
        let loses_more = match images {
            _ if self.images == Images::None => false,
            Images::Newest => removable.all > 1,
            Images::UserTurns => removable.outside_user_turns > 0 && self.images == Images::All,
            _ => removable.all > 0,
        };
        if loses_more { Self { shown: false, images, fault, ..self } } else { Self { shown: false, ..self } }
    }
}

/// The attempts of one round.
pub struct Ladder {
    removable: Removable,
    tried: Vec<Plan>,
    /// The last plan that a refusal gave a reason for. A guess that did not help is taken back, so that nothing is
    /// blamed that was not the cause.
    reasoned: Plan,
    pub blind: bool,
    pub no_tools: bool,
}

impl Ladder {
    pub fn new(plan: Plan, removable: Removable) -> Self {
        Self { removable, tried: Vec::new(), reasoned: plan, blind: false, no_tools: false }
    }

    /// What to try after `refused` failed, if anything.
    pub fn next(&mut self, refused: Plan, cause: Cause) -> Option<Plan> {
        self.tried.push(refused);
        let mut rungs = self.rungs(refused, cause);
        // What the words point at is not in the request, so they were misread.
        let is_guess =
            cause == Cause::Unknown || (rungs.is_empty() && !matches!(cause, Cause::Final | Cause::ContextFull));
        if is_guess {
            rungs = self.rungs(self.reasoned, Cause::Unknown);
        }
        // The last attempt leaves out all that could help.
        let next = *match MAX_ATTEMPTS - self.tried.len() {
            0 => None,
            1 => rungs.last(),
            _ => rungs.first(),
        }?;
        if !is_guess {
            self.reasoned = next;
            self.blind |= cause == Cause::Image(ImageFault::Blind);
            self.no_tools |= cause == Cause::NoTools;
        }
        Some(next)
    }

    /// The plans not yet tried that could get past `cause`, the most sparing first.
    fn rungs(&self, from: Plan, cause: Cause) -> Vec<Plan> {
        let images = |images, fault| from.with_images(images, fault, self.removable);
        let (unshown, no_images) = (Plan { shown: false, ..from }, images(Images::None, ImageFault::NotAccepted));
        let mut rungs = match cause {
            Cause::Final => vec![],
            Cause::ContextFull => vec![unshown, from.without_ours()],
            Cause::Image(fault @ ImageFault::Blind) => vec![images(Images::None, fault)],
            Cause::Image(ImageFault::NotAccepted) => vec![unshown, no_images],
            Cause::Image(fault @ ImageFault::WrongRole) => {
                vec![images(Images::UserTurns, fault), images(Images::None, fault)]
            }
            Cause::Image(fault) => vec![unshown, images(Images::Newest, fault), images(Images::None, fault)],
            Cause::NoTools => vec![from.without_tools()],
            Cause::ToolChoice => vec![Plan { forced: false, ..from }, from.without_tools()],
            Cause::History | Cause::Tool => vec![Plan { replay: false, forced: false, ..from }, from.without_tools()],
            Cause::Unknown if no_images == unshown => {
                vec![
                    Plan { forced: false, ..unshown },
                    Plan { replay: false, forced: false, ..unshown },
                    from.without_ours(),
                ]
            }
            // Our picture must not cost the user theirs.
            Cause::Unknown if from.shown => vec![from.without_ours(), no_images, no_images.without_tools()],
            Cause::Unknown => vec![no_images, from.without_ours(), no_images.without_tools()],
        };
        rungs.retain(|plan| !self.tried.contains(plan));
        rungs
    }
}
