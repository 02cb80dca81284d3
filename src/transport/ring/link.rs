//! A link made of two single-writer rings in memory that both ends can see.
//!
//! Bytes go in *records*. A record is one cell, and for anything longer than the cell holds, a run
//! of the bulk area. The writer publishes it by storing the cell's label, which carries its serial
//! number and lengths. The reader polls that label, so a small frame costs one cache line crossing
//! between cores. The reader's receipt frees the space, a sixteenth or more at a time. The writer
//! looks at it only when it seems to have run out.
//!
//! The record of a multicast may name a slot of the writer's [`Segment`] in place of a bulk run.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::bell::Bell;
use super::region::{BULK_BYTES, CELLS, INLINE_BYTES, LINE_BYTES, Region, SLOTS, Side};
use super::segment::{SLOT_BYTES, Segment};
use super::stores::Stores;
use crate::protocol::handshake;
use crate::transport::{Interest, Link, Multicast};

/// The most bulk bytes in a record, so that the reader can start while the writer goes on.
const RECORD_BYTES: usize = 32 * 1024;

const WISH_DATA: u64 = 1;
const WISH_ROOM: u64 = 2;

/// A place in a ring, as wrapping counts of all that came before it.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub cells: u32,
    pub bulk: u32,
}

impl Position {
    /// The place after a record. Bulk runs start on a cache line, which suits the kernels.
    fn after(self, record: Record) -> Self {
        let run = if record.slot.is_none() { record.bulk.next_multiple_of(LINE_BYTES) } else { 0 };
        Self { cells: self.cells.wrapping_add(1), bulk: self.bulk.wrapping_add(run as u32) }
    }

    fn bulk_offset(self) -> usize {
        self.bulk as usize % BULK_BYTES
    }

    /// Which sixteenth of the cells and of the bulk area this is in.
    fn sector(self) -> (usize, usize) {
        (self.cells as usize / CELLS.div_ceil(16), self.bulk as usize / BULK_BYTES.div_ceil(16))
    }

    /// The cells and bulk bytes from `earlier` to here.
    fn since(self, earlier: Self) -> (usize, usize) {
        (
            self.cells.wrapping_sub(earlier.cells) as usize,
            self.bulk.wrapping_sub(earlier.bulk) as usize,
        )
    }
}

/// The bytes that a record has in its cell, and in the bulk area or else in a slot.
#[derive(Clone, Copy)]
struct Record {
    inline: usize,
    bulk: usize,
    slot: Option<usize>,
}

impl Record {
    /// The lower half of its label.
    #[inline]
    fn to_bits(self) -> u32 {
        (self.inline << 24 | self.slot.map_or(0, |slot| slot + 1) << 20 | self.bulk) as u32
    }

    #[inline]
    fn from_bits(bits: u32) -> Self {
        let bits = bits as usize;
        Self { inline: bits >> 24, bulk: bits & 0xf_ffff, slot: (bits >> 20 & 0xf).checked_sub(1) }
    }
}

pub(in crate::transport) struct RingLink<B> {
    pub(super) ours: Side,
    theirs: Side,
    bell: B,
    stores: Stores,
    pub(super) written: Position,
    /// The peer's receipt when we last looked.
    pub(super) freed: Position,
    pub(super) read: Position,
    /// The record at `read`, and how many of its bytes are consumed.
    reading: Option<(Record, usize)>,
    /// From the first multicast on: the peer's index among our segment's readers, if it could be passed.
    reader: Option<Option<usize>>,
    their_segment: Option<Side>,
    /// Why the peer will neither write nor read any more.
    ended: Option<(io::ErrorKind, String)>,
}

impl<B: Bell> RingLink<B> {
    pub fn new(region: Region, side: handshake::Side, bell: B) -> Self {
        let [first, second] = region.sides();
        let (ours, theirs) = match side {
            handshake::Side::Dialler => (first, second),
            handshake::Side::Listener => (second, first),
        };
        let (stores, written, freed, read) = Default::default();
        let (reading, reader, their_segment, ended) = (None, None, None, None);
        Self {
            ours,
            theirs,
            bell,
            stores,
            written,
            freed,
            read,
            reading,
            reader,
            their_segment,
            ended,
        }
    }

