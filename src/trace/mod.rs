//! Gathers the calls of a real job's ranks into one [timeline](crate::timeline).
//!
//! 1. The engine enters each call in the rank's [journal](crate::call::Journal).
//! 2. The rank's [`sender`] cuts the journal into *pieces*, and delivers them to the coordinator. From the
//!    receipts it works out how its [`clock`] differs from the timeline's.
//! 3. The coordinator's [`collector`] keeps the latest pieces in a [`store`]. It passes copies on to one
//!    rank, the *keeper*, which delivers them to any coordinator that takes over.
//! 4. From time to time, a thread [assembles](assembly) the pieces and replaces the [`file`].
//!
//! Every step has a bounded buffer, and drops the oldest calls when that is full. No step waits for the next.

mod assembly;
mod clock;
mod collector;
mod file;
mod roster;
mod sender;
mod store;
#[cfg(test)]
mod tests;

pub(crate) use collector::Collector;
pub(crate) use file::TraceFile;
pub(crate) use sender::Sender;
