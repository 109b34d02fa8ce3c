//! Runs the model's calls to our tools, and typed commands as if they were calls.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use serde_json::Value;

use super::{
    Client, Services,
    batch::{Batch, Planner, Settled, Task},
    conversation::Conversation,
    delivery::Courier,
    gate::Round,
    ledger::Ledger,
    output::Output,
    progress::Narrator,
    sources::Gallery,
};
use crate::{
    comfy,
    draw::{self, Commission, Drawing, Finished, Order, Outline, Terms, Writer},
    pictures::{Call, Id, Origin},
    upstream,
    wording::{model as to_model, tool, user as to_user},
    workflow::Purpose,
};

/// The drawing side of one answer.
pub(super) struct Tools<'c> {
    services: &'c Services,
    client: &'c Client,
    conversation: &'c Arc<Conversation>,
    ledger: Ledger,
    has_told_of_limit: bool,
}

impl<'c> Tools<'c> {
    pub(super) fn new(
        services: &'c Services,
        client: &'c Client,
        conversation: &'c Arc<Conversation>,
    ) -> Self {
        Self {
            services,
            client,
            conversation,
            ledger: Ledger::default(),
            has_told_of_limit: false,
        }
    }

    /// What has really been drawn.
    pub(super) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// What is to be done about the calls of a round that comes after `ledger`.
    pub(super) async fn plan(&self, round: Round, ledger: &Ledger) -> Batch {
        let planner = Planner {
            conversation: self.conversation,
            caller: &self.client.caller,
            max_pictures: self.services.config.draw.max_pictures.get(),
            ledger,
            snapshot: &self.services.catalog.snapshot(),
        };
        planner.plan(round).await
    }

    /// Promises the batch's drawings, and enters them in `ledger`. Returns what the batch will come to if all goes well,
    /// or None if that cannot be said.
    pub(super) async fn foresee(&self, batch: &mut Batch, ledger: &mut Ledger) -> Option<Settled> {
        let pictures_before = ledger.pictures.len();
        let mut results = Vec::new();
        for task in &mut batch.tasks {
            results.push(match task {
                Task::Draw(commission) => self.promise(commission, &[], ledger)?,
                Task::Edit(commission) => {
                    let outlines = self.foresee_sources(commission, ledger).await?;
                    let result = self.promise(commission, &outlines, ledger)?;
                    if !commission.sources.is_empty() {
                        *task = Task::Draw(mem::take(commission));
                    }
                    result
                }
                Task::Answer(result) => result.clone(),
                Task::Repeat => to_model::REPEAT.into(),
                Task::OverLimit(why) => to_model::not_drawn(why),
                Task::Started(_) | Task::Refused(_) => return None,
            });
        }
        let new_pictures = ledger.pictures.len() - pictures_before;
        Some(batch.settle(results, new_pictures, &self.services.config.draw))
    }

    /// Promises one drawing and enters it in `ledger`. Returns the tool result that it will have.
    fn promise(
        &self,
        commission: &mut Commission,
        sources: &[Outline],
        ledger: &mut Ledger,
    ) -> Option<String> {
        // The result of a drawing that is reviewed has the verdicts in it.
        if self.services.config.review.enabled && commission.order.seed.is_none() {
            return None;
        }
        let promise = self.services.studio.promise(&Terms {
            order: &commission.order,
            sources: sources.iter().collect(),
            has_mask: false,
            style: commission.style.as_deref(),
        })?;
        let pictures = promise.ids.iter().map(|id| (*id, promise.size));
        ledger.note_drawing(&commission.order, &promise.recipe, pictures);
        Some(commission.promise.insert(promise).tool_result())
    }

