//! One table in every layout and split, on any number of ranks and threads.

use std::ops::Range;

use allhands::aggregate::Split;
use allhands::sketch::{Batch, ColumnKind, Sketch};
use fastrand::Rng;

use crate::{cuts_alone, cuts_of, sketch_of};

const RANKS: usize = 4;

#[derive(Clone, Copy, Debug)]
enum Layout {
    Dense,
    SparseRows,
    SortedColumns,
}

/// Half of the entries are missing, and every other column has 13 categories.
struct Table {
    rows: Vec<Vec<f32>>,
    hessians: Vec<f32>,
}

fn kind(column: usize) -> ColumnKind {
    if column.is_multiple_of(2) { ColumnKind::Numeric } else { ColumnKind::Categorical }
}

impl Table {
    fn random(seed: u64, rows: usize, columns: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let hessians = (0..rows).map(|_| rng.f32()).collect();
        let mut cell = |column| match kind(column) {
            _ if rng.bool() => f32::NAN,
            ColumnKind::Numeric => rng.f32(),
            _ => f32::from(rng.u8(..13)),
        };
        Self { rows: (0..rows).map(|_| (0..columns).map(&mut cell).collect()).collect(), hessians }
    }

    fn push(&self, sketch: &mut Sketch, layout: Layout, rows: Range<usize>, columns: Range<usize>) {
        let hessians = &self.hessians[rows.clone()];
        let block: Vec<&[f32]> = self.rows[rows].iter().map(|row| &row[columns.clone()]).collect();
        let (mut pointers, mut indices, mut values) = (vec![0], Vec::new(), Vec::new());
        let mut append = |line: &mut dyn Iterator<Item = f32>, sort: bool| {
            let mut entries: Vec<(f32, u32)> = line.zip(0..).filter(|e| !e.0.is_nan()).collect();
            if sort {
                entries.sort_by(|a, b| a.0.total_cmp(&b.0));
            }
            values.extend(entries.iter().map(|entry| entry.0));
            indices.extend(entries.iter().map(|entry| entry.1));
            pointers.push(values.len());
        };
        let batch = match layout {
            Layout::Dense => {
                values = block.concat();
                Batch::dense(&values, columns.len())
            }
            Layout::SparseRows => {
                block.iter().for_each(|row| append(&mut row.iter().copied(), false));
                Batch::sparse_rows(&pointers, &indices, &values)
            }
            Layout::SortedColumns => {
                (0..columns.len()).for_each(|c| append(&mut block.iter().map(|row| row[c]), true));
                Batch::sorted_columns(&pointers, &indices, &values, block.len())
            }
        };
        sketch.push(batch.hessians(hessians));
    }

