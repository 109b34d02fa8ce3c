//! A chat request, from the client's body to the last byte of its answer. Streamed or not, it is this one loop.
//!
//! The loop has three parts to work with: the [`Model`], our [`Tools`], and the [`Output`] to the client. They, `prepare`,
//! `reading`, `delivery`, `early` and `follow_up` talk to the world; the other modules decide.

pub mod answer;
mod batch;
pub mod command;
pub mod conversation;
mod delivery;
mod early;
mod ending;
mod follow_up;
pub mod gate;
pub mod history;
mod intake;
pub mod intent;
mod ledger;
pub mod markup;
mod model;
mod odd_images;
mod output;
mod places;
mod prepare;
mod progress;
mod reading;
pub mod recovery;
pub mod relay;
pub mod replay;
pub mod side_requests;
mod sources;
mod speaker;
mod tools;
pub mod words;
mod written;

use std::{collections::VecDeque, sync::Arc};

use answer::{Answer, ProgressForm};
use batch::Batch;
use bytes::Bytes;
use command::Typed;
use conversation::Conversation;
pub use delivery::may_be_open_webui;
use early::{Early, EarlyRound, Scout};
use ending::Stop;
use gate::{Author, Round};
use hyper::{
    Method, Uri,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderValue},
};
use intent::Intent;
use model::Model;
use output::{HEADERS_WAIT, NOTICEABLE, Output};
use reading::Heard;
use recovery::Plan;
use side_requests::SideRequests;
use tokio_util::sync::CancellationToken;
use tools::Tools;

use crate::{
    api::{self, Dialect, Finish, Framing, Keeper},
    config::{Config, Delivery},
    draw::{Catalog, Order, Studio},
    gpu::{self, Gpu},
    metrics::Metrics,
    net::{
        Failure, Response,
        outlet::{Exit, Outlet},
    },
    pictures::{Caller, Store},
    tasks,
    upstream::{Payload, Upstream, forward},
    wording::{help, tool::DRAW_NAME, user as to_user},
};

pub const MAX_BODY: usize = 128 << 20;

/// What all chats share.
pub struct Services {
    pub config: Arc<Config>,
    pub upstream: Arc<Upstream>,
    pub gpu: Arc<Gpu>,
    pub catalog: Arc<Catalog>,
    pub studio: Arc<Studio>,
    pub store: Store,
    pub metrics: Arc<Metrics>,
    pub side_requests: SideRequests,
    /// Cancelled when the process can wait no longer, and answers must hand over what they have.
    pub closing: CancellationToken,
}

/// What the request's head said.
pub struct Client {
    pub dialect: Arc<dyn Dialect>,
    pub target: Uri,
    /// Fit for the upstream.
    pub headers: HeaderMap,
    pub host: HeaderValue,
    /// Set by the base URL.
    pub delivery: Option<Delivery>,
    pub caller: Caller,
}

/// Answers a chat request. The work goes on inside the response's body.
pub async fn respond(
    services: Arc<Services>,
    mut client: Client,
    body: Bytes,
) -> Result<Response, Failure> {
    services.metrics.chats.count(client.dialect.features().name);
    let Some(mut conversation) = intake::read(&services, &client, body.clone()).await? else {
        return Box::pin(pass_on(&services, &client, body)).await;
    };
    client
        .headers
        .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let plan = prepare::prepare(&services, &client, &mut conversation).await?;
    let outlet = Outlet::new(output::medium(
        &*client.dialect,
        conversation.request.settings.framing,
    ));
    Ok(outlet
        .clone()
        .respond(Box::pin(answer(
            services,
            client,
            conversation.into(),
            plan,
            outlet,
        )))
        .await)
}

