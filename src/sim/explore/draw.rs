//! Draws the faults of a seed, and aims them at the moments when the program is busy.
//!
//! A seed first runs without faults. It then gains one fault at a time, and runs again after each.
//! Every fault is aimed by the run before it, so it can hit the recovery from an earlier fault.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use super::recorder::{Moment, Recorded, Traffic};
use super::space::Space;
use super::trial::{Runner, Trial};
use crate::config::MAX_TIMEOUT;
use crate::protocol::signature::mix;
use crate::sim::dice::Draw;
use crate::sim::{Fault, FaultKind, Sim};

/// Returns the trials of a seed. Only the last one can have failed.
pub(super) fn try_seed(space: &Space, runner: &Runner, seed: u64) -> Vec<Trial> {
    let rng = &mut Rng::with_seed(mix(seed, 3));
    let (size, count) = (rng.usize(space.ranks.clone()), rng.usize(space.faults.clone()));
    let mut trials = vec![runner.run(&Sim::new(seed, size))];
    while let Some(last) = trials.last().filter(|it| it.symptom.is_none() && trials.len() <= count)
        && let Some(fault) = last.run().and_then(|before| Aim { space, before, rng }.fault())
    {
        trials.push(runner.run(&last.sim.clone().fault(fault)));
    }
    trials
}

struct Aim<'a> {
    space: &'a Space,
    before: &'a Recorded,
    rng: &'a mut Rng,
}

impl Aim<'_> {
    /// Returns `None` if the space has no fault for this group, as when a single process has no links.
    fn fault(&mut self) -> Option<Fault> {
        let nodes = Vec::from_iter(self.before.sim.nodes());
        let targets = Vec::from_iter(nodes.iter().copied().filter(|&it| self.space.may_strike(it)));
        let (time, busy) = self.time();
        let busy = busy.map(|ends| self.rng.pick(ends)).filter(|it| targets.contains(it));
        let node = busy.or(self.rng.choice(&targets).copied())?;
        let others = Vec::from_iter(nodes.iter().copied().filter(|&it| it != node));
        let other = self.rng.choice(&others).copied();
        let fault = match *self.rng.choice(&self.space.kinds)? {
            FaultKind::Crash => return Some(Fault::crash(node).after(time)),
            FaultKind::Reset => return Some(Fault::reset(node, other?).after(time)),
            FaultKind::Corrupt => return Some(Fault::corrupt(node, other?).after(time)),
            FaultKind::Restart => {
                return Some(Fault::crash(node).after(time).lasting(self.duration()));
            }
            FaultKind::Freeze => Fault::freeze(node),
            FaultKind::Slow => {
                let most = self.before.sim.config.liveness_timeout / 100;
                Fault::slow(node, self.rng.time(most).max(Duration::from_micros(1)))
            }
            FaultKind::Stall => self.rng.cut(Fault::stall(node, other?)),
            FaultKind::Partition => {
                let (far, is_alone) = (other?, self.rng.bool());
                let joins = |it: &usize| !is_alone && *it != far && self.rng.bool();
                let partition =
                    Fault::partition([node].into_iter().chain(targets.into_iter().filter(joins)));
                self.rng.cut(partition)
            }
        };
        let never_ends = self.space.is_endless && self.rng.one_in(3);
        Some(if never_ends { fault } else { fault.lasting(self.duration()) }.after(time))
    }

    /// Draws when a fault strikes. If that is at some traffic, it also returns the two processes involved.
    fn time(&mut self) -> (Duration, Option<[usize; 2]>) {
        let whole_run = Duration::ZERO..self.before.run.duration.max(Duration::from_nanos(1));
        let window = self.space.window.clone().unwrap_or(whole_run);
        let Some(moment) = self.moment(&window) else {
            return (self.between(window.start, window.end - Duration::from_nanos(1)), None);
        };
        // The fault comes just before the bytes are sent, between two small messages that are sent
        // together, while the bytes are on their way, or while the answer is.
        let (link, _) = self.before.sim.network.between(moment.ends[0], moment.ends[1]);
        let most =
            self.rng.pick([Duration::ZERO, link.time_for(128), link.latency, 2 * link.latency]);
        let time = moment.time + self.between(Duration::ZERO, most);
        (if window.contains(&time) { time } else { moment.time }, Some(moment.ends))
    }

    fn moment(&mut self, window: &Range<Duration>) -> Option<Moment> {
        let index_at = |moments: &[Moment], time| moments.partition_point(|it| it.time < time);
        let all = &self.before.moments;
        let moments = &all[index_at(all, window.start)..index_at(all, window.end)];
        let mut any = |traffic, since: Duration| {
            let indices = index_at(moments, since)..moments.len();
            self.rng.choice(Vec::from_iter(indices.filter(|&it| moments[it].traffic == traffic)))
        };
        let earlier = self.before.sim.faults.last();
        let start = earlier.and_then(Fault::start);
        let (data, dial) =
            (any(Traffic::Data, Duration::ZERO), any(Traffic::Dial, start.unwrap_or_default()));
        let index = match (self.rng.u8(..8), start) {
            (0, _) => return None,
            // A group is forming. After a fault, that is a recovery or an admission.
            (1, _) | (2 | 3, Some(_)) => {
                (dial? + self.rng.scale(32) as usize).saturating_sub(self.rng.scale(32) as usize)
            }
            // The ranks are reacting to the start or the end of the previous fault.
            (4 | 5, Some(start)) => {
                let lasted = earlier.and_then(Fault::duration).filter(|_| self.rng.bool());
                index_at(moments, start + lasted.unwrap_or_default()) + self.rng.scale(128) as usize
            }
            _ => data?,
        };
        moments.get(index).copied()
    }

    /// By default, a fault may pass unnoticed, end just as it is noticed, or cost a rank its place.
    fn duration(&mut self) -> Duration {
        if let Some((least, most)) = self.space.lasting.clone().map(|it| it.into_inner()) {
            let brief = least + self.rng.time(most - least);
            return if self.rng.bool() { brief } else { self.between(least, most) };
        }
        let config = &self.before.sim.config;
        let (liveness, recovery) = (config.liveness_timeout, config.recovery_timeout);
        let duration = match self.rng.u8(..8) {
            0..3 => self.rng.time(liveness / 2),
            3 | 4 => self.between(liveness / 2, liveness * 3 / 2),
            5 | 6 => self.between(liveness * 3 / 2, liveness * 3),
            _ => self.between(liveness + recovery, liveness * 3 + recovery),
        };
        duration.clamp(Duration::from_micros(1), MAX_TIMEOUT)
    }

    fn between(&mut self, least: Duration, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(least.as_nanos() as u64..=most.as_nanos() as u64))
    }
}
