//! The form in which errors are sent between ranks and the coordinator.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, printable};
use crate::protocol::runs::Runs;

/// An [`Error`] on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    kind: ErrorKind,
    ranks: Runs,
    text: String,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self {
            kind: error.kind(),
            ranks: error.ranks().iter().copied().collect(),
            text: error.to_string(),
        }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::blaming(cause.kind, cause.ranks.iter(), printable(&cause.text))
    }
}
