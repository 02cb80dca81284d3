//! Tracks the memory that unfinished calls are using, so that no call writes to memory that another call
//! reads or writes.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;

/// Ranges of addresses. `ends` maps a range's start and serial number to its end.
struct Ranges {
    ends: BTreeMap<(usize, u64), usize>,
    /// No range in `ends` is longer than this, so a search for overlaps need not look further back.
    longest: usize,
    serial: u64,
}

impl Ranges {
    const fn new() -> Self {
        Self { ends: BTreeMap::new(), longest: 0, serial: 0 }
    }

    #[inline]
    fn overlap(&self, &Range { start, end }: &Range<usize>) -> bool {
        let nearby = || self.ends.range((start.saturating_sub(self.longest), 0)..(end, 0));
        !self.ends.is_empty() && nearby().rev().any(|(_, &their_end)| their_end > start)
    }

    fn insert(&mut self, range: Range<usize>) -> (usize, u64) {
        self.longest = range.len().max(if self.ends.is_empty() { 0 } else { self.longest });
        self.serial += 1;
        self.ends.insert((range.start, self.serial), range.end);
        (range.start, self.serial)
    }
}

/// Most programs hold only a few claims at once, and a short list is quicker to search than a map.
const SLOTS: usize = 4;

/// The ranges that calls read, or else the ranges that calls write.
struct Claimed {
    /// A free slot has the range `0..0`, which overlaps nothing.
    slots: [Range<usize>; SLOTS],
    /// The ranges that found no free slot.
    rest: Ranges,
}

impl Claimed {
    const NOTHING: Self = Self { slots: [const { 0..0 }; SLOTS], rest: Ranges::new() };

    #[inline]
    fn overlap(&self, range: &Range<usize>) -> bool {
        self.slots.iter().any(|it| it.start < range.end && range.start < it.end)
            || self.rest.overlap(range)
    }
}

/// What calls read, and what calls write.
static CLAIMED: Mutex<[Claimed; 2]> = Mutex::new([Claimed::NOTHING; 2]);

/// A call's right to read or write a range of memory. Dropping the claim releases the range.
pub struct Claim {
    place: Place,
    writes: bool,
}

enum Place {
    Slot(usize),
    Rest((usize, u64)),
}

impl Claim {
    /// Returns `None` if the claim conflicts with an existing claim. The range must not be empty.
    #[inline]
    pub fn new(range: Range<usize>, writes: bool) -> Option<Self> {
        let [read, written] = &mut *CLAIMED.lock();
        if written.overlap(&range) || writes && read.overlap(&range) {
            return None;
        }
        let ours = if writes { written } else { read };
        let place = match ours.slots.iter().position(Range::is_empty) {
            Some(slot) => {
                ours.slots[slot] = range;
                Place::Slot(slot)
            }
            None => Place::Rest(ours.rest.insert(range)),
        };
        Some(Self { place, writes })
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        let ours = &mut CLAIMED.lock()[usize::from(self.writes)];
        match self.place {
            Place::Slot(slot) => ours.slots[slot] = 0..0,
            Place::Rest(key) => drop(ours.rest.ends.remove(&key)),
        }
    }
}

/// Drops all claims in a forked child, which has none of the calls that made them.
pub fn forget_all() {
    if let Some(mut claimed) = CLAIMED.try_lock() {
        for Claimed { slots, rest } in &mut *claimed {
            *slots = Claimed::NOTHING.slots;
            rest.ends.clear();
        }
    }
}
