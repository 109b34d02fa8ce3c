//! The response object around the output, and keeping it for the client's next request.

use std::sync::Arc;

use bytes::Bytes;
use hyper::header::HeaderValue;
use serde_json::{Map, Value, json};

use super::{
    OUR_MARK,
    memory::{Follows, IdKind, Memory, Remembered},
    new_id,
    recall::as_items,
};
use crate::{
    api::{self, Close, Finish, Request},
    wire::json::Json,
};

/// The members of a request that a response repeats, and that we may have changed on its way.
const REPEATED: [&str; 3] = ["tools", "tool_choice", "previous_response_id"];

pub(super) struct Envelope {
    /// The id that the client has been told. Unless it is the upstream's, it is made when it is first needed.
    id: Option<String>,
    model: String,
    /// The upstream's latest response, whose other members are kept.
    latest: Map<String, Value>,
    /// The members in `REPEATED`, as the client sent them.
    repeated: [Option<Bytes>; 3],
    /// None if the client has asked that nothing be stored.
    keeping: Option<Keeping>,
}

/// What the client's next request needs of this one.
struct Keeping {
    memory: Arc<Memory>,
    key: Option<HeaderValue>,
    input: Bytes,
    previous: Option<Bytes>,
}

impl Envelope {
    pub(super) fn new(request: &Request, memory: Arc<Memory>) -> Self {
        let member = |name| request.member_as_sent(name);
        let mut keeping = None;
        if member("store").is_none_or(|store| store != "false") {
            keeping = Some(Keeping {
                memory,
                key: request.key.clone(),
                input: member("input").unwrap_or_default(),
                previous: member("previous_response_id"),
            });
        }
        Self {
            id: None,
            model: request.model.clone(),
            latest: Map::new(),
            repeated: REPEATED.map(member),
            keeping,
        }
    }

    /// Takes the id in the upstream's opening event as the response's.
    pub(super) fn adopt_id(&mut self, event: Json) {
        let id = event
            .get("response")
            .and_then(|response| response.get("id")?.text());
        self.id = id.map(|id| id.decode().into_owned());
        // Ollama's ids have six digits, so it may have given this one to another conversation before.
        if let (Some(id), Some(Keeping { memory, key, .. })) = (&self.id, &self.keeping)
            && !memory.is_empty()
        {
            memory.forget(key.as_ref(), IdKind::Response, id);
        }
    }

    fn id(&mut self) -> &str {
        self.id.get_or_insert_with(|| new_id("resp"))
    }

    pub(super) fn take_in(&mut self, response: Option<Value>) {
        if let Some(Value::Object(response)) = response {
            self.latest = response;
        }
    }

    /// The object without its output and its status.
    fn bare(&mut self) -> Value {
        let mut response = json!({
            "id": null,
            "object": "response",
            "created_at": api::now(),
            "model": self.model,
            "error": null,
            "incomplete_details": null,
            "parallel_tool_calls": true,
            "usage": null,
        });
        // Some servers add the text of the output, which would be that of one round.
        for (name, value) in self
            .latest
            .iter()
            .filter(|(name, _)| *name != "output_text")
        {
            response[name] = value.clone();
        }
        response["id"] = self.id().into();
        let defaults = [json!([]), json!("auto"), Value::Null];
        for ((name, sent), default) in REPEATED.into_iter().zip(&self.repeated).zip(defaults) {
            response[name] = sent
                .as_ref()
                .and_then(|sent| serde_json::from_slice(sent).ok())
                .unwrap_or(default);
        }
        response
    }

    pub(super) fn opening(&mut self) -> Value {
        let mut response = self.bare();
        response["status"] = "in_progress".into();
        response["output"] = json!([]);
        response
    }

    /// Without `close`, it ends as the upstream's latest response did.
    pub(super) fn ending(&mut self, output: Vec<Value>, close: Option<&Close>) -> Value {
        let mut response = self.bare();
        response["output"] = output.into();
        let Some(close) = close else { return response };
        let (status, reason) = match &close.outcome {
            Ok(Finish::Stop | Finish::Calls) => ("completed", None),
            Ok(Finish::OutOfTokens) => ("incomplete", Some("max_output_tokens")),
            Ok(Finish::Other(reason)) => ("incomplete", Some(reason.as_str())),
            Err(_) => ("failed", None),
        };
        response["status"] = status.into();
        response["incomplete_details"] =
            reason.map_or(Value::Null, |reason| json!({"reason": reason}));
        if let Err(error) = &close.outcome {
            response["error"] = json!({"code": "server_error", "type": "server_error", "message": error["error"]["message"]});
        }
        response["usage"] = close.usage.tokens.clone().unwrap_or_else(|| {
            json!({
                "input_tokens": 0,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": 0,
            })
        });
        if let Some((key, pictures)) = close.pictures_member() {
            response[key] = pictures;
        }
        response
    }

    /// Keeps the request's input and this output under the response's id, and each item of the output under its own. What is
    /// kept is copied, so that it does not hold on to the request's body.
    pub(super) fn remember(&mut self, output: &[Value]) {
        let Some(Keeping {
            memory,
            key,
            input,
            previous,
        }) = self.keeping.take()
        else {
            return;
        };
        let key = key.as_ref();
        let mut items = as_items(&input).into_owned();
        for item in output {
            // A picture is known by its id.
            let written = match item["type"].as_str() {
                Some("image_generation_call") => {
                    json!({"type": item["type"], "id": item["id"]}).to_string()
                }
                _ => item.to_string(),
            };
            if !items.is_empty() {
                items.push(b',');
            }
            items.extend_from_slice(written.as_bytes());
            if let Some(id) = item["id"].as_str() {
                memory.remember(
                    key,
                    IdKind::Item,
                    id,
                    Remembered {
                        follows: Follows::Nothing,
                        items: written.into(),
                    },
                );
            }
        }
        items.shrink_to_fit();
        let follows = match previous.and_then(|id| serde_json::from_slice::<String>(&id).ok()) {
            None => Follows::Nothing,
            Some(id)
                if id.contains(OUR_MARK) || memory.recall(key, IdKind::Response, &id).is_some() =>
            {
                Follows::Ours(id)
            }
            Some(id) => Follows::Upstreams(id),
        };
        memory.remember(
            key,
            IdKind::Response,
            self.id(),
            Remembered {
                follows,
                items: items.into(),
            },
        );
        memory.settle();
    }
}
