//! What a rank keeps of one column while values arrive.

use serde::{Deserialize, Serialize};

use super::digest::{CATEGORY_LIMIT, Content, Digest};
use super::summary::{Summary, Tolerance};

/// How finely a sketch summarises, and how it divides the error that it may make.
///
/// A cut is off by at most half a gap, so gaps of 1/8 of a bin keep the cut within 1/16 of a bin. A rank
/// uses half of that allowance on its own rows, and leaves half for the merges between ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Precision {
    bins: usize,
}

impl Precision {
    /// A bin's weight divided by the widest gap in a rank's own summary.
    const GAPS_PER_BIN: usize = 16;

    pub fn for_bins(bins: usize) -> Self {
        // A summary for fewer bins would give quantiles too coarse to use, and would save little memory.
        Self { bins: bins.max(64) }
    }

    fn gaps(self) -> usize {
        Self::GAPS_PER_BIN * self.bins
    }

    pub fn local(self) -> Tolerance {
        Tolerance { share: 1.0 / Self::GAPS_PER_BIN as f64, bins: self.bins }
    }

    /// The tolerance for a summary that covers `ranks` of the `world_size` ranks. Each level of the tree
    /// of merges gets an equal part of the allowance, since a merge can drop entries only by widening gaps.
    pub fn merged(self, ranks: usize, world_size: usize) -> Tolerance {
        let climbed = (ranks as f64).log2() / (world_size.max(2) as f64).log2();
        Tolerance { share: self.local().share * (1.0 + climbed), ..self.local() }
    }

    /// Columns are merged a few at a time, so that a message does not grow with the table's width.
    pub fn columns_per_merge(self) -> usize {
        const GAPS_PER_MERGE: usize = 1 << 20;
        (GAPS_PER_MERGE / self.gaps()).max(1)
    }

    /// The number of values to collect before a sort. With this many, the merge that follows costs little
    /// compared with the sort.
    fn pending_limit(self) -> usize {
        8 * self.gaps()
    }
}

/// Numbers that wait to be sorted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Pending<T> {
    /// Values of weight 1, kept apart since they sort much faster alone.
    pub plain: Vec<T>,
    pub weighted: Vec<(T, f64)>,
}

impl<T: Copy + PartialOrd + Into<f64> + radsort::Key> Pending<T> {
    fn len(&self) -> usize {
        self.plain.len() + self.weighted.len()
    }

    fn is_valid(&self) -> bool {
        let is_finite = |value: &T| (*value).into().is_finite();
        let is_valid =
            |(value, weight): &(T, f64)| is_finite(value) && weight.is_finite() && *weight > 0.0;
        self.plain.iter().all(is_finite) && self.weighted.iter().all(is_valid)
    }

    #[inline(always)]
    fn push(&mut self, value: T, weight: f64) {
        if weight == 1.0 {
            self.plain.push(value);
        } else {
            self.weighted.push((value, weight));
        }
    }

    fn drain_into(&mut self, summary: &mut Summary, tolerance: Tolerance) {
        if !self.plain.is_empty() {
            if !self.plain.is_sorted() {
                radsort::sort(&mut self.plain);
            }
            *summary = summary.merge_sorted(&self.plain, |&value| (value.into(), 1.0), tolerance);
            self.plain.clear();
        }
        if !self.weighted.is_empty() {
            if !self.weighted.is_sorted_by_key(|&(value, _)| value) {
                radsort::sort_by_key(&mut self.weighted, |&(value, _)| value);
            }
            let split = |&(value, weight): &(T, f64)| (value.into(), weight);
            *summary = summary.merge_sorted(&self.weighted, split, tolerance);
            self.weighted.clear();
        }
    }
}

/// A digest, and the numbers that are not yet in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Column {
    digest: Digest,
    /// The values that an `f32` holds exactly. They sort twice as fast as `f64` values.
    narrow: Pending<f32>,
    wide: Pending<f64>,
    /// The number of values in `narrow` and `wide` together.
    pending: usize,
}

impl Column {
    pub fn new(content: Content) -> Self {
        Self::from_parts(Digest::new(content), Pending::default())
    }

    pub fn from_parts(digest: Digest, narrow: Pending<f32>) -> Self {
        Self { digest, pending: narrow.len(), narrow, wide: Pending::default() }
    }

    pub fn content(&self) -> Content {
        self.digest.content()
    }

    pub fn pending(&self) -> usize {
        self.pending
    }

    pub fn is_valid(&self) -> bool {
        self.digest.is_valid()
            && self.narrow.is_valid()
            && self.wide.is_valid()
            && self.pending == self.narrow.len() + self.wide.len()
    }

    /// Changes a column that has no values yet into a column of times, durations or text.
    pub fn adopt(&mut self, content: Content) {
        let may_become = matches!(
            (self.content(), content),
            (Content::Numbers, Content::Times | Content::Durations | Content::Labels)
                | (Content::Codes, Content::Labels)
        );
        if may_become && self.pending == 0 && self.digest.is_empty() {
            *self = Self::new(content);
        }
    }

