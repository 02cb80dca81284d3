//! The actors, and what they share.
//!
//! Each rank has three. The [rank actor](rank) runs its calls. On a second thread, so that neither
//! a long call nor a busy caller can delay them, the [uplink] talks to the [coordinator] and the
//! [switchboard] opens links to other ranks.

mod admission;
mod connection;
mod coordinator;
mod engine;
mod environment;
mod group;
#[cfg(feature = "federated")]
pub(crate) mod hub;
mod park;
mod rank;
mod session;
mod switchboard;
#[cfg(test)]
mod tests;
mod uplink;

pub use coordinator::Coordinator;
pub(crate) use environment::Environment;
pub(crate) use park::block_on;
pub(crate) use session::{Placement, join};
#[cfg(feature = "federated")]
pub(crate) use {
    environment::{Spawner, Thread, Threads},
    park::block_until,
};
