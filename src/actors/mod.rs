//! The actors, and what they share.
//!
//! Each rank has three. The [rank actor](rank) runs its calls. On a second thread, so that neither
//! a long call nor a busy caller can delay them, the [uplink] talks to the [coordinator] and the
//! [switchboard] opens links to other ranks.

mod admission;
mod connection;
mod coordinator;
mod credentials;
mod directory;
mod engine;
mod environment;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod group;
#[cfg(feature = "federated")]
pub(crate) mod hub;
mod inquiry;
mod listening;
mod member;
mod news;
mod park;
mod rank;
mod reception;
mod regroup;
mod session;
mod switchboard;
#[cfg(test)]
mod tests;
mod uplink;

use crate::protocol::event::Event;
pub use coordinator::Coordinator;
pub(crate) use environment::Environment;
#[cfg(feature = "sim")]
pub(crate) use environment::{Clock, MakeTask, Random};
#[cfg(any(feature = "federated", feature = "sim"))]
pub(crate) use environment::{Spawner, Thread};
pub use park::watching;
pub(crate) use park::{block_on, block_until};
pub(crate) use session::{Placement, Recipe};
#[cfg(feature = "federated")]
pub(crate) use {engine::Ledger, environment::Threads};
