//! What the coordinator's logic asks of its actor.

use std::time::Duration;

use crate::net::probe::Target;
use crate::protocol::control::{Lineage, ToRank};
use crate::protocol::event::Event;

/// Numbers the coordinator's connections.
pub(super) type ConnectionId = u64;

/// The largest group that is reviewed after every message. A review looks at every rank, so a larger
/// group is reviewed only at each tick.
pub(super) const PROMPT_SIZE: usize = 256;

pub(crate) enum Output {
    Send(ConnectionId, ToRank),
    /// Close the connection once what was sent is written.
    HangUp(ConnectionId),
    Event(Event),
    /// After a handover, this connection is that of a member, which listens at `listener`.
    Attached {
        connection: ConnectionId,
        listener: String,
        group_size: usize,
    },
    /// Find out whether a rank of the predecessor still listens.
    Probe {
        rank: usize,
        target: Target,
        limit: Duration,
    },
    /// Announce that newcomers should come to this deputy's coordinator. It names the last group formed here.
    Announce(Option<Lineage>),
}
