//! The serde form of cuts.

use allhands::sketch::Cuts;
use serde_json::{Value, json};

use crate::{cuts_alone, one_column};

fn format_1() -> Value {
    json!({
        "format": 1,
        "kinds": ["numeric", "categorical"],
        "pointers": [0, 2, 4],
        "values": [1.5, 3.0, 0.0, 1.0],
        "min_values": [-1.0, 0.0],
    })
}

#[test]
fn format_1_is_read_and_written() {
    let cuts: Cuts = serde_json::from_value(format_1()).unwrap();
    assert_eq!((cuts.bin(0, 2.0), cuts.bin(1, 0.0)), (Some(1), Some(0)));
    assert_eq!(serde_json::to_value(cuts).unwrap(), format_1());
}

#[test]
fn what_the_command_prints_is_read() {
    let mut printed = json!({"format": 1, "rows": 5, "columns": [
        {"name": "x", "missing": 1, "kind": "numeric", "min": -1.0, "cuts": [1.5, 3.0]},
        {"name": "town", "missing": 1, "kind": "categorical", "categories": ["Aarau", "Bern"]},
    ]});
    let cuts: Cuts = serde_json::from_value(printed.clone()).unwrap();
    assert_eq!(serde_json::to_value(cuts).unwrap(), format_1());
    for (cuts, cause) in [(json!([3.0, 1.5]), "strictly ascending"), (json!("1.5"), "are not as")] {
        printed["columns"][0]["cuts"] = cuts;
        let error = serde_json::from_value::<Cuts>(printed.clone()).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn format_1_is_read_beside_the_users_own_fields_and_without_field_names() {
    let mut stored = format_1();
    stored["columns"] = json!(["x", "town"]);
    let cuts: Cuts = serde_json::from_value(stored).unwrap();
    let config = bincode::config::standard();
    let bytes = bincode::serde::encode_to_vec(&cuts, config).unwrap();
    assert_eq!(bincode::serde::decode_from_slice(&bytes, config).unwrap(), (cuts, bytes.len()));
}

#[test]
fn cuts_of_any_floats_survive_json() {
    for seed in 0..50 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let any = std::iter::repeat_with(|| f32::from_bits(rng.u32(..)));
        let values: Vec<f32> = any.filter(|value| value.is_finite()).take(500).collect();
        let cuts = cuts_alone(&one_column(&values, 256));
        let text = serde_json::to_string(&cuts).unwrap();
        assert_eq!(serde_json::from_str::<Cuts>(&text).unwrap(), cuts, "seed {seed}");
    }
}

#[test]
fn damaged_cuts_are_refused() {
    for (field, value, cause) in [
        ("format", json!(2), "format 2, but this release reads 1"),
        ("pointers", json!([]), "differ in columns"),
        ("min_values", json!([0.0]), "differ in columns"),
        ("pointers", json!([0, 2, 5]), "must rise"),
        ("pointers", json!([0, 4, 4]), "must rise"),
        ("values", json!([3.0, 3.0, 0.0, 1.0]), "column 0 must be finite and strictly ascending"),
        ("values", json!([1.0, 1e39, 0.0, 1.0]), "column 0 must be finite"),
        ("values", json!([1.5, 3.0, 0.0, 2.0]), "column 1 must be finite and 0, 1, 2"),
    ] {
        let mut stored = format_1();
        stored[field] = value;
        let error = serde_json::from_value::<Cuts>(stored).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
