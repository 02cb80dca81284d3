//! Records what each rank is doing. A traced run also keeps everything that each rank has done.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde_json::json;

use super::Fault;
use crate::Error;
use crate::call::{Request, Site};

/// One entry of Chrome's trace format.
pub(super) type TraceEvent = serde_json::Value;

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

pub(super) struct Timeline {
    /// When an activity or a fault last began or ended.
    pub last_change: Duration,
    pub faults: Vec<(Duration, String)>,
    /// How many calls each rank has made.
    pub calls: Vec<u64>,
    open: BTreeMap<Ticket, (Activity, Duration)>,
    serial: u64,
    trace: Option<Vec<TraceEvent>>,
}

fn micros(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1000.0
}

impl Timeline {
    pub fn new(world_size: usize, is_traced: bool) -> Self {
        let name = |rank| json!({"ph": "M", "name": "thread_name", "pid": 0, "tid": rank, "args": {"name": format!("rank {rank}")}});
        Self {
            last_change: Duration::ZERO,
            faults: Vec::new(),
            calls: vec![0; world_size],
            open: BTreeMap::new(),
            serial: 0,
            trace: is_traced.then(|| (0..world_size).map(name).collect()),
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
        if let Some(trace) = &mut self.trace {
            let outcome = outcome.map_or("unfinished".to_owned(), |outcome| {
                outcome.map_or_else(Error::to_string, |()| "ok".to_owned())
            });
            trace.push(json!({
                "ph": "X", "name": activity.to_string(), "pid": 0, "tid": ticket.0,
                "ts": micros(start), "dur": micros(now - start),
                "args": {"outcome": outcome, "source": activity.place()},
            }));
        }
    }

    /// Ends a crashed rank's activities.
    pub fn forget(&mut self, rank: usize) {
        let tickets: Vec<Ticket> = self.of(rank).map(|(&ticket, _)| ticket).collect();
        tickets.into_iter().for_each(|ticket| self.end(ticket, None, self.last_change));
    }

    pub fn note_fault(&mut self, fault: &Fault, begins: bool, now: Duration) {
        self.last_change = now;
        self.faults.extend(begins.then(|| (now, fault.to_string())));
        if let Some(trace) = &mut self.trace {
            let name = if begins { fault.to_string() } else { format!("over: {fault}") };
            trace.push(
                json!({"ph": "i", "s": "g", "name": name, "pid": 0, "tid": 0, "ts": micros(now)}),
            );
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

    pub fn take_trace(&mut self, now: Duration) -> Vec<TraceEvent> {
        while let Some(&ticket) = self.open.keys().next() {
            self.end(ticket, None, now);
        }
        self.trace.take().unwrap_or_default()
    }
}
