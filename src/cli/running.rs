//! A drawthru that is already serving with these settings.

use std::time::Duration;

use anyhow::{Context, bail};
use hyper::header::AUTHORIZATION;
use serde_json::{Value, json};

use crate::{
    chat::markup::{self, Mark, Scope},
    config::{Config, Endpoint},
    net,
    pictures::{self, Picture},
    wording::user::WARNING,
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

    /// Has it run `/draw text`. Returns a line about the drawing, and the pictures.
    pub(super) async fn draw(&self, text: &str) -> anyhow::Result<(String, Vec<Picture>)> {
        let request = json!({"messages": [{"role": "user", "content": format!("/draw {text}")}]});
        let chat = format!("{}/drawthru/link/v1/chat/completions", self.url);
        let reply: Value = self
            .client
            .post(chat)
            .json(&request)
            .send()
            .await?
            .json()
            .await?;
        let answer = reply["choices"][0]["message"]["content"]
            .as_str()
            .or(reply["error"]["message"].as_str())
            .unwrap_or_default();
        let mut pictures = Vec::new();
        let mut lines = vec![format!("drawn by the drawthru at {}", self.url)];
        for (range, mark) in markup::scan(answer, Scope::Prose) {
            pictures.push(match mark {
                Mark::Picture { id, .. } => Picture::new(
                    self.client
                        .get(format!("{}{}{id}", self.url, pictures::PATH))
                        .send()
                        .await?
                        .bytes()
                        .await?,
                )?,
                // The server could not store it.
                Mark::ImageData { .. } => Picture::from_data_url(
                    markup::cut(answer, range)
                        .rsplit('(')
                        .next()
                        .unwrap_or_default()
                        .trim_end_matches(')'),
                )?,
                Mark::Warning => {
                    lines.push(plain_warning(markup::cut(answer, range)));
                    continue;
                }
                Mark::Address(_) | Mark::Clip | Mark::Progress => continue,
            });
        }
        if pictures.is_empty() {
            bail!("{}", plain_warning(answer));
        }
        Ok((lines.join("\n"), pictures))
    }
}

fn plain_warning(line: &str) -> String {
    line.trim()
        .trim_start_matches("> ")
        .trim_start_matches(WARNING)
        .replace('\\', "")
}
