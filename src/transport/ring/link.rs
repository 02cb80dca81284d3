//! A link made of two single-writer rings in memory that both ends can see.
//!
//! Bytes are sent in *records*. A record takes one cell, and a run of the bulk area if its bytes do not
//! fit in the cell. The writer publishes a record by storing the cell's label, which carries the record's
//! serial number and lengths. The reader polls that label, so a small frame moves only one cache line
//! between cores.
//!
//! The reader frees space by updating its *receipt*, for a sixteenth of the ring or more at a time. The
//! writer reads the receipt only when it seems to have run out of space.
//!
//! The two ends also swap a few *buffers*. An end that holds a buffer writes there in place of the bulk
//! area, and the reader then keeps that buffer. So where bytes flow both ways, each end writes to the
//! cache lines that it has just read, and need not first take them from the other end's cache. Where
//! bytes flow one way, the buffers stay with the reader, and the writer uses the bulk area without
//! waiting.
//!
//! The record of a multicast may name a slot of the writer's [`Segment`] instead.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::bell::Bell;
use super::record::{Place, Position, Record};
use super::region::{
    BUFFERS, BULK_BYTES, CELLS, INLINE_BYTES, LINE_BYTES, RECORD_BYTES, Region, Side,
};
use super::segment::{SLOT_BYTES, Segment};
use super::stores::Stores;
use crate::call::crossed;
use crate::protocol::handshake;
use crate::transport::{Interest, Link, Multicast, repeat_failure};

const WISH_DATA: u64 = 1;
const WISH_ROOM: u64 = 2;

pub(in crate::transport) struct RingLink<B> {
    pub(super) ours: Side,
    theirs: Side,
    bell: B,
    stores: Stores,
    /// The buffers that we hold, with the one that we read most recently at the end.
    buffers: Vec<usize>,
    pub(super) written: Position,
    /// The peer's receipt when we last looked.
    pub(super) freed: Position,
    pub(super) read: Position,
    /// The record at `read`, and how many of its bytes are consumed.
    reading: Option<(Record, usize)>,
    /// The peer's index among the readers of our segment. It is `None` until the first multicast,
    /// and `Some(None)` if the segment could not be passed to the peer.
    reader: Option<Option<usize>>,
    their_segment: Option<Side>,
    /// Why the peer will neither write nor read any more.
    ended: Option<io::Error>,
}

impl<B: Bell> RingLink<B> {
    pub fn new(region: Region, side: handshake::Side, bell: B) -> Self {
        let [first, second] = region.sides();
        let (ours, theirs, buffers) = match side {
            handshake::Side::Dialler => (first, second, 0..BUFFERS / 2),
            handshake::Side::Listener => (second, first, BUFFERS / 2..BUFFERS),
        };
        Self {
            ours,
            theirs,
            bell,
            stores: Stores::default(),
            buffers: buffers.collect(),
            written: Position::default(),
            freed: Position::default(),
            read: Position::default(),
            reading: None,
            reader: None,
            their_segment: None,
            ended: None,
        }
    }

    /// How many bulk bytes the next record could have, if there is a cell for it.
    #[inline]
    fn room(&self) -> Option<usize> {
        let (cells, bulk) = self.written.since(self.freed);
        let in_run = BULK_BYTES - bulk.max(self.written.bulk_offset());
        (cells < CELLS).then_some(if self.buffers.is_empty() { in_run } else { RECORD_BYTES })
    }

    fn read_receipt(&mut self) -> io::Result<()> {
        let receipt = self.theirs.receipt().load(SeqCst);
        let freed = Position { cells: (receipt >> 32) as u32, bulk: receipt as u32 };
        let (cells, bulk) = self.written.since(freed);
        if cells > CELLS || bulk > BULK_BYTES || !bulk.is_multiple_of(LINE_BYTES) {
            return Err(corrupt());
        }
        self.freed = freed;
        Ok(())
    }

