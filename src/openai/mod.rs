//! OpenAI's wire format, as far as we act on it. Nothing here does I/O.

pub mod calls;
pub mod json;
pub mod message;
pub mod reasoning;
pub mod request;
pub mod sse;

use serde_json::{Value, json};

/// Whose fault an error of our own making is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Upstream,
    Comfy,
    Proxy,
}

/// An error in the shape that OpenAI's SDKs read.
pub fn error_body(side: Side, message: &str) -> Value {
    let (kind, side) = match side {
        Side::Client => ("invalid_request_error", "client"),
        Side::Upstream => ("upstream_error", "upstream"),
        Side::Comfy => ("comfyui_error", "comfyui"),
        Side::Proxy => ("server_error", "drawthru"),
    };
    json!({"error": {"message": format!("drawthru: {message}"), "type": kind, "param": null, "code": side}})
}

/// Seconds since 1970, for `created`.
pub fn now() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_secs())
}
