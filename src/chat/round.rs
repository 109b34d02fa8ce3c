//! One round: a share of the GPU, a request, and the retries that its refusals call for.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    Method, StatusCode,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, HeaderMap},
};
use tokio::time::timeout;

use super::{
    Chat, MAX_BODY,
    answer::Touch,
    ladder::{Images, Ladder, Removable},
    outlet::HEADERS_WAIT,
    relay::{Fault, Mode, Relay, Round},
};
use crate::{
    gpu::GpuLease,
    net::{self, Failure, Response},
    upstream::{Payload, Reply, forward, refusal},
    wire::sse::{Framer, MAX_EVENT},
    wording::user as say,
};

/// An error of the upstream's, kept so that the client can have it unchanged.
pub(super) struct Refusal {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    /// When it came inside a 200, the error itself. For a stream, `body` is then the rest of the stream.
    pub inside: Option<String>,
    pub in_stream: bool,
}

impl Refusal {
    pub(super) fn text(&self) -> String {
        self.inside.clone().unwrap_or_else(|| String::from_utf8_lossy(&self.body).into_owned())
    }

    fn cause(&self, model: &str) -> refusal::Cause {
        refusal::classify(
            self.inside.as_deref().map_or(self.status.as_u16(), refusal::inner_status),
            &self.text(),
            model,
        )
    }
}

/// Why no further round follows.
pub(super) enum Stop {
    /// The upstream's answer, with nothing of ours in it.
    Untouched(Response),
    Refused(Box<Refusal>),
    Failed(Failure),
    /// The stream broke off, for this reason.
    Broken(String),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl Chat<'_> {
    pub(super) async fn round(&mut self) -> Result<Round, Stop> {
        let (request, images) = (&self.conversation.request, &self.conversation.history.images);
        let removable = match request.is_structured() {
            true => Removable::default(),
            false => {
                Removable { all: images.len(), outside_user_turns: images.iter().filter(|(_, user)| !user).count() }
            }
        };
        let has_calls = !(self.conversation.records.is_empty() && self.conversation.exchanges.is_empty());
        self.plan.replay = self.plan.tools && self.may_replay && has_calls;
        let mut ladder = Ladder::new(self.plan, removable);
        let mut share = self.share().await?;
        let mut first = None;
        let outcome = loop {
            let refusal = match self.attempt(&mut share).await {
                Err(Stop::Refused(refusal)) => refusal,
                Err(Stop::Failed(failure)) => return Err(first.map_or(Stop::Failed(failure), Stop::Refused)),
                answered => break answered,
            };
            let cause = refusal.cause(&self.conversation.request.model);
            let refusal = first.take().unwrap_or(refusal);
            let Some(plan) = ladder.next(self.plan, cause) else { return Err(Stop::Refused(refusal)) };
            tracing::debug!("the upstream refused ({cause:?}); trying {plan:?}");
            self.may_replay &= plan.replay || !self.plan.replay;
            (self.plan, first) = (plan, Some(refusal));
            if self.must_draw && !plan.tools {
                return Ok(Round::default());
            }
            self.studio.metrics.retries.inc();
            if self.answer.role_sent {
                self.answer.raise(Touch::Added);
            }
        };
        // Only what a success has borne out is remembered. Tools that were the client's prove that there can be some.
        let request = &self.conversation.request;
        let blind = ladder.blind;
        let no_tools = ladder.no_tools && request.root.items("tools").is_empty();
        if blind || no_tools {
            self.studio.upstream.learn(&request.model, |abilities| {
                abilities.blind |= blind;
                abilities.no_tools |= no_tools;
            });
        }
        outcome
    }

    async fn share(&mut self) -> Result<Option<GpuLease>, Stop> {
        let (gpu, model) = (&self.studio.gpu, &self.conversation.request.model.clone());
        let mut share = std::pin::pin!(gpu.for_upstream(model));
        if self.answer.streamed && gpu.would_hold(model) {
            self.outlet.keep_alive(true);
            // Saying anything commits us to a 200, so at first the upstream's own status gets its chance.
            let timeout = if self.outlet.is_open() { Duration::from_millis(500) } else { HEADERS_WAIT };
            match timeout(timeout, &mut share).await {
                Ok(share) => return Ok(share?),
                Err(_) => {
                    self.answer.raise(Touch::Added);
                    self.progress(say::WAITING_FOR_GPU);
                }
            }
        }
        Ok(share.await?)
    }

    /// The 📎 line, for images that the user has not yet been told of.
    fn preface(&self) -> Option<String> {
        let lost = self.conversation.lost_images(self.plan.images);
        let is_news = lost.last().is_some_and(|&place| place >= self.conversation.history.told)
            && self.images_told != self.plan.images;
        (is_news && !self.background)
            .then(|| say::images_removed(lost.len(), self.plan.images == Images::Newest, self.plan.fault))
    }

