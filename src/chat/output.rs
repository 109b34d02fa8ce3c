//! The answer together with its way to the client.

use std::{sync::Arc, time::Duration};

use hyper::header::{ETAG, HeaderMap};
use tokio::time::timeout;

use super::{
    answer::Answer,
    ending::{self, Committed, Ending, Stop},
    gate::Author,
};
use crate::{
    api::{Dialect, Finish, Framing},
    net::outlet::{Exit, Medium, Outlet, SILENCE},
    wording::user as to_user,
};

/// How long the headers of a request that we hold may wait for the upstream's status.
pub(super) const HEADERS_WAIT: Duration = Duration::from_secs(9);

/// A shorter wait is not worth a line of progress.
pub(super) const NOTICEABLE: Duration = Duration::from_millis(500);

/// The kind of body that we write for an answer.
pub(super) fn medium(dialect: &dyn Dialect, framing: Framing) -> Medium {
    match framing {
        Framing::Stream => Medium::Stream(dialect.features().stream),
        Framing::Whole => Medium::Json,
    }
}

pub(super) struct Output {
    dialect: Arc<dyn Dialect>,
    pub answer: Answer,
    pub outlet: Outlet,
    /// The upstream's latest headers, for an answer that is not streamed.
    pub headers: HeaderMap,
    /// Whether a picture stands in the answer.
    pub has_picture: bool,
}

impl Output {
    pub(super) fn new(dialect: Arc<dyn Dialect>, answer: Answer, outlet: Outlet) -> Self {
        Self {
            dialect,
            answer,
            outlet,
            headers: HeaderMap::new(),
            has_picture: false,
        }
    }

    pub(super) fn flush(&mut self) {
        self.outlet.put(self.answer.take());
    }

    pub(super) fn say(&mut self, markdown: &str) {
        self.answer.say(markdown);
        self.flush();
    }

    pub(super) fn warn(&mut self, text: &str) {
        self.say(&to_user::warning(text));
    }

    pub(super) fn progress(&mut self, line: &str) {
        self.answer.progress(line);
        self.flush();
    }

    /// Waits for `work`, and tells the client `line` if that takes longer than `wait`.
    pub(super) async fn waiting_for<T>(
        &mut self,
        work: impl Future<Output = T>,
        wait: Duration,
        line: &str,
    ) -> T {
        let mut work = std::pin::pin!(work);
        if let Ok(done) = timeout(wait, &mut work).await {
            return done;
        }
        self.answer.join_in();
        self.progress(line);
        self.keep_alive(Duration::ZERO);
        work.await
    }

    /// Fills the silences from now on. The first keep-alive commits us to a 200, and comes after `wait`.
    pub(super) fn keep_alive(&self, wait: Duration) {
        self.outlet
            .keep_alive(medium(&*self.dialect, self.answer.framing()), wait);
    }

    /// From here on the ending is ours to write, and the silences are ours to fill.
    pub(super) fn take_over(&mut self) {
        self.answer.take_over();
        self.keep_alive(SILENCE);
    }

    fn committed(&self) -> Committed {
        if self.has_picture {
            Committed::Picture
        } else if self.outlet.is_open() {
            Committed::Open(self.answer.author())
        } else {
            Committed::Nothing
        }
    }

    pub(super) fn end(mut self, outcome: Result<Finish, Stop>) -> Exit {
        self.answer.end_status();
        self.flush();
        let ending = match outcome {
            Ok(finish) if self.answer.author() == Author::Us => return self.finish(finish),
            Ok(_) => return Exit::Complete,
            Err(stop) => ending::choose(stop, self.committed()),
        };
        match ending {
            Ending::Respond(response) => Exit::Respond(response),
            Ending::Refuse(failure) => {
                Exit::Respond(failure.into_response_as(|error| self.dialect.shape_error(error)))
            }
            Ending::PassOn(rest) => {
                self.answer.catch_up();
                self.flush();
                self.outlet.put(rest);
                Exit::Complete
            }
            Ending::Cut => Exit::Cut,
            Ending::Explain { why, finish } => {
                self.say(&to_user::no_reply(&why));
                self.finish(finish)
            }
            Ending::Fail { why, error } => {
                self.say(&to_user::no_reply(&why));
                self.outlet.put(self.answer.end(Err(error)));
                Exit::Complete
            }
        }
    }

    fn finish(mut self, finish: Finish) -> Exit {
        if self.answer.framing() == Framing::Stream {
            self.outlet.put(self.answer.end(Ok(finish)));
            return Exit::Complete;
        }
        self.headers.remove(ETAG);
        self.outlet
            .end_with_json(self.headers, vec![self.answer.end(Ok(finish))])
    }
}
