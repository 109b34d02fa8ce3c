//! Whose turn it is. This knows nothing of servers, so that it can be tested on paused time.

use std::{collections::VecDeque, time::Duration};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

/// ComfyUI keeps an idle GPU this long, in case another drawing follows.
const IDLE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Upstream,
    Comfy,
}

impl Side {
    fn other(self) -> Self {
        if self == Self::Upstream { Self::Comfy } else { Self::Upstream }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Refused {
    /// The other side was still at work when the wait ran out.
    Waited(Duration),
    /// The other side would not give the GPU up.
    Handover(String),
    Stopping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub holder: Side,
    pub changing_hands: bool,
    pub working: usize,
    /// By side.
    pub waiting: [usize; 2],
    /// How many turns have begun, and how long the handover to the latest took.
    pub turn: u64,
    pub handover: Duration,
}

/// A share of the GPU, until it is dropped.
pub struct Share {
    events: mpsc::UnboundedSender<Event>,
    pub turn: u64,
    /// The handover that this share waited for.
    pub handover: Duration,
}

enum Event {
    Released,
    GaveUp,
    Stop,
}

impl Drop for Share {
    fn drop(&mut self) {
        let _ = self.events.send(Event::Released);
    }
}

struct Waiter<T> {
    side: Side,
    since: Instant,
    token: T,
    reply: oneshot::Sender<Result<Share, Refused>>,
}

/// Tells the keeper when a waiter leaves, since the requests held for its sake may then go.
struct Leaving<'a>(&'a mpsc::UnboundedSender<Event>);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        let _ = self.0.send(Event::GaveUp);
    }
}

/// Each waiter brings a `T`, which the handover to its side may need.
pub(super) struct Turns<T> {
    requests: mpsc::UnboundedSender<Waiter<T>>,
    events: mpsc::UnboundedSender<Event>,
    pub status: watch::Receiver<Status>,
}

impl<T: Clone> Turns<T> {
    /// The future keeps the turns, and must be polled. `hand_over` makes the GPU ready for a side. What an earlier
    /// process left on the GPU is unknown, so it begins and ends with a handover to the upstream.
    pub(super) fn new<F: Future<Output = Result<(), String>>>(
        wait: Duration,
        hand_over: impl Fn(Side, Vec<T>) -> F,
    ) -> (Self, impl Future<Output = ()>) {
        let ((requests, asked), (events, heard)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let now = Status {
            holder: Side::Comfy,
            changing_hands: true,
            working: 0,
            waiting: [0; 2],
            turn: 0,
            handover: Duration::ZERO,
        };
        let (published, status) = watch::channel(now);
        let (since, queue) = (Instant::now(), VecDeque::new());
        let keeper = Keeper {
            wait,
            asked,
            heard,
            events: events.clone(),
            published,
            now,
            queue,
            since,
            idle_since: since,
            stopping: false,
        };
        (Self { requests, events, status }, keeper.run(hand_over))
    }

    pub(super) async fn share(&self, side: Side, token: T) -> Result<Share, Refused> {
        let _leaving = Leaving(&self.events);
        let (reply, granted) = oneshot::channel();
        let _ = self.requests.send(Waiter { side, since: Instant::now(), token, reply });
        granted.await.unwrap_or(Err(Refused::Stopping))
    }

    /// Has the keeper end, once ComfyUI's work has and the GPU is back with the upstream.
    pub(super) fn stop(&self) {
        let _ = self.events.send(Event::Stop);
    }
}

struct Keeper<T> {
    wait: Duration,
    asked: mpsc::UnboundedReceiver<Waiter<T>>,
    heard: mpsc::UnboundedReceiver<Event>,
    events: mpsc::UnboundedSender<Event>,
    published: watch::Sender<Status>,
    now: Status,
    queue: VecDeque<Waiter<T>>,
    /// When this turn began.
    since: Instant,
    idle_since: Instant,
    stopping: bool,
}

impl<T: Clone> Keeper<T> {
    async fn run<F: Future<Output = Result<(), String>>>(mut self, hand_over: impl Fn(Side, Vec<T>) -> F) {
        self.change_hands(&hand_over).await;
        while !(self.stopping && self.now.holder == Side::Upstream) {
            let (holder, now, waited) = (self.now.holder, Instant::now(), self.wait);
            let contested = self.queue.iter().any(|waiter| waiter.side != holder);
            let idle_until = (holder == Side::Comfy).then_some(self.idle_since + IDLE);
            if self.now.working == 0
                && (contested || self.stopping || (self.queue.is_empty() && idle_until.is_some_and(|end| end <= now)))
            {
                self.change_hands(&hand_over).await;
            } else if let Some(first) = self.queue.iter().position(|waiter| waiter.side != holder) {
                // Once the other side waits, a turn takes on no new work.
                let deadline = self.queue[first].since.max(self.since) + waited;
                if deadline <= now {
                    self.queue.remove(first).map(|waiter| waiter.reply.send(Err(Refused::Waited(waited))));
                    // Or a line of drawings, each failing in its turn, would hold the chats for as long as one stream
                    // runs.
                    if holder == Side::Upstream {
                        self.answer(holder, Ok(Duration::ZERO));
                    }
                } else {
                    self.listen(Some(deadline)).await;
                }
            } else {
                self.answer(holder, Ok(Duration::ZERO));
                self.listen(idle_until.filter(|_| self.now.working == 0)).await;
            }
        }
    }

