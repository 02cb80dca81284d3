//! The weighted quantile summary of one column: Greenwald and Khanna's rank bounds, with weights.
//!
//! A summary keeps some of the values that it has seen, always including the smallest and the largest.
//! For each kept value, it bounds the weight that lies below. The *gap* between two neighbouring values
//! is the most weight that can lie strictly between them. The error bound rests on three facts:
//!
//! - A query is off by at most half a gap.
//! - Thinning drops a value only if the gap this opens is within the [`Tolerance`].
//! - Merging adds gaps, and adds at least as much to each weight that the tolerance is a share of.
//!
//! So the error is fixed in advance, and the summary's size adapts to the input.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A gap below this share of the total weight may be no more than an error of rounding.
const ROUNDING: f64 = 1e-12;

/// The widest gap allowed is `share` times the least of three weights: the weight below the gap,
/// the weight above it, and the *residual* divided by `bins`.
///
/// The residual is the weight that is left without the `bins` heaviest values. So a value that
/// holds most of a column's weight does not make the summary of the other values any coarser.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tolerance {
    pub share: f64,
    pub bins: usize,
}

impl Tolerance {
    /// Whether a summary of this many values is left whole. Thinning a few values would save little, and
    /// keeping them all gives exact answers.
    fn spares(self, values: usize) -> bool {
        values as f64 * self.share <= self.bins as f64
    }

    /// The residual of distinct values with these `weights`, or slightly less. `at_most` is an upper bound
    /// on the weight of the `bins` heaviest values together. If that bound is a small part of the total,
    /// using it saves a search for those values.
    fn residual(self, total: f64, at_most: f64, weights: impl Iterator<Item = f64>) -> f64 {
        if at_most <= total / 8.0 {
            return total - at_most;
        }
        let mut weights: Vec<f64> = weights.collect();
        let Some(light) = weights.len().checked_sub(self.bins) else { return 0.0 };
        weights.select_nth_unstable_by(light, f64::total_cmp);
        total - weights[light..].iter().sum::<f64>()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    value: f64,
    /// Weight known to lie on the value itself.
    weight: f64,
    least_below: f64,
    most_below: f64,
}

impl Entry {
    fn least_through(&self) -> f64 {
        self.least_below + self.weight
    }

    /// This entry after a merge with other values, which add a weight of `least` to `most` below it.
    fn above(self, least: f64, most: f64) -> Self {
        Self { least_below: self.least_below + least, most_below: self.most_below + most, ..self }
    }
}

/// Distinct values in ascending order, with bounds on their ranks.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Summary {
    entries: Vec<Entry>,
}

impl Summary {
    /// A summary of rows that each hold a value, its weight, and the least and the most weight
    /// below it.
    pub fn from_rows(rows: impl Iterator<Item = [f64; 4]>) -> Self {
        Self { entries: rows.map(bytemuck::cast).collect() }
    }

    /// The summary of both inputs together. The order of the two does not matter.
    pub fn merge(&self, other: &Self, tolerance: Tolerance) -> Self {
        let mut theirs = other.entries.iter().copied();
        self.merge_entries(|_, _| theirs.next(), other.size(tolerance), tolerance)
    }

