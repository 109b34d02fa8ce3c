//! Turns a request's body into a conversation, or into the reason why it cannot be one.

use std::sync::Arc;

use bytes::Bytes;
use hyper::{StatusCode, header::USER_AGENT};

use super::{
    Client, Services, conversation::Conversation, history::TooManyMarks, intent::Intent,
    markup::MAX_MARKS, words::Sender,
};
use crate::{
    api::{Request, Unreadable},
    net::{Failure, header},
    tasks,
    wire::json::MAX_VALUES,
    wording::user as to_user,
};

/// None for a body that is no chat.
pub(super) async fn read(
    services: &Arc<Services>,
    client: &Client,
    body: Bytes,
) -> Result<Option<Box<Conversation>>, Failure> {
    services.catalog.note_demand();
    let services = services.clone();
    let dialect = client.dialect.clone();
    let key = client.caller.key.clone();
    let sender = Sender::of(header(&client.headers, USER_AGENT));
    let size = body.len();
    let may_grow = dialect.may_grow(&body);
    let work = move || match Request::parse(dialect, body, key) {
        Ok(request) => understand(&services, request, sender).map(Some),
        Err(Unreadable::NotAChat) => Ok(None),
        Err(Unreadable::Refused(why)) => Err(Failure::client(StatusCode::BAD_REQUEST, why)),
        Err(Unreadable::TooManyValues) => Err(too_large(&format!(
            "{MAX_VALUES} messages, parts and fields, or more than one for every 6 bytes"
        ))),
    };
    if may_grow {
        Box::pin(tasks::apart(size, work)).await
    } else {
        tasks::by_size(size, work).await
    }
}

fn understand(
    services: &Services,
    request: Request,
    sender: Sender,
) -> Result<Box<Conversation>, Failure> {
    let mut conversation = match Conversation::read(request, &services.side_requests, sender) {
        Ok(conversation) => Box::new(conversation),
        Err(TooManyMarks) => {
            return Err(too_large(&format!(
                "{MAX_MARKS} images, and lines of drawthru's"
            )));
        }
    };
    let is_command = matches!(conversation.intent, Intent::Image(..) | Intent::Draw(..));
    if is_command && conversation.request.settings.bypasses_us {
        return Err(Failure::client(
            StatusCode::BAD_REQUEST,
            to_user::COMMAND_BYPASSED,
        ));
    }
    conversation.offer(&services.catalog.snapshot().tools);
    Ok(conversation)
}

fn too_large(limit: &str) -> Failure {
    Failure::client(
        StatusCode::PAYLOAD_TOO_LARGE,
        format!("the request has more than {limit}"),
    )
}
