//! The results of a simulation.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use super::timeline::TraceEvent;
use crate::Error;

/// How one rank ended. For a rank that was restarted, this is how its last process ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcome<T> {
    /// Its program returned this.
    Finished(T),
    /// It could not join, or its program returned this error.
    Failed(Error),
    /// A fault killed it.
    Crashed,
    /// A fault stopped it.
    Frozen,
    /// It was still waiting. [`Run::deadlock`] says for what.
    Stuck,
}

impl<T> Outcome<T> {
    /// The value that the rank's program returned, if the rank finished.
    pub fn value(&self) -> Option<&T> {
        if let Self::Finished(value) = self { Some(value) } else { None }
    }

    /// The rank's error, if the rank failed.
    pub fn error(&self) -> Option<&Error> {
        if let Self::Failed(error) = self { Some(error) } else { None }
    }
}

/// A simulation that has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Run<T> {
    /// How each rank ended, indexed by rank.
    pub outcomes: Vec<Outcome<T>>,
    /// The virtual time from the start until the last rank ended.
    pub duration: Duration,
    /// The bytes on each link that was used, by sender and receiver, with handshakes and headers.
    pub bytes: BTreeMap<(usize, usize), u64>,
    /// What each rank waits for, if nothing but heartbeats was moving or the time limit passed.
    pub deadlock: Option<String>,
    /// A hash of every event. One build of one program always gives the same hash for the same
    /// seed.
    pub digest: u64,
    /// The faults that struck, and when.
    pub faults: Vec<(Duration, String)>,
    pub(super) trace: Vec<TraceEvent>,
}

impl<T> Run<T> {
    /// Writes the timeline of a [traced](super::Sim::traced) run in Chrome's trace format, which
    /// Perfetto opens.
    pub fn write_trace(&self, writer: impl io::Write) -> io::Result<()> {
        Ok(serde_json::to_writer(writer, &BTreeMap::from([("traceEvents", &self.trace)]))?)
    }
}
