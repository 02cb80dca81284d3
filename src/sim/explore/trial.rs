//! Calls the user's test once, and judges the outcome.

use std::collections::BTreeSet;
use std::error::Error;

use tracing::Dispatch;
use tracing::dispatcher::with_default;
use tracing::subscriber::NoSubscriber;

use super::logs::LogRecorder;
use super::recorder::{Record, Recorded, Recorder};
use crate::runtime::catch_quietly;
use crate::sim::{Sim, halt};

/// What a test returns to [`Explore`](super::Explore). The operator `?` converts any error to it.
pub type Checked<T = ()> = Result<T, Box<dyn Error>>;

/// The way in which a test has failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// The program or a check panicked.
    Panic,
    /// The test returned an error.
    Error,
    /// A run ended with [stuck](crate::sim::Outcome::Stuck) ranks.
    Stuck,
}

#[derive(Clone, Debug)]
pub(super) struct Symptom {
    pub kind: FailureKind,
    pub message: String,
    pub place: Option<String>,
}

impl Symptom {
    /// The kind, the place, and the words of the message before its first number or list. For a stuck
    /// run it adds the places in the source at which ranks wait.
    fn gist(&self) -> (FailureKind, Option<&str>, Option<&str>, BTreeSet<&str>) {
        let is_detail = |c: char| c.is_ascii_digit() || "[{\n".contains(c);
        let waits = self.message.split("; ").filter(|_| self.kind == FailureKind::Stuck);
        let places = waits.filter_map(|wait| Some(wait.rsplit_once(" at ")?.1));
        (self.kind, self.place.as_deref(), self.message.split(is_detail).next(), places.collect())
    }
}

/// One call of the test.
pub(super) struct Trial {
    /// The simulation that the test was given.
    pub sim: Sim,
    pub record: Record,
    pub symptom: Option<Symptom>,
    /// The value that the test returned, if the trial was detailed.
    pub value: Option<String>,
}

impl Trial {
    /// The run that is to blame if the trial has failed. A test may make several runs, or none.
    pub fn run(&self) -> Option<&Recorded> {
        let is_stuck = self.symptom.as_ref().is_some_and(|it| it.kind == FailureKind::Stuck);
        self.record.runs.iter().rfind(|it| !is_stuck || it.run.deadlock.is_some())
    }

    /// Whether both trials have passed, or have failed for the same reason. Their ranks and figures may differ.
    pub fn ends_like(&self, other: &Self) -> bool {
        self.symptom.as_ref().map(Symptom::gist) == other.symptom.as_ref().map(Symptom::gist)
    }
}

/// Returns the `Debug` text of the test's value if its second argument asks for that.
type Test<'a> = dyn Fn(Sim, bool) -> Checked<Option<String>> + Sync + 'a;

pub(super) struct Runner<'a> {
    test: &'a Test<'a>,
    allows_stuck: bool,
    /// Keeps thousands of runs out of the program's log. It also stays registered beside each
    /// [`LogRecorder`]. With a single subscriber registered, `tracing` would let a thread that does
    /// not use that subscriber turn a log statement off for all threads.
    silence: Dispatch,
}

impl<'a> Runner<'a> {
    pub fn new(test: &'a Test<'a>, allows_stuck: bool) -> Self {
        Self { test, allows_stuck, silence: Dispatch::new(NoSubscriber::new()) }
    }

    pub fn run(&self, sim: &Sim) -> Trial {
        with_default(&self.silence, || self.call(sim, Recorder::new(false), false))
    }

    /// Also keeps the history, the timeline and the test's value.
    pub fn run_in_detail(&self, sim: &Sim) -> Trial {
        let recorder = Recorder::new(true);
        let logs = Dispatch::new(LogRecorder(recorder.clone()));
        with_default(&logs, || self.call(sim, recorder, true))
    }

    fn call(&self, sim: &Sim, recorder: Recorder, is_detailed: bool) -> Trial {
        let given = Sim { recorder: recorder.clone(), ..sim.clone() }.traced(is_detailed);
        let outcome =
            catch_quietly(|| (self.test)(given, is_detailed).map_err(|it| it.to_string()))
                .map_err(halt::original_of);
        let record = recorder.take();
        let symptom = |kind, message, place| Some(Symptom { kind, message, place });
        let (value, symptom) = match outcome {
            Err(panic) => (None, symptom(FailureKind::Panic, panic.message, panic.location)),
            Ok(Err(message)) => (None, symptom(FailureKind::Error, message, None)),
            Ok(Ok(value)) => {
                let waits = record.waits().filter(|_| !self.allows_stuck);
                (value, waits.and_then(|waits| symptom(FailureKind::Stuck, waits, None)))
            }
        };
        Trial { sim: sim.clone(), record, symptom, value }
    }
}
