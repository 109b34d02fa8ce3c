//! The nodes and model files that a ComfyUI has.

use std::collections::HashMap;

use serde_json::value::RawValue;

use super::class::{Class, Entry};

#[derive(Debug, Default)]
pub struct Installed {
    classes: HashMap<String, Class>,
    /// What is known of each checkpoint beside its name.
    pub details: HashMap<String, Checkpoint>,
}

#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub architecture: Architecture,
    /// In bytes. An old ComfyUI does not tell.
    pub size: Option<u64>,
}

/// What a checkpoint's metadata says of its architecture.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Architecture {
    Named(String),
    Unnamed,
    /// The request for the metadata failed, so the checkpoint may be anything.
    Unread,
}

impl Installed {
    /// Reads `/object_info`, a class at a time: with custom nodes it runs to megabytes.
    pub fn parse(object_info: &[u8]) -> serde_json::Result<Self> {
        let text = super::import::without_nan(&String::from_utf8_lossy(object_info));
        let classes: HashMap<String, &RawValue> = serde_json::from_str(&text)?;
        let classes = classes
            .into_iter()
            .map(|(name, class)| (name, Class::parse(class.get())))
            .collect();
        Ok(Self {
            classes,
            details: HashMap::new(),
        })
    }

    pub fn class(&self, name: &str) -> Option<&Class> {
        self.classes.get(name)
    }

    /// The values that an input of this class may have, if it takes one of a list.
    pub fn choices(&self, class: &str, input: &str) -> Option<&[String]> {
        match &self.class(class)?.input(input)?.entry {
            Entry::Choice(choices) => Some(choices),
            _ => None,
        }
    }

    pub fn checkpoints(&self) -> &[String] {
        self.choices("CheckpointLoaderSimple", "ckpt_name")
            .unwrap_or_default()
    }

    /// With their folders, as ComfyUI names them.
    pub fn loras(&self) -> &[String] {
        self.choices("LoraLoader", "lora_name").unwrap_or_default()
    }

    /// Whether ComfyUI-GGUF is there. Without it ComfyUI does not even list such files.
    pub fn has_gguf(&self) -> bool {
        self.class("UnetLoaderGGUF").is_some()
    }

    pub fn class_count(&self) -> usize {
        self.classes.len()
    }

    /// The checkpoints whose metadata could not be read.
    pub fn unread(&self) -> impl Iterator<Item = &String> {
        let is_unread = |name: &&String| {
            self.details
                .get(*name)
                .is_some_and(|known| known.architecture == Architecture::Unread)
        };
        self.checkpoints().iter().filter(is_unread)
    }
}
