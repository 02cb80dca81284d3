//! Draws a whole scenario from a seed.

use std::time::Duration;

use fastrand::Rng;
use strum::VariantArray;

use super::Scenario;
use super::misdeed::{Deed, Misdeed};
use super::step::{Kind, Step};
use crate::communicator::rank::Placement;
use crate::protocol::signature::mix;
use crate::sim::main_thread::MainThread;
use crate::sim::{COORDINATOR, Fault, Link, Network, Sim};
use crate::{Algorithm, Config};

/// Well above the delays that the drawn networks cause by themselves.
const LIVENESS_TIMEOUT: Duration = Duration::from_secs(3);
const TIME_LIMIT: Duration = Duration::from_secs(10 * 60);
/// Each needs a stack.
const MAX_MAIN_THREADS: usize = 32;

impl Scenario {
    /// Draws the network, settings, calls and faults, and unless it is given the world size.
    pub fn draw(seed: u64, world_size: Option<usize>) -> Self {
        let mut rng = Rng::with_seed(mix(seed, 2));
        let drawn = if rng.u8(..10) == 0 { rng.usize(1..=17) } else { rng.usize(2..=6) };
        let mut dice = Dice { rng, size: world_size.unwrap_or(drawn).max(1) };
        let steps: Vec<Step> = (0..dice.rng.usize(1..=10)).map(|_| dice.step()).collect();
        let sim = Sim::new(seed, world_size.unwrap_or(drawn));
        let sim = sim.network(dice.network()).config(dice.config()).time_limit(TIME_LIMIT);
        let sim = (0..dice.pick([0, 1, 1, 1, 2, 2, 3]))
            .fold(sim, |sim, _| sim.fault(dice.fault(steps.len())));
        let misdeed = dice.one_in(4).then(|| dice.misdeed(steps.len()));
        let misdeeds = Vec::from_iter(misdeed.filter(|it| it.deed.suits(steps[it.step])));
        let recovers = !dice.one_in(5);
        // A blocked thread is killed by unwinding it.
        let threads = if cfg!(panic = "unwind") { dice.size.min(MAX_MAIN_THREADS) } else { 0 };
        let main_threads = (0..threads).map(|_| dice.main_thread()).collect();
        Self { sim: Sim { main_threads, ..sim }, steps, misdeeds, recovers }
    }
}

struct Dice {
    rng: Rng,
    size: usize,
}

impl Dice {
    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).expect("there is a choice")
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.rng.u8(..odds) == 0
    }

    /// Up to `most`, with every order of magnitude as likely as the next.
    fn scale(&mut self, most: u64) -> u64 {
        let bound = most >> self.rng.u32(..=most.ilog2());
        self.rng.u64(bound / 2..=bound)
    }

    fn time(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.scale(most.as_micros() as u64))
    }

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
        MainThread {
            placement,
            is_blocking,
            join_pause: LIVENESS_TIMEOUT / self.pick([2, 100, 100_000]),
        }
    }

    fn step(&mut self) -> Step {
        let usual = [Kind::AllReduce, Kind::AllReduce, Kind::Broadcast];
        let kind = self.rng.choice([Kind::VARIANTS, &usual].concat()).expect("there is a choice");
        let compute = if self.one_in(6) { self.time(2 * LIVENESS_TIMEOUT) } else { Duration::ZERO };
        let most = (400_000 / self.size as u64).max(16);
        Step { kind, len: self.scale(most) as usize, root: self.rank(), compute }
    }

    fn fault(&mut self, steps: usize) -> Fault {
        let node = if self.one_in(6) { COORDINATOR } else { self.rank() };
        let other = match self.rank() {
            rank if node == COORDINATOR || rank != node && !self.one_in(4) => rank,
            _ => COORDINATOR,
        };
        let (fault, can_last) = match self.rng.u8(..10) {
            0..3 => (Fault::crash(node), true),
            3 => (Fault::freeze(node), true),
            4 => (Fault::slow(node, self.time(Duration::from_millis(20))), true),
            5 | 6 => (Fault::stall(node, other), true),
            7 => (Fault::reset(node, other), false),
            8 => (Fault::corrupt(node, other), false),
            _ => (Fault::partition([node, self.rank()]), true),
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
        let duration = 3 * LIVENESS_TIMEOUT / self.pick([1, 2, 3, 4, 10, 1000]);
        if can_last && self.one_in(2) { fault.lasting(duration) } else { fault }
    }

    fn misdeed(&mut self, steps: usize) -> Misdeed {
        use Deed::*;
        let deed = self.pick([WrongOperator, WrongCall, Abort, Leave, Straggle]);
        Misdeed { rank: self.rank(), step: self.rng.usize(..steps), deed }
    }
}
