//! What a rank keeps of one column while values arrive.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::digest::{CATEGORY_LIMIT, Content, Digest};
use super::statistics::{Moments, Statistics};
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

    pub fn bins(self) -> usize {
        self.bins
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
    /// compared with the sort. Values with weights are merged into two summaries, so they wait for longer.
    fn pending_limit(self, weight: f64) -> usize {
        self.gaps() * if weight == 1.0 { 8 } else { 16 }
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

    fn drain_into(&mut self, summary: &mut Summary, census: &mut Census, tolerance: Tolerance) {
        // Only a federated group needs the summary of rows, so it is coarser, to cost other groups less.
        let for_rows = Tolerance { share: 2.0 * tolerance.share, ..tolerance };
        if !self.plain.is_empty() {
            if !self.plain.is_sorted() {
                radsort::sort(&mut self.plain);
            }
            let split = |&value: &T| (value.into(), 1.0);
            if let Some(rows) = &mut census.unweighted {
                *rows = rows.merge_sorted(&self.plain, split, for_rows);
            }
            *summary = summary.merge_sorted(&self.plain, split, tolerance);
            census.moments = census.moments.merge(Moments::of_sorted(&self.plain, split));
            self.plain.clear();
        }
        if !self.weighted.is_empty() {
            if !self.weighted.is_sorted_by_key(|&(value, _)| value) {
                radsort::sort_by_key(&mut self.weighted, |&(value, _)| value);
            }
            let rows = census.unweighted.as_ref().unwrap_or(summary);
            let as_row = |&(value, _): &(T, f64)| (value.into(), 1.0);
            census.unweighted = Some(rows.merge_sorted(&self.weighted, as_row, for_rows));
            let split = |&(value, weight): &(T, f64)| (value.into(), weight);
            *summary = summary.merge_sorted(&self.weighted, split, tolerance);
            census.moments = census.moments.merge(Moments::of_sorted(&self.weighted, split));
            self.weighted.clear();
        }
    }
}

/// What a column keeps for its statistics, and for a federated group's rule on the fewest rows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Census {
    /// False if the column was stored in a format that had no census, so that some rows are not in it.
    is_whole: bool,
    /// The rows that have a value, whatever their weight. Pending numbers and categories are added only by
    /// [`Column::digest`].
    pub count: u64,
    pub moments: Moments,
    /// The summary of the numbers with a weight of 1 for each, once a number has had another weight.
    pub unweighted: Option<Summary>,
    /// The rows of each code.
    codes: Vec<u64>,
    labels: BTreeMap<String, u64>,
}

impl Census {
    /// The name and the rows of each category. The name of a code is its decimal digits.
    pub fn categories(&self) -> impl Iterator<Item = (String, u64)> {
        let codes = self.codes.iter().enumerate().filter(|(_, rows)| **rows > 0);
        codes.map(|(code, &rows)| (code.to_string(), rows)).chain(self.labels.clone())
    }

    /// The statistics of the column, in a sketch that has taken this many `rows`.
    pub fn statistics(&self, rows: u64) -> Option<Statistics> {
        let Self { count, moments, .. } = *self;
        self.is_whole.then_some(Statistics { count, missing: rows.saturating_sub(count), moments })
    }

    fn add_code(&mut self, code: usize) {
        if code >= self.codes.len() {
            self.codes.resize(code + 1, 0);
        }
        self.codes[code] = self.codes[code].saturating_add(1);
    }

    fn add_rows(&mut self, rows: u64) {
        self.count = self.count.saturating_add(rows);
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
    #[serde(default)]
    census: Census,
}

impl Column {
    pub fn new(content: Content) -> Self {
        let census = Census { is_whole: true, ..Census::default() };
        Self { census, ..Self::from_parts(Digest::new(content), Pending::default()) }
    }

    /// A column that was stored without a census.
    pub fn from_parts(digest: Digest, narrow: Pending<f32>) -> Self {
        let (wide, census) = Default::default();
        Self { digest, pending: narrow.len(), narrow, wide, census }
    }

    pub fn has_counts(&self) -> bool {
        self.census.is_whole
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
            && self.census.moments.is_valid()
            && self.census.unweighted.as_ref().is_none_or(Summary::is_valid)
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
    pub fn push_labels<'a>(&mut self, labels: impl Iterator<Item = (&'a str, u64)>) -> bool {
        for (label, rows) in labels {
            match self.census.labels.get_mut(label) {
                Some(known) => *known = known.saturating_add(rows),
                None => drop(self.census.labels.insert(label.to_owned(), rows)),
            }
        }
        self.census.labels.len() <= CATEGORY_LIMIT as usize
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
                let is_code = f64::from(code) == value && code < CATEGORY_LIMIT;
                if is_code {
                    *count = (code + 1).max(*count);
                    self.census.add_code(code as usize);
                }
                return is_code;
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
            if self.pending >= precision.pending_limit(weight) {
                self.flush(precision);
            }
        } else {
            self.census.add_rows(1);
        }
        true
    }

    #[inline(never)]
    fn flush(&mut self, precision: Precision) {
        let Self { digest, narrow, wide, pending, census } = self;
        let Digest::Numbers { summary, is_wide, .. } = digest else { return };
        if wide.len() == 0 {
            narrow.drain_into(summary, census, precision.local());
        } else {
            *is_wide = true;
            wide.plain.extend(narrow.plain.drain(..).map(f64::from));
            wide.weighted.extend(narrow.weighted.drain(..).map(|(v, weight)| (v.into(), weight)));
            wide.drain_into(summary, census, precision.local());
        }
        census.add_rows(std::mem::take(pending) as u64);
    }

    /// The digest and the census of every value so far. It flushes a copy, so that the call does not
    /// affect later digests.
    pub fn digest(&self, precision: Precision) -> (Digest, Census) {
        let mut copy = self.clone();
        copy.flush(precision);
        if let Digest::Labels(labels) = &mut copy.digest {
            labels.extend(copy.census.labels.keys().cloned());
        }
        let categories = self.census.codes.iter().chain(self.census.labels.values());
        categories.for_each(|&rows| copy.census.add_rows(rows));
        (copy.digest, copy.census)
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
            column.digest(precision).0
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
