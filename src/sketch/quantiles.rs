//! The summaries of a whole table, and the cuts that follow from them.

use super::cuts::{Details, narrowed};
use super::digest::Digest;
use super::statistics::{Moments, Statistics};
use super::summary::Summary;
use super::{ColumnKind, Cuts};

/// The least distance between a column's outer bounds and its values, as in XGBoost.
const MARGIN: f32 = 1e-5;

/// Smaller steps would be lost in the rounding of a column's total weight.
const MOST_STEPS: u64 = 1 << 48;

/// The distribution of each column, from [`Sketch::quantiles`](super::Sketch::quantiles).
///
/// Answers are off by at most 1/16 of a bin's weight, and by at most 1/16 of the weight between
/// the answer and the nearer end of the column. A quantile or a weight is `None` if there is no such
/// column, or if the column is categorical.
///
/// In a federated group the answers are [coarser](super#federated-groups), and a column with too few
/// rows has no quantiles, mean or deviation. The count, missing count, mean and deviation are `None` for
/// data that was stored by a release that did not keep them.
#[derive(Clone, Debug)]
pub struct Quantiles {
    pub(super) digests: Vec<Digest>,
    pub(super) statistics: Vec<Option<Statistics>>,
    pub(super) names: Option<Vec<String>>,
    pub(super) bins: usize,
    /// Whether the bins that repeated values leave unused go to the other values. It is false for
    /// quantiles stored in format 1, since a model may depend on the cuts that they gave.
    pub(super) fills_bins: bool,
}

impl Quantiles {
    /// The names of the columns, if they have names.
    pub fn names(&self) -> Option<&[String]> {
        self.names.as_deref()
    }

    /// The kind of a column, if there is such a column.
    pub fn kind(&self, column: usize) -> Option<ColumnKind> {
        Some(self.digests.get(column)?.content().kind())
    }

    /// The number of rows that have a value in the column, whatever their weight. In a federated group,
    /// a category with too few rows counts as missing.
    pub fn count(&self, column: usize) -> Option<u64> {
        Some(self.statistics.get(column)?.as_ref()?.count)
    }

    /// The number of rows that have no value in the column.
    pub fn missing(&self, column: usize) -> Option<u64> {
        Some(self.statistics.get(column)?.as_ref()?.missing)
    }

    /// The weighted mean. `None` if the column is categorical or has no weight.
    pub fn mean(&self, column: usize) -> Option<f64> {
        self.moments(column).map(|moments| moments.mean)
    }

    /// The standard deviation, which is the root of the weighted mean of the squared distances from the
    /// [`mean`](Self::mean). It has no correction for the size of a sample.
    pub fn deviation(&self, column: usize) -> Option<f64> {
        self.moments(column).map(|moments| moments.deviation)
    }

    fn moments(&self, column: usize) -> Option<Moments> {
        Some(self.statistics.get(column)?.as_ref()?.moments).filter(|moments| moments.weight > 0.0)
    }

    /// The value below which `fraction` of the column's weight lies, rounded to `f32`. 0 and 1 give
    /// the smallest and the largest. `None` for an empty column or a fraction outside 0 to 1.
    pub fn quantile(&self, column: usize, fraction: f64) -> Option<f32> {
        self.quantile_f64(column, fraction).map(narrowed)
    }

    /// As [`quantile`](Self::quantile), without rounding.
    pub fn quantile_f64(&self, column: usize, fraction: f64) -> Option<f64> {
        let (summary, _) = self.summary(column)?;
        match fraction {
            // Searching would miss an extreme whose weight is lost in the rounding of the total.
            0.0 => summary.values().next(),
            1.0 => summary.values().next_back(),
            0.0..1.0 => summary.value_at(fraction * summary.total_weight()),
            _ => None,
        }
    }

    /// The weight of the column's values that are less than `value`. Infinity gives exactly the
    /// total.
    pub fn weight_below(&self, column: usize, value: f32) -> Option<f64> {
        self.weight_below_f64(column, value.into())
    }

