//! What a search returns, and how it is printed.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use super::compare::Divergence;
use super::trial::{FailureKind, Trial};
use crate::sim::{FaultKind, Outcome, Sim};

/// What a search that found nothing has covered.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Summary {
    /// How many seeds were tried.
    pub seeds: u64,
    /// How many runs the seeds made, without repetitions.
    pub runs: u64,
    /// In how many of those runs every rank returned an error, or was stopped by a fault.
    pub runs_without_survivors: u64,
    /// How many seeds were repeated to look for nondeterminism.
    pub repeated: u64,
    /// How many of the drawn faults struck before their run had ended, by kind.
    pub faults: BTreeMap<FaultKind, u64>,
    /// The virtual time of all the runs together.
    pub virtual_time: Duration,
}

impl Summary {
    pub(super) fn add_seed(&mut self, trials: &[Trial], is_repeated: bool) {
        self.seeds += 1;
        self.repeated += u64::from(is_repeated);
        for recorded in trials.iter().flat_map(|trial| &trial.record.runs) {
            let survives = |it: &Outcome<()>| matches!(it, Outcome::Finished(()) | Outcome::Stuck);
            self.runs += 1;
            self.runs_without_survivors += u64::from(!recorded.run.outcomes.iter().any(survives));
            self.virtual_time += recorded.run.duration;
        }
        for trial in trials {
            // Each trial adds one fault to those of the trial before it.
            if let Some(fault) = trial.sim.faults.last()
                && trial
                    .record
                    .runs
                    .iter()
                    .any(|it| it.run.faults.iter().any(|(time, _)| *time == fault.delay))
            {
                *self.faults.entry(fault.kind()).or_default() += 1;
            }
        }
    }
}

/// Why a search did not pass. Its `Display` and `Debug` texts are both the whole report.
#[derive(Clone)]
#[non_exhaustive]
pub enum Finding {
    /// The test failed for some seed.
    Failure(Box<Failure>),
    /// Two runs of one seed differed.
    Nondeterminism(Box<Divergence>),
    /// The search could not test anything, for the reason given.
    Untested(String),
}

/// A failure, cut down to the simplest simulation that was found to fail in the same way.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Failure {
    /// The lowest seed that failed.
    pub seed: u64,
    /// The simulation that this seed drew.
    pub drawn: Sim,
    /// The simulation after shrinking. The remaining fields describe its run.
    pub shrunk: Sim,
    /// How the test failed.
    pub kind: FailureKind,
    /// The text of the panic or the error, or what the stuck ranks wait for.
    pub message: String,
    /// The file, line and column of the panic.
    pub place: Option<String>,
    /// What happened in the run, in sentences.
    pub story: String,
    /// Rust statements that run the test with the shrunk simulation.
    pub replay: String,
    /// The file that has the run's timeline, or why there is none.
    pub timeline: Result<PathBuf, String>,
    /// Whether shrinking ended because its budget was spent.
    pub(super) is_cut_short: bool,
}

/// As in `3 ranks and 1 fault`.
fn size_of(sim: &Sim) -> String {
    let count = |count, noun| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    format!("{} and {}", count(sim.world_size, "rank"), count(sim.faults.len(), "fault"))
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (drawn, shrunk) = (size_of(&self.drawn), size_of(&self.shrunk));
        write!(f, "Seed {} failed with {drawn}.", self.seed)?;
        if shrunk != drawn {
            write!(f, " It fails in the same way with {shrunk}.")?;
        }
        if self.is_cut_short {
            write!(f, " A higher `shrink_runs` may find a simpler case.")?;
        }
        writeln!(f, "\n\n{}\nTo replay it, put this in a test:\n\n{}", self.story, self.replay)?;
        match &self.timeline {
            Ok(path) => write!(f, "Its timeline is in {}", path.display()),
            Err(why) => write!(f, "There is no timeline: {why}"),
        }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failure(failure) => failure.fmt(f),
            Self::Nondeterminism(divergence) => divergence.fmt(f),
            Self::Untested(why) => write!(f, "The search has tested nothing: {why}."),
        }
    }
}

impl fmt::Debug for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Finding {}
