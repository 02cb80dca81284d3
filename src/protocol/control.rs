//! The messages between a rank and the coordinator. Ranks are in the world's numbering.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::signature::Signature;
use crate::config::Algorithm;
use crate::error::{Error, ErrorKind, printable};

/// The longest control message. The roster of the largest group, with the longest names, fits.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// Names a group within a job. Members derive a sub-group's from the call that made it.
pub(crate) type GroupId = u64;
pub(crate) const WORLD: GroupId = 0;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    Join(Application),
    /// The join timeout has passed. The answer says who is missing.
    GiveUp,
    /// Sent regularly, and at once in answer to [`ToRank::Probe`], whose number it repeats.
    Heartbeat {
        probe: u64,
        reports: Vec<Report>,
    },
    /// We are in a new sub-group, with these members in its order.
    Open {
        group: GroupId,
        members: Arc<[usize]>,
    },
    /// Something is wrong, but only the coordinator can tell whose fault it is.
    Symptom(Symptom),
    /// This is our own fault, or we know whose.
    Fail(Cause),
    /// Our last report for a group. With `wait`, answer [`ToRank::Closed`] once all have left it.
    Leave {
        report: Report,
        wait: bool,
    },
    /// We have left every group. The coordinator acknowledges by closing the connection.
    Goodbye,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToRank {
    /// Only shows that the coordinator is alive.
    Heartbeat,
    Refused(Cause),
    Welcome {
        rank: usize,
        job: u64,
        roster: Arc<[Contact]>,
    },
    /// Asks for a heartbeat now.
    Probe(u64),
    Left {
        group: GroupId,
        departures: Arc<[Departure]>,
    },
    /// All have left the group; with an error if they had not made the same number of calls.
    Closed {
        group: GroupId,
        error: Option<Cause>,
    },
    /// The verdict. It ends every group of the job.
    Failed(Cause),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    pub contact: Contact,
    pub steering: Steering,
    pub liveness_timeout: Duration,
    pub call_timeout: Duration,
}

/// The settings that choose algorithms, and so must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Steering {
    pub algorithm: Algorithm,
    pub reproducible: bool,
}

impl fmt::Display for Steering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "algorithm {:?} and reproducible {}", self.algorithm, self.reproducible)
    }
}

/// Who a rank is and how to reach it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub host: String,
    /// Equal for ranks that can share memory. Host names alone are not unique.
    pub host_id: u64,
    pub process: u32,
    /// Where ranks on any host reach it.
    pub address: String,
    /// Where ranks on its own host reach it through memory, if they can.
    pub nearby_address: Option<String>,
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, process {}", printable(&self.host), self.process)
    }
}

/// How far a rank has come in one group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub group: GroupId,
    pub started: u64,
    pub finished: u64,
    /// It tried a call that a member who has left never made.
    pub overran: bool,
    /// Its latest calls, ending with number `started - 1`: all that it does not know the other
    /// members to have made alike. Each has an index into `sites`.
    pub unconfirmed: Vec<(Signature, u32)>,
    /// Source lines, as `file:line`.
    pub sites: Vec<String>,
    pub message_wait: Option<MessageWait>,
}

impl Report {
    /// The unconfirmed calls, with their numbers and source lines.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Signature, &str)> {
        let numbers = (0..self.started).rev();
        numbers.zip(self.unconfirmed.iter().rev()).map(|(number, &(signature, site))| {
            (number, signature, self.sites.get(site as usize).map_or("?", String::as_str))
        })
    }
}

/// A rank's oldest unfinished send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MessageWait {
    /// Tells one wait from the next.
    pub serial: u64,
    pub peer: usize,
    pub tag: u64,
    pub is_send: bool,
}

/// As in `send to rank 2 with tag 7`.
impl fmt::Display for MessageWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = if self.is_send { "send to" } else { "receive from" };
        write!(f, "{call} rank {} with tag {}", self.peer, self.tag)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Symptom {
    pub group: GroupId,
    pub peer: usize,
    /// The collective that needed the link, if it was not a send or receive.
    pub call: Option<u64>,
    /// The link broke, would not open, or brought a frame other than the one expected.
    pub reason: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub rank: usize,
    /// The calls that it finished. The others can finish as many, and no more.
    pub finished: u64,
}

impl Departure {
    pub fn error(self, contact: &Contact) -> Error {
        let Self { rank, finished } = self;
        let calls = if finished == 1 { "call" } else { "calls" };
        let text = format!("rank {rank} ({contact}) left the group after {finished} {calls}");
        Error::blaming(ErrorKind::RankLeft, [rank], text)
    }
}

/// An [`Error`] on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    #[serde(with = "Kind")]
    kind: ErrorKind,
    ranks: Vec<usize>,
    text: String,
}

/// Keeps serde out of the public type, whose encoding would otherwise be a promise.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum Kind {
    Config,
    InvalidInput,
    Join,
    RankLost,
    RankLeft,
    LinkLost,
    CoordinatorLost,
    Aborted,
    Mismatch,
    Timeout,
    Unsupported,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), ranks: error.ranks().to_vec(), text: error.to_string() }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::blaming(cause.kind, cause.ranks, printable(&cause.text))
    }
}
