//! The model's side of an answer: each round's lease of the GPU, its request, and the retries that refusals call for.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use hyper::{
    Method, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
};
use tokio::time::timeout;

use super::{
    Client, Services,
    conversation::Conversation,
    ending::Stop,
    gate::{Author, Round},
    intent::Intent,
    output::{HEADERS_WAIT, Output},
    reading::{Heard, Reading, Showing},
    recovery::{Images, Lessons, Plan, Recovery, Removable, Tools},
    replay::Exchange,
};
use crate::{
    api::{Framing, Role},
    gpu::{self, GpuLease},
    net::{self, Failure},
    tasks,
    upstream::{Payload, forward},
    wording::user as to_user,
};

pub(super) struct Model<'c> {
    services: &'c Services,
    client: &'c Client,
    conversation: &'c Arc<Conversation>,
    recovery: Recovery,
    /// This answer's rounds so far, which each further round's request repeats.
    exchanges: Arc<Vec<Exchange>>,
    /// Which images the model got in the last round, as the user has been told.
    images_told: Images,
}

impl<'c> Model<'c> {
    pub(super) fn new(
        services: &'c Services,
        client: &'c Client,
        conversation: &'c Arc<Conversation>,
        plan: Plan,
    ) -> Self {
        let images = &conversation.history.images;
        let mut removable = Removable::default();
        if conversation.intent != Intent::Structured {
            removable = Removable {
                all: images.len(),
                outside_user_turns: images
                    .iter()
                    .filter(|image| image.role != Role::User)
                    .count(),
            };
        }
        Self {
            services,
            client,
            conversation,
            recovery: Recovery::new(plan, removable),
            exchanges: Arc::default(),
            images_told: Images::All,
        }
    }

    pub(super) fn add_exchange(&mut self, exchange: Exchange) {
        Arc::make_mut(&mut self.exchanges).push(exchange);
    }

    /// Runs one round, and shows the client what is the client's.
    pub(super) async fn round(&mut self, output: &mut Output) -> Result<Heard, Stop> {
        self.recovery
            .begin_round(self.conversation.records.len() + self.exchanges.len());
        let showing = if self.recovery.plan().tools == Tools::Forced {
            Showing::WithACall
        } else {
            Showing::Always
        };
        let mut lease = self.lease(output).await?;
        let mut first_refusal = None;
        let heard = loop {
            let refusal = match self.attempt(&mut lease, showing, output).await {
                Ok(heard) => break heard,
                Err(Stop::Refused(refusal)) => refusal,
                Err(failed @ Stop::Failed(_)) => {
                    return Err(first_refusal.map_or(failed, Stop::Refused));
                }
                Err(broken @ Stop::Broken(_)) => return Err(broken),
            };
            let cause = refusal.cause(&self.conversation.request.model);
            let refusal = first_refusal.take().unwrap_or(refusal);
            let Some(plan) = self.recovery.retry(cause) else {
                return Err(Stop::Refused(refusal));
            };
            tracing::debug!("the upstream refused ({cause:?}); trying {plan:?}");
            first_refusal = Some(refusal);
            if showing == Showing::WithACall && plan.tools == Tools::None {
                // Without the tool there can be no call, and nothing else of this round would be shown.
                return Ok(Heard::Round(Box::<Round>::default()));
            }
            self.services.metrics.retries.inc();
            output.answer.prepare_for_retry();
        };
        self.images_told = self.recovery.plan().images;
        self.remember(self.recovery.lessons());
        self.recovery.end_round();
        Ok(heard)
    }

    fn remember(&self, lessons: Lessons) {
        let request = &self.conversation.request;
        // Tools of the client's that were not refused prove that there can be some.
        let has_no_tools = lessons.has_no_tools && !request.has_tools();
        if lessons.is_blind || has_no_tools {
            self.services.upstream.learn(&request.model, |abilities| {
                abilities.blind |= lessons.is_blind;
                abilities.no_tools |= has_no_tools;
            });
        }
    }

    async fn lease(&self, output: &mut Output) -> Result<Option<GpuLease>, gpu::Error> {
        let gpu = &self.services.gpu;
        let model = &self.conversation.request.model;
        let mut lease = std::pin::pin!(gpu.for_upstream(model));
        if output.answer.framing() == Framing::Stream && gpu.would_hold(model) {
            output.keep_alive(HEADERS_WAIT);
            // Saying anything commits us to a 200, so at first the upstream's own status gets its chance.
            let wait = if output.outlet.is_open() {
                Duration::from_millis(500)
            } else {
                HEADERS_WAIT
            };
            if let Ok(lease) = Box::pin(timeout(wait, &mut lease)).await {
                return lease;
            }
            output.answer.join_in();
            output.progress(to_user::WAITING_FOR_GPU);
        }
        lease.await
    }

    /// What the user must be told if this attempt is the one that succeeds.
    fn preface(&self) -> Vec<String> {
        let plan = self.recovery.plan();
        let mut notes = Vec::new();
        if self.conversation.intent == Intent::SideRequest {
            return notes;
        }
        let lost = || self.conversation.lost_images(plan.images);
        if plan.images != self.images_told
            && lost()
                .next_back()
                .is_some_and(|place| place >= self.conversation.history.told)
        {
            let spared = if plan.images == Images::Newest {
                to_user::NEWEST_KEPT
            } else {
                ""
            };
            notes.push(to_user::images_removed(lost().count(), plan.fault) + spared);
        }
        if self.recovery.lessons().calls_failed {
            notes.push(to_user::warning(to_user::CALLS_FAILED));
        }
        notes
    }

    async fn compose(&self) -> Vec<Bytes> {
        let conversation = self.conversation.clone();
        let exchanges = self.exchanges.clone();
        let plan = self.recovery.plan();
        tasks::by_size(conversation.size(), move || {
            conversation.compose(plan, &exchanges)
        })
        .await
    }

    async fn attempt(
        &self,
        lease: &mut Option<GpuLease>,
        showing: Showing,
        output: &mut Output,
    ) -> Result<Heard, Stop> {
        let body = Payload::Whole(self.compose().await);
        let mut response = self
            .services
            .upstream
            .send(
                Method::POST,
                &self.client.target,
                &self.client.headers,
                body,
            )
            .await?;
        if response
            .headers()
            .get(CONTENT_ENCODING)
            .is_some_and(|encoding| encoding != "identity")
        {
            if output.outlet.is_open() || output.answer.author() != Author::Upstream {
                return Err(Failure::upstream(
                    "the upstream compressed its answer, though it was asked not to",
                )
                .into());
            }
            return Ok(Heard::Untouched(forward::relay(
                response,
                gpu::progress_of(lease.take()),
            )));
        }
        let status = response.status();
        let mut headers = forward::take_headers(&mut response);
        headers.remove(CONTENT_LENGTH);
        let media_type = net::header(&headers, CONTENT_TYPE)
            .split(';')
            .next()
            .unwrap_or_default();
        let is_stream =
            status == StatusCode::OK && media_type.trim().eq_ignore_ascii_case("text/event-stream");
        output.answer.set_preface(self.preface());
        let reading = Reading {
            conversation: self.conversation,
            showing,
            output,
        };
        if is_stream {
            Box::pin(reading.stream(headers, response.into_body(), lease.as_ref())).await
        } else {
            reading.whole(status, headers, response.into_body()).await
        }
    }
}
