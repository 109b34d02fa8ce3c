//! Errors of our own making.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Response, typed};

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

/// An error of our own, on its way to the client.
#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub side: Side,
    pub message: String,
}

impl Failure {
    pub fn new(status: StatusCode, side: Side, message: impl ToString) -> Self {
        Self {
            status,
            side,
            message: message.to_string(),
        }
    }

    /// For a request that is at fault itself.
    pub fn client(status: StatusCode, message: impl ToString) -> Self {
        Self::new(status, Side::Client, message)
    }

    /// A 502.
    pub fn upstream(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, Side::Upstream, message)
    }

    pub fn into_response(self) -> Response {
        self.into_response_as(|error| error)
    }

    /// `shape` turns the error from OpenAI's shape into the client's.
    pub fn into_response_as(self, shape: impl FnOnce(Value) -> Value) -> Response {
        typed(
            self.status,
            "application/json",
            shape(error_body(self.side, &self.message)).to_string(),
        )
    }
}
