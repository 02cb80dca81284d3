//! What a rank tells the coordinator when it seems to be part of a deadlock.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::GroupId;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Inspection {
    /// Whether the rank's program has only one thread.
    pub is_alone: bool,
    /// How many unfinished calls the rank has, in all groups.
    pub calls: usize,
    /// The exchanges by group and peer. A group is missing if its engine was running at the time.
    pub exchanges: BTreeMap<GroupId, BTreeMap<usize, Exchange>>,
}

/// The point-to-point bytes between a rank and one peer.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Exchange {
    pub sent: u64,
    pub received: u64,
    pub has_unsent: bool,
}

impl Exchange {
    pub fn are_settled(one: Self, other: Self) -> bool {
        (one.sent, one.received) == (other.received, other.sent)
            && !one.has_unsent
            && !other.has_unsent
    }
}
