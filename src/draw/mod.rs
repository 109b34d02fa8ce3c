//! One order to one finished picture. The tools, the commands, the Images API and the command line all come here.

mod attempts;
mod catalog;
mod discretion;
mod ingredients;
pub mod journal;
mod names;
mod order;
pub mod preset;
mod promise;
pub mod recipe;
mod report;
mod review;
mod tool;

use std::{fmt, sync::Arc};

pub use catalog::{Catalog, CatalogSnapshot};
use hyper::header::HeaderMap;
pub use order::{Arguments, Order, Writer, as_text};
pub use promise::{Habits, Promise};
pub use recipe::{Outline, Recipe, Terms};
use tokio::sync::{Semaphore, watch};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
pub use tool::Tool;

use crate::{
    comfy::{self, Comfy},
    config::Config,
    gpu::{self, Gpu},
    metrics::Metrics,
    net::Failure,
    pictures::{Call, Id, Origin, Picture, Record},
    upstream::{self, Upstream},
    wording::{self, user as to_user},
};

pub const MAX_WAITING: usize = 64;
/// Many times what any text encoder reads.
pub const MAX_PROMPT: usize = 64 * 1024;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{MAX_WAITING} drawings are waiting already. Try again later")]
    Busy,
    #[error("there is no workflow for it: {0}")]
    NoWorkflow(String),
    #[error("the prompt is missing or empty")]
    NoPrompt,
    #[error("the prompt is longer than 64 KiB")]
    LongPrompt,
    #[error("{0}")]
    Invalid(String),
    #[error("ComfyUI ran out of memory{0}")]
    OutOfMemory(String),
    #[error(transparent)]
    Gpu(#[from] gpu::Error),
    #[error(transparent)]
    Comfy(#[from] comfy::Error),
    #[error("drawthru failed inside; see its log")]
    Crashed,
}

/// A picture to start from.
#[derive(Clone)]
pub struct Source {
    pub outline: Outline,
    pub picture: Picture,
}

impl Source {
    /// A picture that came from outside, of which nothing else is known.
    pub fn new(label: String, picture: Picture) -> Self {
        let outline = Outline {
            label,
            size: picture.size,
            ..Outline::default()
        };
        Self { outline, picture }
    }
}

/// An order with all that comes with it.
#[derive(Default)]
pub struct Commission {
    pub order: Order,
    pub sources: Vec<Source>,
    pub mask: Option<Picture>,
    /// The style that the conversation has chosen so far.
    pub style: Option<String>,
    pub reviewer: Option<String>,
    /// The client's, for an upstream that has no key of its own in our settings.
    pub credentials: HeaderMap,
    /// Gives the drawing its seed, and its pictures their names.
    pub promise: Option<Promise>,
}

impl Commission {
    fn terms(&self) -> Terms<'_> {
        Terms {
            order: &self.order,
            sources: self.sources.iter().map(|source| &source.outline).collect(),
            has_mask: self.mask.is_some(),
            style: self.style.as_deref(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    WaitingForGpu,
    Unloading,
    StartingComfy,
    Job(comfy::Progress),
    Reviewing,
    Retrying(usize),
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::WaitingForGpu => f.write_str(to_user::WAITING_FOR_ANSWERS),
            Self::Unloading => f.write_str(to_user::UNLOADING),
            Self::StartingComfy => f.write_str(to_user::STARTING),
            Self::Job(comfy::Progress::Queued { ahead }) => f.write_str(&to_user::queued(ahead)),
            Self::Job(comfy::Progress::Running) => f.write_str(to_user::DRAWING),
            Self::Job(comfy::Progress::Step(step, steps)) => {
                f.write_str(&to_user::step(step, steps))
            }
            Self::Reviewing => f.write_str(to_user::REVIEWING),
            Self::Retrying(attempt) => f.write_str(&to_user::retrying(attempt)),
        }
    }
}

pub struct Finished {
    /// Never empty.
    pub pictures: Vec<(Id, Picture)>,
    /// Why each of the job's other outputs is missing.
    pub lost: Vec<String>,
    pub order: Order,
    pub recipe: Recipe,
    verdicts: Vec<String>,
    promise: Option<Promise>,
}

impl Finished {
    /// The workflow, the size, the seed and the like, for a person.
    pub fn summary(&self) -> String {
        self.recipe.summary(self.pictures[0].1.size)
    }

    /// What the user must be told beside the pictures.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let lost = self.lost.iter().map(|why| to_user::output_lost(why));
        self.recipe.notes.remarks.iter().cloned().chain(lost)
    }

    /// What the model is told of the drawing. A promise that was kept keeps its words too.
    pub fn tool_result(&self) -> String {
        if let Some(promise) = &self.promise
            && promise.is_kept_by(self)
        {
            return promise.tool_result();
        }
        wording::model::drawn(&wording::model::Drawn {
            names: self.pictures.iter().map(|(id, _)| id.nickname()).collect(),
            verdicts: &self.verdicts,
            lost: &self.lost,
            ..self.recipe.for_model(Some(self.pictures[0].1.size))
        })
    }

    /// What is stored beside each of the pictures.
    pub fn record(&self, call: Call, origin: Origin) -> Record {
        let Recipe {
            workflow,
            values,
            own,
            making,
            ..
        } = self.recipe.clone();
        let settings = values
            .into_iter()
            .map(|(param, value)| (param.to_string(), value))
            .chain(own);
        Record::new(workflow, settings.collect(), making, call, origin)
    }
}

