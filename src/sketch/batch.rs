//! A batch of rows that a sketch borrows as input, in any of four layouts and with three kinds of weight.

use std::ops::Range;

use super::Array;

/// The number of values in a tile of dense rows. A tile of this size stays in cache while it is read
/// column by column.
const TILE_VALUES: usize = 8192;

/// Some rows of a table, borrowed, to [push](super::Sketch::push) into a sketch.
///
/// NaN is missing, and so is an entry that a sparse layout leaves out. A row counts with the
/// product of its weight, its group's weight and its hessian, each 1 unless given.
///
/// ```
/// use allhands::sketch::Batch;
///
/// // The same two rows, [1, missing] and [3, 4], three ways.
/// let dense = Batch::dense(&[1.0, f32::NAN, 3.0, 4.0], 2);
/// let by_row = Batch::sparse_rows(&[0, 1, 3], &[0, 0, 1], &[1.0, 3.0, 4.0]);
/// let by_column = Batch::sorted_columns(&[0, 2, 3], &[0, 1, 1], &[1.0, 3.0, 4.0], 2);
///
/// let weighted = dense.weights(&[0.5, 2.0]);
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Batch<'a> {
    layout: Layout<'a>,
    values: Floats<'a>,
    weights: Option<&'a [f32]>,
    groups: Option<(&'a [usize], &'a [f32])>,
    hessians: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Debug)]
enum Layout<'a> {
    Dense { columns: usize },
    SparseRows { pointers: &'a [usize], columns: &'a [u32] },
    SortedColumns { pointers: &'a [usize], rows: &'a [u32], row_count: usize },
    Columns(&'a [Array<'a>]),
}

#[derive(Clone, Copy, Debug)]
enum Floats<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
}

impl<'a> Batch<'a> {
    /// Whole rows of `columns` values each, one row after another.
    pub fn dense(values: &'a [f32], columns: usize) -> Self {
        Self::new(Layout::Dense { columns }, Floats::F32(values))
    }

    /// As [`dense`](Self::dense), for 64-bit values.
    pub fn dense_f64(values: &'a [f64], columns: usize) -> Self {
        Self::new(Layout::Dense { columns }, Floats::F64(values))
    }

    /// Compressed sparse rows (CSR): row `r` owns `pointers[r]..pointers[r + 1]` of `columns`
    /// and `values`. A slice of a larger matrix's pointers is a batch of its rows.
    pub fn sparse_rows(pointers: &'a [usize], columns: &'a [u32], values: &'a [f32]) -> Self {
        Self::new(Layout::SparseRows { pointers, columns }, Floats::F32(values))
    }

    /// As [`sparse_rows`](Self::sparse_rows), for 64-bit values.
    pub fn sparse_rows_f64(pointers: &'a [usize], columns: &'a [u32], values: &'a [f64]) -> Self {
        Self::new(Layout::SparseRows { pointers, columns }, Floats::F64(values))
    }

    /// Compressed sparse columns (CSC) of `row_count` rows: column `c` owns
    /// `pointers[c]..pointers[c + 1]` of `rows` and `values`.
    ///
    /// Values that ascend within their column need no sorting. Any other order works too, but is slower.
    pub fn sorted_columns(
        pointers: &'a [usize],
        rows: &'a [u32],
        values: &'a [f32],
        row_count: usize,
    ) -> Self {
        Self::new(Layout::SortedColumns { pointers, rows, row_count }, Floats::F32(values))
    }

    /// As [`sorted_columns`](Self::sorted_columns), for 64-bit values.
    pub fn sorted_columns_f64(
        pointers: &'a [usize],
        rows: &'a [u32],
        values: &'a [f64],
        row_count: usize,
    ) -> Self {
        Self::new(Layout::SortedColumns { pointers, rows, row_count }, Floats::F64(values))
    }

