//! How long to keep polling a quiet link before going to sleep.
//!
//! Waking a sleeping thread costs tens of microseconds, many times a small all-reduce. So a rank
//! spins at first, then offers its core to others between polls, and only then parks.

use std::time::Duration;

const SPIN: Duration = Duration::from_micros(25);
const YIELD: Duration = Duration::from_millis(1);
/// Reading the clock costs more than polling a ring.
const SPINS_PER_CLOCK_READ: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitStrategy {
    /// Every rank on this host can have a core.
    Spin,
    /// The rank that we wait for may need our core.
    Yield,
    /// For links in virtual time, which nothing can change while we run.
    None,
}

/// What to do after a poll that found nothing.
pub(crate) enum Pause {
    /// Poll again at once.
    Spin,
    /// Poll again, after letting this thread's other tasks run.
    Yield,
    Park,
}

/// One stretch of fruitless polls.
pub(crate) struct Waiting {
    strategy: WaitStrategy,
    polls: u32,
    since: Option<Duration>,
    /// When the clock was last read.
    elapsed: Duration,
    is_spinning: bool,
}

impl Waiting {
    pub fn new(strategy: WaitStrategy) -> Self {
        let is_spinning = strategy == WaitStrategy::Spin;
        Self { strategy, polls: 0, since: None, elapsed: Duration::ZERO, is_spinning }
    }

    /// Something has moved, so the next wait starts afresh. Returns how long this one took.
    #[inline]
    pub fn end(&mut self, now: impl Fn() -> Duration) -> Duration {
        // After a spin the last reading is near enough, and the caller is in a hurry.
        if !self.is_spinning && self.since.is_some() {
            self.read_clock(now);
        }
        std::mem::replace(self, Self::new(self.strategy)).elapsed
    }

    #[inline]
    pub fn pause(&mut self, now: impl Fn() -> Duration) -> Pause {
        if self.is_spinning {
            self.polls += 1;
            self.is_spinning =
                !self.polls.is_multiple_of(SPINS_PER_CLOCK_READ) || self.read_clock(now) < SPIN;
            std::hint::spin_loop();
            Pause::Spin
        } else if self.read_clock(now) < YIELD && self.strategy != WaitStrategy::None {
            std::thread::yield_now();
            Pause::Yield
        } else {
            Pause::Park
        }
    }

    fn read_clock(&mut self, now: impl Fn() -> Duration) -> Duration {
        let now = now();
        self.elapsed = now.saturating_sub(*self.since.get_or_insert(now));
        self.elapsed
    }
}
