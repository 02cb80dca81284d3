//! What the hub remembers of a job that has ended.

use std::time::Duration;

use bytes::Bytes;

use crate::actors::hub::party::Caller;
use crate::error::{Error, ErrorKind, Result};

pub(super) struct Ended {
    pub number: u64,
    pub sequence: u64,
    pub was_forming: bool,
    pub callers: Vec<Option<Caller>>,
    pub at: Duration,
    pub result: Result<()>,
    /// Why a party failed the job, which only the other parties can read.
    pub sealed_reason: Bytes,
}

impl Ended {
    pub fn knows(&self, caller: &Caller) -> bool {
        self.callers[caller.rank].as_ref().is_some_and(|known| known.is(caller))
    }

    pub fn refusal(&self) -> Error {
        self.result.clone().err().unwrap_or_else(|| {
            let text = "the job is over: its parties fell silent, or a new job took its place";
            Error::new(ErrorKind::CoordinatorLost, text)
        })
    }
}

pub(super) fn unknown() -> Error {
    Error::new(ErrorKind::CoordinatorLost, "the hub does not know this job; was it restarted?")
}
