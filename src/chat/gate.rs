//! Hears all that the model says in one round, and decides what becomes of each frame.

use std::ops::Range;

use super::{
    markup::{self, Mark, Scope},
    written::{self, CallFinder, TextState},
};
use crate::{
    api::{
        Event, Finish, FrameKind, Keep, Reasoning, ToolCall, Usage,
        calls::{Assembler, ClientCalls, Owner, Toolbox},
    },
    pictures::Id,
};

/// What is passed on as it comes is kept only up to here, so that an endless stream costs no more memory.
const MAX_KEPT: usize = 4 << 20;

/// How much of a round the client gets as it comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Live,
    /// Only the reasoning. The text of a forced round is shown afterwards, and only if it came with a call.
    Forced,
    /// Nothing: one side or the other does not stream.
    Gathered,
}

/// Whose the answer is so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Author {
    /// Every byte is the upstream's.
    Upstream,
    /// We have added something, so the upstream's frames must fit in with ours. The ending is still the upstream's.
    Both,
    /// The ending is ours to write too.
    Us,
}

/// What the model said in one round.
#[derive(Default)]
pub struct Round {
    /// Without any calls that were written in it.
    pub text: String,
    pub reasoning: Reasoning,
    /// The calls that are ours to answer.
    pub ours: Vec<ToolCall>,
    pub theirs: Vec<ToolCall>,
    /// None when the stream ended without saying that it had.
    pub finish: Option<Finish>,
    /// Whether a stream that had begun well gave an error, or stopped short.
    pub broke_off: bool,
    pub usage: Usage,
    /// The links that the model wrote under our path for pictures. None for one that cannot be a picture's.
    pub links: Vec<Option<Id>>,
}

impl Round {
    /// Whether the model said nothing at all.
    pub fn is_silent(&self) -> bool {
        self.text.is_empty()
            && self.reasoning.text().is_empty()
            && self.ours.is_empty()
            && self.theirs.is_empty()
    }
}

/// What one frame added to the round.
pub struct Contents {
    text: Range<usize>,
    /// The slot of each piece of a call.
    slots: Vec<usize>,
    pub error: Option<String>,
}

/// What becomes of one frame of the upstream's.
pub enum Verdict {
    Pass,
    /// It is not yet known whose the frame is.
    Hold,
    Rewrite(Keep),
    Drop,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    /// The model has said nothing, so an error is still a refusal of the request.
    Waiting,
    Speaking,
    /// Nothing more can come that would change which calls are ours and which are the client's.
    Settled,
    /// The stream's end mark has come.
    Done,
}

/// Builds one [`Round`] from a response's events, and gives each frame its [`Verdict`].
pub struct Gate {
    mode: Mode,
    stage: Stage,
    /// Its `text` still has the written calls in it.
    round: Round,
    /// The bytes of text and reasoning so far, with those beyond [`MAX_KEPT`].
    heard: usize,
    calls: Assembler,
    written: CallFinder,
}

impl Gate {
    /// `lead_in` is what the client shows before the round's text.
    pub fn new(mode: Mode, toolbox: &Toolbox, lead_in: String) -> Self {
        let client_calls = if mode == Mode::Live {
            ClientCalls::Relayed
        } else {
            ClientCalls::Kept
        };
        Self {
            mode,
            stage: Stage::Waiting,
            round: Round::default(),
            heard: 0,
            written: CallFinder::new(toolbox.ours.clone(), lead_in),
            calls: Assembler::new(toolbox.clone(), client_calls),
        }
    }

    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// Whether the model has said anything.
    pub fn has_begun(&self) -> bool {
        self.stage > Stage::Waiting
    }

    /// Whether the model is in the middle of a call that is ours.
    pub fn is_calling(&self) -> bool {
        self.stage < Stage::Settled && self.calls.has_ours()
    }

    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// About how many bytes are kept that the client has not been sent.
    pub fn withheld(&self) -> usize {
        if self.mode == Mode::Live {
            self.calls.size()
        } else {
            self.calls.size() + self.heard
        }
    }

    /// The contents of a frame, before any of its events.
    pub fn next_frame(&self) -> Contents {
        let end = self.round.text.len();
        Contents {
            text: end..end,
            slots: Vec::new(),
            error: None,
        }
    }

