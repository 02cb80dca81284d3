//! The summaries of a whole table, and the cuts that follow from them.

use super::column::Digest;
use super::summary::Summary;
use super::{ColumnKind, Cuts};

/// What keeps the outer bounds away from the data, as in XGBoost.
const MARGIN: f32 = 1e-5;

/// The distribution of each column, from [`Sketch::quantiles`](super::Sketch::quantiles).
///
/// Answers are off by at most 1/16 of a bin's weight. Those about a column are `None` if there is
/// no such numeric column.
#[derive(Clone, Debug)]
pub struct Quantiles {
    pub(super) digests: Vec<Digest>,
    pub(super) bins: usize,
}

impl Quantiles {
    /// The value below which `fraction` of the column's weight lies. 0 and 1 give exactly the
    /// smallest and the largest. `None` for an empty column or a fraction outside 0 to 1.
    pub fn quantile(&self, column: usize, fraction: f64) -> Option<f32> {
        let summary = self.summary(column)?;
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
        Some(self.summary(column)?.weight_below(value))
    }

    /// The bin boundaries of every column.
    pub fn cuts(&self) -> Cuts {
        let mut cuts = Cuts::empty();
        for digest in &self.digests {
            match digest {
                Digest::Numeric(summary) => {
                    let (min_value, values) = numeric_cuts(summary, self.bins);
                    cuts.push(ColumnKind::Numeric, min_value, values);
                }
                Digest::Categorical { largest_code } => {
                    let codes = (0..=*largest_code).map(|code| code as f32);
                    cuts.push(ColumnKind::Categorical, 0.0, codes);
                }
            }
        }
        cuts
    }

    fn summary(&self, column: usize) -> Option<&Summary> {
        match self.digests.get(column)? {
            Digest::Numeric(summary) => Some(summary),
            Digest::Categorical { .. } => None,
        }
    }
}

/// A column's min value and cuts.
fn numeric_cuts(summary: &Summary, bins: usize) -> (f32, Vec<f32>) {
    // The margin is added last, which rounds as XGBoost does.
    let above = |value: f32| (value + value.abs() + MARGIN).min(f32::MAX);
    let (Some(smallest), Some(largest)) = (summary.values().next(), summary.values().next_back())
    else {
        return (MARGIN, vec![above(MARGIN)]);
    };
    let mut cuts: Vec<f32> = if summary.values().len() <= bins {
        summary.values().collect()
    } else {
        let step = summary.total_weight() / bins as f64;
        (1..bins).filter_map(|bin| summary.value_above(bin as f64 * step)).collect()
    };
    // The last cut cannot lie above the largest float, so that value's bin starts one float early.
    cuts.iter_mut().for_each(|cut| *cut = cut.min(f32::MAX.next_down()));
    let mut floor = smallest;
    cuts.retain(|&cut| {
        let rises = cut > floor;
        floor = floor.max(cut);
        rises
    });
    cuts.push(above(largest));
    ((smallest - smallest.abs() - MARGIN).max(f32::MIN), cuts)
}
