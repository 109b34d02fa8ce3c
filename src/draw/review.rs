//! Asks a model whether a picture is worth keeping. Whatever goes wrong, it is kept.

use std::time::Duration;

use hyper::header::HeaderMap;
use serde_json::json;

use super::Studio;
use crate::{
    pictures::{Picture, preview},
    upstream::{
        Ask,
        refusal::{self, Cause, ImageFault},
    },
    wording::model as to_model,
};

/// Time to load a large model and to think.
const TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Keep,
    Retry,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Verdict {
    pub(super) decision: Decision,
    pub(super) reason: String,
}

impl Verdict {
    fn read(answer: &str) -> Self {
        let thought = ["</think>", "</thinking>", "[/THINK]"]
            .iter()
            .fold(answer, |text, end| text.rsplit(end).next().unwrap_or(text));
        let is_mark = |c: char| !c.is_alphanumeric();
        let text = thought.trim_start_matches(is_mark);
        let (word, reason) = text.split_once(is_mark).unwrap_or((text, ""));
        let reason = reason.trim_matches(is_mark);
        let (decision, reason) = match word.to_uppercase().as_str() {
            "KEEP" => (Decision::Keep, reason),
            "RETRY" => (Decision::Retry, reason),
            _ => (Decision::Keep, to_model::NO_VERDICT),
        };
        Self {
            decision,
            reason: reason.to_owned(),
        }
    }
}

impl Studio {
    /// None when the model did not answer.
    pub(super) async fn review(
        &self,
        model: &str,
        prompt: &str,
        picture: &Picture,
        credentials: &HeaderMap,
    ) -> Option<Verdict> {
        let url = picture
            .clone()
            .process(|picture| preview::for_model(&picture))
            .await
            .ok()?
            .data_url();
        let text = to_model::review_request(
            self.config
                .review
                .prompt
                .as_deref()
                .unwrap_or(to_model::REVIEW),
            prompt,
        );
        let content = json!([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]);
        let mut body = json!({"messages": [{"role": "user", "content": content}], "stream": false, "max_tokens": 1024});
        if !model.is_empty() {
            body["model"] = model.into();
        }
        let _lease = self.gpu.for_upstream(model, credentials).await.ok()?;
        let chat = format!("{}/chat/completions", self.upstream.base());
        let asked = self
            .upstream
            .ask(Ask {
                timeout: TIMEOUT,
                ..Ask::post(&chat, credentials, body.to_string())
            })
            .await;
        let (status, reply) = asked
            .inspect_err(|why| tracing::warn!("no review: {why}"))
            .ok()?;
        if !status.is_success() {
            tracing::warn!("no review: the upstream answered {status}");
            if refusal::classify(status.as_u16(), &reply.to_string(), model)
                == Cause::Image(ImageFault::Blind)
            {
                self.upstream
                    .learn(model, |abilities| abilities.cannot_review = true);
            }
        }
        reply["choices"][0]["message"]["content"]
            .as_str()
            .map(Verdict::read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_answer_that_begins_with_retry_retries() {
        let keeps = |answer| Verdict::read(answer).decision == Decision::Keep;
        for answer in [
            "KEEP",
            "",
            "I would not RETRY",
            "Retrying is needless",
            "<think>RETRY? no",
            "<think>RETRY</think>keep it",
        ] {
            assert!(keeps(answer), "{answer}");
        }
        for answer in [
            "RETRY",
            "**Retry**: no fox",
            "<think>KEEP? no</think>\n\n# RETRY\nno fox",
            "`RETRY`",
        ] {
            assert!(!keeps(answer), "{answer}");
        }
        assert_eq!(Verdict::read("**RETRY** - no fox.").reason, "no fox");
    }
}
