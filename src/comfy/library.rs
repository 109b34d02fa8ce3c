//! The workflows that ComfyUI keeps: those saved in its page, its templates, and the last job.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::RequestBuilder;
use serde_json::Value;

use super::{Comfy, Error};

/// What is saved under this name in ComfyUI's page is offered.
const FOLDER: &str = "workflows/drawthru";

/// A saved workflow as it was when listed. It compares unequal once it has been saved again.
#[derive(Clone, Debug, PartialEq)]
pub struct Saved {
    /// Within [`FOLDER`].
    path: String,
    /// Whose it is, under `--multi-user`.
    user: Option<String>,
    stamp: [Value; 2],
}

fn as_user(request: RequestBuilder, user: Option<&str>) -> RequestBuilder {
    match user {
        Some(user) => request.header("Comfy-User", user),
        None => request,
    }
}

fn encoded(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

impl Comfy {
    /// The workflows that have been saved as `drawthru/NAME`, by name.
    pub async fn saved(&self) -> Result<BTreeMap<String, Saved>, Error> {
        let users: Value = self.json_if_there(self.client.get("/users")).await?;
        let users: Vec<Option<&str>> = match users["users"].as_object() {
            Some(users) => users.keys().map(|user| Some(user.as_str())).collect(),
            None => vec![None],
        };
        let mut saved = BTreeMap::new();
        for user in users {
            let request = self.client.get("/userdata").query(&[
                ("dir", FOLDER),
                ("recurse", "true"),
                ("full_info", "true"),
            ]);
            let files = self.json_if_there(as_user(request, user)).await?;
            for file in files.as_array().into_iter().flatten() {
                let path = file["path"].as_str().unwrap_or_default();
                let Some((name, "json" | "JSON")) = path.rsplit_once('.') else {
                    continue;
                };
                let name = match user {
                    Some(user) if saved.contains_key(name) => format!("{name} ({user})"),
                    _ => name.to_owned(),
                };
                saved.insert(
                    name,
                    Saved {
                        path: path.into(),
                        user: user.map(str::to_owned),
                        stamp: [file["size"].clone(), file["modified"].clone()],
                    },
                );
            }
        }
        Ok(saved)
    }

    pub async fn saved_file(&self, saved: &Saved) -> Result<Bytes, Error> {
        let request = self.client.get(&format!(
            "/userdata/{}",
            encoded(&format!("{FOLDER}/{}", saved.path))
        ));
        Ok(self
            .client
            .fetch(as_user(request, saved.user.as_deref()))
            .await?
            .body)
    }

    /// The file `NAME.json` of the templates. None if ComfyUI has no such file, or no templates.
    pub async fn template(&self, name: &str) -> Result<Option<Bytes>, Error> {
        match self
            .client
            .fetch(
                self.client
                    .get(&format!("/templates/{}.json", encoded(name))),
            )
            .await
        {
            Ok(reply) => Ok(Some(reply.body)),
            Err(Error::Status {
                status: StatusCode::NOT_FOUND,
                ..
            }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// The API graph of the last job that was run from ComfyUI's page. Only those carry the editor's file too.
    pub async fn last_page_job(&self) -> Result<Option<Value>, Error> {
        for count in [8, 256, 10_000] {
            let history: Value = self
                .client
                .json(self.client.get("/history").query(&[("max_items", count)]))
                .await?;
            let mut jobs = history
                .as_object()
                .into_iter()
                .flatten()
                .map(|(_, entry)| &entry["prompt"]);
            if let Some(job) = jobs.rfind(|job| job[3]["extra_pnginfo"]["workflow"].is_object()) {
                return Ok(Some(job[2].clone()));
            }
        }
        Ok(None)
    }
}
