//! Errors as they travel.

use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, printable};

/// An [`Error`] on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    #[serde(with = "Kind")]
    kind: ErrorKind,
    ranks: Vec<usize>,
    text: String,
}

/// Keeps serde out of the public type, whose encoding would otherwise be a promise.
#[derive(Serialize, Deserialize)]
#[serde(remote = "ErrorKind")]
enum Kind {
    Config,
    InvalidInput,
    Join,
    RankLost,
    RankLeft,
    LinkLost,
    CoordinatorLost,
    Aborted,
    Mismatch,
    Timeout,
    Unsupported,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind(), ranks: error.ranks().to_vec(), text: error.to_string() }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::blaming(cause.kind, cause.ranks, printable(&cause.text))
    }
}
