//! Puts tool calls together from their pieces, however a server cuts them, and tells ours from the client's.

use std::{borrow::Cow, collections::HashMap};

use serde_json::{Value, value::RawValue};

use super::ToolCall;
use crate::wire::json::{self, Json, Text};

/// A piece of a call, or all of one.
#[derive(Default)]
pub struct Piece<'a> {
    pub index: Option<u64>,
    pub id: Cow<'a, str>,
    pub name: Cow<'a, str>,
    /// Still escaped, since a piece may end between the halves of a surrogate pair.
    pub arguments: Cow<'a, [u8]>,
    pub signature: Option<Value>,
    /// In an answer that is not streamed, each piece is a call of its own.
    pub is_whole: bool,
}

impl<'a> Piece<'a> {
    /// Reads an element of `tool_calls`.
    pub(super) fn of_call(call: Json<'a>) -> Self {
        let function = call.get("function");
        let arguments = match function.and_then(|function| function.get("arguments")) {
            None => Cow::Borrowed(&[][..]),
            Some(arguments) => match arguments.text() {
                Some(text) => Cow::Borrowed(text.escaped()),
                // Some servers send the object itself.
                None => Cow::Owned(json::escape(&arguments.raw_text())),
            },
        };
        Self {
            index: call.number_at("index"),
            id: call.text_at("id").decode(),
            name: function
                .map_or(Text::default(), |function| function.text_at("name"))
                .decode(),
            arguments,
            signature: call
                .get("extra_content")
                .and_then(|extra| serde_json::from_slice(extra.raw()).ok()),
            is_whole: false,
        }
    }
}

/// Says who answers the calls to each of a request's tools.
#[derive(Clone, Debug, Default)]
pub struct Toolbox {
    /// The tools that we offer.
    pub ours: Vec<&'static str>,
    pub others: Others,
}

/// Who answers a call to a tool that is not ours.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Others {
    #[default]
    Client,
    /// The client sent no tools and expects no call, so we tell the model that there is no such tool.
    Us,
}

/// What gpt-oss puts before a tool's name.
const NAMESPACE: &str = "functions.";

impl Toolbox {
    /// The tool of ours that a model means. A server may leave a namespace before the name, or a marker after it.
    pub fn find(&self, written: &str) -> Option<&'static str> {
        let name = written.trim().trim_start_matches(NAMESPACE);
        let name = name
            .split_once("<|")
            .map_or(name, |(name, _)| name.trim_end());
        self.ours.iter().copied().find(|ours| *ours == name)
    }

    /// Whether more pieces could make `written` the name of a tool of ours.
    fn could_find(&self, written: &str) -> bool {
        let name = written.trim_start_matches(NAMESPACE).trim_end_matches('<');
        let begins_ours = self
            .ours
            .iter()
            .any(|ours| ours.starts_with(name) || NAMESPACE.starts_with(name));
        begins_ours || self.find(written).is_some()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The name is not all there yet.
    Unknown,
    Us,
    /// With its number among the client's calls.
    Client(usize),
}

/// What becomes of the arguments of the client's calls.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ClientCalls {
    /// They are passed on as they come, and need no keeping.
    Relayed,
    Kept,
}

struct Partial {
    id: String,
    name: String,
    arguments: Vec<u8>,
    signature: Option<Value>,
    /// Its arguments came as one whole object.
    came_whole: bool,
    owner: Owner,
}

/// The calls of a round, in the order in which they began.
#[derive(Default)]
pub struct Calls {
    pub ours: Vec<ToolCall>,
    pub theirs: Vec<ToolCall>,
}

/// Gives each call a slot, and each slot an owner as soon as its name allows. An owner never changes.
pub struct Assembler {
    toolbox: Toolbox,
    client_calls: ClientCalls,
    calls: Vec<Partial>,
    slots_by_index: HashMap<u64, usize>,
    /// How many of the first calls have their owner.
    decided: usize,
    /// How many of those are the client's.
    numbered: usize,
    has_ours: bool,
    size: usize,
}

impl Assembler {
    pub fn new(toolbox: Toolbox, client_calls: ClientCalls) -> Self {
        Self {
            toolbox,
            client_calls,
            calls: Vec::new(),
            slots_by_index: HashMap::new(),
            decided: 0,
            numbered: 0,
            has_ours: false,
            size: 0,
        }
    }

    pub fn toolbox(&self) -> &Toolbox {
        &self.toolbox
    }

