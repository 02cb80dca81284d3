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
    let unnamed: Cuts = serde_json::from_value(format_1()).unwrap();
    assert_eq!((cuts.kinds(), cuts.pointers()), (unnamed.kinds(), unnamed.pointers()));
    assert_eq!((cuts.values(), cuts.min_values()), (unnamed.values(), unnamed.min_values()));
    assert_eq!((cuts.name(1), &cuts.categories(1).unwrap()[1][..]), (Some("town"), "Bern"));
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
fn format_1_still_bins_a_value_as_the_f32_that_it_rounds_to() {
    let text = r#"{"format":1,"kinds":["numeric"],"pointers":[0,3],"values":[7.038531e-26,0.1,1.0],"min_values":[0.0]}"#;
    let cuts: Cuts = serde_json::from_str(text).unwrap();
    assert_eq!(cuts.values(), [7.038531e-26, 0.1, 1.0]);
    assert_eq!(cuts.bin_f64(0, 0.1), Some(2));
    assert_eq!(serde_json::to_string(&cuts).unwrap(), text);

    let config = bincode::config::standard();
    let fields = (1_u32, cuts.kinds(), cuts.pointers(), cuts.values(), cuts.min_values());
    let bytes = bincode::serde::encode_to_vec(fields, config).unwrap();
    assert_eq!(bincode::serde::decode_from_slice(&bytes, config).unwrap(), (cuts, bytes.len()));
}

#[test]
fn format_2_is_read_and_written() {
    let mut stored = json!({
        "format": 2,
        "kinds": ["time", "categorical"],
        "pointers": [0, 2, 4],
        "values": [1_700_000_000.25, 1_700_000_000.5, 0.0, 1.0],
        "min_values": [-1e-5, 0.0],
        "column_details": [
            {"name": "at", "wide": true, "categories": null},
            {"name": "town", "wide": false, "categories": ["Aarau", "Bern"]},
        ],
    });
    let cuts: Cuts = serde_json::from_value(stored.clone()).unwrap();
    assert_eq!(serde_json::to_value(&cuts).unwrap(), stored);
    let config = bincode::config::standard();
    let bytes = bincode::serde::encode_to_vec(&cuts, config).unwrap();
    assert_eq!(bincode::serde::decode_from_slice(&bytes, config).unwrap(), (cuts, bytes.len()));

    stored["column_details"][1]["categories"] = json!(["Bern", "Aarau"]);
    let error = serde_json::from_value::<Cuts>(stored).unwrap_err().to_string();
    assert!(error.contains("column 1 must have one category for each code"), "{error}");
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
        ("format", json!(3), "format 3, but this release reads 1 to 2"),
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
