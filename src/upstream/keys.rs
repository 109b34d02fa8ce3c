//! Asks the upstream about a client's key, for drawings that make no request of their own to it.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use hyper::{
    StatusCode,
    header::{HeaderMap, HeaderValue},
};
use moka::sync::Cache;

use super::{Ask, Error, KEY_HEADERS, Upstream, unload};
use crate::net::{Failure, Side};

/// How long a key that the upstream took is not asked about again.
const REMEMBER: Duration = Duration::from_secs(60);
const TIMEOUT: Duration = Duration::from_secs(3);

pub(super) struct Keys {
    accepted: Cache<[Option<HeaderValue>; 2], ()>,
    /// Whether the upstream has ever answered 401, and so has keys of its own.
    is_guarded: AtomicBool,
}

impl Default for Keys {
    fn default() -> Self {
        Self {
            accepted: Cache::builder()
                .max_capacity(256)
                .time_to_live(REMEMBER)
                .build(),
            is_guarded: AtomicBool::new(false),
        }
    }
}

impl Keys {
    pub(super) fn note(&self, status: StatusCode) {
        if status == StatusCode::UNAUTHORIZED {
            self.is_guarded.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn is_guarded(&self) -> bool {
        self.is_guarded.load(Ordering::Relaxed)
    }
}

impl Upstream {
    /// Fails if a chat with these credentials would be refused. Asking loads no model.
    pub async fn vouch_for(&self, credentials: &HeaderMap) -> Result<(), Failure> {
        let key = KEY_HEADERS.map(|name| credentials.get(name).cloned());
        if self.has_key() || self.keys.accepted.contains_key(&key) {
            return Ok(());
        }
        match self.refuses(credentials).await {
            Ok(true) => Err(Failure::client(
                StatusCode::UNAUTHORIZED,
                "the upstream refuses this API key, so it cannot draw either",
            )),
            Ok(false) => {
                self.keys.accepted.insert(key, ());
                Ok(())
            }
            Err(why) if self.keys.is_guarded() => {
                let message = format!("the API key cannot be checked, because {why}");
                Err(Failure::new(
                    StatusCode::BAD_GATEWAY,
                    Side::Upstream,
                    message,
                ))
            }
            // Drawing needs no model server, and nothing says that this one has keys.
            Err(_) => Ok(()),
        }
    }

    /// Whether a chat would be refused for its key. Ours, if there is one, stands in for `credentials`.
    pub async fn refuses(&self, credentials: &HeaderMap) -> Result<bool, Error> {
        let ask = async |ask: Ask<'_>| {
            self.ask(Ask {
                timeout: TIMEOUT,
                ..ask
            })
            .await
        };
        let (status, models) = ask(Ask::get(&format!("{}/models", self.base), credentials)).await?;
        if matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) {
            return Ok(true);
        }
        // llama-server lists its models for anybody, and guards every path that it does not know.
        let (status, _) = ask(Ask::get(&self.admin_url("/running"), credentials)).await?;
        // KoboldCpp and some hosted APIs guard only what generates. Only a chat can tell then, and an empty one is
        // refused either way before any model is loaded.
        let may_be_guarded = self.keys.is_guarded()
            || self.origin.starts_with("https")
            || unload::is_koboldcpp(&models);
        if status != StatusCode::UNAUTHORIZED && !may_be_guarded {
            return Ok(false);
        }
        let (status, _) = ask(Ask::post(
            &format!("{}/chat/completions", self.base),
            credentials,
            String::new(),
        ))
        .await?;
        Ok(matches!(
            status,
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN
        ))
    }
}
