//! Sends and receives frames on one link. A link may take or give only part of a frame at a time, so a
//! `Wire` remembers how far each frame has come.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use crate::call::Meter;
use crate::protocol::frame::{HEADER_BYTES, Header};
use crate::protocol::handshake::TrafficClass;
use crate::reduce::{self, Kernel};
use crate::transport::{Interest, Link, Multicast};

/// Up to this size, a payload to be copied is fetched together with its header. A longer payload is worth
/// a second read that goes straight to its place.
const LOOKAHEAD_BYTES: usize = 16 * 1024;

/// A payload of this size or more follows a header that is padded to twice its length.
///
/// The kernel copies a socket's bytes with `rep movsb`, which some processors run very slowly if the target
/// is 1 to 31 bytes further into its page than the source. A frame tends to begin a page, and a large buffer
/// begins 0 or 16 bytes into a page, so a plain header would double the time of a transfer.
pub(super) const MIN_PADDED_BYTES: usize = 2048;
/// This bit of a header's last word says that padding follows. Only a `Wire` sees it.
const IS_PADDED: u64 = 1 << 63;

/// A kernel, and the size of the elements that it takes.
#[derive(Clone, Copy)]
pub(super) struct Reduction {
    pub kernel: Kernel,
    pub unit: usize,
}

impl Reduction {
    /// Copies with stores that bypass the cache.
    pub const PAST_CACHE: Self = Self { kernel: reduce::copy_past_cache, unit: 1 };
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
    /// The bytes of the outgoing frame's header and of its payload that the link has taken.
    head_sent: usize,
    payload_sent: usize,
    /// The incoming header and its padding, how much of them has arrived, and how long they are.
    head: [Header; 2],
    head_len: usize,
    head_end: usize,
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
            head_sent: 0,
            payload_sent: 0,
            head: Default::default(),
            head_len: 0,
            head_end: HEADER_BYTES,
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
        self.payload_sent
    }

    /// Sends more of a frame with `len` bytes of payload, of which `next` starts at
    /// [`payload_sent`](Self::payload_sent). Returns the bytes moved, and whether the frame is done.
    #[inline(always)]
    pub fn send(&mut self, header: &Header, next: &[u8], len: usize) -> io::Result<(usize, bool)> {
        self.send_with(header, len, |link, head| link.send(head, next))
    }

    /// As [`send`](Self::send), when the whole payload is still to go and is in one piece.
    pub fn multicast(
        &mut self,
        header: &Header,
        payload: &[u8],
        which: Multicast<'_>,
    ) -> io::Result<(usize, bool)> {
        self.send_with(header, payload.len(), |link, head| link.multicast(head, payload, which))
    }

    #[inline(always)]
    fn send_with(
        &mut self,
        &[first, second, last]: &Header,
        len: usize,
        send: impl FnOnce(&mut dyn Link, &[u8]) -> io::Result<usize>,
    ) -> io::Result<(usize, bool)> {
        let (flag, head_end) =
            if len < MIN_PADDED_BYTES { (0, HEADER_BYTES) } else { (IS_PADDED, 2 * HEADER_BYTES) };
        let head = [[first, second, last | flag], Header::default()];
        let head = &bytemuck::bytes_of(&head)[self.head_sent..head_end];
        let moved = send(&mut *self.link, head)?;
        self.counts.sent += moved as u64;
        self.meter.class(self.counts.class).sent.add(moved as u64);
        let is_done = self.payload_sent + moved == head.len() + len;
        (self.head_sent, self.payload_sent) = match is_done {
            true => (0, 0),
            false => (
                self.head_sent + moved.min(head.len()),
                self.payload_sent + moved.saturating_sub(head.len()),
            ),
        };
        Ok((moved, is_done))
    }

    /// See [`Link::expect_send`].
    #[inline]
    pub fn expect_send(&mut self) {
        self.link.expect_send();
    }

    /// The quick way to receive a small frame, which often arrives in one piece. It shows `land` the header
    /// and the bytes that follow it. If those hold the payload and `land` takes that, it returns the
    /// payload's length. The result is the bytes moved, or `None` if the frame must be read in the usual way.
    #[inline(always)]
    pub fn receive_whole(
        &mut self,
        lookahead: usize,
        land: impl FnOnce(&Header, &[u8]) -> Option<usize>,
    ) -> io::Result<Option<usize>> {
        if self.head_len > 0 {
            return Ok(None);
        }
        let arrived = self.link.peek(HEADER_BYTES + lookahead)?;
        let Some((header, rest)) = arrived.split_first_chunk::<HEADER_BYTES>() else {
            return Ok(arrived.is_empty().then_some(0));
        };
        let Some(len) = land(&bytemuck::pod_read_unaligned(header), rest) else { return Ok(None) };
        self.link.consume(HEADER_BYTES + len);
        self.count_received(HEADER_BYTES + len);
        Ok(Some(HEADER_BYTES + len))
    }

    /// The incoming frame's header, once it has arrived.
    #[inline]
    pub fn header(&self) -> Option<&Header> {
        (self.head_len == self.head_end).then_some(&self.head[0])
    }

    /// As [`header`](Self::header), for a reader that remembers by itself which payload follows.
    #[inline]
    pub fn take_header(&mut self) -> Option<Header> {
        let header = *self.header()?;
        (self.head_len, self.head_end) = (0, HEADER_BYTES);
        Some(header)
    }

    /// Reads more of a header, and returns the number of bytes read. `payload_len` is the expected
    /// length of the payload that follows the header.
    #[inline(always)]
    pub fn receive_header(&mut self, payload_len: usize, is_reduced: bool) -> io::Result<usize> {
        let lookahead = if is_reduced || payload_len <= LOOKAHEAD_BYTES { payload_len } else { 0 };
        let arrived = self.link.peek(size_of_val(&self.head) - self.head_len + lookahead)?;
        if arrived.is_empty() {
            return Ok(0);
        }
        let missing = &mut bytemuck::bytes_of_mut(&mut self.head)[self.head_len..];
        let copied = arrived.len().min(missing.len());
        reduce::copy(&mut missing[..copied], &arrived[..copied]);
        if self.head_len + copied >= HEADER_BYTES && self.head[0][2] & IS_PADDED != 0 {
            (self.head[0][2], self.head_end) = (self.head[0][2] & !IS_PADDED, 2 * HEADER_BYTES);
        }
        let count = copied.min(self.head_end - self.head_len);
        self.link.consume(count);
        self.head_len += count;
        self.count_received(count);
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
        (self.head_len, self.head_end, self.landed) = (0, HEADER_BYTES, 0);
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
