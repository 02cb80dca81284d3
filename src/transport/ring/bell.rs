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

    /// Is ready once the other end has rung. It gives an error once the other end is gone.
    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn disarm(&mut self) {}

    fn new_region() -> io::Result<(Region, Self::Handle)>;

    /// Passes a region to the other end. Each end passes at most one region.
    fn pass_region(&mut self, handle: &Self::Handle) -> io::Result<()>;

    /// Maps the region that the other end has passed. The caller must know that it has been passed.
    fn passed_region(&mut self) -> io::Result<Region>;
}
