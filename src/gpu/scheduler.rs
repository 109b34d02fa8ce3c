//! Drives the [`Policy`]: takes requests for the GPU, runs the handovers, and hands out leases.

use std::{
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep_until},
};

use super::policy::{Policy, Status, Step, Tenant};

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Denial {
    /// The other tenant made no progress for this long.
    Waited(Duration),
    /// The other tenant would not give the GPU up.
    Handover(String),
    Stopping,
}

/// The right to use the GPU beside the rest of one tenant's work, until it is dropped.
pub struct GpuLease {
    shared: Arc<Shared>,
    pub turn: u64,
    /// The handover that this lease waited for.
    pub handover: Duration,
}

impl GpuLease {
    /// Notes that the work has moved, so that those who wait for it do not give up.
    pub fn note_progress(&self) {
        *self
            .shared
            .last_progress
            .lock()
            .unwrap_or_else(PoisonError::into_inner) = Instant::now();
    }
}

impl Drop for GpuLease {
    fn drop(&mut self) {
        self.shared.tell(Event::Released { turn: self.turn });
    }
}

struct Shared {
    events: mpsc::UnboundedSender<Event>,
    /// Not an event, since every token sets it.
    last_progress: Mutex<Instant>,
}

impl Shared {
    fn tell(&self, event: Event) {
        // This fails only when the driver has ended, and nothing is left to count.
        let _ = self.events.send(event);
    }
}

enum Event {
    Released { turn: u64 },
    Revoked { turn: u64 },
    WaiterLeft,
    Stop,
}

struct Request<T> {
    tenant: Tenant,
    token: T,
    reply: oneshot::Sender<Result<GpuLease, Denial>>,
}

/// Tells the driver when a waiter leaves, since the requests held for its sake may then go.
struct Leaving<'a>(&'a Shared);

impl Drop for Leaving<'_> {
    fn drop(&mut self) {
        self.0.tell(Event::WaiterLeft);
    }
}

/// Each waiter brings a `T`, which the handover to its tenant may need.
pub(super) struct Scheduler<T> {
    requests: mpsc::UnboundedSender<Request<T>>,
    shared: Arc<Shared>,
    pub status: watch::Receiver<Status>,
}

impl<T: Clone> Scheduler<T> {
    /// The future is the driver, and must be polled. `hand_over` makes the GPU ready for a tenant. The driver begins and
    /// ends with a handover to the upstream.
    pub(super) fn new<F: Future<Output = Result<(), String>>>(
        wait: Duration,
        hand_over: impl Fn(Tenant, Vec<T>) -> F,
    ) -> (Self, impl Future<Output = ()>) {
        let (request_sender, requests) = mpsc::unbounded_channel();
        let (event_sender, events) = mpsc::unbounded_channel();
        let shared = Arc::new(Shared {
            events: event_sender,
            last_progress: Mutex::new(Instant::now()),
        });
        let policy = Policy::new(wait, Instant::now());
        let (published, status) = watch::channel(policy.status());
        let driver = Driver {
            wait,
            policy,
            requests,
            events,
            shared: shared.clone(),
            published,
        };
        (
            Self {
                requests: request_sender,
                shared,
                status,
            },
            driver.run(hand_over),
        )
    }

    pub(super) async fn lease(&self, tenant: Tenant, token: T) -> Result<GpuLease, Denial> {
        let _leaving = Leaving(&self.shared);
        let (reply, granted) = oneshot::channel();
        let _ = self.requests.send(Request {
            tenant,
            token,
            reply,
        });
        granted.await.unwrap_or(Err(Denial::Stopping))
    }

    /// Ends this turn without waiting for its work, if the other tenant waits.
    pub(super) fn revoke(&self, turn: u64) {
        self.shared.tell(Event::Revoked { turn });
    }

    /// Has the driver end, once ComfyUI's work has and the GPU is back with the upstream.
    pub(super) fn stop(&self) {
        self.shared.tell(Event::Stop);
    }
}

struct Driver<T> {
    wait: Duration,
    policy: Policy<Request<T>>,
    requests: mpsc::UnboundedReceiver<Request<T>>,
    events: mpsc::UnboundedReceiver<Event>,
    shared: Arc<Shared>,
    published: watch::Sender<Status>,
}

impl<T: Clone> Driver<T> {
    async fn run<F: Future<Output = Result<(), String>>>(
        mut self,
        hand_over: impl Fn(Tenant, Vec<T>) -> F,
    ) {
        self.change_hands(hand_over(Tenant::Upstream, Vec::new()))
            .await;
        loop {
            let last_progress = *self
                .shared
                .last_progress
                .lock()
                .unwrap_or_else(PoisonError::into_inner);
            match self.policy.next(last_progress, Instant::now()) {
                Step::HandOver(tenant) => {
                    let tokens = self
                        .policy
                        .waiting(tenant)
                        .map(|request| request.token.clone())
                        .collect();
                    self.change_hands(hand_over(tenant, tokens)).await;
                }
                Step::Grant(requests) => self.grant(requests, Duration::ZERO),
                Step::Refuse(request) => drop(request.reply.send(Err(Denial::Waited(self.wait)))),
                Step::Wait(until) => self.listen(until).await,
                Step::Stop => return,
            }
        }
    }

    async fn change_hands(&mut self, handover: impl Future<Output = Result<(), String>>) {
        let start = Instant::now();
        let mut handover = std::pin::pin!(handover);
        let outcome = loop {
            tokio::select! {
                outcome = &mut handover => break outcome,
                () = self.listen(None) => {}
            }
        };
        match outcome {
            Ok(()) => {
                let requests = self.policy.end_handover(start.elapsed(), Instant::now());
                self.grant(requests, start.elapsed());
            }
            Err(why) => {
                for request in self.policy.fail_handover() {
                    let _ = request.reply.send(Err(Denial::Handover(why.clone())));
                }
            }
        }
        self.publish();
    }

    fn grant(&self, requests: Vec<Request<T>>, handover: Duration) {
        let turn = self.policy.status().turn;
        for request in requests {
            // If the waiter has just left, the lease is dropped, and counted off like any other.
            let _ = request.reply.send(Ok(GpuLease {
                shared: self.shared.clone(),
                turn,
                handover,
            }));
        }
    }

    fn publish(&self) {
        let now = self.policy.status();
        self.published
            .send_if_modified(|status| std::mem::replace(status, now) != now);
    }

    async fn listen(&mut self, until: Option<Instant>) {
        self.publish();
        tokio::select! {
            biased;
            Some(request) = self.requests.recv() => self.policy.enqueue(request.tenant, request, Instant::now()),
            Some(event) = self.events.recv() => match event {
                Event::Released { turn } => self.policy.release(turn, Instant::now()),
                Event::Revoked { turn } => self.policy.revoke(turn),
                Event::WaiterLeft => {}
                Event::Stop => self.policy.stop(),
            },
            () = sleep_until(until.unwrap_or_else(Instant::now)), if until.is_some() => {}
        }
        self.policy
            .remove_waiters(|request| request.reply.is_closed());
    }
}
