//! One borrowed column of a data frame.

use super::digest::Content;
use super::names;

/// One column's values, borrowed, for [`Batch::columns`](super::Batch::columns) and
/// [`Cuts::bin_columns`](super::Cuts::bin_columns). It fits the buffers of Arrow and Polars.
///
/// NaN is missing, and so is a row that a mask marks as null, whatever value lies there. An array
/// of times, durations or text gives that kind to a numeric column that has no values yet.
///
/// ```
/// use allhands::sketch::{Array, Batch, ColumnKind, Sketch};
///
/// let frame = [
///     Array::i64(&[34, 0, 61]).nulls(&[false, true, false]).named("age"),
///     Array::text(&[1, 0, 1], &["Bern", "Aarau"]).named("town"),
/// ];
/// let mut sketch = Sketch::new([ColumnKind::Numeric, ColumnKind::Categorical], 16);
/// sketch.push(Batch::columns(&frame));
/// let cuts = sketch.local_quantiles()?.cuts();
///
/// assert_eq!(cuts.categories(1).unwrap(), ["Aarau", "Bern"]);
/// assert_eq!(cuts.bin_columns(&frame)?[0], [Some(0), None, Some(1)]);
/// # Ok::<(), allhands::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Array<'a> {
    pub(super) name: Option<&'a str>,
    pub(super) content: Content,
    values: Values<'a>,
    mask: Mask<'a>,
    /// Each value is divided by this number to give seconds.
    ticks_per_second: u64,
}

