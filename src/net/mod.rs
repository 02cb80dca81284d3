//! Makes authenticated connections, between ranks and to the coordinator. It covers accepting and
//! dialling, the handshake, finding and joining a coordinator, and resuming after an outage.

pub(crate) mod acceptor;
#[cfg(target_os = "linux")]
mod cgroup;
mod cores;
pub(crate) mod credentials;
pub(crate) mod descriptors;
pub(crate) mod dialer;
pub(crate) mod directory;
mod environment;
pub(crate) mod framing;
pub(crate) mod join;
mod ledger;
pub(crate) mod listening;
pub(crate) mod listing;
pub(crate) mod monitor;
pub(crate) mod outage;
pub(crate) mod probe;
pub(crate) mod recorder;
pub(crate) mod redial;
pub(crate) mod relocation;
pub(crate) mod resumable;
pub(crate) mod search;
pub(crate) mod simulated;
mod status_client;

pub(crate) use environment::Environment;
