//! Sends and receives frames on one link. A link may take or give only part of a frame at a time, so a
//! `Wire` remembers how far each frame has come.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::call::Meter;
use crate::protocol::frame::{HEADER_BYTES, Header};
use crate::protocol::handshake::TrafficClass;
use crate::reduce::Kernel;
use crate::transport::{Interest, Link, Multicast, read_peeked};

/// Up to this size, a payload to be copied is fetched together with its header. A longer payload is worth
/// a second read that goes straight to its place.
const LOOKAHEAD_BYTES: usize = 16 * 1024;

/// A kernel, and the size of the elements that it takes.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub kernel: Kernel,
    pub unit: usize,
}

/// The bytes that have crossed one link, and what the sleeping engine waits for on it.
#[derive(Clone, Copy)]
pub(crate) struct LinkCounts {
    pub class: TrafficClass,
    /// In the world's numbering.
    pub peer: usize,
    pub sent: u64,
    pub received: u64,
    pub wanted: Interest,
}

pub(super) struct Wire {
    link: Box<dyn Link>,
    pub counts: LinkCounts,
    meter: Arc<Meter>,
    /// Bytes of the outgoing frame that the link has taken, its header included.
    sent: usize,
    header: Header,
    header_len: usize,
    /// Payload bytes of the incoming frame that are in their place.
    landed: usize,
    /// The start of an element whose rest has not arrived.
    carry: [u8; 8],
    carry_len: usize,
}

impl Wire {
    pub fn new(link: Box<dyn Link>, class: TrafficClass, peer: usize, meter: Arc<Meter>) -> Self {
        Self {
            link,
            counts: LinkCounts { class, peer, sent: 0, received: 0, wanted: Interest::default() },
            meter,
            sent: 0,
            header: Header::default(),
            header_len: 0,
            landed: 0,
            carry: [0; 8],
            carry_len: 0,
        }
    }

    pub fn into_link(self) -> Box<dyn Link> {
        self.link
    }

    /// Payload bytes of the outgoing frame that have gone.
    #[inline]
    pub fn payload_sent(&self) -> usize {
        self.sent.saturating_sub(HEADER_BYTES)
    }

    /// Sends more of a frame with `len` bytes of payload, of which `next` starts at
    /// [`payload_sent`](Self::payload_sent). Returns the bytes moved, and whether the frame is done.
    #[inline]
    pub fn send(&mut self, header: &Header, next: &[u8], len: usize) -> io::Result<(usize, bool)> {
        let head = &bytemuck::bytes_of(header)[self.sent.min(HEADER_BYTES)..];
        let moved = self.link.send(head, next)?;
        Ok(self.count_sent(moved, len))
    }

    /// As [`send`](Self::send), when the whole payload is still to go and is in one piece.
    pub fn multicast(
        &mut self,
        header: &Header,
        payload: &[u8],
        which: Multicast<'_>,
    ) -> io::Result<(usize, bool)> {
        let moved =
            self.link.multicast(&bytemuck::bytes_of(header)[self.sent..], payload, which)?;
        Ok(self.count_sent(moved, payload.len()))
    }

    #[inline(always)]
    fn count_sent(&mut self, moved: usize, len: usize) -> (usize, bool) {
        self.sent += moved;
        self.counts.sent += moved as u64;
        self.meter.class(self.counts.class).sent.add(moved as u64);
        let is_done = self.sent == HEADER_BYTES + len;
        if is_done {
            self.sent = 0;
        }
        (moved, is_done)
    }

    /// The incoming frame's header, once it has arrived.
    #[inline]
    pub fn header(&self) -> Option<&Header> {
        (self.header_len == HEADER_BYTES).then_some(&self.header)
    }

    /// As [`header`](Self::header), for a reader that remembers by itself which payload follows.
    #[inline]
    pub fn take_header(&mut self) -> Option<Header> {
        let header = *self.header()?;
        self.header_len = 0;
        Some(header)
    }

    /// Reads more of a header, and returns the number of bytes read. `payload_len` is the expected
    /// length of the payload that follows the header.
    #[inline(always)]
    pub fn receive_header(&mut self, payload_len: usize, is_reduced: bool) -> io::Result<usize> {
        let lookahead = if is_reduced || payload_len <= LOOKAHEAD_BYTES { payload_len } else { 0 };
        let missing = &mut bytemuck::bytes_of_mut(&mut self.header)[self.header_len..];
        let count = read_peeked(&mut *self.link, missing, lookahead)?;
        if count > 0 {
            self.header_len += count;
            self.count_received(count);
        }
        Ok(count)
    }

    /// Payload bytes of the incoming frame that are in their place.
    #[inline]
    pub fn landed(&self) -> usize {
        self.landed
    }

    /// Copies or reduces more payload into `next`, which starts at [`landed`](Self::landed) and
    /// holds whole elements. Returns the bytes moved.
    #[inline(always)]
    pub fn receive(&mut self, next: &mut [u8], reduction: Option<Reduction>) -> io::Result<usize> {
        if next.is_empty() {
            return Ok(0);
        }
        let Some(Reduction { kernel, unit }) = reduction else {
            let count = self.link.read(next)?;
            self.landed += count;
            self.count_received(count);
            return Ok(count);
        };
        let arrived = self.link.peek(next.len() - self.carry_len)?;
        let mut count = arrived.len().min(next.len()) & !(unit - 1);
        if count > 0 && self.carry_len == 0 {
            kernel(&mut next[..count], &arrived[..count]);
            self.landed += count;
        } else {
            count = arrived.len().min(unit - self.carry_len);
            self.carry[self.carry_len..][..count].copy_from_slice(&arrived[..count]);
            self.carry_len = (self.carry_len + count) & (unit - 1);
            if count > 0 && self.carry_len == 0 {
                kernel(&mut next[..unit], &self.carry[..unit]);
                self.landed += unit;
            }
        }
        self.link.consume(count);
        self.count_received(count);
        Ok(count)
    }

    #[inline]
    fn count_received(&mut self, count: usize) {
        self.counts.received += count as u64;
        self.meter.class(self.counts.class).received.add(count as u64);
    }

    /// Makes ready for the next incoming frame.
    #[inline]
    pub fn finish_receive(&mut self) {
        (self.header_len, self.landed) = (0, 0);
    }

    pub fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        self.counts.wanted = interest;
        if interest.data || interest.room { self.link.arm(cx, interest) } else { Poll::Pending }
    }

    pub fn disarm(&mut self) {
        self.counts.wanted = Interest::default();
        self.link.disarm();
    }
}
