//! Why a party's call ends early.

use crate::call::OwnFault;
use crate::error::Error;

pub(super) enum Stop {
    /// The server knows of this failure, or cannot be told.
    Failed(Error),
    /// A fault of our own, which the server has not been told yet. Its reason may hold private data.
    Own(OwnFault),
    /// We refuse what the hub has passed on, and the hub has not been told yet. The error holds no data.
    Rejected(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<OwnFault> for Stop {
    fn from(fault: OwnFault) -> Self {
        Self::Own(fault)
    }
}
