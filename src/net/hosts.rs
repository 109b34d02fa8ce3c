//! Host names, and what the proxies in front say of where a request came from.

use std::net::IpAddr;

use hyper::header::{FORWARDED, HOST, HeaderMap, HeaderName};

/// The name or address in `host:port`.
pub fn host_name(authority: &str) -> &str {
    if authority.parse::<IpAddr>().is_ok() {
        return authority;
    }
    let name = match authority.strip_prefix('[') {
        Some(address) => address.split(']').next(),
        None => authority.split(':').next(),
    };
    name.unwrap_or_default().trim_end_matches('.')
}

fn has_last_label(name: &str, label: &str) -> bool {
    name.rsplit('.')
        .next()
        .is_some_and(|last| last.eq_ignore_ascii_case(label))
}

pub fn is_loopback(name: &str) -> bool {
    has_last_label(name, "localhost")
        || name
            .parse::<IpAddr>()
            .is_ok_and(|address| address.is_loopback())
}

/// Whether anybody on the internet could have registered this name.
pub fn is_public_name(name: &str) -> bool {
    let is_private = ["local", "lan", "internal", "localhost"]
        .iter()
        .any(|label| has_last_label(name, label));
    name.contains('.') && !is_private && name.parse::<IpAddr>().is_err()
}

fn is_public_address(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => {
            // 100.64.0.0/10, which overlay networks use.
            let is_shared = address.octets()[0] == 100 && address.octets()[1] & 0xc0 == 64;
            !(address.is_loopback() || address.is_private() || address.is_link_local() || is_shared)
        }
        IpAddr::V6(address) => {
            !(address.is_loopback() || address.is_unique_local() || address.is_unicast_link_local())
        }
    }
}

/// Every value of a header that is a list.
fn listed(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lines = headers
        .get_all(name)
        .into_iter()
        .filter_map(|line| line.to_str().ok());
    lines.flat_map(|line| line.split(',')).map(str::trim)
}

/// What each proxy gave for `key` in `Forwarded`, and then in the older header of the same meaning. The outermost
/// proxy comes first.
pub fn forwarded<'h>(
    headers: &'h HeaderMap,
    key: &'static str,
    older: &'static str,
) -> impl Iterator<Item = &'h str> {
    let pairs = listed(headers, FORWARDED)
        .flat_map(|hop| hop.split(';'))
        .filter_map(|pair| pair.trim().split_once('='));
    let values = pairs
        .filter(move |(name, _)| name.eq_ignore_ascii_case(key))
        .map(|(_, value)| value.trim_matches('"'));
    values.chain(listed(headers, HeaderName::from_static(older)))
}

/// How the request came from the internet, if it did. A client can add to these headers but not take a proxy's value
/// out, so every value counts.
pub fn public_arrival(headers: &HeaderMap) -> Option<String> {
    let hosts = listed(headers, HOST).chain(forwarded(headers, "host", "x-forwarded-host"));
    if let Some(name) = hosts.map(host_name).find(|name| is_public_name(name)) {
        return Some(format!("by the public name {name}"));
    }
    let senders = forwarded(headers, "for", "x-forwarded-for")
        .chain(listed(headers, HeaderName::from_static("x-real-ip")));
    let address = senders
        .filter_map(|sender| host_name(sender).parse().ok())
        .find(|address| is_public_address(*address))?;
    Some(format!("from the public address {address}"))
}
