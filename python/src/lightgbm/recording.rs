//! Results of LightGBM's all-gathers that are kept, or given to it again.
//!
//! LightGBM finds bins and the first score from each rank's own rows, and then all-gathers them. To give it
//! those of the pooled rows, the Python package supplies the results of those all-gathers.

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
