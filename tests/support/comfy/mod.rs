//! A ComfyUI that paints gradients, with the real one's queue, cache, late history and slow `/free`.

mod library;
mod painting;

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, Multipart, Path, Query, Request, State, WebSocketUpgrade},
    http::{HeaderMap, StatusCode},
    middleware::{self, Next},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use bytes::Bytes;
pub use painting::{paint, with_text};
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{SharedCard, server::Server};

#[derive(Clone, Default)]
pub enum Fate {
    #[default]
    Succeeds,
    /// Runs until the token is cancelled or the job is interrupted.
    Runs(CancellationToken),
    /// The same, in a node that never checks for an interrupt.
    Deaf(CancellationToken),
    Raises(&'static str, &'static str),
    Interrupted,
    Batch(usize),
    Gives(Bytes),
    GivesNothing,
    /// A batch of a good picture and this file, or one that is gone.
    AlsoGives(Option<Bytes>),
}

#[derive(Default)]
pub struct World {
    /// As `folder/name`.
    pub models: Vec<String>,
    /// What a model file says of itself, by its name.
    pub metadata: HashMap<String, Value>,
    /// Of checkpoints, in bytes.
    pub sizes: HashMap<String, u64>,
    pub has_gguf: bool,
    /// What has been saved in ComfyUI's page, by its path under `workflows/`.
    pub saved: HashMap<String, Value>,
    /// Each template's entry in the index, and its file.
    pub templates: Vec<(Value, Value)>,
    /// The graph of the last job that was run from ComfyUI's page.
    pub page_job: Option<Value>,
    pub fates: VecDeque<Fate>,
    /// A job whose graph has this text fails.
    pub fails_on: Option<&'static str>,
    pub step_time: Duration,
    pub no_socket: bool,
    /// Paths whose next request gets a 502.
    pub hiccups: Vec<&'static str>,
    /// Paths that get this status, for as long as they are listed.
    pub outages: Vec<(&'static str, u16)>,
    /// As under `--highvram`, only `free_memory` frees the GPU.
    pub keeps_models: bool,
    /// What each job in `/queue` has for its graph.
    pub queued_graph: Value,
    /// Whether it is running, when llama-swap is what runs it.
    pub hosted: Option<bool>,
    /// Requests whose path begins so wait for the token.
    pub hangs: Option<(&'static str, CancellationToken)>,
    /// For a soak, which would otherwise fill the memory.
    pub forgets: bool,
    pub graphs: Vec<Value>,
    pub uploads: Vec<(String, Bytes)>,
    pub interrupts: Vec<String>,
    pub requests: Vec<(String, HeaderMap)>,
    pub files: HashMap<String, Bytes>,
    pub pending: VecDeque<(String, Value)>,
    pub running: Option<String>,
    pub finished_at: Option<std::time::Instant>,
    history: HashMap<String, Value>,
    last_job: Option<String>,
    sockets: HashMap<String, mpsc::UnboundedSender<String>>,
    cache: Option<(Value, Value)>,
    interrupt: CancellationToken,
    frees: usize,
    working: bool,
    card: SharedCard,
}

#[derive(Clone)]
struct Shared(Arc<Mutex<World>>);

pub struct Comfy {
    pub server: Server,
    shared: Shared,
}

impl Comfy {
    pub fn start(card: SharedCard) -> Self {
        let models = vec!["checkpoints/sd_xl_base_1.0.safetensors".into()];
        let shared = Shared(Arc::new(Mutex::new(World {
            models,
            card,
            ..World::default()
        })));
        type S = State<Shared>;
        type Q = Query<HashMap<String, String>>;
        let routes = Router::new()
            .route("/", get(async || "ComfyUI"))
            .route("/prompt", post(submit))
            .route("/ws", get(socket))
            .route("/upload/image", post(upload))
            .route("/free", post(free))
            .merge(library::routes())
            .route("/system_stats", get(async |s: S| Json(s.world().stats())))
            .route(
                "/view",
                get(async |s: S, q: Q| s.world().view(&q["filename"])),
            )
            .route("/history", get(async |s: S| Json(s.world().recent_jobs())))
            .route(
                "/history/{id}",
                get(async |s: S, Path(id): Path<String>| {
                    Json(
                        s.world()
                            .history
                            .get(&id)
                            .map_or(json!({}), |entry| json!({id: entry})),
                    )
                }),
            )
            .route(
                "/queue",
                get(async |s: S| Json(s.world().queue())).post(
                    async |s: S, Json(body): Json<Value>| {
                        s.world().pending.retain(|job| body["delete"][0] != job.0)
                    },
                ),
            )
            .route("/interrupt", post(interrupt));
        let router = Router::new()
            .nest("/comfyui/", routes.clone())
            .merge(routes)
            .layer(DefaultBodyLimit::disable());
        let router = router
            .layer(middleware::from_fn_with_state(shared.clone(), gate))
            .with_state(shared.clone());
        Self {
            server: Server::new(router),
            shared,
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.shared.world()
    }

    pub fn next_job(&self, fate: Fate) {
        self.world().fates.push_back(fate);
    }

    /// Has the next job run until the token is cancelled.
    pub fn slow_job(&self) -> CancellationToken {
        let end = CancellationToken::new();
        self.next_job(Fate::Runs(end.clone()));
        end
    }

    pub fn hang_at(&self, path: &'static str) -> CancellationToken {
        let end = CancellationToken::new();
        self.world().hangs = Some((path, end.clone()));
        end
    }

    pub fn was_asked(&self, path: &str) -> bool {
        self.times_asked(path) > 0
    }

    pub fn times_asked(&self, path: &str) -> usize {
        self.world()
            .requests
            .iter()
            .filter(|(asked, _)| asked.starts_with(path))
            .count()
    }

    /// Queues a job of somebody else's.
    pub async fn queue_foreign_job(&self, id: &str) {
        let job = json!({"prompt": {}, "prompt_id": id});
        super::client()
            .post(format!("{}/prompt", self.server.url))
            .json(&job)
            .send()
            .await
            .unwrap();
    }

    pub fn is_idle(&self) -> bool {
        let world = self.world();
        world.running.is_none() && world.pending.is_empty()
    }

    /// The value of the input `name` in the latest graph.
    pub fn input(&self, name: &str) -> Value {
        input(self.world().graphs.last().unwrap(), name)
    }

    /// Queue and history are lost, and the GPU is free.
    pub fn kill(&self) {
        self.server.kill();
        let mut world = self.world();
        (
            world.pending,
            world.running,
            world.history,
            world.sockets,
            world.cache,
            world.working,
        ) = Default::default();
        world.card.lock().unwrap().comfy = false;
    }
}

fn input(graph: &Value, name: &str) -> Value {
    graph
        .as_object()
        .unwrap()
        .values()
        .find_map(|node| node["inputs"].get(name))
        .cloned()
        .unwrap_or_default()
}

impl Shared {
    fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    async fn work(self) {
        loop {
            let (id, request, fate, interrupt) = {
                let mut world = self.world();
                let Some((id, request)) = world.pending.pop_front() else {
                    return world.working = false;
                };
                (world.running, world.interrupt, world.frees) =
                    (Some(id.clone()), CancellationToken::new(), 0);
                let mut card = world.card.lock().unwrap();
                let clash = card
                    .models
                    .iter()
                    .any(|model| !(model.starts_with("cpu") || model == "comfyui_auto"));
                card.violations
                    .extend(clash.then_some("ComfyUI ran while a model had the GPU"));
                card.comfy = true;
                drop(card);
                let fate = match world.fails_on {
                    Some(text) if request.to_string().contains(text) => {
                        Fate::Raises("ValueError", "no")
                    }
                    _ => world.fates.pop_front().unwrap_or_default(),
                };
                (id, request, fate, world.interrupt.clone())
            };
            let tell = |kind: &str, mut data: Value| {
                data["prompt_id"] = id.clone().into();
                let socket = self
                    .world()
                    .sockets
                    .get(request["client_id"].as_str().unwrap_or_default())
                    .cloned();
                socket.map(|socket| socket.send(json!({"type": kind, "data": data}).to_string()));
                json!([kind, data])
            };
            tell("execution_start", json!({}));
            let step_time = self.world().step_time;
            for step in 1..=20 {
                tell("progress", json!({"value": step, "max": 20}));
                if !step_time.is_zero() {
                    interrupt.run_until_cancelled(sleep(step_time)).await;
                }
            }
            match &fate {
                Fate::Runs(end) => drop(interrupt.run_until_cancelled(end.cancelled()).await),
                Fate::Deaf(end) => end.cancelled().await,
                _ => {}
            }
            let (outputs, cached) = self.world().outputs(&request["prompt"], &fate);
            let end = match fate {
                _ if interrupt.is_cancelled() || matches!(fate, Fate::Interrupted) => {
                    tell("execution_interrupted", json!({"node_id": "3"}))
                }
                Fate::Raises(kind, message) => tell(
                    "execution_error",
                    json!({"node_id": "3", "node_type": "KSampler", "exception_type": kind,
                    "exception_message": message, "traceback": ["File nodes.py, line 1"], "current_inputs": {"x": "tensor([1.0])"}}),
                ),
                _ => tell("execution_success", json!({})),
            };
            // History is written after the last event but one.
            sleep(Duration::from_millis(5)).await;
            let is_done = end[0] == "execution_success";
            let status = json!({"status_str": if is_done { "success" } else { "error" }, "completed": is_done, "messages": [["execution_cached", {"nodes": cached}], end]});
            {
                let mut world = self.world();
                world
                    .history
                    .insert(id.clone(), json!({"outputs": outputs, "status": status}));
                world.last_job = world.running.take();
                world.finished_at = Some(std::time::Instant::now());
            }
            tell("executing", json!({"node": null}));
        }
    }
}

impl World {
    fn outputs(&mut self, graph: &Value, fate: &Fate) -> (Value, Vec<String>) {
        if let Some((_, outputs)) = self.cache.as_ref().filter(|(cached, _)| cached == graph) {
            return (
                outputs.clone(),
                graph.as_object().unwrap().keys().cloned().collect(),
            );
        }
        let mut outputs = json!({});
        for (id, node) in graph.as_object().unwrap() {
            let kind = match node["class_type"].as_str().unwrap() {
                _ if matches!(fate, Fate::GivesNothing) => continue,
                "PreviewImage" => "temp",
                class if class.contains("Save") => "output",
                _ => continue,
            };
            let count = match fate {
                Fate::Batch(count) => *count,
                Fate::AlsoGives(_) => 2,
                _ => 1,
            };
            let [width, height] =
                ["width", "height"].map(|side| input(graph, side).as_u64().unwrap_or(64) as u32);
            let files = (0..count).map(|place| {
                let name = format!("{kind} #{}.png", uuid::Uuid::new_v4());
                let picture = match fate {
                    Fate::Gives(bytes) => Some(bytes.clone()),
                    Fate::AlsoGives(other) if place == 0 => other.clone(),
                    _ => Some(with_text(
                        paint(width, height, &name),
                        "prompt",
                        &graph.to_string(),
                    )),
                };
                self.files
                    .extend(picture.map(|picture| (name.clone(), picture)));
                json!({"filename": name, "subfolder": "", "type": kind})
            });
            outputs[id] = json!({"images": files.collect::<Value>()});
        }
        self.cache = Some((graph.clone(), outputs.clone()));
        (outputs, Vec::new())
    }

    fn view(&mut self, name: &str) -> Result<Bytes, StatusCode> {
        if self.forgets {
            self.files.remove(name)
        } else {
            self.files.get(name).cloned()
        }
        .ok_or(StatusCode::NOT_FOUND)
    }

    fn recent_jobs(&self) -> Value {
        let from_page = self.page_job.iter().map(|graph| {
            let extra = json!({"extra_pnginfo": {"workflow": {}}});
            (
                "page".to_owned(),
                json!({"prompt": [0, "page", graph, extra]}),
            )
        });
        from_page
            .chain(self.last_job.iter().map(|id| (id.clone(), json!({}))))
            .collect()
    }

    fn queue(&self) -> Value {
        let pending = self
            .pending
            .iter()
            .enumerate()
            .rev()
            .map(|(place, (id, _))| json!([place + 1, id, self.queued_graph, {}, []]));
        json!({"queue_running": self.running.iter().map(|id| json!([0, id, {}, {}, []])).collect::<Value>(), "queue_pending": pending.collect::<Value>()})
    }

    /// As on 0.3.64: once `/free` is acted on, `vram_free` rises at once, and the memory returns later.
    fn stats(&self) -> Value {
        const GB: u64 = 1 << 30;
        let held = if self.card.lock().unwrap().comfy {
            10 * GB
        } else {
            0
        };
        let unused = if self.frees >= 2 { held } else { 0 };
        let device = json!({"type": "cuda", "vram_total": 24 * GB, "vram_free": 23 * GB - held + unused, "torch_vram_total": held, "torch_vram_free": unused});
        json!({"system": {"comfyui_version": "stand-in"}, "devices": [device]})
    }
}

async fn gate(State(shared): State<Shared>, request: Request, next: Next) -> Response {
    let path = request.uri().path().to_owned();
    let hang = {
        let mut world = shared.world();
        if !world.forgets {
            world
                .requests
                .push((path.clone(), request.headers().clone()));
        }
        if request.method() == "GET"
            && world
                .hiccups
                .extract_if(.., |hiccup| *hiccup == path)
                .next()
                .is_some()
        {
            return StatusCode::BAD_GATEWAY.into_response();
        }
        if let Some((_, status)) = world
            .outages
            .iter()
            .find(|(prefix, _)| path.starts_with(prefix))
        {
            return StatusCode::from_u16(*status).unwrap().into_response();
        }
        match (world.hosted, path.as_str()) {
            (Some(up), "/running") => return Json(
                json!({"running": if up { json!([{"model": "comfyui_auto", "state": "ready"}]) } else { json!([]) }}),
            )
            .into_response(),
            (Some(false), "/comfyui/") => world.hosted = Some(true),
            (Some(false), _) => return StatusCode::CONFLICT.into_response(),
            _ => {}
        }
        world
            .hangs
            .clone()
            .filter(|(prefix, _)| path.starts_with(prefix))
    };
    if let Some((_, end)) = hang {
        end.cancelled().await;
    }
    next.run(request).await
}

async fn submit(State(shared): State<Shared>, Json(request): Json<Value>) -> Response {
    let mut world = shared.world();
    let errors = world.node_errors(&request["prompt"]);
    // With one sound output the job is taken, and runs without the broken branch.
    let only_a_saver = errors
        .as_object()
        .unwrap()
        .values()
        .all(|error| error["class_type"] == "SaveImage");
    if !only_a_saver {
        return (
            StatusCode::BAD_REQUEST,
            Json(
                json!({"error": {"message": "Prompt outputs failed validation", "details": ""}, "node_errors": errors}),
            ),
        )
            .into_response();
    }
    let id = request["prompt_id"].as_str().unwrap().to_owned();
    if !world.forgets {
        world.graphs.push(request["prompt"].clone());
    }
    world.pending.push_back((id.clone(), request));
    if !std::mem::replace(&mut world.working, true) {
        tokio::spawn(shared.clone().work());
    }
    Json(json!({"prompt_id": id, "number": 0, "node_errors": errors})).into_response()
}

/// Like an old ComfyUI, it stops whoever is running.
async fn interrupt(State(shared): State<Shared>, Json(body): Json<Value>) {
    let mut world = shared.world();
    world
        .interrupts
        .push(body["prompt_id"].as_str().unwrap_or("anyone").into());
    world.interrupt.cancel();
}

/// The first `/free` after a job is missed.
async fn free(State(shared): State<Shared>, Json(body): Json<Value>) {
    let mut world = shared.world();
    if world.keeps_models && body["free_memory"] != true {
        return;
    }
    world.frees += 1;
    if world.frees >= 2 && !world.working {
        let shared = shared.clone();
        tokio::spawn(async move {
            sleep(Duration::from_millis(200)).await;
            let world = shared.world();
            world.card.lock().unwrap().comfy &= world.frees < 2;
        });
    }
}

async fn upload(State(shared): State<Shared>, mut form: Multipart) -> Json<Value> {
    let (mut kind, mut bytes) = ("input".to_owned(), Bytes::new());
    while let Some(field) = form.next_field().await.unwrap() {
        if field.name() == Some("type") {
            kind = field.text().await.unwrap()
        } else {
            bytes = field.bytes().await.unwrap()
        }
    }
    let mut world = shared.world();
    if !world.forgets {
        world.uploads.push((kind.clone(), bytes));
    }
    Json(json!({"name": "renamed (1).png", "subfolder": "", "type": kind}))
}

async fn socket(
    State(shared): State<Shared>,
    Query(query): Query<HashMap<String, String>>,
    upgrade: WebSocketUpgrade,
) -> Response {
    if shared.world().no_socket {
        return StatusCode::NOT_FOUND.into_response();
    }
    let (sender, mut events) = mpsc::unbounded_channel();
    shared
        .world()
        .sockets
        .insert(query["clientId"].clone(), sender);
    upgrade.on_upgrade(async move |mut socket| {
        while let Some(event) =
            tokio::select! { event = events.recv() => event, _ = socket.recv() => None }
        {
            let _ = socket.send(event.into()).await;
        }
        shared.world().sockets.remove(&query["clientId"]);
    })
}
