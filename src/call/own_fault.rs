//! A failure for which a rank blames itself.

use crate::error::{Error, ErrorKind, printable};
use crate::protocol::control::Contact;

/// Why this rank cannot go on. It becomes the whole group's error, naming this rank.
#[derive(Debug)]
pub(crate) struct OwnFault {
    pub kind: ErrorKind,
    pub reason: String,
}

impl OwnFault {
    pub fn invalid(reason: String) -> Self {
        Self { kind: ErrorKind::InvalidInput, reason }
    }

    pub fn aborted(reason: impl ToString) -> Self {
        Self { kind: ErrorKind::Aborted, reason: reason.to_string() }
    }

    /// The group's error. Federated parties do not know each other's contacts.
    pub fn blame(&self, rank: usize, contact: Option<&Contact>) -> Error {
        let deed = match self.kind {
            ErrorKind::InvalidInput => "made an invalid call",
            ErrorKind::Mismatch => "is out of step",
            _ => "aborted",
        };
        let contact = contact.map_or(String::new(), |contact| format!(" ({contact})"));
        let text = format!("rank {rank}{contact} {deed}: {}", self.reason);
        Error::blaming(self.kind, [rank], printable(&text))
    }
}
