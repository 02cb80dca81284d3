//! Tracks what each process is doing, for the cues of faults and the detection of deadlocks.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::trace::Trace;
use super::{Fault, Sim};
use crate::Error;
use crate::call::{Request, Site};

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
    pub fn place(&self) -> Option<String> {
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
    open: BTreeMap<Ticket, Activity>,
    serial: u64,
    /// Only a traced run keeps what the processes have done.
    pub trace: Option<Trace>,
}

impl Tracker {
    pub fn new(sim: &Sim) -> Self {
        Self {
            last_change: Duration::ZERO,
            faults: Vec::new(),
            calls: vec![0; sim.world_size],
            open: BTreeMap::new(),
            serial: 0,
            trace: sim.is_traced.then(|| Trace::new(sim)),
        }
    }

    pub fn next_ticket(&mut self, rank: usize) -> Ticket {
        self.serial += 1;
        (rank, self.serial)
    }

    pub fn begin(&mut self, rank: usize, activity: Activity, now: Duration) -> Ticket {
        let ticket = self.next_ticket(rank);
        if let Some(trace) = &mut self.trace {
            trace.begin(ticket, activity.to_string(), activity.place(), now);
        }
        self.open.insert(ticket, activity);
        self.last_change = now;
        ticket
    }

    /// `outcome` is `None` for an activity that was cut short.
    pub fn end(&mut self, ticket: Ticket, outcome: Option<Result<(), &Error>>, now: Duration) {
        if self.open.remove(&ticket).is_some() {
            self.last_change = now;
            self.trace.iter_mut().for_each(|trace| trace.end(ticket, outcome, now));
        }
    }

    /// Ends the activities of a process that is gone.
    pub fn forget(&mut self, node: usize, now: Duration) {
        let tickets: Vec<Ticket> = self.of(node).map(|(&ticket, _)| ticket).collect();
        tickets.into_iter().for_each(|ticket| self.end(ticket, None, now));
        self.trace.iter_mut().for_each(|trace| trace.forget(node, now));
    }

    pub fn note_fault(&mut self, fault: &Fault, begins: bool, now: Duration) {
        self.last_change = now;
        if begins {
            self.faults.push((now, fault.to_string()));
            self.trace.iter_mut().for_each(|trace| trace.note_fault(fault, now));
        }
    }

    fn of(&self, rank: usize) -> impl Iterator<Item = (&Ticket, &Activity)> {
        self.open.range((rank, 0)..=(rank, u64::MAX))
    }

    pub fn is_in_call(&self, rank: usize) -> bool {
        self.of(rank).any(|(_, activity)| !matches!(activity, Activity::Forming(_)))
    }

    pub fn describe_wait(&self, rank: usize) -> String {
        match self.of(rank).map(|(_, activity)| (activity, activity.place())).next() {
            Some((activity, Some(place))) => format!("rank {rank} waits in {activity} at {place}"),
            Some((activity, None)) => format!("rank {rank} waits in {activity}"),
            None => format!("rank {rank} is in no call"),
        }
    }
}