    /// How many bulk bytes the next record could have, if there is a cell for it.
    #[inline]
    fn room(&self) -> Option<usize> {
        let (cells, bulk) = self.written.since(self.freed);
        (cells < CELLS).then(|| BULK_BYTES - bulk.max(self.written.bulk_offset()))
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
    #[inline]
    fn next_record(&self) -> io::Result<Option<Record>> {
        let label = self.theirs.label(self.read.cells).load(SeqCst);
        if (label >> 32) as u32 != self.read.cells.wrapping_add(1) {
            return Ok(None);
        }
        let record @ Record { inline, bulk, slot } = Record::from_bits(label as u32);
        let fits = match slot {
            None => self.read.bulk_offset() + bulk <= BULK_BYTES,
            Some(slot) => slot < SLOTS && bulk <= SLOT_BYTES,
        };
        let is_valid = fits && inline <= INLINE_BYTES && inline + bulk > 0;
        if is_valid { Ok(Some(record)) } else { Err(corrupt()) }
    }

    /// Writes the start of a record's cell and then its label, and returns its length.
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

    /// Lends the peer a slot that holds `payload`, if all that this takes can be had.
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

    /// A sleeper stores its wish and then looks at the ring; we change the ring and then look at
    /// its wish. All four are `SeqCst`, so at least one of us sees the other.
    #[inline]
    fn grant(&mut self, wish: u64) {
        let wishes = self.theirs.wishes();
        if wishes.load(SeqCst) & wish != 0 && wishes.swap(0, SeqCst) != 0 {
            self.bell.ring();
        }
    }

    fn check_peer(&self) -> io::Result<()> {
        self.ended.as_ref().map_or(Ok(()), |(kind, why)| Err(io::Error::new(*kind, why.clone())))
    }
}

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
            return self.check_peer().map(|()| 0);
        };
        let mut record = Record { inline: head.len(), bulk: wanted.min(room), slot: None };
        // The reader is polling the cell, so it is written last and in one go.
        if is_short {
            self.ours.write_inline(self.written.cells, head.len(), body);
            record.inline += body.len();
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
            slot => Ok(self.publish(head, Record { inline, bulk, slot })),
        }
    }

    #[inline]
    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        if self.reading.is_none()
            && let Some(record) = self.next_record()?
        {
            if record.slot.is_some() && self.their_segment.is_none() {
                self.map_their_segment()?;
            }
            self.reading = Some((record, 0));
            // A send usually follows, and would stall for the line while the peer waits.
            self.ours.prefetch_for_write(self.written.cells);
        }
        let Some((record, consumed)) = self.reading else {
            return self.check_peer().map(|()| &[][..]);
        };
        let Some(done) = consumed.checked_sub(record.inline) else {
            return Ok(self.theirs.inline(self.read.cells, consumed, record.inline - consumed));
        };
        let (memory, start) = match record.slot.zip(self.their_segment.as_ref()) {
            Some((slot, segment)) => (segment, slot * SLOT_BYTES),
            None => (&self.theirs, self.read.bulk_offset()),
        };
        Ok(memory.bulk(start + done, record.bulk - done))
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        let Some((record, consumed)) = &mut self.reading else { return };
        *consumed += count;
        if *consumed == record.inline + record.bulk {
            if record.slot.is_some() {
                let returned = self.ours.returned();
                returned.store(returned.load(Relaxed).wrapping_add(1), Release);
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
        let rung = self.bell.poll_rung(cx);
        rung.map(|outcome| self.ended = outcome.err().map(|e| (e.kind(), e.to_string())))
    }

    fn disarm(&mut self) {
        self.ours.wishes().store(0, Relaxed);
        self.bell.disarm();
    }

    /// The peer's mapping keeps what we wrote.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        std::future::ready(()).boxed()
    }
}
