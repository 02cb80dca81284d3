//! The second pass: cells become numbers and category codes.

use std::collections::HashMap;

use super::cell::{self, Mark};
use super::fault::{Problem, quoted};
use super::scan::scan;
use super::{Column, Table};

const CHANGED: &str = "the file changed while it was being read";

/// One row of a table, without its missing values.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Row {
    /// The row's place in this rank's files, from 0, counting rows that went to other ranks.
    pub index: u64,
    /// Indices into [`Table::columns`].
    pub columns: Vec<u32>,
    /// For each of `columns`, a finite number rounded to `f32`, or the code of a category.
    pub values: Vec<f32>,
    /// The same values in 64 bits, which keep apart numbers such as times in milliseconds.
    pub values_f64: Vec<f64>,
    /// 1 if the table has no weight column.
    pub weight: f32,
    /// The label's number or code, if this rank holds labels and this row has one.
    pub label: Option<f32>,
}

#[derive(Clone, Copy)]
enum Target {
    Column(u32),
    Label,
    Weight,
}

struct Converter<'a> {
    target: Target,
    name: &'a str,
    codes: Option<HashMap<&'a str, f64>>,
}

impl<'a> Converter<'a> {
    fn new(target: Target, column: &'a Column) -> Self {
        let code = |(code, category): (usize, &'a String)| (category.as_str(), code as f64);
        let codes =
            column.categories.as_ref().map(|all| all.iter().enumerate().map(code).collect());
        Self { target, name: &column.name, codes }
    }

    fn is_unlisted(&self, cell: &str) -> bool {
        self.codes.as_ref().is_some_and(|codes| !codes.contains_key(&*cell::composed(cell)))
    }

    fn convert(&self, cell: &str, mark: Mark) -> Result<f64, String> {
        let value = match &self.codes {
            Some(codes) => codes.get(&*cell::composed(cell)).copied(),
            None => cell::number(cell, mark),
        };
        let problem = match (value.ok_or(CHANGED)?, self.target) {
            (value, _) if (value as f32).is_infinite() => "is not finite as a 32-bit float",
            (..0.0, Target::Weight) => "is a negative weight",
            (value, _) => return Ok(value),
        };
        Err(format!("{} in column {} {problem}", quoted(cell), quoted(self.name)))
    }
}

pub(super) fn read(table: &Table, mut each: impl FnMut(&Row)) -> Result<(), Problem> {
    let converters = converters_by_slot(table);
    let mut row = Row::default();
    let pass = scan(&table.files, &table.options, table.share, |mut raw| {
        row.columns.clear();
        row.values.clear();
        row.values_f64.clear();
        (row.index, row.label) = (raw.index, None);
        let mut weight = table.weight_slot.is_none().then_some(1.0);
        raw.cells(|slot, cell| {
            let Some(Some(converter)) = converters.get(slot) else { return Ok(()) };
            let is_rare = table.is_federated && converter.is_unlisted(cell);
            if !is_rare && !cell::is_missing(cell, &table.options.missing) {
                let value = converter.convert(cell, table.mark)?;
                match converter.target {
                    Target::Column(column) => {
                        row.columns.push(column);
                        row.values.push(value as f32);
                        row.values_f64.push(value);
                    }
                    Target::Label => row.label = Some(value as f32),
                    Target::Weight => weight = Some(value as f32),
                }
            }
            Ok(())
        })?;
        row.weight = weight.ok_or("the weight is missing")?;
        each(&row);
        Ok(())
    })?;
    let same = pass.fingerprints.iter().zip(&table.fingerprints).map(|(now, then)| now == then);
    match table.files.iter().zip(same).find(|(_, same)| !same) {
        Some(((_, layout), _)) => Err(format!("{}: {CHANGED}", layout.name)),
        None => Ok(()),
    }
}

fn converters_by_slot(table: &Table) -> Vec<Option<Converter<'_>>> {
    let mut converters = Vec::new();
    let mut set = |slot: usize, converter| {
        converters.resize_with(converters.len().max(slot + 1), || None);
        converters[slot] = Some(converter);
    };
    for ((&slot, column), index) in table.slots.iter().zip(&table.columns).zip(0..) {
        // A federated table may count a LIBSVM index as absent although a few rows have it.
        if !table.is_federated || column.missing < table.rows {
            set(slot, Converter::new(Target::Column(index), column));
        }
    }
    if let Some((slot, label)) = &table.label {
        set(*slot, Converter::new(Target::Label, label));
    }
    if let (Some(slot), Some(name)) = (table.weight_slot, &table.options.weight) {
        set(slot, Converter { target: Target::Weight, name, codes: None });
    }
    converters
}
