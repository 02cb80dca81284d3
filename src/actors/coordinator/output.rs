//! What the coordinator's logic asks of its actor.

use std::time::Duration;

use crate::net::probe::Target;
use crate::protocol::control::{Lineage, ToRank};
use crate::protocol::event::Event;

/// Numbers the coordinator's connections.
pub(super) type ConnectionId = u64;

/// In a larger group, what takes a look at every rank is done at each tick, and not for each message.
pub(super) const PROMPT_SIZE: usize = 256;

pub(crate) enum Output {
    Send(ConnectionId, ToRank),
    /// Close the connection once what was sent is written.
    HangUp(ConnectionId),
    Event(Event),
    /// Find out whether a rank of the predecessor still listens.
    Probe {
        rank: usize,
        target: Target,
        limit: Duration,
    },
    /// A deputy's coordinator is the one that newcomers should find, and has formed this group last.
    Announce(Option<Lineage>),
}
