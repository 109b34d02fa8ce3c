//! Takes the upstream's models off the GPU, and confirms it.

use std::time::Duration;

use hyper::{
    StatusCode,
    header::{AUTHORIZATION, HeaderMap},
};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{Ask, Upstream, refusal};
use crate::config;

/// llama-swap waits 10 s for a process before it kills it, and a large model takes a while to unmap.
const TIMEOUT: Duration = Duration::from_secs(60);
const IN_PATH: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'/')
    .remove(b':');

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Silent(#[from] super::Error),
    #[error("the upstream refused the key ({0}); set upstream.api_key")]
    Key(StatusCode),
    #[error(
        "the upstream is not llama-swap, Ollama, llama.cpp's router or LM Studio; set gpu.unload_url"
    )]
    UnknownKind,
    #[error("the unload request was answered with {0} {1}")]
    Refused(StatusCode, String),
    #[error("{0} is still loaded after {TIMEOUT:?}")]
    StillLoaded(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    LlamaSwap,
    Ollama,
    LmStudio,
    LlamaRouter,
}

impl Kind {
    const ALL: [Self; 4] = [
        Self::LlamaSwap,
        Self::Ollama,
        Self::LmStudio,
        Self::LlamaRouter,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LlamaSwap => "llama-swap",
            Self::Ollama => "Ollama",
            Self::LmStudio => "LM Studio",
            Self::LlamaRouter => "llama.cpp's router",
        }
    }

    fn list_path(self) -> &'static str {
        match self {
            Self::LlamaSwap => "/running",
            Self::Ollama => "/api/ps",
            Self::LmStudio => "/api/v1/models",
            Self::LlamaRouter => "/models",
        }
    }

    /// The loaded models, if `reply` is this kind's list.
    fn loaded(self, reply: &Value) -> Option<Vec<String>> {
        if is_koboldcpp(reply) {
            return None;
        }
        let names: Vec<&Value> = match self {
            Self::LlamaSwap => reply["running"]
                .as_array()?
                .iter()
                .map(|model| &model["model"])
                .collect(),
            Self::Ollama => reply["models"]
                .as_array()?
                .iter()
                .map(|model| &model["name"])
                .collect(),
            Self::LmStudio => {
                let lists = reply["models"]
                    .as_array()?
                    .iter()
                    .map(|model| model["loaded_instances"].as_array());
                lists
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .flatten()
                    .map(|instance| &instance["id"])
                    .collect()
            }
            Self::LlamaRouter => {
                let states = reply["data"]
                    .as_array()?
                    .iter()
                    .map(|model| Some((&model["id"], model["status"]["value"].as_str()?)));
                let states = states.collect::<Option<Vec<_>>>()?;
                states
                    .into_iter()
                    .filter(|(_, state)| ["loaded", "loading"].contains(state))
                    .map(|(id, _)| id)
                    .collect()
            }
        };
        Some(
            names
                .into_iter()
                .filter_map(Value::as_str)
                .map(str::to_owned)
                .collect(),
        )
    }

    fn unload_request(self, model: &str) -> (String, Value) {
        match self {
            Self::LlamaSwap => (
                format!("/api/models/unload/{}", utf8_percent_encode(model, IN_PATH)),
                json!({}),
            ),
            Self::Ollama => (
                "/api/generate".into(),
                json!({"model": model, "keep_alive": 0}),
            ),
            Self::LmStudio => (
                "/api/v1/models/unload".into(),
                json!({"instance_id": model}),
            ),
            Self::LlamaRouter => ("/models/unload".into(), json!({"model": model})),
        }
    }
}

/// KoboldCpp imitates the lists of Ollama and of llama.cpp's router, but always with a model in them.
pub(super) fn is_koboldcpp(list: &Value) -> bool {
    let first = &list["models"][0];
    let is_named_so = first["name"]
        .as_str()
        .is_some_and(|name| name.split(['/', ':']).next() == Some("koboldcpp"));
    is_named_so
        || first["details"]["family"] == "koboldcpp"
        || list["data"][0]["owned_by"] == "koboldcpp"
}

/// Some servers refuse to unload when there is nothing to unload, as TabbyAPI does with a 503.
fn says_nothing_is_loaded(reason: &str) -> bool {
    let reason = reason.to_lowercase();
    reason.contains("not loaded") || (reason.contains("no model") && reason.contains("loaded"))
}