    /// Takes in one event of the frame whose `contents` these are.
    pub fn hear(&mut self, event: Event, contents: &mut Contents) {
        match event {
            Event::Text(text) => {
                if self.has_room_for(text) {
                    self.round.text.push_str(text);
                    contents.text.end = self.round.text.len();
                }
                let is_growing = self.stage < Stage::Settled && self.heard <= MAX_KEPT;
                let state = if is_growing {
                    TextState::Growing
                } else {
                    TextState::Complete
                };
                self.written.advance(&self.round.text, state);
            }
            Event::Thought(field, text) => {
                if self.has_room_for(text) {
                    self.round.reasoning.add_text(field, text);
                }
            }
            Event::ThoughtBlocks(raw) => {
                if self.has_room_for(raw) {
                    self.round.reasoning.add_blocks(raw);
                }
            }
            Event::Call(piece) => {
                self.stage = self.stage.max(Stage::Speaking);
                self.written.advance(&self.round.text, TextState::Complete);
                contents.slots.push(self.calls.add(piece));
            }
            Event::Usage(usage) => self.round.usage.update(usage),
            Event::Finish(finish) => {
                self.round.finish = Some(finish);
                self.settle();
            }
            Event::Error(error) => contents.error = Some(error.to_owned()),
            Event::Done => {
                self.round.finish.get_or_insert(Finish::Stop);
                self.settle();
                self.stage = Stage::Done;
            }
        }
    }

    /// Counts something that the model said, and returns whether it is to be kept.
    fn has_room_for(&mut self, said: impl AsRef<[u8]>) -> bool {
        let had_room = self.heard <= MAX_KEPT || self.mode != Mode::Live;
        self.heard += said.as_ref().len();
        if self.heard > 0 {
            self.stage = self.stage.max(Stage::Speaking);
        }
        had_room
    }

    /// Takes all that has come as complete.
    pub fn settle(&mut self) {
        self.calls.settle();
        self.written.advance(&self.round.text, TextState::Complete);
        if self.stage >= Stage::Settled {
            return;
        }
        self.stage = Stage::Settled;
        let Round {
            text,
            reasoning,
            finish,
            ours,
            links,
            ..
        } = &mut self.round;
        let names = &self.calls.toolbox().ours;
        if names.is_empty() || finish.is_none() {
            return;
        }
        if *finish == Some(Finish::OutOfTokens) {
            self.written.take_unfinished();
        } else if self.calls.is_empty() {
            let thought = if text.trim().is_empty() {
                Some(reasoning.text())
            } else {
                markup::only_thought(text)
            };
            *ours = written::at_end_of(thought.unwrap_or_default(), names);
        }
        *links = links_in(text);
    }

    /// Whether the round has anything that we must act on, so that the answer's ending cannot be the upstream's.
    pub fn needs_us(&self) -> bool {
        let Round {
            ours,
            links,
            finish,
            ..
        } = &self.round;
        // Ollama sends nothing at all of a call that it had to cut.
        let may_be_cut_call = *finish == Some(Finish::OutOfTokens)
            && self.heard == 0
            && self.calls.is_empty()
            && !self.calls.toolbox().ours.is_empty();
        self.calls.has_ours()
            || self.written.has_calls()
            || !ours.is_empty()
            || !links.is_empty()
            || may_be_cut_call
    }

    /// What is to become of a frame now. A frame that is held is asked about again.
    pub fn judge(&self, kind: FrameKind, contents: &Contents, author: Author) -> Verdict {
        if self.mode == Mode::Gathered {
            return Verdict::Drop;
        }
        if self.calls.is_undecided()
            || (self.mode == Mode::Live && contents.text.end > self.written.settled())
        {
            return Verdict::Hold;
        }
        match (kind, author) {
            (_, Author::Upstream) | (FrameKind::Comment, _) | (FrameKind::Other, Author::Both) => {
                Verdict::Pass
            }
            // The banner's chunks have no index, which breaks SDKs once there are chunks of ours.
            (FrameKind::Banner | FrameKind::Other, _) => Verdict::Drop,
            (FrameKind::Chunk, _) => Verdict::Rewrite(self.keep(contents)),
        }
    }

