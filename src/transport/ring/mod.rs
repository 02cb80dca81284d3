//! Links through memory.

mod link;
#[cfg(test)]
mod loom_tests;
mod region;
mod stores;
#[cfg(test)]
mod tests;

pub(super) use link::{Bell, RingLink};
#[cfg(target_os = "linux")]
pub(super) use region::REGION_BYTES;
pub(super) use region::Region;