    /// Adds a piece, and returns the slot of the call that it belongs to.
    pub fn add(&mut self, piece: Piece) -> usize {
        let is_object = piece.arguments.len() > 2
            && piece.arguments.starts_with(b"{")
            && piece.arguments.ends_with(b"}");
        let continued = self.slot_continued_by(&piece, is_object);
        let slot = continued.unwrap_or_else(|| self.begin());
        if let Some(index) = piece.index {
            self.slots_by_index.insert(index, slot);
        }

        let call = &mut self.calls[slot];
        if call.id.is_empty() {
            call.id = piece.id.into_owned();
        }
        // A name comes once, in pieces, or again in every piece.
        let more_name = piece.name.strip_prefix(&call.name).unwrap_or(&piece.name);
        if self.toolbox.find(&call.name).is_none() || call.owner != Owner::Us {
            call.name.push_str(more_name);
            self.size += more_name.len();
        }
        call.signature = piece.signature.or(call.signature.take());
        call.came_whole = is_object && continued.is_none();
        if !(self.client_calls == ClientCalls::Relayed && matches!(call.owner, Owner::Client(_))) {
            call.arguments.extend_from_slice(&piece.arguments);
            self.size += piece.arguments.len();
        }

        let is_named = self.toolbox.find(&call.name).is_some()
            || (more_name.is_empty() && !call.name.is_empty());
        let name_is_over = !piece.arguments.is_empty() && is_named;
        if name_is_over || self.toolbox.others == Others::Us || !self.toolbox.could_find(&call.name)
        {
            self.decide(slot);
        }
        slot
    }

    /// The slot of the call that `piece` continues, or None if it begins one. The index alone does not tell, since some
    /// servers give every call the same index, or none.
    fn slot_continued_by(&self, piece: &Piece, is_object: bool) -> Option<usize> {
        if piece.is_whole {
            return None;
        }
        let slot = match piece.index {
            Some(index) => *self.slots_by_index.get(&index)?,
            None => self.calls.len().checked_sub(1)?,
        };
        let call = &self.calls[slot];
        let begins_another = if piece.name.is_empty() || call.name.is_empty() {
            false
        } else if !piece.id.is_empty() && !call.id.is_empty() {
            piece.id != call.id
        } else {
            let completes_ours = self
                .toolbox
                .could_find(&[&call.name, &*piece.name].concat());
            let is_other_name = piece.name != call.name && !completes_ours;
            (call.came_whole && is_object) || (is_other_name && !call.arguments.is_empty())
        };
        if begins_another { None } else { Some(slot) }
    }

    fn begin(&mut self) -> usize {
        self.calls.push(Partial {
            id: String::new(),
            name: String::new(),
            arguments: Vec::new(),
            signature: None,
            came_whole: false,
            owner: Owner::Unknown,
        });
        self.size += size_of::<Partial>();
        self.calls.len() - 1
    }

    fn decide(&mut self, slot: usize) {
        let call = &mut self.calls[slot];
        if call.owner == Owner::Unknown {
            let is_ours =
                self.toolbox.others == Others::Us || self.toolbox.find(&call.name).is_some();
            call.owner = if is_ours { Owner::Us } else { Owner::Client(0) };
            self.has_ours |= is_ours;
        }
        // Numbers follow the order in which the calls began, whichever was named first.
        while let Some(call) = self
            .calls
            .get_mut(self.decided)
            .filter(|call| call.owner != Owner::Unknown)
        {
            if let Owner::Client(number) = &mut call.owner {
                *number = self.numbered;
                self.numbered += 1;
            }
            self.decided += 1;
        }
    }

    /// Takes every name as complete.
    pub fn settle(&mut self) {
        for slot in self.decided..self.calls.len() {
            self.decide(slot);
        }
    }

    /// Whose the call in `slot` is.
    pub fn owner(&self, slot: usize) -> Owner {
        self.calls[slot].owner
    }

    /// Whether some call's owner is not known yet.
    pub fn is_undecided(&self) -> bool {
        self.decided < self.calls.len()
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_ours(&self) -> bool {
        self.has_ours
    }

    /// About how many bytes are kept.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The whole calls. Ours have the plain name of their tool.
    pub fn finish(mut self) -> Calls {
        self.settle();
        let mut calls = Calls::default();
        for Partial {
            id,
            name,
            arguments,
            mut signature,
            owner,
            ..
        } in self.calls
        {
            let arguments = Text::new(&[b"\"", &arguments[..], b"\""].concat())
                .decode()
                .into_owned();
            if owner != Owner::Us {
                calls.theirs.push(ToolCall {
                    id,
                    name,
                    arguments,
                    signature,
                });
                continue;
            }
            let name = self.toolbox.find(&name).unwrap_or(&name);
            for arguments in split_objects(&arguments) {
                calls.ours.push(ToolCall {
                    id: id.clone(),
                    name: name.to_owned(),
                    arguments: arguments.to_owned(),
                    signature: signature.take(),
                });
            }
        }
        calls
    }
}

/// Two calls may arrive as two objects under one index, and one call as `{}` followed by its real arguments.
fn split_objects(arguments: &str) -> Vec<&str> {
    let mut values = serde_json::Deserializer::from_str(arguments).into_iter::<&RawValue>();
    let mut objects: Vec<&str> = values
        .by_ref()
        .map_while(Result::ok)
        .map(RawValue::get)
        .collect();
    objects.extend(
        arguments
            .get(values.byte_offset()..)
            .filter(|rest| rest.starts_with('{')),
    );
    objects.retain(|object| *object != "{}");
    if objects.is_empty() {
        vec![arguments]
    } else {
        objects
    }
}
