//! The one answer that the client sees, however many rounds went into it.

use bytes::Bytes;
use serde_json::Value;

use super::{
    conversation::continued,
    gate::{Author, Mode, Round},
    markup,
};
use crate::{
    api::{Activity, Close, Drawn, EndedBy, Finish, Frame, Framing, Keep, Request, Usage, Writer},
    wording::user::PROGRESS,
};

/// The form in which the client is told what it waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProgressForm {
    None,
    Reasoning,
    /// Open WebUI folds reasoning away, and has a line of its own for this.
    Status,
}

/// All that the client gets for one request. It starts as the upstream's, and only ever becomes more ours: see [`Author`].
pub struct Answer {
    writer: Box<dyn Writer>,
    framing: Framing,
    author: Author,
    /// What the client shows since our last block. The next block must first close whatever this leaves open.
    since_block: String,
    /// Whether the reasoning so far stops in the middle of a line.
    is_mid_thought: bool,
    progress_form: ProgressForm,
    /// The status line that the client shows now.
    status: Option<String>,
    /// Notes that go before the model's next output, and are void if there is none.
    preface: Vec<String>,
    usage: Usage,
    pictures: Vec<Drawn>,
}

impl Answer {
    /// `lead_in` is what the client shows before the answer.
    pub fn new(request: &Request, framing: Framing, lead_in: String) -> Self {
        Self {
            writer: request.dialect.writer(request, framing),
            framing,
            author: Author::Upstream,
            since_block: lead_in,
            is_mid_thought: false,
            progress_form: ProgressForm::Reasoning,
            status: None,
            preface: Vec::new(),
            usage: Usage::default(),
            pictures: Vec::new(),
        }
    }

    pub fn set_progress_form(&mut self, form: ProgressForm) {
        self.progress_form = form;
    }

    pub fn progress_form(&self) -> ProgressForm {
        self.progress_form
    }

    pub fn framing(&self) -> Framing {
        self.framing
    }

    pub fn author(&self) -> Author {
        self.author
    }

    /// What the client shows since our last block.
    pub fn since_block(&self) -> &str {
        &self.since_block
    }

    /// From here on the upstream's frames must fit in with what the client has had.
    pub fn join_in(&mut self) {
        self.author = self.author.max(Author::Both);
    }

    /// From here on the ending is ours to write.
    pub fn take_over(&mut self) {
        self.author = Author::Us;
    }

    /// Switches to streaming when the upstream streams unasked and the answer is still its own, since that is what the
    /// client would get without us.
    pub fn follow_stream(&mut self, request: &Request) {
        if self.author == Author::Upstream && self.framing == Framing::Whole {
            self.framing = Framing::Stream;
            self.writer = request.dialect.writer(request, self.framing);
        }
    }

    /// Keeps the next attempt from opening the answer a second time.
    pub fn prepare_for_retry(&mut self) {
        if self.writer.has_opened() {
            self.join_in();
        }
    }

    /// Takes the bytes that are ready to be streamed to the client.
    pub fn take(&mut self) -> Bytes {
        self.writer.take()
    }

    /// Writes a frame of the upstream's as it came.
    pub fn pass(&mut self, raw: &[u8], frame: Frame) {
        self.writer.pass(raw, frame);
    }

    /// The upstream's stream has ended, and all that has been passed of it is to go out.
    pub fn catch_up(&mut self) {
        self.writer.catch_up();
    }

    /// Writes what is to be kept of a frame of the upstream's.
    pub fn rewrite(&mut self, raw: &[u8], keep: &Keep) {
        let ended_by = if self.author == Author::Us {
            EndedBy::Us
        } else {
            EndedBy::Upstream
        };
        self.writer.rewrite(raw, keep, ended_by);
    }

    fn write(&mut self, text: &str) {
        self.join_in();
        self.writer.text(text);
    }

    /// A picture or a note, in a paragraph of its own.
    pub fn say(&mut self, markdown: &str) {
        self.end_status();
        let gap = markup::gap_after(&std::mem::take(&mut self.since_block));
        self.write(&[&gap, markdown, "\n\n"].concat());
    }

    /// Sets the notes that go before the model's next output.
    pub fn set_preface(&mut self, notes: Vec<String>) {
        self.preface = notes;
    }

    pub fn has_preface(&self) -> bool {
        !self.preface.is_empty()
    }

    /// Writes the preface, if that has not been done.
    pub fn say_preface(&mut self) {
        for note in std::mem::take(&mut self.preface) {
            self.say(&note);
        }
    }

    /// Puts a picture beside the text.
    pub fn attach(&mut self, picture: &Drawn, data_url: &str) {
        self.writer.attach(picture, data_url);
    }

    /// Adds a picture to those that the ending lists.
    pub fn list(&mut self, picture: Drawn) {
        self.pictures.push(picture);
    }

    /// Tells of a step that is too slight for a line of reasoning, to a client that has a status line.
    pub fn status(&mut self, line: &str) {
        if self.progress_form == ProgressForm::Status && self.status.as_deref() != Some(line) {
            self.writer.status(line, Activity::Ongoing);
            self.status = Some(line.to_owned());
            self.join_in();
        }
    }

    /// Takes the status line away, if there is one.
    pub fn end_status(&mut self) {
        if let Some(line) = self.status.take() {
            self.writer.status(&line, Activity::Over);
        }
    }

    /// Writes a line of progress. An answer that is not streamed has none.
    pub fn progress(&mut self, line: &str) {
        self.status(line);
        if self.framing == Framing::Stream && self.progress_form == ProgressForm::Reasoning {
            let start = if std::mem::take(&mut self.is_mid_thought) {
                "\n"
            } else {
                ""
            };
            self.writer.progress(&format!("{start}{PROGRESS}{line}\n"));
            self.join_in();
        }
    }

    /// Adds whatever of a round has not gone out as it came.
    pub fn show(&mut self, round: &Round, mode: Mode) {
        if mode != Mode::Live {
            self.end_status();
            self.say_preface();
            if mode == Mode::Gathered {
                self.writer.reasoning(&round.reasoning);
            }
            self.write(&round.text);
            self.writer.calls(&round.theirs);
        }
        self.since_block = continued(&self.since_block, &round.text).into_owned();
    }

    /// Adds a round's usage, and notes whether its reasoning stopped in mid-line, whether or not its text was shown.
    pub fn count(&mut self, round: &mut Round) {
        let thought = round.reasoning.text();
        if !thought.is_empty() {
            self.is_mid_thought = !thought.ends_with('\n');
        }
        self.usage.add_round(std::mem::take(&mut round.usage));
    }

    /// Has the answer report its usage even if no model had a part in it.
    pub fn ensure_usage(&mut self) {
        self.usage.demand();
    }

    /// Takes in a round that came as one body, whose other fields the answer keeps.
    pub fn keep_body(&mut self, body: Bytes) {
        self.writer.keep_body(body);
    }

    /// Writes the ending, and returns all that has not been taken. An error comes after the status has been sent.
    pub fn end(self, outcome: Result<Finish, Value>) -> Bytes {
        self.writer.end(Close {
            outcome,
            usage: self.usage,
            pictures: self.pictures,
        })
    }
}
