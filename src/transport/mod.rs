//! How bytes travel: TCP, shared memory, and memory within one process.
//!
//! A [`Network`] makes [`Stream`]s, which carry handshakes and control messages as ordinary async
//! I/O. A stream between two ranks then becomes a [`Link`], which the engine polls itself.

mod checksum;
mod coded;
#[cfg(target_os = "linux")]
mod fork;
mod memory;
mod multicast;
mod ring;
#[cfg(target_os = "linux")]
mod shm;
mod striped;
pub(crate) mod tcp;
#[cfg_attr(not(target_os = "linux"), path = "no_tcp_options.rs")]
mod tcp_options;
#[cfg_attr(not(feature = "tls"), path = "no_tls.rs")]
pub(crate) mod tls;
mod waiting;
mod watch;

use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::future::{BoxFuture, LocalBoxFuture};
use tokio::io::{AsyncRead, AsyncWrite};

pub(crate) use checksum::with_checksums;
#[cfg(target_os = "linux")]
pub(crate) use fork::close_on_fork;
pub(crate) use memory::MemoryNetwork;
pub(crate) use multicast::{Common, Multicast};
#[cfg(target_os = "linux")]
pub(crate) use shm::ShmNetwork;
#[cfg(not(target_os = "linux"))]
pub(crate) use std::convert::identity as close_on_fork;
pub(crate) use striped::{Growth, striped};
pub(crate) use tcp::TcpNetwork;
pub(crate) use waiting::{Pause, WaitStrategy, Waiting};

use crate::protocol::handshake::Side;
use crate::reduce;

pub(crate) type Pending<T> = LocalBoxFuture<'static, io::Result<T>>;

pub(crate) trait Network: Send + Sync {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>>;

    /// Listens on `address`. An empty address asks for any free address that is private to this
    /// host.
    fn listen(&self, address: &str) -> Pending<Box<dyn Listener>>;
}

pub(crate) trait Listener {
    /// What to dial to reach this listener.
    fn address(&self) -> &str;

    /// Whether other hosts may be able to reach it.
    fn is_exposed(&self) -> bool {
        false
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Stream>>>;
}

/// Makes a listener whose connections come from `poll_accept`.
fn listener<S: Stream + 'static>(
    address: String,
    is_exposed: bool,
    poll_accept: impl FnMut(&mut Context<'_>) -> Poll<io::Result<S>> + 'static,
) -> Box<dyn Listener> {
    Box::new(Acceptor { address, is_exposed, poll_accept })
}

struct Acceptor<F> {
    address: String,
    is_exposed: bool,
    poll_accept: F,
}

impl<S: Stream + 'static, F: FnMut(&mut Context<'_>) -> Poll<io::Result<S>>> Listener
    for Acceptor<F>
{
    fn address(&self) -> &str {
        &self.address
    }

    fn is_exposed(&self) -> bool {
        self.is_exposed
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Stream>>> {
        (self.poll_accept)(cx).map_ok(|stream| Box::new(stream) as _)
    }
}

/// The two ends of a connection over IP.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    /// The shortest round trip so far, or zero if the system does not report it.
    pub round_trip: Duration,
}

/// The kernel's own figures for a connection, which a busy process at either end does not change.
#[derive(Default)]
struct TcpInfo {
    shortest_round_trip: Duration,
    packets_sent: u32,
    packets_resent: u32,
}

pub(crate) trait Stream: AsyncRead + AsyncWrite + Unpin {
    /// `None` for a stream that cannot leave this host.
    fn route(&self) -> Option<Route> {
        None
    }

    /// Turns the stream into a link. Each end must first have read all that the other end wrote.
    fn into_link(self: Box<Self>, side: Side) -> Pending<Box<dyn Link>>;
}

/// What a waiting engine needs of a link.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Interest {
    pub data: bool,
    pub room: bool,
}

/// An ordered byte stream to one peer, with room for at least one element. No method blocks.
///
/// Bytes that `send` has taken reach the peer even if this rank never touches the link again.
pub(crate) trait Link: Send {
    /// Takes as much of `head`, then `body`, as there is room for, and says how much. The next call
    /// must begin with the bytes that were not taken.
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize>;

    /// As `send`, for a `body` that the group's other links are given too.
    fn multicast(&mut self, head: &[u8], body: &[u8], _: Multicast<'_>) -> io::Result<usize> {
        self.send(head, body)
    }

    /// A hint that another `send` may soon follow the last, before the peer has answered.
    fn expect_send(&mut self) {}

    /// From now on, the link reports no room while `bytes` or more are waiting to leave this host.
    fn limit_backlog(&mut self, _bytes: usize) {}

    /// Whether `send` would probably take bytes. If not, [`arm`](Self::arm) tells when.
    fn has_room(&mut self) -> bool {
        true
    }

    /// Whether so many of its packets have been lost that more connections would help.
    fn is_lossy(&self) -> bool {
        false
    }

    /// Returns some of the bytes that have arrived, or an empty slice. `wanted` is how many bytes
    /// the caller could use. The end of the stream is an error.
    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]>;

    /// Discards the first `count` of the bytes that `peek` just gave.
    fn consume(&mut self, count: usize);

    /// Moves bytes that have arrived into `target`, and says how many.
    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        read_peeked(self, target, 0)
    }

    /// Arranges to wake `cx` when the link can make progress or has failed. It may also return
    /// `Ready`, or wake `cx`, when nothing has changed.
    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()>;

    /// Undoes `arm`, so that traffic costs no wake-ups while the engine is polling.
    fn disarm(&mut self);

    /// Ends the stream. The future finishes once this process can exit without losing sent bytes.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()>;
}

/// Moves bytes that have arrived into `target` by way of [`Link::peek`], and returns their number. The
/// link may fetch `lookahead` more bytes at the same time, and keep them for the next read.
#[inline(always)]
fn read_peeked(
    link: &mut (impl Link + ?Sized),
    target: &mut [u8],
    lookahead: usize,
) -> io::Result<usize> {
    let arrived = link.peek(target.len() + lookahead)?;
    let count = arrived.len().min(target.len());
    if count > 0 {
        reduce::copy(&mut target[..count], &arrived[..count]);
        link.consume(count);
    }
    Ok(count)
}

/// Fails with a copy of the error that has broken a link, if there is such an error.
#[inline]
fn repeat_failure(failure: &Option<io::Error>) -> io::Result<()> {
    failure.as_ref().map_or(Ok(()), |error| Err(io::Error::new(error.kind(), error.to_string())))
}

/// What to tell the user, if `error` means that no more descriptors can be had.
pub(crate) fn descriptor_shortage(error: &io::Error) -> Option<String> {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
        .then(|| format!("{error}; raise the limit on open files with `ulimit -n`"))
}

/// The text of an error, with advice where there is some.
pub(crate) fn explain(error: &io::Error) -> String {
    tls::failure(error).or_else(|| descriptor_shortage(error)).unwrap_or_else(|| error.to_string())
}

pub(crate) fn closed_by_peer() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the other end closed it")
}
