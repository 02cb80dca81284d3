//! A *segment* is shared memory in which a rank writes a payload once, for several ranks of its host to
//! read. That shortens an all-gather, and more so the more ranks there are.
//!
//! A segment has a few slots, which are filled in turn. A link *lends* a slot with a record that names
//! it, and each reader counts the slots that it has returned. The writer never waits for a slot: if the
//! next slot is still lent, the payload goes through the link's own ring. So a slow reader holds up no
//! other link.

use std::sync::atomic::Ordering::Acquire;

use super::region::{BULK_BYTES, Region, SLOTS, Side};
use super::stores::Stores;

pub(super) const SLOT_BYTES: usize = BULK_BYTES / SLOTS;

pub(super) struct Segment {
    memory: Side,
    stores: Stores,
    readers: Vec<Reader>,
    /// The slot that was filled last, and the number of its payload.
    slot: usize,
    latest: u64,
}

struct Reader {
    side: Side,
    /// How many slots this reader has been lent, and how many it had returned when we last looked.
    lent: u64,
    returned: u64,
    /// For each slot, the count that `returned` must reach before this reader is done with the
    /// slot.
    loans: [u64; SLOTS],
}

impl Reader {
    #[inline]
    fn has_returned(&mut self, slot: usize) -> bool {
        if self.returned < self.loans[slot] {
            self.returned = self.side.returned().load(Acquire);
        }
        self.returned >= self.loans[slot]
    }
}

impl Segment {
    pub fn new(region: Region) -> Self {
        let [memory, _] = region.sides();
        Self { memory, stores: Stores::default(), readers: Vec::new(), slot: 0, latest: 0 }
    }

    /// Takes the reader's side of its link, and returns the index by which to [`lend`](Self::lend) to it.
    pub fn add_reader(&mut self, side: Side) -> usize {
        self.readers.push(Reader { side, lent: 0, returned: 0, loans: [0; SLOTS] });
        self.readers.len() - 1
    }

    /// Lends `reader` the slot that holds payload `number`. A new payload is first written to the
    /// next slot. Returns `None` if that slot is not free, or if the payload is older than the
    /// latest.
    #[inline]
    pub fn lend(&mut self, reader: usize, number: u64, payload: &[u8]) -> Option<usize> {
        let next = (self.slot + 1) % SLOTS;
        if number > self.latest && self.readers.iter_mut().all(|it| it.has_returned(next)) {
            let write = |way| self.memory.write_bulk(next * SLOT_BYTES, payload, way);
            self.stores.write(payload.len(), write);
            (self.slot, self.latest) = (next, number);
        }
        (number == self.latest).then(|| {
            let reader = &mut self.readers[reader];
            reader.lent += 1;
            reader.loans[self.slot] = reader.lent;
            self.slot
        })
    }
}
