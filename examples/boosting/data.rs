//! A rank's part of the table, in memory: first as values, then as bins.

use std::convert::Infallible;

use allhands::aggregate::{self, Split};
use allhands::sketch::{Batch, Cuts, Sketch};
use allhands::table::{Column, Table};
use allhands::{Communicator, Result, blocking};

const HELD_OUT_EVERY: u64 = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Training,
    HeldOut,
    Unlabelled,
}

/// Sparse rows, so that missing values cost nothing.
#[derive(Default)]
pub struct Data {
    pointers: Vec<usize>,
    columns: Vec<u32>,
    values: Vec<f64>,
    /// NaN where there is none, which in a vertical split is everywhere but on rank 0.
    pub labels: Vec<f32>,
    pub weights: Vec<f32>,
    pub purposes: Vec<Purpose>,
}

impl Data {
    pub fn read(
        comm: &blocking::Communicator,
        table: &Table,
        split: Split,
        own_files: bool,
    ) -> Result<Self> {
        let mut data = Self { pointers: vec![0], ..Self::default() };
        let (mut indices, mut unlabelled) = (Vec::new(), Vec::new());
        table.read(comm, |row| {
            data.columns.extend(&row.columns);
            data.values.extend(&row.values_f64);
            data.pointers.push(data.values.len());
            data.labels.push(row.label.unwrap_or(f32::NAN));
            data.weights.push(row.weight);
            indices.push(row.index);
            unlabelled.extend(row.label.is_none().then_some(row.index));
        })?;

        // Counting through the whole table holds out the same rows in every split.
        let mut unlabelled = match split {
            // Each rank numbers the rows of its own files from 0.
            Split::Rows if own_files => unlabelled,
            Split::Rows => comm.all_gather_v(&unlabelled[..])?.values().to_vec(),
            _ => comm.block_on(async |comm| {
                aggregate::apply_with_labels(&comm, split, || Ok::<_, Infallible>(unlabelled)).await
            })?,
        };
        unlabelled.sort_unstable();
        let purpose = |index: &u64| match unlabelled.binary_search(index) {
            Ok(_) => Purpose::Unlabelled,
            Err(skipped) if (index - skipped as u64).is_multiple_of(HELD_OUT_EVERY) => {
                Purpose::HeldOut
            }
            Err(_) => Purpose::Training,
        };
        data.purposes = indices.iter().map(purpose).collect();
        Ok(data)
    }

    pub fn rows(&self) -> usize {
        self.purposes.len()
    }

    pub fn rows_for(&self, purpose: Purpose) -> impl Iterator<Item = usize> {
        (0..self.rows()).filter(move |&row| self.purposes[row] == purpose)
    }
}

/// The rows again, with each value replaced by its place in a histogram of all columns.
pub struct Binned {
    pub cuts: Cuts,
    pointers: Vec<usize>,
    bins: Vec<u32>,
}

impl Binned {
    pub async fn new(
        comm: &Communicator,
        split: Split,
        table: &Table,
        data: &Data,
        bins: usize,
    ) -> Result<Self> {
        let mut weights = vec![0.0; data.rows()];
        data.rows_for(Purpose::Training).for_each(|row| weights[row] = data.weights[row]);
        let mut sketch = Sketch::new(table.columns().iter().map(Column::kind), bins);
        let batch = Batch::sparse_rows_f64(&data.pointers, &data.columns, &data.values);
        sketch.push(batch.weights(&weights));
        let cuts = sketch.cuts(comm, split).await?;

        let bin = |(&column, &value): (&u32, &f64)| {
            let bin = cuts.bin_f64(column as usize, value).expect("the sketch saw this very value");
            (cuts.pointers()[column as usize] + bin) as u32
        };
        let bins = data.columns.iter().zip(&data.values).map(bin).collect();
        Ok(Self { cuts, pointers: data.pointers.clone(), bins })
    }

    pub fn row(&self, row: usize) -> impl Iterator<Item = usize> {
        self.bins[self.pointers[row]..self.pointers[row + 1]].iter().map(|&bin| bin as usize)
    }
}
