//! Runs the model's calls to our tools, and typed commands as if they were calls.

use std::{collections::HashSet, mem, sync::Arc, time::Instant};

use serde_json::Value;

use super::{
    Client, Services,
    batch::{Batch, Ledger, Planner, Settled, Task, Wish},
    conversation::Conversation,
    delivery::Courier,
    gate::Round,
    history::Source,
    output::Output,
    progress::Narrator,
    sources,
};
use crate::{
    comfy,
    draw::{self, Arguments, Drawing, Finished, Order, Terms, Writer},
    pictures::{Call, Id, Origin, Picture},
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
                Task::Draw(wish) => self.promise(wish, None, ledger)?,
                Task::Edit(wish) => {
                    let size = self.find_source(wish, ledger).await?;
                    let result = self.promise(wish, Some(size), ledger)?;
                    if wish.source.is_some() {
                        *task = Task::Draw(mem::take(wish));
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

    /// Returns the tool result.
    fn promise(
        &self,
        wish: &mut Wish,
        source: Option<(u32, u32)>,
        ledger: &mut Ledger,
    ) -> Option<String> {
        // The result of a drawing that is reviewed has the verdicts in it.
        if self.services.config.review.enabled && draw::given_seed(&wish.arguments).is_none() {
            return None;
        }
        let promise = self.services.studio.promise(&Terms {
            arguments: &wish.arguments,
            writer: Writer::Model,
            source,
        })?;
        ledger.note_drawing(promise.prompt(), promise.seed());
        ledger
            .pictures
            .extend(promise.ids.iter().map(|&id| (id, promise.size)));
        Some(wish.promise.insert(promise).tool_result())
    }

    /// The size of the picture that an edit means. The wish gets that picture, unless it is one of this answer's or the
    /// user must first be told of a dead link.
    async fn find_source(&self, wish: &mut Wish, ledger: &Ledger) -> Option<(u32, u32)> {
        let found = sources::find(self.conversation, ledger.ids(), &wish.arguments).ok()?;
        let is_source = |drawn: Id| matches!(found.source, Source::Drawn { id, .. } if id == drawn);
        if let Some((_, size)) = ledger.pictures.iter().find(|(id, _)| is_source(*id)) {
            return *size;
        }
        let picture = sources::load(found.source, &self.services.store)
            .await
            .ok()?;
        let size = picture.size;
        if !found.skips_dead_link {
            wish.source = Some(picture);
        }
        Some(size)
    }

    /// Starts the batch's drawings. Those that start together share one turn on the GPU.
    pub(super) fn start_all(&self, batch: &mut Batch) {
        for task in &mut batch.tasks {
            match task {
                Task::Draw(wish) => {
                    *task = Task::Started(self.start(mem::take(wish), Writer::Model))
                }
                // What it has waited for so far is this answer's own early rounds.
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

    fn start(&self, wish: Wish, writer: Writer) -> Drawing {
        let studio = &self.services.studio;
        let reviewer = match writer {
            Writer::Model => studio.reviewer(Some(&self.conversation.request.model)),
            Writer::Person => None,
        };
        studio.draw(Order {
            arguments: wish.arguments,
            source: wish.source,
            writer,
            reviewer,
            credentials: upstream::credentials(&self.client.headers),
            promise: wish.promise,
        })
    }

    /// Returns the tool result.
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
                if !mem::replace(&mut self.has_told_of_limit, true) {
                    output.say(&to_user::not_drawn(&why));
                }
                return to_model::not_drawn(&why);
            }
            Task::Refused(why) => Err(why.to_owned()),
            Task::Started(drawing) => Ok(drawing),
            Task::Draw(wish) => Ok(self.start(wish, Writer::Model)),
            Task::Edit(wish) => {
                let source = self.source(&wish.arguments, output).await;
                source.map(|source| {
                    self.start(
                        Wish {
                            source: Some(source),
                            ..wish
                        },
                        Writer::Model,
                    )
                })
            }
        };
        self.complete(drawing, call, origin, output).await
    }

    /// Draws without the model. The record is a call all the same, so that the model later sees how pictures are made.
    pub(super) async fn draw_as_typed(&mut self, arguments: Arguments, output: &mut Output) {
        let snapshot = self.services.catalog.snapshot();
        let workflow =
            draw::given_text(&arguments, "workflow").and_then(|name| snapshot.named(&name));
        let purpose = workflow.map_or(Purpose::Draw, |workflow| workflow.purpose());
        let call = Call {
            id: Call::new_id(),
            name: tool::name_for(purpose).into(),
            arguments: Value::from(arguments.clone()).to_string(),
            result: String::new(),
            signature: None,
        };
        let source = match purpose {
            Purpose::Edit => self.source(&arguments, output).await.map(Some),
            Purpose::Draw => Ok(None),
        };
        let wish = source.map(|source| Wish {
            arguments,
            source,
            promise: None,
        });
        let drawing = wish.map(|wish| self.start(wish, Writer::Person));
        self.complete(drawing, &call, &Origin::new(&self.client.caller), output)
            .await;
    }

    /// Waits for a drawing and delivers it. Returns the tool result.
    async fn complete(
        &mut self,
        drawing: Result<Drawing, String>,
        call: &Call,
        origin: &Origin,
        output: &mut Output,
    ) -> String {
        let mut narrator = Narrator::default();
        let narrate = |progress| {
            if narrator.is_worth_a_line(progress, Instant::now()) {
                output.progress(&progress.to_string());
            }
        };
        let outcome = match drawing {
            Ok(drawing) => drawing.finish(narrate).await,
            Err(why) => Err(draw::Error::Invalid(why)),
        };
        match outcome {
            Ok(finished) => self.deliver(&finished, call, origin, output).await,
            Err(error) => self.report_failure(&error, call, output),
        }
    }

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
        self.ledger.note_drawing(finished.prompt(), record.seed());
        let courier = Courier {
            services: self.services,
            client: self.client,
            request: &self.conversation.request,
        };
        for (id, picture) in &finished.pictures {
            courier.deliver(*id, picture, &record, output).await;
            self.ledger.pictures.push((*id, Some(picture.size)));
        }
        for why in &finished.lost {
            output.warn(&to_user::output_lost(why));
        }
        result
    }

    fn report_failure(&mut self, error: &draw::Error, call: &Call, output: &mut Output) -> String {
        self.ledger.failed.insert(call.arguments.clone());
        output.say(&to_user::not_drawn(&error.to_string()));
        let result = to_model::not_drawn(&error.to_string());
        if matches!(error, draw::Error::Comfy(comfy::Error::Interrupted)) {
            self.ledger.was_interrupted = true;
            return format!("{result} {}", to_model::DO_NOT_RESTART);
        }
        result
    }

    /// The picture that an edit means.
    async fn source(&self, arguments: &Arguments, output: &mut Output) -> Result<Picture, String> {
        let found = sources::find(self.conversation, self.ledger.ids(), arguments)?;
        if found.skips_dead_link {
            output.warn(to_user::DEAD_LINK_SKIPPED);
        }
        sources::load(found.source, &self.services.store).await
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
