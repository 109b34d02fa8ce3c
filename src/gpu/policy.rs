//! Whose turn it is. This knows nothing of servers or tasks: it is told what happened, and asked what to do.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

/// ComfyUI keeps an idle GPU this long, in case another drawing follows.
const IDLE: Duration = Duration::from_secs(30);

/// One of the two servers that want the GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenant {
    Upstream,
    Comfy,
}

impl Tenant {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Upstream => Self::Comfy,
            Self::Comfy => Self::Upstream,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    pub holder: Tenant,
    pub changing_hands: bool,
    /// The leases of this turn that have not ended.
    pub working: usize,
    pub requests_waiting: usize,
    pub drawings_waiting: usize,
    /// How many turns have begun.
    pub turn: u64,
    /// How long the handover to this turn took.
    pub handover: Duration,
}

impl Status {
    /// How many pieces of work have the GPU or wait for it.
    pub(super) fn demand(&self) -> usize {
        self.working + self.requests_waiting + self.drawings_waiting
    }
}

struct Waiter<W> {
    tenant: Tenant,
    since: Instant,
    payload: W,
}

/// What to do next.
pub(super) enum Step<W> {
    /// Make the GPU ready for this tenant, and then call [`Policy::end_handover`].
    HandOver(Tenant),
    /// These have been counted as working.
    Grant(Vec<W>),
    /// The other tenant has made no progress for the whole of `wait`.
    Refuse(W),
    /// Nothing, until something happens or this time has come.
    Wait(Option<Instant>),
    Stop,
}

/// The state of the turns. Only the holder ever has leases, and the GPU changes hands only when it has none.
pub(super) struct Policy<W> {
    wait: Duration,
    status: Status,
    waiters: VecDeque<Waiter<W>>,
    /// The start of this turn, or the last time that work in it ended.
    last_release: Instant,
    /// Leases of this turn and earlier ones no longer count.
    revoked_turn: Option<u64>,
    /// Set when the holder's waiters may go although the other tenant waits too.
    lets_holder_in: bool,
    stopping: bool,
}

impl<W> Policy<W> {
    /// What an earlier process left on the GPU is unknown, so the first step is to be a handover to the upstream.
    pub(super) fn new(wait: Duration, now: Instant) -> Self {
        let status = Status {
            holder: Tenant::Comfy,
            changing_hands: true,
            working: 0,
            requests_waiting: 0,
            drawings_waiting: 0,
            turn: 0,
            handover: Duration::ZERO,
        };
        Self {
            wait,
            status,
            waiters: VecDeque::new(),
            last_release: now,
            revoked_turn: None,
            lets_holder_in: false,
            stopping: false,
        }
    }

    pub(super) fn status(&self) -> Status {
        Status {
            requests_waiting: self.waiting(Tenant::Upstream).count(),
            drawings_waiting: self.waiting(Tenant::Comfy).count(),
            ..self.status
        }
    }

    pub(super) fn waiting(&self, tenant: Tenant) -> impl Iterator<Item = &W> {
        self.waiters
            .iter()
            .filter(move |waiter| waiter.tenant == tenant)
            .map(|waiter| &waiter.payload)
    }

    pub(super) fn enqueue(&mut self, tenant: Tenant, payload: W, now: Instant) {
        self.waiters.push_back(Waiter {
            tenant,
            since: now,
            payload,
        });
    }

    pub(super) fn remove_waiters(&mut self, has_left: impl Fn(&W) -> bool) {
        self.waiters.retain(|waiter| !has_left(&waiter.payload));
    }

    pub(super) fn release(&mut self, turn: u64, now: Instant) {
        if self.revoked_turn.is_none_or(|revoked| turn > revoked) {
            self.status.working -= 1;
            self.last_release = now;
        }
    }

    /// Ends a turn without waiting for its work.
    pub(super) fn revoke(&mut self, turn: u64) {
        if turn == self.status.turn && self.waiting(self.status.holder.other()).next().is_some() {
            self.revoked_turn = Some(turn);
            self.status.working = 0;
        }
    }

