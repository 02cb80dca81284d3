//! The handles that users call.

mod asynchronous;
pub mod blocking;
pub(crate) mod calls;
pub(crate) mod described;
mod join;
mod membership;
mod messages;
mod ragged;
pub(crate) mod rank;
pub(crate) mod transfer;

pub use asynchronous::Communicator;
pub use ragged::Ragged;
