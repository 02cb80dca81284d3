//! Links through ring buffers in memory, between the processes of one host or within a process.
//!
//! Bytes are copied into shared memory and out again. Having the kernel copy them once, with
//! `process_vm_readv`, has to pin each page first. With pages of 4 KiB it is no faster for an exchange, a sum or
//! an all-gather, and it takes up to twice as long for a one-way message, where our two copies run on two cores.
//! `process_vm_writev` would shorten a large broadcast, but a peer could then write to a buffer after its
//! call has failed.

mod bell;
mod link;
#[cfg(test)]
mod loom_tests;
mod record;
mod region;
mod segment;
mod stores;
#[cfg(test)]
mod tests;

pub(super) use bell::Bell;
pub(super) use link::RingLink;
#[cfg(target_os = "linux")]
pub(super) use region::REGION_BYTES;
pub(super) use region::Region;
