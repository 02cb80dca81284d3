//! Times a group's collectives, and tells their waiting from their moving of data.
//!
//! Timing a call takes a third as long as the quickest call. So in a tight loop of small calls the timer
//! only takes samples, and the other calls pay for one comparison at their start and one at their end.
//!
//! In a traced job it times every call, sends and receives too, and enters them in the rank's journal.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::call::{CallId, CallTime, Journal, Meter, Site, Subject, Venue};
use crate::error::Error;
use crate::protocol::control::{MessageWait, Usage};
use crate::protocol::signature::Signature;
use crate::runtime::{Clock, TokioClock};

/// Calls that begin closer together than this are *rapid*. Timing slower calls costs them under 1%.
const RAPID: Duration = Duration::from_micros(10);
/// How many rapid calls in a row make a tight loop.
const MIN_RAPID_CALLS: u32 = 64;
/// In a tight loop, one call in this many is timed.
const SAMPLE_PERIOD: u32 = 512;
/// A call with more elements is timed even in a tight loop.
const MAX_UNTIMED_LEN: u64 = 1024;
/// A call that waits for this long is timed after all, from the start of that wait.
const LONG_WAIT: Duration = Duration::from_micros(25);
/// Enough for the calls that may run at once, and for the calls that `stats` shows.
const MAX_TIMINGS: usize = 128;

/// One thread at a time writes it.
pub(crate) struct Timer {
    clock: Arc<dyn Clock>,
    /// When the rank entered the group.
    origin: Duration,
    pub meter: Arc<Meter>,
    trace: Option<(Arc<Journal>, Arc<Venue>)>,
    /// The small calls below this number are not timed.
    untimed_below: AtomicU64,
    /// No call from this number on has been timed.
    timed_below: AtomicU64,
    /// When the latest wait began, in nanoseconds.
    wait_began: AtomicU64,
    timings: Mutex<Timings>,
}

#[derive(Default)]
struct Timings {
    latest: VecDeque<Timing>,
    /// The number and the start of the last call that was timed from its start.
    previous: (u64, Duration),
    rapid_calls: u32,
    /// The time that collectives have spent not waiting, and when the last of them ended.
    moved: Duration,
    last_end: Reading,
}

struct Timing {
    number: u64,
    start: Reading,
    end: Option<Reading>,
    /// Whether it also stands for the untimed calls that follow it.
    is_sample: bool,
}

/// The clock's time, and the group's total of waiting at that time.
#[derive(Clone, Copy, Default)]
struct Reading {
    now: Duration,
    waited: Duration,
}

impl Reading {
    fn until(self, end: Self) -> CallTime {
        let duration = end.now.saturating_sub(self.now);
        let waited = end.waited.saturating_sub(self.waited).min(duration);
        CallTime { start: self.now, duration, waited }
    }
}

impl Default for Timer {
    fn default() -> Self {
        Self::new(Arc::new(TokioClock(Instant::now())), None)
    }
}

impl Timer {
    pub fn new(clock: Arc<dyn Clock>, trace: Option<(Arc<Journal>, Arc<Venue>)>) -> Self {
        let (meter, untimed_below, timed_below, wait_began, timings) = Default::default();
        Self {
            origin: clock.now(),
            clock,
            meter,
            trace,
            untimed_below,
            timed_below,
            wait_began,
            timings,
        }
    }

    pub fn is_tracing(&self) -> bool {
        self.trace.is_some()
    }

    pub fn now(&self) -> Duration {
        self.clock.now()
    }

    fn read(&self, now: Duration) -> Reading {
        Reading { now, waited: self.meter.waited.read(now) }
    }

    /// Whether to time the call of this number, which has `len` elements.
    #[inline(always)]
    pub fn is_due(&self, number: u64, len: u64) -> bool {
        number >= self.untimed_below.load(Relaxed) || len > MAX_UNTIMED_LEN
    }

    /// Has the call of this number timed, since a tight loop may have ended long before its next sample.
    pub fn resume_at(&self, number: u64) {
        self.untimed_below.fetch_min(number, Relaxed);
    }

    pub fn start(&self, number: u64, signature: Signature, site: Site) {
        let (start, timings) = (self.read(self.now()), &mut *self.timings.lock());
        self.trace_start(Subject::Collective(number, signature), site, start);
        let (previous, began) = std::mem::replace(&mut timings.previous, (number, start.now));
        let is_rapid = start.now < began + RAPID * (number - previous) as u32;
        timings.rapid_calls =
            if is_rapid { MIN_RAPID_CALLS.min(timings.rapid_calls + 1) } else { 0 };
        let is_sample = timings.rapid_calls == MIN_RAPID_CALLS && !self.is_tracing();
        self.untimed_below
            .store(if is_sample { number + u64::from(SAMPLE_PERIOD) } else { 0 }, Relaxed);
        self.add(timings, Timing { number, start, end: None, is_sample });
    }

    fn add(&self, timings: &mut Timings, timing: Timing) {
        self.timed_below.store(timing.number + 1, Relaxed);
        if timings.latest.len() == MAX_TIMINGS {
            timings.latest.pop_front();
        }
        timings.latest.push_back(timing);
    }

