//! What the coordinator's logic asks of its actor.

use crate::protocol::control::ToRank;
use crate::protocol::event::Event;

/// Numbers the coordinator's connections.
pub(super) type ConnectionId = u64;

pub(crate) enum Output {
    Send(ConnectionId, ToRank),
    /// Close the connection once what was sent is written.
    HangUp(ConnectionId),
    Event(Event),
}
