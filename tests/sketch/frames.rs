//! Batches of separate arrays, with names, masks, text and times.

use allhands::ErrorKind;
use allhands::aggregate::Split;
use allhands::sketch::ColumnKind::{Categorical, Numeric, Time};
use allhands::sketch::{Array, Batch, Sketch};

use crate::{cuts_alone, cuts_of, on_ranks, one_column, sketch_of};

fn of_frame(arrays: &[Array<'_>]) -> Sketch {
    sketch_of(&vec![Numeric; arrays.len()], 8, Batch::columns(arrays))
}

fn age() -> Array<'static> {
    Array::i32(&[30, 40]).named("age")
}

fn town() -> Array<'static> {
    Array::text(&[2, 0], &["Chur", "unused", "Bern"]).named("town")
}

#[test]
fn what_lies_under_a_mask_is_ignored() {
    let values = [f64::INFINITY, 1.0, 7.0, 3.0, f64::NAN];
    for array in [
        Array::f64(&values).nulls(&[true, false, true, false, false]),
        Array::f64(&values).validity(&[0b1011_1111, 0b0000_0110], 6),
    ] {
        let cuts = cuts_alone(&of_frame(&[array]));
        assert_eq!(cuts, cuts_alone(&one_column(&[1.0, 3.0], 8)));
        assert_eq!(cuts.bin_columns(&[array]).unwrap(), [[None, Some(0), None, Some(1), None]]);
    }
}

#[test]
fn columns_are_matched_by_name_in_batches_between_ranks_and_in_bins() {
    let other =
        [Array::text(&[0, -1], &["Aarau"]).named("town"), Array::f32(&[50.0, 20.0]).named("age")];
    let mut alone = of_frame(&[age(), town()]);
    alone.push(Batch::columns(&other));
    let alone = cuts_alone(&Sketch::from_bytes(&alone.to_bytes()).unwrap());
    assert_eq!(alone.column(0)[..3], [30.0, 40.0, 50.0]);
    assert_eq!(alone.categories(1).unwrap(), ["Aarau", "Bern", "Chur"]);

    let without_rows = Sketch::new([Numeric; 2], 8);
    let cuts = cuts_of(&[without_rows, of_frame(&[age(), town()]), of_frame(&other)], Split::Rows);
    assert_eq!(cuts, alone);
    assert_eq!(cuts.bin_columns(&other).unwrap(), [[Some(3), Some(0)], [Some(0), None]]);

    let gathered = cuts_of(&[of_frame(&[age()]), of_frame(&[town()])], Split::Columns);
    assert_eq!(gathered, cuts_alone(&of_frame(&[age(), town()])));
}

#[test]
fn a_time_is_the_same_in_any_unit() {
    let milliseconds = [-1_234_567, 1_700_000_000_001, 1_700_000_000_123];
    let nanoseconds = milliseconds.map(|it| it * 1_000_000);
    let parts = [Array::times(&milliseconds, 1000), Array::times(&nanoseconds, 1_000_000_000)];
    let cuts = cuts_of(&parts.map(|array| of_frame(&[array])), Split::Rows);
    assert_eq!((cuts.kinds(), cuts.pointers()), (&[Time][..], &[0, 3][..]));
    assert_eq!(cuts.column_f64(0)[..2], [1_700_000_000.001, 1_700_000_000.123]);
}

#[test]
fn the_second_before_midnight_is_in_the_earlier_days_bin() {
    const MIDNIGHT: i64 = 20_000 * 86_400;
    let cuts = cuts_alone(&of_frame(&[Array::times(&[MIDNIGHT - 86_400, MIDNIGHT], 1)]));
    let bins = cuts.bin_columns(&[Array::times(&[MIDNIGHT - 1, MIDNIGHT], 1)]);
    assert_eq!(bins.unwrap(), [[Some(0), Some(1)]]);
}

#[test]
fn a_frame_that_does_not_fit_is_refused() {
    let cuts = cuts_alone(&of_frame(&[age(), town()]));
    for (frame, text) in [
        (&[age(), town().named("city")][..], r#"no column "town""#),
        (&[age(), town(), age().named("x")], r#"an extra column "x""#),
        (&[age(), age()], r#"several columns "age""#),
        (&[age(), Array::i32(&[1, 2])], "names for only some"),
        (&[Array::i32(&[1, 2])], "1 columns, but the"),
        (&[age(), Array::i32(&[1]).named("town")], r#"1 values for 2 rows in column "town""#),
        (&[age().nulls(&[true]), town()], "a mask that does not fit"),
        (&[age().validity(&[0], 7), town()], "a mask that does not fit"),
        (&[age(), Array::text(&[0, 1], &["a"]).named("town")], "the index 1 for 1 labels"),
        (&[Array::times(&[1, 2], 0).named("age"), town()], "0 ticks per second"),
        (&[Array::times(&[1, 2], 1).named("age"), town()], "times"),
        (&[town().named("age"), town()], "text"),
    ] {
        let mut sketch = of_frame(&[age(), town()]);
        sketch.push(Batch::columns(frame));
        assert!(sketch.fault().unwrap().contains(text), "{:?}", sketch.fault());
        let error = cuts.bin_columns(frame).unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidInput && error.to_string().contains(text),
            "{error}"
        );
    }
    let mut sketch = of_frame(&[age(), town()]);
    sketch.push(Batch::dense(&[1.0, 0.0], 2));
    assert!(sketch.fault().unwrap().contains(r#"column "town" has 0.0 in row 2"#));
    assert_eq!(
        Sketch::new([Numeric], 8).names(["a", "b"]).fault(),
        Some("there are 2 names for 1 columns")
    );
}

#[test]
fn a_number_is_not_taken_for_a_code_if_it_could_be_the_category() {
    let numbers = [Array::i32(&[1])];
    let bins =
        |label| cuts_alone(&of_frame(&[Array::text(&[0, 1], &[label, "b"])])).bin_columns(&numbers);
    assert_eq!(bins("a").unwrap(), [[Some(1)]]);
    assert_eq!(bins("1").unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn ranks_whose_columns_cannot_be_matched_all_get_an_error() {
    let pay = age().named("pay");
    let codes =
        sketch_of(&[Numeric, Categorical], 8, Batch::columns(&[age(), age().named("town")]));
    let unnamed = sketch_of(&[Numeric; 2], 8, Batch::dense(&[1.0, 2.0], 2));
    for (second, odd, text) in [
        (town(), of_frame(&[age(), pay]), r#"no column "town""#),
        (town(), codes, r#"column "town" as categorical codes, not text"#),
        (pay, of_frame(&[town().named("pay"), age()]), r#"column "pay" as text, not numeric"#),
        (pay, unnamed, "no names for its columns"),
    ] {
        let sketches = [of_frame(&[age(), second]), of_frame(&[second, age()]), odd];
        for error in on_ranks(3, async |comm| sketches[comm.rank()].cuts(comm, Split::Rows).await) {
            let error = error.unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Mismatch, &[2][..]), "{error}");
            assert!(error.to_string().contains(text), "{error}");
        }
    }
}