/// A drawing under way. It goes on whether or not it is awaited, and is cancelled by being dropped.
pub struct Drawing {
    progress: watch::Receiver<Option<Progress>>,
    task: AbortOnDropHandle<Result<Finished, Error>>,
}

impl Drawing {
    /// Passes over the progress so far.
    pub fn skip_report(&mut self) {
        self.progress.mark_unchanged();
    }

    /// Waits for the picture, reporting on the way.
    pub async fn finish(mut self, mut report: impl FnMut(Progress)) -> Result<Finished, Error> {
        loop {
            tokio::select! {
                biased;
                Ok(()) = self.progress.changed() => self.progress.borrow_and_update().into_iter().for_each(&mut report),
                done = &mut self.task => return done.unwrap_or(Err(Error::Crashed)),
            }
        }
    }
}

/// Everything that drawing takes.
pub struct Studio {
    pub(crate) config: Arc<Config>,
    /// For reviews, and for checking keys.
    pub(crate) upstream: Arc<Upstream>,
    pub(crate) comfy: Comfy,
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) metrics: Arc<Metrics>,
    /// What must end before the process does.
    pub(crate) tasks: TaskTracker,
    /// Cancelled when the process can wait no longer for drawings.
    pub(crate) closing: CancellationToken,
    /// One for each drawing that may wait or run.
    pub(crate) places: Semaphore,
    pub(crate) habits: Habits,
    pub(crate) journal: journal::Journal,
}

impl Studio {
    /// Starts a drawing.
    pub fn draw(self: &Arc<Self>, commission: Commission) -> Drawing {
        let (report, progress) = watch::channel(None);
        let task = self
            .tasks
            .spawn(attempts::run(self.clone(), commission, report));
        Drawing {
            progress,
            task: AbortOnDropHandle::new(task),
        }
    }

    /// Where the upstream's keys are the only ones, a client that could not chat cannot draw either.
    pub async fn vouch_for(&self, headers: &HeaderMap) -> Result<(), Failure> {
        if self.config.allow_anonymous || !self.config.api_keys.is_empty() {
            return Ok(());
        }
        self.upstream
            .vouch_for(&upstream::credentials(headers))
            .await
    }

    /// Whether llama-swap may run ComfyUI, so that a request for the language model would stop a drawing.
    pub fn may_be_evicted(&self) -> bool {
        self.comfy.hosted_id().is_some()
    }

    /// The model that reviews for a chat with `model`, if any does.
    pub fn reviewer(&self, model: Option<&str>) -> Option<String> {
        let review = &self.config.review;
        if !review.enabled {
            return None;
        }
        review.model.as_deref().or(model).map(str::to_owned)
    }
}
