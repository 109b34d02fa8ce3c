//! drawthru and its two stand-ins, ready for a test.

use std::{fs, path::PathBuf, process::Command};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    answer::Answer,
    support::{
        self, SharedCard,
        comfy::Comfy,
        process::{self, Process},
        upstream::Upstream,
    },
};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_drawthru");
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const CHECKPOINT: &str = include_str!("../../workflows/checkpoint.json");
pub(crate) const SMALL: &str = "[defaults]\nwidth = 64\nheight = 64\n";

pub(crate) struct Rig {
    process: Option<Process>,
    pub(crate) upstream: Upstream,
    pub(crate) comfy: Comfy,
    pub(crate) card: SharedCard,
    pub(crate) home: TempDir,
    pub(crate) http: reqwest::Client,
}

impl Rig {
    /// Not yet started, and with no workflow of the user's.
    pub(crate) fn bare(settings: &str) -> Self {
        let card = SharedCard::default();
        let (upstream, comfy) = (Upstream::start(card.clone()), Comfy::start(card.clone()));
        let rig = Self {
            process: None,
            upstream,
            comfy,
            card,
            home: TempDir::new().unwrap(),
            http: support::client(),
        };
        rig.write("drawthru.toml", settings);
        rig
    }

    /// Not yet started, with the workflow "photo".
    pub(crate) fn prepare(settings: &str) -> Self {
        let rig = Self::bare(settings);
        rig.workflow("photo", CHECKPOINT, SMALL);
        rig
    }

    pub(crate) async fn start(settings: &str) -> Self {
        Self::prepare(settings).run().await
    }

    /// Starts drawthru, or kills it and starts it again.
    pub(crate) async fn run(self) -> Self {
        let mut command = self.command(BINARY);
        self.run_as(&mut command).await
    }

    pub(crate) async fn run_as(mut self, command: &mut Command) -> Self {
        self.process = None;
        self.process = Some(Process::start(command, self.home.path()).await);
        self
    }

    pub(crate) fn command(&self, program: &str) -> Command {
        let mut command = process::command(program, self.home.path());
        command
            .env("DRAWTHRU_UPSTREAM__URL", &self.upstream.server.url)
            .env("DRAWTHRU_COMFYUI__URL", &self.comfy.server.url);
        command.env("DRAWTHRU_LISTEN", "127.0.0.1:0");
        command
    }

    /// Runs a subcommand. Returns whether it succeeded, and all that it printed.
    pub(crate) fn cli(&self, arguments: &[&str]) -> (bool, String) {
        outcome(self.command(BINARY).args(arguments))
    }

    pub(crate) fn process(&mut self) -> &mut Process {
        self.process.as_mut().unwrap()
    }

    pub(crate) fn log(&self) -> String {
        self.process.as_ref().unwrap().log()
    }

