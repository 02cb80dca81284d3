//! A fake peer for the fuzz targets. It sends the bytes that it is given, ignores what it receives, and
//! hangs up.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, ready};
use tokio::io::{AsyncRead, Join, ReadBuf, Sink};

use crate::protocol::handshake::Side;
use crate::transport::{Interest, Link, Pending, Stream};

pub(super) struct Script {
    bytes: Vec<u8>,
    read: usize,
    /// The most bytes that arrive at a time.
    piece: usize,
}

impl Script {
    pub fn new(bytes: &[u8], piece: usize) -> Box<Self> {
        Box::new(Self { bytes: bytes.to_vec(), read: 0, piece })
    }

    /// This peer as a connection that has not yet become a link.
    pub fn into_stream(self) -> Box<dyn Stream> {
        Box::new(tokio::io::join(self, tokio::io::sink()))
    }
}

impl Link for Script {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        Ok(head.len() + body.len())
    }

    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        self.bytes[self.read..].chunks(self.piece).next().ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn consume(&mut self, count: usize) {
        self.read += count;
    }

    fn arm(&mut self, _: &mut Context<'_>, _: Interest) -> Poll<()> {
        Poll::Ready(())
    }

    fn disarm(&mut self) {}

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        ready(()).boxed()
    }
}

impl Stream for Join<Script, Sink> {
    fn into_link(self: Box<Self>, _: Side) -> Pending<Box<dyn Link>> {
        let (script, _) = (*self).into_inner();
        ready(Ok(Box::new(script) as _)).boxed_local()
    }
}

impl AsyncRead for Script {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        target: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let count = Link::read(&mut *self, target.initialize_unfilled());
        Poll::Ready(count.map(|count| target.advance(count)))
    }
}
