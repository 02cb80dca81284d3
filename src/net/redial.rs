//! Keeps dialling a server that may not be up yet, or may be restarting.

use std::io;
use std::time::Duration;

use super::credentials::is_refusal;
use crate::error::{Error, ErrorKind};
use crate::runtime::{Backoff, Clock};
use crate::transport::{descriptor_shortage, explain};

pub(crate) enum DialError {
    /// The server may yet answer.
    Passing(io::Error),
    Final(Error),
}

impl From<Error> for DialError {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl From<io::Error> for DialError {
    fn from(error: io::Error) -> Self {
        if is_refusal(&error) || descriptor_shortage(&error).is_some() {
            Error::new(ErrorKind::Join, explain(&error)).into()
        } else {
            Self::Passing(error)
        }
    }
}

/// Repeats `attempt` until it succeeds, fails for good, or there is no `time_left`.
pub(crate) async fn redial<T>(
    clock: &dyn Clock,
    longest_pause: Duration,
    time_left: impl Fn() -> Duration,
    mut attempt: impl AsyncFnMut() -> Result<T, DialError>,
) -> Result<T, DialError> {
    let mut backoff = Backoff::default();
    loop {
        let outcome = attempt().await;
        let Err(DialError::Passing(error)) = &outcome else { return outcome };
        tracing::debug!(%error, "no answer yet");
        clock.sleep(backoff.next(longest_pause.min(time_left()))).await;
        if time_left().is_zero() {
            return outcome;
        }
    }
}
