//! Each column's count, missing count, mean and deviation.

use allhands::aggregate::Split;
use allhands::sketch::{Array, Batch, ColumnKind, Quantiles, Sketch};

use crate::{on_ranks, sketch_of};

/// The quantiles of one column whose values are dealt out to three ranks in runs.
fn of_three_ranks(values: &[f64]) -> Quantiles {
    let parts = Vec::from_iter(values.chunks(values.len().div_ceil(3)));
    let mut all = on_ranks(parts.len(), async |comm| {
        let batch = Batch::dense_f64(parts[comm.rank()], 1);
        sketch_of(&[ColumnKind::Numeric], 16, batch).quantiles(comm, Split::Rows).await.unwrap()
    });
    assert!(all.iter().all(|other| other.to_bytes() == all[0].to_bytes()));
    all.swap_remove(0)
}

#[test]
fn counts_ignore_weights_and_moments_follow_them() {
    let frame = [
        Array::f32(&[1.0, 5.0, f32::NAN, 100.0]),
        Array::i32(&[2, 2, 0, 0]).nulls(&[false, false, true, true]),
        Array::text(&[0, -1, 1, 0], &["a", "b"]),
        Array::f32(&[f32::NAN; 4]),
    ];
    let mut kinds = [ColumnKind::Numeric; 4];
    kinds[1] = ColumnKind::Categorical;
    let sketch = sketch_of(&kinds, 16, Batch::columns(&frame).weights(&[3.0, 1.0, 1.0, 0.0]));
    let stored = Sketch::from_bytes(&sketch.to_bytes()).unwrap().local_quantiles().unwrap();
    let it = Quantiles::from_bytes(&stored.to_bytes()).unwrap();

    let columns = [0, 1, 2, 3, 4];
    assert_eq!(columns.map(|c| it.count(c)), [Some(3), Some(2), Some(3), Some(0), None]);
    assert_eq!(columns.map(|c| it.missing(c)), [Some(1), Some(2), Some(1), Some(4), None]);
    assert_eq!(columns.map(|c| it.mean(c)), [Some(2.0), None, None, None, None]);
    assert!((it.deviation(0).unwrap() - 3.0_f64.sqrt()).abs() < 1e-15);
}

#[test]
fn no_offset_or_scale_costs_precision() {
    const ROWS: u32 = 60_001;
    // Each row has one of the 101 steps from -50 to 50, and the steps ascend.
    let steps = Vec::from_iter((0..ROWS).map(|row| f64::from(row * 101 / ROWS) - 50.0));
    let mean = steps.iter().sum::<f64>() / f64::from(ROWS);
    let squares: f64 = steps.iter().map(|step| (step - mean).powi(2)).sum();
    let deviation = (squares / f64::from(ROWS)).sqrt();
    let [tiny, huge] = [-1000, 1018].map(|exponent| 2.0_f64.powi(exponent));
    for (offset, unit) in [(0.0, 1.0), (1.7e12, 1.0), (-8e15, 1.0), (0.0, tiny), (0.0, huge)] {
        let values = Vec::from_iter(steps.iter().map(|step| offset + step * unit));
        let quantiles = of_three_ranks(&values);
        let mean_error = quantiles.mean(0).unwrap() - (offset + mean * unit);
        assert!(mean_error.abs() <= 1e-12 * unit, "{offset} {unit}: {mean_error}");
        let ratio = quantiles.deviation(0).unwrap() / (deviation * unit);
        assert!((ratio - 1.0).abs() < 1e-12, "{offset} {unit}: {ratio}");
        assert_eq!((quantiles.count(0), quantiles.missing(0)), (Some(ROWS.into()), Some(0)));
    }
}

#[test]
fn a_constant_column_has_its_value_as_the_mean_and_no_deviation() {
    for value in [0.1, 0.0, f64::MAX, -5e-324] {
        let quantiles = of_three_ranks(&[value; 1000]);
        assert_eq!((quantiles.mean(0), quantiles.deviation(0)), (Some(value), Some(0.0)));
    }
}
