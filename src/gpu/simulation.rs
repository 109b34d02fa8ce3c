//! Random users and random failures, on paused time.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::join_all;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep, timeout};

use super::{Refused, Side, Turns};

const WAIT: Duration = Duration::from_secs(120);

/// The GPU as it really is, whatever the turns believe.
struct World {
    random: RefCell<StdRng>,
    /// By side: whether its weights are loaded, and how much of its work is running.
    loaded: [Cell<bool>; 2],
    running: [Cell<usize>; 2],
    unloads: Cell<usize>,
    failure_rate: f64,
}

struct Running<'w>(&'w Cell<usize>);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl World {
    fn new(seed: u64, failure_rate: f64) -> Self {
        let (loaded, running, unloads) = Default::default();
        Self { random: RefCell::new(StdRng::seed_from_u64(seed)), loaded, running, unloads, failure_rate }
    }

    fn time(&self, most_seconds: u64) -> Duration {
        Duration::from_millis(self.random.borrow_mut().random_range(0..=most_seconds * 1000))
    }

    fn fails(&self) -> bool {
        self.random.borrow_mut().random_bool(self.failure_rate)
    }

    async fn hand_over(&self, to: Side) -> Result<(), String> {
        let from = to.other() as usize;
        assert_eq!(self.running[from].get(), 0, "a handover began under running work");
        sleep(self.time(8)).await;
        assert_eq!(self.running[from].get(), 0, "work began during a handover");
        if to == Side::Comfy && self.fails() {
            return Err("stuck".into());
        }
        self.unloads.update(|count| count + usize::from(to == Side::Comfy));
        self.loaded[from].set(false);
        Ok(())
    }

    /// A round, a review or a job. A stalled reader or a job that ignores its interrupt makes it long; a crash, short.
    async fn work(&self, turns: &Turns<()>, side: Side) -> Result<(), Refused> {
        let _share = turns.share(side, ()).await?;
        assert!(!self.loaded[side.other() as usize].get(), "both sides have the GPU");
        self.loaded[side as usize].set(true);
        self.running[side as usize].update(|count| count + 1);
        let _running = Running(&self.running[side as usize]);
        sleep(self.time(if self.fails() { 400 } else { 20 })).await;
        if self.fails() { Err(Refused::Stopping) } else { Ok(()) }
    }

    async fn user(&self, turns: &Turns<()>) {
        use Side::{Comfy, Upstream};
        // A chat or a title, a /draw, a call to the tool, and one with a review and a retry.
        let courses: [&[Side]; 4] =
            [&[Upstream], &[Comfy], &[Upstream, Comfy, Upstream], &[Upstream, Comfy, Upstream, Comfy, Upstream]];
        let course = courses[self.random.borrow_mut().random_range(0..courses.len())];
        sleep(self.time(200)).await;
        let requests = async {
            for &side in course {
                match self.work(turns, side).await {
                    Err(why) if self.failure_rate == 0.0 => {
                        panic!("with nothing wrong, a request was refused: {why:?}")
                    }
                    Err(_) => return,
                    Ok(()) => {}
                }
            }
        };
        if self.fails() {
            let _disconnected = timeout(self.time(60), requests).await;
        } else {
            timeout(Duration::from_secs(7200), requests).await.expect("a request never ended");
        }
    }

    async fn run(&self, users: impl AsyncFnOnce(&Turns<()>)) {
        let (turns, keeper) = Turns::new(WAIT, |to, _| self.hand_over(to));
        let users = async {
            users(&turns).await;
            turns.stop();
        };
        timeout(Duration::from_secs(100_000), async { tokio::join!(biased; keeper, users) })
            .await
            .expect("the keeper never ended");
        assert!(!self.loaded[Side::Comfy as usize].get(), "ComfyUI kept the GPU");
    }
}

#[tokio::test(start_paused = true)]
async fn the_sides_never_meet_no_work_is_cut_and_every_request_ends() {
    for seed in 0..3000 {
        println!("seed {seed}");
        let world = World::new(seed, [0.0, 0.05, 0.3][seed as usize % 3]);
        world.run(async |turns| drop(join_all((0..1 + seed % 24).map(|_| world.user(turns))).await)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn eight_drawings_asked_for_together_cost_two_unloads_at_most() {
    for seed in 0..500 {
        let world = World::new(seed, 0.0);
        let user = async |turns: &Turns<()>, course: &[Side]| {
            sleep(world.time(2)).await;
            for &side in course {
                world.work(turns, side).await.unwrap();
            }
        };
        let courses: [&[Side]; 2] = [&[Side::Upstream, Side::Comfy, Side::Upstream], &[Side::Upstream; 4]];
        world.run(async |turns| drop(join_all((0..16).map(|n| user(turns, courses[n % 2]))).await)).await;
        assert!(world.unloads.get() <= 2, "seed {seed}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_gpu_goes_back_after_30_seconds_and_stays() {
    let world = World::new(0, 0.0);
    world
        .run(async |turns| {
            world.work(turns, Side::Comfy).await.unwrap();
            let (idle, mut status) = (Instant::now(), turns.status.clone());
            status.wait_for(|now| now.changing_hands).await.unwrap();
            assert_eq!(idle.elapsed().as_secs(), 30);
            sleep(Duration::from_secs(1000)).await;
            assert_eq!((status.borrow().holder, status.borrow().turn), (Side::Upstream, 3));
        })
        .await;
}
