//! The coordinator's own settings.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use crate::net::probe::Target;
use crate::protocol::control::Founding;

#[derive(Default)]
pub(crate) struct Terms {
    pub founding: Founding,
    /// A random number that no other coordinator has.
    pub id: u64,
    /// Where ranks on our host open monitor connections.
    pub monitor: Option<String>,
    pub recovery_timeout: Duration,
    /// The address that we listen on, if it stands for every interface.
    pub wildcard: Option<IpAddr>,
    /// Our host and process.
    pub process: (u64, u32),
    /// Whether this coordinator runs inside a rank.
    pub is_hosted: bool,
    /// Whether this coordinator writes a timeline.
    pub is_traced: bool,
    /// After a handover, the IP address of the coordinator that formed the job. A rank on that host may
    /// have left it out of its own address.
    pub first_ip: Option<IpAddr>,
    /// The group that we take over, if a deputy has started us.
    pub predecessor: Option<Predecessor>,
}

/// A group that has lost its coordinator.
pub(crate) struct Predecessor {
    pub job: u64,
    /// Where each of its ranks listens.
    pub listeners: BTreeMap<usize, Target>,
}