    /// The record at `read`, if it has been published.
    #[inline(always)]
    fn next_record(&self) -> io::Result<Option<Record>> {
        let label = self.theirs.label(self.read.cells).load(SeqCst);
        if (label >> 32) as u32 != self.read.cells.wrapping_add(1) {
            return Ok(None);
        }
        let record @ Record { inline, bulk, place } = Record::from_bits(label as u32);
        let fits = match place {
            Place::Run => self.read.bulk_offset() + bulk <= BULK_BYTES,
            Place::Slot(_) => bulk <= SLOT_BYTES,
            Place::Buffer(buffer) => {
                buffer < BUFFERS && bulk <= RECORD_BYTES && !self.buffers.contains(&buffer)
            }
        };
        let is_valid = fits && inline <= INLINE_BYTES && inline + bulk > 0;
        if is_valid { Ok(Some(record)) } else { Err(corrupt()) }
    }

    /// Writes `head` to the record's cell, and then stores the cell's label. Returns the record's
    /// length.
    #[inline(always)]
    fn publish(&mut self, head: &[u8], record: Record) -> usize {
        let cell = self.written.cells;
        self.ours.write_inline(cell, 0, head);
        self.written = self.written.after(record);
        let label = u64::from(self.written.cells) << 32 | u64::from(record.to_bits());
        self.ours.label(cell).store(label, SeqCst);
        self.grant(WISH_DATA);
        record.inline + record.bulk
    }

    /// Lends the peer a slot that holds `payload`. Returns `None` if the segment cannot be made or
    /// passed, or has no slot for this payload.
    fn lend(&mut self, payload: &[u8], multicast: Multicast<'_>) -> Option<usize> {
        let make = || B::new_region().ok().map(|(region, handle)| (Segment::new(region), handle));
        let (segment, handle) = multicast.common.get_or_make(make)?.as_mut()?;
        let reader = self.reader.get_or_insert_with(|| {
            self.bell.pass_region(handle).ok().map(|()| segment.add_reader(self.theirs.clone()))
        });
        segment.lend((*reader)?, multicast.number, payload)
    }

    #[cold]
    fn map_their_segment(&mut self) -> io::Result<()> {
        let [memory, _] = self.bell.passed_region()?.sides();
        self.their_segment = Some(memory);
        Ok(())
    }

    /// Wakes the peer if it is asleep with this `wish`. The peer stores its wish and then looks at
    /// the ring, while we change the ring and then look at the wish. All four accesses are
    /// `SeqCst`, so at least one end sees what the other end wrote.
    #[inline]
    fn grant(&mut self, wish: u64) {
        let wishes = self.theirs.wishes();
        if wishes.load(SeqCst) & wish != 0 && wishes.swap(0, SeqCst) != 0 {
            self.bell.ring();
        }
    }
}

#[cold]
fn corrupt() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the shared memory holds an impossible index")
}

