//! The model's side of an answer: each round's lease of the GPU, its request, and the retries that refusals call for.

use std::sync::Arc;

use hyper::{Method, StatusCode, header::CONTENT_LENGTH};

use super::{
    Client, Services,
    answer::ProgressForm,
    conversation::Conversation,
    early::Early,
    ending::Stop,
    follow_up::FollowUp,
    gate::{Author, Round},
    intent::Intent,
    odd_images::{self, Oddity},
    output::{HEADERS_WAIT, NOTICEABLE, Output},
    reading::{self, Heard, Reading, ResponseBody, Showing},
    recovery::{Images, Lessons, Plan, Recovery, Removable, Tools},
    replay::Exchange,
};
use crate::{
    api::{Framing, Role},
    gpu::{self, Arrival, GpuLease},
    net::{self, Failure},
    tasks,
    upstream::{self, Payload, forward},
    wording::user as to_user,
};

pub(super) struct Model<'c> {
    services: &'c Services,
    client: &'c Client,
    conversation: &'c Arc<Conversation>,
    recovery: Recovery,
    /// This answer's rounds so far, which each further round's request repeats.
    exchanges: Vec<Exchange>,
    /// Which images the model got in the last round, as the user has been told.
    images_told: Images,
    /// Kept after a round that has called our tools, so that early rounds find the model loaded.
    lease: Option<GpuLease>,
    /// When this answer last asked for the GPU.
    arrival: Arrival,
    /// Whether a picture has been drawn since then.
    is_unloaded: bool,
}

impl<'c> Model<'c> {
    pub(super) fn new(
        services: &'c Services,
        client: &'c Client,
        conversation: &'c Arc<Conversation>,
        plan: Plan,
    ) -> Self {
        let images = &conversation.history.images;
        let count = |oddity| {
            images
                .iter()
                .filter(|image| odd_images::oddity(image) == Some(oddity))
                .count()
        };
        let mut removable = Removable::default();
        if conversation.intent != Intent::Structured {
            removable = Removable {
                all: images.len(),
                outside_user_turns: images
                    .iter()
                    .filter(|image| image.role != Role::User)
                    .count(),
                convertible: count(Oddity::Convertible),
                unknown: count(Oddity::Unknown),
            };
        }
        Self {
            services,
            client,
            conversation,
            recovery: Recovery::new(plan, removable),
            exchanges: Vec::new(),
            images_told: Images::All,
            lease: None,
            arrival: Arrival::default(),
            is_unloaded: false,
        }
    }

    pub(super) fn add_exchange(&mut self, exchange: Exchange) {
        self.exchanges.push(exchange);
    }

    pub(super) fn lease(&self) -> Option<&GpuLease> {
        self.lease.as_ref()
    }

    /// Lets the drawings have the GPU.
    pub(super) fn give_up_lease(&mut self) {
        self.lease = None;
    }

    pub(super) fn note_drawing(&mut self) {
        self.is_unloaded = true;
    }

    /// The first request of the round that follows this answer's exchanges and then `promised`.
    pub(super) fn request_after(&self, promised: &[Exchange]) -> FollowUp {
        let calls = self.conversation.records.len() + self.exchanges.len() + promised.len();
        self.follow_up(self.recovery.first_plan(calls), promised)
    }

    fn follow_up(&self, plan: Plan, promised: &[Exchange]) -> FollowUp {
        let exchanges = self.exchanges.iter().chain(promised).cloned().collect();
        FollowUp::new(
            self.services.upstream.clone(),
            self.client,
            self.conversation.clone(),
            plan,
            exchanges,
        )
    }

    /// If the answer has ended with the model unloaded, has it loaded again while the user looks at the picture.
    pub(super) fn warm_up(&self) {
        let Services { config, gpu, .. } = self.services;
        let is_wanted = config.gpu.share
            && config.gpu.warm_up
            && !self.conversation.request.settings.unloads_model;
        if self.is_unloaded && is_wanted {
            let request = self.request_after(&[]);
            let model = self.conversation.request.model.clone();
            let credentials = upstream::credentials(&self.client.headers);
            gpu.warm_up(self.arrival, model, credentials, move || {
                request.clone().warm_up()
            });
        }
    }

    /// Runs one round, and shows the client what is the client's. `early` stands for its first attempt.
    pub(super) async fn round(
        &mut self,
        early: Option<Early>,
        output: &mut Output,
    ) -> Result<Heard, Stop> {
        let heard = self.attempt_until_heard(early, output).await;
        self.note_health(&heard);
        heard
    }

    /// A refusal that is the client's own doing says nothing of the upstream's health, good or bad.
    fn note_health(&self, heard: &Result<Heard, Stop>) {
        let faults = &self.services.upstream.faults;
        match heard {
            Err(Stop::Broken(_)) => faults.note_cut(),
            Ok(Heard::Round(round)) if round.broke_off => faults.note_cut(),
            Ok(_) => faults.set_last_chat(None),
            Err(Stop::Refused(refusal)) if refusal.status() >= 500 => {
                faults.set_last_chat(Some(format!(
                    "the upstream answered it with the error {}",
                    refusal.status()
                )));
            }
            Err(Stop::Failed(failure)) if failure.status == StatusCode::BAD_GATEWAY => {
                faults.set_last_chat(Some(failure.message.clone()));
            }
            Err(Stop::Refused(_) | Stop::Failed(_)) => {}
        }
    }

