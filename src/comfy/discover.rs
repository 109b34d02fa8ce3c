//! Asking ComfyUI what it is and what it has, and llama-swap whether it runs it.

use serde_json::Value;

use super::{Comfy, Error, PATIENCE};
use crate::{tasks::blocking, workflow::Installed};

const FOLDERS: [&str; 5] = ["checkpoints", "diffusion_models", "text_encoders", "vae", "loras"];

impl Comfy {
    pub async fn version(&self) -> Result<String, Error> {
        let stats: Value = self.json(self.get("/system_stats")).await?;
        let system = stats.get("system").ok_or(Error::Strange("/system_stats".into()))?;
        Ok(system["comfyui_version"].as_str().unwrap_or_default().to_owned())
    }

    /// The model folders' contents: cheap to ask for, and a sign of when [`Self::installed`] is worth asking again.
    pub async fn listing(&self) -> Result<Vec<Value>, Error> {
        let mut listing = Vec::new();
        for folder in FOLDERS {
            match self.json(self.get(&format!("/models/{folder}"))).await {
                Err(Error::Status { status, .. }) if status.as_u16() == 404 => {}
                files => listing.push(files?),
            }
        }
        Ok(listing)
    }

    pub async fn installed(&self) -> Result<Installed, Error> {
        let (route, body) = self.bytes(self.get("/object_info").timeout(PATIENCE * 6)).await?;
        let mut installed = blocking(move || Installed::parse(&body)).await.map_err(|_| Error::Strange(route))?;
        for checkpoint in installed.checkpoints().to_vec() {
            let request = self.get("/view_metadata/checkpoints").query(&[("filename", &checkpoint)]);
            let metadata: Value = self.json(request).await.unwrap_or_default();
            installed
                .architectures
                .extend(metadata["modelspec.architecture"].as_str().map(|name| (checkpoint, name.to_owned())));
        }
        Ok(installed)
    }

    /// The id that llama-swap would have for a ComfyUI at this URL.
    pub fn hosted_id(&self) -> Option<String> {
        match self.server.url.path().trim_end_matches('/') {
            "/comfyui" => Some("comfyui_auto".into()),
            path => Some(
                percent_encoding::percent_decode_str(path.strip_prefix("/upstream/")?).decode_utf8_lossy().into_owned(),
            ),
        }
    }

    /// Whether llama-swap has ComfyUI running; None when it is not llama-swap's to run. While it is stopped, any
    /// request would fail or would evict the language model.
    pub async fn hosted_and_running(&self) -> Option<bool> {
        let id = self.hosted_id()?;
        let reply: Value =
            self.json(self.client.get([self.server.origin(), "/running"].concat()).timeout(PATIENCE)).await.ok()?;
        Some(reply["running"].as_array()?.iter().any(|model| model["model"] == id && model["state"] == "ready"))
    }

    /// llama-swap starts ComfyUI for its root path only, and answers once it is up.
    pub async fn start(&self) -> Result<(), Error> {
        self.bytes(self.get("/").timeout(self.timeout)).await.map(drop)
    }
}
