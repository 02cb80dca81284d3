//! The random choices from which scenarios and faults are drawn.

use std::time::Duration;

use fastrand::Rng;

use super::fault::{Cut, Fault};

pub(super) trait Draw {
    fn rng(&mut self) -> &mut Rng;

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng().choice(choices).expect("there is a choice")
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.rng().u8(..odds) == 0
    }

    /// Draws a number up to `most`. Every order of magnitude is equally likely.
    fn scale(&mut self, most: u64) -> u64 {
        let bound = most >> self.rng().u32(..=most.max(1).ilog2());
        self.rng().u64(bound / 2..=bound)
    }

    fn time(&mut self, most: Duration) -> Duration {
        Duration::from_micros(self.scale(most.as_micros() as u64))
    }

    /// Draws what a stall or a partition does to connections.
    fn cut(&mut self, fault: Fault) -> Fault {
        let cut = self.pick([Cut::Refusing, Cut::RefusingNew, Cut::Closing]);
        if self.rng().bool() { Fault { cut, ..fault } } else { fault }
    }
}

impl Draw for Rng {
    fn rng(&mut self) -> &mut Rng {
        self
    }
}
