//! ComfyUI's WebSocket. It only makes us quicker and better informed: a job is followed without it too.

use std::time::Duration;

use futures_util::StreamExt;
use hyper::{StatusCode, header};
use serde_json::Value;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, handshake::client::generate_key, protocol::Role},
};

use super::client::Client;

pub(super) struct Socket(WebSocketStream<reqwest::Upgraded>);

pub(super) enum Event {
    Working,
    Step(u64, u64),
    /// The job has ended, well or not. Its history entry may be a moment behind.
    Ended,
}

impl Socket {
    /// Two sockets with one id deafen each other, so each job has its own.
    pub(super) async fn connect(client: &Client, client_id: &str) -> Option<Self> {
        let request = client
            .http
            .get(format!("{}/ws?clientId={client_id}", client.server.base()))
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, generate_key());
        let response = tokio::time::timeout(Duration::from_secs(2), request.send())
            .await
            .ok()?
            .ok()?;
        let upgraded = Some(response)
            .filter(|response| response.status() == StatusCode::SWITCHING_PROTOCOLS)?
            .upgrade()
            .await
            .ok()?;
        Some(Self(
            WebSocketStream::from_raw_socket(upgraded, Role::Client, None).await,
        ))
    }

    /// The next event of the job, or None when the socket has closed. Other people's progress may be broadcast to us.
    pub(super) async fn next(&mut self, job: &str) -> Option<Event> {
        loop {
            let Message::Text(text) = self.0.next().await?.ok()? else {
                continue;
            };
            if !text.contains(job) {
                continue;
            }
            let message: Value = serde_json::from_str(&text).unwrap_or_default();
            let data = &message["data"];
            if data["prompt_id"] == job {
                return Some(
                    match (
                        message["type"].as_str(),
                        data["value"].as_u64().zip(data["max"].as_u64()),
                    ) {
                        (Some("progress"), Some((step, steps))) => Event::Step(step, steps),
                        (Some("executing"), _) if data["node"].is_null() => Event::Ended,
                        (
                            Some("execution_success" | "execution_error" | "execution_interrupted"),
                            _,
                        ) => Event::Ended,
                        _ => Event::Working,
                    },
                );
            }
        }
    }
}
