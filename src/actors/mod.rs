//! The actors: one for each [rank], a [coordinator] for each group, and the federated hub's.
//!
//! Each passes its messages to plain logic that does no I/O, and carries out what that returns.

pub(crate) mod coordinator;
#[cfg(feature = "federated")]
pub(crate) mod hub;
pub(crate) mod rank;

pub use coordinator::Coordinator;