    pub(super) fn stop(&mut self) {
        self.stopping = true;
    }

    /// `last_progress` is when the holder's work last moved.
    pub(super) fn next(&mut self, last_progress: Instant, now: Instant) -> Step<W> {
        let holder = self.status.holder;
        if self.stopping && holder == Tenant::Upstream {
            return Step::Stop;
        }
        let rival = self
            .waiters
            .iter()
            .position(|waiter| waiter.tenant != holder);
        let idle_until = self.idle_until();
        let is_idle = self.waiters.is_empty() && idle_until.is_some_and(|end| end <= now);
        if self.status.working == 0 && (rival.is_some() || self.stopping || is_idle) {
            self.status.changing_hands = true;
            return Step::HandOver(holder.other());
        }
        // Once the other tenant waits, a turn takes on no new work.
        let lets_holder_in = std::mem::take(&mut self.lets_holder_in) || rival.is_none();
        if lets_holder_in && self.waiting(holder).next().is_some() {
            return Step::Grant(self.admit(holder));
        }
        match rival {
            Some(rival) => self.contest(rival, last_progress, now),
            None => Step::Wait(idle_until),
        }
    }

    fn idle_until(&self) -> Option<Instant> {
        let is_idle = self.status.holder == Tenant::Comfy && self.status.working == 0;
        if is_idle {
            Some(self.last_release + IDLE)
        } else {
            None
        }
    }

    /// The holder is at work, and the other tenant's first waiter is at `rival`.
    fn contest(&mut self, rival: usize, last_progress: Instant, now: Instant) -> Step<W> {
        let holder = self.status.holder;
        let gives_up = self.waiters[rival]
            .since
            .max(self.last_release)
            .max(last_progress)
            + self.wait;
        if gives_up <= now
            && let Some(waiter) = self.waiters.remove(rival)
        {
            // Otherwise a line of drawings, each failing in its turn, would hold the chats behind one stuck stream.
            self.lets_holder_in = holder == Tenant::Upstream;
            return Step::Refuse(waiter.payload);
        }
        // A stream that never ends may keep a drawing waiting, but not the chats that are held for the drawing's sake.
        let held_chat = self
            .waiters
            .iter()
            .find(|waiter| waiter.tenant == holder && holder == Tenant::Upstream);
        match held_chat.map(|chat| chat.since + self.wait) {
            Some(goes) if goes <= now => Step::Grant(self.admit(holder)),
            Some(goes) => Step::Wait(Some(goes.min(gives_up))),
            None => Step::Wait(Some(gives_up)),
        }
    }

    fn take_waiters(&mut self, tenant: Tenant) -> Vec<W> {
        let (taken, rest): (VecDeque<_>, _) = std::mem::take(&mut self.waiters)
            .into_iter()
            .partition(|waiter| waiter.tenant == tenant);
        self.waiters = rest;
        taken.into_iter().map(|waiter| waiter.payload).collect()
    }

    fn admit(&mut self, tenant: Tenant) -> Vec<W> {
        let admitted = self.take_waiters(tenant);
        self.status.working += admitted.len();
        admitted
    }

    /// Begins the other tenant's turn. Returns all who waited for it, counted as working.
    pub(super) fn end_handover(&mut self, took: Duration, now: Instant) -> Vec<W> {
        let holder = self.status.holder.other();
        self.status = Status {
            holder,
            changing_hands: false,
            turn: self.status.turn + 1,
            handover: took,
            ..self.status
        };
        self.last_release = now;
        self.lets_holder_in = false;
        self.admit(holder)
    }

    /// The holder keeps the GPU. Returns all who waited for it in vain.
    pub(super) fn fail_handover(&mut self) -> Vec<W> {
        self.status.changing_hands = false;
        self.take_waiters(self.status.holder.other())
    }
}
