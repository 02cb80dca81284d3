//! Chooses whether a ring's bulk bytes are written through the cache or past it.
//!
//! Cores that share a cache pass bytes fastest through it. Between sockets or chiplets, each line must
//! first be taken back from the reader, and going through main memory is twice as fast. The scheduler or
//! the hypervisor can move a rank at any time, so the writer keeps timing both ways. The bytes are the
//! same either way.
//!
//! We give the cache no other hints for bulk bytes. Prefetching their lines gains nothing, and pushing
//! them to the shared cache with `cldemote` makes a transfer slower.

use std::time::Instant;

/// Shorter records are not worth a fence, and are too quick to time.
const MIN_STREAMED_BYTES: usize = 8 * 1024;
/// The number of records in a period. The first [`TRIALS`] records of each period are timed, and
/// alternate between the two ways.
const PERIOD: u32 = 256;
const TRIALS: u32 = 6;
/// Streaming slows the reader, so it is chosen only if it is this many times faster for the writer.
/// With a shared cache the two ways are about even. Without a shared cache, their speeds differ by
/// a factor of two to six.
const MIN_GAIN: f32 = 1.6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Way {
    #[default]
    Cached,
    Streamed,
}

#[derive(Default)]
pub(super) struct Stores {
    chosen: Way,
    /// The number of records so far in this period.
    records: u32,
    /// Each way's best rate in this period. We take the best, because an interruption can only make
    /// a write slower.
    rates: [f32; 2],
}

impl Stores {
    /// Has `write` store `len` bytes in the way that is best, or that is due to be timed.
    #[inline]
    pub fn write(&mut self, len: usize, write: impl FnOnce(Way)) {
        if len < MIN_STREAMED_BYTES || cfg!(not(target_arch = "x86_64")) {
            return write(Way::Cached);
        }
        match self.next_trial() {
            Some(way) => {
                let start = Instant::now();
                write(way);
                self.record(way, len as f32 / start.elapsed().as_secs_f32());
            }
            None => write(self.chosen),
        }
    }

    fn next_trial(&mut self) -> Option<Way> {
        self.records = self.records % PERIOD + 1;
        (self.records <= TRIALS).then(|| [Way::Cached, Way::Streamed][self.records as usize % 2])
    }

    fn record(&mut self, way: Way, rate: f32) {
        self.rates[way as usize] = self.rates[way as usize].max(rate);
        if self.records == TRIALS {
            let [cached, streamed] = std::mem::take(&mut self.rates);
            self.chosen = if streamed > MIN_GAIN * cached { Way::Streamed } else { Way::Cached };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_choice_follows_the_rates_and_ignores_an_interruption() {
        let mut stores = Stores::default();
        let mut period = |cached: [f32; 3], streamed: [f32; 3]| {
            let mut rates = [cached, streamed].map(IntoIterator::into_iter);
            for _ in 0..PERIOD {
                if let Some(way) = stores.next_trial() {
                    stores.record(way, rates[way as usize].next().unwrap());
                }
            }
            stores.chosen
        };
        assert_eq!(period([4.0; 3], [20.0, 0.1, 20.0]), Way::Streamed);
        assert_eq!(period([18.0, 18.0, 0.1], [20.0; 3]), Way::Cached);
    }
}
