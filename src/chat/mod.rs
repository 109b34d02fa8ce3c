//! A chat request, from the client's body to the last byte of its answer. Streamed or not, it is this one loop.

pub mod answer;
mod background;
mod calls;
pub mod command;
pub mod compose;
mod delivery;
mod ending;
pub mod history;
pub mod ladder;
pub mod markup;
mod outlet;
pub mod relay;
mod replay;
mod round;

use std::sync::Arc;

use answer::{Answer, Touch};
use bytes::Bytes;
use command::Command;
use compose::Conversation;
use hyper::{
    Method, StatusCode, Uri,
    header::{ACCEPT_ENCODING, HeaderMap, HeaderValue},
};
use ladder::{Images, Plan};
use outlet::{Ending, Outlet};
use round::Stop;
use serde_json::json;

use crate::{
    config::Delivery,
    draw::{Arguments, Studio},
    net::{Failure, Response},
    openai::{json, message, request::ChatRequest},
    upstream::{Payload, forward, refusal::ImageFault},
    wording::{tool::DRAW_NAME, user as say},
};

pub const MAX_BODY: usize = 128 << 20;

/// What the request's head said.
pub struct Client {
    pub target: Uri,
    /// Fit for the upstream.
    pub headers: HeaderMap,
    pub host: HeaderValue,
    /// Set by the base URL.
    pub delivery: Option<Delivery>,
    pub caller: crate::pictures::Caller,
}

struct Chat<'a> {
    studio: &'a Arc<Studio>,
    client: Client,
    outlet: Outlet,
    conversation: Conversation<'a>,
    /// The tools that we offer.
    names: &'a [&'a str],
    background: bool,
    /// The round in hand is that of an `/image`.
    must_draw: bool,
    plan: Plan,
    may_replay: bool,
    images_told: Images,
    answer: Answer,
    whole_headers: HeaderMap,
    drawn: calls::Drawn,
}

pub async fn respond(studio: Arc<Studio>, client: Client, body: Bytes) -> Response {
    studio.metrics.chats.inc();
    studio.catalog.note_demand();
    let outlet = Outlet::default();
    outlet.clone().respond(Box::pin(run(studio, client, body, outlet))).await
}

async fn run(studio: Arc<Studio>, mut client: Client, body: Bytes, outlet: Outlet) -> Ending {
    let request = match ChatRequest::parse(&body) {
        Ok(request) => request,
        Err(why) => {
            return Ending::Whole(
                Box::pin(not_a_chat(&studio, client, body.clone(), why)).await.unwrap_or_else(Failure::into_response),
            );
        }
    };
    client.headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let background = background::is_background(&request);
    let is_plain = !background && !request.is_structured();
    let command = Command::of(&request).filter(|_| is_plain);
    let offers = is_plain
        && request.has_room_for_tools()
        && !request.has_tool(DRAW_NAME)
        && !studio.config.draw.skip_models.matches(&request.model)
        && !studio.upstream.abilities(&request.model).no_tools;
    let (names, tools): (Vec<&str>, _) = {
        let shelf = studio.catalog.shelf();
        let offered = shelf.tools.iter().filter(|tool| offers && !request.has_tool(tool.name));
        offered.map(|tool| (tool.name, tool.schema.clone())).unzip()
    };
    let plan = Plan {
        tools: !names.is_empty(),
        forced: false,
        replay: false,
        shown: false,
        images: Images::All,
        fault: ImageFault::Blind,
    };
    let mut chat = Chat {
        studio: &studio,
        client,
        outlet,
        answer: Answer::new(request.streamed, studio.config.draw.progress, &request.model),
        conversation: Conversation { tools, ..Conversation::new(request) },
        names: &names,
        background,
        must_draw: false,
        plan,
        may_replay: true,
        images_told: Images::All,
        whole_headers: HeaderMap::new(),
        drawn: calls::Drawn::default(),
    };
    let outcome = chat.answer(command).await;
    chat.end(outcome).await
}

