//! Random users and random failures, on paused time.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep, timeout};

use super::{
    Tenant, idle,
    scheduler::{Denial, GpuLease, Scheduler},
};

const WAIT: Duration = Duration::from_secs(120);
const REPLY_FIRST: Duration = Duration::from_secs(5);

/// The GPU as it really is, whatever the scheduler believes.
struct World {
    random: RefCell<StdRng>,
    /// By tenant: whether its weights are loaded, and how much of its work is running.
    loaded: [Cell<bool>; 2],
    running: [Cell<usize>; 2],
    unloads: Cell<usize>,
    failure_rate: f64,
}

/// Counts as running work of a tenant until it is dropped.
struct Running<'w>(&'w Cell<usize>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl World {
    fn new(seed: u64, failure_rate: f64) -> Self {
        Self {
            random: RefCell::new(StdRng::seed_from_u64(seed)),
            loaded: Default::default(),
            running: Default::default(),
            unloads: Cell::new(0),
            failure_rate,
        }
    }

    fn random_time(&self, most_seconds: u64) -> Duration {
        Duration::from_millis(
            self.random
                .borrow_mut()
                .random_range(0..=most_seconds * 1000),
        )
    }

    fn fails(&self) -> bool {
        self.random.borrow_mut().random_bool(self.failure_rate)
    }

    async fn hand_over(&self, to: Tenant) -> Result<(), String> {
        let from = to.other() as usize;
        assert_eq!(
            self.running[from].get(),
            0,
            "a handover began under running work"
        );
        sleep(self.random_time(8)).await;
        assert_eq!(self.running[from].get(), 0, "work began during a handover");
        if to == Tenant::Comfy && self.fails() {
            return Err("stuck".into());
        }
        self.unloads
            .update(|count| count + usize::from(to == Tenant::Comfy));
        self.loaded[from].set(false);
        Ok(())
    }

