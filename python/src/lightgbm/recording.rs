//! Records the results of LightGBM's all-gathers, or replays recorded results in place of an exchange.
//!
//! LightGBM finds its bins and its initial score from each rank's own rows, and then all-gathers them. We
//! want the bins and the score of all ranks' rows together, so the Python package supplies the results of
//! those all-gathers.

use std::collections::VecDeque;

#[derive(Default)]
pub struct Recording {
    pub results: VecDeque<Vec<u8>>,
    pub is_recording: bool,
}

impl Recording {
    /// The result to give LightGBM in the place of an exchange, if one is waiting.
    pub fn replay(&mut self) -> Option<Vec<u8>> {
        if self.is_recording { None } else { self.results.pop_front() }
    }

    pub fn record(&mut self, result: &[u8]) {
        if self.is_recording {
            self.results.push_back(result.to_vec());
        }
    }
}
