//! TCP over IPv4 and IPv6.

use std::io::{self, IoSlice};
use std::net::{Shutdown, SocketAddr};
use std::ops::Range;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, select_ok};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendFlags};
use tokio::net::{TcpSocket, TcpStream};

use super::watch::Watched;
use super::{
    Interest, Link, Listener, Network, Pending, Route, Stream, close_on_fork, closed_by_peer,
    listener, read_peeked, repeat_failure, tcp_options,
};
use crate::protocol::handshake::Side;

/// Room for every rank of a large group to dial at once.
const BACKLOG: u32 = 4096;
/// The most that is read ahead of a reduction.
const STAGING_BYTES: usize = 128 * 1024;
/// Staged bytes begin on a cache line. A large allocation begins 16 bytes into a page, and some processors
/// copy very slowly to such an address from the start of a page, where the kernel tends to keep a frame.
const STAGING_ALIGNMENT: usize = 64;
/// Every read asks for at least this much, so that a run of small frames takes one system call.
const MIN_READ_BYTES: usize = 2048;
/// The head start that each of a name's addresses gets over the next, as in RFC 8305.
const DIAL_STAGGER: Duration = Duration::from_millis(250);
/// A connection is lossy once it has had to repeat this many packets...
const MIN_LOSSES: u32 = 8;
/// ...and at least one packet in this many. TCP loses fewer packets than that while it probes for
/// the rate of a clean link.
const PACKETS_PER_LOSS: u32 = 1000;
const DRAIN_POLL: Duration = Duration::from_millis(2);

/// A program may have restored SIGPIPE's default action, which is to die.
#[cfg(target_os = "linux")]
pub(super) const SEND_FLAGS: SendFlags = SendFlags::NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: SendFlags = SendFlags::empty();

pub(crate) struct TcpNetwork;

impl Network for TcpNetwork {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>> {
        let address = address.to_owned();
        Box::pin(async move { Ok(Box::new(dial(address).await?) as _) })
    }

    fn listen(&self, address: &str) -> Pending<Box<dyn Listener>> {
        let address = if address.is_empty() { "127.0.0.1:0" } else { address }.to_owned();
        Box::pin(async move {
            let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
            for address in look_up(address).await? {
                outcome = outcome.or_else(|_| bind(address));
            }
            outcome
        })
    }
}

/// Connects to whichever of a name's addresses answers first.
pub(crate) async fn dial(address: String) -> io::Result<TcpStream> {
    let addresses = look_up(address).await?.into_iter().zip(0..);
    let attempts =
        addresses.map(|(address, place)| Box::pin(connect(address, place * DIAL_STAGGER)));
    prepare(select_ok(attempts).await?.0)
}

/// Resolves `address`. The list is never empty.
async fn look_up(address: String) -> io::Result<Vec<SocketAddr>> {
    let addresses: Vec<_> = tokio::net::lookup_host(address).await?.collect();
    if addresses.is_empty() {
        Err(io::Error::other("the name has no address"))
    } else {
        Ok(addresses)
    }
}

async fn connect(address: SocketAddr, delay: Duration) -> io::Result<TcpStream> {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
    let stream = TcpStream::connect(address).await?;
    // If nobody listens on a local port yet, the kernel may pick that very port for our end, and
    // the socket then connects to itself.
    if stream.local_addr()? == stream.peer_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

fn bind(address: SocketAddr) -> io::Result<Box<dyn Listener>> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // A restarted coordinator needs its old port back at once, so both the old socket and the new
    // socket must allow reuse. For port 0 we allow it only after binding, since otherwise the
    // kernel could give two listeners the same port.
    socket.set_reuseaddr(address.port() != 0)?;
    if address.is_ipv6() {
        // So that `[::]` takes IPv4 too. Some systems never allow that.
        let _ = rustix::net::sockopt::set_ipv6_v6only(&socket, false);
    }
    socket.bind(address)?;
    let socket = close_on_fork(socket.listen(BACKLOG)?);
    rustix::net::sockopt::set_socket_reuseaddr(&socket, true)?;
    let address = socket.local_addr()?;
    let is_exposed = !address.ip().to_canonical().is_loopback();
    Ok(listener(address.to_string(), is_exposed, move |cx| {
        socket.poll_accept(cx).map(|accepted| prepare(accepted?.0))
    }))
}

fn prepare(stream: TcpStream) -> io::Result<TcpStream> {
    if stream.route().is_some_and(|route| route.local.ip() == route.peer.ip()) {
        tcp_options::ignore_congestion(&stream);
    }
    stream.set_nodelay(true).map(|()| close_on_fork(stream))
}

