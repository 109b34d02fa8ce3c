//! Who may ask for what.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{
    StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use subtle::ConstantTimeEq;

use crate::{
    config::Config,
    net::{Failure, header},
    upstream::KEY_HEADERS,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Needs {
    /// A picture: knowing its address is the permission.
    Nothing,
    NoKey,
    AnyKey,
    /// The upstream's UI, logs and captured prompts.
    OwnersKey,
}

/// Lets a request in, and takes our key out of it.
pub(super) fn admit(config: &Config, needs: Needs, headers: &mut HeaderMap) -> Result<(), Failure> {
    match needs {
        Needs::Nothing => return Ok(()),
        _ if config.api_keys.is_empty() => {
            return check_host(config, headers).and_then(|()| check_origin(config, headers));
        }
        Needs::NoKey => return Ok(()),
        Needs::AnyKey | Needs::OwnersKey => {}
    }
    let (scheme, token) = header(headers, header::AUTHORIZATION).split_once(' ').unwrap_or_default();
    let login = scheme
        .eq_ignore_ascii_case("basic")
        .then(|| BASE64_STANDARD.decode(token.trim()).ok())
        .flatten()
        .unwrap_or_default();
    let bearer = if scheme.eq_ignore_ascii_case("bearer") { token.trim() } else { "" };
    let place = |given: &[u8]| config.api_keys.iter().position(|key| key.as_bytes().ct_eq(given).into());
    let typed =
        [bearer, header(headers, &KEY_HEADERS[1]).trim()].into_iter().filter_map(|given| place(given.as_bytes())).min();
    let remembered = login.splitn(2, |&byte| byte == b':').filter_map(place).min();
    if typed.is_none() && remembered.is_some() {
        // A browser sends a remembered password along with a request that any site has it make.
        check_origin(config, headers)?;
    }
    match typed.or(remembered) {
        None => Err(Failure::client(StatusCode::UNAUTHORIZED, "the API key is missing or is not one of api_keys")),
        Some(1..) if needs == Needs::OwnersKey => {
            Err(Failure::client(StatusCode::FORBIDDEN, "only the first of api_keys opens paths outside /v1"))
        }
        Some(_) => {
            KEY_HEADERS.iter().for_each(|name| drop(headers.remove(name)));
            Ok(())
        }
    }
}

fn host_name(authority: &str) -> &str {
    match authority.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => authority.split(':').next().map(|name| name.trim_end_matches('.')),
    }
    .unwrap_or_default()
}

fn ends_in(name: &str, suffix: &str) -> bool {
    name.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case(suffix))
}

/// A public name that leads here is a web page's, rebound to this address.
fn check_host(config: &Config, headers: &HeaderMap) -> Result<(), Failure> {
    let name = host_name(header(headers, header::HOST));
    let is_private = !name.contains('.')
        || name.parse::<IpAddr>().is_ok()
        || ["local", "lan", "internal", "localhost"].iter().any(|end| ends_in(name, end));
    if is_private
        || config
            .public_url
            .as_ref()
            .and_then(|public| public.url.host_str())
            .is_some_and(|own| own.eq_ignore_ascii_case(name))
    {
        return Ok(());
    }
    Err(Failure::client(
        StatusCode::FORBIDDEN,
        format!("the host name {name} is not known here; set public_url to it, or set api_keys"),
    ))
}

fn check_origin(config: &Config, headers: &HeaderMap) -> Result<(), Failure> {
    let refused = |who| {
        Err(Failure::client(
            StatusCode::FORBIDDEN,
            format!("requests from {who} are refused; add the origin to allowed_origins"),
        ))
    };
    if !headers.contains_key(header::ORIGIN) {
        // An image tag on a foreign page names no origin, and a GET can unload a model.
        let is_embedded =
            header(headers, "sec-fetch-site") == "cross-site" && header(headers, "sec-fetch-dest") != "document";
        return if is_embedded { refused("another site") } else { Ok(()) };
    }
    let origin = header(headers, header::ORIGIN);
    let is_listed = |allowed: &str| allowed == "*" || allowed.trim_end_matches('/').eq_ignore_ascii_case(origin);
    let is_ours = origin.split_once("://").is_some_and(|(scheme, authority)| {
        let name = host_name(authority);
        let is_loopback =
            ends_in(name, "localhost") || name.parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
        let is_web = ["http", "https"].iter().any(|web| scheme.eq_ignore_ascii_case(web));
        !is_web || is_loopback || authority.eq_ignore_ascii_case(header(headers, header::HOST))
    });
    let mut listed = config
        .allowed_origins
        .iter()
        .map(String::as_str)
        .chain(config.public_url.as_ref().map(|public| public.origin()));
    if is_ours || listed.any(is_listed) { Ok(()) } else { refused(origin) }
}

/// With keys, any page that has one may call. Credentials are never allowed, so a page cannot borrow the browser's.
pub(super) fn allow_origin(response: &mut HeaderMap, origin: HeaderValue) {
    response.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("*"));
    response.append(header::VARY, HeaderValue::from_static("Origin"));
}

/// The headers that answer a preflight.
pub(super) fn preflight(request: &HeaderMap) -> HeaderMap {
    let echoed = [
        (header::ACCESS_CONTROL_REQUEST_METHOD, header::ACCESS_CONTROL_ALLOW_METHODS),
        (header::ACCESS_CONTROL_REQUEST_HEADERS, header::ACCESS_CONTROL_ALLOW_HEADERS),
    ];
    let mut headers: HeaderMap =
        echoed.into_iter().filter_map(|(asked, allowed)| Some((allowed, request.get(asked)?.clone()))).collect();
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    headers.insert("access-control-allow-private-network", HeaderValue::from_static("true"));
    headers
}
