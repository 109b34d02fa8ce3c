//! What is stored beside a picture. Every later release must read this format: see `docs/workflows.md`.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::header::HeaderValue;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::{Id, MAX_BYTES};
use crate::{
    api::{self, Reasoning},
    files, wording,
    workflow::Lora,
};

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Seconds since 1970.
    pub created: u64,
    pub workflow: String,
    /// The value of each of the workflow's placeholders.
    pub settings: Map<String, Value>,
    #[serde(flatten)]
    pub making: Making,
    pub call: Call,
    pub origin: Origin,
}

/// What went into a picture beside its placeholders. A record may lack any of these.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Making {
    /// The checkpoint or the diffusion model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub checkpoint: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub loras: Vec<Lora>,
    /// The characters and the style that were applied.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub presets: Vec<String>,
    /// The style that the conversation has chosen, which may be "none". Its next picture goes by this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub style: Option<String>,
    /// In the order of the slots: the file of a picture of ours, or else what the picture was.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<String>,
}

/// A tool call and its result, as the model was sent them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: String,
    pub result: String,
    /// Gemini's thought signature.
    #[serde(
        rename = "extra_content",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub signature: Option<Value>,
}

/// The assistant message that a call was part of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The same for calls that were made together.
    pub round: String,
    /// Who wrote `reasoning` and the call's signature, and alone may have them back.
    pub model: String,
    pub reasoning: Reasoning,
    /// A digest of the key that asked for the picture, if there was one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub maker: Option<String>,
}

/// Who a request is from, as far as keys can tell.
#[derive(Clone, Default)]
pub struct Caller {
    pub key: Option<HeaderValue>,
    pub rank: Rank,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Rank {
    /// Has the first of `api_keys`, or there are none.
    Owner,
    #[default]
    Guest,
}

impl Caller {
    /// A digest of the key. It is salted with the round, so that records do not show which of them have the same maker.
    fn digest(&self, round: &str) -> Option<String> {
        let key = self
            .key
            .as_ref()?
            .as_bytes()
            .rsplit(|&byte| byte == b' ')
            .next()?;
        Some(
            BASE64_STANDARD.encode(
                Sha256::new()
                    .chain_update(round)
                    .chain_update(key)
                    .finalize(),
            ),
        )
    }
}

impl Origin {
    /// A new round of `caller`'s, in which no model has had a part yet.
    pub fn new(caller: &Caller) -> Self {
        let round = Call::new_id();
        Self {
            maker: caller.digest(&round),
            round,
            ..Self::default()
        }
    }
}

impl Record {
    pub fn new(
        workflow: String,
        settings: Map<String, Value>,
        making: Making,
        call: Call,
        origin: Origin,
    ) -> Self {
        Self {
            version: VERSION,
            created: api::now(),
            workflow,
            settings,
            making,
            call,
            origin,
        }
    }

    /// Where the record of the picture at `picture` is.
    pub(super) fn path_beside(picture: &Path) -> PathBuf {
        picture.with_extension("json")
    }

    /// None for a record that is missing or damaged, and for one of a later format.
    pub(super) fn read(path: &Path) -> Option<Self> {
        let bytes = files::read(path, MAX_BYTES).ok()?;
        serde_json::from_slice(&bytes)
            .ok()
            .filter(|record: &Self| record.version == VERSION)
    }

    /// What `caller` may know of the picture `id`, which their chat links to with the alt text `alt`. A link gives the
    /// right to see a picture, but not its maker's prompt or reasoning.
    pub fn seen_by(mut self, caller: &Caller, id: Id, alt: &str) -> Self {
        match &self.origin.maker {
            Some(maker) if caller.digest(&self.origin.round).as_ref() == Some(maker) => {
                return self;
            }
            None if caller.rank == Rank::Owner => return self,
            // The picture may be this guest's own, from before makers were recorded.
            None => {}
            Some(_) => {
                let prompt = if alt.is_empty() {
                    wording::model::UNKNOWN_PROMPT
                } else {
                    alt
                };
                self.settings = Map::from_iter([("prompt".into(), prompt.into())]);
                self.making = Making::default();
                self.call.arguments = json!({"prompt": prompt}).to_string();
                self.call.result = wording::model::drawn(&wording::model::Drawn {
                    names: vec![id.nickname()],
                    settings: "not known".into(),
                    ..Default::default()
                });
            }
        }
        self.call.signature = None;
        self.origin.reasoning = Reasoning::default();
        self
    }

    pub fn prompt(&self) -> &str {
        self.settings
            .get("prompt")
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    pub fn seed(&self) -> Option<u64> {
        self.settings.get("seed")?.as_u64()
    }
}

impl Call {
    /// Nine letters and digits, which is all that Mistral takes.
    pub fn new_id() -> String {
        rand::distr::SampleString::sample_string(&rand::distr::Alphanumeric, &mut rand::rng(), 9)
    }
}
