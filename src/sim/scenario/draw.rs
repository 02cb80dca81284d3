//! Draws a whole scenario from a seed.

use std::time::Duration;

use fastrand::Rng;

use super::misdeed::{Deed, Misdeed};
use super::step::Step;
use super::{Retries, Scenario};
use crate::communicator::rank::Placement;
use crate::protocol::control::SMALL_GROUP;
use crate::protocol::signature::mix;
use crate::sim::dice::Draw;
use crate::sim::main_thread::MainThread;
use crate::sim::{COORDINATOR, Fault, Link, Network, Sim};
use crate::{Algorithm, Config};

/// Well above the delays that the drawn networks cause by themselves.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(3);
const TIME_LIMIT: Duration = Duration::from_secs(10 * 60);
/// The most ranks that get a main thread, since each main thread needs a stack of its own.
const MAX_MAIN_THREADS: usize = 32;

impl Scenario {
    /// Draws the network, the settings, the calls and the faults. If `world_size` is `None`, it
    /// draws the world size too.
    pub fn draw(seed: u64, world_size: Option<usize>) -> Self {
        let mut rng = Rng::with_seed(mix(seed, 2));
        let drawn = match rng.u8(..50) {
            0 => rng.usize(SMALL_GROUP..=SMALL_GROUP + 6),
            1..5 => rng.usize(1..=SMALL_GROUP),
            _ => rng.usize(2..=6),
        };
        let server = if rng.bool() { 0 } else { COORDINATOR };
        let mut dice = Dice { rng, size: world_size.unwrap_or(drawn).max(1), server };
        let steps: Vec<Step> = (0..dice.rng.usize(1..=10)).map(|_| dice.step()).collect();
        let sim = Sim::new(seed, world_size.unwrap_or(drawn));
        let sim = sim.network(dice.network()).config(dice.config()).time_limit(TIME_LIMIT);
        let faults = match dice.one_in(4) {
            true => dice.takeover(steps.len()),
            false => {
                (0..dice.pick([0, 1, 1, 1, 2, 2, 3])).map(|_| dice.fault(steps.len())).collect()
            }
        };
        let sim = Sim { faults, ..sim.hosted(server != COORDINATOR) };
        let misdeed = dice.one_in(4).then(|| dice.misdeed(steps.len()));
        let misdeeds = Vec::from_iter(misdeed.filter(|it| it.deed.suits(steps[it.step])));
        let recovers = !dice.one_in(5);
        let retries = Retries {
            patience: dice.one_in(4).then(|| dice.time(3 * LIVENESS_TIMEOUT)),
            after_errors: dice.pick([0, 0, 1, 2]),
        };
        // A blocked thread is killed by unwinding it.
        let threads = if cfg!(panic = "unwind") { dice.size.min(MAX_MAIN_THREADS) } else { 0 };
        let main_threads = (0..threads).map(|_| dice.main_thread()).collect();
        Self { sim: Sim { main_threads, ..sim }, steps, misdeeds, recovers, retries }
    }
}

struct Dice {
    rng: Rng,
    size: usize,
    /// The process of the first coordinator.
    server: usize,
}

impl Draw for Dice {
    fn rng(&mut self) -> &mut Rng {
        &mut self.rng
    }
}

impl Dice {
    fn rank(&mut self) -> usize {
        self.rng.usize(..self.size)
    }

    fn link(&mut self) -> Link {
        let latency = self.time(Duration::from_millis(40));
        Link::new(latency, self.pick([20_000_000, 1_000_000_000, 100_000_000_000]))
            .jitter(latency * self.pick([0, 0, 1]))
            .loss(self.pick([0.0, 0.0, 0.0, 0.001, 0.02]))
            .short_io(self.one_in(3))
            .buffer(self.pick([16 << 10, 256 << 10, 4 << 20]))
    }

    fn network(&mut self) -> Network {
        let inside = Link::new(Duration::from_nanos(500), 80_000_000_000)
            .buffer(self.pick([4 << 10, 512 << 10]));
        let network =
            Network::new(self.link()).inside(inside).ranks_per_host(self.pick([1, 1, 2, 3, 100]));
        if self.one_in(4) { network.link(self.rank(), self.rank(), self.link()) } else { network }
    }

