//! Shows the explorer the runs that a test makes, even if the test then panics.

use std::fmt;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::sim::halt::Halt;
use crate::sim::{Outcome, Run, Sim};

/// The most entries that a history keeps, and the most moments that a run keeps. A stuck run may
/// have many millions.
const MAX_ENTRIES: usize = 1 << 20;

/// Something that a process did.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Deed {
    /// One of its tasks was polled.
    Ran,
    Sent {
        to: usize,
        len: usize,
        checksum: u32,
    },
    /// Anything else, in words that follow the name of the process.
    Told(String),
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub time: Duration,
    pub node: usize,
    pub deed: Deed,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Traffic {
    /// The data of calls and requests.
    Data,
    /// Handshakes, heartbeats and the coordinator's messages.
    Control,
    /// A new connection, which shows that a group is forming.
    Dial,
}

/// A time at which a process used the network. Faults are aimed at these times.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Moment {
    pub time: Duration,
    pub ends: [usize; 2],
    pub traffic: Traffic,
}

/// A run that has ended.
pub(super) struct Recorded {
    /// The simulation as the test has adjusted it.
    pub sim: Sim,
    pub run: Run<()>,
    pub halt: Option<Halt>,
    /// In order of time.
    pub moments: Vec<Moment>,
}

#[derive(Default)]
pub(super) struct Record {
    pub runs: Vec<Recorded>,
    /// All deeds in order, if the recorder is detailed.
    pub history: Option<Vec<Entry>>,
    /// How often tasks were polled. It measures effort in the same way on every machine.
    pub polls: u64,
    /// The time and the process of the latest poll.
    running: (Duration, usize),
    moments: Vec<Moment>,
}

impl Record {
    /// What the ranks were waiting for, if a run was stuck.
    pub fn waits(&self) -> Option<String> {
        self.runs.iter().rev().find_map(|it| it.run.deadlock.clone())
    }

    fn add(&mut self, time: Duration, node: usize, deed: impl FnOnce() -> Deed) {
        if let Some(history) = self.history.as_mut().filter(|it| it.len() < MAX_ENTRIES) {
            history.push(Entry { time, node, deed: deed() });
        }
    }

    fn mark(&mut self, moment: Moment) {
        if self.moments.len() < MAX_ENTRIES && self.moments.last() != Some(&moment) {
            self.moments.push(moment);
        }
    }
}

/// The default recorder does nothing. Only the explorer makes any other.
#[derive(Clone, Default)]
pub(in crate::sim) struct Recorder(Option<Arc<Mutex<Record>>>);

// A `Sim` must stay usable in `catch_unwind`. A recorder is made to be read after a panic.
impl UnwindSafe for Recorder {}
impl RefUnwindSafe for Recorder {}

impl Recorder {
    pub(super) fn new(is_detailed: bool) -> Self {
        let record = Record { history: is_detailed.then(Vec::new), ..Record::default() };
        Self(Some(Arc::new(Mutex::new(record))))
    }

    pub(super) fn take(&self) -> Record {
        self.with(std::mem::take).unwrap_or_default()
    }

    fn with<T>(&self, change: impl FnOnce(&mut Record) -> T) -> Option<T> {
        self.0.as_ref().map(|record| change(&mut record.lock()))
    }

    /// Notes that a task of this process is about to be polled.
    pub fn polled(&self, time: Duration, node: usize) {
        self.with(|record| {
            (record.polls, record.running) = (record.polls + 1, (time, node));
            record.add(time, node, || Deed::Ran);
        });
    }

    pub fn dialled(&self, time: Duration, ends: [usize; 2]) {
        self.with(|record| record.mark(Moment { time, ends, traffic: Traffic::Dial }));
    }

    pub fn sent(&self, time: Duration, ends: [usize; 2], is_data: bool, parts: [&[u8]; 2]) {
        self.with(|record| {
            let traffic = if is_data { Traffic::Data } else { Traffic::Control };
            record.mark(Moment { time, ends, traffic });
            record.add(time, ends[0], || {
                let mut hasher = crc32fast::Hasher::new();
                parts.iter().for_each(|part| hasher.update(part));
                let len = parts[0].len() + parts[1].len();
                Deed::Sent { to: ends[1], len, checksum: hasher.finalize() }
            });
        });
    }

    /// Notes a deed of the process that is running, as in `returned 7`.
    pub fn tell(&self, words: impl FnOnce() -> String) {
        // `words` may run the program's own `Debug` code, which may log, so the lock must be free.
        if self.with(|record| record.history.is_some()) == Some(true) {
            let deed = Deed::Told(words());
            self.with(|record| record.add(record.running.0, record.running.1, || deed));
        }
    }

    pub fn ended<T>(&self, sim: &Sim, run: &Run<T>, halt: Option<&Halt>) {
        self.with(|record| {
            let sim = Sim { recorder: Self::default(), ..sim.clone() };
            let moments = std::mem::take(&mut record.moments);
            record.runs.push(Recorded {
                sim,
                run: without_values(run),
                halt: halt.cloned(),
                moments,
            });
        });
    }
}

fn without_values<T>(run: &Run<T>) -> Run<()> {
    let outcome = |outcome: &Outcome<T>| match outcome {
        Outcome::Finished(_) => Outcome::Finished(()),
        Outcome::Failed(error) => Outcome::Failed(error.clone()),
        Outcome::Crashed => Outcome::Crashed,
        Outcome::Frozen => Outcome::Frozen,
        Outcome::Stuck => Outcome::Stuck,
    };
    Run {
        outcomes: run.outcomes.iter().map(outcome).collect(),
        duration: run.duration,
        bytes: Default::default(),
        deadlock: run.deadlock.clone(),
        digest: run.digest,
        faults: run.faults.clone(),
        timeline: run.timeline.clone(),
    }
}

impl fmt::Debug for Recorder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Recorder")
    }
}
