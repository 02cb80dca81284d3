//! Bin boundaries, and their stored form.

use serde::de::{self, IgnoredAny};
use serde::{Deserialize, Deserializer, Serialize};

use super::ColumnKind;

/// The version of the stored form.
const FORMAT: u32 = 1;

/// The bin boundaries of a table's columns, laid out as XGBoost's are.
///
/// Column `c` owns `values()[pointers()[c]..pointers()[c + 1]]`: at least one cut, all finite and
/// strictly ascending. A numeric column's cuts are the exclusive upper bounds of its bins. A
/// categorical column's are its codes, from 0 to the largest seen.
///
/// The serde form carries a version, and reading it checks all of the above. The JSON that
/// `allhands sketch --json` prints can be read as cuts too.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Cuts {
    format: u32,
    kinds: Vec<ColumnKind>,
    pointers: Vec<usize>,
    values: Vec<f32>,
    min_values: Vec<f32>,
}

impl Cuts {
    pub(super) fn empty() -> Self {
        Self {
            format: FORMAT,
            kinds: Vec::new(),
            pointers: vec![0],
            values: Vec::new(),
            min_values: Vec::new(),
        }
    }

    pub(super) fn push(
        &mut self,
        kind: ColumnKind,
        min_value: f32,
        cuts: impl IntoIterator<Item = f32>,
    ) {
        self.kinds.push(kind);
        self.min_values.push(min_value);
        self.values.extend(cuts);
        self.pointers.push(self.values.len());
    }

    /// The kind of each column.
    pub fn kinds(&self) -> &[ColumnKind] {
        &self.kinds
    }

    /// Where each column's cuts start in [`Self::values`], and where the last one's end.
    pub fn pointers(&self) -> &[usize] {
        &self.pointers
    }

    /// The cuts of all columns, one column after another. There is one for each bin.
    pub fn values(&self) -> &[f32] {
        &self.values
    }

    /// For each column, a bound below its first bin; 0 if it is categorical.
    pub fn min_values(&self) -> &[f32] {
        &self.min_values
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
        let cuts = self.column(column);
        match self.kinds[column] {
            ColumnKind::Numeric if value.is_nan() => None,
            ColumnKind::Numeric => Some(cuts[..cuts.len() - 1].partition_point(|&c| c <= value)),
            ColumnKind::Categorical => {
                let code = value as usize;
                (cuts.get(code) == Some(&value)).then_some(code)
            }
        }
    }
}

impl<'de> Deserialize<'de> for Cuts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // A binary format may know fields only by their place, so there `columns` must take no room.
        let cuts = match deserializer.is_human_readable() {
            true => Unchecked::deserialize(deserializer)?.with_columns().and_then(Unchecked::check),
            false => Unchecked::<()>::deserialize(deserializer)?.check(),
        };
        cuts.map_err(de::Error::custom)
    }
}

/// Fields have defaults so that another version is refused by its number, not for its shape.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Unchecked<Columns: Default> {
    format: u32,
    kinds: Vec<ColumnKind>,
    pointers: Vec<usize>,
    values: Vec<f32>,
    min_values: Vec<f32>,
    /// What `allhands sketch --json` prints in place of the four lists.
    columns: Columns,
}

#[derive(Deserialize)]
struct PrintedColumn {
    kind: ColumnKind,
    min: Option<f32>,
    #[serde(default)]
    cuts: Vec<f32>,
    #[serde(default)]
    categories: Vec<IgnoredAny>,
}

/// Any value, since stored cuts may have a `columns` of the user's own beside them.
#[derive(Deserialize)]
#[serde(untagged)]
enum Printed {
    Columns(Vec<PrintedColumn>),
    Other(IgnoredAny),
}

impl Unchecked<Option<Printed>> {
    fn with_columns(mut self) -> Result<Self, String> {
        let columns = match self.columns.take() {
            _ if self.format != FORMAT || !self.pointers.is_empty() => return Ok(self),
            None => return Ok(self),
            Some(Printed::Columns(columns)) => columns,
            Some(Printed::Other(_)) => {
                return Err("the columns are not as `allhands sketch --json` prints them".into());
            }
        };
        let mut all = Cuts::empty();
        for PrintedColumn { kind, min, cuts, categories } in columns {
            match kind {
                ColumnKind::Numeric => all.push(kind, min.unwrap_or(f32::NAN), cuts),
                // A column with no value at all still has a bin.
                ColumnKind::Categorical => {
                    all.push(kind, 0.0, (0..categories.len().max(1)).map(|code| code as f32))
                }
            }
        }
        let Cuts { kinds, pointers, values, min_values, .. } = all;
        Ok(Self { kinds, pointers, values, min_values, ..self })
    }
}

impl<Columns: Default> Unchecked<Columns> {
    fn check(self) -> Result<Cuts, String> {
        let Self { format, kinds, pointers, values, min_values, .. } = self;
        if format != FORMAT {
            return Err(format!("the cuts have format {format}, but this release reads {FORMAT}"));
        }
        if pointers.len() != kinds.len() + 1 || min_values.len() != kinds.len() {
            return Err("the cuts' kinds, pointers and min values differ in columns".into());
        }
        let rises = pointers.is_sorted_by(|a, b| a < b);
        if !rises || pointers[0] != 0 || pointers[kinds.len()] != values.len() {
            return Err("the cuts' pointers must rise from 0 to the number of values".into());
        }
        let cuts = Cuts { format, kinds, pointers, values, min_values };
        for (column, kind) in cuts.kinds.iter().enumerate() {
            let values = cuts.column(column);
            let finite = values.iter().chain([&cuts.min_values[column]]).all(|v| v.is_finite());
            let (ordered, order) = match kind {
                ColumnKind::Numeric => (values.is_sorted_by(|a, b| a < b), "strictly ascending"),
                ColumnKind::Categorical => {
                    (values.iter().zip(0..).all(|(&v, code)| v == code as f32), "0, 1, 2...")
                }
            };
            if !(finite && ordered) {
                return Err(format!("the cuts of column {column} must be finite and {order}"));
            }
        }
        Ok(cuts)
    }
}
