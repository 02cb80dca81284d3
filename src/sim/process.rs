//! What a simulated `main` is told about its process.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use super::address::address_of;
use super::world::Node;
use crate::Config;
use crate::runtime::Clock;

/// One process in a run of [`Sim::run_main`](super::Sim::run_main), from its start until it exits or
/// crashes.
pub struct Process {
    pub(super) node: Node,
    pub(super) config: Rc<Config>,
    pub(super) restarts: usize,
    pub(super) rng: RefCell<fastrand::Rng>,
}

impl Process {
    /// The rank that the process is started with. Faults and outcomes name the process by this number,
    /// whichever rank it later has in a group.
    pub fn rank(&self) -> usize {
        self.node.id
    }

    /// The number of processes in the simulation, without a separate coordinator.
    pub fn world_size(&self) -> usize {
        self.config.world_size.expect("the simulator sets it")
    }

    /// The settings that a launcher would give the process: its rank, the world size, the simulated
    /// coordinator's address, and those of [`Sim::config`](super::Sim::config). Inside the process,
    /// [`Config::from_env`] returns the same.
    pub fn config(&self) -> Config {
        Config::clone(&self.config)
    }

    /// A new source of random numbers, which follow from the seed, the rank and the number of restarts.
    /// To use another crate's generator, seed it with `rng().u64(..)`.
    pub fn rng(&self) -> fastrand::Rng {
        self.rng.borrow_mut().fork()
    }

    /// How many processes have had this rank before.
    pub fn restarts(&self) -> usize {
        self.restarts
    }

    /// The virtual time since the simulation began.
    pub fn elapsed(&self) -> Duration {
        self.node.now()
    }

    /// The address of a port in the process of `rank`, for a program that starts a
    /// [`Coordinator`](crate::Coordinator) itself.
    pub fn address_of(&self, rank: usize, port: u16) -> String {
        address_of(rank, port.into())
    }
}

impl fmt::Debug for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = f.debug_struct("Process");
        text.field("rank", &self.rank()).field("restarts", &self.restarts).finish_non_exhaustive()
    }
}
