//! Keeps the program's errors apart from the group's, since only the group's can be recovered from.

use std::fmt::Display;

use crate::communicator::blocking::Communicator;
use crate::error::Error;

/// Why work in one group has stopped.
pub(super) enum Stop<E> {
    Group(Error),
    Program(E),
}

impl<E: From<Error> + Display> Stop<E> {
    /// Aborts the group, so that no rank waits for this rank, and all learn why.
    pub fn aborting(comm: &Communicator, error: E) -> Self {
        // The alternate form has the causes of an `anyhow` error too.
        comm.abort(format_args!("{error:#}"));
        Self::Program(error)
    }

    pub fn into_error(self) -> E {
        match self {
            Self::Group(error) => error.into(),
            Self::Program(error) => error,
        }
    }
}

impl<E> From<Error> for Stop<E> {
    fn from(error: Error) -> Self {
        Self::Group(error)
    }
}
