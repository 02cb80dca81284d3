//! The actors. Each [rank] is an actor, and so are each group's [coordinator] and the federated hub.
//!
//! An actor passes its messages to plain logic that does no I/O, and carries out what that logic returns.

pub(crate) mod coordinator;
#[cfg(feature = "federated")]
pub(crate) mod hub;
pub(crate) mod rank;

pub use coordinator::Coordinator;
