//! Runs many seeds on all cores. The result does not depend on which core ran which seed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use parking_lot::Mutex;
use rayon::prelude::*;

use crate::cli::progress::show_during;
use crate::sim::{Report, Scenario};

/// The most failed runs that are shown in full, and the most violations that are shown for each
/// run.
const MAX_FAILURES: usize = 10;
const MAX_VIOLATIONS: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub runs: u64,
    /// The runs that broke a promise.
    pub violations: u64,
    /// The sum of the runs' digests.
    pub digest: u64,
    pub virtual_time: Duration,
    /// The violations of the failed runs that have the lowest seeds, by seed.
    pub failures: BTreeMap<u64, Vec<String>>,
}

impl Summary {
    pub fn add(&mut self, seed: u64, outcome: Result<Report, String>) {
        self.runs += 1;
        let mut violations = outcome.map_or_else(
            |why| vec![why],
            |Report { run, violations, .. }| {
                self.digest = self.digest.wrapping_add(run.digest);
                self.virtual_time += run.duration;
                violations
            },
        );
        if !violations.is_empty() {
            self.violations += 1;
            violations.truncate(MAX_VIOLATIONS);
            self.failures.insert(seed, violations);
        }
        if self.failures.len() > MAX_FAILURES {
            self.failures.pop_last();
        }
    }
}

/// A panic is a finding too, and must not end the search.
pub fn check(scenario: &Scenario) -> Result<Report, String> {
    match catch_unwind(AssertUnwindSafe(|| scenario.check())) {
        Ok(outcome) => outcome.map_err(|error| error.to_string()),
        Err(_) => Err("it panicked, as standard error shows".to_owned()),
    }
}

pub fn run(seeds: Range<u64>, scenario_of: impl Fn(u64) -> Scenario + Sync) -> Summary {
    let (summary, total) = (Mutex::new(Summary::default()), (seeds.end - seeds.start) as f64);
    let run_seed = |seed| {
        let outcome = check(&scenario_of(seed));
        summary.lock().add(seed, outcome);
    };
    let fraction = || Some(summary.lock().runs as f64 / total);
    show_during("simulating", fraction, || seeds.into_par_iter().for_each(run_seed));
    summary.into_inner()
}
