//! What a cell's label says about its record, and where records lie in a ring.

use super::region::{BUFFERS, BULK_BYTES, CELLS, LINE_BYTES, SLOTS};

/// A record has `inline` bytes in its cell, followed by `bulk` bytes in its `place`.
#[derive(Clone, Copy)]
pub(super) struct Record {
    pub inline: usize,
    pub bulk: usize,
    pub place: Place,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    /// The next run of the writer's bulk area.
    Run,
    /// A slot of the writer's segment, which the reader returns.
    Slot(usize),
    /// One of the link's buffers, which the reader keeps.
    Buffer(usize),
}

const _: () = assert!(SLOTS + BUFFERS < 1 << 7, "a label has 7 bits for the place");

impl Record {
    /// Encodes the record as the lower 32 bits of its cell's label.
    #[inline]
    pub fn to_bits(self) -> u32 {
        let place = match self.place {
            Place::Run => 0,
            Place::Slot(slot) => 1 + slot,
            Place::Buffer(buffer) => 1 + SLOTS + buffer,
        };
        (self.inline << 24 | place << 17 | self.bulk) as u32
    }

    #[inline]
    pub fn from_bits(bits: u32) -> Self {
        let bits = bits as usize;
        let place = match (bits >> 17 & 0x7f).checked_sub(1) {
            None => Place::Run,
            Some(slot @ ..SLOTS) => Place::Slot(slot),
            Some(index) => Place::Buffer(index - SLOTS),
        };
        Self { inline: bits >> 24, bulk: bits & 0x1_ffff, place }
    }
}

/// A point in a ring, given as the numbers of cells and of bulk bytes that came before it. Both
/// counts wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Position {
    pub cells: u32,
    pub bulk: u32,
}

impl Position {
    /// The point after a record. Bulk runs start on a cache line, which suits the kernels.
    #[inline]
    pub fn after(self, record: Record) -> Self {
        let run =
            if record.place == Place::Run { record.bulk.next_multiple_of(LINE_BYTES) } else { 0 };
        Self { cells: self.cells.wrapping_add(1), bulk: self.bulk.wrapping_add(run as u32) }
    }

    #[inline]
    pub fn bulk_offset(self) -> usize {
        self.bulk as usize % BULK_BYTES
    }

    /// Which sixteenth of the cells and of the bulk area this is in.
    #[inline]
    pub fn sector(self) -> (usize, usize) {
        (self.cells as usize / CELLS.div_ceil(16), self.bulk as usize / BULK_BYTES.div_ceil(16))
    }

    /// The cells and bulk bytes from `earlier` to here.
    #[inline]
    pub fn since(self, earlier: Self) -> (usize, usize) {
        (
            self.cells.wrapping_sub(earlier.cells) as usize,
            self.bulk.wrapping_sub(earlier.bulk) as usize,
        )
    }
}
