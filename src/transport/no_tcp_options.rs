//! Stands in for `tcp_options` on systems other than Linux.

use super::TcpInfo;

/// With no way to ask, a closing link waits for the peer to close its end.
pub(super) fn is_delivered<S>(_: &S) -> bool {
    false
}

pub(super) fn info<S>(_: &S) -> TcpInfo {
    TcpInfo::default()
}

pub(super) fn limit_backlog<S>(_: &S, _: usize) {}

pub(super) fn ignore_congestion<S>(_: &S) {}
