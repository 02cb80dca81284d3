//! What a rank tells the coordinator of its calls and links.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::GroupId;
use crate::error::{Error, ErrorKind, printable};
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::Signature;

/// The most sends and receives that a report shows.
pub(crate) const MAX_AWAITED: usize = 16;

/// How far a rank has come in one group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Report {
    pub group: GroupId,
    pub started: u64,
    pub finished: u64,
    /// Whether the rank has tried a call that a departed member never made.
    pub overran: bool,
    /// The rank's latest calls, ending with number `started - 1`. These are all the calls on which the
    /// rank does not yet know that the members agree. Each call has an index into `sites`.
    pub unconfirmed: Vec<(Signature, u32)>,
    /// Source lines, as `file:line`.
    pub sites: Vec<String>,
    /// The ranks without which the oldest unfinished collective cannot finish.
    pub need: Need,
    /// How the program waits for its collectives.
    pub attention: Attention,
    /// The sends and receives that the program waits for. Those that it has only posted are left out.
    pub awaited: Vec<AwaitedMessage>,
    /// Whether the rank has unfinished sends or receives, awaited or not.
    pub has_messages: bool,
    /// A number that changes whenever the rank's collectives move bytes.
    pub progress: u64,
    /// A number that changes whenever any call moves bytes or succeeds.
    pub activity: u64,
    /// Whether the engine has done all that it can, and sleeps until a link is ready.
    pub is_parked: bool,
    /// This is empty except in the report with which the rank leaves.
    pub message_bytes: MessageBytes,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) enum Need {
    /// That depends on the algorithm.
    #[default]
    Unknown,
    Everyone,
    Rank(usize),
}

/// How the program waits for a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Attention {
    #[default]
    Background,
    /// A thread or task waits for it, but the rank has made other calls during such a wait.
    Overtaken,
    /// The program has closed the group, and `close` waits for the call.
    Closing,
    /// A task awaits it, or a thread that may give up.
    Awaited,
    /// A thread can do nothing else until it ends.
    Blocked,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AwaitedMessage {
    pub wait: MessageWait,
    /// The source line of the call.
    pub site: String,
    /// The sender and tag of a message that has arrived, and would match this receive except for its tag.
    pub unreceived: Option<(usize, u64)>,
    pub attention: Attention,
}

/// How a rank has spent its time in calls since it entered the job, in all its groups together.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Usage {
    /// As in [`Stats::waited`](crate::Stats::waited).
    pub waited: Duration,
    /// The rest of the time that its collectives have taken.
    pub moved: Duration,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        Self { waited: self.waited + other.waited, moved: self.moved + other.moved }
    }
}

/// The call that a rank made last, in any group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastCall {
    /// Tells this call from an earlier call with the same text.
    pub serial: u64,
    pub text: String,
}

/// The point-to-point bytes that a leaving rank has sent to each peer. If a peer has received fewer bytes
/// when the link ends, the link has lost the rest, and the leaving rank is not to blame.
pub(crate) type MessageBytes = Vec<(usize, u64)>;

impl Report {
    /// The unconfirmed calls, with their numbers and source lines.
    pub fn calls(&self) -> impl Iterator<Item = (u64, Signature, &str)> {
        let numbers = (0..self.started).rev();
        numbers.zip(self.unconfirmed.iter().rev()).map(|(number, &(signature, site))| {
            (number, signature, self.sites.get(site as usize).map_or("?", String::as_str))
        })
    }

    /// The oldest unfinished collective, and its source line.
    pub fn present_call(&self) -> Option<(Signature, &str)> {
        self.calls().find(|call| call.0 == self.finished).map(|(_, call, site)| (call, site))
    }
}

/// An unfinished send or receive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MessageWait {
    /// Tells one wait from the next.
    pub serial: u64,
    pub peer: usize,
    pub tag: u64,
    pub is_send: bool,
}

impl MessageWait {
    /// The peer of a receive from any rank, until a message has matched it.
    pub const ANY_RANK: usize = usize::MAX;
    /// The tag of a receive with any tag. It only serves for display, so programs may use this tag too.
    pub const ANY_TAG: u64 = u64::MAX;
}

/// As in `send to rank 2 with tag 7`.
impl fmt::Display for MessageWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let call = if self.is_send { "send to" } else { "receive from" };
        match self.peer {
            Self::ANY_RANK => write!(f, "{call} any rank")?,
            peer => write!(f, "{call} rank {peer}")?,
        }
        match self.tag {
            Self::ANY_TAG if !self.is_send => f.write_str(" with any tag"),
            tag => write!(f, " with tag {tag}"),
        }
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

/// A link between two live ranks is known to be lost.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct LostLink {
    pub ends: [usize; 2],
    pub reason: String,
}

/// A rank is asleep until more bytes come from `sender`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Stall {
    pub group: GroupId,
    pub class: TrafficClass,
    pub sender: usize,
    /// How many bytes the rank has received on this link.
    pub received: u64,
    /// The time of the report, by the waiting rank's clock.
    pub at: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Departure {
    pub rank: usize,
    /// The rank's host and process.
    pub who: String,
    /// How many collectives the rank has finished. The other members can finish as many, and no more.
    pub finished: u64,
    pub message_bytes: MessageBytes,
}

impl Departure {
    pub fn error(&self) -> Error {
        let Self { rank, finished, ref who, .. } = *self;
        let calls = if finished == 1 { "call" } else { "calls" };
        let text = format!("rank {rank} ({who}) left the group after {finished} {calls}");
        Error::blaming(ErrorKind::RankLeft, [rank], printable(&text))
    }
}
