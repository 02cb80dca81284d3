//! The weighted quantile summary of one column: Greenwald and Khanna's rank bounds, with weights.
//!
//! A summary keeps some of the values it has seen, always the smallest and the largest, and for
//! each it bounds the weight that lies below. The *gap* between two neighbours is the most weight
//! that can lie strictly between them. Everything rests on three facts:
//!
//! - Merging adds gaps as it adds weights, so it never widens them as a share of the total.
//! - Thinning drops a value only if the gap this opens is within the [`Tolerance`].
//! - A query is off by at most half a gap.
//!
//! So the error is fixed in advance, and it is the size that adapts to the input.

use bytemuck::{Pod, Zeroable};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// The widest gap allowed, as a share of a summary's total weight.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tolerance(pub f64);

impl Tolerance {
    /// Thinning so few values would gain little, and left whole they give exact answers.
    fn spares(self, values: usize) -> bool {
        values as f64 * self.0 <= 1.0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C, packed(4))]
struct Entry {
    value: f32,
    /// Weight known to lie on the value itself.
    weight: f64,
    least_below: f64,
    most_below: f64,
}

impl Entry {
    fn least_through(&self) -> f64 {
        self.least_below + self.weight
    }

    /// This entry in a union with other values, of which `least` to `most` lies below it.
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
    /// The summary of both inputs together. The order of the two does not matter.
    pub fn merge(&self, other: &Self, tolerance: Tolerance) -> Self {
        let size = Size { values: other.entries.len(), weight: other.total_weight() };
        self.merge_entries(other.entries.iter().copied(), size, tolerance)
    }

    /// This summary with more values: `sorted` ascends, and `split` gives an item's value and its
    /// weight, which is positive.
    pub fn merge_sorted<T>(
        &self,
        sorted: &[T],
        split: impl Fn(&T) -> (f32, f64),
        tolerance: Tolerance,
    ) -> Self {
        let ties = sorted.array_windows().filter(|[a, b]| split(a).0 == split(b).0).count();
        let size = Size { values: sorted.len() - ties, weight: sum_by(sorted, |x| split(x).1) };
        let mut passed = 0.0;
        let exact = sorted.chunk_by(|a, b| split(a).0 == split(b).0).map(|equal| {
            let (below, weight) = (passed, sum_by(equal, |x| split(x).1));
            passed += weight;
            Entry { value: split(&equal[0]).0, weight, least_below: below, most_below: below }
        });
        self.merge_entries(exact, size, tolerance)
    }

