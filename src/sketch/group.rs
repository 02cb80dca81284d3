//! The collective side: ranks agree on the table's shape, then merge or gather.

use serde::{Deserialize, Serialize};

use super::column::{Digest, Precision};
use super::{ColumnKind, Cuts, Quantiles, Sketch};
use crate::aggregate::Split;
use crate::aggregate::agreement::{check_equal, gather_outcomes};
use crate::{Communicator, Result};

/// What ranks must agree on.
#[derive(PartialEq, Serialize, Deserialize)]
struct Shape {
    split: Split,
    bins: usize,
    columns: usize,
    categorical: Vec<usize>,
}

/// Some columns' digests, over a run of ranks.
#[derive(Serialize, Deserialize)]
struct Merged {
    ranks: usize,
    digests: Vec<Digest>,
}

impl Sketch {
    /// The bin boundaries. All ranks must call it, with the same split and number of bins.
    ///
    /// If rows are split, every rank gets the same cuts, of the whole table. Otherwise each gets
    /// those of its own columns, and [`Cuts::gather`] joins them. The sketch can take more rows
    /// afterwards.
    ///
    /// This makes several collective calls, so the future must be run to its end.
    ///
    /// # Errors
    ///
    /// On every rank: `InvalidInput` if any rank's sketch has a [`fault`](Self::fault), and
    /// `Mismatch` if ranks differ in bins or split, or split rows but differ in columns. The group
    /// stays usable.
    pub async fn cuts(&self, comm: &Communicator, split: Split) -> Result<Cuts> {
        Ok(self.quantiles(comm, split).await?.cuts())
    }

    /// Like [`cuts`](Self::cuts), but keeps the summaries, which can answer for any quantile.
    pub async fn quantiles(&self, comm: &Communicator, split: Split) -> Result<Quantiles> {
        let shapes = gather_outcomes(comm.all_gather_value(self.shape(split)).await?);
        shapes.and_then(|shapes| check_shapes(&shapes)).map_err(|e| e.context("cannot sketch"))?;

        let (precision, world_size) = (Precision::for_bins(self.bins), comm.world_size());
        let merge = move |mut lower: Merged, upper: Merged| {
            lower.ranks += upper.ranks;
            let tolerance = precision.merged(lower.ranks, world_size);
            for (ours, theirs) in lower.digests.iter_mut().zip(&upper.digests) {
                ours.absorb(theirs, tolerance);
            }
            lower
        };
        let mut digests = Vec::with_capacity(self.columns.len());
        for columns in self.columns.chunks(precision.columns_per_merge()) {
            let mut part = Merged { ranks: 1, digests: self.digests(columns) };
            if split == Split::Rows && world_size > 1 {
                part = comm.all_reduce_value(part, merge).await?;
            }
            digests.extend(part.digests);
        }
        Ok(Quantiles { digests, bins: self.bins })
    }

    fn shape(&self, split: Split) -> Result<Shape, String> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        // In a column split, each rank has columns of its own.
        let columns = if split == Split::Rows { self.columns.len() } else { 0 };
        let is_categorical = |&column: &usize| self.columns[column].kind() != ColumnKind::Numeric;
        let categorical = (0..columns).filter(is_categorical).collect();
        Ok(Shape { split, bins: self.bins, columns, categorical })
    }
}

fn check_shapes(shapes: &[Shape]) -> Result<()> {
    check_equal(shapes, |odd, usual| {
        let (odd, usual) = (&shapes[odd], &shapes[usual]);
        let only_in = |a: &Shape, b: &Shape| {
            a.categorical.iter().copied().find(|c| b.categorical.binary_search(c).is_err())
        };
        if odd.split != usual.split {
            format!("the split {:?}, not {:?}", odd.split, usual.split)
        } else if odd.bins != usual.bins {
            format!("{} bins, not {}", odd.bins, usual.bins)
        } else if odd.columns != usual.columns {
            format!("{} columns, not {}", odd.columns, usual.columns)
        } else if let Some(column) = only_in(odd, usual) {
            format!("column {column} as categorical, not numeric")
        } else {
            format!("column {} as numeric, not categorical", only_in(usual, odd).unwrap_or(0))
        }
    })
}

impl Cuts {
    /// The cuts of all ranks' columns, numbered in rank order, after a sketch that was split by
    /// columns. All ranks must call it.
    pub async fn gather(&self, comm: &Communicator) -> Result<Self> {
        let mut all = Self::empty();
        for part in comm.all_gather_value(self.clone()).await? {
            for (column, (&kind, &min)) in part.kinds().iter().zip(part.min_values()).enumerate() {
                all.push(kind, min, part.column(column).iter().copied());
            }
        }
        Ok(all)
    }
}
