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
    net::{self, Failure, Response, typed},
    pictures::{self, Id, Rank},
    status, upstream,
};

/// The status page needs nothing from elsewhere, and no other page may frame it.
const PAGE_POLICY: &str = "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'";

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

fn page_file(content_type: &'static str, text: &'static str) -> Response {
    let headers = [
        ("content-security-policy", PAGE_POLICY),
        ("cache-control", "no-cache"),
    ];
    with(typed(StatusCode::OK, content_type, text), &headers)
}

async fn metrics(app: &App) -> Response {
    // This brings the gauges of the servers up to date.
    app.monitor.servers().await;
    let held = app
        .gpu
        .status()
        .map_or(0, |status| status.borrow().requests_waiting);
    app.metrics.held.set(held as i64);
    let content_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    typed(StatusCode::OK, content_type, app.metrics.text())
}

pub(super) async fn handle(
    app: &App,
    request: Request<Incoming>,
    rank: Rank,
) -> Result<Response, Failure> {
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
        "/drawthru/" => page_file("text/html; charset=utf-8", include_str!("page/index.html")),
        "/drawthru/page.css" => page_file("text/css; charset=utf-8", include_str!("page/page.css")),
        "/drawthru/page.js" => page_file(
            "text/javascript; charset=utf-8",
            include_str!("page/page.js"),
        ),
        "/drawthru/health" => fresh_json(&json!({"status": "ok"})),
        "/drawthru/status" => fresh_json(&status::read(app, rank).await),
        "/drawthru/check" => fresh_json(&json!(
            check::run(app, &upstream::credentials(&head.headers)).await
        )),
        "/drawthru/metrics" => metrics(app).await,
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
