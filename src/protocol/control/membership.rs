//! A rank's application to join a group, and the welcome with which the coordinator answers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cores::Cores;
use super::hosts::Hosts;
use super::succession::{Lineage, Origins, Past};
use crate::config::{Algorithm, Config, MAX_HOST_BYTES, MAX_TIMEOUT, MAX_WORLD_SIZE, Stay};
use crate::error::printable;
use crate::protocol::runs::Runs;
use crate::protocol::status::{RankState, RankStatus};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Application {
    pub world_size: Option<usize>,
    pub contact: Contact,
    pub cores: Cores,
    pub steering: Steering,
    pub liveness_timeout: Duration,
    pub call_timeout: Duration,
    pub recovery_timeout: Duration,
    pub min_ranks: Option<usize>,
    /// Whether the rank listens on loopback only because it has reached the coordinator on loopback.
    pub may_listen_widely: bool,
    /// The group that the rank comes from, or `None` for a new rank.
    pub past: Option<Past>,
}

impl Application {
    /// Whether the application is within the limits that apply to every rank's settings. Deputies are
    /// sent every contact, so one rank must not be able to swell that list.
    pub fn is_sane(&self) -> bool {
        let Contact { host, address, nearby_address, .. } = &self.contact;
        let timeouts = [self.liveness_timeout, self.call_timeout, self.recovery_timeout];
        let is_rank = |past: &Past| past.origin.rank < past.size && past.size <= MAX_WORLD_SIZE;
        // An address is a host and a port.
        [host, address]
            .into_iter()
            .chain(nearby_address)
            .all(|text| text.len() <= MAX_HOST_BYTES + 8)
            && self.cores.allowed.len() <= Cores::MAX_WORDS
            && timeouts.into_iter().all(|timeout| timeout <= MAX_TIMEOUT)
            && self.past.as_ref().is_none_or(is_rank)
    }

    /// Says why this rank cannot be in one group with `other`, if it cannot.
    pub fn agrees_with(&self, other: &Self) -> Result<(), String> {
        let (ours, theirs, whose) = (self.steering, other.steering, &other.contact);
        let kind = |it: &Self| if it.is_of_fleet() { "a Group actor" } else { "a plain handle" };
        if self.is_of_fleet() != other.is_of_fleet() {
            Err(format!("this rank is {}, but another ({whose}) is {}", kind(self), kind(other)))
        } else if ours != theirs {
            Err(format!("this rank has {ours}, but another ({whose}) has {theirs}"))
        } else {
            Ok(())
        }
    }

    pub fn is_of_fleet(&self) -> bool {
        self.contact.stay.is_some()
    }
}

/// Contacts by rank.
pub(crate) type Contacts = Arc<BTreeMap<usize, Contact>>;

/// What a rank is told when its group forms. Except for its `contacts`, it does not grow with the group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Welcome {
    pub rank: usize,
    pub size: usize,
    pub job: u64,
    pub lineage: Lineage,
    /// The rank's own contact.
    pub contact: Arc<Contact>,
    /// The contacts of the [deputies](super::deputies) and of the `host` rank. A deputy, or a member
    /// of a fleet, gets every rank's contact.
    pub contacts: Contacts,
    pub hosts: Hosts,
    /// The ranks that cannot be reached through memory.
    pub without_memory: Runs,
    /// Whether the rank can have a core to itself.
    pub has_own_core: bool,
    /// If it must share a core, where it should run so that the ranks are spread evenly.
    pub home_core: Option<u16>,
    /// The origins of the ranks that come from an earlier group. Those ranks are numbered first.
    pub origins: Origins,
    /// The rank in whose process the coordinator runs, if it is part of one.
    pub host: Option<usize>,
    /// Whether the coordinator runs inside a rank, and so may hand the job over to another coordinator.
    pub may_hand_over: bool,
    pub founding: Founding,
    /// The number that names the coordinator in its [proposals](super::Proposal).
    pub coordinator: u64,
    /// Where to open a [monitor connection](crate::net::monitor), if the rank is on the coordinator's host.
    pub monitor: Option<String>,
    /// Whether the coordinator writes a timeline, and so wants to hear of every call.
    pub is_traced: bool,
}

impl Welcome {
    pub fn is_sane(&self) -> bool {
        self.size <= MAX_WORLD_SIZE
            && self.hosts.is_of_size(self.size)
            && self.hosts.beside(self.rank).is_some()
    }
}

/// What ranks and deputies must know of the job's first coordinator.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Founding {
    pub world_size: usize,
    /// With this set, a rank that is gone may yet return or be replaced.
    pub min_ranks: Option<usize>,
    /// The coordinator ran inside a rank, so no other program will want its address back.
    pub is_hosted: bool,
    /// The ranks end when this coordinator ends, as under `allhands run`, so they accept no other
    /// coordinator.
    pub is_sole: bool,
}

/// The settings that choose algorithms and formats, and so must be the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Steering {
    pub algorithm: Algorithm,
    pub reproducible: bool,
    pub checksum: bool,
}

impl Steering {
    pub fn of(&Config { algorithm, reproducible, checksum, .. }: &Config) -> Self {
        Self { algorithm, reproducible, checksum }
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
    /// Where ranks on any host reach this rank. An unspecified IP address stands for the coordinator's.
    pub address: String,
    /// Where ranks on the same host reach this rank through memory, if they can.
    pub nearby_address: Option<String>,
    /// The rank in its settings.
    pub asked_for: Option<usize>,
    /// Set for a member of a fleet.
    pub stay: Option<Stay>,
}

impl Contact {
    /// The rank's host and process, which stay the same from group to group.
    pub fn identity(&self) -> (u64, u32) {
        (self.host_id, self.process)
    }

    pub fn status(&self, state: RankState) -> RankStatus {
        RankStatus {
            rank: None,
            asked_for: self.asked_for,
            member: self.stay.map(|stay| stay.member),
            host: printable(&self.host),
            process: self.process,
            state,
            finished: 0,
            call: None,
            waited_seconds: None,
            last_call: None,
            idle_seconds: None,
            waiting_share: None,
        }
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host {}, process {}", printable(&self.host), self.process)
    }
}
