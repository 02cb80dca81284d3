//! A ready-made program and its faults, with a checker of the library's promises.

mod blame;
mod draw;
mod file;
mod journal;
mod kinds;
mod misdeed;
mod step;
mod workload;

use std::fmt;
use std::time::Duration;

use misdeed::Misdeed;
use step::Step;

use super::{Run, Sim};

/// A list of calls, a network and some faults, read from a file or drawn from a seed. It is what
/// `allhands sim` runs.
#[derive(Clone, Debug)]
#[must_use]
pub struct Scenario {
    sim: Sim,
    steps: Vec<Step>,
    misdeeds: Vec<Misdeed>,
    /// Whether ranks recover from an error, or end with it.
    recovers: bool,
    retries: Retries,
}

/// How a rank calls `recover` more than once for the same group.
#[derive(Clone, Copy, Debug, Default)]
struct Retries {
    /// The rank drops its first call of `recover` after a random time of up to this long.
    patience: Option<Duration>,
    /// How many times the rank calls `recover` again after an error.
    after_errors: usize,
}

/// A scenario's run, and the promises that it broke.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report {
    /// The run itself.
    pub run: Run<()>,
    /// A sentence for each wrong result, rank that hung, rank wrongly blamed, and disagreement
    /// between survivors.
    pub violations: Vec<String>,
}

impl Scenario {
    /// Gives the scenario another seed. The seed decides jitter, losses and the order of tasks.
    pub fn seed(self, seed: u64) -> Self {
        Self { sim: Sim { seed, ..self.sim }, ..self }
    }

    /// See [`Sim::traced`].
    pub fn traced(self, is_traced: bool) -> Self {
        Self { sim: self.sim.traced(is_traced), ..self }
    }
}

/// As in `seed 7: 4 ranks, 12 steps, 1 planned fault`.
impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let (ranks, steps) = (count(self.sim.world_size, "rank"), count(self.steps.len(), "step"));
        let faults = count(self.sim.faults.len() + self.misdeeds.len(), "planned fault");
        write!(f, "seed {}: {ranks}, {steps}, {faults}", self.sim.seed)
    }
}
