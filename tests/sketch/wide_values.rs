//! Values that an `f32` cannot hold.

use allhands::aggregate::Split;
use allhands::sketch::ColumnKind::Numeric;
use allhands::sketch::{Batch, Sketch};

use crate::{cuts_alone, cuts_of, one_column, sketch_of};

#[test]
fn an_hour_of_epoch_seconds_is_cut_evenly_in_every_layout() {
    let seconds = Vec::from_iter((0..3600).rev().map(|it| 1_700_000_000.0 + f64::from(it)));
    let (by_row, rows) = (Vec::from_iter(0..=3600), Vec::from_iter(0..3600));
    for batch in [
        Batch::dense_f64(&seconds, 1),
        Batch::dense_f64(&seconds, 1).weights(&[0.5; 3600]),
        Batch::sparse_rows_f64(&by_row, &[0; 3600], &seconds),
        Batch::sorted_columns_f64(&[0, 3600], &rows, &seconds, 3600),
    ] {
        let stored = sketch_of(&[Numeric], 600, batch).to_bytes();
        let parts = [one_column(&[], 600), Sketch::from_bytes(&stored).unwrap()];
        let cuts = cuts_of(&parts, Split::Rows);
        for (second, &value) in seconds.iter().rev().enumerate() {
            assert_eq!(cuts.bin_f64(0, value), Some(second / 6));
        }
        assert_eq!(cuts_of(&parts, Split::Columns).column_f64(1), cuts.column_f64(0));
    }
}

#[test]
fn the_type_of_a_batch_does_not_change_the_result() {
    let mut rng = fastrand::Rng::with_seed(1);
    let narrow = Vec::from_iter((0..20_000).map(|_| rng.f32()));
    let mut wide = Vec::from_iter(narrow.iter().map(|&value| f64::from(value)));
    let of_wide =
        |values: &[f64]| cuts_alone(&sketch_of(&[Numeric], 8, Batch::dense_f64(values, 1)));
    let mut mixed = one_column(&narrow, 8);
    assert_eq!(of_wide(&wide), cuts_alone(&mixed));
    assert!(!of_wide(&wide).is_wide(0));

    wide.push(0.1);
    mixed.push(Batch::dense_f64(&[0.1], 1));
    assert_eq!(of_wide(&wide), cuts_alone(&mixed));
    assert!(of_wide(&wide).is_wide(0));
}

#[test]
fn a_value_finds_its_bin_as_an_f32_too() {
    let cuts = cuts_alone(&sketch_of(&[Numeric], 8, Batch::dense_f64(&[0.1, 0.7, 39.1], 1)));
    assert_eq!([0.1, 0.7, 39.1].map(|value| cuts.bin(0, value)), [0, 1, 2].map(Some));
}

#[test]
fn the_largest_and_smallest_floats_give_finite_cuts_and_separate_bins() {
    let values = [f64::MIN, 0.0, 5e-324, 1e39, f64::MAX];
    let cuts = cuts_alone(&sketch_of(&[Numeric], 8, Batch::dense_f64(&values, 1)));
    assert_eq!(values.map(|value| cuts.bin_f64(0, value)), [0, 1, 2, 3, 4].map(Some));
    assert!(cuts.values().iter().chain(cuts.min_values()).all(|value| value.is_finite()));
    let json = serde_json::to_string(&cuts).unwrap();
    assert_eq!(serde_json::from_str::<allhands::sketch::Cuts>(&json).unwrap(), cuts);
}
