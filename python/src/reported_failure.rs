//! Remembers which failure of its group the program has seen, so that `close` does not raise it again.

use std::error::Error as _;
use std::sync::atomic::{AtomicBool, Ordering};

use allhands::{Error, ErrorKind};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::OrRaise;

#[derive(Default)]
pub struct ReportedFailure {
    /// Whether this rank has failed the group itself, even if the verdict names another rank's cause.
    is_culprit: AtomicBool,
    last_cause: Mutex<String>,
}

impl ReportedFailure {
    pub fn note_own_fault(&self) {
        self.is_culprit.store(true, Ordering::Relaxed);
    }

    /// Raises the interrupt that ended a wait, or else the call's error.
    #[inline(always)]
    pub fn raise<T>(&self, py: Python<'_>, outcome: PyResult<Result<T, Error>>) -> PyResult<T> {
        outcome.inspect_err(|_| self.note_own_fault())?.or_else(|error| {
            if error.kind() != ErrorKind::Cancelled {
                *self.last_cause.lock() = cause(&error);
            }
            Err(error).or_raise(py)
        })
    }

    pub fn knows(&self, error: &Error) -> bool {
        self.is_culprit.load(Ordering::Relaxed) || *self.last_cause.lock() == cause(error)
    }
}

fn cause(error: &Error) -> String {
    error.source().unwrap_or(error).to_string()
}
