//! Completes a conversation with what the request itself does not hold: the tools, our pictures' records, and what the
//! model can do.

use hyper::StatusCode;

use super::{
    Client, Services,
    conversation::{Conversation, LatestPicture},
    intent::Intent,
    recovery::{Images, Latest, Plan, Tools},
};
use crate::{api::Role, net::Failure, pictures::Id, wording::user as to_user};

/// Returns the plan of the first attempt.
pub(super) async fn prepare(
    services: &Services,
    client: &Client,
    conversation: &mut Conversation,
) -> Result<Plan, Failure> {
    let model = &conversation.request.model;
    if services.config.draw.skip_models.matches(model)
        || services.upstream.abilities(model).no_tools
    {
        conversation.withdraw_tools();
    }
    let tools = match conversation.intent {
        _ if conversation.toolbox.ours.is_empty() => Tools::None,
        Intent::Image(..) => Tools::Forced,
        _ => Tools::Offered,
    };
    let mut plan = Plan {
        tools,
        ..Plan::BARE
    };
    if conversation.history.drawn().next().is_some() {
        Box::pin(read_records(services, client, conversation)).await;
    }
    let needs_model = !matches!(conversation.intent, Intent::Draw(..));
    if needs_model && !(conversation.records.is_empty() && conversation.history.images.is_empty()) {
        Box::pin(settle_images(services, client, conversation, &mut plan)).await?;
    }
    Ok(plan)
}

async fn read_records(services: &Services, client: &Client, conversation: &mut Conversation) {
    let history = &conversation.history;
    let mut stored = services
        .store
        .records(history.drawn().map(|(_, id, _)| id).collect())
        .await;
    for (_, id, alt) in history.drawn() {
        if let Some(record) = stored.remove(&id) {
            conversation
                .records
                .insert(id, record.seen_by(&client.caller, id, alt));
        }
    }
}

/// The latest picture that the model drew, and the user turn that follows it.
fn picture_to_show(conversation: &Conversation) -> Option<(usize, Id)> {
    let Conversation {
        request,
        history,
        records,
        intent,
        ..
    } = conversation;
    let is_real = |&(turn, id, _): &(usize, Id, &str)| {
        records.contains_key(&id) && request.turn(turn).role() == Role::Assistant
    };
    if !intent.may_draw() {
        return None;
    }
    let (answer, id, _) = history.drawn().rfind(is_real)?;
    let turn =
        (answer..=request.last_index()).find(|&turn| request.turn(turn).role() == Role::User)?;
    Some((turn, id))
}

/// Settles which images this model is sent.
async fn settle_images(
    services: &Services,
    client: &Client,
    conversation: &mut Conversation,
    plan: &mut Plan,
) -> Result<(), Failure> {
    let to_show = picture_to_show(conversation);
    if to_show.is_none() && conversation.history.images.is_empty() {
        return Ok(());
    }
    let abilities = services
        .upstream
        .abilities_for_images(&conversation.request.model, &client.headers)
        .await;
    if conversation.intent == Intent::Structured {
        if abilities.swallows_images {
            return Err(Failure::client(
                StatusCode::BAD_REQUEST,
                to_user::BLIND_AND_STRUCTURED,
            ));
        }
    } else if abilities.blind {
        plan.images = Images::None;
    } else if let Some((turn, id)) = to_show
        && let Some(data_url) = services.store.preview(id).await
    {
        conversation.latest = Some(LatestPicture { turn, data_url });
        plan.latest = Latest::Attached;
    }
    Ok(())
}
