//! Adds up the time for which a group's calls have waited.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// One thread at a time starts and stops it, and any thread may read it. Its state is one word, so
/// neither needs a lock.
///
/// The word's lowest bit says whether the stopwatch runs. The other bits hold nanoseconds: the total while
/// it is stopped, and the clock's time less the total while it runs.
#[derive(Default)]
pub(crate) struct Stopwatch(AtomicU64);

impl Stopwatch {
    #[inline]
    pub fn is_running(&self) -> bool {
        self.0.load(Relaxed) & 1 == 1
    }

    /// Starts or stops it, unless it is in that state already.
    pub fn set_running(&self, runs: bool, now: Duration) {
        if self.is_running() != runs {
            let nanos = (now.as_nanos() as u64).saturating_sub(self.0.load(Relaxed) >> 1);
            self.0.store(nanos << 1 | u64::from(runs), Relaxed);
        }
    }

    /// The total, including a wait that is still going on.
    pub fn read(&self, now: Duration) -> Duration {
        let word = self.0.load(Relaxed);
        let time = Duration::from_nanos(word >> 1);
        if word & 1 == 1 { now.saturating_sub(time) } else { time }
    }
}

#[cfg(test)]
#[test]
fn it_counts_each_moment_once_and_also_while_it_runs() {
    let (watch, at) = (Stopwatch::default(), Duration::from_secs);
    for (runs, time) in [(false, 1), (true, 10), (true, 11), (false, 13), (false, 14), (true, 20)] {
        watch.set_running(runs, at(time));
    }
    assert_eq!(watch.read(at(25)), at(8));
    watch.set_running(false, at(26));
    assert_eq!(watch.read(at(99)), at(9));
}
