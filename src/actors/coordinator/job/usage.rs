//! Remembers how one rank's time in calls has grown lately.

use std::collections::VecDeque;
use std::time::Duration;

use crate::protocol::control::Usage;

/// How far back a status looks.
pub(super) const SHORT_WINDOW: Duration = Duration::from_secs(10);
/// How far back it may look in a job with long steps.
pub(super) const LONG_WINDOW: Duration = Duration::from_secs(180);
/// The least time between two samples within the short window, and between two older samples.
const FINE_SPACING: Duration = Duration::from_millis(200);
const COARSE_SPACING: Duration = Duration::from_secs(5);
/// A rank that makes no call for this long has long steps, of which the short window holds too few.
const LONG_STEP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct UsageHistory {
    /// The usage in some of the rank's heartbeats, each with its time of arrival. The last is the latest.
    samples: VecDeque<(Duration, Usage)>,
    /// When the rank's last long step ended.
    long_step_end: Option<Duration>,
}

impl UsageHistory {
    pub fn record(&mut self, usage: Usage, now: Duration) {
        let samples = &mut self.samples;
        if samples.len() > 1
            && samples[samples.len() - 1].0 < samples[samples.len() - 2].0 + FINE_SPACING
        {
            samples.pop_back();
        }
        samples.push_back((now, usage));
        // The newest of the old samples stays, since the short window begins just after it.
        let mut old = samples.partition_point(|&(time, _)| time + SHORT_WINDOW < now);
        while old > 2 && samples[old - 2].0 < samples[old - 3].0 + COARSE_SPACING {
            samples.remove(old - 2);
            old -= 1;
        }
        while samples.get(1).is_some_and(|&(time, _)| time + LONG_WINDOW < now) {
            samples.pop_front();
        }
    }

    /// Notes that the rank has made a call, and had been in none `since` then.
    pub fn note_pause(&mut self, since: Duration, now: Duration) {
        if now >= since + LONG_STEP {
            self.long_step_end = Some(now);
        }
    }

    pub fn has_long_steps(&self, now: Duration) -> bool {
        self.long_step_end.is_some_and(|end| now < end + LONG_WINDOW / 3)
    }

    /// The times of the first and the last sample.
    pub fn span(&self) -> Option<(Duration, Duration)> {
        Some((self.samples.front()?.0, self.samples.back()?.0))
    }

    /// The share of the time between two moments that the rank has spent on a `part` of its usage.
    pub fn share(&self, part: fn(Usage) -> Duration, start: Duration, end: Duration) -> f64 {
        let spent = self.seconds_at(part, end) - self.seconds_at(part, start);
        spent.max(0.0) / (end - start).as_secs_f64()
    }

    /// Ranks send their heartbeats at different moments, so this interpolates between the samples.
    fn seconds_at(&self, part: fn(Usage) -> Duration, time: Duration) -> f64 {
        let next = self.samples.partition_point(|sample| sample.0 <= time);
        let sample = |index| {
            let &(time, usage) = self.samples.get(index)?;
            Some((time.as_secs_f64(), part(usage).as_secs_f64()))
        };
        match (next.checked_sub(1).and_then(sample), sample(next)) {
            (Some((start, from)), Some((end, to))) => {
                from + (to - from) * (time.as_secs_f64() - start) / (end - start)
            }
            (one, other) => one.or(other).map_or(0.0, |(_, seconds)| seconds),
        }
    }
}

#[cfg(test)]
#[test]
fn few_samples_cover_the_long_window_however_often_heartbeats_come() {
    let (mut history, end) = (UsageHistory::default(), Duration::from_secs(1000));
    for now in (0..=end.as_millis() as u64).step_by(10).map(Duration::from_millis) {
        history.record(Usage { waited: now / 4, moved: Duration::ZERO }, now);
        assert!(history.samples.len() < 100);
    }
    for window in [SHORT_WINDOW, LONG_WINDOW] {
        assert!((history.share(|it| it.waited, end - window, end) - 0.25).abs() < 1e-9);
    }
}
