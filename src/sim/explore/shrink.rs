//! Cuts a failure down to a simpler simulation that fails in the same way.
//!
//! Each step tries a list of simpler simulations and keeps the first that fails alike. The steps
//! repeat until none of them helps, or until the budget is spent.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;

use super::draw::try_seed;
use super::space::Space;
use super::threads::find_first;
use super::trial::{Runner, Trial};
use crate::sim::dice::Draw;
use crate::sim::fault::{Cut, Harm};
use crate::sim::{COORDINATOR, Fault, Sim};

/// A trial with more polls than this counts as several, so that long runs cannot make shrinking endless.
const POLLS_PER_TRIAL: u64 = 50_000;
/// The budget is checked after this many attempts.
const BATCH: usize = 16;
/// How many other schedules are tried for each simulation with fewer faults or ranks.
const SCHEDULES: u64 = 8;
/// How many seeds draw their faults afresh when no part of a failure can simply be left out.
const FRESH_SEEDS: u64 = 48;

pub(super) struct Shrinker<'a> {
    pub space: &'a Space,
    pub runner: &'a Runner<'a>,
    /// The simplest trial that has failed so far.
    pub best: Trial,
    /// How many more trials may be made.
    pub budget: u64,
}

impl Shrinker<'_> {
    /// Returns whether the budget was enough.
    pub fn shrink(&mut self) -> bool {
        // Round figures make the story readable, so the search for fewer faults must leave some budget for them.
        let reserve = self.budget / 4;
        self.budget -= reserve;
        while self.leave_out() || self.reschedule() || self.draw_afresh() {}
        let was_enough = self.budget > 0;
        self.budget += reserve;
        while self.simplify() {
            while self.leave_out() {}
        }
        was_enough && self.budget > 0
    }

    fn leave_out(&mut self) -> bool {
        self.adopt(smaller(&self.best.sim))
    }

    /// Leaving something out changes the timing, so the failure may need another order of tasks, or
    /// faults that strike slightly sooner or later.
    fn reschedule(&mut self) -> bool {
        let (rng, smaller) = (&mut Rng::with_seed(self.best.sim.seed), smaller(&self.best.sim));
        // The calls move by a few times the latency when a rank is left out.
        let latency = self.best.run().map(|it| it.sim.network.outside.latency).unwrap_or_default();
        let mut candidates = Vec::new();
        for seed in 0..SCHEDULES {
            for sim in &smaller {
                let shift = rng.time(8 * latency) * u32::from(seed % 4 > 0);
                let mut sim = Sim { seed, ..sim.clone() };
                for fault in &mut sim.faults {
                    fault.delay =
                        rng.pick([fault.delay.saturating_sub(shift), fault.delay + shift]);
                }
                candidates.push(sim);
            }
        }
        self.adopt(candidates)
    }

    /// Searches again, with fewer faults or ranks and only the kinds of fault that the failure has.
    fn draw_afresh(&mut self) -> bool {
        let (size, count) = (self.best.sim.world_size, self.best.sim.faults.len());
        let kinds = Vec::from_iter(self.best.sim.faults.iter().map(Fault::kind));
        let least = *self.space.ranks.start();
        let bounds = [(least..=size, count.saturating_sub(1)), (least..=size - 1, count)];
        bounds.into_iter().filter(|(ranks, count)| !ranks.is_empty() && *count > 0).any(
            |(ranks, count)| {
                let space = Space {
                    ranks,
                    faults: count..=count,
                    kinds: kinds.clone(),
                    ..self.space.clone()
                };
                let seeds = Vec::from_iter(0..FRESH_SEEDS);
                self.attempt(&seeds, |runner, &seed| try_seed(&space, runner, seed))
            },
        )
    }

    /// Makes each fault plainer and its figures rounder.
    fn simplify(&mut self) -> bool {
        let mut has_changed = self.adopt(vec![Sim { seed: 0, ..self.best.sim.clone() }]);
        for index in 0..self.best.sim.faults.len() {
            for simpler in [plainer, with_rounder_duration, with_rounder_start] {
                let with = |fault| {
                    let mut sim = self.best.sim.clone();
                    sim.faults[index] = fault;
                    sim
                };
                let candidates =
                    simpler(&self.best.sim.faults[index]).into_iter().map(with).collect();
                has_changed |= self.adopt(candidates);
            }
        }
        has_changed
    }

    fn adopt(&mut self, mut candidates: Vec<Sim>) -> bool {
        let drawn_part = |sim: &Sim| (sim.seed, sim.world_size, sim.faults.clone());
        let best = drawn_part(&self.best.sim);
        candidates.retain(|sim| self.space.contains(sim) && drawn_part(sim) != best);
        self.attempt(&candidates, |runner, sim| vec![runner.run(sim)])
    }

    /// Keeps the first of the candidates whose last trial fails alike, and returns whether there was one.
    fn attempt<C: Sync>(
        &mut self,
        candidates: &[C],
        run: impl Fn(&Runner, &C) -> Vec<Trial> + Sync,
    ) -> bool {
        for batch in candidates.chunks(BATCH) {
            let costs = Mutex::new(BTreeMap::new());
            let found = find_first(0..self.budget.min(batch.len() as u64), |index| {
                let mut trials = run(self.runner, &batch[index as usize]);
                let cost =
                    trials.iter().map(|it| 1 + it.record.polls / POLLS_PER_TRIAL).sum::<u64>();
                costs.lock().insert(index, cost);
                trials.pop().filter(|it| it.ends_like(&self.best))
            });
            // Whether later candidates were tried depends on the threads' timing, so they do not count.
            let last = found.as_ref().map_or(u64::MAX, |(index, _)| *index);
            let spent = costs.into_inner().range(..=last).map(|(_, cost)| cost).sum();
            self.budget = self.budget.saturating_sub(spent);
            if let Some((_, trial)) = found {
                self.best = trial;
                return true;
            }
        }
        false
    }
}

