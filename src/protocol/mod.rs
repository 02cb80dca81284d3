//! What ranks and the coordinator say to each other. No I/O and no clock.

pub(crate) mod codec;
pub(crate) mod collective;
pub(crate) mod control;
pub(crate) mod envelope;
pub(crate) mod event;
pub(crate) mod frame;
#[cfg(test)]
mod golden;
#[cfg(feature = "federated")]
pub(crate) mod grpc;
pub(crate) mod handshake;
pub(crate) mod runs;
pub(crate) mod signature;
pub(crate) mod status;
pub(crate) mod value;
mod wire;
