//! The course of one drawing: the GPU, the job, the review, and again if need be.

use std::sync::Arc;

use tokio::{sync::watch, time::Instant};

use super::{Error, Finished, Order, Progress, Shelf, Studio, report::Report, settings};
use crate::{
    comfy,
    gpu::{Share, Side},
    pictures::{Id, Picture},
    wording::model as say,
    workflow::{Param, Values, Workflow},
};

struct Course<'a> {
    studio: &'a Studio,
    order: &'a Order,
    progress: watch::Sender<Option<Progress>>,
    report: Report,
    hosted: bool,
}

pub(super) async fn run(
    studio: Arc<Studio>,
    order: Order,
    progress: watch::Sender<Option<Progress>>,
) -> Result<Finished, Error> {
    let mut course =
        Course { studio: &studio, order: &order, progress, report: Report::new(studio.clone()), hosted: false };
    let outcome = course.run().await;
    course.report.outcome = if outcome.is_ok() { "done" } else { "failed" };
    match &outcome {
        // These may quote the prompt.
        Err(Error::Invalid(_) | Error::Comfy(comfy::Error::Rejected(_) | comfy::Error::Failed(_))) | Ok(_) => {}
        Err(why) => tracing::warn!("{why}"),
    }
    outcome
}

impl Course<'_> {
    async fn run(&mut self) -> Result<Finished, Error> {
        let (studio, order) = (self.studio, self.order);
        let _place = studio.places.try_acquire().map_err(|_| Error::Busy)?;
        settings::given_text(&order.arguments, "prompt").ok_or(Error::NoPrompt)?;
        // A ComfyUI that llama-swap runs cannot be asked anything until it has the GPU.
        self.hosted = studio.comfy.hosted_and_running().await.is_some();
        let turn = if self.hosted { Some(self.take_turn().await?) } else { None };
        // On a shared GPU this also spares the language model an unload for a ComfyUI that is down.
        if (self.hosted
            || studio.gpu.is_shared()
            || studio.catalog.shelf().built_in
            || studio.catalog.shelf().installed.is_none())
            && let Err(why) = studio.catalog.ask_comfy().await
            && (matches!(why, comfy::Error::Unreachable { .. }) || studio.catalog.shelf().workflows.is_empty())
        {
            return Err(why.into());
        }
        let shelf = studio.catalog.shelf();
        let workflow = settings::choose_workflow(&shelf, order)?;
        self.report.workflow.clone_from(&workflow.name);
        let values = settings::values(workflow, order)?;
        let pictures = self.render(workflow, &values, turn).await.map_err(|error| match error {
            Error::Comfy(comfy::Error::OutOfMemory) => Error::OutOfMemory(advice(&shelf, workflow, &values)),
            other => other,
        })?;
        let mut finished = Finished { pictures, workflow: workflow.name.clone(), values, verdicts: Vec::new() };
        // A retry is a new seed, so there can be none when the seed is the caller's or the workflow's.
        let may_retry = workflow.uses(Param::Seed) && settings::given_seed(&order.arguments).is_none();
        if let Some(reviewer) = order.reviewer.as_deref().filter(|_| may_retry) {
            self.improve(&mut finished, workflow, reviewer).await;
        }
        Ok(finished)
    }

    async fn improve(&mut self, kept: &mut Finished, workflow: &Workflow, reviewer: &str) {
        let (studio, credentials) = (self.studio, &self.order.credentials);
        let last = studio.config.review.max_tries.get();
        for attempt in 1..last {
            // Of a batch the user picks.
            let [(_, picture)] = kept.pictures.as_slice() else { return };
            if studio.upstream.abilities_for_images(reviewer, credentials).await.blind {
                return;
            }
            self.tell(Progress::Reviewing);
            let Some(verdict) = studio.review(reviewer, kept.prompt(), picture, credentials).await else { return };
            kept.verdicts.push(say::verdict(attempt, verdict.keep, &verdict.reason));
            if verdict.keep {
                return;
            }
            self.tell(Progress::Retrying(attempt + 1));
            let mut values = kept.values.clone();
            values.insert(Param::Seed, settings::random_seed());
            match self.render(workflow, &values, None).await {
                Ok(pictures) => (kept.pictures, kept.values) = (pictures, values),
                Err(why) => return kept.verdicts.push(say::retry_failed(&why.to_string())),
            }
        }
        kept.verdicts.extend((last > 1).then(|| say::last_try_kept(last)));
    }

    fn tell(&self, progress: Progress) {
        self.progress.send_replace(Some(progress));
    }

    async fn take_turn(&mut self) -> Result<Arc<Option<Share>>, Error> {
        let start = Instant::now();
        let narrate = async {
            if let Some(mut status) = self.studio.gpu.status() {
                while status.changed().await.is_ok() {
                    let now = *status.borrow_and_update();
                    if now.waiting[Side::Comfy as usize] > 0 {
                        self.tell(if now.holder == Side::Upstream && now.changing_hands {
                            Progress::Unloading
                        } else {
                            Progress::WaitingForGpu
                        });
                    }
                }
            }
            std::future::pending().await
        };
        let share = tokio::select! {
            biased;
            share = self.studio.gpu.for_drawing(&self.order.credentials) => share,
            never = narrate => never,
        };
        let granted = share.as_ref().ok().and_then(Option::as_ref);
        let unload = granted.map_or(Default::default(), |share| share.handover.min(start.elapsed()));
        self.report.turn = granted.map(|share| share.turn).or(self.report.turn);
        self.report.unload += unload;
        self.report.wait += start.elapsed() - unload;
        let share = share?;
        if self.hosted {
            self.tell(Progress::StartingComfy);
            self.studio.comfy.start().await?;
        }
        Ok(Arc::new(share))
    }

    /// One job. The turn ends with it, or with its withdrawal.
    async fn render(
        &mut self,
        workflow: &Workflow,
        values: &Values,
        turn: Option<Arc<Option<Share>>>,
    ) -> Result<Vec<(Id, Picture)>, Error> {
        let turn = match turn {
            Some(turn) => turn,
            None => self.take_turn().await?,
        };
        let (comfy, start, mut values) = (&self.studio.comfy, Instant::now(), values.clone());
        self.report.tries += 1;
        if let Some(source) = &self.order.source {
            values.insert(Param::Image, comfy.upload(source).await?.into());
        }
        let rendered = comfy.run(workflow.fill(&values), turn, &|progress| self.tell(Progress::Job(progress))).await;
        self.report.render += start.elapsed();
        let keep = |picture: Picture| {
            let picture = if self.studio.config.pictures.keep_workflow { picture } else { picture.without_graph()? };
            Ok((Id::random(picture.format), picture))
        };
        Ok(rendered?.into_iter().map(keep).collect::<Result<_, comfy::Error>>()?)
    }
}

/// What could be tried after running out of memory: only things that exist.
fn advice(shelf: &Shelf, workflow: &Workflow, values: &Values) -> String {
    let size =
        settings::smaller(workflow, values).map(|(width, height)| format!("a smaller size such as {width}x{height}"));
    let other = shelf.of_kind(workflow.edits()).find(|other| other.name != workflow.name);
    let checkpoint = workflow
        .choices(Param::Model)
        .iter()
        .find(|model| values.get(&Param::Model).is_some_and(|used| used != *model));
    let options: Vec<String> = [
        size,
        other.map(|other| format!("the workflow {}", other.name)),
        checkpoint.map(|model| format!("the model {model}")),
    ]
    .into_iter()
    .flatten()
    .collect();
    if options.is_empty() { String::new() } else { format!(". Try {}", options.join(", or ")) }
}
