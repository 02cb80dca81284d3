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
//! [`Sim::run_main`] runs a process's whole `main`, which joins by itself. In both kinds of run, a
//! process's actors and local tasks freeze, crash and restart with it.
//!
//! `tokio::time` is virtual too, and computing takes no time. To keep a run repeatable, a program
//! must not use threads, real I/O, the wall clock, hash order or an unbiased `select!`.

mod address;
mod agenda;
mod dice;
mod driver;
mod executor;
mod explore;
mod fabric;
mod fault;
mod halt;
mod logs;
mod main_thread;
mod network;
mod observer;
mod pipe;
mod process;
mod program;
mod run;
mod scenario;
mod script;
mod socket;
mod trace;
mod tracker;
mod world;

use std::rc::Rc;
use std::time::Duration;

pub use explore::{Checked, Divergence, Explore, Failure, FailureKind, Finding, Summary};
pub use fault::{Fault, FaultKind};
pub use network::{Link, Network};
pub use process::Process;
pub use run::{Outcome, Run};
pub use scenario::{Report, Scenario};

use crate::communicator::rank::JoinParams;
use crate::config::MAX_TIMEOUT;
use crate::timeline::Lane;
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

    /// The ranks' timeouts, `algorithm`, `reproducible`, `checksum`, `streams`, `min_ranks` and `token`.
    /// The other settings, such as those that say where a rank is, are ignored.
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

    /// Runs `main` in every process from its start, and again in a process that is restarted.
    ///
    /// `main` uses the library as a real program does. [`Config::from_env`] gives it the settings of its
    /// process, and whatever it joins or hosts with them is simulated. Its actors and local tasks freeze and
    /// crash with it. When it returns, its process exits.
    ///
    /// ```
    /// use allhands::sim::Sim;
    /// use allhands::{Communicator, Config, Op};
    ///
    /// async fn count() -> Result<u32, Box<dyn std::error::Error>> {
    ///     let comm = Communicator::join(Config::from_env()?).await?;
    ///     let [count] = comm.all_reduce([1], Op::Sum).await?;
    ///     comm.close().await?;
    ///     Ok(count)
    /// }
    ///
    /// let run = Sim::new(0, 3).run_main(async |_| count().await)?;
    /// assert!(run.outcomes.iter().all(|outcome| outcome.value() == Some(&3)));
    /// # Ok::<(), allhands::Error>(())
    /// ```
    ///
    /// If `main` fails with an error that is not an [`Error`], its [`Outcome`] has an error of the kind
    /// [`ErrorKind::Aborted`], with the same text.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Config`] for a setting, link or fault that makes no sense. It is also the error
    /// inside a tokio runtime, since a simulation needs a runtime of its own.
    ///
    /// [`ErrorKind::Unsupported`] if a process does what cannot be simulated, such as calling
    /// `tokio::spawn` or opening a socket. The error names the rank and the cause.
    ///
    /// # Panics
    ///
    /// If the program does, or one of its actors or local tasks. The message gives the seed, the virtual time,
    /// the rank, and the place and message of the original panic.
    #[track_caller]
    pub fn run_main<T: std::fmt::Debug, E: Into<Box<dyn std::error::Error>>>(
        &self,
        main: impl AsyncFn(Process) -> Result<T, E>,
    ) -> Result<Run<T>> {
        self.check()?;
        driver::run(self, driver::Scope::Main, &async |node, params| {
            let main = async |process| main(process).await.map_err(|it| own_error(it.into()));
            let ended =
                program::run(node, launch_settings(&params), program::Ending::Exit, main).await;
            self.recorder.tell(|| format!("returned {ended:?}"));
            ended
        })
    }

    /// Runs `program` on every rank once it has joined, and again on a rank that is restarted.
    ///
    /// Actors, local tasks, errors and panics are treated as in [`run_main`](Self::run_main).
    #[track_caller]
    pub fn run<T>(&self, program: impl AsyncFn(Communicator) -> Result<T>) -> Result<Run<T>> {
        self.check()?;
        driver::run(self, driver::Scope::Calls, &async |node: world::Node, params| {
            let config = launch_settings(&params);
            let comm = observer::join(&node, params, None).await?;
            program::run(node, config, program::Ending::Return, async |_| program(comm).await).await
        })
    }

    /// Runs one of our own workloads, which starts no actor. It gets its process's view of the simulated
    /// world, and runs even if the join has failed.
    fn run_staged<T>(
        &self,
        program: impl AsyncFn(world::Node, Result<Communicator>) -> Result<T>,
    ) -> Result<Run<T>> {
        self.check()?;
        driver::run(self, driver::Scope::Calls, &async |node: world::Node, params| {
            let pause = self.main_threads.get(node.id).map(|thread| thread.join_pause);
            let joined = observer::join(&node, params, pause).await;
            program(node, joined).await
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

/// The settings that a process finds in its environment. No stranger can reach a simulated listener.
fn launch_settings(params: &JoinParams) -> Rc<Config> {
    Rc::new(params.config.clone().coordinator(&params.address).insecure(true))
}

/// The library's error if `main` has returned one, and otherwise an error with the same text.
fn own_error(error: Box<dyn std::error::Error>) -> Error {
    error
        .downcast()
        .map_or_else(|other| Error::new(ErrorKind::Aborted, other.to_string()), |it| *it)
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

fn lane(node: usize) -> Lane {
    if node == COORDINATOR { Lane::Coordinator } else { Lane::Rank(node) }
}

/// Names a process, as in `rank 2` or `the coordinator`.
fn name_node(node: usize) -> String {
    lane(node).to_string()
}