/// A body that is no chat is the upstream's to judge. Ollama takes one without messages as an order to load its model.
async fn pass_on(services: &Services, client: &Client, body: Bytes) -> Result<Response, Failure> {
    let to_read = body.clone();
    let model = tasks::by_size(body.len(), move || api::model_in(&to_read)).await;
    let lease = services
        .gpu
        .for_upstream(&model.unwrap_or_default(), &client.headers)
        .await?;
    let response = services
        .upstream
        .send(
            Method::POST,
            &client.target,
            &client.headers,
            Payload::Whole(vec![body]),
        )
        .await?;
    Ok(forward::relay(response, gpu::progress_of(lease)))
}

async fn answer(
    services: Arc<Services>,
    client: Client,
    conversation: Arc<Conversation>,
    plan: Plan,
    outlet: Outlet,
) -> Exit {
    let request = &conversation.request;
    let framing = request.settings.framing;
    let mut answer = Answer::new(request, framing, conversation.lead_in.clone());
    if !services.config.draw.progress || request.settings.declines_reasoning {
        answer.set_progress_form(ProgressForm::None);
    } else if delivery::takes_extras(&client, request, framing) {
        answer.set_progress_form(ProgressForm::Status);
    }
    if request.keeper == Keeper::Us && !request.settings.bypasses_us {
        answer.take_over();
    }
    let mut chat = Chat {
        services: &services,
        client: &client,
        conversation: &conversation,
        model: Model::new(&services, &client, &conversation, plan),
        tools: Tools::new(&services, &client, &conversation),
        output: Output::new(client.dialect.clone(), answer, outlet),
        ahead: VecDeque::new(),
    };
    let outcome = match chat.run().await {
        Ok(Outcome::Untouched(response)) => return Exit::Respond(response),
        Ok(Outcome::Finished(finish)) => {
            chat.model.warm_up();
            Ok(finish)
        }
        Err(stop) => Err(stop),
    };
    chat.output.end(outcome)
}

enum Outcome {
    /// The reason counts only if the ending is ours to write.
    Finished(Finish),
    Untouched(Response),
}

struct Chat<'c> {
    services: &'c Services,
    client: &'c Client,
    conversation: &'c Conversation,
    model: Model<'c>,
    tools: Tools<'c>,
    output: Output,
    /// The next rounds, which count only as long as the drawings before them go as promised.
    ahead: VecDeque<EarlyRound>,
}

