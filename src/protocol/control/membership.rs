//! What a rank says of itself to join, and what it is told.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cores::Cores;
use crate::config::{Config, MAX_HOST_BYTES, MAX_TIMEOUT, MAX_WORLD_SIZE};
use crate::error::printable;
use crate::protocol::status::{RankState, RankStatus};
use crate::protocol::wire::WireAlgorithm;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    pub rank: Option<usize>,
    pub world_size: Option<usize>,
    pub contact: Contact,
    pub steering: Steering,
    pub liveness_timeout: Duration,
    pub call_timeout: Duration,
    pub recovery_timeout: Duration,
    pub min_ranks: Option<usize>,
    /// It listens on loopback only because that is how it reached the coordinator.
    pub may_listen_widely: bool,
    /// The group that it comes from, unless it is new.
    pub past: Option<Past>,
}

impl Application {
    /// Whether it keeps the limits that every rank's settings are held to. Every rank is sent every
    /// contact, so one must not be able to swell the roster.
    pub fn is_sane(&self) -> bool {
        let Contact { host, address, nearby_address, cores, .. } = &self.contact;
        let timeouts = [self.liveness_timeout, self.call_timeout, self.recovery_timeout];
        let is_rank = |past: &Past| past.origin.rank < past.size && past.size <= MAX_WORLD_SIZE;
        // An address is a host and a port.
        [host, address]
            .into_iter()
            .chain(nearby_address)
            .all(|text| text.len() <= MAX_HOST_BYTES + 8)
            && cores.allowed.len() <= Cores::MAX_WORDS
            && timeouts.into_iter().all(|timeout| timeout <= MAX_TIMEOUT)
            && self.past.as_ref().is_none_or(is_rank)
    }

    pub fn status(&self, state: RankState) -> RankStatus {
        RankStatus { asked_for: self.rank, ..self.contact.status(state) }
    }

    /// Says why this rank cannot be in one group with `other`, if it cannot.
    pub fn agrees_with(&self, other: &Self) -> Result<(), String> {
        let (ours, theirs, whose) = (self.steering, other.steering, &other.contact);
        if ours == theirs {
            return Ok(());
        }
        Err(format!("this rank has {ours}, but another ({whose}) has {theirs}"))
    }
}

/// A rank's place in the group that it comes from. It is all that a restarted coordinator knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Past {
    pub job: u64,
    pub lineage: Lineage,
    pub size: usize,
    pub origin: Origin,
    /// It wants the waiting newcomers in the next group.
    pub admits: bool,
    /// The ranks that it has tried to reach, and could not.
    pub unreachable: Vec<usize>,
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

/// Which group, in a line of groups that each took over from the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lineage {
    /// The job of the first group.
    pub root: u64,
    pub epoch: u64,
}

impl Lineage {
    pub fn next(self) -> Self {
        Self { epoch: self.epoch.saturating_add(1), ..self }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub rank: usize,
    pub job: u64,
    pub lineage: Lineage,
    pub roster: Arc<[Contact]>,
    /// Of the ranks that come from an earlier group, which are the first.
    pub origins: Arc<[Origin]>,
    /// The rank in whose process the coordinator runs, if it is part of one.
    pub host: Option<usize>,
}

/// The settings that choose algorithms and formats, and so must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Steering {
    pub algorithm: WireAlgorithm,
    pub reproducible: bool,
    pub checksum: bool,
}

impl Steering {
    pub fn of(&Config { algorithm, reproducible, checksum, .. }: &Config) -> Self {
        Self { algorithm: algorithm.into(), reproducible, checksum }
    }
}

impl fmt::Display for Steering {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { algorithm, reproducible, checksum } = self;
        write!(f, "algorithm {algorithm:?}, reproducible {reproducible} and checksum {checksum}")
    }
}

/// Who a rank is and how to reach it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub host: String,
    /// Equal for ranks that can share memory. Host names alone are not unique.
    pub host_id: u64,
    pub process: u32,
    /// Where ranks on any host reach it. An unspecified IP address stands for the coordinator's.
    pub address: String,
    /// Where ranks on its own host reach it through memory, if they can.
    pub nearby_address: Option<String>,
    pub cores: Cores,
}

impl Contact {
    pub fn status(&self, state: RankState) -> RankStatus {
        let (host, process) = (printable(&self.host), self.process);
        let (rank, asked_for, finished, call, waited_seconds) = Default::default();
        RankStatus { rank, asked_for, host, process, state, finished, call, waited_seconds }
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, process {}", printable(&self.host), self.process)
    }
}
