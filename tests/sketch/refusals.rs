//! Bad input on one rank is the same error on all, and the group goes on.

use allhands::aggregate::Split;
use allhands::sketch::ColumnKind::{Categorical, Numeric};
use allhands::sketch::{Batch, ColumnKind, Sketch};
use allhands::{ErrorKind, Op};

use crate::{on_ranks, sketch_of};

const KINDS: [ColumnKind; 2] = [Numeric, Categorical];
const TWO_ROWS: [f32; 4] = [0.5, 1.0, 0.7, 2.0];

/// Rank 1 of 3 has `odd`, and the others a sound sketch.
#[track_caller]
fn assert_refused(odd: &Sketch, odd_split: Split, kind: ErrorKind, text: &str) {
    let sound = sketch_of(&KINDS, 16, Batch::dense(&TWO_ROWS, 2));
    let errors = on_ranks(3, async |comm| {
        let (sketch, split) =
            if comm.rank() == 1 { (odd, odd_split) } else { (&sound, Split::Rows) };
        let error = sketch.cuts(comm, split).await.unwrap_err();
        assert_eq!(comm.all_reduce([1], Op::Sum).await.unwrap(), [3]);
        error
    });
    for error in errors {
        assert_eq!((error.kind(), error.ranks()), (kind, &[1][..]), "{error}");
        assert!(
            error.to_string().contains("rank 1") && error.to_string().contains(text),
            "{error}"
        );
    }
}

/// `bad` comes between two sound batches of two rows.
#[track_caller]
fn assert_invalid(bad: Batch<'_>, text: &str) {
    let mut sketch = sketch_of(&KINDS, 16, Batch::dense(&TWO_ROWS, 2));
    assert_eq!(sketch.fault(), None);
    sketch.push(bad);
    sketch.push(Batch::dense(&TWO_ROWS, 2));
    assert!(sketch.fault().is_some());
    assert_refused(&sketch, Split::Rows, ErrorKind::InvalidInput, text);
}

#[test]
fn values_that_a_column_cannot_hold() {
    assert_invalid(Batch::dense(&[1.0, 1.0, f32::INFINITY, 1.0], 2), "column 0 has inf in row 3");
    assert_invalid(Batch::dense(&[f32::NEG_INFINITY, 0.0], 2).weights(&[0.0]), "column 0 has -inf");
    for code in [-1.0, 0.5, 16_777_216.0, f32::MAX, f32::INFINITY] {
        let text = format!("column 1 has {code:?} in row 2, but a category must be a whole number");
        assert_invalid(Batch::sparse_rows(&[0, 1], &[1], &[code]), &text);
    }
}

#[test]
fn weights_that_mean_nothing() {
    let rows = Batch::dense(&TWO_ROWS, 2);
    assert_invalid(rows.weights(&[1.0, -1.0]), "row 3 has the weight -1");
    assert_invalid(rows.weights(&[f32::NAN, 1.0]), "row 2 has the weight NaN");
    assert_invalid(rows.weights(&[-1.0; 2]).hessians(&[-1.0; 2]), "row 2 has the weight -1");
    assert_invalid(rows.hessians(&[1.0, f32::INFINITY]), "row 3 has the hessian inf");
    assert_invalid(rows.group_weights(&[0, 2], &[-2.0]), "row 2 has the group weight -2");
}

#[test]
fn batches_whose_parts_do_not_fit() {
    let rows = Batch::dense(&TWO_ROWS, 2);
    for (batch, text) in [
        (Batch::dense(&TWO_ROWS, 4), "a batch has 4 columns, but the sketch has 2"),
        (Batch::dense(&TWO_ROWS[..3], 2), "3 values are not whole rows"),
        (Batch::sparse_rows(&[0, 1], &[2], &[1.0]), "column 2 of 2"),
        (Batch::sparse_rows(&[0, 2], &[0], &[1.0]), "pointers must ascend"),
        (Batch::sparse_rows(&[1, 0], &[0], &[1.0]), "pointers must ascend"),
        (Batch::sparse_rows(&[0, 1], &[], &[1.0]), "1 values, but 0 column indices"),
        (Batch::sorted_columns(&[0, 1, 1], &[5], &[1.0], 5), "row 5 of 5"),
        (Batch::sorted_columns(&[0, 1], &[0], &[1.0], 1), "a batch has 1 columns"),
        (rows.weights(&[1.0]), "2 rows has 1 weights"),
        (rows.group_weights(&[0, 1], &[1.0]), "group pointers must ascend from 0"),
        (rows.group_weights(&[0, 1, 2], &[1.0]), "2 groups has 1 group weights"),
    ] {
        assert_invalid(batch, text);
    }
}

#[test]
fn bins_out_of_range() {
    for bins in [0, 1, 65_537, usize::MAX] {
        let sketch = sketch_of(&KINDS, bins, Batch::dense(&TWO_ROWS, 2));
        assert_refused(&sketch, Split::Rows, ErrorKind::InvalidInput, "the range is 2 to 65536");
    }
}

#[test]
fn ranks_that_differ() {
    for (sketch, split, text) in [
        (Sketch::new(KINDS, 32), Split::Rows, "32 bins, not 16"),
        (Sketch::new([Numeric; 3], 16), Split::Rows, "3 columns, not 2"),
        (Sketch::new([Numeric; 2], 16), Split::Rows, "column 1 as numeric"),
        (Sketch::new([Categorical; 2], 16), Split::Rows, "column 0 as categorical"),
        (Sketch::new(KINDS, 16), Split::Columns, "the split Columns, not Rows"),
    ] {
        assert_refused(&sketch, split, ErrorKind::Mismatch, text);
    }
}

#[test]
fn a_fault_in_a_column_split_also_reaches_every_rank() {
    let errors = on_ranks(2, async |comm| {
        let value = [1.0 / comm.rank() as f32];
        crate::one_column(&value, 4).cuts(comm, Split::Columns).await.unwrap_err().to_string()
    });
    assert!(errors.iter().all(|text| text.contains("on rank 0, column 0 has inf")), "{errors:?}");
}