impl<B: Bell> Link for RingLink<B> {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        let (head, body) =
            if head.len() > INLINE_BYTES { (&head[..INLINE_BYTES], &[][..]) } else { (head, body) };
        let is_short = head.len() + body.len() <= INLINE_BYTES;
        let wanted = if is_short { 0 } else { body.len().min(RECORD_BYTES) };
        if self.room().is_none_or(|room| room < wanted) {
            self.read_receipt()?;
        }
        let Some(room) = self.room().filter(|&room| room > 0 || is_short) else {
            crossed(if self.room().is_none() { "CELLS" } else { "BULK_BYTES" }, true);
            return repeat_failure(&self.ended).map(|()| 0);
        };
        let mut record = Record { inline: head.len(), bulk: wanted.min(room), place: Place::Run };
        // The reader is polling the cell, so it is written last and in one go.
        if is_short {
            self.ours.write_inline(self.written.cells, head.len(), body);
            record.inline += body.len();
        } else if let Some(buffer) = self.buffers.pop() {
            record.place = Place::Buffer(buffer);
            let bytes = &body[..record.bulk];
            self.stores.write(bytes.len(), |way| self.ours.write_buffer(buffer, bytes, way));
        } else {
            let (offset, bytes) = (self.written.bulk_offset(), &body[..record.bulk]);
            self.stores.write(bytes.len(), |way| self.ours.write_bulk(offset, bytes, way));
        }
        Ok(self.publish(head, record))
    }

    fn multicast(&mut self, head: &[u8], body: &[u8], which: Multicast<'_>) -> io::Result<usize> {
        if self.room().is_none() {
            self.read_receipt()?;
        }
        let (inline, bulk) = (head.len(), body.len());
        let suits = inline <= INLINE_BYTES && inline + bulk > INLINE_BYTES && bulk <= SLOT_BYTES;
        match (suits && self.room().is_some()).then(|| self.lend(body, which)).flatten() {
            None => self.send(head, body),
            Some(slot) => Ok(self.publish(head, Record { inline, bulk, place: Place::Slot(slot) })),
        }
    }

    /// Fetches the next cell's cache line. We do not do so after every send, because a peer that has answered
    /// is already polling that line.
    fn expect_send(&mut self) {
        self.ours.prefetch_for_write(self.written.cells);
    }

    #[inline]
    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        if self.reading.is_none()
            && let Some(record) = self.next_record()?
        {
            if matches!(record.place, Place::Slot(_)) && self.their_segment.is_none() {
                self.map_their_segment()?;
            }
            self.reading = Some((record, 0));
            // A send usually follows a receive. Without the prefetch, that send would stall for its
            // cell's cache line while the peer waits.
            self.ours.prefetch_for_write(self.written.cells);
        }
        let Some((record, consumed)) = self.reading else {
            return repeat_failure(&self.ended).map(|()| &[][..]);
        };
        let Some(done) = consumed.checked_sub(record.inline) else {
            return Ok(self.theirs.inline(self.read.cells, consumed, record.inline - consumed));
        };
        let rest = record.bulk - done;
        Ok(match (record.place, &self.their_segment) {
            (Place::Buffer(buffer), _) => self.ours.buffer(buffer, done, rest),
            (Place::Slot(slot), Some(segment)) => segment.bulk(slot * SLOT_BYTES + done, rest),
            _ => self.theirs.bulk(self.read.bulk_offset() + done, rest),
        })
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        let Some((record, consumed)) = &mut self.reading else { return };
        *consumed += count;
        if *consumed == record.inline + record.bulk {
            match record.place {
                Place::Run => {}
                Place::Slot(_) => {
                    let returned = self.ours.returned();
                    returned.store(returned.load(Relaxed).wrapping_add(1), Release);
                }
                Place::Buffer(buffer) => self.buffers.push(buffer),
            }
            let before = self.read;
            (self.read, self.reading) = (before.after(*record), None);
            if self.read.sector() != before.sector() {
                let receipt = u64::from(self.read.cells) << 32 | u64::from(self.read.bulk);
                self.ours.receipt().store(receipt, SeqCst);
                self.grant(WISH_ROOM);
            }
        }
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        let wishes = u64::from(interest.data) * WISH_DATA + u64::from(interest.room) * WISH_ROOM;
        self.ours.wishes().store(wishes, SeqCst);
        let has_data = || self.reading.is_some() || !matches!(self.next_record(), Ok(None));
        if interest.data && has_data() {
            return Poll::Ready(());
        }
        if interest.room && (self.read_receipt().is_err() || self.room() > Some(0)) {
            return Poll::Ready(());
        }
        self.bell.poll_rung(cx).map(|outcome| self.ended = outcome.err())
    }

    fn disarm(&mut self) {
        self.ours.wishes().store(0, Relaxed);
        self.bell.disarm();
    }

    /// There is nothing to wait for, since the peer's mapping keeps what we wrote.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
    }
}
