//! CSV, TSV and LIBSVM files, plain or gzipped, read by a group of ranks.
//!
//! [`Table::open`] reads the files once to agree on each column's kind and on one dictionary of
//! categories. [`Table::read`] then streams this rank's share. Rows are never held in memory.
//!
//! In a federated group, no cell leaves its party, except for the name of a category of which the parties
//! together have [`federated_min_rows`](crate::Config::federated_min_rows) rows. Rarer categories count as
//! missing, and only the party that has a bad cell sees it in its error.
//!
//! ```
//! use allhands::aggregate::Split;
//! use allhands::table::{Options, Table};
//! use allhands::{Config, blocking};
//!
//! let comm = blocking::Communicator::join(Config::from_env()?)?;
//! let files = ["examples/data/penguins.csv"];
//! let table = Table::open(&comm, files, Split::Rows, Options::default())?;
//! assert_eq!(table.columns()[0].categories().unwrap(), ["Adelie", "Chinstrap", "Gentoo"]);
//!
//! let mut complete_rows = 0;
//! table.read(&comm, |row| complete_rows += usize::from(row.values.len() == 8))?;
//! assert_eq!(complete_rows, 333);
//! # Ok::<(), allhands::Error>(())
//! ```

mod cell;
mod delimited;
mod fault;
mod layout;
mod libsvm;
mod lines;
mod open;
mod options;
mod private;
mod read;
mod scan;
mod selection;
mod survey;
mod verdict;

use std::path::PathBuf;

pub use self::options::{Options, Progress};
pub use self::read::Row;
use crate::Result;
use crate::aggregate::Split;
use crate::blocking::Communicator;
use crate::sketch::ColumnKind;

const MAX_LINE_BYTES: usize = 64 << 20;
const MAX_COLUMNS: usize = 2_000_000;
const MAX_CATEGORIES: usize = 1_000_000;

/// Files that a group has surveyed, and this rank's share of their rows or columns.
#[derive(Debug)]
pub struct Table {
    files: Vec<(PathBuf, layout::Layout)>,
    fingerprints: Vec<lines::Fingerprint>,
    options: Options,
    share: scan::Share,
    mark: cell::Mark,
    rows: u64,
    columns: Vec<Column>,
    /// Where each of `columns` is in the files.
    slots: Vec<usize>,
    label: Option<(usize, Column)>,
    weight_slot: Option<usize>,
    notes: Vec<String>,
    is_federated: bool,
}

impl Table {
    /// Surveys `files`, which follow each other as the rows of one table. All ranks must call it.
    ///
    /// Unless [`Options::own_files`] is set, the ranks must see the same files, and `split` says
    /// whether they share out the rows or the columns.
    ///
    /// # Errors
    ///
    /// On every rank: `InvalidInput`, with the file and line, if a file cannot be read or could be
    /// read in two ways, and `Mismatch` if ranks differ in files or options.
    pub fn open(
        comm: &Communicator,
        files: impl IntoIterator<Item = impl Into<PathBuf>>,
        split: Split,
        options: Options,
    ) -> Result<Self> {
        open::open(comm, files.into_iter().map(Into::into).collect(), split, options)
    }

    /// The number of rows in the whole table.
    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// This rank's columns in file order, without the weight and the label. In a column split, the
    /// ranks' columns follow each other in rank order.
    pub fn columns(&self) -> &[Column] {
        &self.columns
    }

    /// The column that [`Options::label`] names, if this rank holds it.
    pub fn label(&self) -> Option<&Column> {
        self.label.as_ref().map(|(_, column)| column)
    }

    /// What was assumed about the files, such as a title that was skipped. Show these to the user.
    /// They are safe to print. They are the same on every rank, except that a federated party's notes on
    /// its own files stay with that party.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Calls `each` with this rank's rows, in order. All ranks must call it.
    ///
    /// # Errors
    ///
    /// `InvalidInput` on every rank, with the file and line, for an infinite number, a missing or
    /// negative weight, or a file that has changed.
    pub fn read(&self, comm: &Communicator, each: impl FnMut(&Row)) -> Result<()> {
        open::exchange_parts(comm, read::read(self, each), "a row cannot be read", |()| ())
            .map(drop)
    }
}

/// What the whole table holds in one column.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Column {
    name: String,
    missing: u64,
    categories: Option<Vec<String>>,
}

impl Column {
    /// The name in the header. Without a header, the names are `column 1` and so on. In LIBSVM, the
    /// name is `label` or the index.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether the column holds numbers or text.
    pub fn kind(&self) -> ColumnKind {
        if self.categories.is_some() { ColumnKind::Categorical } else { ColumnKind::Numeric }
    }

    /// The number of rows without a value.
    pub fn missing(&self) -> u64 {
        self.missing
    }

    /// The sorted categories of a text column. A category's code is its index here.
    pub fn categories(&self) -> Option<&[String]> {
        self.categories.as_deref()
    }
}
