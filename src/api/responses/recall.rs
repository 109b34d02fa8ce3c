//! Completes a request that refers to responses or items of ours, which the upstream has never seen.

use std::{borrow::Cow, collections::HashSet, sync::Arc};

use hyper::header::HeaderValue;
use serde_json::json;

use super::{
    OUR_MARK,
    memory::{Follows, IdKind, Memory, Remembered},
    message_item, new_id, our_part,
    request::{ItemKind, SHAPE},
    text_part,
};
use crate::{
    api::{Keeper, Role, Unreadable, dialect::Completed},
    net::budget,
    pictures::{self, Id},
    wire::json::{self, Document, Json},
    wording::{shorten, user::OPEN},
};

const PREVIOUS: &str = "previous_response_id";

/// A completed input has the same limit as a request's body.
const LONGEST_INPUT: usize = 128 << 20;

/// What one client can recall.
pub(super) struct Recall<'r> {
    pub memory: &'r Memory,
    pub key: Option<&'r HeaderValue>,
}

/// The responses of ours that a request goes on from.
#[derive(Default)]
struct Chain {
    /// Their items, oldest first, with commas between them.
    items: Vec<u8>,
    /// The id of the upstream's own response that they go on from.
    start: Option<String>,
}

impl Recall<'_> {
    pub(super) fn complete(&self, request: Json) -> Result<Option<Completed>, Unreadable> {
        let chain = self.chain(
            request
                .get(PREVIOUS)
                .and_then(Json::text)
                .map(|id| id.decode().into_owned()),
        )?;
        let is_continued = !chain.items.is_empty();
        let mut has_ours = is_continued;
        for item in request.items("input") {
            has_ours = has_ours || is_only_for_client(item) || self.referred_by(item)?.is_some();
        }
        if !has_ours {
            return Ok(None);
        }
        let mut items = chain.items;
        if let Some(input) = request.get("input") {
            push(&mut items, &as_items(input.raw()))?;
        }
        let (items, keeper) = self.resolve(items)?;
        let input = for_upstream(items)?;
        let start = chain.start.as_deref().map(json::quote);
        let body = request.with(&[("input", Some(&input)), (PREVIOUS, start.as_deref())]);
        Ok(Some(Completed {
            body: budget::count(body),
            keeper: if is_continued { Keeper::Us } else { keeper },
        }))
    }

    /// None for an id that may be the upstream's.
    fn find(&self, kind: IdKind, id: &str) -> Result<Option<Arc<Remembered>>, Unreadable> {
        match self.memory.recall(self.key, kind, id) {
            None if id.contains(OUR_MARK) => Err(forgotten(id)),
            remembered => Ok(remembered),
        }
    }

    fn chain(&self, previous: Option<String>) -> Result<Chain, Unreadable> {
        let Some(previous) = previous else {
            return Ok(Chain::default());
        };
        let Some(mut oldest) = self.find(IdKind::Response, &previous)? else {
            return Ok(Chain {
                items: Vec::new(),
                start: Some(previous),
            });
        };
        let mut seen = HashSet::from([previous]);
        let mut newest_first = vec![oldest.items.clone()];
        while let Follows::Ours(id) = &oldest.follows {
            // An upstream that has given one id twice could have closed a circle.
            if !seen.insert(id.clone()) {
                return Err(forgotten(id));
            }
            let earlier = self.memory.recall(self.key, IdKind::Response, id);
            oldest = earlier.ok_or_else(|| forgotten(id))?;
            newest_first.push(oldest.items.clone());
        }
        let mut chain = Chain::default();
        for items in newest_first.iter().rev() {
            push(&mut chain.items, items)?;
        }
        if let Follows::Upstreams(id) = &oldest.follows {
            chain.start = Some(id.clone());
        }
        Ok(chain)
    }

    fn referred_by(&self, item: Json) -> Result<Option<Arc<Remembered>>, Unreadable> {
        if !is_reference(item) || is_only_for_client(item) {
            return Ok(None);
        }
        self.find(IdKind::Item, &item.text_at("id").decode())
    }

    /// Replaces each reference to an item of ours with that item. The keeper is `Us` if there was any.
    fn resolve(&self, items: Vec<u8>) -> Result<(Vec<u8>, Keeper), Unreadable> {
        let list = parse_items(items)?;
        let mut resolved = Vec::new();
        let mut seen = HashSet::new();
        for item in list.root().items("input") {
            let remembered = self.referred_by(item)?;
            // OpenAI refuses this too. Here it would let a small request grow without end.
            if remembered.is_some() && !seen.insert(item.text_at("id").escaped()) {
                return Err(Unreadable::Refused(
                    "the input refers to one item twice".into(),
                ));
            }
            push(
                &mut resolved,
                remembered
                    .as_ref()
                    .map_or(item.raw(), |remembered| &remembered.items),
            )?;
        }
        let keeper = if seen.is_empty() {
            Keeper::Others
        } else {
            Keeper::Us
        };
        Ok((resolved, keeper))
    }
}