impl Stream for TcpStream {
    fn route(&self) -> Option<Route> {
        let round_trip = tcp_options::info(self).shortest_round_trip;
        Some(Route { local: self.local_addr().ok()?, peer: self.peer_addr().ok()?, round_trip })
    }

    fn into_link(self: Box<Self>, _: Side) -> Pending<Box<dyn Link>> {
        Box::pin(async move {
            let socket = Watched::new(self.into_std()?);
            Ok(Box::new(TcpLink { socket, staging: Vec::new(), staged: 0..0, failure: None }) as _)
        })
    }
}

struct TcpLink {
    socket: Watched<std::net::TcpStream>,
    /// Holds headers, small payloads and bytes to be reduced. It grows as needed, up to a bound.
    staging: Vec<u8>,
    staged: Range<usize>,
    /// Why the link could not be armed.
    failure: Option<io::Error>,
}

fn receive(socket: &std::net::TcpStream, target: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(socket, target, RecvFlags::empty()) {
        Ok((0, _)) => Err(closed_by_peer()),
        other => unless_blocked(other.map(|(count, _)| count)),
    }
}

fn unless_blocked(outcome: Result<usize, Errno>) -> io::Result<usize> {
    match outcome {
        Err(Errno::AGAIN | Errno::INTR) => Ok(0),
        other => Ok(other?),
    }
}

impl Link for TcpLink {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        repeat_failure(&self.failure)?;
        let slices = [IoSlice::new(head), IoSlice::new(body)];
        let no_extras = &mut SendAncillaryBuffer::default();
        unless_blocked(rustix::net::sendmsg(&*self.socket.socket, &slices, no_extras, SEND_FLAGS))
    }

    fn limit_backlog(&mut self, bytes: usize) {
        tcp_options::limit_backlog(&*self.socket.socket, bytes);
    }

    fn has_room(&mut self) -> bool {
        let mut socket = [PollFd::new(&*self.socket.socket, PollFlags::OUT)];
        rustix::event::poll(&mut socket, Some(&Timespec::default())) != Ok(0)
    }

    fn is_lossy(&self) -> bool {
        let info = tcp_options::info(&*self.socket.socket);
        info.packets_resent >= MIN_LOSSES.max(info.packets_sent / PACKETS_PER_LOSS)
    }

    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.staged.is_empty() {
            repeat_failure(&self.failure)?;
            let wanted = wanted.clamp(MIN_READ_BYTES, STAGING_BYTES);
            if self.staging.len() < wanted + STAGING_ALIGNMENT {
                self.staging = vec![0; wanted.next_power_of_two() + STAGING_ALIGNMENT];
            }
            let start = self.staging.as_ptr().addr().wrapping_neg() % STAGING_ALIGNMENT;
            let count = receive(&self.socket.socket, &mut self.staging[start..][..wanted])?;
            self.staged = start..start + count;
        }
        Ok(&self.staging[self.staged.clone()])
    }

    fn consume(&mut self, count: usize) {
        self.staged.start += count;
    }

    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if self.staged.is_empty() && target.len() >= MIN_READ_BYTES {
            repeat_failure(&self.failure)?;
            receive(&self.socket.socket, target)
        } else {
            read_peeked(self, target, 0)
        }
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        if interest.data && !self.staged.is_empty() {
            return Poll::Ready(());
        }
        self.socket.arm(cx, interest).map(|outcome| self.failure = outcome.err())
    }

    fn disarm(&mut self) {
        self.socket.disarm();
    }

    /// Closing a socket with unread input resets it and discards its unsent bytes, so input is
    /// thrown away until the peer's kernel has everything.
    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let socket = self.socket.socket;
        async move {
            let mut is_open = socket.shutdown(Shutdown::Write).is_ok();
            while is_open && !tcp_options::is_delivered(&*socket) {
                match receive(&socket, &mut [0; 16 * 1024]) {
                    Ok(0) => tokio::time::sleep(DRAIN_POLL).await,
                    Ok(_) => tokio::task::yield_now().await,
                    Err(_) => is_open = false,
                }
            }
        }
        .boxed()
    }
}

#[cfg(all(test, target_os = "linux"))]
#[tokio::test]
async fn a_connection_within_a_host_is_not_paced() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let stream = dial(listener.local_addr().unwrap().to_string()).await.unwrap();
    assert_eq!(rustix::net::sockopt::tcp_congestion(&stream).unwrap(), "reno");
}
