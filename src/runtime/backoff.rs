//! The pauses between attempts to connect.

use std::time::Duration;

/// Each pause is twice the last, up to a limit.
pub(crate) struct Backoff(Duration);

impl Default for Backoff {
    fn default() -> Self {
        Self(Duration::from_millis(5))
    }
}

impl Backoff {
    pub fn next(&mut self, limit: Duration) -> Duration {
        let pause = self.0.min(limit);
        self.0 = self.0.saturating_mul(2);
        pause
    }
}