    async fn change_hands<F: Future<Output = Result<(), String>>>(&mut self, hand_over: &impl Fn(Side, Vec<T>) -> F) {
        let (to, start) = (self.now.holder.other(), Instant::now());
        let tokens = self.queue.iter().filter(|waiter| waiter.side == to).map(|waiter| waiter.token.clone()).collect();
        self.now.changing_hands = true;
        let mut handover = std::pin::pin!(hand_over(to, tokens));
        let outcome = loop {
            tokio::select! {
                outcome = &mut handover => break outcome,
                () = self.listen(None) => {}
            }
        };
        self.now.changing_hands = false;
        if outcome.is_ok() {
            (self.since, self.idle_since) = (Instant::now(), Instant::now());
            self.now = Status { holder: to, turn: self.now.turn + 1, handover: start.elapsed(), ..self.now };
        }
        // All who waited share the one handover.
        self.answer(to, outcome.map(|()| start.elapsed()).map_err(Refused::Handover));
        self.publish();
    }

    fn answer(&mut self, side: Side, outcome: Result<Duration, Refused>) {
        let (due, rest) = std::mem::take(&mut self.queue).into_iter().partition(|waiter| waiter.side == side);
        self.queue = rest;
        for waiter in due {
            let share =
                outcome.clone().map(|handover| Share { events: self.events.clone(), turn: self.now.turn, handover });
            self.now.working += usize::from(share.is_ok());
            // If the waiter has just left, the share is dropped, and counted off like any other.
            let _ = waiter.reply.send(share);
        }
    }

    fn publish(&mut self) {
        self.now.waiting =
            [Side::Upstream, Side::Comfy].map(|side| self.queue.iter().filter(|waiter| waiter.side == side).count());
        self.published.send_if_modified(|status| std::mem::replace(status, self.now) != self.now);
    }

    async fn listen(&mut self, until: Option<Instant>) {
        self.publish();
        tokio::select! {
            biased;
            Some(waiter) = self.asked.recv() => self.queue.push_back(waiter),
            Some(event) = self.heard.recv() => match event {
                Event::Released => (self.now.working, self.idle_since) = (self.now.working - 1, Instant::now()),
                Event::GaveUp => {}
                Event::Stop => self.stopping = true,
            },
            () = sleep_until(until.unwrap_or(self.since)), if until.is_some() => {}
        }
        self.queue.retain(|waiter| !waiter.reply.is_closed());
    }
}

#[cfg(test)]
#[path = "simulation.rs"]
mod simulation;