/// The simulations that lack one of the faults, or one of the ranks.
fn smaller(sim: &Sim) -> Vec<Sim> {
    let without_fault = |index| {
        let mut sim = sim.clone();
        let _ = sim.faults.remove(index);
        sim
    };
    let without_rank = |rank| Sim {
        world_size: sim.world_size - 1,
        faults: sim.faults.iter().filter_map(|fault| without_rank(fault, rank)).collect(),
        ..sim.clone()
    };
    let mut smaller = Vec::from_iter((0..sim.faults.len()).map(without_fault));
    // Ranks that no fault names may give the same result, and a rank's own faults were left out above.
    for sim_without in (0..sim.world_size).rev().map(without_rank) {
        let is_known = |it: &Sim| it.world_size < sim.world_size && it.faults == sim_without.faults;
        if sim_without.faults.len() == sim.faults.len() && !smaller.iter().any(is_known) {
            smaller.push(sim_without);
        }
    }
    smaller
}

/// The fault after the ranks above `gone` have moved down, unless the fault needs that rank.
fn without_rank(fault: &Fault, gone: usize) -> Option<Fault> {
    let renumber = |node: usize| match node {
        COORDINATOR => Some(node),
        _ => (node != gone).then(|| node - usize::from(node > gone)),
    };
    let mut fault = fault.clone();
    fault.subject = fault
        .ranks()
        .into_iter()
        .find_map(renumber)
        .filter(|_| fault.target().is_none() || fault.subject != gone)?;
    match &mut fault.harm {
        Harm::Stall { to } | Harm::Reset { to } | Harm::Corrupt { to } => *to = renumber(*to)?,
        Harm::Partition(side) => *side = side.iter().copied().filter_map(renumber).collect(),
        Harm::Crash | Harm::Freeze | Harm::Slow(_) => {}
    }
    Some(fault)
}

fn plainer(fault: &Fault) -> Vec<Fault> {
    let mut plainer = vec![Fault { cut: Cut::Silent, ..fault.clone() }];
    match &fault.harm {
        Harm::Crash => plainer.push(Fault { duration: None, ..fault.clone() }),
        Harm::Slow(lag) => {
            plainer
                .extend(rounder(*lag).map(|lag| Fault { harm: Harm::Slow(lag), ..fault.clone() }));
        }
        Harm::Partition(side) => plainer.extend(side.iter().map(|gone| {
            let Fault { subject, harm, .. } =
                Fault::partition(fault.ranks().into_iter().filter(|it| it != gone));
            Fault { subject, harm, ..fault.clone() }
        })),
        _ => {}
    }
    plainer
}

fn with_rounder_duration(fault: &Fault) -> Vec<Fault> {
    fault.duration.into_iter().flat_map(rounder).map(|it| fault.clone().lasting(it)).collect()
}

fn with_rounder_start(fault: &Fault) -> Vec<Fault> {
    let starts = [Duration::ZERO].into_iter().chain(rounder(fault.delay));
    starts.map(|it| fault.clone().after(it)).collect()
}

/// Nearby times that have fewer significant digits, the roundest first.
fn rounder(time: Duration) -> impl Iterator<Item = Duration> {
    let digits = |nanos: u64| nanos.to_string().trim_end_matches('0').len();
    let nanos = time.as_nanos() as u64;
    let units = (1..=nanos.max(1).ilog10()).rev().map(|power| 10u64.pow(power));
    let mut times =
        Vec::from_iter(units.flat_map(|unit| [nanos / unit * unit, nanos.next_multiple_of(unit)]));
    times.retain(|&it| digits(it) < digits(nanos));
    times.dedup();
    times.into_iter().map(Duration::from_nanos)
}
