//! The address under which a client's user can reach a picture.

use std::sync::Once;

use hyper::header::{FORWARDED, HeaderMap};

use super::{Id, PATH};
use crate::{config::Config, net::header};

/// `host` is the request's `Host`, which `headers` may no longer have.
pub fn url(config: &Config, host: &str, headers: &HeaderMap, id: Id) -> String {
    let public = config.public_base().map(|base| base.replace('(', "%28").replace(')', "%29"));
    let base = public.unwrap_or_else(|| guess(config, host, headers));
    format!("{base}{PATH}{id}")
}

/// Whatever the headers hold, the result is safe in a markdown link.
fn guess(config: &Config, host: &str, headers: &HeaderMap) -> String {
    let first = |name| header(headers, name).split(',').next().unwrap_or_default().trim();
    let forwarded = |key: &str, old_style| {
        let pairs = first(FORWARDED.as_str()).split(';').filter_map(|pair| pair.trim().split_once('='));
        pairs
            .into_iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(key))
            .map_or(first(old_style), |(_, value)| value.trim_matches('"'))
    };
    let only = |text: &str, marks: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c));
    let scheme = if forwarded("proto", "x-forwarded-proto").eq_ignore_ascii_case("https") { "https" } else { "http" };
    let prefix = Some(first("x-forwarded-prefix").trim_end_matches('/'))
        .filter(|prefix| prefix.starts_with('/') && only(prefix, "/-_.~%"));
    let host =
        [forwarded("host", "x-forwarded-host"), host].into_iter().find(|host| !host.is_empty() && only(host, ".-_:[]"));
    let host = host.map_or_else(|| format!("localhost:{}", config.listen.port()), outside_containers);
    format!("{scheme}://{host}{}", prefix.unwrap_or_default())
}

/// A frontend in a container calls us by a name that the user's browser does not know.
fn outside_containers(host: &str) -> String {
    static ADVICE: Once = Once::new();
    let (name, port) = host.split_at(host.find(':').unwrap_or(host.len()));
    let name = name.to_lowercase();
    if !(name.ends_with(".docker.internal") || name.ends_with(".containers.internal") || name == "drawthru") {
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