    /// A path in the default config and data folder.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        let folder = if cfg!(target_os = "macos") {
            "Library/Application Support/drawthru"
        } else {
            "drawthru"
        };
        self.home.path().join(folder).join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
        self.path(name).display().to_string()
    }

    pub(crate) fn workflow(&self, name: &str, graph: &str, sidecar: &str) {
        self.write(&format!("workflows/{name}.toml"), sidecar);
        self.write(&format!("workflows/{name}.json"), graph);
    }

    pub(crate) fn with_editing(self) -> Self {
        self.workflow(
            "retouch",
            include_str!("../../workflows/checkpoint-edit.json"),
            "[defaults]\nwidth = 128\nheight = 128\ndenoise = 0.6",
        );
        self
    }

    pub(crate) fn stored(&self) -> usize {
        let files = self
            .path("pictures")
            .read_dir()
            .into_iter()
            .flatten()
            .flatten();
        files
            .filter(|file| file.path().extension().is_some_and(|end| end == "png"))
            .count()
    }

    pub(crate) fn url(&self, path: &str) -> String {
        format!("{}{path}", self.process.as_ref().unwrap().url)
    }

    pub(crate) fn get(&self, path: &str) -> reqwest::RequestBuilder {
        self.http.get(self.url(path))
    }

    pub(crate) fn post(&self, path: &str, body: &Value) -> reqwest::RequestBuilder {
        self.http.post(self.url(path)).json(body)
    }

    pub(crate) async fn send(&self, body: &Value) -> Answer {
        answer_to(self.post(CHAT, body)).await
    }

    pub(crate) async fn chat(&self, messages: &[Value]) -> Answer {
        self.send(&streamed(messages)).await
    }

    pub(crate) async fn say(&self, text: &str) -> Answer {
        self.chat(&[user(text)]).await
    }

    /// From a client that has tools of its own.
    pub(crate) async fn say_with_tools(&self, text: &str) -> Answer {
        self.send(&and(streamed(&[user(text)]), their_tools(&["search"])))
            .await
    }

    /// A chat that runs by itself. Aborting the task is the user's Stop.
    pub(crate) fn begin(&self, text: &str) -> tokio::task::JoinHandle<Answer> {
        tokio::spawn(answer_to(self.post(CHAT, &streamed(&[user(text)]))))
    }

    /// The file behind a link, whatever host the link names.
    pub(crate) async fn fetch(&self, link: &str) -> Bytes {
        let path = format!("/drawthru/{}", link.rsplit_once("/drawthru/").unwrap().1);
        self.get(&path)
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap()
            .bytes()
            .await
            .unwrap()
    }

    pub(crate) async fn status(&self) -> Value {
        self.get("/drawthru/status")
            .send()
            .await
            .unwrap()
            .json()
            .await
            .unwrap()
    }

    /// The value of a metric, named with its labels and without its prefix.
    pub(crate) async fn metric(&self, name: &str) -> u64 {
        let metrics = answer_to(self.get("/drawthru/metrics")).await.raw;
        let start = format!("drawthru_{name} ");
        let value = metrics.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap().parse().unwrap()
    }

    pub(crate) async fn until_logged(&self, text: &str) {
        support::until(&format!("the log says {text:?}"), || {
            self.log().contains(text)
        })
        .await;
    }

    /// The names of the workflows on offer.
    pub(crate) async fn offered(&self) -> Vec<String> {
        let status = self.status().await;
        let workflows = status["workflows"].as_array().unwrap().iter();
        workflows
            .map(|workflow| workflow["name"].as_str().unwrap().into())
            .collect()
    }

    /// Gives ComfyUI these model files, and no others.
    pub(crate) fn with_models(self, models: &[&str]) -> Self {
        self.comfy.world().models = models.iter().map(|model| model.to_string()).collect();
        self
    }

    /// Has the model answer the next message with these calls.
    pub(crate) fn will_call(&self, calls: &[(&'static str, Value)]) {
        let calls = calls.to_vec();
        self.upstream
            .first_round(move |request| support::model::says(request, "", &calls));
    }

    /// The files that ComfyUI has been sent since this was last asked.
    pub(crate) fn take_uploads(&self) -> Vec<Bytes> {
        self.comfy
            .world()
            .uploads
            .drain(..)
            .map(|(_, bytes)| bytes)
            .collect()
    }

    /// The record of the picture behind a link.
    pub(crate) fn record(&self, link: &str) -> Value {
        let file = self.path("pictures").join(link.rsplit('/').next().unwrap());
        serde_json::from_slice(&fs::read(file.with_extension("json")).unwrap()).unwrap()
    }

    /// The graph of the latest job.
    pub(crate) fn last_graph(&self) -> Value {
        self.comfy.world().graphs.last().unwrap().clone()
    }

    pub(crate) async fn until_status(&self, condition: impl Fn(&Value) -> bool) {
        let waiting = async {
            while !condition(&self.status().await) {
                tokio::time::sleep(std::time::Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(std::time::Duration::from_secs(60), waiting)
            .await
            .unwrap();
    }

    /// Sends bytes that no HTTP client would, and returns all that comes back.
    pub(crate) async fn raw(&self, request: &str) -> String {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let (mut stream, mut reply) = (self.connect().await, String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    pub(crate) async fn connect(&self) -> tokio::net::TcpStream {
        tokio::net::TcpStream::connect(self.url("").trim_start_matches("http://"))
            .await
            .unwrap()
    }
}

pub(crate) fn outcome(command: &mut Command) -> (bool, String) {
    let output = command.output().unwrap();
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

pub(crate) async fn answer_to(request: reqwest::RequestBuilder) -> Answer {
    Answer::read(request.send().await.unwrap()).await
}

pub(crate) async fn status_of(request: reqwest::RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

/// Reads a stream until it has said `text`, and returns what it has said.
pub(crate) async fn read_until(response: &mut reqwest::Response, text: &str) -> String {
    let mut read = String::new();
    while !read.contains(text) {
        read += std::str::from_utf8(
            &response
                .chunk()
                .await
                .unwrap()
                .unwrap_or_else(|| panic!("no {text:?} in {read}")),
        )
        .unwrap();
    }
    read
}

pub(crate) fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

pub(crate) fn assistant(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

pub(crate) fn data_url(png: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(png))
}

pub(crate) fn decode(data_url: &str) -> image::DynamicImage {
    image::load_from_memory(
        &BASE64_STANDARD
            .decode(data_url.rsplit(',').next().unwrap())
            .unwrap(),
    )
    .unwrap()
}

pub(crate) fn with_image(text: &str, url: &str) -> Value {
    json!({"role": "user", "content": [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]})
}

pub(crate) fn with_images(text: &str, urls: &[String]) -> Value {
    let images = urls
        .iter()
        .map(|url| json!({"type": "image_url", "image_url": {"url": url}}));
    let parts: Value = [json!({"type": "text", "text": text})]
        .into_iter()
        .chain(images)
        .collect();
    json!({"role": "user", "content": parts})
}

/// The model files of Flux.2 klein, which takes several pictures.
pub(crate) const KLEIN: [&str; 3] = [
    "diffusion_models/flux-2-klein-4b.safetensors",
    "text_encoders/qwen_3_4b.safetensors",
    "vae/flux2-vae.safetensors",
];

pub(crate) fn encoded(
    image: impl Into<image::DynamicImage>,
    format: image::ImageFormat,
) -> Vec<u8> {
    let mut file = std::io::Cursor::new(Vec::new());
    image.into().write_to(&mut file, format).unwrap();
    file.into_inner()
}

pub(crate) fn streamed(messages: &[Value]) -> Value {
    json!({"model": "m", "stream": true, "messages": messages})
}

/// `body` with more fields.
pub(crate) fn and(mut body: Value, more: Value) -> Value {
    body.as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    body
}

pub(crate) fn whole(messages: &[Value]) -> Value {
    and(streamed(messages), json!({"stream": false}))
}

pub(crate) fn their_tools(names: &[&str]) -> Value {
    json!({"tools": names.iter().map(|name| json!({"type": "function", "function": {"name": name}})).collect::<Value>()})
}

pub(crate) fn draw(prompt: &str) -> (&'static str, Value) {
    ("draw_picture", json!({"prompt": prompt}))
}

pub(crate) fn recorded(name: &str) -> String {
    fs::read_to_string(format!(
        "{}/tests/fixtures/recorded/{name}.sse",
        env!("CARGO_MANIFEST_DIR")
    ))
    .unwrap()
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts
        .iter()
        .for_each(|part| assert!(text.contains(part), "no {part:?} in {text}"));
}

#[track_caller]
pub(crate) fn assert_lacks(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    parts
        .iter()
        .for_each(|part| assert!(!text.contains(part), "{part:?} in {text}"));
}
