//! A whole group on one thread and in virtual time, with nothing real in its environment.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{LocalBoxFuture, poll_fn, try_join_all};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::params::{JoinParams, Placement};
use crate::net::Environment;
use crate::runtime::{Clock, MakeTask, Random, Spawner, Thread};
use crate::{Communicator, Config, Coordinator, ErrorKind, Op, Result};

struct Virtual {
    start: Instant,
    rng: Mutex<fastrand::Rng>,
    /// Every turn that any task took, and every outcome.
    history: Arc<Mutex<Vec<String>>>,
}

impl Clock for Virtual {
    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        sleep(duration).boxed_local()
    }
}

impl Spawner for Virtual {
    fn spawn(&self, mut task: LocalBoxFuture<'static, ()>) {
        let (history, start) = (self.history.clone(), self.start);
        let name = history.lock().len();
        tokio::task::spawn_local(poll_fn(move |cx| {
            history.lock().push(format!("task {name} ran at {:?}", start.elapsed()));
            task.poll_unpin(cx)
        }));
    }

    fn spawn_apart(&self, _: &str, _: bool, make: MakeTask) -> io::Result<Thread> {
        self.spawn(make());
        Ok(Thread::default())
    }

    fn may_block(&self) -> bool {
        false
    }
}

impl Random for Virtual {
    fn fill(&self, bytes: &mut [u8]) {
        self.rng.lock().fill(bytes);
    }
}

/// Ranks arrive and call at seeded times, and end in a mismatch.
async fn run_rank(world: Arc<Virtual>, env: Environment, address: &str) -> Result<()> {
    let dawdle = || sleep(Duration::from_millis(world.rng.lock().u64(..700)));
    dawdle().await;
    let backend = JoinParams::new(address.into(), Config::default(), env, Placement::OwnThread)
        .join()
        .await?;
    let comm = Communicator::new(backend, true);
    let half = comm.split(comm.rank() % 2, 0).await?;
    for len in [1, 3_000, 200_000] {
        dawdle().await;
        let value = world.rng.lock().f32();
        let sum = comm.all_reduce(vec![value; len], Op::Sum).await?[0];
        let parts = half.all_gather([value]).await?;
        world.history.lock().push(format!("rank {} got {sum} and {parts:?}", comm.rank()));
    }
    let op = if comm.rank() == 3 { Op::Min } else { Op::Max };
    let error = comm.all_reduce([0], op).await.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[3][..]));
    world.history.lock().push(format!("{error}, at {:?}", world.now()));
    Ok(())
}

fn in_virtual_time<T>(seed: u64, test: impl AsyncFnOnce(Arc<Virtual>, Environment) -> T) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let rng = Mutex::new(fastrand::Rng::with_seed(seed));
        let world = Arc::new(Virtual { start: Instant::now(), rng, history: Arc::default() });
        let env = Environment {
            clock: world.clone(),
            spawner: world.clone(),
            random: world.clone(),
            cores: None,
            ..Environment::in_memory()
        };
        test(world, env).await
    })
}

fn history_of(seed: u64) -> Vec<String> {
    in_virtual_time(seed, async |world, env| {
        let size = Config::default().world_size(5);
        let coordinator = Coordinator::start_in(env.clone(), String::new(), size).await.unwrap();
        let ranks = (0..5).map(|_| run_rank(world.clone(), env.clone(), coordinator.address()));
        try_join_all(ranks).await.unwrap();
        coordinator.finished().await.unwrap_err();
        world.history.lock().clone()
    })
}

#[test]
fn one_seed_gives_one_history() {
    let history = history_of(1);
    assert!(history.len() > 500, "{}", history.len());
    assert_eq!(history_of(1), history);
    assert_ne!(history_of(2), history);
}

#[test]
fn a_rank_that_leaves_before_our_join_returns_is_not_waited_for() {
    in_virtual_time(0, async |_, env| {
        let size = Config::default().world_size(2);
        let coordinator = Coordinator::start_in(env.clone(), String::new(), size).await.unwrap();
        let join = |rank| {
            let (address, config) = (coordinator.address().into(), Config::default().rank(rank));
            JoinParams::new(address, config, env.clone(), Placement::OwnThread).join()
        };
        let mut slow = join(0).boxed_local();
        assert!(futures::poll!(&mut slow).is_pending());
        drop(join(1).await.unwrap());
        sleep(Duration::from_secs(1)).await;

        let error = Communicator::new(slow.await.unwrap(), true).barrier().await.unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLeft, &[1][..]), "{error}");
    });
}
