//! Moves the frames of one collective between its buffers and a link.

use std::io;

use super::wire::{MIN_PADDED_BYTES, Reduction, Wire};
use crate::algorithms::{Landing, Span, Workspace};
use crate::call::Buffers;
use crate::protocol::frame::{Header, Stamp};
use crate::reduce;
use crate::transport::Multicast;

pub(super) struct Payload {
    pub stamp: Stamp,
    pub workspace: Workspace,
    reduction: Option<Reduction>,
}

impl Payload {
    #[inline(always)]
    pub fn new(stamp: Stamp, buffers: Box<Buffers>) -> Self {
        let element = stamp.signature.element;
        let kernel = stamp.signature.op.and_then(|op| reduce::kernel(element, op));
        let reduction = kernel.map(|kernel| Reduction { kernel, unit: element.size() });
        Self { stamp, workspace: Workspace::new(buffers), reduction }
    }

    /// The bytes that must be reduced together.
    #[inline]
    pub fn unit(&self) -> usize {
        self.reduction.map_or(1, |reduction| reduction.unit)
    }

    /// Sends more of the frame for `span`. Returns the bytes moved, and whether the frame is done.
    #[inline]
    pub fn send(
        &self,
        wire: &mut Wire,
        span: Span,
        multicast: Option<Multicast<'_>>,
    ) -> io::Result<(usize, bool)> {
        let next = self.workspace.piece(span.from(wire.payload_sent()));
        send_frame(wire, &self.stamp, span.len, next, multicast)
    }

    /// Receives more of the frame for `span`, up to `end` within it. Returns the bytes moved, and
    /// whether the frame is done.
    #[inline]
    pub fn receive(
        &mut self,
        wire: &mut Wire,
        span: Span,
        landing: Landing,
        end: usize,
    ) -> io::Result<(usize, bool)> {
        let reduction = match landing {
            Landing::Copy if self.workspace.bypasses_cache => Some(Reduction::PAST_CACHE),
            Landing::Copy => None,
            _ => self.reduction,
        };
        let next = self.workspace.piece_mut(span.window(0, end).from(wire.landed()));
        receive_frame(wire, &self.stamp, span.len, next, reduction)
    }
}

/// Checks the header of a frame with `len` bytes of payload, and receives more of that payload into
/// `next`, as [`Wire::receive`] does. Returns the bytes moved, and whether the frame is done.
#[inline(always)]
pub(super) fn receive_frame(
    wire: &mut Wire,
    stamp: &Stamp,
    len: usize,
    next: &mut [u8],
    reduction: Option<Reduction>,
) -> io::Result<(usize, bool)> {
    if len < MIN_PADDED_BYTES && next.len() == len {
        let land = |header: &Header, rest: &[u8]| {
            let payload = rest.get(..len).filter(|_| stamp.matches(header, len))?;
            match reduction {
                Some(Reduction { kernel, .. }) if len > 0 => kernel(next, payload),
                _ => reduce::copy(next, payload),
            }
            Some(len)
        };
        if let Some(moved) = wire.receive_whole(len, land)? {
            return Ok((moved, moved > 0));
        }
    }
    let mut moved = 0;
    if wire.header().is_none() {
        moved = wire.receive_header(len, reduction.is_some())?;
    }
    let Some(header) = wire.header() else { return Ok((moved, false)) };
    if !stamp.matches(header, len) {
        return Err(io::Error::other("a frame arrived that does not belong to the call"));
    }
    moved += wire.receive(next, reduction)?;
    let is_done = wire.landed() == len;
    if is_done {
        wire.finish_receive();
    }
    Ok((moved, is_done))
}

/// Sends more of a frame with `len` bytes of payload, as [`Wire::send`] does.
#[inline(always)]
pub(super) fn send_frame(
    wire: &mut Wire,
    stamp: &Stamp,
    len: usize,
    next: &[u8],
    multicast: Option<Multicast<'_>>,
) -> io::Result<(usize, bool)> {
    match multicast.filter(|_| next.len() == len) {
        Some(which) => wire.multicast(&stamp.header(len), next, which),
        None => wire.send(&stamp.header(len), next, len),
    }
}
