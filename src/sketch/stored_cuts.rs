//! The serde form of cuts.
//!
//! Format 1 is XGBoost's layout with `f32` values. Format 2 has `f64` values, and adds the details
//! of each column. Cuts are written in format 1 whenever it can hold them.

use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::cuts::Details;
use super::{ColumnKind, Cuts};

const FIELDS: [&str; 6] = ["format", "kinds", "pointers", "values", "min_values", "column_details"];

impl Serialize for Cuts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let is_in_format_1 = |kind| matches!(kind, &ColumnKind::Numeric | &ColumnKind::Categorical);
        let is_plain = self.kinds().iter().all(is_in_format_1)
            && self.details.iter().all(|details| *details == Details::default());
        let [format, kinds, pointers, values, min_values, details] = FIELDS;
        let mut fields = serializer.serialize_struct("Cuts", if is_plain { 5 } else { 6 })?;
        fields.serialize_field(format, if is_plain { &1_u32 } else { &2 })?;
        fields.serialize_field(kinds, self.kinds())?;
        fields.serialize_field(pointers, self.pointers())?;
        if is_plain {
            fields.serialize_field(values, self.values())?;
            fields.serialize_field(min_values, self.min_values())?;
        } else {
            fields.serialize_field(values, self.values_f64())?;
            fields.serialize_field(min_values, self.min_values_f64())?;
            fields.serialize_field(details, &self.details)?;
        }
        fields.end()
    }
}

impl<'de> Deserialize<'de> for Cuts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_struct("Cuts", &FIELDS, CutsVisitor)
    }
}

struct CutsVisitor;

impl<'de> Visitor<'de> for CutsVisitor {
    type Value = Cuts;

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("cuts")
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Cuts, A::Error> {
        let cuts = Unchecked::deserialize(MapAccessDeserializer::new(fields))?;
        cuts.with_printed_columns().and_then(Unchecked::check).map_err(de::Error::custom)
    }

    /// A binary encoding such as bincode identifies fields only by their position. So the field `format`
    /// is read first, and decides which fields follow.
    fn visit_seq<A: SeqAccess<'de>>(self, mut fields: A) -> Result<Cuts, A::Error> {
        let mut cuts = Unchecked { format: next(&mut fields)?, ..Unchecked::default() };
        check_format(cuts.format).map_err(de::Error::custom)?;
        (cuts.kinds, cuts.pointers) = (next(&mut fields)?, next(&mut fields)?);
        if cuts.format == 1 {
            for list in [&mut cuts.values, &mut cuts.min_values] {
                list.extend(next::<Vec<f32>, _>(&mut fields)?.into_iter().map(f64::from));
            }
        } else {
            (cuts.values, cuts.min_values) = (next(&mut fields)?, next(&mut fields)?);
            cuts.column_details = next(&mut fields)?;
        }
        cuts.check().map_err(de::Error::custom)
    }
}

fn next<'de, T: Deserialize<'de>, A: SeqAccess<'de>>(fields: &mut A) -> Result<T, A::Error> {
    fields.next_element()?.ok_or_else(|| de::Error::custom("the cuts have too few fields"))
}

/// The fields have defaults, so that the error for an unknown format names the format's number and not
/// a missing field.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Unchecked {
    format: u32,
    kinds: Vec<ColumnKind>,
    pointers: Vec<usize>,
    values: Vec<f64>,
    min_values: Vec<f64>,
    column_details: Vec<Details>,
    /// What `allhands sketch --json` prints in place of the lists.
    columns: Option<Printed>,
}

#[derive(Deserialize)]
struct PrintedColumn {
    name: Option<String>,
    kind: ColumnKind,
    #[serde(default)]
    wide: bool,
    min: Option<f64>,
    #[serde(default)]
    cuts: Vec<f64>,
    categories: Option<Vec<String>>,
}

/// The field `columns`. It accepts any value, since users may store a field of that name beside the cuts.
#[derive(Deserialize)]
#[serde(untagged)]
enum Printed {
    Columns(Vec<PrintedColumn>),
    Other(IgnoredAny),
}

