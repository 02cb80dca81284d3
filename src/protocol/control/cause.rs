//! Errors as they travel.

use serde::{Deserialize, Serialize};

use crate::error::{Error, printable};
use crate::protocol::wire::WireErrorKind;

/// An [`Error`] on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    kind: WireErrorKind,
    ranks: Vec<usize>,
    text: String,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self { kind: error.kind().into(), ranks: error.ranks().to_vec(), text: error.to_string() }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::blaming(cause.kind.into(), cause.ranks, printable(&cause.text))
    }
}
