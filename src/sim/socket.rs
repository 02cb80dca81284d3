//! Presents the simulated fabric to the actors as a [`Network`] with listeners, streams and links.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::address::{address_of, parse_address, port_to_bind};
use super::fabric::Port;
use super::pipe::PipeId;
use super::world::{Node, World};
use crate::protocol::handshake::Side;
use crate::transport::{Interest, Link, Listener, Network, Pending, Stream, closed_by_peer};

const STAGING_BYTES: usize = 128 * 1024;

impl Network for Node {
    fn dial(&self, address: &str) -> Pending<Box<dyn Stream>> {
        let port = parse_address(address).expect("a join checks its coordinator's address");
        let id = self.world.lock().fabric.dial(self.id, port);
        let socket = Socket::new(self.clone(), id);
        Box::pin(async move {
            poll_fn(|cx| socket.poll_connected(cx)).await?;
            Ok(socket as _)
        })
    }

    fn listen(&self, address: &str) -> Pending<Box<dyn Listener>> {
        let World { fabric, last_port, .. } = &mut *self.world.lock();
        let is_free = |port: &usize| !fabric.ports.contains_key(&(self.id, *port));
        *last_port += 1;
        let port = match port_to_bind(address, self.id) {
            Some(0) => (*last_port..).find(is_free).expect("there is no highest port"),
            Some(port) if is_free(&port) => port,
            Some(_) => return ready(Err(io::ErrorKind::AddrInUse.into())).boxed_local(),
            None => return ready(Err(io::ErrorKind::AddrNotAvailable.into())).boxed_local(),
        };
        fabric.ports.insert((self.id, port), Port::default());
        let address = address_of(self.id, port);
        ready(Ok(Box::new(Acceptor { node: self.clone(), port, address }) as _)).boxed_local()
    }
}

struct Acceptor {
    node: Node,
    port: usize,
    address: String,
}

impl Listener for Acceptor {
    fn address(&self) -> &str {
        &self.address
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Box<dyn Stream>>> {
        let mut world = self.node.world.lock();
        let port = world.fabric.ports.entry((self.node.id, self.port)).or_default();
        port.acceptor = Some(cx.waker().clone());
        let Some(id) = port.backlog.pop_front() else { return Poll::Pending };
        Poll::Ready(Ok(Socket::new(self.node.clone(), id)))
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.node.world.lock().fabric.close_port((self.node.id, self.port));
    }
}

struct Socket {
    node: Node,
    /// The pipe that the socket writes to. The socket reads from the other pipe of the pair.
    id: PipeId,
    /// Bytes that have been taken from the pipe, so that `peek` can lend them without holding the
    /// world's lock.
    staged: Vec<u8>,
    consumed: usize,
}

impl Socket {
    fn new(node: Node, id: PipeId) -> Box<Self> {
        Box::new(Self { node, id, staged: Vec::new(), consumed: 0 })
    }

    fn poll_connected(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let incoming = &mut self.node.world.lock().fabric.pipes[self.id ^ 1];
        incoming.check()?;
        incoming.reader = Some(cx.waker().clone());
        if incoming.delivered > 0 { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_delivered(&self, cx: &mut Context<'_>) -> Poll<()> {
        let outgoing = &mut self.node.world.lock().fabric.pipes[self.id];
        outgoing.writer = Some(cx.waker().clone());
        let is_over = outgoing.has_ended() || outgoing.failure.is_some();
        if is_over { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Link for Socket {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        self.node.world.lock().fabric.write(self.id, head, body)
    }

    fn is_lossy(&self) -> bool {
        self.node.world.lock().fabric.pipes[self.id].link.loss > 0.0
    }

    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if self.staged.is_empty() {
            let (fabric, id) = (&mut self.node.world.lock().fabric, self.id ^ 1);
            fabric.pipes[id].check()?;
            let readable = fabric.pipes[id].readable();
            if readable == 0 {
                return if fabric.pipes[id].has_ended() { Err(closed_by_peer()) } else { Ok(&[]) };
            }
            self.staged = vec![0; fabric.portion(id, readable.min(wanted.clamp(1, STAGING_BYTES)))];
            fabric.pipes[id].take(&mut self.staged);
        }
        Ok(&self.staged[self.consumed..])
    }

    fn consume(&mut self, count: usize) {
        self.consumed += count;
        if self.consumed == self.staged.len() {
            (self.staged, self.consumed) = (Vec::new(), 0);
        }
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        let pipes = &mut self.node.world.lock().fabric.pipes;
        let mut is_ready = false;
        if interest.data {
            let incoming = &mut pipes[self.id ^ 1];
            incoming.reader = Some(cx.waker().clone());
            is_ready |= !self.staged.is_empty()
                || incoming.readable() > 0
                || incoming.has_ended()
                || incoming.failure.is_some();
        }
        if interest.room {
            let outgoing = &mut pipes[self.id];
            outgoing.writer = Some(cx.waker().clone());
            is_ready |= outgoing.room() > 0;
        }
        if is_ready { Poll::Ready(()) } else { Poll::Pending }
    }

    fn disarm(&mut self) {}

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.node.world.lock().fabric.shut(self.id);
        poll_fn(move |cx| self.poll_delivered(cx)).boxed()
    }
}

impl Stream for Socket {
    fn into_link(self: Box<Self>, _: Side) -> Pending<Box<dyn Link>> {
        self.node.world.lock().fabric.pipes[self.id].is_link = true;
        ready(Ok(self as _)).boxed_local()
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        std::task::ready!(self.arm(cx, Interest { data: true, room: false }));
        let count = Link::read(&mut *self, target.initialize_unfilled())?;
        target.advance(count);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.arm(cx, Interest { data: false, room: true }).map(|()| self.send(&[], bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.node.world.lock().fabric.shut(self.id);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let fabric = &mut self.node.world.lock().fabric;
        // A dialler that gives up before its opening has got through leaves no trace.
        if self.id.is_multiple_of(2) && fabric.pipes[self.id].transmitted == 0 {
            fabric.pipes[self.id].fail(io::ErrorKind::ConnectionAborted);
        }
        fabric.close(self.id);
    }
}
