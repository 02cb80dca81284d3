//! Works out how a rank's clock differs from the timeline's, from the round trips of its deliveries.

use crate::protocol::trace::Nanos;

/// Two clocks are taken to drift apart by at most one part in this many.
const DRIFT: Nanos = 20_000;

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    /// What to add to the rank's time to get the timeline's.
    pub shift: Nanos,
    /// The most by which that may have been wrong at the rank's `time`.
    error: Nanos,
    time: Nanos,
}

impl Estimate {
    /// The coordinator read the timeline's time as `theirs` between the rank's `sent` and `received`.
    pub fn new(sent: Nanos, theirs: Nanos, received: Nanos) -> Self {
        let error = (received - sent) / 2;
        Self { shift: theirs.saturating_sub(sent + error), error, time: received }
    }

    /// Whichever of this estimate and a `newer` one is the more exact by now.
    pub fn or(self, newer: Self) -> Self {
        if self.error + (newer.time - self.time) / DRIFT < newer.error { self } else { newer }
    }
}

#[cfg(test)]
#[test]
fn a_quick_round_trip_counts_until_the_clocks_may_have_drifted_further() {
    let quick = Estimate::new(1000, 5100, 1200);
    assert_eq!(quick.or(Estimate::new(2000, 9900, 6000)).shift, 4000);
    let later = 2000 * DRIFT;
    assert_eq!(quick.or(Estimate::new(later, later + 9000, later + 4000)).shift, 7000);
}