    /// The weights are on the card from now on, and the work runs until the result is dropped.
    fn begin(&self, tenant: Tenant) -> Running<'_> {
        assert!(
            !self.loaded[tenant.other() as usize].get(),
            "both sides have the GPU"
        );
        self.loaded[tenant as usize].set(true);
        self.running[tenant as usize].update(|count| count + 1);
        Running(&self.running[tenant as usize])
    }

    /// A round, a review or a job. A stalled reader or a job that ignores its interrupt makes it long; a crash, short.
    async fn work(&self, scheduler: &Scheduler<()>, tenant: Tenant) -> Result<GpuLease, Denial> {
        let lease = scheduler.lease(tenant, ()).await?;
        let _running = self.begin(tenant);
        sleep(self.random_time(if self.fails() { 400 } else { 20 })).await;
        if self.fails() {
            Err(Denial::Stopping)
        } else {
            Ok(lease)
        }
    }

    /// A round that calls the tool, up to four early rounds under its lease, their drawings together, and the round
    /// that was late, if one was.
    async fn reply_first(&self, scheduler: &Scheduler<()>) -> Result<(), Denial> {
        let lease = self.work(scheduler, Tenant::Upstream).await?;
        let wanted = self.random.borrow_mut().random_range(1..=4);
        let mut early = 0;
        while early < wanted {
            let _running = self.begin(Tenant::Upstream);
            if timeout(REPLY_FIRST, sleep(self.random_time(6)))
                .await
                .is_err()
            {
                break;
            }
            early += 1;
        }
        drop(lease);
        let drawing = async |_| self.work(scheduler, Tenant::Comfy).await.map(drop);
        for drawn in join_all((0..wanted.min(early + 1)).map(drawing)).await {
            drawn?;
        }
        if early < wanted {
            self.work(scheduler, Tenant::Upstream).await?;
        }
        Ok(())
    }

    /// Returns once a warm-up of `length` has run to its end. It must never have the GPU while others want it.
    async fn warm_up(&self, scheduler: &Scheduler<()>, length: Duration) {
        let attempt = || async {
            let _lease = scheduler.lease(Tenant::Upstream, ()).await;
            let _running = self.begin(Tenant::Upstream);
            for _ in 0..10 {
                sleep(length / 10).await;
                assert_eq!(
                    scheduler.status.borrow().demand(),
                    1,
                    "a warm-up did not give way"
                );
            }
        };
        idle::run(scheduler.status.clone(), attempt).await;
    }

    async fn user(&self, scheduler: &Scheduler<()>) {
        use Tenant::{Comfy, Upstream};
        // A chat or a title, a /draw, a call to the tool, one with a review and a retry, or else early rounds.
        let courses: [&[Tenant]; 4] = [
            &[Upstream],
            &[Comfy],
            &[Upstream, Comfy, Upstream],
            &[Upstream, Comfy, Upstream, Comfy, Upstream],
        ];
        let course = courses.get(self.random.borrow_mut().random_range(0..courses.len() + 2));
        sleep(self.random_time(200)).await;
        let requests = async {
            let Some(course) = course else {
                return self.reply_first(scheduler).await;
            };
            for &tenant in *course {
                self.work(scheduler, tenant).await?;
            }
            Ok(())
        };
        let requests = async {
            if let Err(why) = requests.await {
                assert!(
                    self.failure_rate > 0.0,
                    "with nothing wrong, a request was refused: {why:?}"
                );
            }
        };
        if self.fails() {
            let _disconnected = timeout(self.random_time(60), requests).await;
        } else {
            timeout(Duration::from_secs(7200), requests)
                .await
                .expect("a request never ended");
        }
    }

    async fn run(&self, users: impl AsyncFnOnce(&Scheduler<()>)) {
        let (scheduler, driver) = Scheduler::new(WAIT, |to, _| self.hand_over(to));
        let users = async {
            users(&scheduler).await;
            scheduler.stop();
        };
        timeout(Duration::from_secs(100_000), async {
            tokio::join!(biased; driver, users)
        })
        .await
        .expect("the driver never ended");
        assert!(
            !self.loaded[Tenant::Comfy as usize].get(),
            "ComfyUI kept the GPU"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_sides_never_meet_no_work_is_cut_and_every_request_ends() {
    for seed in 0..3000 {
        println!("seed {seed}");
        let world = World::new(seed, [0.0, 0.05, 0.3][seed as usize % 3]);
        world
            .run(async |scheduler| {
                let users = join_all((0..1 + seed % 24).map(|_| world.user(scheduler)));
                let warm_ups = async {
                    for _ in 0..5 {
                        sleep(world.random_time(60)).await;
                        world.warm_up(scheduler, world.random_time(40)).await;
                    }
                };
                tokio::join!(users, warm_ups);
            })
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn eight_drawings_asked_for_together_cost_two_unloads_at_most() {
    for seed in 0..500 {
        let world = World::new(seed, 0.0);
        let user = async |scheduler: &Scheduler<()>, course: &[Tenant]| {
            sleep(world.random_time(2)).await;
            for &tenant in course {
                world.work(scheduler, tenant).await.unwrap();
            }
        };
        let courses: [&[Tenant]; 2] = [
            &[Tenant::Upstream, Tenant::Comfy, Tenant::Upstream],
            &[Tenant::Upstream; 4],
        ];
        world
            .run(async |scheduler| {
                drop(join_all((0..16).map(|n| user(scheduler, courses[n % 2]))).await)
            })
            .await;
        assert!(world.unloads.get() <= 2, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_gpu_goes_back_after_30_seconds_and_stays() {
    let world = World::new(0, 0.0);
    world
        .run(async |scheduler| {
            world.work(scheduler, Tenant::Comfy).await.unwrap();
            let idle = Instant::now();
            let mut status = scheduler.status.clone();
            status.wait_for(|now| now.changing_hands).await.unwrap();
            assert_eq!(idle.elapsed().as_secs(), 30);
            sleep(Duration::from_secs(1000)).await;
            assert_eq!(
                (status.borrow().holder, status.borrow().turn),
                (Tenant::Upstream, 3)
            );
        })
        .await;
}

/// Has `waiter` ask for the GPU while the other tenant holds ten leases and runs `piece` under each. Returns how the wait
/// ended, and after how many seconds.
async fn wait_behind(
    waiter: Tenant,
    piece: impl AsyncFn(u32, GpuLease),
) -> (Result<(), Denial>, u64) {
    let (scheduler, driver) = Scheduler::new(WAIT, |_, _: Vec<()>| async { Ok(()) });
    let users = async {
        let leases = join_all((0..10).map(|_| scheduler.lease(waiter.other(), ()))).await;
        let work = join_all(
            (1..)
                .zip(leases)
                .map(|(number, lease)| piece(number, lease.unwrap())),
        );
        let start = Instant::now();
        let wait = async {
            (
                scheduler.lease(waiter, ()).await.map(drop),
                start.elapsed().as_secs(),
            )
        };
        let (_, outcome) = tokio::join!(work, wait);
        scheduler.stop();
        outcome
    };
    tokio::join!(biased; driver, users).1
}

#[tokio::test(start_paused = true)]
async fn only_a_wait_with_no_progress_runs_out() {
    for waiter in [Tenant::Upstream, Tenant::Comfy] {
        let in_a_row = async |number, _lease| sleep(WAIT / 2 * number).await;
        assert_eq!(wait_behind(waiter, in_a_row).await, (Ok(()), 600));
        let moving = async |steps: u32, lease: GpuLease| {
            for _ in 0..steps {
                sleep(WAIT / 2).await;
                lease.note_progress();
            }
        };
        assert_eq!(
            wait_behind(waiter, async |_, lease| moving(6, lease).await).await,
            (Ok(()), 360)
        );
        let stuck = async |_, _lease| sleep(WAIT * 3).await;
        assert_eq!(
            wait_behind(waiter, stuck).await,
            (Err(Denial::Waited(WAIT)), 120)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_endless_stream_holds_no_chat_for_longer_than_the_wait() {
    let world = World::new(0, 0.0);
    let users = async |scheduler: &Scheduler<()>| {
        let stream = scheduler.lease(Tenant::Upstream, ()).await.unwrap();
        let start = Instant::now();
        let tokens = async {
            loop {
                sleep(Duration::from_secs(1)).await;
                stream.note_progress();
            }
        };
        tokio::select! {
            biased;
            () = tokens => {}
            _ = scheduler.lease(Tenant::Comfy, ()) => panic!("the drawing did not wait"),
            chat = scheduler.lease(Tenant::Upstream, ()) => assert!(chat.is_ok()),
        }
        assert_eq!(start.elapsed(), WAIT);
    };
    world.run(users).await;
}

#[tokio::test(start_paused = true)]
async fn a_warm_up_costs_a_drawing_no_wait_and_is_done_afterwards() {
    let (scheduler, driver) = Scheduler::new(WAIT, |_, _: Vec<()>| async { Ok(()) });
    let world = World::new(0, 0.0);
    let start = Instant::now();
    let drawing = async {
        sleep(Duration::from_secs(10)).await;
        let _lease = scheduler.lease(Tenant::Comfy, ()).await.unwrap();
        assert_eq!(start.elapsed().as_secs(), 10);
        sleep(Duration::from_secs(20)).await;
    };
    let users = async {
        tokio::join!(world.warm_up(&scheduler, Duration::from_secs(100)), drawing);
        assert_eq!(start.elapsed().as_secs(), 131);
        scheduler.stop();
    };
    tokio::join!(biased; driver, users);
}
