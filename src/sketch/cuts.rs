//! Bin boundaries, and finding the bin of a value.

use serde::{Deserialize, Serialize};

use super::digest::Content;
use super::{Array, ColumnKind, array, names};
use crate::{Error, ErrorKind};

/// The bin boundaries of a table's columns, laid out as XGBoost's are.
///
/// Column `c` owns `values_f64()[pointers()[c]..pointers()[c + 1]]`: at least one cut, all finite
/// and strictly ascending. A numeric column's cuts are the exclusive upper bounds of its bins. A
/// categorical column's cuts are its codes, from 0 to the largest seen.
///
/// The methods for `f32` give the same cuts unless a column [is wide](Self::is_wide). Then they
/// round each cut to the nearest `f32`, so that neighbours may be equal.
///
/// The serde form carries a version, and reading it checks all of the above. The JSON that
/// `allhands sketch --json` prints can be read as cuts too.
#[derive(Clone, Debug, PartialEq)]
pub struct Cuts {
    kinds: Vec<ColumnKind>,
    pointers: Vec<usize>,
    values: Vec<f32>,
    min_values: Vec<f32>,
    values_f64: Vec<f64>,
    min_values_f64: Vec<f64>,
    pub(super) details: Vec<Details>,
}

/// What XGBoost's layout does not say about a column.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Details {
    pub name: Option<String>,
    pub wide: bool,
    pub categories: Option<Vec<String>>,
}

/// The nearest finite `f32`.
pub(super) fn narrowed(value: f64) -> f32 {
    (value as f32).clamp(f32::MIN, f32::MAX)
}

impl Cuts {
    pub(super) fn empty() -> Self {
        let (kinds, values, min_values, values_f64, min_values_f64, details) = Default::default();
        Self { kinds, pointers: vec![0], values, min_values, values_f64, min_values_f64, details }
    }

    pub(super) fn push(&mut self, kind: ColumnKind, details: Details, min: f64, cuts: &[f64]) {
        self.kinds.push(kind);
        self.details.push(details);
        self.min_values.push(narrowed(min));
        self.min_values_f64.push(min);
        self.values.extend(cuts.iter().copied().map(narrowed));
        self.values_f64.extend(cuts);
        self.pointers.push(self.values.len());
    }

    /// The kind of each column.
    pub fn kinds(&self) -> &[ColumnKind] {
        &self.kinds
    }

    /// Where each column's cuts start in [`Self::values`], and where the last column's cuts end.
    pub fn pointers(&self) -> &[usize] {
        &self.pointers
    }

    /// The cuts of all columns, one column after another. There is one cut for each bin.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// As [`values`](Self::values), without rounding.
    pub fn values_f64(&self) -> &[f64] {
        &self.values_f64
    }

    /// For each column, a bound below its first bin; 0 if it is categorical.
    pub fn min_values(&self) -> &[f32] {
        &self.min_values
    }

    /// As [`min_values`](Self::min_values), without rounding.
    pub fn min_values_f64(&self) -> &[f64] {
        &self.min_values_f64
    }

    /// The name of a column, if there is such a column and it has one.
    pub fn name(&self, column: usize) -> Option<&str> {
        self.details.get(column)?.name.as_deref()
    }

    /// The sorted categories of a column of text. A category's code is its index here.
    pub fn categories(&self, column: usize) -> Option<&[String]> {
        self.details.get(column)?.categories.as_deref()
    }

    /// Whether the column's cuts need 64 bits. They do if it holds times or durations, or had a
    /// value that no `f32` holds exactly.
    pub fn is_wide(&self, column: usize) -> bool {
        self.details.get(column).is_some_and(|details| details.wide)
    }

    /// The cuts of one column.
    ///
    /// # Panics
    ///
    /// If there is no such column.
    #[inline]
    pub fn column(&self, column: usize) -> &[f32] {
        &self.values[self.pointers[column]..self.pointers[column + 1]]
    }

    /// As [`column`](Self::column), without rounding.
    #[inline]
    pub fn column_f64(&self, column: usize) -> &[f64] {
        &self.values_f64[self.pointers[column]..self.pointers[column + 1]]
    }