    fn keep(&self, contents: &Contents) -> Keep {
        if self.mode == Mode::Forced {
            return Keep {
                text: Some(String::new()),
                call_numbers: Vec::new(),
            };
        }
        let number = |slot: &usize| match self.calls.owner(*slot) {
            Owner::Client(number) => Some(number),
            Owner::Us | Owner::Unknown => None,
        };
        Keep {
            text: self
                .written
                .without_calls(&self.round.text, contents.text.clone()),
            call_numbers: contents.slots.iter().map(number).collect(),
        }
    }

    /// The gate must have been settled.
    pub fn into_round(self) -> Round {
        let mut round = self.round;
        if let Some(text) = self.written.without_calls(&round.text, 0..round.text.len()) {
            round.text = text;
        }
        let calls = self.calls.finish();
        // A server may both parse a call and leave it in the text.
        if calls.ours.is_empty() {
            round.ours.extend(self.written.into_calls());
        }
        round.ours.extend(calls.ours);
        round.theirs = calls.theirs;
        round
    }
}

fn links_in(text: &str) -> Vec<Option<Id>> {
    if !markup::may_be_ours(text.as_bytes()) {
        return Vec::new();
    }
    let links = markup::scan(text, Scope::Prose)
        .into_iter()
        .filter_map(|(_, mark)| match mark {
            Mark::Picture { id, .. } => Some(Some(id)),
            Mark::Address(id) => Some(id),
            Mark::ImageData { .. } | Mark::Clip | Mark::Note | Mark::Progress => None,
        });
    links.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::calls::Piece;

    fn verdict(mode: Mode, kind: FrameKind, event: Event, author: Author) -> String {
        let mut gate = Gate::new(
            mode,
            &Toolbox {
                ours: vec!["draw_picture"],
                ..Toolbox::default()
            },
            String::new(),
        );
        let mut contents = gate.next_frame();
        gate.hear(event, &mut contents);
        let author = if gate.needs_us() { Author::Us } else { author };
        match gate.judge(kind, &contents, author) {
            Verdict::Pass => "pass".into(),
            Verdict::Hold => "hold".into(),
            Verdict::Drop => "drop".into(),
            Verdict::Rewrite(keep) => format!("keep {:?} {:?}", keep.text, keep.call_numbers),
        }
    }

    #[test]
    fn each_frame_has_its_verdict() {
        use Author::{Both, Upstream, Us};
        use FrameKind::{Banner, Chunk, Comment, Other};
        use Mode::{Forced, Gathered, Live};
        let call = |name: &'static str, arguments: &'static [u8]| {
            Event::Call(Piece {
                name: name.into(),
                arguments: arguments.into(),
                ..Piece::default()
            })
        };
        let nothing = || Event::Text("");
        let rows = [
            (Live, Chunk, Event::Text("Hi"), Upstream, "pass"),
            (Live, Chunk, Event::Text("Hi"), Both, "keep None []"),
            (Live, Chunk, Event::Text("Hi <tool"), Upstream, "hold"),
            (
                Live,
                Chunk,
                Event::Text("Hi draw_picture(prompt='a')."),
                Upstream,
                "keep Some(\"Hi .\") []",
            ),
            (Live, Chunk, call("draw", b""), Upstream, "hold"),
            (Live, Chunk, call("search", b""), Upstream, "pass"),
            (Live, Chunk, call("search", b""), Us, "keep None [Some(0)]"),
            (
                Live,
                Chunk,
                call("draw_picture", b"{"),
                Upstream,
                "keep None [None]",
            ),
            (Live, Banner, nothing(), Upstream, "pass"),
            (Live, Banner, nothing(), Both, "drop"),
            (Live, Comment, nothing(), Us, "pass"),
            (Live, Other, Event::Done, Both, "pass"),
            (Live, Other, Event::Done, Us, "drop"),
            (Forced, Chunk, Event::Text("Hi"), Us, "keep Some(\"\") []"),
            (Gathered, Chunk, Event::Text("Hi"), Us, "drop"),
        ];
        for (row, (mode, kind, event, author, expected)) in rows.into_iter().enumerate() {
            assert_eq!(verdict(mode, kind, event, author), expected, "row {row}");
        }
    }
}
