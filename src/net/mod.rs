//! Connections that have proved themselves: framing, authentication, accepting and dialling.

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
pub(crate) mod redial;
pub(crate) mod resumable;
pub(crate) mod search;
mod status_client;

pub(crate) use environment::Environment;
