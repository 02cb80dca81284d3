//! What ranks and the coordinator say to each other. No I/O and no clock.

pub(crate) mod signature;
