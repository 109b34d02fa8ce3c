//! Reads the upstream's response to one attempt into the answer.

use std::{io, time::Duration};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{
    StatusCode,
    body::Body,
    header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderMap},
};
use tokio::time::timeout;

use super::{
    MAX_BODY,
    answer::Answer,
    conversation::Conversation,
    ending::{FoundIn, Refusal, Stop},
    gate::{Author, Gate, Mode, Round},
    output::Output,
    relay::{self, Fault, Relay, Whole},
};
use crate::{
    api::{Framing, Request},
    gpu::GpuLease,
    net::{
        self, Failure, Response,
        budget::{self, WhenFull},
        outlet::SILENCE,
    },
    tasks,
    upstream::{self, refusal},
    wire::frames::MAX_EVENT,
    wording::user as to_user,
};

/// A response's body, from the upstream or from memory.
pub(super) trait ResponseBody: Body<Data = Bytes, Error = io::Error> + Unpin {}

impl<B: Body<Data = Bytes, Error = io::Error> + Unpin> ResponseBody for B {}

pub(super) fn is_stream<B>(response: &hyper::Response<B>, request: &Request) -> bool {
    let content_type = net::header(response.headers(), CONTENT_TYPE);
    let media_type = content_type.split(';').next().unwrap_or_default();
    response.status() == StatusCode::OK
        && media_type
            .trim()
            .eq_ignore_ascii_case(request.dialect.features().stream.media_type())
}

pub(super) fn is_compressed<B>(response: &hyper::Response<B>) -> bool {
    let encoding = response.headers().get(CONTENT_ENCODING);
    encoding.is_some_and(|encoding| encoding != "identity")
}

/// Reads a response to its end and shows nothing. Returns it as it came, with its round, unless it is not a whole round.
pub(super) async fn keep(
    response: upstream::Response,
    conversation: &Conversation,
) -> Option<(hyper::Response<Bytes>, Round)> {
    if response.status() != StatusCode::OK || is_compressed(&response) {
        return None;
    }
    let gate = Gate::new(Mode::Gathered, &conversation.toolbox, String::new());
    let request = &conversation.request;
    let is_stream = is_stream(&response, request);
    let (head, body) = response.into_parts();
    let (raw, round) = if is_stream {
        keep_stream(body, request, gate).await?
    } else {
        let raw = net::read(body, MAX_EVENT, WhenFull::Overdraw).await.ok()?;
        match read_whole(request, raw.clone(), gate).await {
            Whole::Round { round, .. } => (raw, *round),
            Whole::Error | Whole::NoCompletion => return None,
        }
    };
    Some((hyper::Response::from_parts(head, raw), round))
}

async fn read_whole(request: &Request, body: Bytes, gate: Gate) -> Whole {
    let dialect = request.dialect.clone();
    tasks::by_size(body.len(), move || {
        relay::read_whole(&*dialect, &body, gate)
    })
    .await
}

async fn keep_stream(
    mut body: impl ResponseBody,
    request: &Request,
    gate: Gate,
) -> Option<(Bytes, Round)> {
    let mut unseen = Answer::new(request, Framing::Whole, String::new());
    unseen.take_over();
    let mut relay = Relay::new(&*request.dialect, gate);
    let mut raw = Vec::new();
    while !relay.is_done() && raw.len() <= MAX_EVENT {
        let Some(frame) = body.frame().await else {
            relay.push_end(&mut unseen).ok()?;
            break;
        };
        let bytes = frame.ok()?.into_data().unwrap_or_default();
        relay.push(&bytes, &mut unseen).ok()?;
        raw.extend_from_slice(&bytes);
    }
    let round = relay.finish(&mut unseen);
    round.finish.as_ref()?;
    Some((budget::count(raw), round))
}

/// What came of a round.
pub(super) enum Heard {
    Round(Box<Round>),
    /// The upstream's response, in which we have nothing to add or to take out.
    Untouched(Response),
}

/// A 200 of the upstream's that was read whole, as it came.
fn untouched(headers: HeaderMap, body: Bytes) -> Heard {
    Heard::Untouched(net::respond(StatusCode::OK, headers, net::full(body)))
}

/// When a round's text is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Showing {
    Always,
    /// The model was told to call. If it does not, its text is likely to claim a picture.
    WithACall,
}

/// Reads one response, streamed or whole, into the output.
pub(super) struct Reading<'r> {
    pub conversation: &'r Conversation,
    pub showing: Showing,
    pub output: &'r mut Output,
}