#[derive(Clone, Copy, Debug)]
enum Values<'a> {
    F32(&'a [f32]),
    F64(&'a [f64]),
    I32(&'a [i32]),
    I64(&'a [i64]),
    Text { indices: &'a [i32], labels: &'a [&'a str] },
}

#[derive(Clone, Copy, Debug)]
enum Mask<'a> {
    None,
    Nulls(&'a [bool]),
    Validity { bits: &'a [u8], offset: usize },
}

impl<'a> Array<'a> {
    /// A column of 32-bit floats.
    pub fn f32(values: &'a [f32]) -> Self {
        Self::new(Content::Numbers, Values::F32(values))
    }

    /// A column of 64-bit floats.
    pub fn f64(values: &'a [f64]) -> Self {
        Self::new(Content::Numbers, Values::F64(values))
    }

    /// A column of 32-bit integers.
    pub fn i32(values: &'a [i32]) -> Self {
        Self::new(Content::Numbers, Values::I32(values))
    }

    /// A column of 64-bit integers. Those beyond 2^53 are rounded to the nearest `f64`.
    pub fn i64(values: &'a [i64]) -> Self {
        Self::new(Content::Numbers, Values::I64(values))
    }

    /// A column of times, counted in ticks since 1970 in UTC. For milliseconds,
    /// `ticks_per_second` is 1,000. The same time gives the same seconds in any unit.
    pub fn times(ticks: &'a [i64], ticks_per_second: u64) -> Self {
        Self { ticks_per_second, ..Self::new(Content::Times, Values::I64(ticks)) }
    }

    /// A column of lengths of time, counted as in [`times`](Self::times).
    pub fn durations(ticks: &'a [i64], ticks_per_second: u64) -> Self {
        Self { content: Content::Durations, ..Self::times(ticks, ticks_per_second) }
    }

    /// A column of categories: row `r` holds `labels[indices[r]]`, and a negative index is missing.
    ///
    /// Each batch and each rank may have labels of its own. The cuts list the labels that some row holds.
    pub fn text(indices: &'a [i32], labels: &'a [&'a str]) -> Self {
        Self::new(Content::Labels, Values::Text { indices, labels })
    }

    fn new(content: Content, values: Values<'a>) -> Self {
        Self { name: None, content, values, mask: Mask::None, ticks_per_second: 1 }
    }

    /// Gives the column a name. Either all arrays of a batch have a name or none has.
    pub fn named(self, name: &'a str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// Sets the mask to one flag for each row, which is true where the value is missing.
    pub fn nulls(self, is_null: &'a [bool]) -> Self {
        Self { mask: Mask::Nulls(is_null), ..self }
    }

    /// Sets the mask to a bitmap as in Arrow: row `r` has a value if bit `offset + r` is set. The
    /// bits of a byte count from the lowest.
    pub fn validity(self, bits: &'a [u8], offset: usize) -> Self {
        Self { mask: Mask::Validity { bits, offset }, ..self }
    }

    pub(super) fn len(&self) -> usize {
        match self.values {
            Values::F32(values) => values.len(),
            Values::F64(values) => values.len(),
            Values::I32(values) | Values::Text { indices: values, .. } => values.len(),
            Values::I64(values) => values.len(),
        }
    }

    pub(super) fn is_f32(&self) -> bool {
        matches!(self.values, Values::F32(_))
    }

    pub(super) fn labels(&self) -> &'a [&'a str] {
        if let Values::Text { labels, .. } = self.values { labels } else { &[] }
    }

    /// The labels that some row holds, each with its number of rows.
    pub(super) fn used_labels(&self) -> impl Iterator<Item = (&'a str, u64)> {
        let mut rows = vec![0; self.labels().len()];
        self.visit_labels(|_, label| rows[label] += 1);
        self.labels().iter().copied().zip(rows).filter(|&(_, rows)| rows > 0)
    }

    pub(super) fn has_values(&self) -> bool {
        (0..self.len()).filter(|&row| self.is_valid(row)).any(|row| match self.values {
            Values::F32(values) => !values[row].is_nan(),
            Values::F64(values) => !values[row].is_nan(),
            Values::Text { indices, .. } => indices[row] >= 0,
            Values::I32(_) | Values::I64(_) => true,
        })
    }

    /// Calls `each(row, number)` for the rows that are not null. An array of text has no numbers.
    #[inline]
    pub(super) fn visit_numbers(&self, mut each: impl FnMut(usize, f64)) {
        match self.values {
            Values::F32(values) => self.rows(values).for_each(|(row, it)| each(row, it.into())),
            Values::F64(values) => self.rows(values).for_each(|(row, it)| each(row, it)),
            Values::I32(values) => self.rows(values).for_each(|(row, it)| each(row, it.into())),
            Values::I64(values) => {
                self.rows(values).for_each(|(row, it)| each(row, self.scale(it)))
            }
            Values::Text { .. } => {}
        }
    }

    /// Calls `each(row, index of its label)` for the rows that hold text.
    pub(super) fn visit_labels(&self, mut each: impl FnMut(usize, usize)) {
        if let Values::Text { indices, .. } = self.values {
            let rows = self.rows(indices).filter(|&(_, index)| index >= 0);
            rows.for_each(|(row, index)| each(row, index as usize));
        }
    }

    /// Whole seconds and their fraction are converted separately, since an `f64` cannot hold a count of
    /// nanoseconds, and rounding that count would make the result depend on the unit.
    fn scale(&self, ticks: i64) -> f64 {
        if self.ticks_per_second == 1 {
            return ticks as f64;
        }
        let (count, unit) = (ticks.unsigned_abs(), self.ticks_per_second);
        ((count / unit) as f64 + (count % unit) as f64 / unit as f64).copysign(ticks as f64)
    }

    fn rows<T: Copy>(&self, values: &[T]) -> impl Iterator<Item = (usize, T)> {
        values.iter().copied().enumerate().filter(|&(row, _)| self.is_valid(row))
    }

    #[inline]
    fn is_valid(&self, row: usize) -> bool {
        match self.mask {
            Mask::None => true,
            Mask::Nulls(is_null) => !is_null[row],
            Mask::Validity { bits, offset } => {
                bits[(offset + row) / 8] >> ((offset + row) % 8) & 1 == 1
            }
        }
    }

    /// Checks all that the other methods rely on.
    fn check(&self, rows: usize) -> Result<(), String> {
        let mask_fits = match self.mask {
            Mask::None => true,
            Mask::Nulls(is_null) => is_null.len() == rows,
            Mask::Validity { bits, offset } => {
                offset.saturating_add(rows).div_ceil(8) <= bits.len()
            }
        };
        if self.len() != rows {
            return Err(format!("{} values for {rows} rows", self.len()));
        } else if !mask_fits {
            return Err(format!("a mask that does not fit the {rows} rows"));
        } else if self.ticks_per_second == 0 {
            return Err("0 ticks per second".to_owned());
        }
        let (mut largest, labels) = (None, self.labels().len());
        self.visit_labels(|_, index| largest = largest.max(Some(index)));
        match largest.filter(|&index| index >= labels) {
            Some(index) => Err(format!("the index {index} for {labels} labels")),
            None => Ok(()),
        }
    }
}

/// Checks the arrays, and puts them in the order of `names` if they have names too.
///
/// An error completes a sentence such as "a batch has ...".
pub(super) fn arrange<'a>(
    arrays: &[Array<'a>],
    names: Option<&[String]>,
) -> Result<Vec<Array<'a>>, String> {
    for (index, array) in arrays.iter().enumerate() {
        array.check(arrays[0].len()).map_err(|problem| match array.name {
            Some(name) => format!("{problem} in column {name:?}"),
            None => format!("{problem} in column {index}"),
        })?;
    }
    let given: Vec<&str> = arrays.iter().filter_map(|array| array.name).collect();
    if !given.is_empty() && given.len() < arrays.len() {
        return Err("names for only some of the columns".to_owned());
    }
    let Some(names) = names.filter(|_| !given.is_empty()) else { return Ok(arrays.to_vec()) };
    Ok(names::find(names, &given)?.iter().map(|&at| arrays[at]).collect())
}