fn parse_items(mut items: Vec<u8>) -> Result<Document<Vec<u8>>, Unreadable> {
    items.splice(0..0, *br#"{"input":["#);
    items.extend_from_slice(b"]}");
    Ok(Document::parse(items, &SHAPE)?)
}

/// The items of an input, with commas between them. One string is a message of the user's.
pub(super) fn as_items(input: &[u8]) -> Cow<'_, [u8]> {
    match input {
        [b'[', items @ .., b']'] => items.trim_ascii().into(),
        [] => input.into(),
        quoted => [br#"{"role":"user","content":"#, quoted, b"}"]
            .concat()
            .into(),
    }
}

fn forgotten(id: &str) -> Unreadable {
    Unreadable::Refused(format!(
        "{} is not known: a response is kept for its own key until it has not been used for a day, memory runs short or \
         drawthru restarts. Send the conversation's items in its place",
        shorten(id, 80)
    ))
}

/// Adds to a list of items with commas between them.
fn push(items: &mut Vec<u8>, more: &[u8]) -> Result<(), Unreadable> {
    if items.len() + more.len() > LONGEST_INPUT {
        return Err(Unreadable::Refused(
            "with all that it refers to, the input is larger than 128 MiB".into(),
        ));
    }
    if !items.is_empty() && !more.is_empty() {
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
fn for_upstream(items: Vec<u8>) -> Result<String, Unreadable> {
    let list = parse_items(items)?;
    let items = || list.root().items("input");
    let is_answer = |item: &Json| ItemKind::of(*item) == ItemKind::Message(Role::Assistant);
    let mut linked: HashSet<Id> = items()
        .filter(is_answer)
        .flat_map(|answer| links_in(answer.raw()))
        .collect();
    let mut written: Vec<Cow<str>> = Vec::new();
    // OpenAI's guide puts the picture to be edited behind the user's words, where it would be the start of the answer.
    // So a last message of the user's is moved behind the links.
    let last_place = items()
        .collect::<Vec<_>>()
        .iter()
        .rposition(|item| !is_only_for_client(*item));
    let mut last_prompt = None;
    for (place, item) in items().enumerate() {
        if Some(place) == last_place && ItemKind::of(item) == ItemKind::Message(Role::User) {
            last_prompt = Some(item.raw_text());
        } else if !is_only_for_client(item) {
            written.push(item.raw_text());
        } else if let Some(id) = picture_in(item)
            && linked.insert(id)
        {
            let link = format!("[{OPEN}]({}{id})", pictures::PATH);
            written.push(
                message_item(&new_id("msg"), json!([text_part(&link)]))
                    .to_string()
                    .into(),
            );
        }
    }
    written.extend(last_prompt);
    Ok(format!("[{}]", written.join(",")))
}

/// The pictures of ours that some JSON links to.
fn links_in(raw: &[u8]) -> impl Iterator<Item = Id> {
    /// Room for the path and a picture's file name.
    const LONGEST: usize = 64;
    memchr::memmem::find_iter(raw, pictures::PATH)
        .filter_map(|at| Id::in_url(&json::lossy(&raw[at..raw.len().min(at + LONGEST)])))
}
