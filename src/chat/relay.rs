//! Reads one round from the upstream: passes on what is the client's, and holds back what is ours.

use serde_json::{Map, Value};

use super::answer::{Answer, Touch};
use crate::{
    openai::{
        calls::{self, Assembler, LEAK_TAG, Owner, ToolCall},
        json::{self, Json},
        reasoning::{self, Reasoning},
    },
    wire::sse::{Event, MAX_EVENT},
    wording::user as say,
};

/// Text beyond this is passed on but not kept for a further round, so that an endless stream costs no more memory.
const MAX_KEPT: usize = 4 << 20;
/// By here a call that was left in the text has named its tool.
const LEAK_NAMED_BY: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Events are passed on as they come.
    Live,
    /// Only the reasoning is. The text of a forced round is shown only if it comes with a call.
    Forced,
    /// Nothing is: one side or the other does not stream.
    Gathered,
}

#[derive(Debug)]
pub enum Fault {
    /// An error in place of any output, with its text.
    Refused(String),
    /// An error in the middle of an answer that we have to end ourselves.
    Reported(String),
    TooLarge,
}

/// What the model said in one round.
#[derive(Default)]
pub struct Round {
    pub text: String,
    pub reasoning: Map<String, Value>,
    pub ours: Vec<ToolCall>,
    pub theirs: Vec<ToolCall>,
    /// None when the stream ended without saying that it had.
    pub finish: Option<String>,
}

/// Whether the text is a call that the server failed to parse.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leak {
    Possible,
    Suspected,
    No,
}

pub struct Relay<'t> {
    mode: Mode,
    names: &'t [&'t str],
    /// A note to put before the model's first output.
    preface: Option<String>,
    calls: Assembler<'t>,
    /// Events that wait until we know whose call they belong to, each with the slots of its fragments.
    held: Vec<(Vec<u8>, Vec<usize>)>,
    held_size: usize,
    /// Still escaped.
    text: String,
    reasoning: Reasoning,
    kept: usize,
    leak: Leak,
    leaked: Vec<ToolCall>,
    began: bool,
    loading: bool,
    usage: Option<Value>,
    finish: Option<String>,
    done: bool,
}

/// With `n` above 1 we offer no tool, and the other choices pass as they are.
fn first_choice<'j, 'a>(chunk: &'j Json<'a>) -> Option<&'j Json<'a>> {
    chunk.items("choices").first().filter(|choice| choice.number("index").is_none_or(|index| index == 0))
}

/// A chunk of llama-swap's loading banner, which is not the model's.
fn is_banner(chunk: &Json) -> bool {
    let bare = first_choice(chunk).filter(|choice| chunk.children.len() == 1 && choice.children.len() == 1);
    bare.and_then(|choice| choice.get("delta"))
        .is_some_and(|delta| matches!(&*delta.children, [only] if only.key == "reasoning_content"))
}

fn is_error(chunk: &Json) -> bool {
    chunk.get("error").is_some() || chunk.escaped_at("object") == "error"
}

