//! The hook through which a [`Group`](crate::actors::Group) actor's calls and groups reach a timeline.

use std::fmt::Display;
use std::sync::Arc;

use crate::call::Place;
use crate::error::{Error, Result, printable};

/// Notes what one process does. A recorder only watches, and never changes what the process does.
pub(crate) trait Recorder: Send + Sync {
    /// Returns the number by which the call is ended.
    fn begin(&self, name: String) -> u64;

    /// `outcome` is `None` for a call that was cut short. Only a call's first end counts.
    fn end(&self, number: u64, outcome: Option<Result<(), &Error>>);

    /// The process has left the group `old`, and has entered the group `new`.
    fn change_group(&self, old: Option<&Place>, new: Option<&Place>);
}

/// A call that is under way. Dropping it before its end records it as unfinished.
pub(crate) struct Recording(Option<(Arc<dyn Recorder>, u64)>);

impl Recording {
    /// Without a recorder, this does nothing, and `name` is not formatted.
    pub fn begin(recorder: &Option<Arc<dyn Recorder>>, name: impl Display) -> Self {
        Self(recorder.as_ref().map(|it| (it.clone(), it.begin(printable(&name.to_string())))))
    }

    pub fn end(&self, error: Option<&Error>) {
        if let Some((recorder, number)) = &self.0 {
            recorder.end(*number, Some(error.map_or(Ok(()), Err)));
        }
    }

    /// Ends the call with the outcome of `work`.
    pub async fn of<T>(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = work.await;
        self.end(outcome.as_ref().err());
        outcome
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        if let Some((recorder, number)) = &self.0 {
            recorder.end(*number, None);
        }
    }
}
