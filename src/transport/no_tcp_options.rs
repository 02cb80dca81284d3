//! Stands in for `tcp_options` on systems other than Linux.

use std::time::Duration;

/// With no way to ask, a closing link waits for the peer to close its end.
pub(super) fn is_delivered<S>(_: &S) -> bool {
    false
}

pub(super) fn shortest_round_trip<S>(_: &S) -> Duration {
    Duration::ZERO
}

pub(super) fn limit_backlog<S>(_: &S, _: usize) {}
