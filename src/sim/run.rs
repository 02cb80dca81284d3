//! The results of a simulation.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use crate::Error;
use crate::timeline::Timeline;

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
    /// Only a traced run has a timeline.
    pub(super) timeline: Option<Timeline>,
}

impl<T> Run<T> {
    /// Writes the timeline of a [traced](super::Sim::traced) run as one HTML page, which needs no
    /// other file and no network. The page shows each process's calls, its faults and its groups.
    ///
    /// # Errors
    ///
    /// [`io::ErrorKind::InvalidInput`] if the run was not traced, and any error of `writer`.
    pub fn write_timeline(&self, writer: impl io::Write) -> io::Result<()> {
        let why = "the run has no timeline, since it was made without `Sim::traced(true)`";
        let untraced = || io::Error::new(io::ErrorKind::InvalidInput, why);
        self.timeline.as_ref().ok_or_else(untraced)?.write_html(writer)
    }

    /// Sets the title of the timeline's page, and a note under the title that says what went wrong.
    /// An empty note is not shown. By default, the title is the seed, and the note is any
    /// [`deadlock`](Self::deadlock).
    pub fn label_timeline(&mut self, title: impl Into<String>, note: impl Into<String>) {
        if let Some(timeline) = &mut self.timeline {
            (timeline.title, timeline.note) = (title.into(), note.into());
        }
    }

    /// Writes the timeline of a [traced](super::Sim::traced) run in Chrome's trace format, which
    /// Perfetto opens. The trace of any other run is empty.
    pub fn write_trace(&self, writer: impl io::Write) -> io::Result<()> {
        self.timeline.as_ref().unwrap_or(&Timeline::default()).write_chrome_trace(writer)
    }
}