impl Unchecked {
    fn with_printed_columns(mut self) -> Result<Self, String> {
        let columns = match self.columns.take() {
            _ if self.format != 1 || !self.pointers.is_empty() => return Ok(self),
            None => return Ok(self),
            Some(Printed::Columns(columns)) => columns,
            Some(Printed::Other(_)) => {
                return Err("the columns are not as `allhands sketch --json` prints them".into());
            }
        };
        let mut all = Self { format: 2, pointers: vec![0], ..Self::default() };
        for PrintedColumn { name, kind, wide, mut min, mut cuts, categories } in columns {
            if kind == ColumnKind::Categorical {
                // A column with no value at all still has a bin.
                let codes = 0..categories.as_ref().map_or(0, Vec::len).max(1);
                (min, cuts) = (Some(0.0), codes.map(|code| code as f64).collect());
            }
            all.kinds.push(kind);
            all.values.extend(cuts);
            all.pointers.push(all.values.len());
            all.min_values.push(min.unwrap_or(f64::NAN));
            all.column_details.push(Details { name, wide, categories });
        }
        Ok(all)
    }

    fn check(self) -> Result<Cuts, String> {
        let Self { format, kinds, pointers, mut values, min_values, mut column_details, .. } = self;
        check_format(format)?;
        let columns = kinds.len();
        if format == 1 {
            column_details = vec![Details::default(); columns];
        }
        if [pointers.len(), min_values.len() + 1, column_details.len() + 1] != [columns + 1; 3] {
            return Err(
                "the cuts' kinds, pointers, min values and details differ in columns".into()
            );
        }
        let rises = pointers.is_sorted_by(|a, b| a < b);
        if !rises || pointers[0] != 0 || pointers[columns] != values.len() {
            return Err("the cuts' pointers must rise from 0 to the number of values".into());
        }
        let mut cuts = Cuts::empty();
        for (column, details) in column_details.into_iter().enumerate() {
            let (kind, mut min_value) = (kinds[column], min_values[column]);
            let values = &mut values[pointers[column]..pointers[column + 1]];
            if !details.wide {
                values.iter_mut().chain([&mut min_value]).for_each(|it| *it = written_f32(*it));
            }
            check_column(kind, &details, min_value, values)
                .map_err(|rule| format!("the cuts of column {column} must {rule}"))?;
            cuts.push(kind, details, min_value, values);
        }
        Ok(cuts)
    }
}

fn check_format(format: u32) -> Result<(), String> {
    match format {
        1 | 2 => Ok(()),
        _ => Err(format!("the cuts have format {format}, but this release reads 1 to 2")),
    }
}

fn check_column(kind: ColumnKind, details: &Details, min: f64, cuts: &[f64]) -> Result<(), String> {
    let (is_ordered, order) = match kind {
        ColumnKind::Categorical => {
            (cuts.iter().zip(0_u32..).all(|(&cut, code)| cut == f64::from(code)), "0, 1, 2...")
        }
        _ => (cuts.is_sorted_by(|a, b| a < b), "strictly ascending"),
    };
    let fits = |categories: &Vec<String>| {
        kind == ColumnKind::Categorical
            && categories.len().max(1) == cuts.len()
            && categories.is_sorted_by(|a, b| a < b)
    };
    if !(is_ordered && cuts.iter().chain([&min]).all(|value| value.is_finite())) {
        Err(format!("be finite and {order}"))
    } else if !details.categories.as_ref().is_none_or(fits) {
        Err("have one category for each code, in sorted order".to_owned())
    } else {
        Ok(())
    }
}

/// Recovers an `f32` that was written in decimal and read as `value`. A cast would round a second time,
/// which gives the wrong neighbour for a number such as 7.038531e-26.
fn written_f32(value: f64) -> f64 {
    let cast = f64::from(value as f32);
    if cast == value { cast } else { format!("{value:e}").parse::<f32>().map_or(cast, f64::from) }
}
