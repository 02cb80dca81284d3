//! The sketch's collective calls. The ranks agree on the table's shape, and then merge their
//! summaries, or in a federated group make a [`private`] sketch.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::column::{Column, Precision};
use super::digest::{CATEGORY_LIMIT, Content, Digest};
use super::private::{self, Pool};
use super::statistics::Statistics;
use super::{Cuts, Quantiles, Sketch, names};
use crate::aggregate::Split;
use crate::aggregate::agreement::{
    agree_on_min_rows, check_equal, exchange_privately, gather_outcomes,
};
use crate::{Communicator, Error, ErrorKind, Result};

/// What ranks must agree on.
#[derive(PartialEq, Serialize, Deserialize)]
struct Shape {
    split: Split,
    bins: usize,
    columns: usize,
    names: Option<Vec<String>>,
    /// The columns that hold anything but plain numbers, in ascending order.
    contents: Vec<(usize, Content)>,
}

impl Shape {
    fn content(&self, column: usize) -> Content {
        let found = self.contents.binary_search_by_key(&column, |&(column, _)| column);
        found.map_or(Content::Numbers, |index| self.contents[index].1)
    }

    /// For each of the `wanted` names, the index of the column with that name.
    fn order(&self, wanted: Option<&[String]>) -> Result<Vec<usize>, String> {
        match (wanted, &self.names) {
            (Some(wanted), Some(given)) => names::find(wanted, given),
            _ => Ok((0..self.columns).collect()),
        }
    }
}

/// The digests and statistics of some columns, merged over `ranks` neighbouring ranks.
#[derive(Serialize, Deserialize)]
struct Merged {
    ranks: usize,
    columns: Vec<(Digest, Option<Statistics>)>,
}

impl Sketch {
    /// The bin boundaries. All ranks must call it, with the same split and number of bins.
    ///
    /// If rows are split, every rank gets the same cuts, of the whole table. Otherwise each rank gets
    /// the cuts of its own columns, and [`Cuts::gather`] joins them. The sketch can take more rows
    /// afterwards.
    ///
    /// Columns with names are matched by name, and come in the order of the lowest rank that has
    /// names.
    ///
    /// In a federated group the cuts are [private](super#federated-groups), in every split.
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
        let min_rows = agree_on_min_rows(comm).await?;
        let mut shapes = self.exchange_shapes(comm, split).await?;
        let mut sketch = Cow::Borrowed(self);
        if shapes.iter().any(|shape| *shape != shapes[0]) {
            if let Some(aligned) = self.aligned_with(&shapes, comm.rank()) {
                sketch = Cow::Owned(aligned);
            }
            shapes = sketch.exchange_shapes(comm, split).await?;
        }
        check_shapes(&shapes).map_err(cannot_sketch)?;