    /// Returns this summary with the items of `sorted` added. The items must ascend by value. `split` gives
    /// an item's value and its weight, which must be positive.
    pub fn merge_sorted<T>(
        &self,
        sorted: &[T],
        split: impl Fn(&T) -> (f64, f64),
        tolerance: Tolerance,
    ) -> Self {
        let (mut ties, mut weight, mut heaviest, mut last) = (0, 0.0, 0.0, f64::NAN);
        for (value, its_weight) in sorted.iter().map(&split) {
            ties += usize::from(value == last);
            (weight, heaviest, last) = (weight + its_weight, larger(heaviest, its_weight), value);
        }
        let runs = sorted.chunk_by(|a, b| split(a).0 == split(b).0);
        let weights = runs.map(|equal| equal.iter().map(|item| split(item).1).sum());
        let residual =
            tolerance.residual(weight, (tolerance.bins + ties) as f64 * heaviest, weights);
        let size = Size { values: sorted.len() - ties, weight, residual };

        let (mut rest, mut passed) = (sorted, 0.0);
        let next = |value_limit: f64, weight_limit: f64| {
            let (mut value, mut weight) = split(rest.split_off_first()?);
            while let Some((next_value, next_weight)) = rest.first().map(&split) {
                if next_value == value {
                    weight += next_weight;
                } else if next_value < value_limit && passed + weight <= weight_limit {
                    (passed, value, weight) = (passed + weight, next_value, next_weight);
                } else {
                    break;
                }
                rest = &rest[1..];
            }
            let entry = Entry { value, weight, least_below: passed, most_below: passed };
            passed += weight;
            Some(entry)
        };
        self.merge_entries(next, size, tolerance)
    }

    /// Merges this summary with the entries of another side, whose size is `size`.
    ///
    /// `theirs(value, weight)` gives the other side's next entry. To save time, it may skip ahead
    /// to any entry that is less than `value` and has at most `weight` below it, since thinning
    /// would drop the entries in between.
    fn merge_entries(
        &self,
        mut theirs: impl FnMut(f64, f64) -> Option<Entry>,
        size: Size,
        tolerance: Tolerance,
    ) -> Self {
        let mut merged = Thinner::new(&self.size(tolerance), &size, tolerance);
        let mut ours = &self.entries[..];
        let (mut ours_passed, mut theirs_passed) = (0.0, 0.0);
        while let Some(next) = match ours.first() {
            Some(higher) => theirs(higher.value, merged.reach - higher.most_below),
            None => theirs(f64::INFINITY, merged.reach - ours_passed),
        } {
            while let Some(lower) = ours.first().filter(|entry| entry.value < next.value) {
                merged.offer(lower.above(theirs_passed, next.most_below));
                (ours, ours_passed) = (&ours[1..], lower.least_through());
            }
            merged.offer(match ours.first() {
                Some(same) if same.value == next.value => {
                    (ours, ours_passed) = (&ours[1..], same.least_through());
                    let both = Entry { weight: same.weight + next.weight, ..next };
                    both.above(same.least_below, same.most_below)
                }
                Some(higher) => next.above(ours_passed, higher.most_below),
                None => next.above(ours_passed, ours_passed),
            });
            theirs_passed = next.least_through();
        }
        ours.iter().for_each(|higher| merged.offer(higher.above(theirs_passed, theirs_passed)));
        merged.finish()
    }

    /// A value may weigh up to a gap more than is known. So the residual may be too large by
    /// `bins` gaps, which widens the gaps allowed by a factor of at most 1 / (1 - `share`).
    fn size(&self, tolerance: Tolerance) -> Size {
        let (weight, weights) = (self.total_weight(), self.entries.iter().map(|it| it.weight));
        let at_most = tolerance.bins as f64 * weights.clone().fold(0.0, larger);
        let residual = tolerance.residual(weight, at_most, weights);
        Size { values: self.entries.len(), weight, residual }
    }

    pub fn total_weight(&self) -> f64 {
        self.entries.last().map_or(0.0, Entry::least_through)
    }

    /// Whether the summary meets the assumptions of the other methods. A summary that was read from
    /// stored bytes may not.
    pub fn is_valid(&self) -> bool {
        let is_valid = |&Entry { value, weight, least_below, most_below }: &Entry| {
            let weights = [weight, least_below, most_below];
            value.is_finite() && weights.iter().all(|weight| (0.0..f64::INFINITY).contains(weight))
        };
        self.entries.iter().all(is_valid) && self.values().is_sorted_by(|a, b| a < b)
    }

