//! What the ranks of a traced job tell the coordinator of their calls.
//!
//! No message names a file. A process writes a trace only to the path in its own settings.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::control::Cause;

/// A time on some clock, or a length of time, in nanoseconds.
pub(crate) type Nanos = i64;

pub(crate) fn nanos(time: Duration) -> Nanos {
    time.as_nanos() as Nanos
}

/// A part of one process's record. It can be read without any other piece, so pieces may be dropped, and
/// may arrive twice or out of order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    /// A random number that names the process.
    pub process: u64,
    pub serial: u64,
    pub seat: Seat,
    /// When the piece was made. Like all its times, this is by the process's own clock.
    pub time: Nanos,
    /// What to add to the piece's times to get the timeline's times.
    pub shift: Nanos,
    pub content: Content,
}

impl Piece {
    /// Converts one of the piece's times to the timeline's time.
    pub fn shifted(&self, time: Nanos) -> Nanos {
        time.saturating_add(self.shift)
    }

    pub fn calls(&self) -> Option<&Calls> {
        if let Content::Calls(calls) = &self.content { Some(calls) } else { None }
    }
}

/// A process's place in the group that it has entered last.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Seat {
    pub job: u64,
    pub rank: usize,
    pub size: usize,
    /// The rank in whose process the coordinator runs, if it is part of one.
    pub host: Option<usize>,
    pub entered: Nanos,
    /// The rank that the process was started with.
    pub first_rank: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Content {
    Calls(Calls),
    /// The process has entered the group by the call of this name, which began at that time.
    Entered(String, Nanos),
    /// The process has heard the group's verdict.
    Failed(Cause),
    /// The process has left, and not for another group.
    Left,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Calls {
    /// How many of the process's calls had ended before these, whether they were kept or not.
    pub earlier: u64,
    pub labels: Vec<Label>,
    pub ended: Vec<Call>,
    /// Some of the calls that were under way when the piece was made.
    pub open: Vec<Call>,
}

/// What many calls have in common.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Label {
    pub name: String,
    pub source: String,
    /// For a collective, its group's generation and size.
    pub group: Option<(u64, usize)>,
    pub error: Option<Cause>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Call {
    /// An index into the piece's labels.
    pub label: u16,
    /// A collective's number in its group.
    pub number: u64,
    pub start: Nanos,
    pub end: Nanos,
    /// For how much of that time the call's group could move no data.
    pub idle: Nanos,
}

/// A rank's pieces. The rank sends no further delivery until it has the [`Receipt`] for this one, so a
/// heartbeat never waits behind more than one. Only its last deliveries, as it leaves, go out together.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub serial: u64,
    /// The rank's host and process.
    pub sender: (u64, u32),
    /// The timeline's time, as the rank reckons it.
    pub now: Nanos,
    pub reckoning: Reckoning,
    pub pieces: Vec<Arc<Piece>>,
    pub is_leaving: bool,
}

/// What a rank knows of the timeline's time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Reckoning {
    /// It has had the time from a coordinator.
    Measured,
    /// Nothing, and its job is new, so its own clock is as good as any.
    Own,
    /// Nothing, and it has joined a running job, whose timeline must go on.
    Unknown,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Receipt {
    /// That of the delivery.
    pub serial: u64,
    /// The timeline's time, once the coordinator knows it.
    pub now: Option<Nanos>,
    /// Set for the rank that keeps a copy of all ranks' pieces, in case the coordinator's process ends.
    pub copies: Option<Vec<Arc<Piece>>>,
}