    /// As [`weight_below`](Self::weight_below), for a 64-bit value. Unless the column
    /// [is wide](Cuts::is_wide), the value is first rounded to `f32`, as the column's own values may
    /// have been.
    pub fn weight_below_f64(&self, column: usize, value: f64) -> Option<f64> {
        let (summary, is_wide) = self.summary(column)?;
        Some(summary.weight_below(if is_wide { value } else { (value as f32).into() }))
    }

    /// The bin boundaries of every column.
    pub fn cuts(&self) -> Cuts {
        let mut cuts = Cuts::empty();
        // A column with no value at all still has a bin.
        let codes = |count: u32| (0.0, (0..count.max(1)).map(f64::from).collect());
        for (column, digest) in self.digests.iter().enumerate() {
            let name = self.names.as_ref().map(|names| names[column].clone());
            let mut details = Details { name, ..Details::default() };
            let (min_value, values) = match digest {
                Digest::Numbers { summary, is_wide, .. } => {
                    details.wide = *is_wide;
                    self.numeric_cuts(summary, *is_wide)
                }
                Digest::Codes { count } => codes(*count),
                Digest::Labels(labels) => {
                    details.categories = Some(labels.iter().cloned().collect());
                    codes(labels.len() as u32)
                }
            };
            cuts.push(digest.content().kind(), details, min_value, &values);
        }
        cuts
    }

    /// A column's summary, and whether the column is wide.
    fn summary(&self, column: usize) -> Option<(&Summary, bool)> {
        match self.digests.get(column)? {
            Digest::Numbers { summary, is_wide, .. } => Some((summary, *is_wide)),
            _ => None,
        }
    }

    /// A column's min value and cuts.
    fn numeric_cuts(&self, summary: &Summary, is_wide: bool) -> (f64, Vec<f64>) {
        // The margin is added last, which rounds as XGBoost does.
        let above = |value: f64| match (is_wide, value as f32) {
            (true, _) => (value + value.abs() + 1e-5).min(f64::MAX),
            (false, value) => (value + value.abs() + MARGIN).min(f32::MAX).into(),
        };
        let mut values = summary.values();
        let Some(smallest) = values.next() else {
            return (MARGIN.into(), vec![above(MARGIN.into())]);
        };
        let largest = values.next_back().unwrap_or(smallest);
        // A private summary may have rows below its smallest value, which is then a cut too.
        let has_rows_below = summary.weight_below(smallest) > 0.0;
        let floor = if has_rows_below { f64::NEG_INFINITY } else { smallest };
        let bins = summary.values().len() + usize::from(has_rows_below);
        let mut cuts: Vec<f64> = if bins <= self.bins {
            summary.values().collect()
        } else {
            summary.values_at_steps(self.steps(summary, floor)).collect()
        };
        // The last cut cannot lie above the largest float, so that value's bin starts one float early.
        let ceiling = if is_wide { f64::MAX.next_down() } else { f32::MAX.next_down().into() };
        cuts.iter_mut().for_each(|cut| *cut = cut.min(ceiling));
        cuts.dedup();
        cuts.retain(|&cut| cut > floor);
        cuts.push(above(largest));
        (-above(-smallest), cuts)
    }

    /// The number of equal steps of weight that uses up the bins.
    ///
    /// Several steps may start on one repeated value, and then make a single cut. For example, a
    /// column of 99% zeros needs about 100 times as many steps as bins. Cuts lie above `floor`.
    fn steps(&self, summary: &Summary, floor: f64) -> u64 {
        let bins_with =
            |steps| 1 + summary.values_at_steps(steps).filter(|&cut| cut > floor).count();
        let (mut steps, mut too_many) = (self.bins as u64, MOST_STEPS);
        let mut bins = bins_with(steps);
        while self.fills_bins && bins < self.bins && steps + 1 < too_many {
            let guess = steps.midpoint(too_many).min(4 * steps);
            match bins_with(guess) {
                more if more <= self.bins => (steps, bins) = (guess, more),
                _ => too_many = guess,
            }
        }
        steps
    }
}
