//! What a rank keeps of one column while values arrive.

use serde::{Deserialize, Serialize};

use super::summary::{Summary, Tolerance};

/// From here on an `f32` cannot tell all whole numbers apart.
pub(super) const CATEGORY_LIMIT: u32 = 1 << 24;

/// What the values of a column mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ColumnKind {
    /// Finite numbers.
    Numeric,
    /// Codes of categories: whole numbers from 0 to 2^24 - 1. Each gets a bin.
    Categorical,
}

/// How finely a sketch summarises, and how it spends the error that it may make.
///
/// A cut is off by half a gap, so gaps of 1/8 of a bin keep it within 1/16. A rank uses half of
/// that on its own rows and leaves half for the merges between ranks.
#[derive(Clone, Copy, Debug)]
pub(super) struct Precision {
    /// A rank's total weight over its widest gap.
    steps: usize,
}

impl Precision {
    pub fn for_bins(bins: usize) -> Self {
        // Few bins would otherwise give quantiles too coarse to be of use, and save next to nothing.
        Self { steps: 16 * bins.max(64) }
    }

    pub fn local(self) -> Tolerance {
        Tolerance(1.0 / self.steps as f64)
    }

    /// For a summary of `ranks` out of `world_size`. Each level of the tree gets an equal part of
    /// the allowance, since a merge can only shed entries by widening gaps.
    pub fn merged(self, ranks: usize, world_size: usize) -> Tolerance {
        let climbed = (ranks as f64).log2() / (world_size.max(2) as f64).log2();
        Tolerance(self.local().0 * (1.0 + climbed))
    }

    /// Columns are merged a few at a time, so that a message does not grow with the table's width.
    pub fn columns_per_merge(self) -> usize {
        const STEPS_PER_MERGE: usize = 1 << 20;
        (STEPS_PER_MERGE / self.steps).max(1)
    }

    /// Values to collect before a sort: enough to make the merge that follows cheap beside it.
    fn pending_limit(self) -> usize {
        8 * self.steps
    }
}

/// All that cuts depend on in one column.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Digest {
    Numeric(Summary),
    Categorical { largest_code: u32 },
}

impl Digest {
    pub fn kind(&self) -> ColumnKind {
        match self {
            Self::Numeric(_) => ColumnKind::Numeric,
            Self::Categorical { .. } => ColumnKind::Categorical,
        }
    }

    pub fn is_valid(&self) -> bool {
        match self {
            Self::Numeric(summary) => summary.is_valid(),
            Self::Categorical { largest_code } => *largest_code < CATEGORY_LIMIT,
        }
    }

    /// Takes in a digest of the same kind.
    pub fn absorb(&mut self, other: &Self, tolerance: Tolerance) {
        match (self, other) {
            (Self::Numeric(ours), Self::Numeric(theirs)) => {
                *ours = ours.merge(theirs, tolerance);
            }
            (Self::Categorical { largest_code }, Self::Categorical { largest_code: theirs }) => {
                *largest_code = (*largest_code).max(*theirs);
            }
            _ => debug_assert!(false, "kinds are compared before any merge"),
        }
    }
}

/// A digest, and the numbers that are not yet in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Column {
    digest: Digest,
    /// Values of weight 1, kept apart since they sort much faster alone.
    plain: Vec<f32>,
    weighted: Vec<(f32, f64)>,
}

impl Column {
    pub fn new(kind: ColumnKind) -> Self {
        let digest = match kind {
            ColumnKind::Numeric => Digest::Numeric(Summary::default()),
            ColumnKind::Categorical => Digest::Categorical { largest_code: 0 },
        };
        Self { digest, plain: Vec::new(), weighted: Vec::new() }
    }

    pub fn kind(&self) -> ColumnKind {
        self.digest.kind()
    }

    pub fn pending(&self) -> usize {
        self.plain.len() + self.weighted.len()
    }

    pub fn is_valid(&self) -> bool {
        let is_valid =
            |&(value, weight): &(f32, f64)| value.is_finite() && weight.is_finite() && weight > 0.0;
        self.digest.is_valid()
            && self.plain.iter().all(|value| value.is_finite())
            && self.weighted.iter().all(is_valid)
    }

    /// Counts `value`, or returns false if no column of this kind can hold it.
    #[inline(always)]
    #[must_use]
    pub fn push(&mut self, value: f32, weight: f64, precision: Precision) -> bool {
        if !value.is_finite() {
            return value.is_nan();
        }
        if let Digest::Categorical { largest_code } = &mut self.digest {
            let code = value as u32;
            *largest_code = code.max(*largest_code);
            return code as f32 == value && code < CATEGORY_LIMIT;
        }
        // Adding zero turns -0 into +0, so that the order of arrival cannot show in a cut's bits.
        let value = value + 0.0;
        if weight == 1.0 {
            self.plain.push(value);
        } else if weight > 0.0 {
            self.weighted.push((value, weight));
        }
        if self.pending() >= precision.pending_limit() {
            self.flush(precision);
        }
        true
    }

    #[inline(never)]
    fn flush(&mut self, precision: Precision) {
        let Digest::Numeric(summary) = &mut self.digest else { return };
        if !self.plain.is_empty() {
            if !self.plain.is_sorted() {
                radsort::sort(&mut self.plain);
            }
            *summary = summary.merge_sorted(&self.plain, |&value| (value, 1.0), precision.local());
            self.plain.clear();
        }
        if !self.weighted.is_empty() {
            if !self.weighted.is_sorted_by_key(|&(value, _)| value) {
                radsort::sort_by_key(&mut self.weighted, |&(value, _)| value);
            }
            *summary = summary.merge_sorted(&self.weighted, |&item| item, precision.local());
            self.weighted.clear();
        }
    }

    /// The digest of every value so far. Asking does not change later answers.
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
            Digest::Numeric(summary) => summary.values().len(),
            Digest::Categorical { .. } => 0,
        }
    }

    #[test]
    fn ten_times_the_rows_add_little_in_any_order() {
        let precision = Precision::for_bins(64);
        let mut rng = fastrand::Rng::with_seed(1);
        let sign = |row: u32| if row.is_multiple_of(2) { 1.0 } else { -1.0 };
        let orders: [(&str, &mut dyn FnMut(u32) -> f32); 5] = [
            ("random", &mut |_| rng.f32()),
            ("ascending", &mut |row| row as f32),
            ("descending", &mut |row| -(row as f32)),
            ("sawtooth", &mut |row| (row % 30_011) as f32 + row as f32 / 1e6),
            // The hardest known: each value lands in the gap that the last ones left.
            ("closing in", &mut |row| sign(row) * (2e6 - row as f32)),
        ];
        for (order, value) in orders {
            let mut column = Column::new(ColumnKind::Numeric);
            let [early, late] = [0..100_000, 100_000..1_000_000].map(|mut rows| {
                assert!(rows.all(|row| column.push(value(row), 1.0, precision)));
                entries(&column.digest)
            });
            assert!(late <= 2 * early, "{order}: {early} entries grew to {late}");
            assert!(late <= 8 * precision.steps, "{order}: {late} entries");
        }
    }

    #[test]
    fn a_summary_grows_with_the_depth_of_the_tree_and_not_its_width() {
        let precision = Precision::for_bins(64);
        let mut rng = fastrand::Rng::with_seed(2);
        let mut one_rank = |_| {
            let mut column = Column::new(ColumnKind::Numeric);
            assert!((0..10_000).all(|_| column.push(rng.f32(), 1.0, precision)));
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
