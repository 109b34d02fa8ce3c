//! How an answer ends when something has gone wrong.

use bytes::Bytes;
use hyper::{StatusCode, header::HeaderMap};
use serde_json::Value;

use super::gate::Author;
use crate::{
    api::Finish,
    net::{self, Failure, Response, Side, error_body},
    upstream::refusal::{self, Cause},
    wire::json,
};

/// An error of the upstream's, kept so that the client can have it unchanged.
pub(super) struct Refusal {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub found_in: FoundIn,
}

/// Where a refusal's error stood.
pub(super) enum FoundIn {
    /// In a body whose status says that it is one.
    Body,
    /// In the body of a 200.
    Success,
    /// In a stream, of which the refusal's body is the rest. With the error itself.
    Stream(String),
}

impl Refusal {
    fn text(&self) -> std::borrow::Cow<'_, str> {
        match &self.found_in {
            FoundIn::Body | FoundIn::Success => json::lossy(&self.body),
            FoundIn::Stream(error) => error.into(),
        }
    }

    /// The status that the error has, or that it names if it came in a 200.
    pub(super) fn status(&self) -> u16 {
        match self.found_in {
            FoundIn::Body => self.status.as_u16(),
            FoundIn::Success | FoundIn::Stream(_) => refusal::inner_status(&self.text()),
        }
    }

    pub(super) fn cause(&self, model: &str) -> Cause {
        refusal::classify(self.status(), &self.text(), model)
    }

    fn reason(&self) -> String {
        match refusal::message(&self.text()) {
            reason if reason.is_empty() => format!("the upstream answered {}", self.status),
            reason => reason,
        }
    }
}

/// Why no further round follows.
pub(super) enum Stop {
    Refused(Box<Refusal>),
    Failed(Failure),
    /// The upstream's stream broke off, for this reason.
    Broken(String),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// What the client has been promised.
#[derive(Clone, Copy, Debug)]
pub(super) enum Committed {
    /// Any status is still possible.
    Nothing,
    /// A 200 has gone out.
    Open(Author),
    /// A picture exists. An error would make a client throw it away, or an SDK ask again and draw another.
    Picture,
}

pub(super) enum Ending {
    Respond(Response),
    /// An error of our own, with its status.
    Refuse(Failure),
    /// The rest of the upstream's own stream.
    PassOn(Bytes),
    Cut,
    /// A visible line, in an answer that ends well.
    Explain {
        why: String,
        finish: Finish,
    },
    /// A visible line, and then an error.
    Fail {
        why: String,
        error: Value,
    },
}

pub(super) fn choose(stop: Stop, committed: Committed) -> Ending {
    match stop {
        Stop::Refused(refusal) => after_refusal(*refusal, committed),
        Stop::Failed(failure) => match committed {
            Committed::Nothing => Ending::Refuse(failure),
            Committed::Open(_) => Ending::Fail {
                error: error_body(failure.side, &failure.message),
                why: failure.message,
            },
            Committed::Picture => Ending::Explain {
                why: failure.message,
                finish: Finish::Stop,
            },
        },
        Stop::Broken(why) => match committed {
            Committed::Nothing => Ending::Refuse(Failure::upstream(why)),
            Committed::Open(Author::Upstream | Author::Both) => Ending::Cut,
            Committed::Open(Author::Us) => Ending::Fail {
                error: error_body(Side::Upstream, &why),
                why,
            },
            // A stream that was cut is never finished as if it were whole.
            Committed::Picture => Ending::Explain {
                why,
                finish: Finish::OutOfTokens,
            },
        },
    }
}

fn after_refusal(refusal: Refusal, committed: Committed) -> Ending {
    match (committed, &refusal.found_in) {
        (Committed::Nothing, FoundIn::Body | FoundIn::Success) => Ending::Respond(net::respond(
            refusal.status,
            refusal.headers,
            net::full(refusal.body),
        )),
        (Committed::Nothing, FoundIn::Stream(_)) => {
            Ending::Refuse(Failure::upstream(refusal.reason()))
        }
        (Committed::Open(Author::Upstream), FoundIn::Stream(_)) => Ending::PassOn(refusal.body),
        (Committed::Open(_), _) => {
            let why = refusal.reason();
            let own =
                refusal::parse(&refusal.text()).filter(|body| body["error"]["message"].is_string());
            Ending::Fail {
                error: own.unwrap_or_else(|| error_body(Side::Upstream, &why)),
                why,
            }
        }
        (Committed::Picture, _) => Ending::Explain {
            why: refusal.reason(),
            finish: Finish::Stop,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn describe(ending: Ending) -> String {
        match ending {
            Ending::Respond(response) => response.status().as_u16().to_string(),
            Ending::Refuse(failure) => failure.status.as_u16().to_string(),
            Ending::PassOn(_) => "pass on".into(),
            Ending::Cut => "cut".into(),
            Ending::Explain { why, finish } => format!("{why}, {finish:?}"),
            Ending::Fail { why, error } => format!("{why}, error {}", error["error"]["code"]),
        }
    }

    #[test]
    fn each_stop_has_its_ending_for_what_is_committed() {
        const BODY: &str = r#"{"error":{"message":"no","code":7}}"#;
        fn refused(status: StatusCode, found_in: FoundIn) -> Stop {
            Stop::Refused(Box::new(Refusal {
                status,
                headers: HeaderMap::new(),
                body: BODY.into(),
                found_in,
            }))
        }
        let columns = [
            Committed::Nothing,
            Committed::Open(Author::Upstream),
            Committed::Open(Author::Both),
            Committed::Open(Author::Us),
            Committed::Picture,
        ];
        let theirs = "no, error 7";
        let ours = "no, error \"upstream\"";
        let check = |stop: fn() -> Stop, expected: [&str; 5]| {
            assert_eq!(
                columns.map(|committed| describe(choose(stop(), committed))),
                expected
            )
        };
        check(
            || refused(StatusCode::IM_A_TEAPOT, FoundIn::Body),
            ["418", theirs, theirs, theirs, "no, Stop"],
        );
        check(
            || refused(StatusCode::OK, FoundIn::Stream(BODY.into())),
            ["502", "pass on", theirs, theirs, "no, Stop"],
        );
        check(
            || Failure::upstream("no").into(),
            ["502", ours, ours, ours, "no, Stop"],
        );
        check(
            || Stop::Broken("no".into()),
            ["502", "cut", "cut", ours, "no, OutOfTokens"],
        );
    }
}
