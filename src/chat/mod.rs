//! A chat request, from the client's body to the last byte of its answer. Streamed or not, it is this one loop.
//!
//! The loop has three parts to work with: the [`Model`], our [`Tools`], and the [`Output`] to the client. They, `prepare`,
//! `reading` and `delivery` do all the I/O; the other modules only decide.

pub mod answer;
pub mod command;
pub mod conversation;
mod delivery;
mod ending;
pub mod gate;
pub mod history;
pub mod intent;
pub mod markup;
mod model;
mod output;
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

use std::sync::Arc;

use answer::Answer;
use bytes::Bytes;
use conversation::{Conversation, Unreadable};
use ending::Stop;
use gate::Author;
use hyper::{
    Method, StatusCode, Uri,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderValue, USER_AGENT},
};
use intent::Intent;
use model::Model;
use output::{HEADERS_WAIT, Output};
use reading::Heard;
use recovery::Plan;
use side_requests::SideRequests;
use tokio_util::sync::CancellationToken;
use tools::{Tools, Worth};
use words::Sender;

use crate::{
    api::{Finish, Framing},
    config::{Config, Delivery},
    draw::{Arguments, Catalog, Studio},
    gpu::{self, Gpu},
    metrics::Metrics,
    net::{
        self, Failure, Response,
        outlet::{Exit, Outlet},
    },
    pictures::{Caller, Store},
    tasks,
    upstream::{Payload, Upstream, forward},
    wire::json,
    wording::user as to_user,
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
    services.metrics.chats.inc();
    let mut conversation = match read(&services, &client, body.clone()).await {
        Ok(conversation) => conversation,
        Err(why) => return Box::pin(pass_on(&services, &client, body, why)).await,
    };
    client
        .headers
        .insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let plan = prepare::prepare(&services, &client, &mut conversation).await?;
    let outlet = Outlet::default();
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

async fn read(
    services: &Arc<Services>,
    client: &Client,
    body: Bytes,
) -> Result<Box<Conversation>, Unreadable> {
    let services = services.clone();
    let sender = Sender::of(net::header(&client.headers, USER_AGENT));
    services.catalog.note_demand();
    tasks::by_size(body.len(), move || {
        let mut conversation = Box::new(Conversation::read(body, &services.side_requests, sender)?);
        conversation.offer(&services.catalog.snapshot().tools);
        Ok(conversation)
    })
    .await
}

/// A body that is no chat is the upstream's to judge.
async fn pass_on(
    services: &Services,
    client: &Client,
    body: Bytes,
    why: Unreadable,
) -> Result<Response, Failure> {
    let excess = match why {
        Unreadable::NotAChat => None,
        Unreadable::TooManyValues => Some(format!(
            "{} messages, parts and fields, or more than one for every 6 bytes",
            json::MAX_VALUES
        )),
        Unreadable::TooManyMarks => Some(format!(
            "{} images, and lines of drawthru's",
            markup::MAX_MARKS
        )),
    };
    if let Some(excess) = excess {
        return Err(Failure::client(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request has more than {excess}"),
        ));
    }
    let lease = services.gpu.for_upstream("").await?;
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
    let mut answer = Answer::new(
        request.framing,
        &request.model,
        conversation.lead_in.clone(),
    );
    if !services.config.draw.progress {
        answer.hide_progress();
    }
    let mut chat = Chat {
        services: &services,
        client: &client,
        conversation: &conversation,
        model: Model::new(&services, &client, &conversation, plan),
        tools: Tools::new(&services, &client, &conversation),
        output: Output::new(answer, outlet),
    };
    let outcome = match chat.run().await {
        Ok(Outcome::Untouched(response)) => return Exit::Respond(response),
        Ok(Outcome::Finished(finish)) => Ok(finish),
        Err(stop) => Err(stop),
    };
    Box::pin(chat.output.end(outcome)).await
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
}

impl Chat<'_> {
    async fn run(&mut self) -> Result<Outcome, Stop> {
        let typed = match &self.conversation.intent {
            Intent::Chat | Intent::SideRequest | Intent::Structured => {
                return self.rounds(None).await;
            }
            Intent::Draw(arguments) => Ok(arguments.clone()),
            Intent::Mistyped(why) => Err(why.as_str()),
            Intent::Image(text) => {
                let arguments = Arguments::from_iter([("prompt".into(), text.as_str().into())]);
                if self
                    .conversation
                    .toolbox
                    .find(crate::wording::tool::DRAW_NAME)
                    .is_some()
                {
                    self.output.answer.take_over();
                    self.output.keep_alive(HEADERS_WAIT);
                    return self.rounds(Some(arguments)).await;
                }
                Ok(arguments)
            }
        };
        Box::pin(self.without_model(typed)).await
    }

    /// Has the model speak, and runs its calls, until it has no more. `fallback` is drawn if the first round has none.
    async fn rounds(&mut self, mut fallback: Option<Arguments>) -> Result<Outcome, Stop> {
        let settings = &self.services.config.draw;
        // Each picture may take a round, and one more may go to a failure and one to the reply.
        for _ in 0..settings.max_pictures.get().saturating_add(2) {
            let round = match self.next_round().await? {
                Heard::Round(round) => round,
                Heard::Untouched(response) => return Ok(Outcome::Untouched(response)),
            };
            if let Some(arguments) = fallback.take()
                && round.ours.is_empty()
            {
                self.output.progress(to_user::AS_TYPED);
                return Box::pin(self.without_model(Ok(arguments))).await;
            }
            let finish = round.finish.clone().unwrap_or(Finish::Stop);
            if !round.links.is_empty() {
                Box::pin(self.tools.check_links(&round.links, &mut self.output)).await;
            }
            if round.ours.is_empty() {
                let is_ours = self.output.answer.author() == Author::Us;
                if finish == Finish::OutOfTokens
                    && round.is_silent()
                    && is_ours
                    && !self.output.has_picture
                {
                    self.output.warn(to_user::OUT_OF_TOKENS);
                }
                return Ok(Outcome::Finished(finish));
            }
            self.output.take_over();
            let has_client_calls = !round.theirs.is_empty();
            let (exchange, worth) = Box::pin(self.tools.run(*round, &mut self.output)).await;
            if finish == Finish::OutOfTokens {
                return Ok(Outcome::Finished(finish));
            }
            if has_client_calls {
                return Ok(Outcome::Finished(Finish::Calls));
            }
            if worth == Worth::OnlyRepeats || (worth == Worth::Picture && !settings.reply_after) {
                return Ok(Outcome::Finished(Finish::Stop));
            }
            self.model.add_exchange(exchange);
            // The picture is on its way before the model is loaded again.
            self.output.outlet.drained().await;
        }
        self.output.warn(to_user::TOO_MANY_ROUNDS);
        Ok(Outcome::Finished(Finish::Stop))
    }

    /// A picture does not wait for the model beyond the end of the process.
    async fn next_round(&mut self) -> Result<Heard, Stop> {
        if !self.output.has_picture {
            return self.model.round(&mut self.output).await;
        }
        let heard = Box::pin(
            self.services
                .closing
                .run_until_cancelled(self.model.round(&mut self.output)),
        )
        .await;
        heard.unwrap_or_else(|| Err(gpu::Error::Stopping.into()))
    }

    async fn without_model(&mut self, typed: Result<Arguments, &str>) -> Result<Outcome, Stop> {
        self.services.studio.vouch_for(&self.client.headers).await?;
        if self.output.answer.framing() == Framing::Stream {
            self.output.outlet.open();
        }
        self.output.take_over();
        match typed {
            Ok(arguments) => self.tools.draw_as_typed(arguments, &mut self.output).await,
            Err(why) => self.output.say(&to_user::not_drawn(&to_user::usage(why))),
        }
        if self.conversation.request.wants_usage() {
            self.output.answer.ensure_usage();
        }
        Ok(Outcome::Finished(Finish::Stop))
    }
}