impl Chat<'_> {
    async fn run(&mut self) -> Result<Outcome, Stop> {
        let can_call = self.conversation.toolbox.find(DRAW_NAME).is_some();
        match &self.conversation.intent {
            Intent::Chat | Intent::SideRequest | Intent::Structured => self.rounds(None).await,
            Intent::Image(sign, typed) if can_call => {
                self.output.answer.take_over();
                self.output.keep_alive(HEADERS_WAIT);
                self.rounds(Some((*sign, typed))).await
            }
            Intent::Image(sign, typed) | Intent::Draw(sign, typed) => {
                Box::pin(self.without_model(*sign, typed)).await
            }
        }
    }

    /// Has the model speak, and runs its calls, until it has no more. `fallback` is drawn if the first round has none.
    async fn rounds(&mut self, mut fallback: Option<(char, &Typed)>) -> Result<Outcome, Stop> {
        // Each picture may take a round, and one more may go to a failure and one to the reply.
        let most_rounds = self
            .services
            .config
            .draw
            .max_pictures
            .get()
            .saturating_add(2);
        for rounds_left in (0..most_rounds).rev() {
            let (early, planned) = self
                .ahead
                .pop_front()
                .map_or((None, None), |early| (Some(early.response), early.batch));
            let round = match self.next_round(early).await? {
                Heard::Round(round) => round,
                Heard::Untouched(response) => return Ok(Outcome::Untouched(response)),
            };
            if let Some((sign, typed)) = fallback.take()
                && round.ours.is_empty()
            {
                self.output.progress(to_user::AS_TYPED);
                return Box::pin(self.without_model(sign, typed)).await;
            }
            if !round.links.is_empty() {
                Box::pin(self.tools.check_links(&round.links, &mut self.output)).await;
            }
            if round.ours.is_empty() {
                return Ok(Outcome::Finished(self.last_round(&round)));
            }
            self.output.take_over();
            let batch = match planned {
                Some(batch) => batch,
                None => Box::pin(self.look_ahead(round, rounds_left)).await,
            };
            if let Some(finish) = Box::pin(self.draw(batch)).await {
                return Ok(Outcome::Finished(finish));
            }
            // The picture is on its way before the model is loaded again.
            self.output.outlet.drained().await;
        }
        self.output.warn(to_user::TOO_MANY_ROUNDS);
        Ok(Outcome::Finished(Finish::Stop))
    }

    /// A picture does not wait for the model beyond the end of the process.
    async fn next_round(&mut self, early: Option<Early>) -> Result<Heard, Stop> {
        if !self.output.has_picture {
            return self.model.round(early, &mut self.output).await;
        }
        let round = self.model.round(early, &mut self.output);
        let heard = Box::pin(self.services.closing.run_until_cancelled(round)).await;
        heard.unwrap_or_else(|| Err(gpu::Error::Stopping.into()))
    }

    /// How a round that has no call of ours ends the answer.
    fn last_round(&mut self, round: &Round) -> Finish {
        let finish = round.finish.clone().unwrap_or(Finish::Stop);
        let is_ours = self.output.answer.author() == Author::Us;
        if finish == Finish::OutOfTokens && round.is_silent() && is_ours && !self.output.has_picture
        {
            self.output.warn(to_user::OUT_OF_TOKENS);
        }
        finish
    }

    /// Plans a round's calls and has the model go on as far as it can. Then starts all the drawings that it has asked for.
    async fn look_ahead(&mut self, round: Box<Round>, rounds_left: usize) -> Batch {
        let mut batch = self.tools.plan(*round, self.tools.ledger()).await;
        let scout = Scout {
            services: self.services,
            conversation: self.conversation,
            model: &self.model,
            tools: &self.tools,
        };
        let ahead = scout.run_ahead(&mut batch, rounds_left);
        self.ahead = self
            .output
            .waiting_for(ahead, NOTICEABLE, to_user::REPLYING_FIRST)
            .await;
        self.tools.start_all(&mut batch);
        for later in self
            .ahead
            .iter_mut()
            .filter_map(|early| early.batch.as_mut())
        {
            self.tools.start_all(later);
        }
        self.model.give_up_lease();
        batch
    }

    /// Runs a batch, and throws away whatever was built on results that have not come true. Returns how the answer
    /// ends, if it does.
    async fn draw(&mut self, batch: Batch) -> Option<Finish> {
        let settled = self.tools.run(batch, &mut self.output).await;
        if self
            .ahead
            .front()
            .is_some_and(|next| !next.follows(&settled.exchange))
        {
            for _ in self.ahead.drain(..) {
                self.services
                    .metrics
                    .wasted_rounds
                    .count("drawing_differed");
            }
        }
        if settled.new_pictures > 0 {
            self.model.note_drawing();
        }
        self.model.add_exchange(settled.exchange);
        settled.finish
    }

    async fn without_model(&mut self, sign: char, typed: &Typed) -> Result<Outcome, Stop> {
        self.services.studio.vouch_for(&self.client.headers).await?;
        self.services.gpu.note_direct_drawing();
        if self.output.answer.framing() == Framing::Stream {
            self.output.outlet.open();
        }
        self.output.take_over();
        match typed {
            Typed::Order(order) => {
                self.tools
                    .draw_as_typed(Order::clone(order), sign, &mut self.output)
                    .await
            }
            Typed::Help => self
                .output
                .say(&help::draw(&self.services.catalog.snapshot(), sign)),
            Typed::Mistake(why) => self
                .output
                .say(&to_user::not_drawn(&to_user::usage(why, sign))),
        }
        if self.conversation.request.settings.wants_usage {
            self.output.answer.ensure_usage();
        }
        Ok(Outcome::Finished(Finish::Stop))
    }
}
