//! A ComfyUI that llama-swap starts and stops.

use std::{convert::Infallible, time::Duration};

use serde_json::Value;

use super::{Comfy, Error, client::TIMEOUT};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hosting {
    /// ComfyUI is not llama-swap's to run.
    Standalone,
    Running,
    Starting,
    /// Any request would fail, or would evict the language model.
    Stopped,
}

impl Comfy {
    /// The id that llama-swap would have for a ComfyUI at this URL.
    pub fn hosted_id(&self) -> Option<String> {
        let path = self.client.server.url.path().trim_end_matches('/');
        if path == "/comfyui" {
            return Some("comfyui_auto".into());
        }
        let id = path.strip_prefix("/upstream/")?;
        Some(
            percent_encoding::percent_decode_str(id)
                .decode_utf8_lossy()
                .into_owned(),
        )
    }

    /// Asks llama-swap, if the URL could be one of its own. An error leaves the question open.
    pub async fn hosting(&self) -> Result<Hosting, Error> {
        let Some(id) = self.hosted_id() else {
            return Ok(Hosting::Standalone);
        };
        // This answer is llama-swap's, and no sign of life from ComfyUI.
        let client = self.with_own_pulse().client;
        let request = client
            .http
            .get([client.server.origin(), "/running"].concat())
            .timeout(TIMEOUT);
        let reply = match client.json::<Value>(request).await {
            Ok(reply) => reply,
            // Another kind of proxy has no such route, or has a page of its own there.
            Err(Error::Strange(_)) => Value::Null,
            Err(Error::Status { status, .. })
                if status.is_redirection() || matches!(status.as_u16(), 400 | 404 | 405) =>
            {
                Value::Null
            }
            Err(error) => return Err(error),
        };
        let Some(models) = reply["running"].as_array() else {
            return Ok(Hosting::Standalone);
        };
        let state = models
            .iter()
            .find(|model| model["model"] == id)
            .and_then(|model| model["state"].as_str());
        Ok(match state {
            Some("ready") => Hosting::Running,
            Some("starting") => Hosting::Starting,
            _ => Hosting::Stopped,
        })
    }

    /// Whether a question can be put to it without llama-swap starting it.
    pub async fn may_be_asked(&self) -> bool {
        matches!(
            self.hosting().await,
            Ok(Hosting::Standalone | Hosting::Running)
        )
    }

    /// llama-swap starts ComfyUI for its root path only, and answers once it is up.
    pub async fn start(&self) -> Result<(), Error> {
        tokio::select! {
            started = self.client.fetch(self.client.get("/").timeout(self.timeout)) => started.map(drop),
            never = self.watch_start() => match never {},
        }
    }

    /// A ComfyUI with many custom nodes takes a minute to start, and is not hung meanwhile.
    async fn watch_start(&self) -> Infallible {
        loop {
            tokio::time::sleep(Duration::from_secs(2)).await;
            if matches!(self.hosting().await, Ok(Hosting::Starting)) {
                self.client.pulse.hear();
            }
        }
    }
}