        let (precision, world_size) = (Precision::for_bins(self.bins), comm.world_size());
        if let Some(min_rows) = min_rows {
            let (pool, columns) = (Pool { comm, split, min_rows }, self.digests(&sketch.columns));
            let columns = private::sketch(pool, self.rows, &columns, precision).await?;
            return Ok(sketch.quantiles_of(columns));
        }
        let merge = move |mut lower: Merged, upper: Merged| {
            lower.ranks += upper.ranks;
            let tolerance = precision.merged(lower.ranks, world_size);
            for (ours, theirs) in lower.columns.iter_mut().zip(&upper.columns) {
                ours.0.absorb(&theirs.0, tolerance);
                ours.1 = ours.1.zip(theirs.1).map(|(ours, theirs)| ours.merge(theirs));
            }
            lower
        };
        let mut digests = Vec::with_capacity(self.columns.len());
        for columns in sketch.columns.chunks(precision.columns_per_merge()) {
            let mut part = Merged { ranks: 1, columns: self.describe(columns) };
            if split == Split::Rows && world_size > 1 {
                part = comm.all_reduce_value(part, merge).await?;
            }
            digests.extend(part.columns);
        }
        let is_too_large = |it: &Digest| it.content() == Content::Labels && !it.is_valid();
        if let Some(column) = digests.iter().position(|(digest, _)| is_too_large(digest)) {
            let column = names::mention(sketch.names.as_deref(), column);
            let text = format!("{column} has more than {CATEGORY_LIMIT} categories");
            return Err(cannot_sketch(Error::new(ErrorKind::InvalidInput, text)));
        }
        Ok(sketch.quantiles_of(digests))
    }

    async fn exchange_shapes(&self, comm: &Communicator, split: Split) -> Result<Vec<Shape>> {
        let mut shape = self.shape(split);
        if comm.federated_min_rows().is_none() {
            return gather_outcomes(comm.all_gather_value(shape).await?).map_err(cannot_sketch);
        }
        if shape.is_ok() && !self.columns.iter().all(Column::has_counts) {
            let fix = "push its rows into a new sketch";
            let lack = "was stored without the counts of rows that a federated group needs";
            shape = Err(format!("the sketch {lack}; {fix}"));
        }
        let shapes = exchange_privately(comm, shape, "the sketch has invalid input").await;
        shapes.map_err(|error| match error.kind() {
            ErrorKind::InvalidInput => cannot_sketch(error),
            _ => error,
        })
    }

    /// A copy whose columns are in the group's order, and whose empty columns are of the kind that
    /// other ranks have found. It is `None` if the columns cannot be matched.
    fn aligned_with(&self, shapes: &[Shape], rank: usize) -> Option<Self> {
        let ours = &shapes[rank];
        if shapes.iter().any(|shape| shape.split != Split::Rows || shape.columns != ours.columns) {
            return None;
        }
        let named = || shapes.iter().filter_map(|shape| shape.names.as_deref());
        let names = named().next();
        // Columns without names are taken to be in the order of the ranks that have names. If those ranks
        // differ in their order, the order of this rank's columns is unknown.
        if ours.names.is_none() && self.rows > 0 && named().any(|other| Some(other) != names) {
            return None;
        }
        let order = ours.order(names).ok()?;
        let mut columns: Vec<_> = order.iter().map(|&index| self.columns[index].clone()).collect();
        for shape in shapes {
            for (column, index) in columns.iter_mut().zip(shape.order(names).unwrap_or_default()) {
                column.adopt(shape.content(index));
            }
        }
        Some(Self { columns, names: names.map(<[_]>::to_vec), fault: None, ..*self })
    }

    fn shape(&self, split: Split) -> Result<Shape, String> {
        if let Some(fault) = &self.fault {
            return Err(fault.clone());
        }
        // In a column split, each rank has columns of its own.
        let columns = if split == Split::Rows { self.columns.len() } else { 0 };
        let names = self.names.clone().filter(|_| columns > 0);
        let contents = (0..columns).map(|column| (column, self.columns[column].content()));
        let contents = contents.filter(|&(_, content)| content != Content::Numbers).collect();
        Ok(Shape { split, bins: self.bins, columns, names, contents })
    }
}

fn cannot_sketch(error: Error) -> Error {
    error.context("cannot sketch")
}

fn check_shapes(shapes: &[Shape]) -> Result<()> {
    check_equal(shapes, |odd, usual| {
        let (odd, usual) = (&shapes[odd], &shapes[usual]);
        if odd.split != usual.split {
            format!("the split {:?}, not {:?}", odd.split, usual.split)
        } else if odd.bins != usual.bins {
            format!("{} bins, not {}", odd.bins, usual.bins)
        } else if let Err(problem) = odd.order(usual.names.as_deref()) {
            problem
        } else if odd.columns != usual.columns {
            format!("{} columns, not {}", odd.columns, usual.columns)
        } else if odd.names != usual.names {
            let which = if odd.names.is_some() { "names" } else { "no names" };
            format!("{which} for its columns, and the ranks with names differ in their order")
        } else {
            let differs = |&column: &usize| odd.content(column) != usual.content(column);
            let column = (0..odd.columns).find(differs).unwrap_or(0);
            let (ours, theirs) = (odd.content(column), usual.content(column));
            format!("{} as {ours}, not {theirs}", names::mention(odd.names.as_deref(), column))
        }
    })
}

impl Cuts {
    /// The cuts of all ranks' columns, numbered in rank order, after a sketch that was split by
    /// columns. All ranks must call it.
    ///
    /// It sends these cuts as they are. So a federated party should gather the cuts that
    /// [`Sketch::cuts`] gave it, which are private, and not those of [`Sketch::local_quantiles`].
    pub async fn gather(&self, comm: &Communicator) -> Result<Self> {
        let mut all = Self::empty();
        for part in comm.all_gather_value(self.clone()).await? {
            for (column, details) in part.details.iter().enumerate() {
                let (kind, min_value) = (part.kinds()[column], part.min_values_f64()[column]);
                all.push(kind, details.clone(), min_value, part.column_f64(column));
            }
        }
        Ok(all)
    }
}
