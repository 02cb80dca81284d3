//! The messages between a rank and the coordinator. Ranks are in the world's numbering.

mod cause;
mod cores;
mod membership;
mod report;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::wire::WireStatus;
pub(crate) use cause::Cause;
pub(crate) use cores::Cores;
pub use membership::Origin;
pub(crate) use membership::{Application, Contact, Lineage, Past, Steering, Welcome};
pub(crate) use report::{Departure, MessageBytes, MessageWait, Report, Stall, Symptom, link_lost};

/// The longest control message. The roster of the largest group, with the longest names, fits.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The longest first message of a connection, whose sender may be anyone.
pub(crate) const MAX_FIRST_MESSAGE_BYTES: usize = 4096;

/// Names a group within a job. Members derive a sub-group's from the call that made it.
pub(crate) type GroupId = u64;
pub(crate) const WORLD: GroupId = 0;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToCoordinator {
    Join(Box<Application>),
    /// Asks how the group is doing, in place of joining it.
    Status,
    /// The join timeout has passed. The answer says who is missing.
    GiveUp,
    /// Sent regularly, and at once in answer to [`ToRank::Probe`], whose number it repeats.
    Heartbeat {
        probe: u64,
        reports: Vec<Report>,
        stalls: Vec<Stall>,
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
    /// Replaces the one in our application.
    CallTimeout(Duration),
    /// We have closed this group, and stay in it only for sends and receives that are not matched.
    Closing {
        group: GroupId,
        departure: Departure,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToRank {
    /// Shows that the coordinator is alive, and says how many ranks wait for admission.
    Heartbeat {
        newcomers: usize,
    },
    Refused(Cause),
    /// Ranks on other hosts may join, so apply again with a listener on this address.
    ListenOn(IpAddr),
    Welcome(Welcome),
    Status(WireStatus),
    /// For the log.
    Warning(String),
    /// A rank is waiting for bytes. If they were sent long ago, their link is lost.
    Awaited {
        waiter: usize,
        stall: Stall,
    },
    /// Asks for a heartbeat now.
    Probe(u64),
    Left {
        group: GroupId,
        departures: Arc<[Departure]>,
    },
    /// Our wait for the others to leave the group is over; with an error if they had not made the same number of calls.
    Closed {
        group: GroupId,
        error: Option<Cause>,
    },
    /// The verdict. It ends every group of the job.
    Failed(Cause),
    /// Passes on a [`ToCoordinator::Closing`].
    Closing {
        group: GroupId,
        departure: Departure,
    },
}
