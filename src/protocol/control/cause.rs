//! The form in which errors are sent between ranks and the coordinator.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, ErrorKind, printable};
use crate::member_id::MemberId;
use crate::protocol::runs::Runs;

/// An [`Error`] on the wire.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    kind: ErrorKind,
    ranks: Runs,
    members: Vec<MemberId>,
    text: String,
}

impl From<&Error> for Cause {
    fn from(error: &Error) -> Self {
        Self {
            kind: error.kind(),
            ranks: error.ranks().iter().copied().collect(),
            members: error.members().to_vec(),
            text: error.to_string(),
        }
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::blaming(cause.kind, cause.ranks.iter(), printable(&cause.text))
            .with_members(cause.members)
    }
}

/// An error can be part of an actor's answer to another member. This form is not meant to be stored.
impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Cause::from(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Cause::deserialize(deserializer).map(Self::from)
    }
}
