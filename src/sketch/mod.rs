//! Weighted quantiles of a table that is spread over ranks, and bin boundaries made from them.
//!
//! Each rank pushes its rows into a [`Sketch`], batch by batch. One collective call then gives
//! every rank the same [`Cuts`], to the bit.
//!
//! ```
//! use allhands::aggregate::Split;
//! use allhands::sketch::{Batch, ColumnKind, Sketch};
//! use allhands::{Communicator, Config};
//!
//! # futures::executor::block_on(async {
//! let comm = Communicator::join(Config::from_env()?).await?;
//! let values: Vec<f32> = (0..100).map(|value| value as f32).collect();
//!
//! let mut sketch = Sketch::new([ColumnKind::Numeric], 4);
//! sketch.push(Batch::dense(&values, 1));
//! let cuts = sketch.cuts(&comm, Split::Rows).await?;
//!
//! assert_eq!(cuts.column(0), [25.0, 50.0, 75.0, 198.00002]);
//! assert_eq!(cuts.bin(0, 60.0), Some(2));
//! # Ok::<(), allhands::Error>(()) }).unwrap();
//! ```
//!
//! # Error bound
//!
//! Take a column of total weight T and k bins. Its weight is divided into n equal steps. Usually n is k,
//! but n is larger if repeated values would leave bins unused. For every i there is a bin edge such that
//! the weight below the edge is within T / 16k of iT / n. An edge cannot divide a value, so add half the
//! weight of the value at that place to this bound.
//!
//! The error is also at most 1/16 of the weight between that place and the nearer end of the column. And
//! it is at most R / 14k, where R is the column's weight without its k heaviest values. All this holds
//! for any input, in any order, on any number of ranks; nothing is random.
//!
//! # Federated groups
//!
//! In a federated group no summary leaves a party, and each bin, each end of a column's range and each
//! category has at least [`federated_min_rows`](crate::Config::federated_min_rows) rows. A quantile may
//! then be off by a further three times that many rows, plus half of a bin's share of the rows, or a
//! whole share if the rows have weights.

mod array;
mod batch;
mod column;
mod cuts;
mod digest;
mod group;
mod names;
mod private;
mod quantiles;
mod shares;
mod statistics;
mod stored;
mod stored_cuts;
mod summary;

use rayon::prelude::*;

pub use self::array::Array;
pub use self::batch::Batch;
use self::column::{Census, Column, Precision};
pub use self::cuts::Cuts;
pub use self::digest::ColumnKind;
use self::digest::{CATEGORY_LIMIT, Content, Digest};
#[cfg(feature = "table")]
pub(crate) use self::private::{Categories, Pool};
pub use self::quantiles::Quantiles;
pub(crate) use self::shares::share_columns;
use self::statistics::Statistics;
use crate::{Error, ErrorKind};

const BIN_RANGE: std::ops::RangeInclusive<usize> = 2..=65_536;

/// Work on fewer values than this stays on one thread, since waking other threads would cost more.
const MIN_PARALLEL_VALUES: usize = 16_384;

/// One rank's running summary of its part of a table.
///
/// Bad input does not fail where it is given, because a rank that returned early would leave the
/// others waiting. The sketch keeps the first fault and ignores later batches, and
/// [`cuts`](Self::cuts) reports it on every rank.
///
/// The result depends on each column's values and their order, and not on how they were cut into
/// batches, on their type, on the layout or on the number of threads.
#[derive(Clone, Debug)]
pub struct Sketch {
    columns: Vec<Column>,
    names: Option<Vec<String>>,
    bins: usize,
    threads: Option<usize>,
    rows: u64,
    fault: Option<String>,
}

/// A value that its column cannot hold. These sort by row and then by column, so the minimum is the
/// first such value in the table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Refused {
    row: usize,
    column: usize,
    value_bits: u64,
}