impl<'t> Relay<'t> {
    pub fn new(mode: Mode, names: &'t [&'t str], preface: Option<String>) -> Self {
        let (held, held_size, text, reasoning, kept, leaked, began, loading, usage, finish, done) = Default::default();
        let (calls, leak) =
            (Assembler::new(names, mode == Mode::Live), if names.is_empty() { Leak::No } else { Leak::Possible });
        Self {
            mode,
            names,
            preface,
            calls,
            held,
            held_size,
            text,
            reasoning,
            kept,
            leak,
            leaked,
            began,
            loading,
            usage,
            finish,
            done,
        }
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// Takes an answer that is not streamed. Returns whether it was a completion.
    pub fn whole(&mut self, body: &[u8], answer: &mut Answer) -> Result<bool, Fault> {
        let text = json::lossy(body);
        let Ok(root) = Json::parse(&text) else { return Ok(false) };
        if is_error(&root) && root.items("choices").is_empty() {
            return Err(Fault::Refused(root.raw.to_owned()));
        }
        self.read(&root, "message", answer);
        self.settle(answer);
        self.done = true;
        Ok(first_choice(&root).is_some())
    }

    pub fn event(&mut self, raw: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let text = json::lossy(raw);
        let event = Event::read(&text);
        let chunk = if let Event::Data(data) = &event { Json::parse(data).ok() } else { None };
        let error = match (&event, &chunk) {
            (Event::Stray(text), _) if text.starts_with('{') || text.contains("error") => {
                Some(text.trim_start_matches("error:"))
            }
            (_, Some(chunk)) if is_error(chunk) => Some(chunk.raw),
            _ => None,
        };
        let mut slots = Vec::new();
        match (error, &chunk) {
            (Some(error), _) if !self.began => return Err(Fault::Refused(error.to_owned())),
            (Some(error), _) if answer.touch == Touch::Ours => return Err(Fault::Reported(error.to_owned())),
            (None, Some(chunk)) if self.began || !is_banner(chunk) => slots = self.read(chunk, "delta", answer),
            _ if matches!(&event, Event::Data(data) if data == "[DONE]") => {
                self.done = true;
                self.settle(answer);
            }
            _ => {}
        }
        if self.calls.is_undecided() || self.leak == Leak::Suspected {
            self.held_size += raw.len();
            self.held.push((raw.to_vec(), slots));
        } else {
            self.release(answer);
            self.emit(raw, chunk.as_ref(), &slots, answer);
        }
        if self.held_size.max(self.calls.size()) > MAX_EVENT { Err(Fault::TooLarge) } else { Ok(()) }
    }

    /// Notes what a chunk or a whole body says. Returns the slots of its call fragments.
    fn read(&mut self, chunk: &Json, part: &str, answer: &mut Answer) -> Vec<usize> {
        answer.adopt_identity(chunk);
        let choice = first_choice(chunk);
        let mut slots = Vec::new();
        if let Some(delta) = choice.and_then(|choice| choice.get(part)) {
            let before = self.text.len();
            if self.kept < MAX_KEPT || part == "message" {
                self.text.extend(crate::openai::message::texts(delta));
                self.kept += self.text.len() - before + self.reasoning.add(delta);
            }
            if self.leak != Leak::No && self.text.len() > before && before <= LEAK_NAMED_BY {
                self.leak = self.judge_text();
            }
            slots.extend(delta.items("tool_calls").iter().map(|fragment| self.calls.add(fragment, part == "message")));
        }
        if let Some(usage) = chunk.get("usage") {
            self.usage = serde_json::from_str(usage.raw).ok();
            answer.usage_apart = chunk.items("choices").is_empty();
        }
        let finish = choice.map_or("", |choice| choice.escaped_at("finish_reason"));
        if !finish.is_empty() {
            self.finish = Some(finish.to_owned());
            self.settle(answer);
        }
        if self.calls.has_ours() {
            answer.raise(Touch::Ours);
        }
        if answer.touch == Touch::Ours
            && let Some(timings) = chunk.get("timings")
        {
            answer.timings = Some(timings.raw.to_owned());
        }
        self.began |= self.kept > 0 || !self.calls.is_empty() || self.finish.is_some();
        if self.began
            && self.mode == Mode::Live
            && let Some(preface) = self.preface.take()
        {
            answer.block(&preface);
        }
        slots
    }

    fn judge_text(&self) -> Leak {
        let text = json::unescape(&self.text);
        let start = text.trim_start();
        let may_be_ours = self.text.len() <= LEAK_NAMED_BY || self.names.iter().any(|name| text.contains(name));
        match may_be_ours && (LEAK_TAG.starts_with(start) || start.starts_with(LEAK_TAG)) {
            true if start.is_empty() => Leak::Possible,
            true => Leak::Suspected,
            false => Leak::No,
        }
    }

    /// Nothing more is coming that could change whose the calls are.
    fn settle(&mut self, answer: &mut Answer) {
        self.calls.settle();
        if std::mem::replace(&mut self.leak, Leak::No) == Leak::Suspected
            && let Some(leaked) =
                calls::leaked(&json::unescape(&self.text), self.names, self.finish.as_deref() == Some("length"))
        {
            self.leaked = leaked;
            self.text.clear();
        }
        // Ollama sends nothing at all of a call that it had to cut.
        let silent = !self.names.is_empty()
            && self.kept == 0
            && self.calls.is_empty()
            && self.finish.as_deref() == Some("length");
        if silent || self.calls.has_ours() || !self.leaked.is_empty() {
            answer.raise(Touch::Ours);
        }
    }

    fn release(&mut self, answer: &mut Answer) {
        self.held_size = 0;
        for (raw, slots) in std::mem::take(&mut self.held) {
            let text = json::lossy(&raw);
            let event = Event::read(&text);
            let chunk = if let Event::Data(data) = &event { Json::parse(data).ok() } else { None };
            self.emit(&raw, chunk.as_ref(), &slots, answer);
        }
    }

    fn emit(&mut self, raw: &[u8], chunk: Option<&Json>, slots: &[usize], answer: &mut Answer) {
        let delta = chunk.and_then(first_choice).and_then(|choice| choice.get("delta"));
        match chunk {
            _ if self.mode == Mode::Gathered => return,
            _ if answer.touch == Touch::None => answer.pass(raw),
            // The banner's chunks have no index, which breaks SDKs, and here it is we who made the model load.
            Some(chunk) if !self.began && is_banner(chunk) => {
                if !std::mem::replace(&mut self.loading, true) {
                    answer.progress(say::LOADING);
                }
                return;
            }
            Some(chunk) => self.fit(chunk, slots, answer).iter().for_each(|fitted| answer.event(fitted)),
            None if answer.touch == Touch::Added || Event::read(&json::lossy(raw)) == Event::Comment => {
                answer.pass(raw)
            }
            None => {}
        }
        if let Some(delta) = delta {
            answer.role_sent |= delta.get("role").is_some();
            if let Some(thought) =
                reasoning::FIELDS.iter().map(|field| delta.escaped_at(field)).find(|text| !text.is_empty())
            {
                answer.mid_thought = !thought.ends_with("\\n");
            }
        }
    }

    /// A chunk as part of an answer that we have touched. None when nothing of it is left.
    fn fit(&self, chunk: &Json, slots: &[usize], answer: &Answer) -> Option<String> {
        let ours = answer.touch == Touch::Ours;
        let Some((choice, delta)) = first_choice(chunk).and_then(|choice| Some((choice, choice.get("delta")?))) else {
            return (!ours).then(|| chunk.raw.replace(['\n', '\r'], " "));
        };
        let forced = self.mode == Mode::Forced;
        let theirs =
            delta.items("tool_calls").iter().zip(slots).filter_map(|(fragment, &slot)| match self.calls.owner(slot) {
                Owner::Client(number) if !forced => Some(fragment.with(&[("index", Some(&number.to_string()))])),
                _ => None,
            });
        let theirs =
            Some(theirs.collect::<Vec<_>>()).filter(|theirs| !theirs.is_empty()).map(|theirs| json::array(&theirs));
        let mut changes = vec![("tool_calls", theirs.as_deref())];
        changes.extend(answer.role_sent.then_some(("role", None)));
        changes.extend((forced || !self.leaked.is_empty()).then_some(("content", None)));
        let says = |member: &Json| {
            !matches!(member.raw, "null" | "\"\"") && changes.iter().all(|(changed, _)| *changed != member.key)
        };
        if ours && theirs.is_none() && !delta.children.iter().any(says) {
            return None;
        }
        let delta = delta.with(&changes);
        let mut changes = vec![("delta", Some(delta.as_str())), ("index", Some("0"))];
        changes.extend(ours.then_some(("finish_reason", Some("null"))));
        let others = chunk.items("choices").iter().skip(1).map(|other| other.raw.to_owned());
        let choices = json::array(&[choice.with(&changes)].into_iter().chain(others).collect::<Vec<_>>());
        let mut changes = vec![("choices", Some(choices.as_str()))];
        changes.extend((!answer.id.is_empty()).then_some(("id", Some(answer.id.as_str()))));
        changes.extend(ours.then_some(("usage", None)));
        // Between JSON's tokens a line break means nothing, and in an event it would.
        Some(chunk.with(&changes).replace(['\n', '\r'], " "))
    }

    /// Ends the round. If we have touched the answer, whatever of the round has not gone out yet is added to it.
    pub fn end(mut self, forced: bool, answer: &mut Answer) -> Round {
        self.settle(answer);
        self.release(answer);
        if answer.touch == Touch::None && self.preface.is_none() {
            return Round::default();
        }
        let (mut ours, theirs) = self.calls.finish();
        ours.append(&mut self.leaked);
        let finish = self.finish.or(self.done.then(|| "stop".into()));
        let round = Round {
            text: json::unescape(&self.text).into_owned(),
            reasoning: self.reasoning.finish(),
            ours,
            theirs,
            finish,
        };
        self.usage.into_iter().for_each(|usage| answer.add_usage(usage));
        if self.mode == Mode::Live {
            answer.follow(&round.text);
        } else if !forced || !round.ours.is_empty() {
            self.preface.iter().for_each(|preface| answer.block(preface));
            if self.mode == Mode::Gathered {
                answer.reasoning(&round.reasoning);
            }
            answer.text(&round.text);
            answer.calls(&round.theirs);
        }
        round
    }
}