/// A body that we cannot read is the upstream's to judge.
async fn not_a_chat(studio: &Studio, client: Client, body: Bytes, why: json::Error) -> Result<Response, Failure> {
    if why == json::Error::TooManyValues {
        let message = format!("the request has more than {} messages, parts and fields", json::MAX_VALUES);
        return Err(Failure::client(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let share = studio.gpu.for_upstream("").await?;
    Ok(forward::relay(
        studio.upstream.send(Method::POST, &client.target, &client.headers, Payload::Whole(vec![body])).await?,
        crate::gpu::progress_of(share),
    ))
}

impl Chat<'_> {
    /// Returns the finish reason, which counts only if the ending is ours to write.
    async fn answer(&mut self, command: Option<Command>) -> Result<String, Stop> {
        let mut typed = None;
        match command {
            Some(Command::Draw(arguments)) => return Box::pin(self.without_model(arguments)).await,
            Some(Command::Image(text)) => {
                let arguments = Arguments::from_iter([("prompt".into(), text.into())]);
                if !self.names.contains(&DRAW_NAME) {
                    return Box::pin(self.without_model(Ok(arguments))).await;
                }
                (typed, self.must_draw, self.plan.forced) = (Some(arguments), true, true);
                self.take_over();
            }
            None => {}
        }
        if !(self.conversation.history.pictures.is_empty() && self.conversation.history.images.is_empty()) {
            Box::pin(self.prepare_pictures()).await?;
        }
        // Each picture may take a round, and one more may go to a failure and one to the reply.
        for _ in 0..self.studio.config.draw.max_pictures.get().saturating_add(2) {
            let round = self.round().await?;
            (self.must_draw, self.plan.forced) = (false, false);
            if let Some(arguments) = typed.take().filter(|_| round.ours.is_empty()) {
                self.progress(say::AS_TYPED);
                return Box::pin(self.without_model(Ok(arguments))).await;
            }
            let finish = round.finish.clone().unwrap_or_default();
            if round.ours.is_empty() {
                let is_silent = round.text.is_empty() && round.reasoning.is_empty() && round.theirs.is_empty();
                if finish == "length" && is_silent && self.answer.touch == Touch::Ours && self.drawn.pictures.is_empty()
                {
                    self.say(&say::warning(say::OUT_OF_TOKENS));
                }
                return Ok(finish);
            }
            self.take_over();
            let (hands_over, before) = (!round.theirs.is_empty(), self.drawn.pictures.len());
            let is_new = Box::pin(self.run_calls(round)).await;
            if finish == "length" || hands_over {
                return Ok(if finish == "length" { finish } else { "tool_calls".into() });
            }
            if !is_new || (!self.studio.config.draw.reply_after && self.drawn.pictures.len() > before) {
                return Ok("stop".into());
            }
            // The picture is on its way before the model is loaded again.
            self.outlet.drained().await;
        }
        self.say(&say::warning(say::TOO_MANY_ROUNDS));
        Ok("stop".into())
    }

    async fn without_model(&mut self, arguments: Result<Arguments, String>) -> Result<String, Stop> {
        self.studio.vouch_for(&self.client.headers).await?;
        self.take_over();
        if self.answer.streamed {
            self.outlet.open_as_ours();
        }
        match arguments {
            Ok(arguments) => self.draw_as_typed(arguments).await,
            Err(why) => self.say(&say::not_drawn(&say::usage(&why))),
        }
        if !self.answer.streamed || self.conversation.request.wants_usage() {
            self.answer.usage_apart = true;
            self.answer.add_usage(json!({"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}));
        }
        Ok("stop".into())
    }

    /// Reads the records of our pictures, and settles which images this model is sent.
    async fn prepare_pictures(&mut self) -> Result<(), Stop> {
        let Conversation { request, history, records, shown, .. } = &mut self.conversation;
        if history.drawn().next().is_some() {
            *records = self.studio.store.records(history.drawn().map(|(_, id)| id).collect()).await;
            for piece in history.turns.values().flat_map(|turn| turn.pieces.iter().flatten()) {
                if let history::Piece::Ours { id, alt } = piece
                    && let Some(record) = records.remove(id)
                {
                    records.insert(*id, record.seen_by(&self.client.caller, *id, alt));
                }
            }
        }
        let latest = history
            .drawn()
            .next_back()
            .filter(|(_, id)| records.contains_key(id) && !self.background && !request.is_structured());
        let next_user_turn =
            |index| (index..request.messages().len()).find(|&turn| message::role(&request.messages()[turn]) == "user");
        let to_show = latest.and_then(|(index, id)| Some((next_user_turn(index)?, id)));
        if to_show.is_none() && history.images.is_empty() {
            return Ok(());
        }
        let abilities = self.studio.upstream.abilities_for_images(&request.model, &self.client.headers).await;
        if request.is_structured() {
            return match abilities.swallows_images {
                true => Err(Failure::client(StatusCode::BAD_REQUEST, say::BLIND_AND_STRUCTURED).into()),
                false => Ok(()),
            };
        }
        if abilities.blind {
            self.plan.images = Images::None;
        } else if let Some((turn, id)) = to_show {
            *shown = self.studio.store.preview(id).await.map(|url| (turn, url));
            self.plan.shown = shown.is_some();
        }
        Ok(())
    }

    /// From here on the ending is ours to write, and the silences ours to fill.
    fn take_over(&mut self) {
        self.answer.raise(Touch::Ours);
        self.outlet.keep_alive(self.answer.streamed);
    }

    fn flush(&mut self) {
        if self.answer.streamed {
            self.outlet.put(self.answer.take());
        }
    }

    fn say(&mut self, markdown: &str) {
        self.answer.block(markdown);
        self.flush();
    }

    fn progress(&mut self, line: &str) {
        self.answer.progress(line);
        self.flush();
    }
}