    /// The outlines of the pictures that an edit means. The pictures are also put in the commission, so that it can start
    /// early, unless one was drawn in this answer, or the edit has a mask or a warning for the user.
    async fn foresee_sources(
        &self,
        commission: &mut Commission,
        ledger: &Ledger,
    ) -> Option<Vec<Outline>> {
        let found = Gallery::new(self.conversation, ledger)
            .for_edit(&commission.order)
            .ok()?;
        let mut outlines = Vec::new();
        let mut sources = Vec::new();
        for candidate in found.pictures {
            if let Some(entry) = ledger
                .pictures
                .iter()
                .find(|entry| candidate.outline.id == Some(entry.id))
            {
                outlines.push(Outline {
                    size: entry.size?,
                    ..candidate.outline
                });
            } else {
                let source = candidate
                    .load(self.conversation, &self.services.store)
                    .await
                    .ok()?;
                outlines.push(source.outline.clone());
                sources.push(source);
            }
        }
        if sources.len() == outlines.len() && found.warnings.is_empty() && found.mask.is_none() {
            commission.sources = sources;
        }
        Some(outlines)
    }

    /// Starts the batch's drawings. Those that start together share one turn on the GPU.
    pub(super) fn start_all(&self, batch: &mut Batch) {
        for task in &mut batch.tasks {
            match task {
                Task::Draw(commission) => *task = Task::Started(self.start(mem::take(commission))),
                // So far it has waited only for this answer's own early rounds, which is not worth reporting.
                Task::Started(drawing) => drawing.skip_report(),
                _ => {}
            }
        }
    }

    /// Does all that the batch asks for, and shows it in the order of its calls.
    pub(super) async fn run(&mut self, mut batch: Batch, output: &mut Output) -> Settled {
        let pictures_before = self.ledger.pictures.len();
        let mut results = Vec::new();
        for (task, call) in mem::take(&mut batch.tasks)
            .into_iter()
            .zip(&batch.exchange.calls)
        {
            results.push(
                self.carry_out(task, call, &batch.exchange.origin, output)
                    .await,
            );
        }
        let new_pictures = self.ledger.pictures.len() - pictures_before;
        batch.settle(results, new_pictures, &self.services.config.draw)
    }

    fn start(&self, commission: Commission) -> Drawing {
        let studio = &self.services.studio;
        let reviewer = match commission.order.writer {
            Writer::Person => None,
            Writer::Model | Writer::Program => {
                studio.reviewer(Some(&self.conversation.request.model))
            }
        };
        let credentials = upstream::credentials(&self.client.headers);
        studio.draw(Commission {
            reviewer,
            credentials,
            ..commission
        })
    }

    /// Does what one call needs, and returns its tool result.
    async fn carry_out(
        &mut self,
        task: Task,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let drawing = match task {
            Task::Answer(result) => return result,
            Task::Repeat => return to_model::REPEAT.into(),
            Task::OverLimit(why) => {
                if !self.has_told_of_limit {
                    self.has_told_of_limit = true;
                    output.say(&to_user::not_drawn(&why));
                }
                return to_model::not_drawn(&why);
            }
            Task::Refused(why) => Err(why),
            Task::Started(drawing) => Ok(drawing),
            Task::Draw(commission) => Ok(self.start(commission)),
            Task::Edit(commission) => self.start_edit(commission, output).await,
        };
        match finish(drawing, output).await {
            Ok(finished) => self.deliver(&finished, call, origin, output).await,
            Err(error) => self.report_failure(&error, call, output),
        }
    }

    /// Finds and loads the pictures that an edit means, and starts it.
    async fn start_edit(
        &self,
        mut commission: Commission,
        output: &mut Output,
    ) -> Result<Drawing, String> {
        let found = Gallery::new(self.conversation, &self.ledger).for_edit(&commission.order)?;
        for warning in &found.warnings {
            output.warn(warning);
        }
        let store = &self.services.store;
        for candidate in found.pictures {
            commission
                .sources
                .push(candidate.load(self.conversation, store).await?);
        }
        if let Some(mask) = found.mask {
            commission.mask = Some(mask.load(self.conversation, store).await?.picture);
        }
        Ok(self.start(commission))
    }

    /// A typed order starts from pictures if it names any, comes with any, or names a workflow that needs one.
    fn purpose_of(&self, order: &Order) -> Purpose {
        let snapshot = self.services.catalog.snapshot();
        let named = order
            .workflow
            .as_ref()
            .and_then(|name| snapshot.named(name));
        let needs_one = named.is_some_and(|named| {
            named.purpose() == Purpose::Edit && !snapshot.has_reference_for(named, &order.prompt)
        });
        let has_some = !order.pictures.is_empty()
            || order.mask.is_some()
            || Gallery::new(self.conversation, &self.ledger).has_new_attachment();
        if needs_one || has_some {
            Purpose::Edit
        } else {
            Purpose::Draw
        }
    }

