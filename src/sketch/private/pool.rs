//! The sums over all parties, which are all that a private sketch learns of their rows.

use crate::aggregate::{self, Split};
use crate::{Communicator, Element, Error, ErrorKind, Result};

/// A masked float sum keeps about 60 bits below the largest value near it. So a sum that is at least this
/// share of the largest sum has kept about 44 bits.
const LEAST_SHARE: f64 = 1.0 / 65_536.0;

/// The parties whose rows count together. Unless rows are split, that is this party alone.
#[derive(Clone, Copy)]
pub(crate) struct Pool<'a> {
    pub comm: &'a Communicator,
    pub split: Split,
    /// The highest `federated_min_rows` that any party has.
    pub min_rows: u64,
}

impl Pool<'_> {
    /// All parties must give the same number of values.
    pub async fn sum<T: Element>(self, values: Vec<T>) -> Result<Vec<T>> {
        if values.is_empty() {
            return Ok(values);
        }
        aggregate::sum(self.comm, self.split, values).await
    }

    /// Sums values that are not negative, and may differ in magnitude by any factor. The sums that were
    /// too small beside the others to be precise are made again, without the others.
    pub(super) async fn sum_magnitudes(self, mut values: Vec<f64>) -> Result<Vec<f64>> {
        let mut left = Vec::from_iter(0..values.len());
        while !left.is_empty() {
            let sums = self.sum(left.iter().map(|&index| values[index]).collect()).await?;
            let largest = sums.iter().copied().filter(|sum| sum.is_finite()).fold(0.0, f64::max);
            let mut too_small = Vec::new();
            for (index, sum) in left.into_iter().zip(sums) {
                if (0.0..largest * LEAST_SHARE).contains(&sum) {
                    too_small.push(index);
                } else {
                    values[index] = sum;
                }
            }
            left = too_small;
        }
        Ok(values)
    }
}

/// The error for sums that no rows could have given.
pub(super) fn impossible_sums() -> Error {
    Error::new(ErrorKind::Mismatch, "the parties' sums do not fit together")
}
