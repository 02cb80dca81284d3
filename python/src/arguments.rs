//! Reads the arguments that are not arrays.
//!
//! A bad argument is reported as text and not as an exception, so that the caller can fail the group with it.

use std::ffi::OsString;

use allhands::aggregate::Split;
use allhands::binding::{self, Operator};
use allhands::{Config, Op};
use pyo3::prelude::*;
use pyo3::types::PyString;
use tracing::level_filters::LevelFilter;

use crate::array::{Array, Meaning};
use crate::errors::OrRaise;

const OPERATORS: [(&str, Op); 8] = [
    ("sum", Op::Sum),
    ("product", Op::Product),
    ("min", Op::Min),
    ("max", Op::Max),
    ("bit_and", Op::BitAnd),
    ("bit_or", Op::BitOr),
    ("bit_xor", Op::BitXor),
    ("average", Op::Average),
];
const SPLITS: [(&str, Split); 3] =
    [("rows", Split::Rows), ("columns", Split::Columns), ("vertical", Split::Vertical)];

/// The environment's variables, and a JSON object of settings that override those variables.
#[derive(FromPyObject)]
pub struct Settings(Vec<(OsString, OsString)>, String);

impl Settings {
    pub fn into_config(self, py: Python<'_>) -> PyResult<Config> {
        // The log does not go through Python's `logging`, because heartbeats would then wait for the
        // GIL.
        allhands::cli::log_to_stderr(LevelFilter::WARN);
        binding::config(self.0, &self.1).or_raise(py)
    }
}

#[inline]
pub fn whole_number(name: &str, given: &Bound<'_, PyAny>) -> Result<usize, String> {
    given.extract().map_err(|_| format!("{name} must be a whole number, 0 or more, not {given:?}"))
}

#[inline]
pub fn operator(given: &Bound<'_, PyAny>, usage: Operator, array: &Array) -> Result<Op, String> {
    match (array.meaning, choice("op", &OPERATORS, given)?) {
        // A sum of booleans is their logical or, as in NumPy. A sum of bytes would not be a valid
        // boolean.
        (Meaning::Boolean, Op::Sum) => Ok(Op::Max),
        // Rank 0 gets the operator's identity. For these operators that is 255, which is not a valid
        // boolean. A product gives the same results on booleans, and its identity is 1.
        (Meaning::Boolean, Op::Min | Op::BitAnd) if usage == Operator::BelowOwnRank => {
            Ok(Op::Product)
        }
        (Meaning::Complex, op) if !matches!(op, Op::Sum | Op::Average) => Err(format!(
            "complex numbers have the op 'sum', but not {given:?}; 'average' works too"
        )),
        (_, op) => Ok(op),
    }
}

pub fn split(given: &Bound<'_, PyAny>) -> Result<Split, String> {
    choice("split", &SPLITS, given)
}

/// Reads counts of rows, and converts them to counts of the array's numbers.
pub fn counts(given: &Bound<'_, PyAny>, array: &Array) -> Result<Vec<usize>, String> {
    let rows: Vec<usize> = given
        .extract()
        .map_err(|_| "counts must be a sequence of whole numbers, 0 or more".to_owned())?;
    let total: u128 = rows.iter().map(|&count| count as u128).sum();
    let len = array.rows;
    if total != len as u128 {
        return Err(format!("the counts add up to {total}, but the array's length is {len}"));
    }
    Ok(rows.into_iter().map(|count| count * array.row_len).collect())
}

/// Checks that cutting the array into `parts` splits no row. The crate knows nothing of rows, and may
/// cut between any two numbers.
pub fn check_even_cut(array: &Array, parts: usize) -> Result<(), String> {
    if array.row_len > 1 && !array.rows.is_multiple_of(parts) {
        return Err(format!(
            "an array of length {} does not make {parts} equal parts; only a flat array of real \
             numbers can be cut unevenly",
            array.rows
        ));
    }
    Ok(())
}

/// Reads the `out` argument, which must have the same dtype as `input`.
#[inline(always)]
pub fn output_for(given: &Bound<'_, PyAny>, input: &Array) -> Result<Array, String> {
    let output = Array::adapt(given, true).map_err(|fault| format!("for `out`, {fault}"))?;
    if (output.number, output.meaning) != (input.number, input.meaning) {
        let (theirs, ours) = (output.dtype_name(given.py()), input.dtype_name(given.py()));
        return Err(format!("`out` has the dtype {theirs}, but the array has {ours}"));
    }
    Ok(output)
}

fn choice<T: Copy>(name: &str, known: &[(&str, T)], given: &Bound<'_, PyAny>) -> Result<T, String> {
    let text = given.cast::<PyString>().ok().and_then(|text| text.to_str().ok());
    known.iter().find(|(word, _)| Some(*word) == text).map(|&(_, value)| value).ok_or_else(|| {
        let words: Vec<String> = known.iter().map(|(word, _)| format!("'{word}'")).collect();
        format!("{name} must be one of {}, not {given:?}", words.join(", "))
    })
}