    /// One array for each column, all of the same length, as in a data frame. Arrays that have
    /// names are matched with the sketch's columns by name.
    pub fn columns(arrays: &'a [Array<'a>]) -> Self {
        Self::new(Layout::Columns(arrays), Floats::F32(&[]))
    }

    fn new(layout: Layout<'a>, values: Floats<'a>) -> Self {
        Self { layout, values, weights: None, groups: None, hessians: None }
    }

    /// One weight for each row of this batch.
    pub fn weights(self, weights: &'a [f32]) -> Self {
        Self { weights: Some(weights), ..self }
    }

    /// One weight for each run of rows, as in ranking: group `g` is rows
    /// `pointers[g]..pointers[g + 1]` of this batch, and the groups cover it.
    pub fn group_weights(self, pointers: &'a [usize], weights: &'a [f32]) -> Self {
        Self { groups: Some((pointers, weights)), ..self }
    }

    /// One second derivative of the loss for each row of this batch.
    pub fn hessians(self, hessians: &'a [f32]) -> Self {
        Self { hessians: Some(hessians), ..self }
    }

    /// The arrays of a batch of [`columns`](Self::columns).
    pub(super) fn arrays(&self) -> Option<&'a [Array<'a>]> {
        match self.layout {
            Layout::Columns(arrays) => Some(arrays),
            _ => None,
        }
    }

    /// A batch of `arrays` that has this batch's weights.
    pub(super) fn with_arrays(self, arrays: &'a [Array<'a>]) -> Self {
        Self { layout: Layout::Columns(arrays), ..self }
    }

    fn stored(&self) -> usize {
        match self.values {
            Floats::F32(values) => values.len(),
            Floats::F64(values) => values.len(),
        }
    }

    pub(super) fn rows(&self) -> usize {
        match self.layout {
            Layout::Dense { columns } => self.stored().checked_div(columns).unwrap_or(0),
            Layout::SparseRows { pointers, .. } => pointers.len().saturating_sub(1),
            Layout::SortedColumns { row_count, .. } => row_count,
            Layout::Columns(arrays) => arrays.first().map_or(0, Array::len),
        }
    }

    /// Checks all that [`Self::visit`] relies on, for a sketch of `width` columns, and returns
    /// the number of values stored.
    pub(super) fn check_shape(&self, width: usize) -> Result<usize, String> {
        let stored = self.stored();
        let has_width = |columns: usize| {
            if columns == width {
                return Ok(());
            }
            Err(format!("a batch has {columns} columns, but the sketch has {width}"))
        };
        match self.layout {
            Layout::Dense { columns } => {
                has_width(columns)?;
                if self.rows() * columns != stored {
                    return Err(format!("{stored} values are not whole rows of {columns} columns"));
                }
                Ok(stored)
            }
            Layout::SparseRows { pointers, columns } => {
                check_sparse(pointers, columns, stored, ("column", width))
            }
            Layout::SortedColumns { pointers, rows, row_count } => {
                has_width(pointers.len().saturating_sub(1))?;
                check_sparse(pointers, rows, stored, ("row", row_count))
            }
            Layout::Columns(arrays) => {
                has_width(arrays.len())?;
                Ok(self.rows() * width)
            }
        }
    }

    /// The product of each row's weight, group weight and hessian, or `None` if none of these was given.
    /// Error messages number the rows from `first_row`.
    ///
    /// A product of three finite `f32` values can neither overflow nor underflow an `f64`.
    pub(super) fn row_weights(&self, first_row: u64) -> Result<Option<Vec<f64>>, String> {
        let rows = self.rows();
        let by_group = self.groups.map(|groups| spread_over_rows(groups, rows)).transpose()?;
        let factors = [
            ("weight", self.weights),
            ("group weight", by_group.as_deref()),
            ("hessian", self.hessians),
        ];
        let mut products = None;
        for (name, factor) in factors {
            let Some(factor) = factor else { continue };
            if factor.len() != rows {
                return Err(format!("a batch of {rows} rows has {} {name}s", factor.len()));
            }
            let products = products.get_or_insert_with(|| vec![1.0; rows]);
            for ((product, &value), row) in products.iter_mut().zip(factor).zip(first_row..) {
                if !(value.is_finite() && value >= 0.0) {
                    return Err(format!(
                        "row {row} has the {name} {value}, which must be finite and not negative"
                    ));
                }
                *product *= f64::from(value);
            }
        }
        Ok(products)
    }

    /// Calls `each(row, column, value)` for every value stored in the columns of `share`. A column's
    /// values always come in the order in which they are stored.
    #[inline]
    pub(super) fn visit(&self, share: Range<usize>, each: impl FnMut(usize, usize, f64)) {
        match self.values {
            Floats::F32(values) => self.visit_values(values, share, each),
            Floats::F64(values) => self.visit_values(values, share, each),
        }
    }

    #[inline]
    fn visit_values<T: Copy + Into<f64>>(
        &self,
        values: &[T],
        share: Range<usize>,
        mut each: impl FnMut(usize, usize, f64),
    ) {
        match self.layout {
            Layout::Dense { .. } if share.is_empty() => {}
            Layout::Dense { columns } => {
                let tile_rows = (TILE_VALUES / share.len()).max(16);
                for (tile, values) in values.chunks(tile_rows * columns).enumerate() {
                    for column in share.clone() {
                        for (row, values) in values.chunks_exact(columns).enumerate() {
                            each(tile * tile_rows + row, column, values[column].into());
                        }
                    }
                }
            }
            Layout::SparseRows { pointers, columns } => {
                for (row, &[start, end]) in pointers.array_windows().enumerate() {
                    for (&column, &value) in columns[start..end].iter().zip(&values[start..]) {
                        if share.contains(&(column as usize)) {
                            each(row, column as usize, value.into());
                        }
                    }
                }
            }
            Layout::SortedColumns { pointers, rows, .. } => {
                for column in share {
                    let (start, end) = (pointers[column], pointers[column + 1]);
                    for (&row, &value) in rows[start..end].iter().zip(&values[start..]) {
                        each(row as usize, column, value.into());
                    }
                }
            }
            Layout::Columns(arrays) => {
                for column in share {
                    arrays[column].visit_numbers(
                        #[inline(always)]
                        |row, value| each(row, column, value),
                    );
                }
            }
        }
    }
}

