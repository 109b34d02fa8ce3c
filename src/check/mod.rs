//! Tests a setup, for `drawthru check`, the start-up log and the status page. It loads and unloads nothing.

mod presets;
pub mod servers;
mod workflows;

use std::fmt;

use hyper::header::HeaderMap;
use serde::{Serialize, Serializer};
pub use workflows::unknown_default;

use crate::{
    app::App,
    comfy::Hosting,
    config::{Config, Endpoint},
    net,
    tasks::blocking,
    upstream::unload,
};

/// From the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

/// What a finding is about.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    Workflow(String),
    Preset(String),
    UpstreamKey,
    Other(&'static str),
}

impl From<&'static str> for Subject {
    fn from(name: &'static str) -> Self {
        Self::Other(name)
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Workflow(name) => write!(f, "workflow {name}"),
            Self::Preset(name) => write!(f, "preset {name}"),
            Self::UpstreamKey => f.write_str("upstream key"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

impl Serialize for Subject {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub subject: Subject,
    /// For a fault, with its remedy.
    pub text: String,
}

fn finding(subject: impl Into<Subject>, (level, text): (Level, String)) -> Finding {
    Finding {
        level,
        subject: subject.into(),
        text,
    }
}

/// Every finding, with `credentials` used where the upstream wants a client's key.
pub async fn run(app: &App, credentials: &HeaderMap) -> Vec<Finding> {
    let (upstream, comfy) = tokio::join!(
        servers::upstream(app, credentials),
        servers::comfy_and_its_models(app)
    );
    let mut findings = Vec::new();
    for (name, health) in [("upstream", upstream), ("ComfyUI", comfy)] {
        findings.push(finding(name, (health.condition.level(), health.text)));
    }
    findings.extend(setup(app, credentials).await);
    findings
}

/// The findings about everything but the two servers' health.
pub async fn setup(app: &App, credentials: &HeaderMap) -> Vec<Finding> {
    let snapshot = app.catalog.snapshot();
    let config = app.config.clone();
    let catalog = blocking(move || {
        [
            workflows::findings(&snapshot, &config.draw),
            presets::findings(&snapshot),
        ]
        .concat()
    });
    let (mut findings, key, folder, gpu) =
        tokio::join!(catalog, key(app), folder(app), gpu(app, credentials));
    findings.extend(key.map(|key| finding(Subject::UpstreamKey, key)));
    findings.push(finding("pictures", folder));
    findings.extend(gpu.map(|gpu| finding("GPU", gpu)));
    findings.extend(access(&app.config).map(|access| finding("access", access)));
    if app.config.gpu.share && app.config.review.enabled {
        let text = "on a shared GPU each retry costs two model loads; lower review.max_tries, or put review.model in \
                    gpu.ignore_models";
        findings.push(finding("review", (Level::Warning, text.into())));
    }
    findings
}

fn access(config: &Config) -> Option<(Level, String)> {
    let name = config.public_url.as_ref()?.url.host_str()?;
    if !net::hosts::is_public_name(name) || config.allow_anonymous || !config.api_keys.is_empty() {
        return None;
    }
    let text = format!(
        "only pictures are served under {name}. To chat through it, set api_keys, or allow_anonymous = true"
    );
    Some((Level::Warning, text))
}

/// Many servers list their models for anybody, so that list does not show whether a chat would be let in.
async fn key(app: &App) -> Option<(Level, String)> {
    if !app.upstream.refuses(&HeaderMap::new()).await.ok()? {
        return None;
    }
    let base = app.upstream.base();
    Some(if app.upstream.has_key() {
        (
            Level::Fault,
            format!("{base} refuses the key. Correct upstream.api_key"),
        )
    } else if app.config.api_keys.is_empty() {
        (
            Level::Ok,
            format!("{base} wants a key, and gets each client's own"),
        )
    } else {
        (
            Level::Fault,
            format!("{base} wants a key, and api_keys are not passed on. Set upstream.api_key"),
        )
    })
}

async fn folder(app: &App) -> (Level, String) {
    let dir = app.config.pictures.dir.display();
    match app.store.probe().await {
        Ok(()) => (Level::Ok, format!("kept in {dir}")),
        Err(why) => (
            Level::Fault,
            format!(
                "{dir} cannot be written ({}). Make it writable, or set pictures.dir",
                why.kind()
            ),
        ),
    }
}

async fn gpu(app: &App, credentials: &HeaderMap) -> Option<(Level, String)> {
    let config = &app.config.gpu;
    if !config.share {
        let hosting = app.comfy.hosting().await.ok()?;
        if hosting == Hosting::Standalone {
            return None;
        }
        let url = &app.config.comfyui.url;
        let text = format!(
            "llama-swap runs {url}, and a chat can evict a running job. Set gpu.share = true"
        );
        return Some((Level::Warning, text));
    }
    let passes_keys = !app.upstream.has_key() && app.config.api_keys.is_empty();
    Some(match (app.upstream.loaded(credentials).await, &config.unload_url) {
        (_, Some(url)) if !listens(url).await => {
            (Level::Fault, format!("shared, but nothing listens at {url}. Start it, or correct gpu.unload_url"))
        }
        (_, Some(url)) => {
            (Level::Ok, format!("shared; unloads with {} {url}, which is not tried here", config.unload_method))
        }
        (Ok((kind, _)), _) => {
            (Level::Ok, format!("shared; unloads through {}, which is not tried here", kind.name()))
        }
        (Err(unload::Error::Key(_)), _) if passes_keys => (
            Level::Warning,
            "shared; each unload uses the key of the client that draws. Set upstream.api_key to have it checked".into(),
        ),
        (Err(why), _) => (Level::Fault, format!("shared, but nothing could be unloaded: {why}")),
    })
}

async fn listens(server: &Endpoint) -> bool {
    let host = server
        .url
        .host_str()
        .unwrap_or_default()
        .trim_matches(['[', ']']);
    let connect = tokio::net::TcpStream::connect((
        host,
        server.url.port_or_known_default().unwrap_or_default(),
    ));
    matches!(
        tokio::time::timeout(net::CONNECT_LIMIT, connect).await,
        Ok(Ok(_))
    )
}
