//! Runs a whole group on one thread, in virtual time, over a network that misbehaves on cue.
//!
//! The ranks and the coordinator are the real ones; only their clock and their sockets are
//! replaced. One seed gives one history, so whatever goes wrong can be replayed.
//!
//! ```
//! use allhands::sim::{Fault, Outcome, Sim};
//! use allhands::{ErrorKind, Op};
//!
//! for seed in 0..20 {
//!     let run = Sim::new(seed, 4).fault(Fault::crash(2).at_call(3)).run(async |comm| {
//!         for _ in 0..10 {
//!             comm.all_reduce([1.0f32; 100], Op::Sum).await?;
//!         }
//!         comm.close().await
//!     })?;
//!     assert!(matches!(run.outcomes[2], Outcome::Crashed));
//!     for survivor in [0, 1, 3] {
//!         let error = run.outcomes[survivor].error().unwrap();
//!         assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[2][..]));
//!     }
//! }
//! # Ok::<(), allhands::Error>(())
//! ```
//!
//! `tokio::time` is virtual too, and computing takes no time. To keep a run repeatable, a program
//! must not use threads, real I/O, hash order or an unbiased `select!`. Prefer `join!` to
//! `tokio::spawn`, whose tasks belong to no rank and so ignore faults.

mod address;
mod agenda;
mod dice;
mod driver;
mod executor;
mod explore;
mod fabric;
mod fault;
mod main_thread;
mod network;
mod observer;
mod pipe;
mod replica;
mod run;
mod scenario;
mod script;
mod socket;
mod timeline;
mod trace;
mod world;

use std::time::Duration;

pub use explore::{Checked, Divergence, Explore, Failure, FailureKind, Finding, Summary};
pub use fault::{Fault, FaultKind};
pub use network::{Link, Network};
pub use replica::Replica;
pub use run::{Outcome, Run};
pub use scenario::{Report, Scenario};

use crate::config::MAX_TIMEOUT;
use crate::{Communicator, Config, Error, ErrorKind, Result};

/// Stands for a coordinator that runs in a process of its own. Use it in place of a rank in a
/// [`Fault`], a [`Network`] or a [`Run`].
pub const COORDINATOR: usize = usize::MAX;

/// A simulation that is ready to run.
///
/// In the simulator's API, a rank is always the rank that a process was started with, even after a
/// recovery has renumbered the process. Errors show that first rank as the process id.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sim {
    seed: u64,
    world_size: usize,
    network: Network,
    config: Config,
    faults: Vec<Fault>,
    time_limit: Duration,
    is_traced: bool,
    recorder: explore::Recorder,
    is_hosted: bool,
    /// The main threads of the lowest ranks. The other ranks run as plain tasks, which never block.
    main_threads: Vec<main_thread::MainThread>,
}

impl Sim {
    /// A group on a [datacentre's network](Network::datacentre), with no faults.
    pub fn new(seed: u64, world_size: usize) -> Self {
        Self {
            seed,
            world_size,
            network: Network::datacentre(),
            config: Config::default(),
            faults: Vec::new(),
            time_limit: Duration::from_secs(2 * 3600),
            is_traced: false,
            recorder: Default::default(),
            is_hosted: false,
            main_threads: Vec::new(),
        }
    }

    /// The links between the ranks.
    pub fn network(self, network: Network) -> Self {
        Self { network, ..self }
    }

    /// The ranks' timeouts, `algorithm`, `reproducible`, `checksum`, `streams` and `min_ranks`. The
    /// other settings, such as those that say where a rank is, are ignored.
    pub fn config(self, config: Config) -> Self {
        Self { config, ..self }
    }

    /// Runs the coordinator in the process of rank 0, as under most launchers. There is then no
    /// [`COORDINATOR`] for a fault to strike.
    pub fn hosted(self, is_hosted: bool) -> Self {
        Self { is_hosted, ..self }
    }

    /// Adds a fault.
    pub fn fault(mut self, fault: Fault) -> Self {
        self.faults.push(fault);
        self
    }

    /// The virtual time after which ranks that have not ended are [stuck](Outcome::Stuck). The
    /// default is two hours.
    pub fn time_limit(self, time_limit: Duration) -> Self {
        Self { time_limit, ..self }
    }

    /// Keeps a timeline of the calls and faults, for [`Run::write_timeline`] and [`Run::write_trace`].
    pub fn traced(self, is_traced: bool) -> Self {
        Self { is_traced, ..self }
    }

    /// Runs `program` on every rank once it has joined, and again on a rank that is restarted.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for a setting, link or fault that makes no sense. It is also the error
    /// inside a tokio runtime, since a simulation needs a runtime of its own.
    ///
    /// # Panics
    ///
    /// If `program` does.
    pub fn run<T>(&self, program: impl AsyncFn(Communicator) -> Result<T>) -> Result<Run<T>> {
        self.run_staged(async |_, comm| program(comm?).await)
    }

    /// As [`run`](Self::run), but `program` also gets its process's view of the simulated world,
    /// and runs even if the join has failed.
    fn run_staged<T>(
        &self,
        program: impl AsyncFn(world::Node, Result<Communicator>) -> Result<T>,
    ) -> Result<Run<T>> {
        self.check()?;
        driver::run(self, &async |node: world::Node, params| {
            let pause = self.main_threads.get(node.id).map(|thread| thread.join_pause);
            let joined = observer::join(&node, params, pause).await;
            program(node, joined).await
        })
    }

    /// Runs `program` in every process from its start, and again in a process that is restarted. The
    /// program joins a fleet of [`Group`](crate::actors::Group) actors through its [`Replica`].
    ///
    /// Faults that wait for a call or a recovery never strike in such a run, and it has no timeline of calls.
    /// The errors and panics are those of [`run`](Self::run).
    pub fn run_fleet<T>(&self, program: impl AsyncFn(Replica) -> Result<T>) -> Result<Run<T>> {
        self.check()?;
        driver::run(self, &async |node: world::Node, params| {
            program(Replica::new(node.id, params)).await
        })
    }

    fn check(&self) -> Result<()> {
        self.config.clone().world_size(self.world_size).validate_for_coordinator()?;
        let faults =
            self.faults.iter().try_for_each(|fault| fault.check(self.world_size, self.is_hosted));
        let outcome =
            faults.and(self.network.check(self.world_size)).and(check_duration(self.time_limit));
        outcome.map_err(|why| Error::new(ErrorKind::Config, why))
    }
}

fn check_node(node: usize, world_size: usize) -> Result<(), String> {
    if node >= world_size && node != COORDINATOR {
        return Err(format!("there is no rank {node} in a group of {world_size}"));
    }
    Ok(())
}

fn check_duration(duration: Duration) -> Result<(), String> {
    if duration > MAX_TIMEOUT { Err(format!("{duration:?} is more than a year")) } else { Ok(()) }
}

/// Names a process, as in `rank 2` or `the coordinator`.
fn name_node(node: usize) -> String {
    if node == COORDINATOR { "the coordinator".to_owned() } else { format!("rank {node}") }
}
