//! The address under which a client's user can reach a picture.

use std::sync::Once;

use hyper::header::HeaderMap;

use super::{Id, PATH};
use crate::{config::Config, net::hosts};

/// `host` is the request's `Host`, which `headers` may no longer have.
pub fn url(config: &Config, host: &str, headers: &HeaderMap, id: Id) -> String {
    let public = config
        .public_base()
        .map(|base| base.replace('(', "%28").replace(')', "%29"));
    let base = public.unwrap_or_else(|| guess(config, host, headers));
    format!("{base}{PATH}{id}")
}

/// Whatever the headers hold, the result is safe in a markdown link.
fn guess(config: &Config, host: &str, headers: &HeaderMap) -> String {
    let forwarded = |key, older| {
        hosts::forwarded(headers, key, older)
            .next()
            .unwrap_or_default()
    };
    let only = |text: &str, marks: &str| {
        text.chars()
            .all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let scheme = if forwarded("proto", "x-forwarded-proto").eq_ignore_ascii_case("https") {
        "https"
    } else {
        "http"
    };
    let mut prefix = forwarded("prefix", "x-forwarded-prefix").trim_end_matches('/');
    if !prefix.starts_with('/') || !only(prefix, "/-_.~%") {
        prefix = "";
    }
    let host = [forwarded("host", "x-forwarded-host"), host]
        .into_iter()
        .find(|host| !host.is_empty() && only(host, ".-_:[]"));
    let host = host.map_or_else(
        || format!("localhost:{}", config.listen.port()),
        outside_containers,
    );
    format!("{scheme}://{host}{prefix}")
}

/// A frontend in a container calls us by a name that the user's browser does not know.
fn outside_containers(host: &str) -> String {
    static ADVICE: Once = Once::new();
    let (name, port) = host.split_at(host.find(':').unwrap_or(host.len()));
    let name = name.to_lowercase();
    if !(name.ends_with(".docker.internal")
        || name.ends_with(".containers.internal")
        || name == "drawthru")
    {
        return host.to_owned();
    }
    ADVICE.call_once(|| {
        tracing::warn!(
            "only containers can resolve {name}, so links use localhost; if your browser is on another machine, set \
             public_url"
        )
    });
    format!("localhost{port}")
}
