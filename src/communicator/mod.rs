//! The handles that users call.

mod asynchronous;
pub mod blocking;
mod callbacks;
pub(crate) mod calls;
pub(crate) mod described;
pub(crate) mod join;
mod membership;
mod messages;
mod polling;
mod ragged;
pub(crate) mod rank;
pub(crate) mod regrouping;
pub(crate) mod started;

pub use asynchronous::Communicator;
pub use ragged::Ragged;
