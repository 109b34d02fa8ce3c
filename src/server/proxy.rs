//! Every request that we do not read.

use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{CONTENT_TYPE, UPGRADE},
};

use super::body;
use crate::{
    draw::Studio,
    net::{Failure, Response, header},
    openai::request::parse_body,
    upstream::{Payload, forward},
};

/// POSTs that load no model: those of llama-swap, Ollama, llama.cpp and LM Studio.
const ADMIN: [&str; 14] = [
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
const LOADING: [&str; 4] = ["/props", "/upstream/", "/v1/audio/voices", "/sdapi/v1/loras"];

fn can_load_a_model(method: &Method, path: &str) -> bool {
    let under = |routes: &[&str]| routes.iter().any(|route| path.starts_with(route));
    under(&LOADING) || (method == Method::POST && !under(&ADMIN))
}

/// The model that a path or its query names.
fn model_in(url: &hyper::Uri) -> Option<String> {
    let in_path = url.path().strip_prefix("/upstream/").and_then(|rest| rest.split('/').next());
    let in_path = in_path.map(|id| percent_encoding::percent_decode_str(id).decode_utf8_lossy());
    Some(
        in_path
            .or_else(|| Some(url::form_urlencoded::parse(url.query()?.as_bytes()).find(|(key, _)| key == "model")?.1))?
            .into_owned(),
    )
}

pub(super) async fn handle(
    studio: &Studio,
    mut request: Request<Incoming>,
    prefix: usize,
) -> Result<Response, Failure> {
    studio.metrics.forwarded.inc();
    let protocol = request
        .headers()
        .get(UPGRADE)
        .filter(|protocol| protocol.as_bytes().eq_ignore_ascii_case(b"websocket"))
        .cloned();
    let upgrade = protocol.is_some().then(|| hyper::upgrade::on(&mut request));
    let (mut head, incoming) = request.into_parts();
    let target = head.uri.path_and_query().and_then(|target| target.as_str().get(prefix..)).unwrap_or("/");
    let url = studio.upstream.target_for(target)?;
    forward::outbound(&mut head.headers);
    if let Some(protocol) = protocol {
        forward::ask_for_upgrade(&mut head.headers, protocol);
    }

    let takes_turn = upgrade.is_none() && can_load_a_model(&head.method, target);
    let mut model = model_in(&url).unwrap_or_default();
    let payload = if takes_turn && studio.gpu.minds_the_model() && header(&head.headers, CONTENT_TYPE).contains("json")
    {
        let whole = body::read(incoming).await?;
        model = parse_body(&whole).ok().and_then(|root| Some(root.get("model")?.text()?.into_owned())).unwrap_or(model);
        Payload::Whole(vec![whole])
    } else {
        body::pass(incoming).await?
    };
    let share = if takes_turn { studio.gpu.for_upstream(&model).await? } else { None };
    let response = studio.upstream.send(head.method.clone(), &url, &head.headers, payload).await?;
    Ok(match upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        Some(upgrade) => forward::tunnel(response, upgrade),
        // Once a GET is answered its model is loaded, and its body may be a log that never ends.
        None => forward::relay(response, crate::gpu::progress_of(share.filter(|_| head.method != Method::GET))),
    })
}
