//! What each model has been found unable to do.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use hyper::header::HeaderMap;
use moka::{policy::EvictionPolicy, sync::Cache};
use serde_json::json;

use super::{Ask, Upstream};

/// Long enough to spare most round trips, and short enough to notice a projector that was added since.
const REMEMBER: Duration = Duration::from_secs(600);
const LONGEST_NAME: usize = 512;

#[derive(Clone, Copy, Debug, Default)]
pub struct Abilities {
    pub blind: bool,
    pub no_tools: bool,
    /// The server would drop an image without refusing it.
    pub swallows_images: bool,
    /// A review was refused for its image. No success has borne that out, so chats do not go by it.
    pub cannot_review: bool,
    /// A round took longer than `gpu.reply_first`, so drawings do not wait for its replies.
    pub replies_slowly: bool,
    asked: bool,
}

pub(super) struct Learnt {
    by_model: Cache<String, Abilities>,
    has_any: AtomicBool,
}

impl Default for Learnt {
    fn default() -> Self {
        let by_model = Cache::builder()
            .max_capacity(1024)
            .time_to_live(REMEMBER)
            .eviction_policy(EvictionPolicy::lru())
            .build();
        Self {
            by_model,
            has_any: AtomicBool::new(false),
        }
    }
}

impl Upstream {
    /// What is known of `model`. Nothing is held against one that has not been tried.
    pub fn abilities(&self, model: &str) -> Abilities {
        // Every chat asks, and most often nothing has ever been learnt.
        if !self.learnt.has_any.load(Ordering::Relaxed) {
            return Abilities::default();
        }
        self.learnt.by_model.get(model).unwrap_or_default()
    }

    /// Remembers something of `model` for a while, and returns all that is now known.
    pub fn learn(&self, model: &str, change: impl FnOnce(&mut Abilities)) -> Abilities {
        let mut abilities = self.abilities(model);
        change(&mut abilities);
        if model.len() <= LONGEST_NAME {
            self.learnt.by_model.insert(model.to_owned(), abilities);
            self.learnt.has_any.store(true, Ordering::Relaxed);
        }
        abilities
    }

    /// The abilities of a model that is about to be sent an image. Ollama drops images without a word, so it is asked.
    pub async fn abilities_for_images(&self, model: &str, headers: &HeaderMap) -> Abilities {
        let known = self.abilities(model);
        if known.asked || known.blind {
            return known;
        }
        let url = self.admin_url("/api/show");
        let credentials = super::credentials(headers);
        let Ok((status, reply)) = self
            .ask(Ask::post(
                &url,
                &credentials,
                json!({"model": model}).to_string(),
            ))
            .await
        else {
            return known;
        };
        match reply["capabilities"].as_array() {
            // KoboldCpp imitates this route with a fixed reply, which says nothing of its model.
            Some(_) if reply["modelfile"] == "KoboldCpp" => {
                self.learn(model, |abilities| abilities.asked = true)
            }
            Some(capabilities) => self.learn(model, |abilities| {
                abilities.asked = true;
                // The second is llama-server's word, which had this route until April 2026.
                abilities.blind = !capabilities
                    .iter()
                    .any(|able| able == "vision" || able == "multimodal");
                abilities.swallows_images = abilities.blind;
            }),
            // These may be Ollama's, which also answers so for a model that is yet to be pulled.
            None if matches!(status.as_u16(), 401 | 403 | 429 | 500 | 502 | 503) => known,
            None if reply["error"]
                .as_str()
                .is_some_and(|error| error.contains(model)) =>
            {
                known
            }
            None => self.learn(model, |abilities| abilities.asked = true),
        }
    }
}