impl Reading<'_> {
    fn gate(&self, mode: Mode) -> Gate {
        Gate::new(
            mode,
            &self.conversation.toolbox,
            self.output.answer.since_block().to_owned(),
        )
    }

    fn conclude(&mut self, round: &mut Round, mode: Mode) {
        let answer = &mut self.output.answer;
        if answer.author() == Author::Us {
            if self.showing == Showing::Always || !round.ours.is_empty() {
                answer.show(round, mode);
            }
            answer.count(round);
        }
        self.output.flush();
    }

    pub(super) async fn whole(
        mut self,
        status: StatusCode,
        headers: HeaderMap,
        body: impl ResponseBody,
    ) -> Result<Heard, Stop> {
        let limit = if status == StatusCode::OK {
            MAX_BODY
        } else {
            MAX_EVENT
        };
        let body = net::read(body, limit, WhenFull::Overdraw).await;
        let body = body.map_err(|why| {
            Failure::upstream(format!("the upstream's answer cannot be read: {why}"))
        })?;
        if status != StatusCode::OK {
            return Err(Stop::Refused(Box::new(Refusal {
                status,
                headers,
                body,
                found_in: FoundIn::Body,
            })));
        }
        let is_untouched =
            self.output.answer.author() == Author::Upstream && !self.output.outlet.is_open();
        let request = &self.conversation.request;
        let may_pass = is_untouched && !self.output.answer.has_preface();
        if may_pass
            && body.len() <= tasks::SMALL
            && !relay::may_need_us(&*request.dialect, &body, &self.conversation.toolbox)
        {
            return Ok(untouched(headers, body));
        }
        let gate = self.gate(Mode::Gathered);
        match Box::pin(read_whole(request, body.clone(), gate)).await {
            Whole::Error => Err(Stop::Refused(Box::new(Refusal {
                status,
                headers,
                body,
                found_in: FoundIn::Success,
            }))),
            Whole::Round {
                mut round,
                needs_us,
            } if needs_us || !may_pass => {
                self.output.answer.take_over();
                self.output.answer.keep_body(body);
                self.output.headers = headers;
                self.conclude(&mut round, Mode::Gathered);
                Ok(Heard::Round(round))
            }
            Whole::NoCompletion if !is_untouched => {
                Err(Failure::upstream("the upstream's answer is not one of this API").into())
            }
            Whole::Round { .. } | Whole::NoCompletion => Ok(untouched(headers, body)),
        }
    }

    pub(super) async fn stream(
        mut self,
        headers: HeaderMap,
        mut body: impl ResponseBody,
        lease: Option<&GpuLease>,
    ) -> Result<Heard, Stop> {
        self.output.answer.follow_stream(&self.conversation.request);
        let mode = match (self.output.answer.framing(), self.showing) {
            (Framing::Whole, _) => Mode::Gathered,
            (Framing::Stream, Showing::WithACall) => Mode::Forced,
            (Framing::Stream, Showing::Always) => Mode::Live,
        };
        if mode != Mode::Gathered {
            self.output.outlet.open_with(headers);
        }
        let mut relay = Relay::new(&*self.conversation.request.dialect, self.gate(mode));
        let broken = match self.follow(&mut relay, &mut body, lease).await {
            Ok(broken) => broken,
            Err(Fault::Refused { error, rest }) => {
                return Err(Box::pin(self.refused(error, rest, body)).await);
            }
            Err(Fault::Reported(error)) => Some(refusal::message(&error)),
            Err(Fault::TooLarge) => {
                self.output.answer.take_over();
                Some("the upstream sent an event or a call of more than 16 MiB".into())
            }
        };
        let mut round = Box::new(relay.finish(&mut self.output.answer));
        self.conclude(&mut round, mode);
        match (self.output.answer.author(), broken) {
            (Author::Us, _) if round.finish.is_some() => Ok(Heard::Round(round)),
            (Author::Us, None) => Err(Stop::Broken(to_user::STREAM_CUT.into())),
            (_, Some(why)) => Err(Stop::Broken(why)),
            (Author::Upstream | Author::Both, None) => Ok(Heard::Round(round)),
        }
    }

    /// Relays the stream to its end. Returns why its connection broke, if it did.
    async fn follow(
        &mut self,
        relay: &mut Relay,
        body: &mut impl ResponseBody,
        lease: Option<&GpuLease>,
    ) -> Result<Option<String>, Fault> {
        let output = &mut *self.output;
        let mut kept_alive = None;
        loop {
            // Keep-alives are sent only while we may be the cause of a silence: we hold frames, or may drop some.
            let keeps_alive = !relay.is_done()
                && (relay.is_holding() || output.answer.author() != Author::Upstream);
            if kept_alive != Some(keeps_alive) {
                kept_alive = Some(keeps_alive);
                if keeps_alive {
                    output.keep_alive(SILENCE)
                } else {
                    output.outlet.allow_silence()
                }
            }
            output.outlet.drained().await;
            let bytes = match body.frame().await {
                Some(Ok(frame)) => frame.into_data().unwrap_or_default(),
                end => {
                    relay.push_end(&mut output.answer)?;
                    return Ok(end
                        .and_then(Result::err)
                        .map(|why| format!("{} ({})", to_user::STREAM_CUT, net::cause(&why))));
                }
            };
            if let Some(lease) = lease {
                lease.note_progress();
            }
            relay.push(&bytes, &mut output.answer)?;
            output.flush();
            if relay.is_done() && output.answer.author() == Author::Us {
                return Ok(None);
            }
        }
    }

    /// The refusal for an error that came in a stream, with the rest of the stream if that ends within a second.
    async fn refused(self, error: String, mut rest: Vec<u8>, body: impl ResponseBody) -> Stop {
        self.output.flush();
        if let Ok(Ok(more)) = timeout(
            Duration::from_secs(1),
            net::read(body, MAX_EVENT, WhenFull::Overdraw),
        )
        .await
        {
            rest.extend_from_slice(&more);
        }
        Stop::Refused(Box::new(Refusal {
            status: StatusCode::OK,
            headers: HeaderMap::new(),
            body: rest.into(),
            found_in: FoundIn::Stream(error),
        }))
    }
}