    fn config(&mut self) -> Config {
        use Algorithm::*;
        let forced =
            self.pick([RecursiveDoubling, HalvingDoubling, Ring, TwoLevel, ScatterGather, Bruck]);
        let config = Config::default()
            .liveness_timeout(LIVENESS_TIMEOUT)
            .recovery_timeout(3 * LIVENESS_TIMEOUT)
            .join_timeout(6 * LIVENESS_TIMEOUT)
            .call_timeout(5 * LIVENESS_TIMEOUT)
            .checksum(self.one_in(8));
        let config =
            Config { streams: self.pick([None, None, Some(1), Some(2), Some(5)]), ..config };
        let config = if self.one_in(2) {
            config.algorithm(forced)
        } else {
            config.reproducible(self.one_in(4))
        };
        if self.one_in(4) { config.min_ranks(self.rank() + 1) } else { config }
    }

    fn main_thread(&mut self) -> MainThread {
        use Placement::{CallersThread, OwnThread};
        let (placement, is_blocking) =
            self.pick([(OwnThread, false), (CallersThread, false), (OwnThread, true)]);
        let join_pause = LIVENESS_TIMEOUT / self.pick([2, 100, 100_000]);
        MainThread { placement, is_blocking, join_pause }
    }

    fn step(&mut self) -> Step {
        let kind = super::kinds::draw(&mut self.rng);
        let compute = if self.one_in(6) { self.time(2 * LIVENESS_TIMEOUT) } else { Duration::ZERO };
        let most = (400_000 / self.size as u64).max(16);
        Step { kind, len: self.scale(most) as usize, root: self.rank(), compute }
    }

    fn fault(&mut self, steps: usize) -> Fault {
        let node = if self.one_in(6) { self.server } else { self.rank() };
        let other = match self.rank() {
            rank if rank != node && (node == self.server || !self.one_in(4)) => rank,
            _ if node == self.server => node.wrapping_add(1) % self.size,
            _ => self.server,
        };
        let (fault, can_last) = match self.rng.u8(..if node == other { 5 } else { 10 }) {
            0..3 => (Fault::crash(node), true),
            3 => (Fault::freeze(node), true),
            4 => (Fault::slow(node, self.time(Duration::from_millis(20))), true),
            5 | 6 => (self.cut(Fault::stall(node, other)), true),
            7 => (Fault::reset(node, other), false),
            8 => (Fault::corrupt(node, other), false),
            _ => (self.partition(node), true),
        };
        let fault = match self.rng.u8(..8) {
            0 => fault.after(self.time(2 * LIVENESS_TIMEOUT)),
            1 | 2 => fault.after_bytes(self.scale(100_000)),
            3 => fault.after_bytes(self.rng.u64(..1500)),
            4 => fault.in_recovery(),
            _ => fault.at_call(self.rng.u64(..steps as u64)),
        };
        let fault =
            if self.one_in(3) { fault.after(self.time(Duration::from_millis(500))) } else { fault };
        if can_last { self.may_end(fault) } else { fault }
    }

    fn may_end(&mut self, fault: Fault) -> Fault {
        let duration = 3 * LIVENESS_TIMEOUT / self.pick([1, 2, 3, 4, 10, 1000]);
        if self.one_in(2) { fault.lasting(duration) } else { fault }
    }

    /// Draws any partition that has `node` on one side. That node's calls or bytes set the
    /// partition off.
    fn partition(&mut self, node: usize) -> Fault {
        let others = (0..self.size).filter(|_| self.rng.bool());
        let partition = Fault::partition([node].into_iter().chain(others));
        self.cut(partition)
    }

    fn loss(&mut self, node: usize) -> Fault {
        let fault = match self.rng.u8(..5) {
            0 | 1 => Fault::crash(node),
            2 => Fault::freeze(node),
            _ => self.partition(node),
        };
        self.may_end(fault)
    }

    /// Draws the loss of the coordinator. It often adds the loss of processes that take over, or
    /// that are restarted meanwhile.
    fn takeover(&mut self, steps: usize) -> Vec<Fault> {
        let first = self.loss(self.server).at_call(self.rng.u64(..steps as u64));
        let mut faults = vec![first.after(self.time(Duration::from_millis(100)))];
        for _ in 0..self.pick([0, 1, 1, 2]) {
            let node =
                [self.server, 0, 1 % self.size, 1 % self.size, self.rank()][self.rng.usize(..5)];
            // The next loss comes either at once, or after a silent coordinator's lease has run
            // out.
            let delay =
                self.pick([Duration::ZERO, LIVENESS_TIMEOUT / 2]) + self.time(LIVENESS_TIMEOUT);
            faults.push(self.loss(node).in_recovery().after(delay));
        }
        faults
    }

    fn misdeed(&mut self, steps: usize) -> Misdeed {
        use Deed::*;
        let deed = self.pick([WrongOperator, WrongCall, Abort, Leave, Straggle]);
        Misdeed { rank: self.rank(), step: self.rng.usize(..steps), deed }
    }
}