    /// The bin of `value`, counted within its column. Add `pointers()[column]` for its place in a
    /// histogram of all columns.
    ///
    /// A number goes to the first cut greater than it, or else to the last bin. NaN has no bin,
    /// and neither has a category that the cuts do not list.
    ///
    /// # Panics
    ///
    /// If there is no such column.
    #[inline]
    pub fn bin(&self, column: usize, value: f32) -> Option<usize> {
        search(self.kinds[column], self.column(column), value)
    }

    /// As [`bin`](Self::bin), for a 64-bit value. Unless the column [is wide](Self::is_wide), a
    /// number is first rounded to `f32`, as the numbers that the cuts were made from may have been.
    #[inline]
    pub fn bin_f64(&self, column: usize, value: f64) -> Option<usize> {
        match self.kinds[column] {
            kind if kind == ColumnKind::Categorical || self.details[column].wide => {
                search(kind, self.column_f64(column), value)
            }
            _ => self.bin(column, value as f32),
        }
    }

    /// The bins of a data frame: for each of these cuts' columns, the bin of each row. Arrays that
    /// have names are matched by name, if the cuts have names too.
    ///
    /// A column of text takes either text or the codes of its [`categories`](Self::categories).
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the arrays differ from the columns in names, number or kind.
    pub fn bin_columns(&self, arrays: &[Array<'_>]) -> crate::Result<Vec<Vec<Option<u32>>>> {
        let refuse =
            |problem| Error::new(ErrorKind::InvalidInput, format!("the rows have {problem}"));
        let names: Option<Vec<String>> = self.details.iter().map(|it| it.name.clone()).collect();
        let arrays = array::arrange(arrays, names.as_deref()).map_err(refuse)?;
        if arrays.len() != self.kinds.len() {
            let (theirs, ours) = (arrays.len(), self.kinds.len());
            return Err(refuse(format!("{theirs} columns, but the cuts {ours}")));
        }
        let bin = |(column, array): (usize, &Array<'_>)| {
            self.bin_array(column, array).map_err(|ours| {
                let column = names::mention(names.as_deref(), column);
                refuse(format!("{column} as {}, but the cuts have it as {ours}", array.content))
            })
        };
        arrays.iter().enumerate().map(bin).collect()
    }

    /// Fails if the array's content does not fit the column. The error is the content of the column.
    fn bin_array(&self, column: usize, array: &Array<'_>) -> Result<Vec<Option<u32>>, Content> {
        let known = self.categories(column);
        let ours = if known.is_some() { Content::Labels } else { self.kinds[column].into() };
        let known = known.unwrap_or_default();
        let fits = match (array.content, ours) {
            (Content::Numbers, Content::Codes) => true,
            // Numbers are taken as codes, unless a category looks like a number. With the category "10115",
            // the number 10115 could mean either that category or a code.
            (Content::Numbers, Content::Labels) => {
                known.iter().all(|it| it.parse::<f64>().is_err())
            }
            (theirs, ours) => theirs == ours,
        };
        if !fits && array.has_values() {
            return Err(ours);
        }
        let mut bins = vec![None; array.len()];
        let find = |label: &&str| known.binary_search_by(|it| it.as_str().cmp(label)).ok();
        let codes: Vec<Option<usize>> = array.labels().iter().map(find).collect();
        array.visit_labels(|row, label| bins[row] = codes[label].map(|code| code as u32));
        array.visit_numbers(|row, value| {
            let bin = match array.is_f32() {
                true => self.bin(column, value as f32),
                false => self.bin_f64(column, value),
            };
            bins[row] = bin.map(|bin| bin as u32);
        });
        Ok(bins)
    }
}

#[inline]
fn search<T: Copy + PartialOrd + Into<f64>>(
    kind: ColumnKind,
    cuts: &[T],
    value: T,
) -> Option<usize> {
    match kind {
        ColumnKind::Categorical => {
            let code = value.into() as usize;
            (cuts.get(code) == Some(&value)).then_some(code)
        }
        _ if value.into().is_nan() => None,
        _ => Some(cuts[..cuts.len() - 1].partition_point(|&cut| cut <= value)),
    }
}
