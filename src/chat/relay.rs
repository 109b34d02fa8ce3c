//! Takes one round's stream through its stages: bytes to frames, frames to events, the gate, and the answer.

use std::collections::VecDeque;

use super::{
    answer::Answer,
    gate::{Author, Contents, Gate, Mode, Round, Verdict},
    markup,
};
use crate::{
    api::{Decoder, Dialect, Frame, FrameKind, calls::Toolbox},
    wire::frames::{Framer, MAX_EVENT},
    wording::user::{LOADING, WRITING_CALL},
};

/// Why a stream cannot be relayed any further.
#[derive(Debug)]
pub enum Fault {
    /// An error came in place of any output. `rest` is what has come of the stream from that frame on.
    Refused {
        error: String,
        rest: Vec<u8>,
    },
    /// An error came in the middle of an answer that we have to end ourselves.
    Reported(String),
    TooLarge,
}

struct Held {
    raw: Vec<u8>,
    frame: Frame,
    contents: Contents,
}

/// How far the client's progress line has followed the round.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Told {
    Nothing,
    Loading,
    Speaking,
    Calling,
}

/// Relays one round's stream. Frames reach the answer in the order in which they came, so one that is held holds all
/// that follow it.
pub struct Relay {
    framer: Framer,
    decoder: Box<dyn Decoder>,
    gate: Gate,
    held: VecDeque<Held>,
    held_size: usize,
    told: Told,
    has_passed_error: bool,
}

impl Relay {
    pub fn new(dialect: &dyn Dialect, gate: Gate) -> Self {
        Self {
            framer: Framer::new(dialect.features().stream),
            decoder: dialect.decoder(),
            gate,
            held: VecDeque::new(),
            held_size: 0,
            told: Told::Nothing,
            has_passed_error: false,
        }
    }

    /// Whether frames wait, so that the client's silence is of our making.
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Whether the stream's end mark has come.
    pub fn is_done(&self) -> bool {
        self.gate.is_done()
    }

    /// Takes the next bytes of the stream.
    pub fn push(&mut self, mut bytes: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        while let Some(raw) = self.framer.next(&mut bytes).map_err(|_| Fault::TooLarge)? {
            self.frame(&raw, bytes, answer)?;
        }
        Ok(())
    }

    /// Takes the end of the stream, whose last frame may lack its ending.
    pub fn push_end(&mut self, answer: &mut Answer) -> Result<(), Fault> {
        let raw = self.framer.take_rest();
        if raw.is_empty() {
            Ok(())
        } else {
            self.frame(&raw, &[], answer)
        }
    }

    /// `later` is what has come after this frame.
    fn frame(&mut self, raw: &[u8], later: &[u8], answer: &mut Answer) -> Result<(), Fault> {
        let mut contents = self.gate.next_frame();
        let frame = self
            .decoder
            .frame(raw, &mut |event| self.gate.hear(event, &mut contents));
        match contents.error.take() {
            Some(error) if !self.gate.has_begun() => {
                return Err(Fault::Refused {
                    error,
                    rest: [raw, later].concat(),
                });
            }
            Some(error) if answer.author() == Author::Us => return Err(Fault::Reported(error)),
            Some(_) => self.has_passed_error = true,
            None => {}
        }
        self.release(answer);
        if !self.held.is_empty() || !self.send(raw, frame, &contents, answer) {
            self.held_size += raw.len();
            self.held.push_back(Held {
                raw: raw.to_vec(),
                frame,
                contents,
            });
        }
        if self.held_size.max(self.gate.withheld()) > MAX_EVENT {
            Err(Fault::TooLarge)
        } else {
            Ok(())
        }
    }

    /// Acts on what the gate has learnt, and sends the held frames that no longer need to be.
    fn release(&mut self, answer: &mut Answer) {
        if self.told < Told::Speaking && self.gate.has_begun() {
            self.told = Told::Speaking;
            answer.end_status();
            if self.gate.mode() == Mode::Live {
                answer.say_preface();
            }
        }
        if self.gate.needs_us() {
            answer.take_over();
            if self.told < Told::Calling && self.gate.is_calling() {
                self.told = Told::Calling;
                answer.status(WRITING_CALL);
            }
        }
        while let Some(held) = self.held.pop_front() {
            if !self.send(&held.raw, held.frame, &held.contents, answer) {
                self.held.push_front(held);
                return;
            }
            self.held_size -= held.raw.len();
        }
    }

    /// Does with a frame as the gate says. Returns false if that is to hold it.
    fn send(&mut self, raw: &[u8], frame: Frame, contents: &Contents, answer: &mut Answer) -> bool {
        match self.gate.judge(frame.kind, contents, answer.author()) {
            Verdict::Hold => return false,
            Verdict::Pass => answer.pass(raw, frame),
            Verdict::Rewrite(keep) => answer.rewrite(raw, &keep),
            Verdict::Drop if frame.kind == FrameKind::Banner && self.told < Told::Loading => {
                self.told = Told::Loading;
                answer.progress(LOADING);
            }
            Verdict::Drop => {}
        }
        true
    }

    /// Ends the round, however the stream has ended.
    pub fn finish(mut self, answer: &mut Answer) -> Round {
        let has_begun = self.gate.has_begun();
        self.gate.settle();
        if has_begun {
            self.release(answer);
        }
        answer.catch_up();
        let round = self.gate.into_round();
        Round {
            broke_off: self.has_passed_error || round.finish.is_none(),
            ..round
        }
    }
}

/// A round that came as one body.
pub enum Whole {
    Round {
        round: Box<Round>,
        /// See [`Gate::needs_us`].
        needs_us: bool,
    },
    /// The body holds an error, though its status is 200.
    Error,
    /// The body is not an answer of this API.
    NoCompletion,
}

/// Whether an answer that is not streamed could have anything in it for us, and is worth reading.
pub fn may_need_us(dialect: &dyn Dialect, body: &[u8], toolbox: &Toolbox) -> bool {
    let names_a_tool = toolbox
        .ours
        .iter()
        .any(|name| memchr::memmem::find(body, name.as_bytes()).is_some());
    names_a_tool || markup::may_be_ours(body) || !dialect.is_only_text(body)
}

/// Reads an answer that is not streamed. This takes time in proportion to the body.
pub fn read_whole(dialect: &dyn Dialect, body: &[u8], mut gate: Gate) -> Whole {
    let mut contents = gate.next_frame();
    let is_completion = dialect.read_whole(body, &mut |event| gate.hear(event, &mut contents));
    if contents.error.is_some() {
        Whole::Error
    } else if is_completion {
        Whole::Round {
            needs_us: gate.needs_us(),
            round: Box::new(gate.into_round()),
        }
    } else {
        Whole::NoCompletion
    }
}
