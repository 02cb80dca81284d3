//! What ranks and coordinators tell each other when one group takes over from another.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::protocol::runs::Runs;

/// The most ranks that stand ready to start a coordinator.
const MAX_DEPUTIES: usize = 16;

/// The ranks that can start a new coordinator, in the order in which they are asked. They are the lowest
/// ranks, and in a large group also some ranks from all over it, which seldom fail together with the
/// lowest.
pub(crate) fn deputies(size: usize) -> impl Iterator<Item = usize> {
    let lowest = if size <= MAX_DEPUTIES { size } else { MAX_DEPUTIES / 2 };
    (0..lowest).chain((lowest..size).step_by((size - lowest).div_ceil(MAX_DEPUTIES / 2).max(1)))
}

/// How long a rank waits, once it has lost its coordinator, before it turns to a deputy. It gives a
/// coordinator that is being restarted the time to come back.
pub(crate) fn takeover_delay(liveness_timeout: Duration) -> Duration {
    liveness_timeout / 2
}

/// A rank's place in the group that it comes from. A new coordinator knows nothing else of that group.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Past {
    pub job: u64,
    pub lineage: Lineage,
    pub size: usize,
    pub origin: Origin,
    /// Whether the rank wants the waiting newcomers in the next group.
    pub admits: bool,
    /// The ranks that this rank has tried to reach, and could not.
    pub unreachable: Vec<usize>,
    /// The rank in whose process that group's coordinator ran. A new coordinator does not wait for that rank.
    pub host: Option<usize>,
    /// The epoch of the latest group that may have formed with this rank's vote.
    pub voted_epoch: u64,
}

/// A group that a coordinator means to form, once all the applicants have accepted.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// A random number that the coordinator drew when it started.
    pub coordinator: u64,
    pub serial: u64,
    pub epoch: u64,
    /// The survivors' ranks in the earlier group, in ascending order.
    pub survivors: Runs,
    pub newcomers: usize,
}

/// The first message on a [monitor connection](crate::net::monitor), which names the rank.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Monitored {
    pub job: u64,
    pub rank: usize,
}

/// Where a rank was before [`recover`](crate::Communicator::recover) or
/// [`admit`](crate::Communicator::admit) made its present group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    /// Its rank in the earlier group.
    pub rank: usize,
    /// How many collectives it had finished there, not counting those in sub-groups. After a
    /// failure this can differ from rank to rank.
    pub finished: u64,
}

/// A group's origins, which are listed in full only for a program that asks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Origins {
    ranks: Runs,
    finished: Runs,
    #[serde(skip)]
    listed: Arc<OnceLock<Vec<Origin>>>,
}

impl Origins {
    pub fn new(origins: impl Iterator<Item = Origin> + Clone) -> Self {
        Self {
            ranks: origins.clone().map(|origin| origin.rank).collect(),
            finished: origins.map(|origin| origin.finished as usize).collect(),
            listed: Arc::default(),
        }
    }

    pub fn list(&self) -> &[Origin] {
        let origin = |(rank, finished)| Origin { rank, finished: finished as u64 };
        self.listed
            .get_or_init(|| self.ranks.iter().zip(self.finished.iter()).map(origin).collect())
    }
}

/// A group's place in a sequence of groups, of which each has taken over from the group before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The job of the first group.
    pub root: u64,
    /// A number that rises from each group to the next, not always by 1.
    pub epoch: u64,
}

/// The announcement that a deputy's coordinator keeps sending to the coordinator at the job's first address.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Move {
    pub address: String,
    /// The size of the job's first group, which distinguishes this job from another job at that address.
    /// A fleet has none, because its members' world size may change in a rolling upgrade.
    pub world_size: Option<usize>,
    /// The latest group that the deputy's coordinator has formed, if any.
    pub formed: Option<Lineage>,
    /// How long this holds unless it is repeated.
    pub lasts: Duration,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deputies_are_few_distinct_and_spread_out() {
        for size in (1..100).chain([65_536]) {
            let deputies = Vec::from_iter(deputies(size));
            assert!(deputies.is_sorted_by(|a, b| a < b) && deputies.len() <= MAX_DEPUTIES);
            assert!((size * 3 / 4..size).contains(deputies.last().unwrap()) || size == 1);
        }
    }
}
