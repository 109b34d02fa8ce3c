//! A drawthru that is already serving with these settings.

use std::time::Duration;

use anyhow::{Context, bail};
use hyper::header::AUTHORIZATION;
use reqwest::multipart::{Form, Part};
use serde_json::Value;

use super::draw::Drawn;
use crate::{
    config::{Config, Endpoint},
    draw::{Arguments, Commission},
    net,
    pictures::Picture,
    workflow::{plain, texts_in},
};

pub(super) struct Running {
    client: reqwest::Client,
    url: Endpoint,
}

impl Running {
    pub(super) async fn find(config: &Config) -> anyhow::Result<Self> {
        let url: Endpoint = super::local_url(config.listen)
            .parse()
            .map_err(anyhow::Error::msg)?;
        let key = url
            .authorization(config.api_keys.first())
            .map(|key| (AUTHORIZATION, key));
        let client = net::client(&url)
            .default_headers(key.into_iter().collect())
            .build()?;
        let health = client
            .get(format!("{url}/drawthru/health"))
            .timeout(Duration::from_secs(5))
            .send()
            .await;
        health
            .and_then(reqwest::Response::error_for_status)
            .with_context(|| format!("no drawthru answers at {url}"))?;
        Ok(Self { client, url })
    }

    /// Has it draw what `arguments` ask for, with the commission's pictures.
    pub(super) async fn draw(
        &self,
        arguments: &Arguments,
        commission: &Commission,
    ) -> anyhow::Result<Drawn> {
        let file = |picture: &Picture| Part::stream(picture.bytes.clone());
        let texts = arguments
            .iter()
            .map(|(name, value)| (name.clone(), Part::text(plain(value))));
        let images = commission
            .sources
            .iter()
            .map(|source| ("image".to_owned(), file(&source.picture)));
        let mask = commission
            .mask
            .iter()
            .map(|mask| ("mask".to_owned(), file(mask)));
        let form = texts
            .chain(images)
            .chain(mask)
            .fold(Form::new(), |form, (name, part)| form.part(name, part));
        let request = self
            .client
            .post(format!("{}/drawthru/draw", self.url))
            .multipart(form);
        let reply: Value = request.send().await?.json().await?;
        if let Some(why) = reply["error"]["message"].as_str() {
            bail!("{why}");
        }
        let pictures = reply["data"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| Picture::from_base64(entry["b64_json"].as_str().unwrap_or_default()));
        let lines = texts_in(&reply["summary"])
            .into_iter()
            .chain(texts_in(&reply["warnings"]));
        Ok(Drawn {
            pictures: pictures.collect::<Result<_, _>>()?,
            lines: lines
                .map(str::to_owned)
                .chain([format!("drawn by the drawthru at {}", self.url)])
                .collect(),
        })
    }
}
