//! A model server that answers as it is scripted, and loads and unloads like one of the real ones.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{State, WebSocketUpgrade},
    http::HeaderMap,
    response::Response,
    routing::get,
};
use bytes::Bytes;
use futures_util::stream;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{SharedCard, model, server::Server};

#[derive(Clone)]
pub struct Request {
    pub method: String,
    pub target: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub json: Value,
}

impl Request {
    pub fn messages(&self) -> &[Value] {
        let list = self.json.get("messages").unwrap_or(&self.json["input"]);
        list.as_array().map_or(&[], Vec::as_slice)
    }

    /// An item that is no message goes by its type.
    pub fn roles(&self) -> String {
        self.messages()
            .iter()
            .map(|message| {
                message["role"]
                    .as_str()
                    .or(message["type"].as_str())
                    .unwrap()
            })
            .collect::<Vec<_>>()
            .join(" ")
    }

    /// The last message's role and last text.
    pub fn last(&self) -> (&str, &str) {
        let last = self.messages().last().unwrap_or(&Value::Null);
        if let Some(text) = self.json["input"].as_str() {
            return ("user", text);
        }
        if let Some(result) = last["output"].as_str() {
            return ("tool", result);
        }
        let in_parts = || {
            last["content"]
                .as_array()?
                .iter()
                .rev()
                .find_map(|part| part["text"].as_str())
        };
        (
            last["role"].as_str().unwrap_or_default(),
            last["content"]
                .as_str()
                .or_else(in_parts)
                .unwrap_or_default(),
        )
    }

    pub fn tool(&self, name: &str) -> Option<&Value> {
        self.json["tools"]
            .as_array()?
            .iter()
            .map(|tool| tool.get("function").unwrap_or(tool))
            .find(|function| function["name"] == name)
    }

    pub fn offers(&self, name: &str) -> bool {
        self.tool(name).is_some()
    }

    pub fn images(&self) -> Vec<&str> {
        let parts = self
            .messages()
            .iter()
            .filter_map(|message| message["content"].as_array())
            .flatten();
        parts
            .filter_map(|part| part["image_url"]["url"].as_str())
            .collect()
    }

    pub fn text(&self) -> &str {
        std::str::from_utf8(&self.body).unwrap()
    }
}

#[derive(Clone)]
pub enum Step {
    Send(Bytes),
    Pause(Duration),
    Await(CancellationToken),
    /// The connection breaks.
    Abort,
}

#[derive(Clone)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, &'static str)>,
    /// What must happen before even the headers are sent.
    pub gate: Option<CancellationToken>,
    pub steps: Vec<Step>,
}

impl Reply {
    pub fn json(status: u16, body: impl ToString) -> Self {
        Self {
            status,
            headers: vec![("content-type", "application/json")],
            gate: None,
            steps: vec![Step::Send(body.to_string().into())],
        }
    }

    pub fn events(steps: Vec<Step>) -> Self {
        Self {
            status: 200,
            headers: vec![("content-type", "text/event-stream")],
            gate: None,
            steps,
        }
    }

    pub fn sse(body: impl Into<Bytes>) -> Self {
        Self::events(vec![Step::Send(body.into())])
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Plain,
    LlamaSwap,
    Ollama,
    LlamaRouter,
    LmStudio,
    /// With a vision model, from before April 2026.
    OldLlamaServer,
    KoboldCpp,
}

#[derive(Default)]
pub struct Setup {
    pub kind: Kind,
    pub key: Option<&'static str>,
    /// Paths that need no key.
    pub open_paths: &'static [&'static str],
    pub fails_to_unload: bool,
    /// Every request waits for this.
    pub hangs: Option<CancellationToken>,
    /// For a soak, which would otherwise fill the memory.
    pub forgets: bool,
}

type Script = Arc<dyn Fn(&Request) -> Reply + Send + Sync>;

struct Shared {
    script: Mutex<Script>,
    setup: Mutex<Setup>,
    requests: Mutex<Vec<Request>>,
    card: SharedCard,
    open: AtomicUsize,
}

pub struct Upstream {
    pub server: Server,
    shared: Arc<Shared>,
}

