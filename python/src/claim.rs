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

    fn overlap(&self, Range { start, end }: Range<usize>) -> bool {
        let nearby = self.ends.range((start.saturating_sub(self.longest), 0)..(end, 0));
        nearby.rev().any(|(_, &their_end)| their_end > start)
    }
}

/// The ranges that calls read, and the ranges that calls write.
static CLAIMED: Mutex<[Ranges; 2]> = Mutex::new([Ranges::new(), Ranges::new()]);

/// A call's right to read or write a range of memory. Dropping the claim releases the range.
pub struct Claim {
    key: (usize, u64),
    writes: bool,
}

impl Claim {
    /// Returns `None` if the claim conflicts with an existing claim. The range must not be empty.
    pub fn new(range: Range<usize>, writes: bool) -> Option<Self> {
        let [read, written] = &mut *CLAIMED.lock();
        if written.overlap(range.clone()) || writes && read.overlap(range.clone()) {
            return None;
        }
        let ours = if writes { written } else { read };
        ours.longest = range.len().max(if ours.ends.is_empty() { 0 } else { ours.longest });
        ours.serial += 1;
        let key = (range.start, ours.serial);
        ours.ends.insert(key, range.end);
        Some(Self { key, writes })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        CLAIMED.lock()[usize::from(self.writes)].ends.remove(&self.key);
    }
}

/// Drops all claims in a forked child, which has none of the calls that made them.
pub fn forget_all() {
    if let Some(mut claimed) = CLAIMED.try_lock() {
        claimed.iter_mut().for_each(|ranges| ranges.ends.clear());
    }
}
