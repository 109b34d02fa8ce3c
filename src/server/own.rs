//! `/drawthru/…`: pictures, health, metrics and the status page.

use futures_util::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    Method, Request, StatusCode,
    body::{Frame, Incoming},
    header::{self, HeaderName, HeaderValue},
};
use serde_json::{Value, json};
use tokio_util::io::ReaderStream;

use crate::{
    app::App,
    check,
    gpu::Tenant,
    net::{self, Failure, Response, typed},
    pictures::{self, Id},
    upstream,
    workflow::Purpose,
};

const PAGE: &str = include_str!("status.html");

fn with(mut response: Response, headers: &[(&'static str, &'static str)]) -> Response {
    response
        .headers_mut()
        .extend(headers.iter().map(|(name, value)| {
            (
                HeaderName::from_static(name),
                HeaderValue::from_static(value),
            )
        }));
    response
}

fn fresh_json(value: &Value) -> Response {
    with(
        typed(StatusCode::OK, "application/json", value.to_string()),
        &[("cache-control", "no-store")],
    )
}

pub(super) async fn handle(app: &App, request: Request<Incoming>) -> Result<Response, Failure> {
    let (head, _) = request.into_parts();
    if ![Method::GET, Method::HEAD].contains(&head.method) {
        let why = "nothing here takes that method; the base URLs are /v1 and /drawthru/{off,link,attachment,inline}/v1";
        return Err(Failure::client(StatusCode::METHOD_NOT_ALLOWED, why));
    }
    Ok(match head.uri.path() {
        "/drawthru" => with(
            typed(StatusCode::PERMANENT_REDIRECT, "text/plain", ""),
            &[("location", "drawthru/")],
        ),
        "/drawthru/" => {
            let policy = "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src \
                          'unsafe-inline'; img-src data:";
            with(
                typed(StatusCode::OK, "text/html; charset=utf-8", PAGE),
                &[("content-security-policy", policy)],
            )
        }
        "/drawthru/health" => fresh_json(&json!({"status": "ok"})),
        "/drawthru/status" => fresh_json(&status(app)),
        "/drawthru/check" => fresh_json(&json!(
            check::run(app, &upstream::credentials(&head.headers)).await
        )),
        "/drawthru/metrics" => {
            app.metrics.held.set(
                app.gpu
                    .status()
                    .map_or(0, |status| status.borrow().requests_waiting as i64),
            );
            typed(
                StatusCode::OK,
                "application/openmetrics-text; version=1.0.0; charset=utf-8",
                app.metrics.text(),
            )
        }
        path => {
            let id = path.strip_prefix(pictures::PATH).and_then(Id::parse);
            picture(
                app,
                id.ok_or(Failure::client(
                    StatusCode::NOT_FOUND,
                    "there is nothing at this path",
                ))?,
                &head.headers,
            )
            .await?
        }
    })
}

async fn picture(app: &App, id: Id, headers: &header::HeaderMap) -> Result<Response, Failure> {
    let (file, length) = app.store.open(id).await.map_err(|why| match why.kind() {
        std::io::ErrorKind::NotFound => {
            Failure::client(StatusCode::NOT_FOUND, "there is no such picture")
        }
        kind => Failure::new(
            StatusCode::INTERNAL_SERVER_ERROR,
            net::Side::Proxy,
            format!("the picture cannot be read: {kind}"),
        ),
    })?;
    // A picture never changes, so its id is its tag.
    let tag = format!("\"{id}\"");
    let mut response = typed(StatusCode::NOT_MODIFIED, id.format.mime(), "");
    if !net::header(headers, header::IF_NONE_MATCH).contains(&tag) {
        let pieces = ReaderStream::with_capacity(file, net::PIECE).map_ok(Frame::data);
        *response.status_mut() = StatusCode::OK;
        *response.body_mut() = StreamBody::new(pieces).boxed_unsync();
        response
            .headers_mut()
            .insert(header::CONTENT_LENGTH, length.into());
    }
    response
        .headers_mut()
        .extend(HeaderValue::try_from(tag).map(|tag| (header::ETAG, tag)));
    let headers = [
        ("cache-control", "private, max-age=31536000, immutable"),
        // llama.cpp's UI shows no picture without this.
        ("cross-origin-resource-policy", "cross-origin"),
        ("x-content-type-options", "nosniff"),
    ];
    Ok(with(response, &headers))
}

/// What the status page shows. Never a prompt or a picture.
fn status(app: &App) -> Value {
    app.catalog.note_demand();
    let snapshot = app.catalog.snapshot();
    let workflows = snapshot.workflows.iter().map(|workflow| {
        json!({
            "name": workflow.name,
            "description": workflow.description,
            "edits": workflow.purpose() == Purpose::Edit,
            "origin": workflow.origin.to_string(),
            "traced": workflow.traced,
            // The doubts themselves may quote a workflow's texts, so only the check has them.
            "doubts": workflow.doubts.len(),
        })
    });
    let gpu = app.gpu.status().map(|status| *status.borrow()).map(|now| {
        let holder = if now.holder == Tenant::Comfy {
            "comfyui"
        } else {
            "upstream"
        };
        json!({
            "holder": holder,
            "changing_hands": now.changing_hands,
            "working": now.working,
            "requests_waiting": now.requests_waiting,
            "drawings_waiting": now.drawings_waiting,
        })
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "base_url": app.config.public_base().map(|base| format!("{base}/v1")),
        "workflows": workflows.collect::<Value>(),
        "drawings": app.metrics.drawings_in_progress.get(),
        "gpu": gpu,
    })
}
