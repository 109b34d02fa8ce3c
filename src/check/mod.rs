//! Tests a setup, for `drawthru check`, the start-up log and the status page. It loads and unloads nothing.

mod presets;
mod workflows;

use hyper::{StatusCode, header::HeaderMap};
use serde::Serialize;
pub use workflows::unknown_default;

use crate::{
    app::App,
    comfy::Hosting,
    config::{Config, Endpoint},
    net,
    tasks::blocking,
    upstream::{Ask, unload},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Ok,
    Warning,
    Fault,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub level: Level,
    pub subject: String,
    /// For a fault, with its remedy.
    pub text: String,
}

fn finding(subject: &str, (level, text): (Level, String)) -> Finding {
    Finding {
        level,
        subject: subject.into(),
        text,
    }
}

/// Every finding, with `credentials` used where the upstream wants a client's key.
pub async fn run(app: &App, credentials: &HeaderMap) -> Vec<Finding> {
    let (upstream, comfy, folder, gpu) = tokio::join!(
        upstream(app, credentials),
        comfy(app),
        folder(app),
        gpu(app, credentials)
    );
    let mut findings = vec![finding("upstream", upstream), finding("ComfyUI", comfy)];
    findings.extend(workflows::findings(app));
    let snapshot = app.catalog.snapshot();
    findings.extend(blocking(move || presets::findings(&snapshot)).await);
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

async fn upstream(app: &App, credentials: &HeaderMap) -> (Level, String) {
    let base = app.upstream.base();
    match app
        .upstream
        .ask(Ask::get(&format!("{base}/models"), credentials))
        .await
    {
        Err(why) => (
            Level::Fault,
            format!("{why}. Start it, or correct upstream.url"),
        ),
        Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
            match (app.upstream.has_key(), app.config.api_keys.is_empty()) {
                (false, true) => (
                    Level::Ok,
                    format!("{base} wants a key, and gets each client's own"),
                ),
                (false, false) => (
                    Level::Fault,
                    format!(
                        "{base} wants a key, and api_keys are not passed on. Set upstream.api_key"
                    ),
                ),
                (true, _) => (
                    Level::Fault,
                    format!("{base} refuses the key. Correct upstream.api_key"),
                ),
            }
        }
        Ok((StatusCode::SERVICE_UNAVAILABLE, _)) => (
            Level::Warning,
            format!("{base} is not ready; it may be loading its model"),
        ),
        Ok((status, reply)) => match reply.get("data").unwrap_or(&reply).as_array() {
            Some(models) if status.is_success() => {
                (Level::Ok, format!("{base}, models: {}", models.len()))
            }
            _ => (
                Level::Fault,
                format!(
                    "{base}/models gave {status} and no list of models. Set upstream.url to the base URL that \
                         your frontend used"
                ),
            ),
        },
    }
}

async fn comfy(app: &App) -> (Level, String) {
    let url = &app.config.comfyui.url;
    match app.comfy.hosting().await {
        Err(why) => {
            return (
                Level::Fault,
                format!("llama-swap may run {url}, but cannot be asked: {why}"),
            );
        }
        Ok(Hosting::Standalone) => {}
        Ok(_) if !app.config.gpu.share => {
            return (
                Level::Warning,
                format!(
                    "llama-swap runs {url}, and a chat can evict a running job. Set gpu.share = true"
                ),
            );
        }
        Ok(Hosting::Starting | Hosting::Stopped) => {
            return (
                Level::Ok,
                format!(
                    "llama-swap starts {url} for the first drawing; its nodes and models are not checked until then"
                ),
            );
        }
        Ok(Hosting::Running) => {}
    }
    match app.catalog.ask_comfy().await.and(app.comfy.version().await) {
        Ok(version) => (Level::Ok, format!("{url}, version {version}")),
        Err(why) => (Level::Fault, why.to_string()),
    }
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
    let config = Some(&app.config.gpu).filter(|gpu| gpu.share)?;
    let passes_keys = !app.upstream.has_key() && app.config.api_keys.is_empty();
    Some(match (app.upstream.loaded(credentials).await, &config.unload_url) {
        (_, Some(url)) if !listens(url).await => {
            (Level::Fault, format!("shared, but nothing listens at {url}. Start it, or correct gpu.unload_url"))
        }
        (_, Some(url)) => {
            (Level::Ok, format!("shared; unloads with {} {url}, which is not tried here", config.unload_method))
        }
        (Ok((kind, models)), _) => {
            (Level::Ok, format!("shared; unloads through {}, models loaded: {}", kind.name(), models.len()))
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