    fn merge_entries(
        &self,
        theirs: impl Iterator<Item = Entry>,
        size: Size,
        tolerance: Tolerance,
    ) -> Self {
        let widest_gap = if tolerance.spares(self.entries.len().max(size.values)) {
            f64::NEG_INFINITY
        } else {
            tolerance.0 * (self.total_weight() + size.weight)
        };
        let mut merged = Thinner::new(widest_gap, self.entries.len());
        let mut ours = &self.entries[..];
        let (mut ours_passed, mut theirs_passed) = (0.0, 0.0);
        for next in theirs {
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

    pub fn total_weight(&self) -> f64 {
        self.entries.last().map_or(0.0, Entry::least_through)
    }

    /// Whether it has what the other methods rely on, which a stored one may not.
    pub fn is_valid(&self) -> bool {
        let is_valid = |&Entry { value, weight, least_below, most_below }: &Entry| {
            let weights = [weight, least_below, most_below];
            value.is_finite() && weights.iter().all(|weight| (0.0..f64::INFINITY).contains(weight))
        };
        self.entries.iter().all(is_valid) && self.values().is_sorted_by(|a, b| a < b)
    }

    /// The values kept, ascending.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = f32> + ExactSizeIterator {
        self.entries.iter().map(|entry| entry.value)
    }

    /// The value whose weight below is most surely near `target`: off by at most half of a gap
    /// and half of one value's own weight, unless the target lies on the largest value.
    pub fn value_above(&self, target: f64) -> Option<f32> {
        self.nearest(target, |entry| entry.least_below)
    }

    /// The value on which `target` falls, off by at most half of a gap.
    pub fn value_at(&self, target: f64) -> Option<f32> {
        self.nearest(target, Entry::least_through)
    }

    /// The value that is least wrong at worst, if it answers for weights up to its `reach`.
    fn nearest(&self, target: f64, reach: impl Fn(&Entry) -> f64) -> Option<f32> {
        let too_low = |entry: &Entry| target - reach(entry);
        let too_high = |entry: &Entry| entry.most_below - target;
        let next = self.entries.partition_point(|entry| too_low(entry) > too_high(entry));
        match (self.entries[..next].last(), self.entries.get(next)) {
            (Some(low), Some(high)) if too_high(high) < too_low(low) => Some(high.value),
            (low, high) => low.or(high).map(|entry| entry.value),
        }
    }

    /// The weight below `value`, off by at most half of a gap.
    pub fn weight_below(&self, value: f32) -> f64 {
        let next = self.entries.partition_point(|entry| entry.value < value);
        let least = self.entries[..next].last().map_or(0.0, Entry::least_through);
        match self.entries.get(next) {
            Some(entry) if entry.value == value => (entry.least_below + entry.most_below) / 2.0,
            Some(entry) => (least + entry.most_below) / 2.0,
            None => least,
        }
    }
}

/// The distinct values and the total weight of what is about to be merged in.
struct Size {
    values: usize,
    weight: f64,
}

fn sum_by<T>(items: &[T], term: impl Fn(&T) -> f64) -> f64 {
    items.iter().map(term).sum()
}

/// Builds a summary from ascending entries, keeping only those that it cannot do without.
struct Thinner {
    kept: Vec<Entry>,
    /// The latest entry, whose fate depends on the next one.
    candidate: Option<Entry>,
    widest_gap: f64,
    /// The most weight that may lie below the next entry to be kept.
    reach: f64,
}

impl Thinner {
    fn new(widest_gap: f64, expected: usize) -> Self {
        let kept = Vec::with_capacity(expected + expected / 8);
        Self { kept, candidate: None, widest_gap, reach: f64::NEG_INFINITY }
    }

    #[inline(always)]
    fn offer(&mut self, entry: Entry) {
        if entry.most_below > self.reach
            && let Some(candidate) = self.candidate
        {
            self.kept.push(candidate);
            self.reach = candidate.least_through() + self.widest_gap;
        }
        self.candidate = Some(entry);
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
    ) -> (Summary, Vec<(f32, f64)>) {
        if parts == 1 {
            let (start, spread) = (rng.u32(..300), rng.u32(1..1000));
            let mut draw = |_| ((start + rng.u32(..spread)) as f32, f64::from(1 << rng.u32(..8)));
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
            let tolerance = Tolerance(1.0 / f64::from(rng.u32(4..64)));
            let (summary, values) = random_tree(rng, 12, tolerance);
            let below = |x: f32| values.iter().filter(|v| v.0 < x).map(|v| v.1).sum::<f64>();
            let total = below(f32::MAX);
            let half_gap = tolerance.0 * total / 2.0 + 1e-9;

            assert_eq!(summary.total_weight(), total, "seed {seed}");
            for entry in &summary.entries {
                let bounds = entry.least_below..=entry.most_below;
                assert!(bounds.contains(&below(entry.value)), "seed {seed}");
            }
            for _ in 0..20 {
                let probe = rng.u32(..1300) as f32;
                let error = summary.weight_below(probe) - below(probe);
                assert!(error.abs() <= half_gap, "seed {seed}");

                let target = rng.f64() * total;
                let found = summary.value_at(target).unwrap();
                let covered = below(found) - half_gap..=below(found.next_up()) + half_gap;
                assert!(covered.contains(&target), "seed {seed}");
            }
        }
    }
}
