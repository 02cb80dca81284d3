//! Stands in for `tcp_options` on systems other than Linux.

use super::TcpInfo;

/// Whether the peer has acknowledged all that was sent. The send buffer keeps each byte until then.
#[cfg(target_vendor = "apple")]
#[allow(unsafe_code)]
pub(super) fn is_delivered(socket: &impl std::os::fd::AsRawFd) -> bool {
    let mut buffered: libc::c_int = 0;
    let (start, mut len) = ((&raw mut buffered).cast(), size_of_val(&buffered) as libc::socklen_t);
    let (socket, level) = (socket.as_raw_fd(), libc::SOL_SOCKET);
    // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes from `start`.
    let status = unsafe { libc::getsockopt(socket, level, libc::SO_NWRITE, start, &mut len) };
    status == 0 && buffered == 0
}

/// These systems cannot say what has been delivered, so a closing link waits for the peer to close
/// its end.
#[cfg(not(target_vendor = "apple"))]
pub(super) fn is_delivered<S>(_: &S) -> bool {
    false
}

pub(super) fn info<S>(_: &S) -> TcpInfo {
    TcpInfo::default()
}

pub(super) fn limit_backlog<S>(_: &S, _: usize) {}

pub(super) fn ignore_congestion<S>(_: &S) {}
