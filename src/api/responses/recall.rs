//! Completes a request that refers to responses or items of ours, which the upstream has never seen.

use std::{borrow::Cow, collections::HashSet};

use hyper::header::HeaderValue;
use serde_json::json;

use super::{
    OUR_MARK,
    memory::Memory,
    message_item, new_id, our_part,
    request::{ItemKind, SHAPE},
    text_part,
};
use crate::{
    api::{Keeper, Role, Unreadable, dialect::Completed},
    net::budget,
    pictures::{self, Id},
    wire::json::{self, Document, Json},
    wording::user::OPEN,
};

const PREVIOUS: &str = "previous_response_id";

/// A request with nothing but references could otherwise grow without end.
const LONGEST_INPUT: usize = 128 << 20;

pub(super) fn complete(
    request: Json,
    memory: &Memory,
    key: Option<&HeaderValue>,
) -> Result<Option<Completed>, Unreadable> {
    let recall = |id: &str| match memory.recall(key, id) {
        None if id.contains(OUR_MARK) => Err(forgotten(id)),
        remembered => Ok(remembered),
    };
    let previous = match request.get(PREVIOUS).and_then(Json::text) {
        Some(id) => recall(&id.decode())?,
        None => None,
    };
    if previous.is_none()
        && !request
            .items("input")
            .any(|item| is_reference(item) || is_only_for_client(item))
    {
        return Ok(None);
    }
    let mut keeper = if previous.is_some() {
        Keeper::Us
    } else {
        Keeper::Others
    };
    let mut items = previous
        .as_ref()
        .map_or(Vec::new(), |previous| previous.items.to_vec());
    if let Some(input) = request.get("input").filter(|input| input.text().is_some()) {
        push(&mut items, &as_user_item(input.raw()))?;
    }
    let mut has_ours = previous.is_some();
    for item in request.items("input") {
        let mut remembered = None;
        if is_only_for_client(item) {
            has_ours = true;
        } else if is_reference(item) {
            remembered = recall(&item.text_at("id").decode())?;
        }
        push(
            &mut items,
            remembered
                .as_ref()
                .map_or(item.raw(), |remembered| &remembered.items),
        )?;
        if remembered.is_some() {
            has_ours = true;
            keeper = Keeper::Us;
        }
    }
    if !has_ours {
        return Ok(None);
    }
    let input = for_upstream(&items)?;
    let follows = previous
        .as_ref()
        .map(|previous| previous.follows.as_deref().map(json::lossy));
    let mut changes = vec![("input", Some(input.as_str()))];
    changes.extend(
        follows
            .as_ref()
            .map(|follows| (PREVIOUS, follows.as_deref())),
    );
    Ok(Some(Completed {
        body: budget::count(request.with(&changes)),
        keeper,
    }))
}

/// An input that is one JSON string, as an item.
pub(super) fn as_user_item(quoted: &[u8]) -> Vec<u8> {
    [br#"{"role":"user","content":"#, quoted, b"}"].concat()
}

fn forgotten(id: &str) -> Unreadable {
    Unreadable::Refused(format!(
        "{} is not known: a response is kept for its own key until it has not been used for a day, memory runs short or \
         drawthru restarts. Send the conversation's items in its place",
        crate::wording::shorten(id, 80)
    ))
}

fn push(items: &mut Vec<u8>, more: &[u8]) -> Result<(), Unreadable> {
    if items.len() + more.len() > LONGEST_INPUT {
        return Err(Unreadable::Refused(
            "with all that it refers to, the input is larger than 128 MiB".into(),
        ));
    }
    if !items.is_empty() {
        items.push(b',');
    }
    items.extend_from_slice(more);
    Ok(())
}

fn is_reference(item: Json) -> bool {
    match item.get("type") {
        Some(kind) => kind.is("\"item_reference\""),
        None => item.get("role").is_none() && item.get("id").is_some(),
    }
}

/// Whether an item is our progress or our picture, or a reference to either.
fn is_only_for_client(item: Json) -> bool {
    let id = item.text_at("id").decode();
    our_part(&id, "rs").or(our_part(&id, "ig")).is_some()
}

fn picture_in(item: Json) -> Option<Id> {
    let file = our_part(&item.text_at("id").decode(), "ig")?.replace('_', ".");
    Id::in_url(&format!("{}{file}", pictures::PATH))
}

/// The list of `items` without our progress, and with a link for each picture that no message links to.
fn for_upstream(items: &[u8]) -> Result<String, Unreadable> {
    let list = Document::parse([br#"{"input":["#, items, b"]}"].concat(), &SHAPE)?;
    let items = || list.root().items("input");
    let is_answer = |item: &Json| ItemKind::of(*item) == ItemKind::Message(Role::Assistant);
    let mut linked: HashSet<Id> = items()
        .filter(is_answer)
        .flat_map(|answer| links_in(answer.raw()))
        .collect();
    let mut written: Vec<Cow<str>> = Vec::new();
    // OpenAI's guide puts the picture to be edited behind the user's words, where it would be the start of the answer.
    let trailing = items()
        .collect::<Vec<_>>()
        .iter()
        .rposition(|item| !is_only_for_client(*item));
    let mut last = None;
    for (place, item) in items().enumerate() {
        if Some(place) == trailing && ItemKind::of(item) == ItemKind::Message(Role::User) {
            last = Some(item.raw_text());
        } else if !is_only_for_client(item) {
            written.push(item.raw_text());
        } else if let Some(id) = picture_in(item).filter(|id| linked.insert(*id)) {
            let link = format!("[{OPEN}]({}{id})", pictures::PATH);
            written.push(
                message_item(&new_id("msg"), json!([text_part(&link)]))
                    .to_string()
                    .into(),
            );
        }
    }
    written.extend(last);
    Ok(format!("[{}]", written.join(",")))
}

/// The pictures of ours that some JSON links to.
fn links_in(raw: &[u8]) -> impl Iterator<Item = Id> {
    /// Room for the path and a picture's file name.
    const LONGEST: usize = 64;
    memchr::memmem::find_iter(raw, pictures::PATH)
        .filter_map(|at| Id::in_url(&json::lossy(&raw[at..raw.len().min(at + LONGEST)])))
}