    /// The values kept, ascending.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = f64> + ExactSizeIterator {
        self.entries.iter().map(|entry| entry.value)
    }

    /// Divides the total weight into equal `steps`, and gives the distinct values at which the
    /// second and later steps start. Each start is off by at most half of a gap and half of one
    /// value's own weight, unless it lies on the largest value.
    pub fn values_at_steps(&self, steps: u64) -> impl Iterator<Item = f64> {
        let step = self.total_weight() / steps as f64;
        // A start goes to the higher of two neighbours once it is past their middle.
        let starts_through = self.entries.array_windows().map(move |[low, high]| {
            (((low.least_below + high.most_below) / 2.0 / step) as u64).min(steps - 1)
        });
        let mut passed = 0;
        starts_through.chain([steps - 1]).zip(self.values()).filter_map(move |(starts, value)| {
            let has_start = starts > passed;
            passed = passed.max(starts);
            has_start.then_some(value)
        })
    }

    /// The value on which `target` falls, off by at most half of a gap.
    pub fn value_at(&self, target: f64) -> Option<f64> {
        let too_low = |entry: &Entry| target - entry.least_through();
        let too_high = |entry: &Entry| entry.most_below - target;
        let next = self.entries.partition_point(|entry| too_low(entry) > too_high(entry));
        match (self.entries[..next].last(), self.entries.get(next)) {
            (Some(low), Some(high)) if too_high(high) < too_low(low) => Some(high.value),
            (low, high) => low.or(high).map(|entry| entry.value),
        }
    }

    /// The weight below `value`, off by at most half of a gap.
    pub fn weight_below(&self, value: f64) -> f64 {
        let [least, most] = self.bounds_below(value);
        (least + most) / 2.0
    }

    /// The least and the most weight that may lie below `value`.
    pub fn bounds_below(&self, value: f64) -> [f64; 2] {
        let next = self.entries.partition_point(|entry| entry.value < value);
        let least = self.entries[..next].last().map_or(0.0, Entry::least_through);
        match self.entries.get(next) {
            Some(entry) if entry.value == value => [entry.least_below, entry.most_below],
            Some(entry) if next > 0 => [least, entry.most_below],
            _ => [least; 2],
        }
    }
}

/// The distinct values, the total weight and the residual of one side of a merge.
struct Size {
    values: usize,
    weight: f64,
    residual: f64,
}

/// This is faster than `f64::max`, which has to look for NaN.
fn larger(a: f64, b: f64) -> f64 {
    if a > b { a } else { b }
}

fn smaller(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

/// Builds a summary from ascending entries. It keeps only the entries that the tolerance requires.
struct Thinner {
    kept: Vec<Entry>,
    /// The latest entry. Whether it is kept depends on the next entry.
    candidate: Option<Entry>,
    /// The most weight that may lie below the next entry to be kept.
    reach: f64,
    total_weight: f64,
    share: f64,
    /// The widest gap near the upper end, as a share of the weight in the gap and above it together.
    upper_share: f64,
    /// The gap allowed far from both ends, or `None` if every entry is to be kept.
    widest_gap: Option<f64>,
}

impl Thinner {
    fn new(ours: &Size, theirs: &Size, tolerance: Tolerance) -> Self {
        let Tolerance { share, bins } = tolerance;
        let widest_gap = share * (ours.residual + theirs.residual) / bins as f64;
        Self {
            kept: Vec::with_capacity(ours.values + ours.values / 8),
            candidate: None,
            reach: f64::NEG_INFINITY,
            total_weight: ours.weight + theirs.weight,
            share,
            upper_share: share / (1.0 + share),
            widest_gap: (!tolerance.spares(ours.values.max(theirs.values))).then_some(widest_gap),
        }
    }

    #[inline(always)]
    fn offer(&mut self, entry: Entry) {
        if entry.most_below > self.reach
            && let Some(candidate) = self.candidate
        {
            self.kept.push(candidate);
            self.reach = self.reach_after(candidate);
        }
        self.candidate = Some(entry);
    }

    #[inline(always)]
    fn reach_after(&self, kept: Entry) -> f64 {
        let Some(widest_gap) = self.widest_gap else { return f64::NEG_INFINITY };
        let below = kept.least_through();
        // A heavy value can only have a bin to itself if the very next value is kept too.
        let widest_gap = if kept.weight > 8.0 * widest_gap { 0.0 } else { widest_gap };
        let near_end = smaller(self.share * below, self.upper_share * (self.total_weight - below));
        below + larger(smaller(widest_gap, near_end), ROUNDING * self.total_weight)
    }

    fn finish(mut self) -> Summary {
        self.kept.extend(self.candidate);
        Summary { entries: self.kept }
    }
}

/// Entries travel as raw bytes, like the elements of any collective.
impl Serialize for Summary {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytemuck::cast_slice(&self.entries))
    }
}

