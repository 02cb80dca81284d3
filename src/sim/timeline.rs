//! Tracks what each process is doing. A traced run also keeps a timeline of all that they have done.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::address::parse_address;
use super::fault::Harm;
use super::{COORDINATOR, Fault, Outcome, Sim};
use crate::Error;
use crate::call::{Place, Request, Site};
use crate::timeline::{
    Call, Ending, FaultKind, FaultSpan, Group, Lane, Mark, Membership, Milestone, Timeline,
};

pub(super) enum Activity {
    Call(Request, Site),
    Split(Site),
    Close,
    /// Joining or recovering, which end by a timeout of their own.
    Forming(&'static str),
}

impl fmt::Display for Activity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Call(Request::Collective(signature), _) => write!(f, "{signature}"),
            Self::Call(Request::Refused { kind, .. }, _) => write!(f, "{kind}"),
            Self::Call(Request::Send(it), _) => {
                write!(f, "send to rank {} with tag {}", it.peer, it.tag)
            }
            Self::Call(Request::Receive(it), _) => write!(f, "{it}"),
            Self::Split(_) => f.write_str("split"),
            Self::Close => f.write_str("close"),
            Self::Forming(name) => f.write_str(name),
        }
    }
}

impl Activity {
    fn place(&self) -> Option<String> {
        let (Self::Call(_, site) | Self::Split(site)) = self else { return None };
        Some(site.to_string())
    }
}

/// A rank, and the serial number of one of its activities.
pub(super) type Ticket = (usize, u64);

pub(super) struct Tracker {
    /// When an activity or a fault last began or ended.
    pub last_change: Duration,
    pub faults: Vec<(Duration, String)>,
    /// How many calls each rank has made.
    pub calls: Vec<u64>,
    open: BTreeMap<Ticket, (Activity, Duration)>,
    serial: u64,
    trace: Option<Trace>,
}

/// The state that only a traced run has.
#[derive(Default)]
struct Trace {
    timeline: Timeline,
    running: BTreeSet<usize>,
    /// The number of each group, by its job.
    groups: BTreeMap<u64, usize>,
    /// The memberships that have not ended, by process and job.
    memberships: BTreeMap<(usize, u64), Membership>,
}

fn lane(node: usize) -> Lane {
    if node == COORDINATOR { Lane::Coordinator } else { Lane::Rank(node) }
}

impl Tracker {
    pub fn new(sim: &Sim) -> Self {
        let trace = sim.is_traced.then(|| {
            let nodes =
                (!sim.is_hosted).then_some(COORDINATOR).into_iter().chain(0..sim.world_size);
            let (title, lanes) = (format!("seed {}", sim.seed), nodes.map(lane).collect());
            Trace { timeline: Timeline { title, lanes, ..Timeline::default() }, ..Trace::default() }
        });
        Self {
            last_change: Duration::ZERO,
            faults: Vec::new(),
            calls: vec![0; sim.world_size],
            open: BTreeMap::new(),
            serial: 0,
            trace,
        }
    }

    pub fn begin(&mut self, rank: usize, activity: Activity, now: Duration) -> Ticket {
        (self.serial, self.last_change) = (self.serial + 1, now);
        self.open.insert((rank, self.serial), (activity, now));
        (rank, self.serial)
    }

    /// `outcome` is `None` for an activity that was cut short.
    pub fn end(&mut self, ticket: Ticket, outcome: Option<Result<(), &Error>>, now: Duration) {
        let Some((activity, start)) = self.open.remove(&ticket) else { return };
        self.last_change = now;
        let Some(trace) = &mut self.trace else { return };
        let ending = match outcome {
            Some(Ok(())) => Ending::Ok,
            Some(Err(error)) => Ending::Failed(error.clone()),
            None => Ending::Unfinished,
        };
        let (name, source) = (activity.to_string(), activity.place());
        trace.timeline.calls.push(Call {
            lane: lane(ticket.0),
            start,
            end: now,
            name,
            source,
            ending,
        });
    }

    /// Notes that a process has entered a group. Only the whole groups count, and not their sub-groups.
    pub fn enter(&mut self, node: usize, place: &Place, now: Duration) {
        let (Some(trace), Some(welcome)) = (&mut self.trace, &place.welcome) else { return };
        let host = place.coordinator.as_deref().and_then(parse_address).map(|(host, _)| host);
        let next_number = trace.groups.len() + 1;
        let number = *trace.groups.entry(welcome.job).or_insert(next_number);
        let group = Group { number, size: place.size, coordinator: host.map(lane) };
        let membership =
            |node, rank| Membership { lane: lane(node), start: now, end: now, group, rank };
        trace.memberships.insert((node, welcome.job), membership(node, Some(place.rank)));
        // The coordinator's lane shows the latest group that the coordinator has formed.
        if number == next_number
            && host == Some(COORDINATOR)
            && trace.running.contains(&COORDINATOR)
        {
            trace.leave(COORDINATOR, 0..=u64::MAX, now);
            trace.memberships.insert((COORDINATOR, welcome.job), membership(COORDINATOR, None));
        }
    }

