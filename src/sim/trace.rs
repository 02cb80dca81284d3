//! Builds the timeline of a traced run. Nothing here has any effect on the run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use super::address::parse_address;
use super::fault::Harm;
use super::halt::{Cause, Halt};
use super::{COORDINATOR, Fault, Outcome, Sim, lane};
use crate::Error;
use crate::call::Place;
use crate::error::printable;
use crate::timeline::{
    Call, Condition, Ending, FaultSpan, Group, Mark, Membership, Milestone, Timeline,
};

/// A process, and a number that tells its calls or its groups apart.
pub(super) type Key = (usize, u64);

#[derive(Default)]
pub(super) struct Trace {
    timeline: Timeline,
    running: BTreeSet<usize>,
    /// By job: the group's number, and how many ranks are in the group now.
    groups: BTreeMap<u64, (usize, usize)>,
    /// The calls that have not ended.
    calls: BTreeMap<Key, Call>,
    /// The memberships that have not ended, by process and job.
    memberships: BTreeMap<Key, Membership>,
}

impl Trace {
    pub fn new(sim: &Sim) -> Self {
        let nodes = (!sim.is_hosted).then_some(COORDINATOR).into_iter().chain(0..sim.world_size);
        let (title, lanes) = (format!("seed {}", sim.seed), nodes.map(lane).collect());
        Self { timeline: Timeline { title, lanes, ..Timeline::default() }, ..Self::default() }
    }

    pub fn begin(&mut self, key: Key, name: String, source: Option<String>, now: Duration) {
        let (lane, ending) = (lane(key.0), Ending::Unfinished);
        let (name, source) = (name.into(), source.map(Into::into));
        self.calls
            .insert(key, Call { lane, start: now, end: now, name, source, ending, wait: None });
    }

    /// `outcome` is `None` for a call that was cut short.
    pub fn end(&mut self, key: Key, outcome: Option<Result<(), &Error>>, end: Duration) {
        let Some(call) = self.calls.remove(&key) else { return };
        let ending = match outcome {
            Some(Ok(())) => Ending::Ok,
            Some(Err(error)) => Ending::Failed(error.clone()),
            None => Ending::Unfinished,
        };
        self.timeline.calls.push(Call { end, ending, ..call });
    }

    /// Notes that a process has entered a group. A sub-group does not count.
    pub fn enter(&mut self, node: usize, place: &Place, now: Duration) {
        let Some(job) = job_of(place) else { return };
        let host = place.coordinator.as_deref().and_then(parse_address).map(|(host, _)| host);
        let next_number = self.groups.len() + 1;
        let &mut (number, ref mut present) = self.groups.entry(job).or_insert((next_number, 0));
        *present += 1;
        let group = Group { number, size: place.size, coordinator: host.map(lane) };
        let membership =
            |node, rank| Membership { lane: lane(node), start: now, end: now, group, rank };
        self.memberships.insert((node, job), membership(node, Some(place.rank)));
        // The coordinator's lane shows the latest group that the coordinator has formed, until that group is empty.
        if number == next_number && host == Some(COORDINATOR) && self.running.contains(&COORDINATOR)
        {
            self.end_memberships(all_of(COORDINATOR), now);
            self.memberships.insert((COORDINATOR, job), membership(COORDINATOR, None));
        }
    }

    pub fn leave(&mut self, node: usize, place: &Place, now: Duration) {
        if let Some(job) = job_of(place) {
            self.end_memberships((node, job)..=(node, job), now);
        }
    }

    fn end_memberships(&mut self, keys: RangeInclusive<Key>, end: Duration) {
        for ((node, job), membership) in
            Vec::from_iter(self.memberships.extract_if(keys, |_, _| true))
        {
            self.timeline.memberships.push(Membership { end, ..membership });
            if let Some((_, present)) = self.groups.get_mut(&job).filter(|_| node != COORDINATOR) {
                *present -= 1;
                if *present == 0 {
                    self.end_memberships((COORDINATOR, job)..=(COORDINATOR, job), end);
                }
            }
        }
    }

    pub fn note_start(&mut self, node: usize, now: Duration) {
        self.running.insert(node);
        self.mark(node, Milestone::Started, now);
    }

    /// Notes that a process's program has returned.
    pub fn note_return(&mut self, node: usize, error: Option<&Error>, now: Duration) {
        let failure = error.map(|error| Milestone::Failed(error.to_string()));
        self.mark(node, failure.unwrap_or(Milestone::Finished), now);
    }

    pub fn note_halt(&mut self, Halt { node, time, cause }: &Halt) {
        let milestone = match cause {
            Cause::Panic(panic) => {
                let place = panic.location.as_ref().map(|location| format!(" (at {location})"));
                Milestone::Panicked(printable(&panic.message) + &place.unwrap_or_default())
            }
            Cause::Unsupported(deed) => Milestone::Failed(format!("it {deed}")),
        };
        self.mark(*node, milestone, *time);
    }

    fn mark(&mut self, node: usize, milestone: Milestone, time: Duration) {
        self.timeline.marks.push(Mark { lane: lane(node), time, milestone });
    }

    /// Ends the calls and the memberships of a process that is gone.
    pub fn forget(&mut self, node: usize, end: Duration) {
        self.running.remove(&node);
        self.end_memberships(all_of(node), end);
        for (_, call) in self.calls.extract_if(all_of(node), |_, _| true) {
            self.timeline.calls.push(Call { end, ..call });
        }
    }

    pub fn note_fault(&mut self, fault: &Fault, start: Duration) {
        let (subject, end) = (fault.subject, fault.duration.map(|duration| start + duration));
        let (condition, nodes, end) = match fault.harm {
            Harm::Crash => (Condition::Down, vec![subject], end),
            Harm::Freeze => (Condition::Frozen, vec![subject], end),
            Harm::Slow(_) => (Condition::Slow, vec![subject], end),
            Harm::Partition(ref side) => (Condition::CutOff, side.iter().copied().collect(), end),
            Harm::Stall { to } => (Condition::BadLink, vec![subject, to], end),
            Harm::Reset { to } | Harm::Corrupt { to } => {
                (Condition::BadLink, vec![subject, to], Some(start))
            }
        };
        let lanes = nodes.into_iter().map(lane).collect();
        self.timeline.faults.push(FaultSpan {
            lanes,
            start,
            end,
            condition,
            text: fault.to_string(),
        });
        // The simulator is about to drop the process's tasks. Their destructors may fail its calls, which a
        // real crash would leave unfinished.
        if condition == Condition::Down {
            self.forget(subject, start);
        }
    }

    /// Ends whatever is still under way.
    pub fn finish<T>(
        mut self,
        outcomes: &[Outcome<T>],
        deadlock: Option<&str>,
        now: Duration,
    ) -> Timeline {
        for (rank, outcome) in outcomes.iter().enumerate() {
            self.forget(rank, now);
            if deadlock.is_some() && matches!(outcome, Outcome::Stuck) {
                self.mark(rank, Milestone::Stuck, now);
            }
        }
        self.forget(COORDINATOR, now);
        self.timeline.note.extend(deadlock);
        Timeline { duration: now, ..self.timeline }
    }
}

fn all_of(node: usize) -> RangeInclusive<Key> {
    (node, 0)..=(node, u64::MAX)
}

fn job_of(place: &Place) -> Option<u64> {
    place.welcome.as_ref().map(|welcome| welcome.job)
}