/// Returns the number of entries that the pointers span.
fn check_sparse(
    pointers: &[usize],
    indices: &[u32],
    stored: usize,
    (axis, count): (&str, usize),
) -> Result<usize, String> {
    if indices.len() != stored {
        return Err(format!("a batch has {stored} values, but {} {axis} indices", indices.len()));
    }
    let span = *pointers.first().unwrap_or(&0)..*pointers.last().unwrap_or(&0);
    if !pointers.is_sorted() || span.end > stored {
        return Err(format!("a batch's pointers must ascend and stay within its {stored} values"));
    }
    match indices[span.clone()].iter().find(|&&index| index as usize >= count) {
        Some(index) => Err(format!("a batch has an entry in {axis} {index} of {count} {axis}s")),
        None => Ok(span.len()),
    }
}

fn spread_over_rows(
    (pointers, weights): (&[usize], &[f32]),
    rows: usize,
) -> Result<Vec<f32>, String> {
    if pointers.first() != Some(&0) || pointers.last() != Some(&rows) || !pointers.is_sorted() {
        return Err(format!("group pointers must ascend from 0 to the batch's {rows} rows"));
    }
    let groups = pointers.len() - 1;
    if weights.len() != groups {
        return Err(format!("a batch of {groups} groups has {} group weights", weights.len()));
    }
    let runs = pointers.array_windows().zip(weights);
    Ok(runs.flat_map(|(&[start, end], &weight)| std::iter::repeat_n(weight, end - start)).collect())
}
