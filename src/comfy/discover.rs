//! Asking ComfyUI what it is and what it has.

use std::collections::{HashMap, HashSet};

use futures_util::future::try_join_all;
use hyper::StatusCode;
use reqwest::RequestBuilder;
use serde::Serialize;
use serde_json::Value;

use super::{Comfy, Error, client::TIMEOUT, memory};
use crate::{
    tasks::blocking,
    workflow::{
        Architecture, Checkpoint, Installed,
        import::triggers::{self, Triggers},
        texts_in,
    },
};

/// The last two exist only with ComfyUI-GGUF.
const FOLDERS: [&str; 7] = [
    "loras",
    "checkpoints",
    "diffusion_models",
    "text_encoders",
    "vae",
    "unet_gguf",
    "clip_gguf",
];

/// The contents of each of [`FOLDERS`].
#[derive(PartialEq)]
pub struct Listing(Vec<Value>);

impl Listing {
    /// Whether the two differ in their LoRAs at most.
    pub fn has_models_of(&self, other: &Self) -> bool {
        self.0[1..] == other.0[1..]
    }
}

/// What ComfyUI says of itself.
pub struct System {
    pub version: String,
    pub devices: Vec<Device>,
}

/// A GPU, or the CPU.
#[derive(Clone, Serialize)]
pub struct Device {
    name: String,
    /// In bytes.
    total: u64,
    /// What another program could allocate.
    free: u64,
}

impl Device {
    fn read(device: &Value) -> Self {
        // A GPU's name reads like "cuda:0 NVIDIA GeForce RTX 4090 : cudaMallocAsync".
        let name = device["name"].as_str().unwrap_or_default();
        let name = name.split(" : ").next().unwrap_or(name);
        Self {
            name: name.to_owned(),
            total: memory::bytes(device, "vram_total"),
            free: memory::available(device),
        }
    }
}

impl Comfy {
    pub async fn system(&self) -> Result<System, Error> {
        let stats = self.stats().await?;
        let system = stats
            .get("system")
            .ok_or(Error::Strange("/system_stats".into()))?;
        let devices = stats["devices"].as_array().into_iter().flatten();
        Ok(System {
            version: system["comfyui_version"]
                .as_str()
                .unwrap_or_default()
                .to_owned(),
            devices: devices.map(Device::read).collect(),
        })
    }

    /// The answer, or null for a 404.
    pub(super) async fn json_if_there(&self, request: RequestBuilder) -> Result<Value, Error> {
        match self.client.json(request).await {
            Err(Error::Status {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Ok(Value::Null),
            answer => answer,
        }
    }

    /// The model folders' contents: cheap to ask for, and a sign of when [`Self::installed`] is worth asking again.
    pub async fn listing(&self) -> Result<Listing, Error> {
        try_join_all(
            FOLDERS.map(|folder| self.json_if_there(self.client.get(&format!("/models/{folder}")))),
        )
        .await
        .map(Listing)
    }

    /// All nodes and model files, with no details.
    pub async fn classes(&self) -> Result<Installed, Error> {
        let reply = self
            .client
            .fetch(self.client.get("/object_info").timeout(TIMEOUT * 6))
            .await?;
        let parsed = blocking(move || Installed::parse(&reply.body)).await;
        parsed.map_err(|_| Error::Strange(reply.route))
    }

    /// All nodes and model files. Where a checkpoint's metadata cannot be had now, what `earlier` knew of it stays.
    pub async fn installed(&self, earlier: Option<&Installed>) -> Result<Installed, Error> {
        let mut installed = self.classes().await?;
        let sizes = self.checkpoint_sizes().await;
        for name in installed.checkpoints().to_vec() {
            let known = earlier.and_then(|earlier| earlier.details.get(&name));
            let architecture = match self.metadata("checkpoints", &name).await {
                Ok(metadata) => match metadata["modelspec.architecture"].as_str() {
                    Some(architecture) => Architecture::Named(architecture.into()),
                    None => Architecture::Unnamed,
                },
                // Each further checkpoint would fail the same way, perhaps slowly.
                Err(error @ (Error::Down(_) | Error::Slow)) => return Err(error),
                Err(_) => known.map_or(Architecture::Unread, |known| known.architecture.clone()),
            };
            let size = sizes
                .get(&name)
                .copied()
                .or(known.and_then(|known| known.size));
            installed
                .details
                .insert(name, Checkpoint { architecture, size });
        }
        Ok(installed)
    }

    /// The route is marked experimental, so nothing depends on its being there.
    async fn checkpoint_sizes(&self) -> HashMap<String, u64> {
        let files = self
            .client
            .json(self.client.get("/experiment/models/checkpoints"))
            .await;
        let files: Vec<Value> = files.unwrap_or_default();
        files
            .iter()
            .filter_map(|file| Some((file["name"].as_str()?.into(), file["size"].as_u64()?)))
            .collect()
    }

    /// What a model file says of itself. Null for one that says nothing.
    pub async fn metadata(&self, folder: &str, file: &str) -> Result<Value, Error> {
        let request = self.client.get(&format!("/view_metadata/{folder}"));
        self.json_if_there(request.query(&[("filename", file)]))
            .await
    }

    /// The trigger phrases of the installed LoRAs that a workflow's file names, as far as their metadata can be read.
    pub async fn triggers(&self, workflow: &Value, installed: &Installed) -> Triggers {
        let named: HashSet<&str> = texts_in(workflow).into_iter().collect();
        let mut found = Triggers::new();
        for lora in installed
            .loras()
            .iter()
            .filter(|lora| named.contains(lora.as_str()))
        {
            match self.metadata("loras", lora).await {
                Ok(metadata) => drop(found.insert(lora.clone(), triggers::in_metadata(&metadata))),
                Err(Error::Status { .. }) => {}
                Err(_) => break,
            }
        }
        found
    }
}
