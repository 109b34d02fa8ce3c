//! Every request that we do not read.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{
    Method, Request, StatusCode, Uri,
    body::{Body, Incoming},
    header::{CONTENT_TYPE, UPGRADE},
};

use percent_encoding::percent_decode_str;

use super::{body, form::Form};
use crate::{
    api::{self, LONGEST_MODEL, completions::Completions},
    app::App,
    chat::{
        MAX_BODY,
        words::{self, Sender},
    },
    gpu,
    net::{Failure, Response, header},
    tasks,
    upstream::{Payload, forward},
};

const ANTHROPIC_CHAT: &str = "/v1/messages";

/// POSTs that load no model: those of llama-swap, Ollama, llama.cpp and LM Studio.
const ADMIN: &[&str] = &[
    "/v1/streams/lookup",
    "/v1/chat/completions/control",
    "/api/models/unload",
    "/api/inflight",
    "/api/profiles",
    "/unload",
    "/api/show",
    "/api/pull",
    "/api/push",
    "/api/copy",
    "/api/create",
    "/api/blobs",
    "/models/unload",
    "/tools",
    "/api/v1/models/unload",
    "/api/v1/models/download",
];
/// GETs for which llama-swap loads one.
const LOADING: &[&str] = &[
    "/props",
    "/upstream/",
    "/v1/audio/voices",
    "/sdapi/v1/loras",
];
/// Lists, logs and pages, where a `model` in the query is only a filter. Elsewhere llama.cpp's router loads it.
const LISTING: &[&str] = &["/v1/models", "/models", "/api/", "/logs", "/ui"];

fn can_load_a_model(method: &Method, path: &str, query: &str) -> bool {
    let path = percent_decode_str(path).decode_utf8_lossy();
    let under = |routes: &[&str]| routes.iter().any(|route| path.starts_with(route));
    if under(LOADING) {
        true
    } else if method == Method::POST {
        !under(ADMIN)
    } else {
        path != "/" && !under(LISTING) && model_in_query(query.as_bytes()).is_some()
    }
}

fn model_in_query(query: &[u8]) -> Option<String> {
    let (_, model) = url::form_urlencoded::parse(query).find(|(key, _)| key == "model")?;
    Some(model.into_owned())
}

fn model_in_url(url: &Uri) -> Option<String> {
    match url
        .path()
        .strip_prefix("/upstream/")
        .and_then(|rest| rest.split('/').next())
    {
        Some(id) => Some(percent_decode_str(id).decode_utf8_lossy().into_owned()),
        None => model_in_query(url.query()?.as_bytes()),
    }
}

/// The model that a body names: in a multipart form, in JSON whatever its label, or in a plain form.
fn model_in_body(content_type: &str, body: Bytes) -> Option<String> {
    if let Some(mut form) = Form::new(content_type, &body) {
        let (_, model) = form.find_map(|field| field.ok().filter(|(name, _)| name == "model"))?;
        return Some(String::from_utf8_lossy(model.as_ref()).into_owned());
    }
    match api::model_in(&body) {
        None if content_type.contains("urlencoded") && !body.starts_with(b"{") => {
            model_in_query(&body)
        }
        in_json => in_json,
    }
}

/// Says why a command that was sent to Anthropic's API draws nothing. Its messages read like those of a chat completion.
fn log_command(body: Bytes) {
    let request = api::Request::parse(Arc::new(Completions), body, None);
    if request.is_ok_and(|request| words::unanswered_command(&request, Sender::Other).is_some()) {
        tracing::warn!(
            "a drawing command went to the model as plain text, since {ANTHROPIC_CHAT} passes through unchanged; \
             have that client use OpenAI's API or Ollama's"
        );
    }
}

pub(super) async fn handle(
    app: &App,
    mut request: Request<Incoming>,
    prefix: usize,
) -> Result<Response, Failure> {
    app.metrics.forwarded.inc();
    let protocol = request
        .headers()
        .get(UPGRADE)
        .filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        .cloned();
    let mut upgrade = None;
    if protocol.is_some() {
        upgrade = Some(hyper::upgrade::on(&mut request));
    }
    let (mut head, incoming) = request.into_parts();
    let target = head
        .uri
        .path_and_query()
        .and_then(|target| target.as_str().get(prefix..))
        .filter(|target| target.starts_with('/'))
        .unwrap_or("/");
    let url = app.upstream.target_for(target)?;
    forward::outbound(&mut head.headers);
    if let Some(protocol) = protocol {
        forward::ask_for_upgrade(&mut head.headers, protocol);
    }

    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let takes_turn = upgrade.is_none() && can_load_a_model(&head.method, path, query);
    let mut model = model_in_url(&url);
    // An upload that is too large to read is passed on all the same, and takes a turn whatever its model.
    let is_readable = !incoming.is_end_stream() && incoming.size_hint().lower() <= MAX_BODY as u64;
    let is_anthropic_chat = path == ANTHROPIC_CHAT;
    let payload = if takes_turn && (app.gpu.minds_the_model() || is_anthropic_chat) && is_readable {
        let whole = body::read(incoming).await?;
        if is_anthropic_chat {
            let copy = whole.clone();
            tasks::by_size(whole.len(), move || log_command(copy)).await;
        }
        let content_type = header(&head.headers, CONTENT_TYPE).to_owned();
        let copy = whole.clone();
        model = tasks::by_size(whole.len(), move || model_in_body(&content_type, copy))
            .await
            .filter(|name| name.len() <= LONGEST_MODEL)
            .or(model);
        Payload::Whole(vec![whole])
    } else {
        body::pass(incoming).await?
    };
    let mut lease = None;
    if takes_turn {
        let model = model.unwrap_or_default();
        app.gpu.note_chat(&model);
        lease = app.gpu.for_upstream(&model, &head.headers).await?;
    }
    let response = app
        .upstream
        .send(head.method.clone(), &url, &head.headers, payload)
        .await?;
    if let Some(upgrade) = upgrade
        && response.status() == StatusCode::SWITCHING_PROTOCOLS
    {
        return Ok(forward::tunnel(response, upgrade));
    }
    // Once a GET is answered its model is loaded, and its body may be a log that never ends.
    if head.method == Method::GET {
        lease = None;
    }
    Ok(forward::relay(response, gpu::progress_of(lease)))
}
