//! Puts tool calls together from their fragments, in every dialect, and tells ours from the client's.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::json::{self, Json};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// The name is not all there yet.
    Unknown,
    Ours,
    /// With its number among the client's calls.
    Client(usize),
}

#[derive(Debug)]
struct Partial {
    id: String,
    name: String,
    /// Still escaped, since a fragment may end between the halves of a surrogate pair.
    arguments: String,
    extra_content: Option<Value>,
    /// Its arguments came as one whole object.
    whole: bool,
    owner: Owner,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
    /// Gemini's thought signature, which it wants back.
    pub extra_content: Option<Value>,
}

impl ToolCall {
    pub fn to_json(&self) -> Value {
        let function = json!({"name": self.name, "arguments": self.arguments});
        let mut call = json!({"id": self.id, "type": "function", "function": function});
        if let Some(extra) = &self.extra_content {
            call["extra_content"] = extra.clone();
        }
        call
    }
}

pub struct Assembler<'t> {
    ours: &'t [&'t str],
    /// Whether the client's calls have been passed on as they came, so that their arguments need no keeping.
    relayed: bool,
    calls: Vec<Partial>,
    by_index: HashMap<u64, usize>,
    /// How many of the first calls have their owner, and how many of those are the client's.
    decided: usize,
    clients: usize,
    has_ours: bool,
    size: usize,
}

impl<'t> Assembler<'t> {
    pub fn new(ours: &'t [&'t str], relayed: bool) -> Self {
        Self {
            ours,
            relayed,
            calls: Vec::new(),
            by_index: HashMap::new(),
            decided: 0,
            has_ours: false,
            clients: 0,
            size: 0,
        }
    }

    /// Adds one element of `tool_calls`, and returns the slot of the call that it belongs to. `whole` is for the calls
    /// of an answer that is not streamed.
    pub fn add(&mut self, fragment: &Json, whole: bool) -> usize {
        let function = fragment.get("function");
        let id = fragment.escaped_at("id");
        let name = function.map_or("", |function| function.escaped_at("name"));
        let index = fragment.number("index");
        let known = index.map_or(self.calls.len().checked_sub(1), |index| self.by_index.get(&index).copied());
        let arguments = function.and_then(|function| function.get("arguments")).filter(|value| value.raw != "\"\"");
        let is_object = arguments
            .map(|value| value.raw.trim_matches('"'))
            .is_some_and(|text| text.len() > 2 && text.starts_with('{') && text.ends_with('}'));
        let slot = known.filter(|&slot| !whole && !self.begins_another(&self.calls[slot], id, name, is_object));
        let slot_is_new = slot.is_none();
        let slot = slot.unwrap_or_else(|| self.begin());
        self.by_index.extend(index.map(|index| (index, slot)));

        let call = &mut self.calls[slot];
        if call.id.is_empty() {
            id.clone_into(&mut call.id);
        }
        // A name comes once, in pieces, or again in every fragment.
        let more = name.strip_prefix(&call.name).unwrap_or(name);
        if call.owner != Owner::Ours {
            call.name.push_str(more);
        }
        if let Some(extra) = fragment.get("extra_content") {
            call.extra_content = serde_json::from_str(extra.raw).ok();
        }
        call.whole = is_object && slot_is_new;
        if !(self.relayed && matches!(call.owner, Owner::Client(_))) {
            match arguments.map(|value| value.escaped().ok_or(value.raw)) {
                Some(Ok(piece)) => call.arguments.push_str(piece),
                Some(Err(object)) => call.arguments.push_str(&json::escape(object)),
                None => {}
            }
            self.size += fragment.raw.len();
        }

        let could_be_ours = self.ours.iter().any(|ours| ours.starts_with(&call.name));
        let name_is_over = arguments.is_some() && (self.ours.contains(&&*call.name) || more.is_empty());
        if !could_be_ours || (name_is_over && !call.name.is_empty()) {
            self.decide(slot);
        }
        slot
    }

    /// Some servers give every call the same index, or none.
    fn begins_another(&self, call: &Partial, id: &str, name: &str, is_object: bool) -> bool {
        if name.is_empty() || call.name.is_empty() {
            return false;
        }
        if !id.is_empty() && !call.id.is_empty() {
            return id != call.id;
        }
        let completes_ours =
            self.ours.iter().any(|ours| ours.strip_prefix(&call.name).is_some_and(|r| r.starts_with(name)));
        (call.whole && is_object)
            || (name != call.name && !completes_ours && (call.whole || !call.arguments.is_empty()))
    }

    fn begin(&mut self) -> usize {
        let (id, name, arguments) = Default::default();
        self.calls.push(Partial { id, name, arguments, extra_content: None, whole: false, owner: Owner::Unknown });

        self.calls.len() - 1
    }

    fn decide(&mut self, slot: usize) {
        let call = &mut self.calls[slot];
        if call.owner == Owner::Unknown {
            call.owner = if self.ours.contains(&&*call.name) { Owner::Ours } else { Owner::Client(0) };
            self.has_ours |= call.owner == Owner::Ours;
        }
        // Numbers follow the order in which the calls began, whichever was named first.
        while let Some(call) = self.calls.get_mut(self.decided).filter(|call| call.owner != Owner::Unknown) {
            if let Owner::Client(number) = &mut call.owner {
                (*number, self.clients) = (self.clients, self.clients + 1);
            }
            self.decided += 1;
        }
    }

    /// Takes every name as complete.
    pub fn settle(&mut self) {
        (self.decided..self.calls.len()).for_each(|slot| self.decide(slot));
    }

    pub fn owner(&self, slot: usize) -> Owner {
        self.calls[slot].owner
    }

    pub fn is_undecided(&self) -> bool {
        self.decided < self.calls.len()
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }

    pub fn has_ours(&self) -> bool {
        self.has_ours
    }

    /// The bytes of the fragments that were kept.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Our calls and the client's.
    pub fn finish(mut self) -> (Vec<ToolCall>, Vec<ToolCall>) {
        self.settle();
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for Partial { id, name, arguments, mut extra_content, owner, .. } in self.calls {
            let (id, arguments) = (json::unescape(&id).into_owned(), json::unescape(&arguments));
            let (list, each) = match owner {
                Owner::Ours => (&mut ours, split_objects(&arguments)),
                _ => (&mut theirs, vec![&*arguments]),
            };
            list.extend(each.into_iter().map(|arguments| ToolCall {
                id: id.clone(),
                name: name.clone(),
                arguments: arguments.to_owned(),
                extra_content: extra_content.take(),
            }));
        }
        (ours, theirs)
    }
}