/// Whether `gpu.ignore_models` names the model. Ollama lists `name` as `name:latest`.
pub fn is_ignored(config: &config::Gpu, model: &str) -> bool {
    !config.ignore_models.is_empty() && {
        let bare = model.trim_end_matches(":latest");
        config.ignore_models.matches(bare)
            || config.ignore_models.matches(&format!("{bare}:latest"))
    }
}

impl Upstream {
    /// What a server of this kind has loaded. None if it is not of this kind.
    pub async fn list(
        &self,
        kind: Kind,
        credentials: &HeaderMap,
    ) -> Result<Option<Vec<String>>, Error> {
        match self
            .ask(Ask::get(&self.admin_url(kind.list_path()), credentials))
            .await?
        {
            (status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _) => {
                Err(Error::Key(status))
            }
            (_, reply) => Ok(kind.loaded(&reply)),
        }
    }

    /// What kind of server this is, and what it has loaded. Asking loads nothing.
    pub async fn loaded(&self, credentials: &HeaderMap) -> Result<(Kind, Vec<String>), Error> {
        let mut otherwise = Error::UnknownKind;
        for kind in Kind::ALL {
            match self.list(kind, credentials).await {
                Ok(Some(models)) => return Ok((kind, models)),
                Ok(None) => {}
                Err(error @ Error::Key(_)) => otherwise = error,
                Err(error) => return Err(error),
            }
        }
        Err(otherwise)
    }

    /// Unloads every model but the ignored ones and `spared`. Returns whether there was any.
    pub async fn unload(
        &self,
        config: &config::Gpu,
        spared: Option<&str>,
        credentials: &HeaderMap,
    ) -> Result<bool, Error> {
        let goes = |model: &String| Some(model.as_str()) != spared && !is_ignored(config, model);
        let found = self.loaded(credentials).await;
        let mut refused = None;
        match (&config.unload_url, &found) {
            // A server that is not running holds nothing.
            (_, Err(Error::Silent(error))) if error.is_down => return Ok(false),
            (_, Ok((_, models))) if !models.iter().any(goes) => return Ok(false),
            (Some(custom), _) => {
                let own = custom
                    .authorization(None)
                    .map(|login| (AUTHORIZATION, login))
                    .into_iter()
                    .collect();
                let credentials = if custom.origin() == self.origin {
                    credentials
                } else {
                    &own
                };
                self.request_unload(Ask {
                    method: config.unload_method.clone(),
                    ..Ask::get(custom.url.as_str(), credentials)
                })
                .await?;
            }
            (None, Ok((kind, models))) => {
                for model in models.iter().filter(|model| goes(model)) {
                    let (path, body) = kind.unload_request(model);
                    let url = self.admin_url(&path);
                    refused = self
                        .request_unload(Ask::post(&url, credentials, body.to_string()))
                        .await
                        .err()
                        .or(refused);
                }
            }
            (None, Err(_)) => return found.map(|_| false),
        }
        // A server that we cannot ask is taken at its word.
        let Ok((kind, _)) = found else {
            return Ok(true);
        };
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let left = self
                .list(kind, credentials)
                .await?
                .ok_or(Error::UnknownKind)?
                .into_iter()
                .find(goes);
            // A model that left by itself meanwhile makes the request fail, so the list has the last word.
            match (left, refused.take()) {
                (None, _) => return Ok(true),
                (Some(_), Some(error)) => return Err(error),
                (Some(model), None) if Instant::now() > deadline => {
                    return Err(Error::StillLoaded(model));
                }
                (Some(_), None) => sleep(Duration::from_millis(50)).await,
            }
        }
    }

    async fn request_unload(&self, ask: Ask<'_>) -> Result<(), Error> {
        match self
            .ask(Ask {
                timeout: TIMEOUT,
                ..ask
            })
            .await?
        {
            // KoboldCpp answers 200 either way.
            (status, reply) if reply["success"] == false => {
                Err(Error::Refused(status, format!("and {reply}")))
            }
            (status, _) if status.is_success() => Ok(()),
            (status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN), _) => {
                Err(Error::Key(status))
            }
            (status, Value::Null) => Err(Error::Refused(status, "and no reason".into())),
            (status, reply) => match refusal::message(&reply.to_string()) {
                reason if says_nothing_is_loaded(&reason) => Ok(()),
                reason => Err(Error::Refused(status, format!("({reason})"))),
            },
        }
    }
}