    /// Counts the categories of a column of text, or returns false if there are too many.
    #[must_use]
    pub fn push_labels<'a>(&mut self, labels: impl Iterator<Item = &'a str>) -> bool {
        let Digest::Labels(known) = &mut self.digest else { return false };
        for label in labels {
            if !known.contains(label) {
                known.insert(label.to_owned());
            }
        }
        self.digest.is_valid()
    }

    /// Counts `value`, or returns false if no column of this kind can hold it.
    #[inline(always)]
    #[must_use]
    pub fn push(&mut self, value: f64, weight: f64, precision: Precision) -> bool {
        let narrow = value as f32;
        // Testing the narrow value first leaves a batch of `f32` with a single test.
        if !narrow.is_finite() && !value.is_finite() {
            return value.is_nan();
        }
        match &mut self.digest {
            Digest::Numbers { .. } => {}
            Digest::Codes { count } => {
                let code = value as u32;
                *count = code.saturating_add(1).max(*count);
                return f64::from(code) == value && code < CATEGORY_LIMIT;
            }
            Digest::Labels(_) => return false,
        }
        if weight > 0.0 {
            if f64::from(narrow) == value {
                // Adding zero turns -0 into +0, so that the order of arrival cannot show in a cut.
                self.narrow.push(narrow + 0.0, weight);
            } else {
                self.wide.push(value, weight);
            }
            self.pending += 1;
            if self.pending >= precision.pending_limit() {
                self.flush(precision);
            }
        }
        true
    }

    #[inline(never)]
    fn flush(&mut self, precision: Precision) {
        let Self { digest: Digest::Numbers { summary, is_wide, .. }, narrow, wide, pending } = self
        else {
            return;
        };
        if wide.len() == 0 {
            narrow.drain_into(summary, precision.local());
        } else {
            *is_wide = true;
            wide.plain.extend(narrow.plain.drain(..).map(f64::from));
            wide.weighted.extend(narrow.weighted.drain(..).map(|(v, weight)| (v.into(), weight)));
            wide.drain_into(summary, precision.local());
        }
        *pending = 0;
    }

    /// The digest of every value so far. It flushes a copy, so that the call does not affect later digests.
    pub fn digest(&self, precision: Precision) -> Digest {
        let mut copy = self.clone();
        copy.flush(precision);
        copy.digest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entries(digest: &Digest) -> usize {
        match digest {
            Digest::Numbers { summary, .. } => summary.values().len(),
            _ => 0,
        }
    }

    #[test]
    fn ten_times_the_rows_add_little_in_any_order() {
        let precision = Precision::for_bins(64);
        let mut rng = fastrand::Rng::with_seed(1);
        let sign = |row: u32| if row.is_multiple_of(2) { 1.0 } else { -1.0 };
        let orders: [(&str, &mut dyn FnMut(u32) -> f32); 6] = [
            ("random", &mut |_| rng.f32()),
            ("mostly zero", &mut |row| if row % 10 == 0 { (row as f32).sin() } else { 0.0 }),
            ("ascending", &mut |row| row as f32),
            ("descending", &mut |row| -(row as f32)),
            ("sawtooth", &mut |row| (row % 30_011) as f32 + row as f32 / 1e6),
            // The hardest known: each value lands in the gap that the last ones left.
            ("closing in", &mut |row| sign(row) * (2e6 - row as f32)),
        ];
        for (order, value) in orders {
            let mut column = Column::new(Content::Numbers);
            let [early, late] = [0..100_000, 100_000..1_000_000].map(|mut rows| {
                assert!(rows.all(|row| column.push(value(row).into(), 1.0, precision)));
                entries(&column.digest)
            });
            assert!(late <= 2 * early, "{order}: {early} entries grew to {late}");
            assert!(late <= 8 * precision.gaps(), "{order}: {late} entries");
        }
    }

    #[test]
    fn a_summary_grows_with_the_depth_of_the_tree_and_not_its_width() {
        let precision = Precision::for_bins(64);
        let mut rng = fastrand::Rng::with_seed(2);
        let mut one_rank = |_| {
            let mut column = Column::new(Content::Numbers);
            assert!((0..10_000).all(|_| column.push(rng.f32().into(), 1.0, precision)));
            column.digest(precision)
        };
        let mut level: Vec<Digest> = (0..256).map(&mut one_rank).collect();
        let local = entries(&level[0]);
        for depth in 1..=8 {
            let merge = |pair: &mut [Digest]| {
                let mut merged = pair[0].clone();
                merged.absorb(&pair[1], precision.merged(1 << depth, 256));
                merged
            };
            level = level.chunks_mut(2).map(merge).collect();
            let merged = entries(&level[0]);
            assert!(merged <= 8 * local, "{local} entries grew to {merged} at depth {depth}");
        }
    }
}
