//! The stored forms of a sketch and of its quantiles.

use allhands::ErrorKind;
use allhands::sketch::{Array, Batch, ColumnKind, Quantiles, Sketch};
use serde_json::json;

use crate::{cuts_alone, one_column, sketch_of};

/// Format 1, written without the library.
fn stored(what: &str, fields: serde_json::Value) -> Vec<u8> {
    stored_in(1, what, fields)
}

fn stored_in(format: u8, what: &str, fields: serde_json::Value) -> Vec<u8> {
    let body = rmp_serde::to_vec(&fields).unwrap();
    let checksum = crc32fast::hash(&body).to_le_bytes();
    [format!("allhands {what}\n").as_bytes(), &[format, 0, 0, 0], &checksum, &body].concat()
}

/// The bytes of a summary of exact values, each of weight 1.
fn summary(values: &[f32]) -> Vec<u8> {
    let entry = |(below, value): (usize, &f32)| {
        let weights = [1.0, below as f64, below as f64].map(f64::to_le_bytes);
        [&value.to_le_bytes()[..], weights.as_flattened()].concat()
    };
    values.iter().enumerate().flat_map(entry).collect()
}

#[test]
fn a_stored_sketch_goes_on_as_the_original_does() {
    let mut rng = fastrand::Rng::with_seed(1);
    let rows: Vec<f32> = (0..20_000).flat_map(|_| [rng.f32(), rng.u8(..5).into()]).collect();
    let weights: Vec<f32> = (0..20_000).map(|_| rng.u8(..3).into()).collect();
    let batch = Batch::dense(&rows, 2).weights(&weights);
    let mut original = sketch_of(&[ColumnKind::Numeric, ColumnKind::Categorical], 16, batch);
    let mut copy = Sketch::from_bytes(&original.to_bytes()).unwrap();
    for sketch in [&mut original, &mut copy] {
        sketch.push(Batch::dense(&rows[..10_000], 2));
    }
    let quantiles = Quantiles::from_bytes(&copy.local_quantiles().unwrap().to_bytes()).unwrap();
    assert_eq!(quantiles.cuts(), cuts_alone(&original));
    assert_eq!(copy.to_bytes(), original.to_bytes());
}

#[test]
fn a_fault_is_stored_too() {
    for sketch in [one_column(&[f32::INFINITY], 4), one_column(&[1.0], 1)] {
        let error = Sketch::from_bytes(&sketch.to_bytes()).unwrap().local_quantiles().unwrap_err();
        assert_eq!(error.to_string(), format!("cannot sketch: {}", sketch.fault().unwrap()));
    }
}

#[test]
fn format_1_is_read() {
    let digests = [json!({"Numeric": summary(&[1.0, 2.0])}), json!({"Categorical": [2]})];
    let columns = json!([[digests[0], [3.0], [[4.0, 0.5]]], [digests[1], [], []]]);
    let sketch = Sketch::from_bytes(&stored("sketch", json!([columns, 4, null, 4, null])));
    let quantiles = sketch.unwrap().local_quantiles().unwrap();
    assert_eq!(quantiles.weight_below(0, f32::INFINITY), Some(3.5));
    assert_eq!(quantiles.cuts().column(1), [0.0, 1.0, 2.0]);
    let quantiles = Quantiles::from_bytes(&stored("quantiles", json!([digests, 4]))).unwrap();
    assert_eq!(quantiles.quantile(0, 1.0), Some(2.0));
}

#[test]
fn format_2_is_read_and_has_no_statistics() {
    let entry = [7.0_f64, 2.0, 0.0, 0.0].map(f64::to_le_bytes).concat();
    let digests = [json!({"Numbers": ["Numbers", entry, false]}), json!({"Labels": ["Bern"]})];
    let columns =
        json!([[digests[0], [[8.0], []], [[], []], 1], [digests[1], [[], []], [[], []], 0]]);
    let bytes = stored_in(2, "sketch", json!([columns, null, 4, null, 3, null]));
    let mut sketch = Sketch::from_bytes(&bytes).unwrap();
    sketch.push(Batch::columns(&[Array::f32(&[9.0]), Array::text(&[0], &["Aarau"])]));
    let quantiles = sketch.local_quantiles().unwrap();
    assert_eq!(quantiles.weight_below(0, f32::INFINITY), Some(4.0));
    assert_eq!(quantiles.cuts().categories(1).unwrap(), ["Aarau", "Bern"]);
    assert_eq!((quantiles.count(0), quantiles.missing(1), quantiles.mean(0)), (None, None, None));

    let bytes = stored_in(2, "quantiles", json!([digests, null, 4, true]));
    let quantiles = Quantiles::from_bytes(&bytes).unwrap();
    assert_eq!((quantiles.quantile(0, 1.0), quantiles.count(0)), (Some(7.0), None));
}

#[test]
fn quantiles_of_format_1_keep_the_cuts_that_they_gave() {
    // Zero has 96 of the weight of 100, so that three steps make a single cut.
    let entries = [
        (0.0_f32, 96.0, 0.0),
        (1.0, 1.0, 96.0),
        (2.0, 1.0, 97.0),
        (3.0, 1.0, 98.0),
        (4.0, 1.0, 99.0),
    ];
    let bytes = Vec::from_iter(entries.into_iter().flat_map(|(value, weight, below)| {
        let weights = [weight, below, below].map(f64::to_le_bytes);
        [&value.to_le_bytes()[..], weights.as_flattened()].concat()
    }));
    let old =
        Quantiles::from_bytes(&stored("quantiles", json!([[{"Numeric": bytes}], 4]))).unwrap();
    assert_eq!(old.cuts().values(), [1.0, 8.00001]);
    assert_eq!(Quantiles::from_bytes(&old.to_bytes()).unwrap().cuts(), old.cuts());
}

#[test]
fn other_bytes_are_refused() {
    let refusal = |bytes: &[u8]| {
        let error = Quantiles::from_bytes(bytes).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        error.to_string()
    };
    let sketch = one_column(&[1.0, 2.0, 3.0], 4);
    let good = sketch.local_quantiles().unwrap().to_bytes();
    for index in 0..good.len() {
        let mut flipped = good.clone();
        flipped[index] ^= 1;
        refusal(&good[..index]);
        refusal(&flipped);
        flipped[index] ^= 1 | 4;
        let is_format = index == "allhands quantiles\n".len();
        let is_named = refusal(&flipped).contains("format is 7, but this release reads 1 to 3");
        assert_eq!(is_named, is_format);
    }
    assert!(refusal(&sketch.to_bytes()).contains("of something else"));
    for fields in [
        json!([[], 0]),
        json!([[{"Numeric": summary(&[2.0, 1.0])}], 4]),
        json!([[{"Numeric": summary(&[f32::NAN])}], 4]),
        json!([[{"Categorical": [u32::MAX]}], 4]),
    ] {
        assert!(refusal(&stored("quantiles", fields)).contains("damaged"));
    }
    let negative_weight = json!([[[{"Numeric": []}, [], [[1.0, -1.0]]]], 4, null, 1, null]);
    assert!(Sketch::from_bytes(&stored("sketch", negative_weight)).is_err());
}
