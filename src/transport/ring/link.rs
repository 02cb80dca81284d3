//! A link made of two single-writer rings in memory that both ends can see.
//!
//! Bytes go in *records*. A record is one cell, and for anything longer than the cell holds, a run
//! of the bulk area. The writer publishes it by storing the cell's label, which carries its serial
//! number and lengths. The reader polls that label, so a small frame costs one cache line crossing
//! between cores. The reader's receipt frees the space, a sixteenth or more at a time. The writer
//! looks at it only when it seems to have run out.

use std::io;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::BoxFuture;

use super::region::{BULK_BYTES, CELLS, INLINE_BYTES, LINE_BYTES, Region, Side};
use super::stores::Stores;
use crate::protocol::handshake;
use crate::transport::{Interest, Link};

/// The most bulk bytes in a record, so that the reader can start while the writer goes on.
const RECORD_BYTES: usize = 32 * 1024;

const WISH_DATA: u64 = 1;
const WISH_ROOM: u64 = 2;

/// Wakes the other end of a ring. Dropping it tells that end that we are gone.
pub(crate) trait Bell: Send + 'static {
    fn ring(&mut self);

    /// Ready once the other end has rung; with an error once it is gone.
    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>>;

    fn disarm(&mut self) {}
}

/// A place in a ring, as wrapping counts of all that came before it.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub cells: u32,
    pub bulk: u32,
}

impl Position {
    /// The place after a record. Bulk runs start on a cache line, which suits the kernels.
    fn after(self, record: Record) -> Self {
        let bulk = self.bulk.wrapping_add(record.bulk.next_multiple_of(LINE_BYTES) as u32);
        Self { cells: self.cells.wrapping_add(1), bulk }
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

/// The bytes that a record has in its cell and in the bulk area.
#[derive(Clone, Copy)]
struct Record {
    inline: usize,
    bulk: usize,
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
        Self { ours, theirs, bell, stores, written, freed, read, reading: None, ended: None }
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
        let record =
            Record { inline: (label >> 24) as u8 as usize, bulk: label as usize & 0xff_ffff };
        let fits =
            record.inline <= INLINE_BYTES && self.read.bulk_offset() + record.bulk <= BULK_BYTES;
        if fits && record.inline + record.bulk > 0 { Ok(Some(record)) } else { Err(corrupt()) }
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
        let cell = self.written.cells;
        let mut record = Record { inline: head.len(), bulk: wanted.min(room) };
        // The reader is polling the cell, so it is written last and in one go.
        if is_short {
            self.ours.write_inline(cell, head.len(), body);
            record.inline += body.len();
        } else {
            let (offset, bytes) = (self.written.bulk_offset(), &body[..record.bulk]);
            self.stores.write(bytes.len(), |way| self.ours.write_bulk(offset, bytes, way));
        }
        self.ours.write_inline(cell, 0, head);
        self.written = self.written.after(record);
        let label =
            u64::from(self.written.cells) << 32 | (record.inline << 24 | record.bulk) as u64;
        self.ours.label(cell).store(label, SeqCst);
        self.grant(WISH_DATA);
        Ok(record.inline + record.bulk)
    }

    #[inline]
    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        if self.reading.is_none()
            && let Some(record) = self.next_record()?
        {
            self.reading = Some((record, 0));
            // A send usually follows, and would stall for the line while the peer waits.
            self.ours.prefetch_for_write(self.written.cells);
        }
        let Some((record, consumed)) = self.reading else {
            return self.check_peer().map(|()| &[][..]);
        };
        Ok(match consumed.checked_sub(record.inline) {
            None => self.theirs.inline(self.read.cells, consumed, record.inline - consumed),
            Some(done) => self.theirs.bulk(self.read.bulk_offset() + done, record.bulk - done),
        })
    }

    #[inline]
    fn consume(&mut self, count: usize) {
        let Some((record, consumed)) = &mut self.reading else { return };
        *consumed += count;
        if *consumed == record.inline + record.bulk {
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
