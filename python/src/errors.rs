//! Turns the crate's errors into the exceptions that `_errors.py` defines.

use allhands::binding::RECOVERABLE_KINDS;
use allhands::{Error, ErrorKind};
use pyo3::prelude::*;

fn class_name(kind: ErrorKind) -> String {
    format!("{kind:?}Error")
}

/// Whether recovery can help after an exception of this class. It goes by the class and not by the
/// crate's error, because Python code raises these classes too.
#[pyfunction]
pub fn is_recoverable(class_name: &str) -> bool {
    RECOVERABLE_KINDS.into_iter().any(|kind| self::class_name(kind) == class_name)
}

#[cold]
pub fn exception(py: Python<'_>, kind: ErrorKind, text: &str, ranks: &[usize]) -> PyErr {
    let make = || {
        let errors = py.import("allhands._errors")?;
        let class = errors.getattr(class_name(kind)).or_else(|_| errors.getattr("Error"))?;
        crate::callback::call(&class, (text, ranks.to_vec()))
    };
    make().map_or_else(|failure| failure, PyErr::from_value)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| exception(py, error.kind(), &error.to_string(), error.ranks()))
    }
}

/// For a bad argument that concerns no other rank.
impl<T> OrRaise<T> for Result<T, String> {
    #[inline(always)]
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|reason| exception(py, ErrorKind::InvalidInput, &reason, &[]))
    }
}
