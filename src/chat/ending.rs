//! How an answer ends, well or not.

use hyper::{
    StatusCode,
    header::{CONTENT_TYPE, ETAG, HeaderValue},
};
use serde_json::Value;

use super::{Chat, answer::Touch, outlet::Ending, round::Stop};
use crate::{
    net::{self, Failure},
    net::{Side, error_body},
    upstream::refusal,
    wording::user as say,
};

impl Chat<'_> {
    pub(super) async fn end(&mut self, outcome: Result<String, Stop>) -> Ending {
        let (is_open, touch) = (self.outlet.is_open(), self.answer.touch);
        let has_picture = !self.drawn.pictures.is_empty();
        let (why, error, reason) = match outcome {
            Ok(reason) if touch == Touch::Ours => return self.finish(&reason),
            Ok(_) => return Ending::Complete,
            Err(Stop::Untouched(response)) => return Ending::Whole(response),
            Err(Stop::Refused(refusal)) if refusal.in_stream && touch == Touch::None => {
                self.outlet.put(refusal.body);
                return Ending::Complete;
            }
            Err(Stop::Refused(refusal)) if !(is_open || has_picture || refusal.in_stream) => {
                return Ending::Whole(net::respond(refusal.status, refusal.headers, net::full(refusal.body)));
            }
            Err(Stop::Failed(failure)) if !(is_open || has_picture) => return Ending::Whole(failure.into_response()),
            Err(Stop::Broken(_)) if is_open && touch != Touch::Ours => {
                // hyper discards what it has not written when a body fails, so it is given a turn to write first.
                self.outlet.drained().await;
                tokio::task::yield_now().await;
                return Ending::Cut;
            }
            Err(Stop::Broken(why)) => (why, None, "length"),
            Err(Stop::Failed(failure)) => {
                (failure.message.clone(), Some(error_body(failure.side, &failure.message)), "stop")
            }
            Err(Stop::Refused(refusal)) => {
                let own = serde_json::from_str(&refusal.text())
                    .ok()
                    .filter(|body: &Value| body["error"]["message"].is_string());
                let why = Some(refusal::message(&refusal.text())).filter(|why| !why.is_empty());
                (why.unwrap_or_else(|| format!("the upstream answered {}", refusal.status)), own, "stop")
            }
        };
        if !(is_open || has_picture) {
            return Ending::Whole(Failure::upstream(why).into_response());
        }
        self.say(&say::no_reply(&why));
        // An error would make a client throw the picture away, or an SDK ask again and draw another.
        if has_picture {
            return self.finish(reason);
        }
        self.answer.event(&error.unwrap_or_else(|| error_body(Side::Upstream, &why)).to_string());
        self.flush();
        Ending::Complete
    }

    fn finish(&mut self, reason: &str) -> Ending {
        self.answer.finish(reason);
        if self.answer.streamed {
            self.flush();
            return Ending::Complete;
        }
        let mut headers = std::mem::take(&mut self.whole_headers);
        headers.remove(ETAG);
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Ending::Whole(net::respond(StatusCode::OK, headers, net::full(self.answer.take())))
    }
}
