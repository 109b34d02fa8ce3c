//! The course of one drawing: the GPU, the job, the review, and again if need be.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    CatalogSnapshot, Commission, Error, Finished, Progress, Recipe, Studio, Terms,
    ingredients::{self, Ingredients},
    journal::Stage,
    recipe::values,
    report::Report,
    review::Decision,
};
use crate::{
    comfy::{self, Hosting},
    gpu::{self, GpuLease, Tenant},
    pictures::{Id, Picture},
    wording::model as to_model,
    workflow::{Param, Workflow, plain},
};

/// None when the GPU is not shared. A job's withdrawal keeps a clone until the job has left the queue.
type Lease = Arc<Option<GpuLease>>;

/// What one job gave.
struct Rendered {
    /// Never empty.
    pictures: Vec<(Id, Picture)>,
    /// Why each of its other outputs is missing.
    lost: Vec<String>,
}

struct Course<'a> {
    studio: &'a Studio,
    commission: &'a Commission,
    progress: watch::Sender<Option<Progress>>,
    report: Report,
    /// Whether llama-swap runs ComfyUI, or may.
    is_hosted: bool,
}

pub(super) async fn run(
    studio: Arc<Studio>,
    commission: Commission,
    progress: watch::Sender<Option<Progress>>,
) -> Result<Finished, Error> {
    let mut course = Course {
        studio: &studio,
        commission: &commission,
        report: Report::new(studio.clone(), &commission.order, progress.subscribe()),
        progress,
        is_hosted: false,
    };
    let outcome = course.run().await;
    course.report.end(outcome.as_ref().err());
    outcome
}

