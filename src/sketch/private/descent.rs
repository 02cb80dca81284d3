//! Finds where the parties' rows lie among whole-numbered keys, by sums of counts alone.
//!
//! The search starts with the interval of all keys. In each round it divides intervals into equal parts,
//! and the parties sum their numbers of rows below each new boundary. One call serves all columns.
//!
//! Every party sees these sums, so the search must not close in on a few rows. An interval is divided only
//! if it surely holds `min_rows` rows, and into at most four parts. So a count of fewer rows is always for
//! at least a quarter of an interval that holds enough. Weights play no part, since the weight of a single
//! row would identify that row in every column.

use super::pool::Pool;
use crate::Result;

/// An interval of numbers is narrow enough when it holds this share of a bin, and of the rows between it
/// and the nearer end. A party's own summary is no finer.
const INTERVALS_PER_BIN: u64 = 16;

/// The least and the most that a number of rows may be. They differ where a party's summary has dropped
/// values.
pub(super) type Bounds = [u64; 2];

/// One party's rows of one column, each with a key.
pub(super) trait Keys: Sync {
    /// Keys have this many bits, at most 64.
    fn bits(&self) -> u32;
    fn rows(&self) -> u64;
    fn rows_below(&self, key: u64) -> Bounds;
    /// The number of bins to search for, or `None` to find every key that has `min_rows` rows.
    fn bins(&self) -> Option<usize>;
}

/// The 2^`bits` keys from `start` on, and the rows of all parties there.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub start: u64,
    bits: u32,
    below: Bounds,
    through: Bounds,
    /// Whether it got all the rows of the interval that it is a part of.
    has_all: bool,
}

impl Interval {
    pub fn last_key(&self) -> u64 {
        self.start + u64::MAX.unbounded_shr(64 - self.bits)
    }

    pub fn rows(&self) -> Bounds {
        self.rows_through(self)
    }

    /// The rows from the start of this interval to the end of the interval `last`.
    pub fn rows_through(&self, last: &Self) -> Bounds {
        let ([least_below, most_below], [least, most]) = (self.below, last.through);
        [least.saturating_sub(most_below), most.saturating_sub(least_below)]
    }

    /// Whether this is a single key that enough rows share for it to be shown.
    pub fn is_common(&self, min_rows: u64) -> bool {
        self.bits == 0 && self.rows()[0] >= min_rows
    }

    /// The first key of each part, and the bits of a part. Quarters take half as many calls as halves do.
    /// They are used where the quarters have enough rows on average, or the rows seem to share one key.
    fn parts(&self, min_rows: u64) -> (impl Iterator<Item = u64> + use<>, u32) {
        let step = if self.has_all || self.rows()[0] / 4 >= min_rows { 2 } else { 1 };
        let (start, bits) = (self.start, self.bits.saturating_sub(step));
        ((0..1 << (self.bits - bits)).map(move |part| start + (part << bits)), bits)
    }

    /// The parts that may hold rows, given the sums for the boundaries between the parts.
    fn divide(self, min_rows: u64, sums: &mut impl Iterator<Item = Bounds>) -> Vec<Self> {
        let (starts, bits) = self.parts(min_rows);
        let mut below = self.below;
        let parts = starts.map(|start| {
            let mut part = Self { start, bits, below, ..self };
            if part.last_key() < self.last_key() {
                let sum = sums.next().expect("there is a sum for each boundary");
                // Whatever a party sends, the parts cannot have more rows than the whole.
                part.through = [0, 1].map(|end| sum[end].max(below[end]).min(self.through[end]));
            }
            below = part.through;
            Self { has_all: part.rows()[0] >= self.rows()[0], ..part }
        });
        parts.filter(|part| part.rows()[1] > 0).collect()
    }
}

/// For each column, the intervals that may hold rows, in ascending order. They are the same on all parties.
pub(super) async fn descend(pool: Pool<'_>, columns: &[&dyn Keys]) -> Result<Vec<Vec<Interval>>> {
    let totals = pool.sum(columns.iter().map(|keys| keys.rows()).collect()).await?;
    let whole = |(keys, &total): (&&dyn Keys, &u64)| {
        let (bits, through) = (keys.bits(), [total; 2]);
        vec![Interval { start: 0, bits, below: [0; 2], through, has_all: true }]
    };
    let mut found: Vec<_> = columns.iter().zip(&totals).map(whole).collect();
    let mut open = Vec::from_iter((0..columns.len()).map(|column| (column, Vec::new())));
    loop {
        let mut counts = Vec::new();
        open.retain_mut(|(column, chosen)| {
            let (keys, intervals) = (columns[*column], &found[*column]);
            *chosen = choose(intervals, totals[*column], keys.bins(), pool.min_rows);
            for (interval, _) in intervals.iter().zip(&*chosen).filter(|(_, chosen)| **chosen) {
                let boundaries = interval.parts(pool.min_rows).0.skip(1);
                counts.extend(boundaries.flat_map(|key| keys.rows_below(key)));
            }
            chosen.contains(&true)
        });
        if open.is_empty() {
            return Ok(found);
        }
        let sums = pool.sum(counts).await?;
        let mut sums = sums.as_chunks().0.iter().copied();
        for (column, chosen) in &open {
            for (interval, &chosen) in std::mem::take(&mut found[*column]).into_iter().zip(chosen) {
                match chosen {
                    true => found[*column].extend(interval.divide(pool.min_rows, &mut sums)),
                    false => found[*column].push(interval),
                }
            }
        }
    }
}

/// Whether to divide each of a column's intervals.
fn choose(intervals: &[Interval], total: u64, bins: Option<usize>, min_rows: u64) -> Vec<bool> {
    // The fullest intervals are left out of a bin's size, since each may turn out to be one repeated value.
    let bin = bins.map_or(0, |bins| {
        let mut rows = Vec::from_iter(intervals.iter().map(|interval| interval.rows()[1]));
        let Some(others) = rows.len().checked_sub(bins) else { return 0 };
        rows.select_nth_unstable(others);
        rows[others..].iter().fold(total, |rest, &rows| rest.saturating_sub(rows)) / bins as u64
    });
    let is_too_full = |interval: &Interval| {
        let to_nearer_end = interval.below[0].min(total - interval.through[1]);
        let rows = interval.rows()[0];
        interval.bits > 0 && rows >= min_rows && rows > bin.min(to_nearer_end) / INTERVALS_PER_BIN
    };
    intervals.iter().map(is_too_full).collect()
}
