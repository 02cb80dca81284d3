//! One rank's work: stream its share into a sketch, and describe the columns.

use serde::{Deserialize, Serialize};

use crate::aggregate::{self, Split};
use crate::blocking::Communicator;
use crate::sketch::{Batch, Quantiles, Sketch};
use crate::table::{Column, Row, Table};

/// The values in a batch, which must be large enough to be worth sharing among threads.
const BATCH_VALUES: usize = 1 << 18;

pub const HISTOGRAM_BARS: usize = 16;

#[derive(Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub count: u64,
    pub missing: u64,
    pub mean: Option<f64>,
    pub deviation: Option<f64>,
    pub values: Values,
}

#[derive(Serialize, Deserialize)]
pub enum Values {
    Numeric { is_wide: bool, min_value: f64, cuts: Vec<f64>, spread: Option<Spread> },
    Categorical { categories: Vec<String>, weights: Vec<f64> },
}

/// Where a column's numbers lie, if it has any.
#[derive(Serialize, Deserialize)]
pub struct Spread {
    pub smallest: f64,
    pub median: f64,
    pub largest: f64,
    /// The weight in each bar. The bars are equally wide, and run from the smallest number to the
    /// largest.
    pub histogram: Vec<f64>,
}

/// The profile of every column of the table, on every rank.
pub fn profile(
    comm: &Communicator,
    table: &Table,
    split: Split,
    bins: usize,
) -> crate::Result<Vec<Profile>> {
    let columns = table.columns();
    let mut sketch = Sketch::new(columns.iter().map(Column::kind), bins);
    let count = |column: &Column| vec![0.0; column.categories().map_or(0, <[_]>::len)];
    let mut category_weights: Vec<Vec<f64>> = columns.iter().map(count).collect();
    let mut rows = SparseRows::default();
    table.read(comm, |row| {
        for (&column, &code) in row.columns.iter().zip(&row.values) {
            if let Some(weight) = category_weights[column as usize].get_mut(code as usize) {
                *weight += f64::from(row.weight);
            }
        }
        rows.push(row);
        if rows.values.len() + rows.weights.len() >= BATCH_VALUES {
            rows.drain_into(&mut sketch);
        }
    })?;
    rows.drain_into(&mut sketch);

    let quantiles = comm.block_on(async |comm| sketch.quantiles(&comm, split).await)?;
    let category_weights =
        comm.block_on(async |comm| aggregate::sum(&comm, split, category_weights.concat()).await)?;
    let profiles = describe(table, &quantiles, category_weights);
    if split == Split::Rows {
        return Ok(profiles);
    }
    Ok(comm.all_gather_value(profiles)?.into_iter().flatten().collect())
}

fn describe(table: &Table, quantiles: &Quantiles, category_weights: Vec<f64>) -> Vec<Profile> {
    let cuts = quantiles.cuts();
    let mut category_weights = category_weights.into_iter();
    let describe_column = |(index, column): (usize, &Column)| {
        let values = match column.categories() {
            Some(categories) => Values::Categorical {
                categories: categories.to_vec(),
                weights: category_weights.by_ref().take(categories.len()).collect(),
            },
            None => Values::Numeric {
                is_wide: cuts.is_wide(index),
                min_value: cuts.min_values_f64()[index],
                cuts: cuts.column_f64(index).to_vec(),
                spread: spread(quantiles, index),
            },
        };
        Profile {
            name: column.name().to_owned(),
            count: table.rows() - column.missing(),
            missing: column.missing(),
            mean: quantiles.mean(index),
            deviation: quantiles.deviation(index),
            values,
        }
    };
    table.columns().iter().enumerate().map(describe_column).collect()
}

fn spread(quantiles: &Quantiles, column: usize) -> Option<Spread> {
    let at = |fraction| quantiles.quantile_f64(column, fraction);
    let (smallest, median, largest) = (at(0.0)?, at(0.5)?, at(1.0)?);
    let step = (largest - smallest) / HISTOGRAM_BARS as f64;
    let edges = (1..HISTOGRAM_BARS).map(|bar| smallest + step * bar as f64);
    // In a federated group some rows lie beyond each end, and they count in the outer bars.
    let edges = [f64::NEG_INFINITY].into_iter().chain(edges);
    let below = edges.chain([f64::INFINITY]).map(|edge| quantiles.weight_below_f64(column, edge));
    let below: Vec<f64> = below.collect::<Option<_>>()?;
    let histogram = below.array_windows().map(|[lower, upper]| upper - lower).collect();
    Some(Spread { smallest, median, largest, histogram })
}

struct SparseRows {
    pointers: Vec<usize>,
    columns: Vec<u32>,
    values: Vec<f64>,
    weights: Vec<f32>,
}

impl Default for SparseRows {
    fn default() -> Self {
        Self { pointers: vec![0], columns: Vec::new(), values: Vec::new(), weights: Vec::new() }
    }
}

impl SparseRows {
    fn push(&mut self, row: &Row) {
        self.columns.extend(&row.columns);
        self.values.extend(&row.values_f64);
        self.pointers.push(self.values.len());
        self.weights.push(row.weight);
    }

    fn drain_into(&mut self, sketch: &mut Sketch) {
        let Self { pointers, columns, values, weights } = std::mem::take(self);
        sketch.push(Batch::sparse_rows_f64(&pointers, &columns, &values).weights(&weights));
    }
}