impl<'de> Deserialize<'de> for Summary {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let bytes = serde_bytes::ByteBuf::deserialize(deserializer)?;
        if bytes.len() % size_of::<Entry>() != 0 {
            return Err(de::Error::invalid_length(bytes.len(), &"whole summary entries"));
        }
        Ok(Self { entries: bytemuck::pod_collect_to_vec(&bytes) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A summary of random parts merged along a random tree, and all that went into it.
    fn random_tree(
        rng: &mut fastrand::Rng,
        parts: usize,
        tolerance: Tolerance,
    ) -> (Summary, Vec<(f64, f64)>) {
        if parts == 1 {
            let (start, spread) = (rng.u32(..300), rng.u32(1..1000));
            let mut draw = |_| {
                let value = if rng.bool() { 500 } else { start + rng.u32(..spread) };
                (f64::from(value), f64::from(1 << rng.u32(..8)))
            };
            let mut values: Vec<_> = (0..start % 200).map(&mut draw).collect();
            values.sort_by(|a, b| a.0.total_cmp(&b.0));
            return (Summary::default().merge_sorted(&values, |&item| item, tolerance), values);
        }
        let left_parts = rng.usize(1..parts);
        let (left, left_values) = random_tree(rng, left_parts, tolerance);
        let (right, right_values) = random_tree(rng, parts - left_parts, tolerance);
        assert_eq!(left.merge(&right, tolerance), right.merge(&left, tolerance));
        (left.merge(&right, tolerance), [left_values, right_values].concat())
    }

    #[test]
    fn any_tree_of_merges_keeps_true_bounds_and_answers_within_half_a_gap() {
        for seed in 0..100 {
            let rng = &mut fastrand::Rng::with_seed(seed);
            let tolerance =
                Tolerance { share: 1.0 / f64::from(rng.u32(2..8)), bins: rng.usize(2..8) };
            let (summary, values) = random_tree(rng, 12, tolerance);
            let below = |x: f64| values.iter().filter(|v| v.0 < x).map(|v| v.1).sum::<f64>();
            let total = below(f64::MAX);
            let mut weights = [0.0; 1300];
            values.iter().for_each(|&(value, weight)| weights[value as usize] += weight);
            weights.sort_by(|a, b| b.total_cmp(a));
            let Tolerance { share, bins } = tolerance;
            let bin = weights[bins..].iter().sum::<f64>() / bins as f64 / (1.0 - share);
            let half_gap = |at: f64| share * bin.min(at).min(total - at) / 2.0 + 1e-6;

            assert_eq!(summary.total_weight(), total, "seed {seed}");
            for entry in &summary.entries {
                let bounds = entry.least_below..=entry.most_below;
                assert!(bounds.contains(&below(entry.value)), "seed {seed}");
            }
            for _ in 0..20 {
                let probe = f64::from(rng.u32(..1300));
                let error = summary.weight_below(probe) - below(probe);
                assert!(error.abs() <= half_gap(below(probe)), "seed {seed}");

                let fraction = rng.f64().powi(4);
                let target = total * if rng.bool() { fraction } else { 1.0 - fraction };
                let half_gap = half_gap(target);
                let found = summary.value_at(target).unwrap();
                let covered = below(found) - half_gap..=below(found.next_up()) + half_gap;
                assert!(covered.contains(&target), "seed {seed}");
            }
        }
    }
}
