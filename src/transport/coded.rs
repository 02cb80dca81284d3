//! A link that passes its bytes through a codec, for checksums and for TLS.

use std::io;
use std::task::{Context, Poll};

use futures::future::BoxFuture;

use super::{Interest, Link, repeat_failure};

/// The most payload that is encoded at a time.
pub(super) const RECORD_BYTES: usize = 64 * 1024;

pub(super) trait Codec: Send + 'static {
    /// Appends the encoding of `head` and then `body` to `coded`.
    fn encode(&mut self, head: &[u8], body: &[u8], coded: &mut Vec<u8>) -> io::Result<()>;

    /// Takes all of `coded`, and appends to `plain` whatever is now known to be sound.
    fn decode(&mut self, coded: &[u8], plain: &mut Vec<u8>) -> io::Result<()>;
}

pub(super) struct CodedLink<C> {
    inner: Box<dyn Link>,
    codec: C,
    outgoing: Queue,
    /// How many of the caller's bytes are encoded in `outgoing`. They count as taken only once
    /// `outgoing` is empty, since nothing would send the rest if the caller went back to computing.
    pledged: usize,
    incoming: Queue,
    /// The error to report once the bytes in `incoming` have been read.
    failure: Option<io::Error>,
}

#[derive(Default)]
struct Queue {
    bytes: Vec<u8>,
    start: usize,
}

impl Queue {
    fn rest(&self) -> &[u8] {
        &self.bytes[self.start..]
    }

    fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    fn advance(&mut self, count: usize) {
        self.start += count;
        if self.start == self.bytes.len() {
            self.start = 0;
            self.bytes.clear();
        }
    }
}

impl<C: Codec> CodedLink<C> {
    pub fn wrap(inner: Box<dyn Link>, mut codec: C) -> Box<dyn Link> {
        let (outgoing, mut incoming) = <(Queue, Queue)>::default();
        // The handshake may have read ahead.
        let failure = codec.decode(&[], &mut incoming.bytes).err();
        Box::new(Self { inner, codec, outgoing, pledged: 0, incoming, failure })
    }

    fn wants_input(&self) -> bool {
        self.incoming.is_empty() && self.failure.is_none()
    }

    fn fill(&mut self) {
        while self.wants_input() {
            match self.inner.peek(2 * RECORD_BYTES) {
                Ok([]) => return,
                Ok(coded) => {
                    let count = coded.len();
                    self.failure = self.codec.decode(coded, &mut self.incoming.bytes).err();
                    self.inner.consume(count);
                }
                Err(error) => self.failure = Some(error),
            }
        }
    }
}

impl<C: Codec> Link for CodedLink<C> {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        if self.outgoing.is_empty() {
            let body = &body[..body.len().min(RECORD_BYTES)];
            self.codec.encode(head, body, &mut self.outgoing.bytes)?;
            self.pledged = head.len() + body.len();
        }
        while !self.outgoing.is_empty() {
            match self.inner.send(&[], self.outgoing.rest())? {
                0 => {
                    // Both ends may be stuck in sending a record, and unable to receive until it
                    // has gone. Reading ahead makes room for the other end's record.
                    self.fill();
                    return Ok(0);
                }
                count => self.outgoing.advance(count),
            }
        }
        Ok(self.pledged)
    }

    fn limit_backlog(&mut self, bytes: usize) {
        self.inner.limit_backlog(bytes);
    }

    fn has_room(&mut self) -> bool {
        // Unread input would keep waking a sender that waits for room, so we read it now.
        self.fill();
        self.inner.has_room()
    }

    fn is_lossy(&self) -> bool {
        self.inner.is_lossy()
    }

    fn peek(&mut self, _: usize) -> io::Result<&[u8]> {
        self.fill();
        if self.incoming.is_empty() {
            repeat_failure(&self.failure)?;
        }
        Ok(self.incoming.rest())
    }

    fn consume(&mut self, count: usize) {
        self.incoming.advance(count);
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        if interest.data && !self.wants_input() {
            return Poll::Ready(());
        }
        let reads_ahead = interest.room && self.wants_input();
        self.inner.arm(cx, Interest { data: interest.data || reads_ahead, ..interest })
    }

    fn disarm(&mut self) {
        self.inner.disarm();
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        self.inner.close()
    }
}