impl Upstream {
    pub fn start(card: SharedCard) -> Self {
        let (setup, requests, open) = Default::default();
        let shared = Arc::new(Shared {
            script: Mutex::new(Arc::new(model::obliging)),
            setup,
            requests,
            card,
            open,
        });
        let echo = async |upgrade: WebSocketUpgrade| {
            upgrade.on_upgrade(async |mut socket| {
                while let Some(Ok(message)) = socket.recv().await {
                    let _ = socket.send(message).await;
                }
            })
        };
        Self {
            server: Server::new(
                Router::new()
                    .route("/upstream/m/ws", get(echo))
                    .fallback(handle)
                    .with_state(shared.clone()),
            ),
            shared,
        }
    }

    pub fn script(&self, script: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        *self.shared.script.lock().unwrap() = Arc::new(script);
    }

    /// Answers the user with `first`, and a tool result as the obliging model does.
    pub fn first_round(&self, first: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        self.script(move |request| {
            if request.last().0 == "tool" {
                model::obliging(request)
            } else {
                first(request)
            }
        });
    }

    pub fn setup(&self) -> std::sync::MutexGuard<'_, Setup> {
        self.shared.setup.lock().unwrap()
    }

    /// The requests that the script has answered since this was last called.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.shared.requests.lock().unwrap())
    }

    pub fn last(&self) -> Request {
        self.take().pop().unwrap()
    }

    /// The scripted requests that are being answered now.
    pub fn open(&self) -> usize {
        self.shared.open.load(SeqCst)
    }
}

struct Open(Arc<Shared>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, SeqCst);
    }
}

/// What each kind of server says of itself and of its `loaded` models.
fn describe(kind: Kind, request: &Request, loaded: &[String]) -> Option<Value> {
    let each = |entry: fn(&String) -> Value| loaded.iter().map(entry).collect::<Value>();
    let ability = if request.json["model"] == "seeing" {
        "vision"
    } else {
        "tools"
    };
    Some(match (kind, request.target.as_str()) {
        (_, "/v1/models") => {
            json!({"object": "list", "data": [{"id": "stand-in", "object": "model"}]})
        }
        (Kind::LlamaSwap, "/running") => {
            json!({"running": each(|name| json!({"model": name, "state": "ready"}))})
        }
        (Kind::Ollama, "/api/ps") => json!({"models": each(|name| json!({"name": name}))}),
        (Kind::LlamaRouter, "/models") => {
            json!({"data": each(|name| json!({"id": name, "status": {"value": "loaded"}}))})
        }
        (Kind::LmStudio, "/api/v1/models") => {
            json!({"models": each(|name| json!({"loaded_instances": [{"id": name}]}))})
        }
        (Kind::Ollama, "/api/show") => json!({"capabilities": ["completion", ability]}),
        (Kind::OldLlamaServer, "/api/show") => {
            json!({"capabilities": ["completion", "multimodal"]})
        }
        (Kind::KoboldCpp, "/api/show") => {
            json!({"modelfile": "KoboldCpp", "capabilities": ["completion"]})
        }
        (Kind::KoboldCpp, "/api/ps") => json!({"models": [{"name": "koboldcpp/m"}]}),
        (Kind::KoboldCpp, "/models") => {
            json!({"data": [{"id": "m", "owned_by": "koboldcpp", "status": {"value": "loaded"}}]})
        }
        _ => return None,
    })
}

