//! The messages between a rank and the coordinator. Ranks are in the world's numbering.

mod cause;
mod cores;
mod hosts;
mod inspection;
mod membership;
mod report;
mod resumption;
mod succession;

use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::status::Status;
use super::trace::{Delivery, Receipt};
pub(crate) use cause::Cause;
pub(crate) use cores::Cores;
pub(crate) use hosts::Hosts;
pub(crate) use inspection::{Exchange, Inspection};
pub(crate) use membership::{Application, Contact, Contacts, Founding, Steering, Welcome};
pub(crate) use report::{
    Attention, AwaitedMessage, Departure, LastCall, LostLink, MAX_AWAITED, MessageBytes,
    MessageWait, Need, Report, Stall, Symptom, Usage,
};
pub(crate) use resumption::{Resumption, Sequenced};
pub use succession::Origin;
pub(crate) use succession::{
    Lineage, Monitored, Move, Origins, Past, Proposal, deputies, takeover_delay,
};

/// The longest control message. The contacts of the largest group, with the longest names, fit.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 20;

/// The longest first message of a connection, whose sender may be anyone.
pub(crate) const MAX_FIRST_MESSAGE_BYTES: usize = 4096;

/// Names a group within a job. Each member computes a sub-group's id for itself, and all get the same id.
pub(crate) type GroupId = u64;
pub(crate) const WORLD: GroupId = 0;

/// Up to this size, each member of a group names all the others, and hears of every departure.
pub(crate) const SMALL_GROUP: usize = 16;

/// The time between a rank's heartbeats. It grows with the group, so that the coordinator gets 20,000 a
/// second at most, as far as the liveness timeout allows.
pub(crate) fn heartbeat_period(size: usize, liveness_timeout: Duration) -> Duration {
    let shared_out = Duration::from_micros(50 * size as u64);
    shared_out.max(Duration::from_millis(250)).min(liveness_timeout / 5)
}

#[derive(Clone, Debug, Serialize, Deserialize)]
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
        last_call: Option<LastCall>,
        usage: Usage,
    },
    /// We are in a new sub-group. `next` are the members that follow us in its ring, up to [`SMALL_GROUP`].
    Open {
        group: GroupId,
        next: Vec<usize>,
        /// Whether a timeout, a mismatch or an abort in this sub-group leaves the job's other groups usable.
        fails_alone: bool,
    },
    /// Something is wrong, but only the coordinator can tell whose fault it is.
    Symptom(Symptom),
    /// A group has failed, and we know the cause. Usually the fault is our own.
    Fail(GroupId, Cause),
    /// Our last report for a group. With `wait`, answer [`ToRank::Closed`] once all have left it.
    Leave {
        report: Report,
        wait: bool,
    },
    /// We have left every group. The coordinator acknowledges by closing the connection.
    Goodbye,
    /// Our call timeout in one group, in place of the call timeout in our application.
    CallTimeout(GroupId, Duration),
    /// We have closed this group, and stay in it only for sends and receives that are not matched.
    Closing {
        group: GroupId,
        departure: Departure,
    },
    LinkLost(LostLink),
    /// Asks for one rank's contact, or with `None` for every rank's contact.
    LookUp(Option<usize>),
    /// Tell us when `peer` leaves this large group. It may be [`MessageWait::ANY_RANK`].
    Watch {
        group: GroupId,
        peer: usize,
    },
    /// The heartbeat of a rank that has applied, and has not been welcomed yet.
    Waiting,
    /// Answers the [`Proposal`] with this serial number.
    Accept(u64),
    /// A deputy's coordinator sends this in place of joining, to say where the group now is.
    Moved(Move),
    /// A deputy's coordinator sends this when its last group has ended.
    Ended {
        address: String,
        error: Option<Cause>,
    },
    Inspection(Inspection),
    /// We are about to accept another coordinator's proposal, so our goodbye or death will prove nothing.
    Detach,
    /// The first message on each of a rank's connections.
    Resume(Resumption),
    /// Answers [`ToRank::Inherit`] with the address of the coordinator that we have started, or declines.
    Inherited {
        offer: u32,
        address: Option<String>,
    },
    /// Sent in place of joining, to the coordinator that a running job has been handed over to.
    Attach {
        job: u64,
        rank: usize,
    },
    /// Sent only in a traced job.
    Trace(Delivery),
}

impl ToCoordinator {
    /// Whether this is a message from a member to its job. Both ends count these messages, so that after a
    /// handover the rank can repeat exactly the messages that the old coordinator has not handled.
    pub fn is_counted(&self) -> bool {
        use ToCoordinator::{Accept, GiveUp, Inherited, Waiting};
        !matches!(self, GiveUp | Waiting | Accept(_) | Inherited { .. })
    }
}

/// Where a running job's coordinator is after a handover.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Relocation {
    pub address: String,
    /// The rank in whose process the coordinator now runs.
    pub host: (usize, Contact),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ToRank {
    /// Shows that the coordinator is alive, and says how many ranks wait for admission.
    Heartbeat {
        newcomers: usize,
        /// How many of the rank's [counted](ToCoordinator::is_counted) messages the job has handled.
        handled: u64,
    },
    Refused(Cause),
    /// Ranks on other hosts may join, so apply again with a listener on this address.
    ListenOn(IpAddr),
    Welcome(Box<Welcome>),
    Status(Status),
    /// A text for the rank's log.
    Warning(String),
    /// A rank is waiting for bytes. If they were sent long ago, their link is lost.
    Awaited {
        waiter: usize,
        stall: Stall,
    },
    /// Asks for a heartbeat now.
    Probe(u64),
    /// A member has left. This goes to the members that watch it, or to all members if it has finished
    /// the fewest calls.
    Left {
        group: GroupId,
        departure: Departure,
    },
    /// The rank's wait for the other members to leave is over. There is an error if the members had not
    /// made the same number of calls.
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
    /// Answers a [`ToCoordinator::LookUp`].
    Contacts(Contacts),
    Propose(Proposal),
    /// The group's coordinator is now at this address.
    Redirect(String),
    /// Asks for an [`Inspection`], followed by a heartbeat that repeats this number.
    Inspect(u64),
    /// Describes a circle of waits that the rank is in.
    Deadlock(String),
    /// The verdict on a sub-group that fails alone.
    SubGroupFailed(GroupId, Cause),
    /// Asks the rank to start a coordinator that carries on from the encoded `snapshot`. `offer` numbers
    /// these requests.
    Inherit {
        offer: u32,
        #[serde(with = "serde_bytes")]
        snapshot: Vec<u8>,
    },
    /// The job has been handed over. `handled` is as in a heartbeat.
    Relocate {
        to: Box<Relocation>,
        handled: u64,
    },
    /// Answers a [`ToCoordinator::Trace`].
    Trace(Receipt),
}
