//! A *bell* is the connection over which a ring was set up. It wakes the other end of the ring, and
//! passes regions of memory to it.

use std::io;
use std::task::{Context, Poll};

use super::region::Region;

/// Wakes the other end of a ring. Dropping it tells that end that we are gone.
pub(in crate::transport) trait Bell: Send + 'static {
    /// Lets the other end map a region.
    type Handle: Send;

    fn ring(&mut self);

    /// Ready once the other end has rung; with an error once it is gone.
    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn disarm(&mut self) {}

    fn new_region() -> io::Result<(Region, Self::Handle)>;

    /// Each end passes one region at most.
    fn pass_region(&mut self, handle: &Self::Handle) -> io::Result<()>;

    /// The region that the other end is known to have passed.
    fn passed_region(&mut self) -> io::Result<Region>;
}