impl Shared {
    /// The reply to a request that is not the script's to answer.
    fn admin(self: &Arc<Self>, request: &Request) -> Option<Reply> {
        let setup = self.setup.lock().unwrap();
        let given = request.headers.get("authorization");
        let lacks_key = setup
            .key
            .is_some_and(|key| given.is_none_or(|given| *given != *format!("Bearer {key}")));
        if lacks_key && !setup.open_paths.contains(&&*request.target) {
            return Some(Reply::json(
                401,
                json!({"error": {"message": "Invalid API Key"}}),
            ));
        }
        let loaded = self.card.lock().unwrap().models.clone();
        let ok = |body: Value| Some(Reply::json(200, body));
        if let Some(description) = describe(setup.kind, request, &loaded) {
            return ok(description);
        }
        let model = match (setup.kind, request.target.as_str()) {
            (_, "/v1/chat/completions") if setup.key.is_some() && request.body.is_empty() => {
                return Some(Reply::json(400, "no body"));
            }
            (_, "/v1/model/unload") if loaded.is_empty() => {
                return Some(Reply::json(
                    503,
                    json!({"detail": "No models are currently loaded."}),
                ));
            }
            (Kind::LlamaSwap, path) if path.starts_with("/api/models/unload/") => {
                path.trim_start_matches("/api/models/unload/")
            }
            (Kind::Ollama, "/api/generate") | (Kind::LlamaRouter, "/models/unload") => {
                request.json["model"].as_str().unwrap()
            }
            (Kind::LmStudio, "/api/v1/models/unload") => {
                request.json["instance_id"].as_str().unwrap()
            }
            (_, "/sleep?level=1" | "/v1/model/unload") => "m",
            (_, "/running" | "/api/ps" | "/models" | "/api/v1/models" | "/api/show") => {
                return Some(Reply::json(404, "404 page not found"));
            }
            _ => return None,
        };
        if setup.fails_to_unload {
            return Some(Reply::json(500, json!({"error": "it is stuck"})));
        }
        // Ollama and the router answer before the model has gone.
        let lag = if matches!(setup.kind, Kind::Ollama | Kind::LlamaRouter) {
            150
        } else {
            0
        };
        let (shared, model) = (self.clone(), model.to_owned());
        let unload = move || {
            let mut card = shared.card.lock().unwrap();
            card.models.retain(|loaded| *loaded != model);
            card.unloads += 1;
            card.violations
                .extend((shared.open.load(SeqCst) > 0).then_some("an unload cut a request"));
        };
        if lag == 0 {
            unload();
        } else {
            tokio::spawn(async move {
                tokio::time::sleep(Duration::from_millis(lag)).await;
                unload();
            });
        }
        ok(json!({}))
    }
}

async fn handle(State(shared): State<Arc<Shared>>, request: axum::extract::Request) -> Response {
    let (head, body) = request.into_parts();
    let body = axum::body::to_bytes(body, usize::MAX)
        .await
        .unwrap_or_default();
    let json = serde_json::from_slice(&body).unwrap_or_default();
    let request = Request {
        method: head.method.to_string(),
        target: head.uri.to_string(),
        headers: head.headers,
        body,
        json,
    };
    let mut open = None;
    let reply = shared.admin(&request).unwrap_or_else(|| {
        let in_form = if memchr::memmem::find(&request.body, b"cpu-whisper").is_some() {
            "cpu-whisper"
        } else {
            "m"
        };
        let model = request.json["model"].as_str().unwrap_or(in_form).to_owned();
        if request.method == "POST" {
            let mut card = shared.card.lock().unwrap();
            if !model.starts_with("cpu") {
                shared.open.fetch_add(1, SeqCst);
                open = Some(Open(shared.clone()));
                let clash = card
                    .comfy
                    .then_some("the model loaded while ComfyUI had the GPU");
                card.violations.extend(clash);
            }
            if !card.models.contains(&model) {
                card.models.push(model);
            }
        }
        if !shared.setup.lock().unwrap().forgets {
            shared.requests.lock().unwrap().push(request.clone());
        }
        let script = shared.script.lock().unwrap().clone();
        script(&request)
    });
    let hangs = shared.setup.lock().unwrap().hangs.clone();
    if let Some(gate) = reply.gate.as_ref().or(hangs.as_ref()) {
        gate.cancelled().await;
    }
    let body = stream::unfold(
        (reply.steps.into_iter(), open),
        async |(mut steps, mut open)| {
            loop {
                match steps.next()? {
                    Step::Send(bytes) => {
                        tokio::task::yield_now().await;
                        open = open.filter(|_| steps.len() > 0);
                        return Some((Ok(bytes), (steps, open)));
                    }
                    Step::Pause(time) => tokio::time::sleep(time).await,
                    Step::Await(gate) => gate.cancelled().await,
                    Step::Abort => {
                        tokio::task::yield_now().await;
                        return Some((Err("cut"), (steps, open)));
                    }
                }
            }
        },
    );
    let response = reply.headers.iter().fold(
        Response::builder().status(reply.status),
        |response, (name, value)| response.header(*name, *value),
    );
    response.body(Body::from_stream(body)).unwrap()
}
