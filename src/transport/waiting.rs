//! How long to keep polling a quiet link before going to sleep.
//!
//! Waking a sleeping thread costs tens of microseconds, many times a small all-reduce. So a rank
//! spins at first, then offers its core to others between polls, and only then parks.
//!
//! On a machine that other programs keep busy, a yield gives the core to such a program for milliseconds,
//! whereas a thread that wakes from sleep soon gets the core back. So if a rank should have a core to
//! itself and finds that its yields are slow, it stops yielding for a while.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::runtime::home_core::note_wait;

const SPIN: Duration = Duration::from_micros(25);
const YIELD: Duration = Duration::from_millis(1);
/// How long a service polls. That covers a request and its answer within a host or a rack.
const BRIEF: Duration = Duration::from_micros(50);
/// A service does not yield its core at every poll, since its own thread often has the next thing to do.
const POLLS_PER_YIELD: u32 = 4;
/// A yield that takes this long has lost the core for a time slice.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// How many of the last 8 yields must be slow before the machine counts as busy. A single slow
/// yield may be only an interruption.
const MIN_SLOW_YIELDS: u32 = 3;
/// How long a thread stops yielding on a busy machine. After each break, finding that the machine
/// is still busy costs one more time slice.
const YIELD_BREAK: Duration = Duration::from_secs(1);
/// Reading the clock costs more than polling a ring.
const SPINS_PER_CLOCK_READ: u32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WaitStrategy {
    /// Every rank on this host can have a core.
    Spin,
    /// The rank that we wait for may need our core. The ranks are best spread if we run on the `home` core.
    Yield { home: Option<u16> },
    /// The thread has other tasks, and messages may come all day. So it never spins, and soon sleeps.
    Brief,
    /// For links in virtual time, which nothing can change while we run.
    None,
}

/// What to do after a poll that found nothing.
#[derive(PartialEq)]
pub(crate) enum Pause {
    /// Poll again at once.
    Spin,
    /// Poll again, after letting this thread's other tasks run.
    Yield,
    /// As `Yield`, but the thread's runtime also gets to run its own tasks and to look at its sockets.
    Defer,
    Park,
}

/// One wait, which is a run of polls that have found nothing.
pub(crate) struct Waiting {
    strategy: WaitStrategy,
    polls: u32,
    since: Option<Duration>,
    /// How long the wait had lasted when the clock was last read.
    elapsed: Duration,
    is_spinning: bool,
}

impl Waiting {
    #[inline]
    pub fn new(strategy: WaitStrategy) -> Self {
        let is_spinning = strategy == WaitStrategy::Spin;
        Self { strategy, polls: 0, since: None, elapsed: Duration::ZERO, is_spinning }
    }

    /// How long the wait had lasted at its latest pause that read the clock.
    #[inline]
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    #[inline(always)]
    pub fn has_read_clock(&self) -> bool {
        self.since.is_some()
    }

    /// The time at the wait's latest pause that read the clock.
    #[inline(always)]
    pub fn last_reading(&self) -> Option<Duration> {
        self.since.map(|since| since + self.elapsed)
    }

    /// Ends the wait, because bytes have moved. The next wait starts afresh.
    ///
    /// If the wait was still spinning, this returns its last reading of the clock. That is close enough
    /// to the present time, and a new reading would delay the caller.
    #[inline(always)]
    pub fn end(&mut self) -> Option<Duration> {
        self.polls = 0;
        self.since?;
        let ended = std::mem::replace(self, Self::new(self.strategy));
        ended.last_reading().filter(|_| ended.is_spinning)
    }

    #[inline(always)]
    pub fn pause(&mut self, now: impl Fn() -> Duration) -> Pause {
        if self.is_spinning {
            self.polls += 1;
            self.is_spinning =
                !self.polls.is_multiple_of(SPINS_PER_CLOCK_READ) || self.read_clock(now) < SPIN;
            std::hint::spin_loop();
            Pause::Spin
        } else if self.read_clock(now) < YIELD {
            self.give_way()
        } else {
            Pause::Park
        }
    }

    /// Yields the core if the strategy allows that.
    fn give_way(&mut self) -> Pause {
        match self.strategy {
            WaitStrategy::Spin if yield_unless_busy() => Pause::Yield,
            // A slow yield may have given the core to the very rank that we wait for, so it is no
            // sign of a busy machine.
            WaitStrategy::Yield { home } => {
                if let (Some(core), 0) = (home, self.polls) {
                    note_wait(core.into());
                }
                self.polls += 1;
                std::thread::yield_now();
                Pause::Yield
            }
            WaitStrategy::Brief if self.elapsed < BRIEF => {
                self.polls += 1;
                let keeps_core = !self.polls.is_multiple_of(POLLS_PER_YIELD);
                if keeps_core || yield_unless_busy() { Pause::Defer } else { Pause::Park }
            }
            _ => Pause::Park,
        }
    }

    fn read_clock(&mut self, now: impl Fn() -> Duration) -> Duration {
        let now = now();
        self.elapsed = now.saturating_sub(*self.since.get_or_insert(now));
        self.elapsed
    }
}

/// What this thread's yields have shown.
#[derive(Clone, Copy)]
struct Yields {
    /// A bit for each of the last 8 yields, which is set if that yield was slow.
    slow: u8,
    left_out_until: Option<Instant>,
}

impl Yields {
    fn are_left_out(self, now: Instant) -> bool {
        self.left_out_until.is_some_and(|until| now < until)
    }

    fn after(self, start: Instant, end: Instant) -> Self {
        let is_slow = end - start >= SLOW_YIELD;
        let slow = self.slow << 1 | u8::from(is_slow);
        let is_busy = is_slow && slow.count_ones() >= MIN_SLOW_YIELDS;
        Self { slow, left_out_until: is_busy.then(|| end + YIELD_BREAK) }
    }
}

thread_local! {
    static YIELDS: Cell<Yields> = const { Cell::new(Yields { slow: 0, left_out_until: None }) };
}

/// Yields, unless the machine is too busy for that, and says whether it did.
fn yield_unless_busy() -> bool {
    let (yields, start) = (YIELDS.get(), Instant::now());
    if yields.are_left_out(start) {
        return false;
    }
    std::thread::yield_now();
    YIELDS.set(yields.after(start, Instant::now()));
    true
}

#[cfg(test)]
#[test]
fn yields_are_left_out_after_several_slow_ones_and_tried_again_later() {
    let start = Instant::now();
    let after = |micros: &[u64]| {
        let end = |micros| start + Duration::from_micros(micros);
        micros.iter().fold(YIELDS.get(), |yields, &micros| yields.after(start, end(micros)))
    };
    assert!(!after(&[3000, 3000, 1, 1, 1, 1, 1, 1, 1, 3000]).are_left_out(start));
    assert!(after(&[3000, 1, 3000, 3000]).are_left_out(start + YIELD_BREAK));
    assert!(!after(&[3000, 1, 3000, 3000]).are_left_out(start + 2 * YIELD_BREAK));
    assert!(!after(&[3000, 3000, 3000, 1]).are_left_out(start));
}
