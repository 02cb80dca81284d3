//! Links through memory.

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
