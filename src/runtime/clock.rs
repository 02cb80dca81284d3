//! The sources of time and randomness, as traits that the simulator can replace.

use std::time::{Duration, Instant};

use futures::FutureExt;
use futures::future::LocalBoxFuture;

pub(crate) trait Clock: Send + Sync {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;
}

pub(crate) struct TokioClock(pub Instant);

impl Clock for TokioClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        tokio::time::sleep(duration).boxed_local()
    }
}

/// The time for which a process has been running. It leaves out pauses, such as a suspension,
/// during which the process could not have heard from other processes.
pub(crate) struct RunningTime {
    pub total: Duration,
    last_seen: Duration,
    longest_gap: Duration,
}

impl RunningTime {
    /// A gap of more than `longest_gap` between two calls of [`advance`](Self::advance) counts as a
    /// pause.
    pub fn new(longest_gap: Duration, now: Duration) -> Self {
        Self { total: Duration::ZERO, last_seen: now, longest_gap }
    }

    /// Returns the length of the pause that has just ended, if one has.
    pub fn advance(&mut self, now: Duration) -> Option<Duration> {
        let gap = now.saturating_sub(std::mem::replace(&mut self.last_seen, now));
        self.total += gap.min(self.longest_gap);
        (gap > self.longest_gap).then_some(gap)
    }
}

pub(crate) trait Random: Send + Sync {
    fn fill(&self, bytes: &mut [u8]);
}

pub(crate) struct SystemRandom;

impl Random for SystemRandom {
    fn fill(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("every supported system has a source of randomness");
    }
}
