//! Shared memory between processes on one Linux host.
//!
//! Ranks meet on a Unix socket in the abstract namespace, and the dialler passes an anonymous memory file
//! over it. Neither has a name in any file system, so a killed rank leaves nothing behind and the size of
//! `/dev/shm` does not matter.
//!
//! The socket stays open as the ring's *bell*, which wakes a sleeping peer. Its closing shows that the
//! peer is gone. The file of a multicast segment is passed over it later, when the segment is first used.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::{Context, Poll};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};
use tokio::io::Interest as Wanted;
use tokio::net::{UnixListener, UnixStream};

use super::ring::{Bell, REGION_BYTES, Region, RingLink};
use super::tcp::SEND_FLAGS;
use super::watch::Watched;
use super::{
    Interest, Link, Listener, Network, Pending, Stream, close_on_fork, closed_by_peer, listener,
};
use crate::protocol::handshake::Side;

pub(crate) struct ShmNetwork;

impl Network for ShmNetwork {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>> {
        let path = abstract_path(address);
        Box::pin(async move { Ok(Box::new(close_on_fork(UnixStream::connect(path).await?)) as _) })
    }

    fn listen(&self, _: &str) -> Pending<Box<dyn Listener>> {
        Box::pin(async {
            // If a sandbox forbids memory files, we find out now, while the rank can still use TCP
            // instead.
            Region::shared(&create_memory_file()?)?;
            let address = format!("allhands-{:016x}", getrandom::u64().map_err(io::Error::other)?);
            let socket = close_on_fork(UnixListener::bind(abstract_path(&address))?);
            Ok(listener(address, false, move |cx| {
                socket.poll_accept(cx).map_ok(|(stream, _)| close_on_fork(stream))
            }))
        })
    }
}

fn abstract_path(name: &str) -> String {
    format!("\0{name}")
}

impl Stream for UnixStream {
    fn into_link(self: Box<Self>, side: Side) -> Pending<Box<dyn Link>> {
        Box::pin(async move {
            let file = match side {
                Side::Dialler => {
                    let file = create_memory_file()?;
                    self.async_io(Wanted::WRITABLE, || send_file(self.as_fd(), &file)).await?;
                    file
                }
                Side::Listener => {
                    let receive = || receive_file(self.as_fd(), &mut [0]);
                    self.async_io(Wanted::READABLE, receive).await?.ok_or_else(no_file)?
                }
            };
            let bell = SocketBell { watched: Watched::new(self.into_std()?), passed: None };
            Ok(Box::new(RingLink::new(Region::shared(&file)?, side, bell)) as _)
        })
    }
}

fn create_memory_file() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(rustix::fs::memfd_create("allhands", flags)?);
    file.set_len(REGION_BYTES as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

fn send_file(socket: BorrowedFd<'_>, file: &File) -> io::Result<()> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    extras.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut extras, SEND_FLAGS)?;
    Ok(())
}

/// Reads some bytes, and the file that came with them, if any.
fn receive_file(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> io::Result<Option<File>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    let receive =
        || rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut extras, flags);
    if rustix::io::retry_on_intr(receive)?.bytes == 0 {
        return Err(closed_by_peer());
    }
    Ok(extras.drain().find_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(mut files) => files.next().map(File::from),
        _ => None,
    }))
}

/// The error for a file that did not arrive. The kernel drops a passed descriptor if the receiver
/// has reached its limit on open files.
fn no_file() -> io::Error {
    io::Error::other("no shared memory arrived; is the limit on open files reached?")
}

struct SocketBell {
    watched: Watched<std::os::unix::net::UnixStream>,
    passed: Option<File>,
}

impl SocketBell {
    /// Reads from the socket, and keeps any file that comes with the bytes. Returns whether there
    /// was anything to read.
    fn receive(&mut self) -> io::Result<bool> {
        match receive_file(self.watched.socket.as_fd(), &mut [0; 64]) {
            Ok(file) => self.passed = self.passed.take().or(file),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}

impl Bell for SocketBell {
    type Handle = File;

    fn ring(&mut self) {
        // If the socket is full, the bell has rung already. If it is closed, there is nobody to
        // wake.
        let ring = || rustix::net::send(&*self.watched.socket, &[0], SEND_FLAGS);
        let _ = rustix::io::retry_on_intr(ring);
    }

    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match self.receive()? {
            true => Poll::Ready(Ok(())),
            false => self.watched.arm(cx, Interest { data: true, room: false }),
        }
    }

    fn disarm(&mut self) {
        self.watched.disarm();
    }

    fn new_region() -> io::Result<(Region, File)> {
        let file = create_memory_file()?;
        Ok((Region::shared(&file)?, file))
    }

    fn pass_region(&mut self, file: &File) -> io::Result<()> {
        send_file(self.watched.socket.as_fd(), file)
    }

    fn passed_region(&mut self) -> io::Result<Region> {
        while self.passed.is_none() && self.receive()? {}
        Region::shared(&self.passed.take().ok_or_else(no_file)?)
    }
}

impl Drop for SocketBell {
    /// Closing alone would not reach the peer while a child made by a bare `clone` holds the socket.
    fn drop(&mut self) {
        let _ = self.watched.socket.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_multicast_outlives_a_sender_that_had_not_read_its_bell() {
    use super::{Common, Multicast};

    for sleeps_first in [false, true] {
        let (first, second) = UnixStream::pair().unwrap();
        let mut writer = Box::new(first).into_link(Side::Dialler).await.unwrap();
        let mut reader = Box::new(second).into_link(Side::Listener).await.unwrap();
        let cx = &mut Context::from_waker(std::task::Waker::noop());
        assert!(writer.arm(cx, Interest { data: true, room: false }).is_pending());
        reader.send(b"rings", b"").unwrap();
        let which = Multicast { number: 1, common: &mut Common::default() };
        // One record of the ring would not hold as much.
        assert_eq!(writer.multicast(b"", &[7; 50_000], which).unwrap(), 50_000);
        drop(writer);
        if sleeps_first {
            assert!(reader.arm(cx, Interest::default()).is_ready());
        }
        assert_eq!(reader.peek(50_000).unwrap(), [7; 50_000]);
    }
}
