//! The parameters with which a rank joins a group. The rank keeps them to join later groups when it recovers.

use std::path::absolute;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::actors::Coordinator;
use crate::actors::rank::{EventBus, Hosted};
use crate::config::Config;
use crate::net::Environment;
use crate::trace::Sender;

/// Where the driver task runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Placement {
    OwnThread,
    CallersThread,
}

/// A link whose loss led to the present group.
#[derive(Clone, Copy)]
pub(super) struct LostLink {
    /// The host and process of the link's other end. Its rank would not do, since a recovery renumbers ranks.
    pub peer: (u64, u32),
    /// If the link is lost again before this time, it counts as lost for good, even if it can still be
    /// opened.
    pub until: Duration,
}

#[derive(Clone)]
pub(crate) struct JoinParams {
    /// The coordinator's address.
    pub address: String,
    /// The address at which restarted ranks look for the coordinator.
    pub first_address: String,
    /// Where this rank tries to run the coordinator before it joins, in order.
    pub places_to_host: Vec<String>,
    pub config: Config,
    pub env: Environment,
    pub placement: Placement,
    pub hosted: Arc<Hosted>,
    pub(super) lost_link: Option<LostLink>,
    pub(super) events: Arc<EventBus>,
    pub(super) trace: Arc<Mutex<Sender>>,
}

impl JoinParams {
    pub fn new(
        address: String,
        mut config: Config,
        env: Environment,
        placement: Placement,
    ) -> Self {
        let (first_address, (hosted, lost_link, events, trace)) =
            (address.clone(), Default::default());
        // The program may change its directory before this rank takes the coordinator over.
        config.trace = config.trace.map(|path| absolute(&path).unwrap_or(path));
        let places_to_host = config.places_to_host();
        Self {
            address,
            first_address,
            places_to_host,
            config,
            env,
            placement,
            hosted,
            lost_link,
            events,
            trace,
        }
    }

    /// Keeps a coordinator running until the rank has left.
    pub fn hosting(self, coordinator: Arc<Coordinator>) -> Self {
        Self { hosted: Arc::new(Hosted::new(coordinator)), ..self }
    }

    /// The parameters for joining once more, whose events begin with the group that is then joined.
    pub fn afresh(&self) -> Self {
        Self { events: Arc::default(), ..self.clone() }
    }
}