impl Sketch {
    /// An empty sketch of these columns. `bins` is the number of bins for each numeric column, from 2 to
    /// 65,536.
    pub fn new(kinds: impl IntoIterator<Item = ColumnKind>, bins: usize) -> Self {
        let (fewest, most) = BIN_RANGE.into_inner();
        let fault = (!BIN_RANGE.contains(&bins))
            .then(|| format!("{bins} bins were asked for, but the range is {fewest} to {most}"));
        let columns = kinds.into_iter().map(|kind| Column::new(kind.into())).collect();
        Self { columns, names: None, bins, threads: None, rows: 0, fault }
    }

    /// Names the columns. Without this call, the first batch that has names gives the columns its names.
    ///
    /// A batch that has names is matched with the columns by name. If ranks split the rows, their
    /// columns are matched by name too.
    #[must_use]
    pub fn names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let names: Vec<String> = names.into_iter().map(Into::into).collect();
        let (given, width) = (names.len(), self.columns.len());
        if given == width {
            self.names = Some(names);
        } else {
            self.fault.get_or_insert(format!("there are {given} names for {width} columns"));
        }
        self
    }

    /// Uses at most this many threads of the current rayon pool. The default is to use all of the
    /// pool's threads. With 1, all work stays on the caller's thread.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: Some(threads.max(1)), ..self }
    }

    /// Adds a batch of rows.
    pub fn push(&mut self, batch: Batch<'_>) {
        if self.fault.is_none() {
            self.fault = self.try_push(batch).err();
        }
    }

    /// What was wrong with the input, if anything, so that a rank can stop reading early. That rank must
    /// still call [`cuts`](Self::cuts) together with the other ranks.
    pub fn fault(&self) -> Option<&str> {
        self.fault.as_deref()
    }

    /// The distributions of this sketch's rows alone. This call needs no group.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the sketch has a [`fault`](Self::fault).
    pub fn local_quantiles(&self) -> crate::Result<Quantiles> {
        match &self.fault {
            Some(fault) => Err(Error::new(ErrorKind::InvalidInput, fault).context("cannot sketch")),
            None => Ok(self.quantiles_of(self.describe(&self.columns))),
        }
    }

    fn quantiles_of(&self, columns: Vec<(Digest, Option<Statistics>)>) -> Quantiles {
        let (digests, statistics) = columns.into_iter().unzip();
        let (names, bins) = (self.names.clone(), self.bins);
        Quantiles { digests, statistics, names, bins, fills_bins: true }
    }

    fn describe(&self, columns: &[Column]) -> Vec<(Digest, Option<Statistics>)> {
        let digests = self.digests(columns).into_iter();
        digests.map(|(digest, census)| (digest, census.statistics(self.rows))).collect()
    }

    fn try_push(&mut self, batch: Batch<'_>) -> Result<(), String> {
        let width = self.columns.len();
        let arrange = |arrays| array::arrange(arrays, self.names.as_deref());
        let arrays = batch.arrays().map(arrange).transpose();
        let arrays = arrays.map_err(|problem| format!("a batch has {problem}"))?;
        let batch = arrays.as_ref().map_or(batch, |arrays| batch.with_arrays(arrays));
        let stored = batch.check_shape(width)?;
        if let Some(arrays) = &arrays {
            self.push_all_but_numbers(arrays)?;
        }
        if width == 0 {
            return Ok(());
        }
        let weights = batch.row_weights(self.rows)?;
        let precision = Precision::for_bins(self.bins);
        let fill = |(first, columns): (usize, &mut [Column])| match &weights {
            Some(weights) => fill(columns, first, batch, |row| weights[row], precision),
            None => fill(columns, first, batch, |_| 1.0, precision),
        };

        let threads = self.thread_count(stored);
        let refused = if threads == 1 {
            fill((0, &mut self.columns))
        } else {
            let mut entries = vec![0; width];
            batch.visit(0..width, |_, column, value| entries[column] += u64::from(!value.is_nan()));
            let mut rest = &mut self.columns[..];
            let shares: Vec<_> = share_columns(&entries, threads)
                .into_iter()
                .filter_map(|share| Some((share.start, rest.split_off_mut(..share.len())?)))
                .collect();
            shares.into_par_iter().filter_map(fill).min()
        };
        if let Some(refused) = refused {
            return Err(self.explain(refused));
        }
        self.rows = self.rows.saturating_add(batch.rows() as u64);
        Ok(())
    }

    /// Records the arrays' names, kinds and text. The arrays must be in the order of the sketch's columns.
    fn push_all_but_numbers(&mut self, arrays: &[Array<'_>]) -> Result<(), String> {
        if self.names.is_none() {
            self.names = arrays.iter().map(|array| array.name.map(str::to_owned)).collect();
        }
        // An array without values is skipped, since a data frame gives an empty column an arbitrary type.
        for (index, array) in arrays.iter().enumerate().filter(|(_, array)| array.has_values()) {
            let column = &mut self.columns[index];
            column.adopt(array.content);
            let (theirs, ours) = (array.content, column.content());
            let problem = if theirs != ours && (theirs, ours) != (Content::Numbers, Content::Codes)
            {
                format!("has {theirs} in a batch, but {ours} in the sketch")
            } else if ours == Content::Labels && !column.push_labels(array.used_labels()) {
                format!("has more than {CATEGORY_LIMIT} categories")
            } else {
                continue;
            };
            return Err(format!("{} {problem}", names::mention(self.names.as_deref(), index)));
        }
        Ok(())
    }

    /// The digests of the given columns. Making a digest sorts the column's pending values, so the work
    /// may be spread over threads.
    fn digests(&self, columns: &[Column]) -> Vec<(Digest, Census)> {
        let digest = |column: &Column| column.digest(Precision::for_bins(self.bins));
        match self.thread_count(columns.iter().map(Column::pending).sum()) {
            1 => columns.iter().map(digest).collect(),
            threads => {
                let shares = columns.par_chunks(columns.len().div_ceil(threads));
                shares.flat_map_iter(|share| share.iter().map(digest)).collect()
            }
        }
    }

    fn thread_count(&self, values: usize) -> usize {
        if values < MIN_PARALLEL_VALUES {
            return 1;
        }
        self.threads.unwrap_or_else(rayon::current_num_threads).min(self.columns.len()).max(1)
    }

    fn explain(&self, Refused { row, column, value_bits }: Refused) -> String {
        let (row, value) = (self.rows.saturating_add(row as u64), f64::from_bits(value_bits));
        let rule = match self.columns[column].content() {
            Content::Codes => {
                format!("a category must be a whole number from 0 to {}", CATEGORY_LIMIT - 1)
            }
            Content::Labels => "its categories are text".to_owned(),
            _ => "a number must be finite".to_owned(),
        };
        let column = names::mention(self.names.as_deref(), column);
        let narrow = value as f32;
        let value: &dyn std::fmt::Debug = if f64::from(narrow) == value { &narrow } else { &value };
        format!("{column} has {value:?} in row {row}, but {rule}")
    }
}

/// Pushes the batch's values into `columns`, where `columns[0]` takes the batch's column `first`.
/// Returns the first value that a column refused, if any.
fn fill(
    columns: &mut [Column],
    first: usize,
    batch: Batch<'_>,
    weight: impl Fn(usize) -> f64,
    precision: Precision,
) -> Option<Refused> {
    let mut refused: Option<Refused> = None;
    batch.visit(
        first..first + columns.len(),
        #[inline(always)]
        |row, column, value| {
            if !columns[column - first].push(value, weight(row), precision) {
                let this = Refused { row, column, value_bits: value.to_bits() };
                refused = Some(refused.map_or(this, |earlier| earlier.min(this)));
            }
        },
    );
    refused
}
