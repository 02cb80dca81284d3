//! A column's count, missing count, mean and deviation.

use serde::{Deserialize, Serialize};

/// What [`Quantiles`](super::Quantiles) knows of a column besides its digest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Statistics {
    pub count: u64,
    pub missing: u64,
    pub moments: Moments,
}

impl Statistics {
    pub fn merge(self, other: Self) -> Self {
        Self {
            count: self.count.saturating_add(other.count),
            missing: self.missing.saturating_add(other.missing),
            moments: self.moments.merge(other.moments),
        }
    }
}

/// The weighted mean and standard deviation of some values. The default stands for no values.
///
/// No value is ever squared, only its scaled distance from a mean. So a large offset, as timestamps
/// have, costs no precision, and no finite value overflows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(super) struct Moments {
    pub weight: f64,
    /// The sum of the squares of the weights, which shows whether a few rows outweigh the others.
    pub squared_weight: f64,
    pub mean: f64,
    /// What was lost in rounding the mean. Merging needs it if the values differ only in their last bits.
    pub mean_error: f64,
    pub deviation: f64,
}

impl Moments {
    /// The moments of items that ascend by value. `split` gives an item's value and its positive weight.
    pub fn of_sorted<T>(sorted: &[T], split: impl Fn(&T) -> (f64, f64)) -> Self {
        let (Some(first), Some(last)) = (sorted.first(), sorted.last()) else {
            return Self::default();
        };
        let (least, most) = (split(first).0, split(last).0);
        // Scaling by a power of two is exact.
        let magnitude = least.abs().max(most.abs()).clamp(1e-300, 1e300);
        let unit = f64::from_bits(magnitude.to_bits() & f64::INFINITY.to_bits());
        let scale = unit.recip();
        let [weight, squared_weight, sum] = sums(sorted, |item| {
            let (value, weight) = split(item);
            [weight, weight * weight, weight * (value * scale)]
        });
        let center = (sum / weight).max(least * scale).min(most * scale);
        let [offset, square] = sums(sorted, |item| {
            let (value, weight) = split(item);
            let distance = value * scale - center;
            [weight * distance, weight * distance * distance]
        })
        .map(|sum| sum / weight);
        let (mean, mean_error) = add_exactly(center * unit, offset * unit);
        let deviation = ((square - offset * offset).max(0.0).sqrt() * unit).min(f64::MAX);
        Self { weight, squared_weight, mean, mean_error, deviation }
    }

    /// The moments of both sets of values, by the formula of Chan, Golub and LeVeque.
    pub fn merge(self, other: Self) -> Self {
        let (heavy, light) =
            if self.weight >= other.weight { (self, other) } else { (other, self) };
        if light.weight == 0.0 {
            return heavy;
        }
        let weight = heavy.weight + light.weight;
        let [heavy_share, light_share] = [heavy.weight / weight, light.weight / weight];
        // The whole distance between two finite means may overflow.
        let half_distance =
            (light.mean / 2.0 - heavy.mean / 2.0) + (light.mean_error - heavy.mean_error) / 2.0;
        let step = half_distance * (2.0 * light_share);
        let (mean, mean_error) = add_exactly(heavy.mean, step + heavy.mean_error);
        let within =
            (heavy.deviation * heavy_share.sqrt()).hypot(light.deviation * light_share.sqrt());
        let between = half_distance * (2.0 * (heavy_share * light_share).sqrt());
        let squared_weight = heavy.squared_weight + light.squared_weight;
        let deviation = within.hypot(between).min(f64::MAX);
        Self { weight, squared_weight, mean, mean_error, deviation }
    }

    pub fn is_valid(&self) -> bool {
        let sizes = [self.weight, self.squared_weight, self.deviation];
        sizes.iter().all(|size| (0.0..f64::INFINITY).contains(size))
            && self.mean.is_finite()
            && self.mean_error.is_finite()
    }
}

/// The rounded sum, and what the rounding lost. That error is exact if `base` is the larger in magnitude,
/// which is the case in which it matters.
fn add_exactly(base: f64, step: f64) -> (f64, f64) {
    let sum = base + step;
    (sum, step - (sum - base))
}

/// Adds up the `terms` of all items. It keeps several running sums, so that an addition need not wait for
/// the one before it.
fn sums<T, const N: usize>(items: &[T], terms: impl Fn(&T) -> [f64; N]) -> [f64; N] {
    const LANES: usize = 4;
    let mut lanes = [[0.0; LANES]; N];
    let mut add = |items: &[T]| {
        for (lane, item) in items.iter().enumerate() {
            lanes.iter_mut().zip(terms(item)).for_each(|(sums, term)| sums[lane] += term);
        }
    };
    let (chunks, rest) = items.as_chunks::<LANES>();
    chunks.iter().for_each(|chunk| add(chunk));
    add(rest);
    lanes.map(|sums| sums.iter().sum())
}
