//! Which request goes where.

use std::sync::Arc;

use hyper::{
    Method, Request, StatusCode,
    body::Incoming,
    header::{self, HeaderValue},
};

use super::{
    access::{self, Needs},
    body,
    images::{self, Door},
    own, proxy,
};
use crate::{
    api::Dialect,
    app::App,
    chat,
    config::Delivery,
    net::{self, Failure, Response},
    pictures,
    upstream::forward,
    workflow::Purpose,
};

enum Route {
    /// With the delivery that the base URL chose.
    Chat(Arc<dyn Dialect>, Option<Delivery>),
    Images(Door),
    /// How SillyTavern asks whether there is a server for images.
    ImagesProbe,
    WorkflowList,
    /// With the length of the base URL's prefix, which the upstream does not get.
    Proxy {
        prefix: usize,
    },
    Own,
}

/// What a base URL asks of us.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Base {
    Drawing(Option<Delivery>),
    /// For a frontend's image settings, whose list of models is that of the workflows.
    Images,
    Off,
}

pub(super) async fn handle(app: &Arc<App>, request: Request<Incoming>) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    let path = split_base(request.uri().path()).map(|(_, rest)| rest);
    let dialect = path.and_then(|path| app.dialects.at(path));
    let mut response = match dispatch(app, request).await {
        Ok(response) => response,
        Err(failure) => {
            let mut response = failure.into_response_as(|error| match dialect {
                Some(dialect) => dialect.shape_error(error),
                None => error,
            });
            if response.status() == StatusCode::FORBIDDEN {
                // A page that is refused may not read why.
                return response;
            }
            if response.status() == StatusCode::UNAUTHORIZED {
                let challenge = HeaderValue::from_static("Basic realm=\"drawthru\"");
                response
                    .headers_mut()
                    .insert(header::WWW_AUTHENTICATE, challenge);
            }
            response
        }
    };
    if let Some(origin) = origin {
        access::allow_origin(response.headers_mut(), origin);
    }
    response
}

/// The upstream would resolve dot segments, and so turn `/v1/../logs` into a path that we had not judged.
fn has_dot_segment(path: &str) -> bool {
    path.contains(['.', '%', '\\']) && {
        let decoded = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
        path.contains('\\')
            || decoded
                .split(['/', '\\'])
                .any(|segment| matches!(segment, "." | ".."))
    }
}

/// Whether a chat's client needs this path. The others are the upstream's own pages and controls.
fn is_api(path: &str) -> bool {
    const OLLAMA: [&str; 4] = ["/api/chat", "/api/tags", "/api/show", "/api/version"];
    path == "/v1" || path.starts_with("/v1/") || OLLAMA.contains(&path)
}

/// The base URL that a path is under, and the rest of the path. None for one of our own pages.
fn split_base(path: &str) -> Option<(Base, &str)> {
    let Some(own) = path
        .strip_prefix("/drawthru")
        .filter(|own| own.is_empty() || own.starts_with('/'))
    else {
        return Some((Base::Drawing(None), path));
    };
    let own = own.strip_prefix('/')?;
    let (name, rest) = own.split_at(own.find('/').unwrap_or(own.len()));
    let base = match name {
        "off" => Base::Off,
        "images" => Base::Images,
        name => Base::Drawing(Some(name.to_owned().try_into().ok()?)),
    };
    Some((base, rest))
}

/// A base URL may lack its `/v1`.
fn images_route(base: Base, method: &Method, path: &str) -> Option<Route> {
    match (method, path.strip_prefix("/v1").unwrap_or(path)) {
        _ if base == Base::Off => None,
        (&Method::POST, "/images/generations") => Some(Route::Images(Door::OpenAi(Purpose::Draw))),
        (&Method::POST, "/images/edits") => Some(Route::Images(Door::OpenAi(Purpose::Edit))),
        (&Method::POST, "/sdapi/v1/txt2img") => Some(Route::Images(Door::Txt2Img)),
        (&Method::OPTIONS, "/images/generations") => Some(Route::ImagesProbe),
        (&Method::GET, "/models") if base == Base::Images => Some(Route::WorkflowList),
        _ => None,
    }
}

fn route(app: &App, method: &Method, path: &str) -> (Route, Needs) {
    let Some((base, rest)) = split_base(path) else {
        let needs = match path {
            "/drawthru/draw" if method == Method::POST => {
                return (Route::Images(Door::Own), Needs::AnyKey);
            }
            "/drawthru/health" => Needs::NoKey,
            "/drawthru/check" => Needs::OwnersKey,
            _ if path.starts_with(pictures::PATH) => Needs::Nothing,
            _ => Needs::AnyKey,
        };
        return (Route::Own, needs);
    };
    if let (Base::Drawing(delivery), &Method::POST, Some(dialect)) =
        (base, method, app.dialects.at(rest))
    {
        return (Route::Chat(dialect.clone(), delivery), Needs::AnyKey);
    }
    if app.config.draw.images_api
        && let Some(route) = images_route(base, method, rest)
    {
        return (route, Needs::AnyKey);
    }
    let needs = if is_api(rest) {
        Needs::AnyKey
    } else {
        Needs::OwnersKey
    };
    (
        Route::Proxy {
            prefix: path.len() - rest.len(),
        },
        needs,
    )
}

async fn dispatch(app: &Arc<App>, mut request: Request<Incoming>) -> Result<Response, Failure> {
    let path = request.uri().path();
    if !path.starts_with('/') || has_dot_segment(path) {
        return Err(Failure::client(
            StatusCode::BAD_REQUEST,
            "the path must begin with / and have no dot segment or backslash",
        ));
    }
    let (route, needs) = route(app, request.method(), path);
    if request.method() == Method::OPTIONS
        && request
            .headers()
            .contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
    {
        access::admit(&app.config, Needs::NoKey, &mut request)?;
        return Ok(net::respond(
            StatusCode::NO_CONTENT,
            access::preflight(request.headers()),
            net::full(""),
        ));
    }
    let caller = access::admit(&app.config, needs, &mut request)?;
    // The rarer routes are boxed, so that a connection is not as large as the largest.
    match route {
        Route::Own => Box::pin(own::handle(app, request, caller.rank)).await,
        Route::Images(door) => Ok(Box::pin(images::handle(app, request, caller, door)).await),
        Route::ImagesProbe => {
            let allowed = [(header::ALLOW, HeaderValue::from_static("OPTIONS, POST"))];
            Ok(net::respond(
                StatusCode::NO_CONTENT,
                allowed.into_iter().collect(),
                net::full(""),
            ))
        }
        Route::WorkflowList => Ok(images::list_workflows(app)),
        Route::Proxy { prefix } => Box::pin(proxy::handle(app, request, prefix)).await,
        Route::Chat(dialect, delivery) => {
            let (head, body) = request.into_parts();
            let mut headers = head.headers;
            let host = headers
                .remove(header::HOST)
                .unwrap_or(HeaderValue::from_static(""));
            forward::outbound(&mut headers);
            let client = chat::Client {
                target: app
                    .upstream
                    .chat_target(dialect.features().path, head.uri.query())?,
                dialect,
                headers,
                host,
                delivery,
                caller,
            };
            chat::respond(app.chats.clone(), client, body::read(body).await?).await
        }
    }
}
