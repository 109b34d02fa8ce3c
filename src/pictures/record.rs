//! What is stored beside a picture. Every later release must read this format: see `docs/workflows.md`.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::MAX_BYTES;
use crate::files;

const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    /// Seconds since 1970.
    pub created: u64,
    pub workflow: String,
    /// The value of each of the workflow's placeholders.
    pub settings: Map<String, Value>,
    pub call: Call,
    pub origin: Origin,
}

/// A tool call and its result, as the model was sent them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: String,
    pub result: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub extra_content: Option<Value>,
}

/// The assistant message that a call was part of.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// The same for calls that were made together.
    pub round: String,
    /// Who wrote `reasoning` and `extra_content`, and alone may have them back.
    pub model: String,
    pub reasoning: Map<String, Value>,
}

impl Record {
    pub fn new(workflow: String, settings: Map<String, Value>, call: Call, origin: Origin) -> Self {
        Self { version: VERSION, created: crate::openai::now(), workflow, settings, call, origin }
    }

    /// None for a record that is missing or damaged, and for one of a later format.
    pub(super) fn read(path: &Path) -> Option<Self> {
        let bytes = files::read(path, MAX_BYTES).ok()?;
        serde_json::from_slice(&bytes).ok().filter(|record: &Self| record.version == VERSION)
    }

    pub fn prompt(&self) -> &str {
        self.settings.get("prompt").and_then(Value::as_str).unwrap_or_default()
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
