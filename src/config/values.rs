//! The kinds of value that settings have, each read as people type it.

use std::{
    fmt,
    net::{SocketAddr, ToSocketAddrs},
    str::FromStr,
    time::Duration,
};

use base64::prelude::{BASE64_STANDARD, Engine};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};
use hyper::{Method, header::HeaderValue};
use serde::{Deserialize, Deserializer, de::Error};
use url::{Position, Url};

/// A key. It has no `Debug` or `Display`, and no error repeats it.
#[derive(Clone, Deserialize)]
#[serde(try_from = "toml::Value")]
pub struct Secret(String);

impl TryFrom<toml::Value> for Secret {
    type Error = &'static str;

    fn try_from(value: toml::Value) -> Result<Self, Self::Error> {
        let key = value.as_str().ok_or("a key must be in quotes")?.trim();
        if key.is_empty()
            || !key
                .bytes()
                .all(|byte| byte == b' ' || byte.is_ascii_graphic())
        {
            return Err("a key must be one line of plain ASCII, and not empty");
        }
        Ok(Self(key.to_owned()))
    }
}

impl Secret {
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// The key as an `Authorization` header.
    pub fn bearer(&self) -> Option<HeaderValue> {
        sensitive(format!("Bearer {}", self.0))
    }
}

fn sensitive(text: String) -> Option<HeaderValue> {
    let mut value = HeaderValue::try_from(text).ok()?;
    value.set_sensitive(true);
    Some(value)
}

/// An http or https address. A user and password in it are moved to `basic`, so that it is safe to print.
#[derive(Clone, Deserialize)]
#[serde(try_from = "String")]
pub struct Endpoint {
    pub url: Url,
    basic: Option<HeaderValue>,
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let whole = if text.contains("://") {
            text.to_owned()
        } else {
            format!("http://{text}")
        };
        let mut url = Url::parse(&whole)
            .map_err(|why| format!("not a URL such as http://127.0.0.1:8080 ({why})"))?;
        if !matches!(url.scheme(), "http" | "https") {
            return Err("the URL must begin with http:// or https://".into());
        }
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let login: Vec<u8> = percent_encoding::percent_decode_str(&login).collect();
        let mut basic = None;
        if login != b":" {
            basic = sensitive(format!("Basic {}", BASE64_STANDARD.encode(login)));
        }
        // These fail only for schemes without a host.
        let _ = url.set_username("");
        let _ = url.set_password(None);
        url.set_fragment(None);
        Ok(Self { url, basic })
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Endpoint {
    pub(super) fn local(port: u16) -> Self {
        format!("127.0.0.1:{port}")
            .parse()
            .expect("an address and a port make a URL")
    }

    /// The scheme, host and port.
    pub fn origin(&self) -> &str {
        &self.url[..Position::BeforePath]
    }

    /// The URL with no slash at its end.
    pub fn base(&self) -> &str {
        self.url[..Position::AfterPath].trim_end_matches('/')
    }

    /// The header for `key` or, without one, for the user and password in the URL.
    pub fn authorization(&self, key: Option<&Secret>) -> Option<HeaderValue> {
        key.map_or_else(|| self.basic.clone(), Secret::bearer)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.base())
    }
}

/// Patterns for model names, with `*` and `?`, in any letter case.
#[derive(Clone, Default)]
pub struct Globs(GlobSet);

impl Globs {
    pub fn matches(&self, name: &str) -> bool {
        !self.0.is_empty() && self.0.is_match(name)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl<'de> Deserialize<'de> for Globs {
    fn deserialize<D: Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        let mut set = GlobSetBuilder::new();
        for pattern in list::<_, String>(source)? {
            set.add(
                GlobBuilder::new(&pattern)
                    .case_insensitive(true)
                    .build()
                    .map_err(Error::custom)?,
            );
        }
        set.build().map(Self).map_err(Error::custom)
    }
}

/// An array or, as an environment variable must have it, one string with commas.
pub(super) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    source: D,
) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(source)? {
        toml::Value::Array(items) => items,
        toml::Value::String(text) => match text.parse() {
            Ok(toml::Value::Array(items)) => items,
            _ => {
                let inside = text
                    .strip_prefix('[')
                    .and_then(|rest| rest.strip_suffix(']'))
                    .unwrap_or(&text);
                inside
                    .split(',')
                    .map(str::trim)
                    .filter(|item| !item.is_empty())
                    .map(Into::into)
                    .collect()
            }
        },
        _ => return Err(Error::custom("expected a list such as [\"a\", \"b\"]")),
    };
    items
        .into_iter()
        .map(|item| {
            item.try_into()
                .map_err(|why: toml::de::Error| Error::custom(why.message()))
        })
        .collect()
}

pub(super) fn address<'de, D: Deserializer<'de>>(source: D) -> Result<SocketAddr, D::Error> {
    let found = String::deserialize(source)?.trim().to_socket_addrs().ok();
    let preferred = found.and_then(|addresses| addresses.min_by_key(SocketAddr::is_ipv6));
    preferred
        .ok_or_else(|| Error::custom("expected an address and a port, such as \"127.0.0.1:8190\""))
}

pub(super) fn duration<'de, D: Deserializer<'de>>(source: D) -> Result<Duration, D::Error> {
    duration_from(Duration::from_millis(1), source)
}

pub(super) fn duration_or_zero<'de, D: Deserializer<'de>>(source: D) -> Result<Duration, D::Error> {
    duration_from(Duration::ZERO, source)
}

fn duration_from<'de, D: Deserializer<'de>>(
    least: Duration,
    source: D,
) -> Result<Duration, D::Error> {
    let sane = least..=Duration::from_secs(365 * 86_400);
    let read = String::deserialize(source)
        .ok()
        .and_then(|text| humantime::parse_duration(&text.to_lowercase()).ok());
    read.filter(|time| sane.contains(time))
        .ok_or_else(|| Error::custom("expected a time such as \"90s\" or \"10m\""))
}

pub(super) fn method<'de, D: Deserializer<'de>>(source: D) -> Result<Method, D::Error> {
    let name = String::deserialize(source)?.to_uppercase();
    let known = [Method::GET, Method::POST, Method::PUT, Method::DELETE];
    known
        .into_iter()
        .find(|method| *method == *name)
        .ok_or_else(|| Error::custom("expected GET, POST, PUT or DELETE"))
}

/// A size with its unit. A bare `20` would be 20 bytes, and would delete every picture.
pub(super) fn size<'de, D: Deserializer<'de>>(source: D) -> Result<Option<u64>, D::Error> {
    let text = String::deserialize(source)
        .ok()
        .filter(|text| text.contains(char::is_alphabetic));
    let bytes = text
        .and_then(|text| text.trim().parse::<bytesize::ByteSize>().ok())
        .filter(|size| size.0 > 0);
    bytes
        .map(|size| Some(size.0))
        .ok_or_else(|| Error::custom("expected a size such as \"20GB\""))
}

/// How a picture gets into the answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub enum Delivery {
    #[default]
    Auto,
    Link,
    Attachment,
    Inline,
}

impl TryFrom<String> for Delivery {
    type Error = &'static str;

    fn try_from(name: String) -> Result<Self, Self::Error> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "link" => Ok(Self::Link),
            "attachment" => Ok(Self::Attachment),
            "inline" => Ok(Self::Inline),
            _ => Err("expected auto, link, attachment or inline"),
        }
    }
}
