//! Reads and sets the options of a TCP socket on Linux that `rustix` does not cover.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, c_int, socklen_t};

use super::TcpInfo;

/// The state of a socket whose FIN has been acknowledged, which means that all its data has been
/// too.
const FIN_WAIT_2: u8 = 5;

/// Whether the peer has acknowledged all that was sent before this end was shut down.
pub(super) fn is_delivered(socket: &impl AsRawFd) -> bool {
    let mut unacknowledged: c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int` through the pointer.
    match unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) } {
        // The closing FIN counts as one byte.
        0 => unacknowledged <= 1,
        // gVisor lacks that request. The state changes a little later, as the peer may put off
        // acknowledging the FIN.
        _ => raw_info(socket)[0].to_ne_bytes()[0] == FIN_WAIT_2,
    }
}

/// Reads `struct tcp_info` up to `tcpi_data_segs_out`, a field that not every C library declares.
/// Any field that the kernel does not report is 0.
fn raw_info(socket: &impl AsRawFd) -> [u32; 40] {
    let mut info = [0u32; 40];
    let (start, mut len) = (info.as_mut_ptr().cast(), size_of_val(&info) as socklen_t);
    // SAFETY: the descriptor is open, and the kernel writes at most `len` bytes from `start`.
    unsafe { libc::getsockopt(socket.as_raw_fd(), IPPROTO_TCP, libc::TCP_INFO, start, &mut len) };
    info
}

pub(super) fn info(socket: &impl AsRawFd) -> TcpInfo {
    let info = raw_info(socket);
    let micros = Some(info[37]).filter(|&micros| micros != u32::MAX);
    TcpInfo {
        shortest_round_trip: Duration::from_micros(micros.unwrap_or(0).into()),
        packets_sent: info[39],
        packets_resent: info[25],
    }
}

/// Makes the socket poll as writable only while less than `bytes` is unsent. It still accepts up to
/// twice that much.
pub(super) fn limit_backlog(socket: &impl AsRawFd, bytes: usize) {
    let (limit, option) = (2 * bytes as c_int, libc::TCP_NOTSENT_LOWAT);
    let (start, len) = ((&raw const limit).cast(), size_of_val(&limit) as socklen_t);
    // SAFETY: the descriptor is open, and the kernel reads `len` bytes from `start`.
    unsafe { libc::setsockopt(socket.as_raw_fd(), IPPROTO_TCP, option, start, len) };
}

/// Switches to Reno congestion control, which every kernel has. This is for connections within a
/// host, where BBR's pacing only adds timers.
pub(super) fn ignore_congestion(socket: &impl AsFd) {
    let _ = rustix::net::sockopt::set_tcp_congestion(socket, "reno");
}
