//! Virtual time: the queue of things that are due to happen, to the nanosecond.

use std::collections::BTreeMap;
use std::task::Waker;
use std::time::Duration;

use super::explore::Recorder;
use super::pipe::PipeId;
use crate::protocol::signature::mix;

pub(super) enum Happening {
    Wake(Waker),
    Hop(Hop),
    /// The fault of this index begins or ends.
    Fault {
        index: usize,
        begins: bool,
    },
}

/// A stage in a segment's journey through a pipe. `upto` is the place just after the segment.
pub(super) enum Hop {
    Sent(PipeId),
    Arrives { id: PipeId, upto: u64, takes: Duration },
    Delivered { id: PipeId, upto: u64 },
}

/// A time, and a serial number that orders the happenings that are due at the same time.
pub(super) type Slot = (Duration, u64);

pub(super) struct Agenda {
    pub now: Duration,
    pub rng: fastrand::Rng,
    /// A hash of every event so far.
    pub digest: u64,
    pub recorder: Recorder,
    due: BTreeMap<Slot, Happening>,
    serial: u64,
}

impl Agenda {
    pub fn new(seed: u64) -> Self {
        let rng = fastrand::Rng::with_seed(mix(seed, 1));
        let (recorder, due) = Default::default();
        Self { now: Duration::ZERO, rng, digest: 0, recorder, due, serial: 0 }
    }

    pub fn reserve(&mut self, time: Duration) -> Slot {
        self.serial += 1;
        (time, self.serial)
    }

    pub fn fill(&mut self, slot: Slot, happening: Happening) {
        self.due.insert(slot, happening);
    }

    pub fn schedule(&mut self, time: Duration, happening: Happening) {
        let slot = self.reserve(time);
        self.fill(slot, happening);
    }

    pub fn cancel(&mut self, slot: Slot) {
        self.due.remove(&slot);
    }

    pub fn next_time(&self) -> Option<Duration> {
        self.due.keys().next().map(|&(time, _)| time)
    }

    pub fn take_due(&mut self) -> Option<Happening> {
        let ((_, serial), happening) =
            self.due.first_entry().filter(|entry| entry.key().0 <= self.now)?.remove_entry();
        self.note(serial);
        Some(happening)
    }

    /// Adds an event to the digest.
    pub fn note(&mut self, word: u64) {
        self.digest = mix(self.digest ^ self.now.as_nanos() as u64, word);
    }

    pub fn up_to(&mut self, most: Duration) -> Duration {
        Duration::from_nanos(self.rng.u64(..=most.as_nanos() as u64))
    }
}
