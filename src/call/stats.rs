//! What a rank has done so far, for its caller to read.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::Site;
use super::stopwatch::Stopwatch;
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::Signature;

/// One rank's work in one group. A sub-group has figures of its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Stats {
    /// The collectives that have finished.
    pub calls: u64,
    /// The bytes sent to other ranks, with frame headers and point-to-point messages.
    pub bytes_sent: u64,
    /// The bytes received, counted in the same way. They count as they arrive, so a message that is
    /// sent early may count before the call that receives it.
    pub bytes_received: u64,
    /// The time for which a call was under way and could move no data, because it waited for other ranks
    /// or for the network. A send or receive counts only while the program waits for it.
    pub waited: Duration,
    /// The last 32 collectives that began, oldest first.
    pub recent_calls: Vec<CallRecord>,
}

/// A collective that a rank has begun. It displays as in
/// `#41 all_reduce(1024 x f32, Sum) at src/main.rs:20`.
#[derive(Clone, Copy, Debug)]
pub struct CallRecord {
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    pub(crate) site: Site,
    pub(crate) is_finished: bool,
    pub(crate) time: Option<CallTime>,
}

/// When a call began, how long it has taken, and how much of that it has waited.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct CallTime {
    pub start: Duration,
    pub duration: Duration,
    pub waited: Duration,
}

impl CallRecord {
    /// Its place among the group's collectives, from 0.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// The method that made it, such as `"all_reduce"`.
    pub fn name(&self) -> &'static str {
        self.signature.kind.into()
    }

    /// The source line that made it.
    pub fn location(&self) -> &'static std::panic::Location<'static> {
        self.site.location
    }

    /// Whether it has succeeded, as opposed to running still or having failed.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// When it began, counted from when this rank entered the group. It is `None` if the
    /// [`duration`](Self::duration) is.
    pub fn started(&self) -> Option<Duration> {
        self.time.map(|time| time.start)
    }

    /// How long it took to succeed or fail, or how long it has been running.
    ///
    /// Reading the clock would slow down a tight loop of small calls. So once 64 calls in a row have come
    /// less than 10 µs apart, only one call in 512 is timed. That ends within a quarter of a second of the
    /// loop. For the other calls this is `None`, unless they have more than 1,024 elements or have to wait
    /// for 25 µs. In a [traced](crate::Config::trace) job, every call is timed.
    pub fn duration(&self) -> Option<Duration> {
        self.time.map(|time| time.duration)
    }

    /// The part of its [`duration`](Self::duration) in which it could move no data, because it waited for
    /// other ranks or for the network. It is `None` if the duration is.
    pub fn waited(&self) -> Option<Duration> {
        self.time.map(|time| time.waited)
    }
}

impl fmt::Display for CallRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { number, signature, site, .. } = self;
        write!(f, "#{number} {signature} at {site}")
    }
}

/// The running totals behind [`Stats`].
#[derive(Default)]
pub(crate) struct Meter {
    classes: [Traffic; 2],
    pub waited: Stopwatch,
    /// Grows as receives take messages. Bytes that are only read ahead do not count.
    pub taken: Counter,
}

#[derive(Default)]
pub(crate) struct Traffic {
    pub sent: Counter,
    pub received: Counter,
}

impl Meter {
    #[inline]
    pub fn class(&self, class: TrafficClass) -> &Traffic {
        &self.classes[class as usize]
    }

    pub fn stats(&self, calls: u64, recent_calls: Vec<CallRecord>, now: Duration) -> Stats {
        Stats {
            calls,
            bytes_sent: self.classes.iter().map(|class| class.sent.get()).sum(),
            bytes_received: self.classes.iter().map(|class| class.received.get()).sum(),
            waited: self.waited.read(now),
            recent_calls,
        }
    }
}

/// A total with many readers but only one writer at a time, so adding to it needs no locked
/// instruction.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn add(&self, amount: u64) {
        self.0.store(self.get().wrapping_add(amount), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
