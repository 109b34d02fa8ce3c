//! Who may ask for what.

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{
    Request, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use subtle::ConstantTimeEq;

use crate::{
    config::{Config, Endpoint},
    net::{
        Failure, header,
        hosts::{host_name, is_loopback, is_public_name, public_arrival},
    },
    pictures::{Caller, Rank},
    upstream::KEY_HEADERS,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    /// A picture: knowing its address is the permission.
    Nothing,
    /// The health route and preflights, which tell nothing and spend nothing.
    NoKey,
    AnyKey,
    /// The upstream's UI, logs and captured prompts, and our check of the setup.
    OwnersKey,
}

/// Lets a request in, and takes our key out of it. Returns who it is from.
pub(super) fn admit<B>(
    config: &Config,
    needs: Needs,
    request: &mut Request<B>,
) -> Result<Caller, Failure> {
    if needs == Needs::Nothing {
        return Ok(Caller::default());
    }
    if config.api_keys.is_empty() {
        check_host(config, request.headers())?;
        if needs != Needs::NoKey && !config.allow_anonymous {
            check_not_public(request.headers())?;
        }
        check_origin(config, request)?;
        let key = KEY_HEADERS
            .iter()
            .find_map(|name| request.headers().get(name));
        return Ok(Caller {
            key: key.cloned(),
            rank: Rank::Owner,
        });
    }
    if needs == Needs::NoKey {
        return Ok(Caller::default());
    }
    let place = place_of_key(config, request)?;
    if place > 0 && needs == Needs::OwnersKey {
        return Err(Failure::client(
            StatusCode::FORBIDDEN,
            "only the first of api_keys opens this path",
        ));
    }
    for name in &KEY_HEADERS {
        request.headers_mut().remove(name);
    }
    Ok(Caller {
        key: config.api_keys[place].bearer(),
        rank: if place == 0 { Rank::Owner } else { Rank::Guest },
    })
}

/// Which of `api_keys` the request presents.
fn place_of_key<B>(config: &Config, request: &Request<B>) -> Result<usize, Failure> {
    let headers = request.headers();
    let (scheme, token) = header(headers, header::AUTHORIZATION)
        .split_once(' ')
        .unwrap_or_default();
    let basic = if scheme.eq_ignore_ascii_case("basic") {
        token.trim()
    } else {
        ""
    };
    let login = BASE64_STANDARD.decode(basic).unwrap_or_default();
    let bearer = if scheme.eq_ignore_ascii_case("bearer") {
        token.trim()
    } else {
        ""
    };
    let place = |given: &[u8]| {
        config
            .api_keys
            .iter()
            .position(|key| key.as_bytes().ct_eq(given).into())
    };
    let typed = [bearer, header(headers, &KEY_HEADERS[1]).trim()]
        .into_iter()
        .filter_map(|given| place(given.as_bytes()))
        .min();
    let remembered = login
        .splitn(2, |&byte| byte == b':')
        .filter_map(place)
        .min();
    if typed.is_none() && remembered.is_some() {
        // A browser sends a remembered password along with a request that any site has it make.
        check_origin(config, request)?;
    }
    typed.or(remembered).ok_or_else(|| {
        Failure::client(
            StatusCode::UNAUTHORIZED,
            "the API key is missing or is not one of api_keys",
        )
    })
}

fn forbidden(message: String) -> Failure {
    Failure::client(StatusCode::FORBIDDEN, message)
}

/// A public name that leads here is a web page's, rebound to this address, unless it is that of `public_url`.
fn check_host(config: &Config, headers: &HeaderMap) -> Result<(), Failure> {
    let name = host_name(header(headers, header::HOST));
    let own = config
        .public_url
        .as_ref()
        .and_then(|public| public.url.host_str());
    if !is_public_name(name) || own.is_some_and(|own| own.eq_ignore_ascii_case(name)) {
        return Ok(());
    }
    Err(forbidden(format!(
        "the host name {name} is not known here; set api_keys, or else public_url and allow_anonymous"
    )))
}

/// A reverse proxy on this machine opens a loopback address to the world.
fn check_not_public(headers: &HeaderMap) -> Result<(), Failure> {
    match public_arrival(headers) {
        None => Ok(()),
        Some(arrival) => Err(forbidden(format!(
            "this request came {arrival}; set api_keys, or allow_anonymous = true to let everybody in"
        ))),
    }
}

fn check_origin<B>(config: &Config, request: &Request<B>) -> Result<(), Failure> {
    let headers = request.headers();
    let refused = |who: &str| {
        Err(forbidden(format!(
            "requests from {who} are refused; add the origin to allowed_origins"
        )))
    };
    if headers.contains_key(header::ORIGIN) {
        let origin = header(headers, header::ORIGIN);
        return if is_allowed(config, origin, headers) {
            Ok(())
        } else {
            refused(origin)
        };
    }
    // An image tag or a link on a foreign page names no origin, and a GET can load or unload a model.
    let is_foreign = match header(headers, "sec-fetch-site") {
        "cross-site" => true,
        "same-origin" | "none" => false,
        // Browsers send these headers only to https and to loopback.
        _ => referring_origin(headers).is_some_and(|origin| !is_allowed(config, &origin, headers)),
    };
    if is_foreign && !opens_a_page(request) {
        refused("another site")
    } else {
        Ok(())
    }
}

/// The origin of the page from which a browser was sent here. Some scripts name their home page there too.
fn referring_origin(headers: &HeaderMap) -> Option<String> {
    if !header(headers, header::USER_AGENT).starts_with("Mozilla/") {
        return None;
    }
    Some(
        url::Url::parse(header(headers, header::REFERER))
            .ok()?
            .origin()
            .ascii_serialization(),
    )
}

/// Whether this is a visit to one of the pages that do nothing until they are used. A query can make llama.cpp's page
/// send a prompt.
fn opens_a_page<B>(request: &Request<B>) -> bool {
    let is_page = matches!(
        request.uri().path(),
        "/" | "/index.html" | "/ui" | "/ui/" | "/drawthru" | "/drawthru/"
    );
    let is_visit = matches!(header(request.headers(), "sec-fetch-dest"), "document" | "");
    is_page && is_visit && request.uri().query().is_none()
}

fn is_allowed(config: &Config, origin: &str, headers: &HeaderMap) -> bool {
    let is_ours = origin.split_once("://").is_some_and(|(scheme, authority)| {
        let is_web = ["http", "https"]
            .iter()
            .any(|web| scheme.eq_ignore_ascii_case(web));
        !is_web
            || is_loopback(host_name(authority))
            || authority.eq_ignore_ascii_case(header(headers, header::HOST))
    });
    let own = config.public_url.as_ref().map(Endpoint::origin);
    let mut listed = config.allowed_origins.iter().map(String::as_str).chain(own);
    is_ours
        || listed.any(|allowed| {
            allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin)
        })
}

/// With keys, any page that has one may call. Credentials are never allowed, so a page cannot borrow the browser's.
pub(super) fn allow_origin(response: &mut HeaderMap, origin: HeaderValue) {
    response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.insert(
        header::ACCESS_CONTROL_EXPOSE_HEADERS,
        HeaderValue::from_static("*"),
    );
    response.append(header::VARY, HeaderValue::from_static("Origin"));
}

/// The headers that answer a preflight.
pub(super) fn preflight(request: &HeaderMap) -> HeaderMap {
    let echoed = [
        (
            header::ACCESS_CONTROL_REQUEST_METHOD,
            header::ACCESS_CONTROL_ALLOW_METHODS,
        ),
        (
            header::ACCESS_CONTROL_REQUEST_HEADERS,
            header::ACCESS_CONTROL_ALLOW_HEADERS,
        ),
    ];
    let mut headers: HeaderMap = echoed
        .into_iter()
        .filter_map(|(asked, allowed)| Some((allowed, request.get(asked)?.clone())))
        .collect();
    headers.insert(
        header::ACCESS_CONTROL_MAX_AGE,
        HeaderValue::from_static("600"),
    );
    headers.insert(
        "access-control-allow-private-network",
        HeaderValue::from_static("true"),
    );
    headers
}
