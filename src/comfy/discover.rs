//! Asking ComfyUI what it is and what it has.

use hyper::StatusCode;
use serde_json::Value;

use super::{Comfy, Error, client::TIMEOUT};
use crate::{
    tasks::blocking,
    workflow::{Architecture, Installed},
};

const FOLDERS: [&str; 5] = [
    "checkpoints",
    "diffusion_models",
    "text_encoders",
    "vae",
    "loras",
];

impl Comfy {
    pub async fn version(&self) -> Result<String, Error> {
        let stats: Value = self.client.json(self.client.get("/system_stats")).await?;
        let system = stats
            .get("system")
            .ok_or(Error::Strange("/system_stats".into()))?;
        Ok(system["comfyui_version"]
            .as_str()
            .unwrap_or_default()
            .to_owned())
    }

    /// The model folders' contents: cheap to ask for, and a sign of when [`Self::installed`] is worth asking again.
    pub async fn listing(&self) -> Result<Vec<Value>, Error> {
        let mut listing = Vec::new();
        for folder in FOLDERS {
            match self
                .client
                .json(self.client.get(&format!("/models/{folder}")))
                .await
            {
                Err(Error::Status {
                    status: StatusCode::NOT_FOUND,
                    ..
                }) => {}
                files => listing.push(files?),
            }
        }
        Ok(listing)
    }

    /// All nodes and model files. Where a checkpoint's metadata cannot be had now, what `earlier` knew of it stays.
    pub async fn installed(&self, earlier: Option<&Installed>) -> Result<Installed, Error> {
        let reply = self
            .client
            .fetch(self.client.get("/object_info").timeout(TIMEOUT * 6))
            .await?;
        let parsed = blocking(move || Installed::parse(&reply.body)).await;
        let mut installed = parsed.map_err(|_| Error::Strange(reply.route))?;
        for checkpoint in installed.checkpoints().to_vec() {
            let architecture = match self.architecture(&checkpoint).await {
                Ok(architecture) => architecture,
                // Each further checkpoint would fail the same way, perhaps slowly.
                Err(error @ (Error::Down(_) | Error::Slow)) => return Err(error),
                Err(_) => {
                    let known = earlier.and_then(|earlier| earlier.architectures.get(&checkpoint));
                    known.cloned().unwrap_or(Architecture::Unread)
                }
            };
            installed.architectures.insert(checkpoint, architecture);
        }
        Ok(installed)
    }

    async fn architecture(&self, checkpoint: &str) -> Result<Architecture, Error> {
        let request = self
            .client
            .get("/view_metadata/checkpoints")
            .query(&[("filename", checkpoint)]);
        let metadata: Value = match self.client.json(request).await {
            // ComfyUI's answer for a file that has none.
            Err(Error::Status {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Value::Null,
            metadata => metadata?,
        };
        let name = metadata["modelspec.architecture"].as_str();
        Ok(name.map_or(Architecture::Unnamed, |name| {
            Architecture::Named(name.to_owned())
        }))
    }
}