impl Course<'_> {
    async fn run(&mut self) -> Result<Finished, Error> {
        let studio = self.studio;
        let _place = studio.places.try_acquire().map_err(|_| Error::Busy)?;
        let first = studio.closing.run_until_cancelled(self.first_try()).await;
        let (mut finished, ingredients) = first.ok_or(gpu::Error::Stopping)??;
        // A retry is a new seed, so there can be none when the seed is the caller's or the workflow's.
        let may_retry = finished.recipe.seed().is_some() && self.commission.order.seed.is_none();
        if let Some(reviewer) = &self.commission.reviewer
            && may_retry
        {
            studio
                .closing
                .run_until_cancelled(self.improve(&mut finished, &ingredients, reviewer))
                .await;
        }
        Ok(finished)
    }

    async fn first_try(&mut self) -> Result<(Finished, Ingredients), Error> {
        let studio = self.studio;
        let commission = self.commission;
        // A ComfyUI that llama-swap runs, or may run, cannot be asked anything until it has the GPU.
        self.is_hosted = !matches!(
            studio.comfy.hosting().await,
            Ok(Hosting::Standalone) | Err(comfy::Error::Down(_))
        );
        let lease = if self.is_hosted {
            Some(self.lease().await?)
        } else {
            None
        };
        let terms = commission.terms();
        let snapshot = self.catalog_for(&terms).await?;
        let installed = snapshot.installed.as_deref();
        let (mut recipe, workflow) = Recipe::settle(&snapshot, &terms)?;
        self.report.note_recipe(&recipe);
        if let Some(seed) = commission
            .promise
            .as_ref()
            .and_then(|promise| promise.recipe.seed())
        {
            recipe = recipe.with_seed(seed);
        }
        let ingredients = Ingredients::gather(&recipe, workflow, commission, installed).await?;
        let foreign = ingredients::foreign_loras(&recipe, &studio.comfy, installed).await;
        recipe.notes.remarks.extend(foreign);
        let Rendered { pictures, lost } = match self.render(&ingredients, &recipe, lease).await {
            Err(Error::Comfy(comfy::Error::OutOfMemory)) => {
                return Err(Error::OutOfMemory(advice(&snapshot, workflow, &recipe)));
            }
            rendered => rendered?,
        };
        let finished = Finished {
            pictures,
            lost,
            order: commission.order.clone(),
            recipe,
            verdicts: Vec::new(),
            promise: commission.promise.clone(),
        };
        studio.habits.note(&finished);
        Ok((finished, ingredients))
    }

    /// What is on offer. ComfyUI is asked for its models only if the order cannot be met without that.
    async fn catalog_for(&self, terms: &Terms<'_>) -> Result<Arc<CatalogSnapshot>, Error> {
        let catalog = &self.studio.catalog;
        catalog.note_demand();
        let known = catalog.snapshot();
        let can_be_met = Recipe::settle(&known, terms).is_ok();
        let asked = if self.is_hosted || known.installed.is_none() || !can_be_met {
            catalog.ask_comfy().await
        } else if self.studio.gpu.is_shared() || known.has_saved() {
            // On a shared GPU this also spares the language model an unload for a ComfyUI that is down.
            catalog.ask_for_saved().await
        } else {
            Ok(())
        };
        match asked {
            Err(why @ (comfy::Error::Down(_) | comfy::Error::Unreachable { .. })) => {
                Err(why.into())
            }
            Err(why) if known.workflows.is_empty() => Err(why.into()),
            Ok(()) | Err(_) => Ok(catalog.snapshot()),
        }
    }

    async fn improve(&mut self, kept: &mut Finished, ingredients: &Ingredients, reviewer: &str) {
        let studio = self.studio;
        let credentials = &self.commission.credentials;
        let prompt = kept
            .recipe
            .values
            .get(&Param::Prompt)
            .map(plain)
            .unwrap_or_default();
        let last = studio.config.review.max_tries.get();
        for attempt in 1..last {
            // A batch is not reviewed, since the user chooses from it.
            let [(_, picture)] = kept.pictures.as_slice() else {
                return;
            };
            let abilities = studio
                .upstream
                .abilities_for_images(reviewer, credentials)
                .await;
            if abilities.blind || abilities.cannot_review {
                return;
            }
            self.report.enter(Stage::Review);
            self.tell(Progress::Reviewing);
            let Some(verdict) = studio.review(reviewer, &prompt, picture, credentials).await else {
                return;
            };
            if verdict.decision == Decision::Keep {
                return kept.verdicts.push(to_model::kept(attempt, &verdict.reason));
            }
            kept.verdicts
                .push(to_model::rejected(attempt, &verdict.reason));
            self.tell(Progress::Retrying(attempt + 1));
            let recipe = kept.recipe.clone().with_seed(values::random_seed());
            match self.render(ingredients, &recipe, None).await {
                Ok(Rendered { pictures, lost }) => {
                    kept.pictures = pictures;
                    kept.lost = lost;
                    kept.recipe = recipe;
                }
                Err(why) => {
                    self.report
                        .warn("a picture could not be drawn again after its review", &why);
                    return kept.verdicts.push(to_model::retry_failed(&why.to_string()));
                }
            }
        }
        if last > 1 {
            kept.verdicts.push(to_model::last_try_kept(last));
        }
    }

    fn tell(&self, progress: Progress) {
        self.progress.send_replace(Some(progress));
    }

    async fn lease(&mut self) -> Result<Lease, Error> {
        self.report.enter(Stage::Wait);
        let narrate = async {
            if let Some(mut status) = self.studio.gpu.status() {
                while status.changed().await.is_ok() {
                    let now = *status.borrow_and_update();
                    if now.drawings_waiting > 0 {
                        self.tell(if now.holder == Tenant::Upstream && now.changing_hands {
                            Progress::Unloading
                        } else {
                            Progress::WaitingForGpu
                        });
                    }
                }
            }
            std::future::pending().await
        };
        let lease = tokio::select! {
            biased;
            lease = self.studio.gpu.for_drawing(&self.commission.credentials) => lease,
            never = narrate => never,
        };
        let lease = lease?;
        if let Some(lease) = &lease {
            self.report.note_lease(lease);
        }
        if self.is_hosted {
            self.tell(Progress::StartingComfy);
            self.studio.comfy.start().await?;
        }
        Ok(Arc::new(lease))
    }

    /// One job. The lease ends with it, or with its withdrawal.
    async fn render(
        &mut self,
        ingredients: &Ingredients,
        recipe: &Recipe,
        lease: Option<Lease>,
    ) -> Result<Rendered, Error> {
        let studio = self.studio;
        let mut lease = match lease {
            Some(lease) => lease,
            None => self.lease().await?,
        };
        self.report.enter(Stage::Render);
        self.report.note_try();
        let mut values = recipe.values.clone();
        for (slot, picture) in &ingredients.uploads {
            values.insert(*slot, studio.comfy.upload(picture).await?.into());
        }
        if Option::as_ref(&lease).is_some_and(|lease| studio.gpu.has_revoked(lease)) {
            drop(lease);
            lease = self.lease().await?;
            self.report.enter(Stage::Render);
        }
        let report = |progress: Option<comfy::Progress>| {
            lease.iter().for_each(GpuLease::note_progress);
            if let Some(progress) = progress {
                self.tell(Progress::Job(progress));
            }
        };
        let outputs = studio
            .comfy
            .run(
                ingredients.graph.clone().filled(&values, &recipe.own),
                lease.clone(),
                &report,
            )
            .await;
        drop(lease);
        self.keep(outputs?).await
    }

    /// One output that is a video, or is gone, must not cost the others.
    async fn keep(&self, outputs: Vec<Result<Picture, comfy::Error>>) -> Result<Rendered, Error> {
        let mut pictures = Vec::new();
        let mut faults = Vec::new();
        let mut promised = self
            .commission
            .promise
            .iter()
            .flat_map(|promise| &promise.ids);
        for output in outputs {
            let output = match output {
                Ok(picture) if !self.studio.config.pictures.keep_workflow => picture
                    .process(Picture::without_graph)
                    .await
                    .map_err(Into::into),
                output => output,
            };
            match output {
                Ok(picture) => {
                    let mut id = promised
                        .next()
                        .copied()
                        .unwrap_or_else(|| Id::random(picture.format));
                    id.format = picture.format;
                    pictures.push((id, picture));
                }
                Err(why) => faults.push(why),
            }
        }
        if pictures.is_empty() {
            return Err(faults.pop().unwrap_or(comfy::Error::NoPicture).into());
        }
        for fault in &faults {
            self.report
                .warn("one of a drawing's outputs is lost", &fault.clone().into());
        }
        Ok(Rendered {
            pictures,
            lost: faults.iter().map(ToString::to_string).collect(),
        })
    }
}

/// What could be tried after running out of memory: only things that exist.
fn advice(snapshot: &CatalogSnapshot, workflow: &Workflow, recipe: &Recipe) -> String {
    let halved = |side: u32| f64::from(side) * std::f64::consts::FRAC_1_SQRT_2;
    let smaller = recipe
        .size()
        .filter(|(width, height)| halved(*width.min(height)) >= 64.0);
    let smaller = smaller.map(|(width, height)| {
        snapshot
            .limits
            .fit(workflow, (halved(width), halved(height)))
    });
    let size = smaller.map(|(width, height)| format!("a smaller size such as {width}x{height}"));
    let other = snapshot
        .defaults_for(workflow.kind())
        .find(|other| other.name != workflow.name);
    let checkpoint = workflow
        .models()
        .find(|model| recipe.making.checkpoint.as_deref() != Some(model));
    let options: Vec<String> = [
        size,
        other.map(|other| format!("the workflow {}", other.name)),
        checkpoint.map(|model| format!("the model {model}")),
    ]
    .into_iter()
    .flatten()
    .collect();
    if options.is_empty() {
        String::new()
    } else {
        format!(". Try {}", options.join(", or "))
    }
}