    fn sketch(
        &self,
        bins: usize,
        layout: Layout,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Sketch {
        let mut sketch = Sketch::new(columns.clone().map(kind), bins);
        self.push(&mut sketch, layout, rows, columns);
        sketch
    }
}

fn four_ranks_match_one_process(split: Split, rows: usize, columns: usize) {
    let (all_rows, all_columns) =
        if split == Split::Rows { (RANKS * rows, columns) } else { (rows, RANKS * columns) };
    let table = Table::random(1, all_rows, all_columns);
    let expected = cuts_alone(&table.sketch(64, Layout::Dense, 0..all_rows, 0..all_columns));
    for layout in [Layout::SparseRows, Layout::SortedColumns] {
        let part = |rank: usize| match split {
            Split::Rows => table.sketch(64, layout, rank * rows..(rank + 1) * rows, 0..columns),
            _ => table.sketch(64, layout, 0..rows, rank * columns..(rank + 1) * columns),
        };
        let cuts = cuts_of(&Vec::from_iter((0..RANKS).map(part)), split);
        assert_eq!(cuts.kinds(), expected.kinds(), "{layout:?}");
        assert_eq!(cuts.pointers(), expected.pointers(), "{layout:?}");
        assert_eq!(cuts.min_values(), expected.min_values(), "{layout:?}");
        for (cut, expected) in cuts.values().iter().zip(expected.values()) {
            assert!((cut - expected).abs() <= 0.02, "{layout:?}: {cut} for {expected}");
        }
    }
}

#[test]
fn four_ranks_that_split_rows_match_one_process() {
    four_ranks_match_one_process(Split::Rows, 10, 10);
    four_ranks_match_one_process(Split::Rows, 4000, 200);
}

#[test]
fn four_ranks_that_split_columns_match_one_process() {
    four_ranks_match_one_process(Split::Columns, 10, 10);
    four_ranks_match_one_process(Split::Columns, 4000, 200);
    four_ranks_match_one_process(Split::Vertical, 10, 10);
}

#[test]
fn all_ranks_hold_identical_cuts() {
    for seed in 0..3 {
        let table = Table::random(seed, RANKS * 1000, 100);
        // With the most bins, the columns take several merges.
        for bins in [2, 16, 256, 1000] {
            let part =
                |r: usize| table.sketch(bins, Layout::SparseRows, r * 1000..(r + 1) * 1000, 0..100);
            let cuts = cuts_of(&Vec::from_iter((0..RANKS).map(part)), Split::Rows);
            assert_eq!(cuts.kinds().len(), 100);
            assert!((bins * 3 / 4..=bins).contains(&cuts.column(98).len()), "seed {seed}");
        }
    }
}

#[test]
fn thirteen_threads_count_each_of_a_hundred_columns_once() {
    let table = Table::random(2, 1000, 100);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(13).build().unwrap();
    for layout in [Layout::Dense, Layout::SparseRows, Layout::SortedColumns] {
        let sketch = pool.install(|| table.sketch(16, layout, 0..1000, 0..100));
        let quantiles = crate::on_ranks(1, async |comm| sketch.quantiles(comm, Split::Rows).await);
        for column in (0..100).step_by(2) {
            let present = table.rows.iter().zip(&table.hessians).filter(|r| !r.0[column].is_nan());
            let weight: f64 = present.map(|(_, &hessian)| f64::from(hessian)).sum();
            let counted = quantiles[0].as_ref().unwrap().weight_below(column, f32::INFINITY);
            assert!((counted.unwrap() - weight).abs() < 1e-6, "{layout:?}, column {column}");
        }
        let mut serial = Sketch::new((0..100).map(kind), 16).threads(1);
        table.push(&mut serial, layout, 0..1000, 0..100);
        assert_eq!(cuts_alone(&sketch), cuts_alone(&serial), "{layout:?}");
    }
}

#[test]
fn neither_batch_sizes_nor_asking_on_the_way_change_the_result() {
    let table = Table::random(3, 50_000, 4);
    let mut sketch = Sketch::new((0..4).map(kind), 64);
    for (batch, &[start, end]) in [0, 1, 1, 777, 30_000, 50_000].array_windows().enumerate() {
        table.push(&mut sketch, [Layout::Dense, Layout::SparseRows][batch % 2], start..end, 0..4);
        cuts_alone(&sketch);
    }
    assert_eq!(cuts_alone(&sketch), cuts_alone(&table.sketch(64, Layout::Dense, 0..50_000, 0..4)));
}

#[test]
fn a_row_counts_with_the_product_of_its_weights() {
    let values: Vec<f32> = (0..8).map(|value| value as f32).collect();
    let rows = Batch::dense(&values, 1);
    let median = |batch| cuts_alone(&sketch_of(&[ColumnKind::Numeric], 2, batch)).values()[0];
    let (groups, late) = ([0, 2, 2, 8], [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 7.0]);

    assert_eq!(median(rows), 4.0);
    assert_eq!(median(rows.weights(&late)), 7.0);
    assert_eq!(median(rows.hessians(&late)), 7.0);
    assert_eq!(median(rows.group_weights(&groups, &[3.0, 100.0, 1.0])), 2.0);
    assert_eq!(median(rows.group_weights(&groups, &[3.0, 100.0, 1.0]).hessians(&late)), 5.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn ranks_can_be_tasks_of_a_multi_threaded_runtime() {
    let spawn = |comm: allhands::Communicator| {
        let sketch = crate::one_column(&[comm.rank() as f32], 4);
        tokio::spawn(async move { sketch.cuts(&comm, Split::Rows).await })
    };
    let group = allhands::Communicator::in_memory(3).await.unwrap();
    for task in Vec::from_iter(group.into_iter().map(spawn)) {
        assert_eq!(task.await.unwrap().unwrap().values()[..2], [1.0, 2.0]);
    }
}
