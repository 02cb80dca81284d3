//! Shared memory between processes on one Linux host.
//!
//! Ranks meet on a Unix socket in the abstract namespace, and the dialler passes an anonymous
//! memory file over it. Neither has a name in any file system, so a killed rank leaves nothing
//! behind and the size of `/dev/shm` does not matter. The socket stays open as the ring's bell, and
//! its closing shows that the peer is gone.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};
use tokio::io::Interest as Wanted;
use tokio::net::{UnixListener, UnixStream};

use super::ring::{Bell, REGION_BYTES, Region, RingLink};
use super::tcp::SEND_FLAGS;
use super::watch::Watched;
use super::{Interest, Link, Listener, Network, Pending, Stream, close_on_fork, closed_by_peer};
use crate::protocol::handshake::Side;

pub(crate) struct ShmNetwork;

impl Network for ShmNetwork {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>> {
        let path = abstract_path(address);
        Box::pin(async move { Ok(Box::new(close_on_fork(UnixStream::connect(path).await?)) as _) })
    }

    fn listen(&self, _: &str) -> Pending<Box<dyn Listener>> {
        Box::pin(async {
            // A sandbox that forbids memory files shows now, while TCP can still stand in.
            Region::shared(&create_memory_file()?)?;
            let address = format!("allhands-{:016x}", getrandom::u64().map_err(io::Error::other)?);
            Ok(Box::new(Acceptor {
                listener: close_on_fork(UnixListener::bind(abstract_path(&address))?),
                address,
            }) as _)
        })
    }
}

fn abstract_path(name: &str) -> String {
    format!("\0{name}")
}

struct Acceptor {
    listener: UnixListener,
    address: String,
}

impl Listener for Acceptor {
    fn address(&self) -> &str {
        &self.address
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Stream>>> {
        Poll::Ready(Ok(Box::new(close_on_fork(ready!(self.listener.poll_accept(cx))?.0))))
    }
}

impl Stream for UnixStream {
    fn into_link(self: Box<Self>, side: Side) -> Pending<Box<dyn Link>> {
        Box::pin(async move {
            let file = match side {
                Side::Dialler => {
                    let file = create_memory_file()?;
                    self.async_io(Wanted::WRITABLE, || send_file(&self, &file)).await?;
                    file
                }
                Side::Listener => self.async_io(Wanted::READABLE, || receive_file(&self)).await?,
            };
            let bell = SocketBell(Watched::new(self.into_std()?));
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

fn send_file(socket: &UnixStream, file: &File) -> io::Result<()> {
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = SendAncillaryBuffer::new(&mut space);
    extras.push(SendAncillaryMessage::ScmRights(&files));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut extras, SEND_FLAGS)?;
    Ok(())
}

fn receive_file(socket: &UnixStream) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut extras = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    if rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut extras, flags)?.bytes
        == 0
    {
        return Err(closed_by_peer());
    }
    let file = extras.drain().find_map(|extra| match extra {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The kernel drops a descriptor for which the receiver has no room.
    let missing =
        || io::Error::other("no shared memory arrived; is the limit on open files reached?");
    file.map(File::from).ok_or_else(missing)
}

struct SocketBell(Watched<std::os::unix::net::UnixStream>);

impl Bell for SocketBell {
    fn ring(&mut self) {
        // A full socket has rung already, and a closed one has nobody to wake.
        let _ = rustix::io::retry_on_intr(|| rustix::net::send(&*self.0.socket, &[0], SEND_FLAGS));
    }

    fn poll_rung(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        match rustix::net::recv(&*self.0.socket, &mut [0; 64], RecvFlags::empty()) {
            Ok((0, _)) => Poll::Ready(Err(closed_by_peer())),
            Ok(_) | Err(Errno::INTR) => Poll::Ready(Ok(())),
            Err(Errno::AGAIN) => self.0.arm(cx, Interest { data: true, room: false }),
            Err(error) => Poll::Ready(Err(error.into())),
        }
    }

    fn disarm(&mut self) {
        self.0.disarm();
    }
}

impl Drop for SocketBell {
    /// Closing alone would not reach the peer while a child made by a bare `clone` holds the socket.
    fn drop(&mut self) {
        let _ = self.0.socket.shutdown(Shutdown::Both);
    }
}