    async fn attempt_until_heard(
        &mut self,
        mut early: Option<Early>,
        output: &mut Output,
    ) -> Result<Heard, Stop> {
        self.recovery
            .begin_round(self.conversation.records.len() + self.exchanges.len());
        let showing = if self.recovery.plan().tools == Tools::Forced {
            Showing::WithACall
        } else {
            Showing::Always
        };
        let mut lease = None;
        let mut first_refusal = None;
        let heard = loop {
            if early.is_none() && lease.is_none() {
                lease = self.wait_for_lease(output).await?;
            }
            let refusal = match self
                .attempt(early.take(), &mut lease, showing, output)
                .await
            {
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
            if plan.images == Images::Readable {
                let conversation = self.conversation.clone();
                Box::pin(tasks::apart(conversation.size(), move || {
                    conversation.convert_images()
                }))
                .await;
            }
            self.services.metrics.retries.inc();
            output.answer.prepare_for_retry();
        };
        self.images_told = self.recovery.plan().images;
        self.remember(self.recovery.lessons());
        self.recovery.end_round();
        if matches!(&heard, Heard::Round(round) if !round.ours.is_empty()) {
            self.lease = lease;
        }
        Ok(heard)
    }

    fn remember(&self, lessons: Lessons) {
        let request = &self.conversation.request;
        // Tools of the client's that were not refused prove that there can be some.
        let has_no_tools = lessons.has_no_tools && !request.settings.has_tools;
        if lessons.is_blind || has_no_tools {
            self.services.upstream.learn(&request.model, |abilities| {
                abilities.blind |= lessons.is_blind;
                abilities.no_tools |= has_no_tools;
            });
        }
    }

    async fn wait_for_lease(
        &mut self,
        output: &mut Output,
    ) -> Result<Option<GpuLease>, gpu::Error> {
        let gpu = &self.services.gpu;
        let model = &self.conversation.request.model;
        if !gpu.needs_lease(model) {
            return Ok(None);
        }
        if self.conversation.intent != Intent::SideRequest {
            self.arrival = gpu.note_chat(model);
        }
        let lease = Box::pin(gpu.for_upstream(model, &self.client.headers));
        let lease = if output.answer.framing() == Framing::Stream {
            if gpu.would_hold(model) {
                output.keep_alive(HEADERS_WAIT);
            }
            // Saying anything commits us to a 200, so at first the upstream's own status gets its chance.
            let may_speak =
                output.outlet.is_open() || output.answer.progress_form() == ProgressForm::Status;
            let wait = if may_speak { NOTICEABLE } else { HEADERS_WAIT };
            Box::pin(output.waiting_for(lease, wait, to_user::WAITING_FOR_GPU)).await?
        } else {
            lease.await?
        };
        let was_unloaded = lease
            .as_ref()
            .is_some_and(|lease| !lease.handover.is_zero());
        if was_unloaded || output.outlet.is_open() {
            output.answer.status(to_user::LOADING);
            output.flush();
        }

        self.is_unloaded = false;
        Ok(lease)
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

    async fn send(&self) -> Result<upstream::Response, upstream::Error> {
        let plan = self.recovery.plan();
        if !self.exchanges.is_empty() {
            return Box::pin(self.follow_up(plan, &[]).send()).await;
        }
        let conversation = self.conversation.clone();
        let body =
            tasks::by_size(conversation.size(), move || conversation.compose(plan, &[])).await;
        let Client {
            target, headers, ..
        } = self.client;
        self.services
            .upstream
            .send(Method::POST, target, headers, Payload::Whole(body))
            .await
    }

    async fn attempt(
        &self,
        early: Option<Early>,
        lease: &mut Option<GpuLease>,
        showing: Showing,
        output: &mut Output,
    ) -> Result<Heard, Stop> {
        let response = match early {
            None => self.send().await?,
            Some(Early::UnderWay(request)) => request.await.map_err(Failure::upstream)??,
            Some(Early::Kept(response)) => {
                return Box::pin(self.read(response.map(net::full), None, showing, output)).await;
            }
        };
        if !reading::is_compressed(&response) {
            return self.read(response, lease.as_ref(), showing, output).await;
        }
        if output.outlet.is_open() || output.answer.author() != Author::Upstream {
            return Err(Failure::upstream(
                "the upstream compressed its answer, though it was asked not to",
            )
            .into());
        }
        Ok(Heard::Untouched(forward::relay(
            response,
            gpu::progress_of(lease.take()),
        )))
    }

    async fn read(
        &self,
        mut response: hyper::Response<impl ResponseBody>,
        lease: Option<&GpuLease>,
        showing: Showing,
        output: &mut Output,
    ) -> Result<Heard, Stop> {
        let status = response.status();
        let is_stream = reading::is_stream(&response, &self.conversation.request);
        let mut headers = forward::take_headers(&mut response);
        headers.remove(CONTENT_LENGTH);
        output.answer.set_preface(self.preface());
        let reading = Reading {
            conversation: self.conversation,
            showing,
            output,
        };
        if is_stream {
            Box::pin(reading.stream(headers, response.into_body(), lease)).await
        } else {
            reading.whole(status, headers, response.into_body()).await
        }
    }
}
