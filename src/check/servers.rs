//! Asks the two servers how they are. No question here makes either of them load anything.

use hyper::{StatusCode, header::HeaderMap};
use serde::Serialize;
use serde_json::json;

use super::Level;
use crate::{
    app::App,
    comfy::{self, Device, Hosting},
    config::{self, Endpoint},
    upstream::Ask,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    Up,
    /// llama-swap starts it for a drawing.
    OnDemand,
    /// It is loading, has no models, or has not answered yet.
    NotReady,
    /// Something answers, but it refuses our key or is not the server that was meant.
    Unusable,
    Down,
}

impl Condition {
    pub fn level(self) -> Level {
        match self {
            Self::Up | Self::OnDemand => Level::Ok,
            Self::NotReady => Level::Warning,
            Self::Unusable | Self::Down => Level::Fault,
        }
    }
}

#[derive(Clone, Serialize)]
pub struct Health {
    pub condition: Condition,
    /// For a fault, with its remedy.
    pub text: String,
    /// What ComfyUI draws on.
    pub devices: Vec<Device>,
}

impl Health {
    pub fn new(condition: Condition, text: impl ToString) -> Self {
        Self {
            condition,
            text: text.to_string(),
            devices: Vec::new(),
        }
    }
}

/// Somebody who has not named their model server may well have one of these, on its usual port.
fn advice_for_upstream(url: &Endpoint) -> &'static str {
    if url.base() == config::Upstream::default().url.base() {
        "Start llama-server or llama-swap there, or name your model server:\n\
         for Ollama:    drawthru --upstream http://127.0.0.1:11434\n\
         for LM Studio: drawthru --upstream http://127.0.0.1:1234"
    } else {
        "Start it, or correct --upstream or upstream.url"
    }
}

pub async fn upstream(app: &App, credentials: &HeaderMap) -> Health {
    let base = app.upstream.base();
    let asked = app
        .upstream
        .ask(Ask::get(&format!("{base}/models"), credentials))
        .await;
    let (condition, text) = match asked {
        Err(why) => {
            let advice = advice_for_upstream(&app.config.upstream.url);
            (Condition::Down, format!("{why}. {advice}"))
        }
        // Whether it gets the right one is a question for the setup.
        Ok((StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _)) => {
            (Condition::Up, format!("{base}, which wants a key"))
        }
        Ok((StatusCode::SERVICE_UNAVAILABLE, _)) => (
            Condition::NotReady,
            format!("{base} is not ready; it may be loading its model"),
        ),
        Ok((status, _)) if status.is_server_error() => (
            Condition::Down,
            format!("{base}/models gave {status}. See that server's own log"),
        ),
        // Ollama's list is null when it is empty.
        Ok((StatusCode::OK, reply))
            if reply
                .get("data")
                .is_some_and(|data| data.is_null() || *data == json!([])) =>
        {
            (
                Condition::NotReady,
                format!("{base} lists no models. Install or load one there"),
            )
        }
        Ok((status, reply)) => match reply.get("data").unwrap_or(&reply).as_array() {
            Some(models) if status.is_success() => {
                (Condition::Up, format!("{base}, models: {}", models.len()))
            }
            _ => (
                Condition::Unusable,
                format!(
                    "{base}/models gave {status} and no list of models. Set upstream.url to the base URL that your \
                     frontend used"
                ),
            ),
        },
    };
    Health::new(condition, text)
}

/// A ComfyUI that llama-swap runs is left alone, since any request would keep it from timing out.
pub async fn comfy(app: &App) -> Health {
    let url = &app.config.comfyui.url;
    match app.comfy.hosting().await {
        Ok(Hosting::Standalone) => describe_comfy(app).await,
        Ok(Hosting::Running) => Health::new(Condition::Up, format!("{url}, which llama-swap runs")),
        Ok(Hosting::Starting | Hosting::Stopped) => Health::new(
            Condition::OnDemand,
            format!(
                "llama-swap starts {url} for a drawing; its nodes and models are not checked until then"
            ),
        ),
        Err(why) => Health::new(
            Condition::Down,
            format!("llama-swap may run {url}, but cannot be asked: {why}"),
        ),
    }
}

/// The same, and brings the catalog up to date with what ComfyUI has.
pub(super) async fn comfy_and_its_models(app: &App) -> Health {
    if !app.comfy.may_be_asked().await {
        return comfy(app).await;
    }
    match app.catalog.ask_comfy().await {
        Ok(()) => describe_comfy(app).await,
        Err(error) => comfy_failure(&error, &app.config.comfyui.url),
    }
}

async fn describe_comfy(app: &App) -> Health {
    let url = &app.config.comfyui.url;
    match app.comfy.with_own_pulse().system().await {
        Ok(system) => Health {
            devices: system.devices,
            ..Health::new(Condition::Up, format!("{url}, version {}", system.version))
        },
        Err(error) => comfy_failure(&error, url),
    }
}

fn comfy_failure(error: &comfy::Error, url: &Endpoint) -> Health {
    match error {
        comfy::Error::Down(_) if url.base() == config::Comfy::default().url.base() => Health::new(
            Condition::Down,
            format!(
                "{error}\nif ComfyUI's desktop app has port 8000, add: --comfyui http://127.0.0.1:8000"
            ),
        ),
        comfy::Error::Key(_) | comfy::Error::Strange(_) => Health::new(Condition::Unusable, error),
        _ => Health::new(Condition::Down, error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_default_address_gets_the_lines_for_other_servers() {
        let advice = advice_for_upstream(&config::Upstream::default().url);
        assert!(advice.contains("\nfor Ollama:    drawthru --upstream http://127.0.0.1:11434\n"));
        assert!(advice.ends_with("\nfor LM Studio: drawthru --upstream http://127.0.0.1:1234"));
        assert!(!advice_for_upstream(&"http://box:8080".parse().unwrap()).contains("Ollama"));

        let text = |url: &Endpoint| comfy_failure(&comfy::Error::Down(url.to_string()), url).text;
        assert!(text(&config::Comfy::default().url).ends_with("--comfyui http://127.0.0.1:8000"));
        assert!(!text(&"http://box:8188".parse().unwrap()).contains("desktop"));
    }
}