    /// Notes that a call has succeeded, or has failed with `error`.
    #[inline(always)]
    pub fn end(&self, number: u64, error: Option<&Error>) {
        if number < self.timed_below.load(Relaxed) {
            self.note_end(number, error);
        }
    }

    #[cold]
    #[inline(never)]
    fn note_end(&self, number: u64, error: Option<&Error>) {
        let (end, timings) = (self.read(self.now()), &mut *self.timings.lock());
        self.trace_end(CallId::Collective(number), error, end);
        let Some(timing) = timings.latest.iter_mut().rfind(|it| it.number == number) else {
            return;
        };
        timing.end.get_or_insert(end);
        // Calls overlap, and no moment may count twice.
        let last_end = std::mem::replace(&mut timings.last_end, end);
        let time = if last_end.now > timing.start.now { last_end } else { timing.start }.until(end);
        let moved = time.duration - time.waited;
        timings.moved += if timing.is_sample { moved.min(RAPID) * SAMPLE_PERIOD } else { moved };
    }

    pub fn start_message(&self, wait: MessageWait, site: Site) {
        self.trace_start(Subject::Message(wait), site, self.read(self.now()));
    }

    pub fn end_message(&self, serial: u64, error: Option<&Error>) {
        self.trace_end(CallId::Message(serial), error, self.read(self.now()));
    }

    fn trace_start(&self, subject: Subject, site: Site, Reading { now, waited }: Reading) {
        if let Some((journal, venue)) = &self.trace {
            journal.begin(venue, subject, site, now, waited);
        }
    }

    fn trace_end(&self, id: CallId, error: Option<&Error>, Reading { now, waited }: Reading) {
        if let Some((journal, venue)) = &self.trace {
            journal.end(venue, id, error, now, waited);
        }
    }

    /// Notes whether the group's calls wait from `now` on. Once a wait is long, or if the driver `sleeps`,
    /// this times the `unfinished` collectives that are not timed yet.
    pub fn set_waiting(
        &self,
        waits: bool,
        sleeps: bool,
        now: Duration,
        unfinished: impl FnOnce() -> Range<u64>,
    ) {
        if !self.meter.waited.is_running() {
            self.wait_began.store(now.as_nanos() as u64, Relaxed);
        }
        let began = Duration::from_nanos(self.wait_began.load(Relaxed));
        let first_untimed = self.timed_below.load(Relaxed);
        if first_untimed < self.untimed_below.load(Relaxed) && (sleeps || now >= began + LONG_WAIT)
        {
            for number in unfinished().filter(|&number| number >= first_untimed) {
                let timing =
                    Timing { number, start: self.read(began), end: None, is_sample: false };
                self.add(&mut self.timings.lock(), timing);
            }
        }
        self.meter.waited.set_running(waits, now);
    }

    /// A call's times so far, if it is timed and recent.
    pub fn time_of(&self, number: u64, now: Duration) -> Option<CallTime> {
        let timings = self.timings.lock();
        let timing = timings.latest.iter().rfind(|it| it.number == number)?;
        let time = timing.start.until(timing.end.unwrap_or(self.read(now)));
        Some(CallTime { start: time.start.saturating_sub(self.origin), ..time })
    }

    pub fn usage(&self, now: Duration) -> Usage {
        Usage { waited: self.meter.waited.read(now), moved: self.timings.lock().moved }
    }
}

#[cfg(test)]
mod tests {
    use futures::future::LocalBoxFuture;

    use super::*;
    use crate::protocol::collective::Kind;
    use crate::reduce::ElementType;

    /// A clock that moves on by a microsecond whenever it is read.
    #[derive(Default)]
    struct Ticking(AtomicU64);

    impl Clock for Ticking {
        fn now(&self) -> Duration {
            Duration::from_micros(self.0.fetch_add(1, Relaxed))
        }

        fn sleep(&self, _: Duration) -> LocalBoxFuture<'static, ()> {
            unreachable!("a timer does not sleep")
        }
    }

    #[test]
    fn a_tight_loop_seldom_reads_the_clock_and_large_or_waiting_calls_are_still_timed() {
        let clock = Arc::<Ticking>::default();
        let timer = Timer::new(clock.clone(), None);
        let site = Site { location: std::panic::Location::caller(), foreign: None };
        let start = |number, len| {
            if timer.is_due(number, len) {
                timer.start(number, Signature::new(Kind::AllReduce, ElementType::U8, len), site);
            }
        };
        for number in 0..10_000 {
            start(number, 8);
            timer.end(number, None);
        }
        assert!(clock.0.load(Relaxed) < 200);

        start(10_000, 8);
        let (began, wait) = (timer.now(), Duration::from_secs(1));
        assert!(timer.time_of(10_000, began).is_none());
        timer.set_waiting(true, false, began, || 10_000..10_001);
        timer.set_waiting(false, false, began + wait, || 10_000..10_001);
        assert_eq!(timer.time_of(10_000, began + wait).unwrap().waited, wait);
        start(10_001, 2000);
        assert!(timer.time_of(10_001, timer.now()).is_some());
    }
}
