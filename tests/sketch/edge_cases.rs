//! Tables at the edges of what is allowed, and the conventions shared with XGBoost.

use allhands::aggregate::Split;
use allhands::sketch::Batch;
use allhands::sketch::ColumnKind::{Categorical, Numeric};

use crate::{cuts_alone, cuts_of, one_column, sketch_of};

const NAN: f32 = f32::NAN;

#[test]
fn few_distinct_values_each_get_a_bin_however_rare() {
    let mut values = vec![5.0; 100_000];
    values.extend([-2.0, 7.0, 6.0]);
    let cuts = cuts_of(&[one_column(&values, 4), one_column(&[5.0], 4)], Split::Rows);
    assert_eq!(cuts.values(), [5.0, 6.0, 7.0, 14.0 + 1e-5]);
    assert_eq!(cuts.min_values(), [-4.0 - 1e-5]);
}

#[test]
fn a_dominant_value_has_a_bin_to_itself() {
    let spread = (0..20_000).map(|value| value as f32);
    let values: Vec<f32> = spread.chain([7000.5; 50_000]).collect();
    let cuts = cuts_alone(&one_column(&values, 16));
    let bins = [7000.0, 7000.5, 7100.0].map(|value| cuts.bin(0, value));
    assert!(bins[0] < bins[1] && bins[1] < bins[2], "{cuts:?}");
}

#[test]
fn ranks_without_rows_change_nothing() {
    let values = [3.0, 1.0, 2.0];
    let parts = [&[][..], &values, &[]].map(|part| one_column(part, 8));
    assert_eq!(cuts_of(&parts, Split::Rows), cuts_alone(&one_column(&values, 8)));
}

#[test]
fn a_column_without_values_has_one_bin() {
    for values in [&[][..], &[NAN; 4]] {
        let part = sketch_of(&[Numeric, Categorical], 8, Batch::dense(values, 2));
        let cuts = cuts_of(&[part.clone(), part], Split::Rows);
        assert_eq!((cuts.pointers(), cuts.min_values()), (&[0, 1, 2][..], &[1e-5, 0.0][..]));
        assert_eq!(cuts.values(), [1e-5 + 2e-5, 0.0]);
    }
}

#[test]
fn ranks_without_columns_change_nothing() {
    let none = sketch_of(&[], 8, Batch::dense(&[], 0));
    assert_eq!(cuts_of(&[none.clone(), none.clone()], Split::Rows).pointers(), [0]);
    let some = one_column(&[1.0, 2.0], 8);
    assert_eq!(cuts_of(&[none, some.clone()], Split::Columns), cuts_alone(&some));
}

#[test]
fn a_constant_column_has_one_bin_and_zero_has_no_sign() {
    let parts = [one_column(&[-0.0; 50_000], 8), one_column(&[0.0], 8)];
    let cuts = cuts_of(&parts, Split::Rows);
    assert_eq!((cuts.min_values(), cuts.values()), (&[-1e-5][..], &[1e-5][..]));
}

#[test]
fn a_category_on_one_rank_is_known_to_all_whatever_the_bins() {
    let part = |codes: &[f32]| sketch_of(&[Categorical], 2, Batch::dense(codes, 1));
    let cuts = cuts_of(&[part(&[0.0, 1.0]), part(&[]), part(&[4.0])], Split::Rows);
    assert_eq!(cuts.values(), [0.0, 1.0, 2.0, 3.0, 4.0]);
    let bins = [0.0, 4.0, 5.0, 1.5, -1.0, NAN].map(|code| cuts.bin(0, code));
    assert_eq!(bins, [Some(0), Some(4), None, None, None, None]);
}

#[test]
fn weights_span_zero_to_a_billion() {
    let values: Vec<f32> = (0..40_000).map(|value| value as f32).collect();
    let weight = |&value: &f32| match value as u32 {
        0..10 => 0.0,
        20_000..30_000 => 1e9,
        _ => 1e-9,
    };
    let weights: Vec<f32> = values.iter().map(weight).collect();
    let parts = values.chunks(8000).zip(weights.chunks(8000));
    let parts = parts.map(|(v, w)| sketch_of(&[Numeric], 4, Batch::dense(v, 1).weights(w)));
    let cuts = cuts_of(&Vec::from_iter(parts), Split::Rows);

    for (cut, exact) in cuts.values().iter().zip([22_500.0, 25_000.0, 27_500.0]) {
        assert!((cut - exact).abs() <= 2500.0 / 16.0, "{cuts:?}");
    }
    // The lightest values still set the range, and only those of no weight do not.
    assert_eq!(cuts.values()[3..], [2.0 * 39_999.0]);
    let weightless = Batch::dense(&[-50.0, 1.0, 50.0], 1).weights(&[0.0, 1.0, 0.0]);
    assert_eq!(
        cuts_alone(&sketch_of(&[Numeric], 4, weightless)),
        cuts_alone(&one_column(&[1.0], 4))
    );
}

#[test]
fn the_largest_floats_give_finite_cuts_and_separate_bins() {
    let values = [f32::MIN, -1e38, 0.0, 1e-45, 3e38, f32::MAX];
    let heavy = Batch::dense(&values, 1).weights(&[f32::MAX; 6]).hessians(&[f32::MAX; 6]);
    let cuts = cuts_of(&[sketch_of(&[Numeric], 8, heavy), one_column(&values, 8)], Split::Rows);

    assert!(cuts.values().iter().chain(cuts.min_values()).all(|value| value.is_finite()));
    assert_eq!(values.map(|value| cuts.bin(0, value)), [0, 1, 2, 3, 4, 5].map(Some));
    let json = serde_json::to_string(&cuts).unwrap();
    assert_eq!(serde_json::from_str::<allhands::sketch::Cuts>(&json).unwrap(), cuts);
}

#[test]
fn a_number_goes_to_the_first_cut_above_it_or_else_the_last_bin() {
    let cuts = cuts_alone(&one_column(&[1.0, 2.0, 3.0], 4));
    let bins = [f32::NEG_INFINITY, 1.9, 2.0, 3.0, 1e9, NAN].map(|value| cuts.bin(0, value));
    assert_eq!(bins, [Some(0), Some(0), Some(1), Some(2), Some(2), None]);
}

#[test]
fn the_last_cut_is_rounded_as_xgboost_rounds_it() {
    for (largest, last_cut) in [(99.0, 198.00002), (-1000.0, 1e-5)] {
        assert_eq!(cuts_alone(&one_column(&[largest], 4)).values(), [last_cut]);
    }
}