/// Two calls may arrive as two objects under one index, and one call as `{}` followed by its real arguments.
fn split_objects(arguments: &str) -> Vec<&str> {
    let mut values = serde_json::Deserializer::from_str(arguments).into_iter::<&RawValue>();
    let mut objects: Vec<&str> = values.by_ref().map_while(Result::ok).map(RawValue::get).collect();
    objects.extend(arguments.get(values.byte_offset()..).filter(|rest| rest.starts_with('{')));
    objects.retain(|object| *object != "{}");
    if objects.is_empty() { vec![arguments] } else { objects }
}

/// How a call begins when the server has left it in the text.
pub const LEAK_TAG: &str = "<tool_call>";

/// The calls in a text that is nothing but calls to our tools.
pub fn leaked(text: &str, ours: &[&str], cut_short: bool) -> Option<Vec<ToolCall>> {
    #[derive(Deserialize)]
    struct Leak {
        name: String,
        arguments: Box<RawValue>,
    }
    let mut calls = Vec::new();
    for block in text.trim().strip_prefix(LEAK_TAG)?.split(LEAK_TAG) {
        let block = block.trim().trim_end_matches("</tool_call>");
        let leaks =
            serde_json::from_str::<Vec<Leak>>(block).or_else(|_| serde_json::from_str(block).map(|one| vec![one]));
        let call = |name: &str, arguments: &str| ToolCall {
            id: String::new(),
            name: name.into(),
            arguments: arguments.into(),
            extra_content: None,
        };
        match leaks {
            Ok(leaks) => calls.extend(leaks.iter().map(|leak| call(&leak.name, leak.arguments.get()))),
            Err(_) => calls.push(call(ours.iter().find(|name| cut_short && block.contains(*name))?, "")),
        }
    }
    Some(calls).filter(|calls| !calls.is_empty() && calls.iter().all(|call| ours.contains(&&*call.name)))
}
