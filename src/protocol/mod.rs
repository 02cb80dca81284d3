//! What ranks and the coordinator say to each other. This module does no I/O and reads no clock.
//!
//! An enum's variant is sent as its position, so a new variant goes last. That holds for the public enums
//! too, such as [`Op`](crate::Op). `golden.txt` pins the bytes.

pub(crate) mod codec;
pub(crate) mod collective;
pub(crate) mod control;
pub(crate) mod envelope;
pub(crate) mod event;
pub(crate) mod fleet;
pub(crate) mod frame;
#[cfg(test)]
mod golden;
#[cfg(feature = "federated")]
pub(crate) mod grpc;
pub(crate) mod handshake;
pub(crate) mod runs;
pub(crate) mod signature;
pub(crate) mod status;
pub(crate) mod trace;
pub(crate) mod value;