    /// Draws without the model. The record is a call all the same, so that the model later sees how pictures are made.
    pub(super) async fn draw_as_typed(
        &mut self,
        mut order: Order,
        sign: char,
        output: &mut Output,
    ) {
        self.conversation.apply_wishes(&mut order);
        let purpose = self.purpose_of(&order);
        let call = Call {
            id: Call::new_id(),
            name: tool::name_for(purpose).into(),
            arguments: Value::from(order.to_arguments()).to_string(),
            result: String::new(),
            signature: None,
        };
        let commission = Commission {
            order,
            style: self.conversation.style().map(str::to_owned),
            ..Commission::default()
        };
        let drawing = match purpose {
            Purpose::Edit => self.start_edit(commission, output).await,
            Purpose::Draw => Ok(self.start(commission)),
        };
        match finish(drawing, output).await {
            Ok(finished) => {
                self.deliver(&finished, &call, &Origin::new(&self.client.caller), output)
                    .await;
                output.say(&to_user::note(&finished.summary()));
            }
            Err(error) => {
                let error = match error {
                    draw::Error::Invalid(why) => {
                        draw::Error::Invalid(to_user::see_help(&why, sign))
                    }
                    other => other,
                };
                self.report_failure(&error, &call, output);
            }
        }
    }

    /// Stores and shows a drawing's pictures, enters them in the ledger, and returns the tool result.
    async fn deliver(
        &mut self,
        finished: &Finished,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let result = finished.tool_result();
        let record = finished.record(
            Call {
                result: result.clone(),
                ..call.clone()
            },
            origin.clone(),
        );
        let courier = Courier {
            services: self.services,
            client: self.client,
            request: &self.conversation.request,
        };
        for (id, picture) in &finished.pictures {
            courier.deliver(*id, picture, &record, output).await;
        }
        let pictures = finished
            .pictures
            .iter()
            .map(|(id, picture)| (*id, Some(picture.size)));
        self.ledger
            .note_drawing(&finished.order, &finished.recipe, pictures);
        for warning in finished.warnings() {
            output.warn(&warning);
        }
        result
    }

    /// Tells the user why a call failed, notes that in the ledger, and returns the tool result.
    fn report_failure(&mut self, error: &draw::Error, call: &Call, output: &mut Output) -> String {
        let why = error.to_string();
        self.ledger.failed.insert(call.arguments.clone());
        if call.name == tool::EDIT_NAME {
            output.say(&to_user::not_edited(&why));
        } else {
            self.ledger.lacks_latest = true;
            output.say(&to_user::not_drawn(&why));
        }
        let result = to_model::not_drawn(&why);
        if matches!(error, draw::Error::Comfy(comfy::Error::Interrupted)) {
            self.ledger.was_interrupted = true;
            return format!("{result} {}", to_model::DO_NOT_RESTART);
        }
        result
    }

    /// Tells the user if the model has written a link to a picture that was never drawn.
    pub(super) async fn check_links(&self, links: &[Option<Id>], output: &mut Output) {
        let named: HashSet<Id> = links.iter().flatten().copied().collect();
        let stored = self.services.store.records(named.clone()).await;
        if links.contains(&None) || stored.len() < named.len() {
            output.warn(to_user::MADE_UP_LINK);
        }
    }
}

/// Waits for a drawing, and tells of its progress. `drawing` may be why it could not be started.
async fn finish(
    drawing: Result<Drawing, String>,
    output: &mut Output,
) -> Result<Finished, draw::Error> {
    let mut narrator = Narrator::default();
    let narrate = |progress| {
        if narrator.is_worth_a_line(progress, Instant::now()) {
            output.progress(&progress.to_string());
        }
    };
    drawing.map_err(draw::Error::Invalid)?.finish(narrate).await
}
