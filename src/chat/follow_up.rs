//! A request that comes after an answer's first round, and can be sent from anywhere.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::{Method, StatusCode, Uri, header::HeaderMap};
use tokio::time::Instant;

use super::{Client, conversation::Conversation, recovery::Plan, replay::Exchange};
use crate::{
    tasks,
    upstream::{self, Payload, Upstream},
};

/// With this header llama-server goes on generating when a request is cancelled, and offers the round to the browser
/// from a buffer of its own.
const RESUMABLE: &str = "x-conversation-id";

type Composer = fn(&Conversation, Plan, &[Exchange]) -> Vec<Bytes>;

#[derive(Clone)]
pub(super) struct FollowUp {
    upstream: Arc<Upstream>,
    target: Uri,
    headers: HeaderMap,
    conversation: Arc<Conversation>,
    plan: Plan,
    exchanges: Arc<[Exchange]>,
}

impl FollowUp {
    pub(super) fn new(
        upstream: Arc<Upstream>,
        client: &Client,
        conversation: Arc<Conversation>,
        plan: Plan,
        exchanges: Arc<[Exchange]>,
    ) -> Self {
        let mut headers = client.headers.clone();
        headers.remove(RESUMABLE);
        Self {
            upstream,
            target: client.target.clone(),
            headers,
            conversation,
            plan,
            exchanges,
        }
    }

    /// Asks for the next round.
    pub(super) async fn send(self) -> Result<upstream::Response, upstream::Error> {
        self.send_as(Conversation::compose).await
    }

    /// Has the upstream load the model and read the chat, and returns whether it did. Its words are of no use to anybody.
    pub(super) async fn warm_up(self) -> bool {
        let Ok(mut response) = self.send_as(Conversation::compose_warm_up).await else {
            return false;
        };
        while let Some(frame) = response.body_mut().frame().await {
            if frame.is_err() {
                return false;
            }
        }
        response.status().is_success()
    }

    async fn send_as(self, compose: Composer) -> Result<upstream::Response, upstream::Error> {
        let Self {
            upstream,
            target,
            headers,
            conversation,
            plan,
            exchanges,
        } = self;
        let body = tasks::by_size(conversation.size(), move || {
            compose(&conversation, plan, &exchanges)
        })
        .await;
        let send = || {
            upstream.send(
                Method::POST,
                &target,
                &headers,
                Payload::Whole(body.clone()),
            )
        };
        let start = Instant::now();
        let response = send().await?;
        // llama-server closes its connection after every stream. A request that follows right behind one can get that
        // connection from llama-swap, which then answers 502.
        if response.status() == StatusCode::BAD_GATEWAY && start.elapsed() < upstream::AT_ONCE {
            return send().await;
        }
        Ok(response)
    }
}