    async fn attempt(&mut self, share: &mut Option<GpuLease>) -> Result<Round, Stop> {
        let upstream = &self.studio.upstream;
        let body = Payload::Whole(self.conversation.compose(self.plan));
        let mut response = upstream.send(Method::POST, &self.client.target, &self.client.headers, body).await?;
        if response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            return Err(match self.outlet.is_open() || self.answer.touch != Touch::None {
                true => Failure::upstream("the upstream compressed its answer, though it was asked not to").into(),
                false => Stop::Untouched(forward::relay(response, crate::gpu::progress_of(share.take()))),
            });
        }
        let (status, mut headers) = (response.status(), forward::take_headers(&mut response));
        headers.remove(CONTENT_LENGTH);
        let is_stream = net::header(&headers, CONTENT_TYPE)
            .get(..17)
            .is_some_and(|kind| kind.eq_ignore_ascii_case("text/event-stream"));
        let round = if status == StatusCode::OK && is_stream {
            self.read_stream(response.into_body(), headers, share.as_ref()).await
        } else {
            let limit = if status == StatusCode::OK { MAX_BODY } else { MAX_EVENT };
            let body = net::read(response.into_body(), limit, net::budget::WhenFull::Overdraw).await;
            self.read_whole(
                status,
                headers,
                body.map_err(|why| Failure::upstream(format!("the upstream's answer cannot be read: {why}")))?,
            )
        }?;
        self.images_told = self.plan.images;
        Ok(round)
    }

    fn read_whole(&mut self, status: StatusCode, headers: HeaderMap, body: Bytes) -> Result<Round, Stop> {
        let refused = |headers, body, inside| {
            Stop::Refused(Box::new(Refusal { status, headers, body, inside, in_stream: false }))
        };
        if status != StatusCode::OK {
            return Err(refused(headers, body, None));
        }
        let mut relay = Relay::new(Mode::Gathered, self.names, self.preface());
        let is_completion = match relay.whole(&body, &mut self.answer) {
            Err(Fault::Refused(error)) => return Err(refused(headers, body, Some(error))),
            read => read.unwrap_or_default(),
        };
        if self.outlet.is_open() {
            self.answer.raise(Touch::Ours);
        }
        let round = is_completion.then(|| relay.end(self.must_draw, &mut self.answer));
        match round {
            _ if self.answer.touch == Touch::None => {
                Err(Stop::Untouched(net::respond(status, headers, net::full(body))))
            }
            None => Err(Failure::upstream("the upstream's answer is not a chat completion").into()),
            Some(round) => {
                self.answer.raise(Touch::Ours);
                self.answer.keep_body(body);
                self.whole_headers = headers;
                Ok(round)
            }
        }
    }

    async fn read_stream(
        &mut self,
        mut response: Reply,
        headers: HeaderMap,
        lease: Option<&GpuLease>,
    ) -> Result<Round, Stop> {
        // A server that streams unasked does so without us too.
        self.answer.streamed |= self.answer.touch == Touch::None;
        let mode = if !self.answer.streamed {
            Mode::Gathered
        } else if self.must_draw {
            Mode::Forced
        } else {
            Mode::Live
        };
        let (mut relay, mut framer) = (Relay::new(mode, self.names, self.preface()), Framer::default());
        if self.answer.streamed {
            self.outlet.open(headers);
        }
        let broken = loop {
            self.outlet.keep_alive(self.answer.streamed && (relay.is_holding() || self.answer.touch != Touch::None));
            self.outlet.drained().await;
            // The last event may lack its blank line.
            let (chunk, end) = match response.frame().await.transpose() {
                Ok(Some(frame)) => (frame.into_data().unwrap_or_default(), None),
                Ok(None) => (Bytes::new(), Some(None)),
                Err(why) => (Bytes::new(), Some(Some(format!("{} ({})", say::STREAM_CUT, net::cause(&why))))),
            };
            lease.into_iter().for_each(GpuLease::note_progress);
            match self.feed(&mut relay, &mut framer, &chunk, end.is_some()) {
                Ok(()) => self.flush(),
                Err((Fault::Refused(error), rest)) => {
                    return Err(Box::pin(self.refused_in_stream(error, rest, response)).await);
                }
                Err((Fault::Reported(error), _)) => break Some(refusal::message(&error)),
                Err((Fault::TooLarge, _)) => {
                    self.answer.raise(Touch::Ours);
                    break Some("the upstream sent an event or a call of more than 16 MiB".into());
                }
            }
            if let Some(broken) = end.or((relay.is_done() && self.answer.touch == Touch::Ours).then_some(None)) {
                break broken;
            }
        };
        let round = relay.end(self.must_draw, &mut self.answer);
        self.flush();
        match (broken, self.answer.touch) {
            (_, Touch::Ours) if round.finish.is_some() => Ok(round),
            (broken, Touch::Ours) => Err(Stop::Broken(broken.unwrap_or_else(|| say::STREAM_CUT.into()))),
            (Some(broken), _) => Err(Stop::Broken(broken)),
            (None, _) => Ok(round),
        }
    }

    /// With a fault comes the part of the stream from that event on.
    fn feed(
        &mut self,
        relay: &mut Relay,
        framer: &mut Framer,
        mut chunk: &[u8],
        last: bool,
    ) -> Result<(), (Fault, Vec<u8>)> {
        while let Some(event) = framer.next(&mut chunk).map_err(|_| (Fault::TooLarge, Vec::new()))? {
            relay.event(&event, &mut self.answer).map_err(|fault| (fault, [&event, chunk].concat()))?;
        }
        let rest = if last { framer.take_rest() } else { Vec::new() };
        if rest.is_empty() { Ok(()) } else { relay.event(&rest, &mut self.answer).map_err(|fault| (fault, rest)) }
    }

    async fn refused_in_stream(&mut self, error: String, mut body: Vec<u8>, response: Reply) -> Stop {
        self.flush();
        if let Ok(Ok(rest)) =
            timeout(Duration::from_secs(1), net::read(response, MAX_EVENT, net::budget::WhenFull::Overdraw)).await
        {
            body.extend_from_slice(&rest);
        }
        let (status, headers) = (StatusCode::OK, HeaderMap::new());
        Stop::Refused(Box::new(Refusal { status, headers, body: body.into(), inside: Some(error), in_stream: true }))
    }
}