    pub fn leave(&mut self, node: usize, job: u64, now: Duration) {
        self.trace.iter_mut().for_each(|trace| trace.leave(node, job..=job, now));
    }

    pub fn note_start(&mut self, node: usize, now: Duration) {
        self.trace.iter_mut().for_each(|trace| _ = trace.running.insert(node));
        self.mark(node, now, || Milestone::Started);
    }

    /// Notes that a process's program has returned.
    pub fn note_exit(&mut self, node: usize, error: Option<&Error>, now: Duration) {
        self.mark(node, now, || {
            error.map_or(Milestone::Finished, |it| Milestone::Failed(it.to_string()))
        });
    }

    fn mark(&mut self, node: usize, time: Duration, milestone: impl FnOnce() -> Milestone) {
        if let Some(trace) = &mut self.trace {
            trace.timeline.marks.push(Mark { lane: lane(node), time, milestone: milestone() });
        }
    }

    /// Ends the activities and the memberships of a process that is gone.
    pub fn forget(&mut self, node: usize, now: Duration) {
        let tickets: Vec<Ticket> = self.of(node).map(|(&ticket, _)| ticket).collect();
        tickets.into_iter().for_each(|ticket| self.end(ticket, None, now));
        if let Some(trace) = &mut self.trace {
            trace.running.remove(&node);
            trace.leave(node, 0..=u64::MAX, now);
        }
    }

    pub fn note_fault(&mut self, fault: &Fault, begins: bool, now: Duration) {
        self.last_change = now;
        self.faults.extend(begins.then(|| (now, fault.to_string())));
        if let Some(trace) = self.trace.as_mut().filter(|_| begins) {
            trace.timeline.faults.push(span_of(fault, now));
        }
    }

    fn of(&self, rank: usize) -> impl Iterator<Item = (&Ticket, &(Activity, Duration))> {
        self.open.range((rank, 0)..=(rank, u64::MAX))
    }

    pub fn is_in_call(&self, rank: usize) -> bool {
        self.of(rank).any(|(_, (activity, _))| !matches!(activity, Activity::Forming(_)))
    }

    pub fn describe_wait(&self, rank: usize) -> String {
        match self.of(rank).map(|(_, (activity, _))| (activity, activity.place())).next() {
            Some((activity, Some(place))) => format!("rank {rank} waits in {activity} at {place}"),
            Some((activity, None)) => format!("rank {rank} waits in {activity}"),
            None => format!("rank {rank} is in no call"),
        }
    }

    /// Ends whatever is still under way, and returns the timeline of a traced run.
    pub fn finish<T>(
        &mut self,
        outcomes: &[Outcome<T>],
        deadlock: Option<&str>,
        now: Duration,
    ) -> Option<Timeline> {
        self.trace.as_ref()?;
        for (rank, outcome) in outcomes.iter().enumerate() {
            self.forget(rank, now);
            if matches!(outcome, Outcome::Stuck) {
                self.mark(rank, now, || Milestone::Stuck);
            }
        }
        self.forget(COORDINATOR, now);
        let note = deadlock.unwrap_or_default().to_owned();
        self.trace.take().map(|trace| Timeline { duration: now, note, ..trace.timeline })
    }
}

impl Trace {
    fn leave(&mut self, node: usize, jobs: RangeInclusive<u64>, end: Duration) {
        let keys = (node, *jobs.start())..=(node, *jobs.end());
        for (_, membership) in self.memberships.extract_if(keys, |_, _| true) {
            self.timeline.memberships.push(Membership { end, ..membership });
        }
    }
}

fn span_of(fault: &Fault, start: Duration) -> FaultSpan {
    let (subject, end) = (fault.subject, fault.duration.map(|duration| start + duration));
    let (kind, nodes, end) = match fault.harm {
        Harm::Crash => (FaultKind::Down, vec![subject], end),
        Harm::Freeze => (FaultKind::Frozen, vec![subject], end),
        Harm::Slow(_) => (FaultKind::Slow, vec![subject], end),
        Harm::Partition(ref side) => (FaultKind::CutOff, side.iter().copied().collect(), end),
        Harm::Stall { to } => (FaultKind::BadLink, vec![subject, to], end),
        Harm::Reset { to } | Harm::Corrupt { to } => {
            (FaultKind::BadLink, vec![subject, to], Some(start))
        }
    };
    FaultSpan {
        lanes: nodes.into_iter().map(lane).collect(),
        start,
        end,
        kind,
        text: fault.to_string(),
    }
}
