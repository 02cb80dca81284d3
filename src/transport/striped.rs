//! One link over several connections.
//!
//! On a long path, one TCP connection is held back by its window and slowed by every loss. So the bytes
//! are cut into numbered chunks, and each goes to a connection that has room just then. A slow
//! connection thus gets few. Chunks that come early wait in the kernel, so nothing is copied.

use std::future::poll_fn;
use std::io;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use super::{Interest, Link};

const CHUNK_BYTES: usize = 32 * 1024;
/// After a chunk of at most this size, the next takes the same connection. So a receiver of small
/// messages looks at only one.
const SMALL_BYTES: usize = 4096;
/// A connection that has this much unsent takes no new chunk.
const BACKLOG_BYTES: usize = 2 * CHUNK_BYTES;

/// A chunk's number, its length, and a CRC of the two. An empty chunk is a connection's last, which
/// tells a peer that has left from one broken connection.
type Header = [u32; 3];
const HEADER_BYTES: usize = size_of::<Header>();

fn header(number: u32, len: u32) -> Header {
    [number, len, crc32fast::hash(bytemuck::bytes_of(&[number, len]))]
}

struct Stripe {
    link: Box<dyn Link>,
    /// Of its next incoming chunk, as far as that has come.
    header: Header,
    header_len: usize,
}

impl Stripe {
    /// The number and length of its next chunk, once those have come.
    fn next_chunk(&mut self) -> io::Result<Option<(u32, usize)>> {
        if self.header_len < HEADER_BYTES {
            let missing = &mut bytemuck::bytes_of_mut(&mut self.header)[self.header_len..];
            self.header_len += self.link.read(missing)?;
        }
        let [number, len, _] = self.header;
        match self.header_len {
            HEADER_BYTES if self.header == header(number, len) => Ok(Some((number, len as usize))),
            HEADER_BYTES => Err(io::Error::other("a chunk's header failed its checksum")),
            _ => Ok(None),
        }
    }

    /// `is_whole` says that no chunk was left half sent on it.
    async fn close(mut self, is_whole: bool) {
        let last = header(0, 0);
        let mut rest = if is_whole { bytemuck::bytes_of(&last) } else { &[] };
        while !rest.is_empty() {
            match self.link.send(rest, &[]) {
                Ok(0) => self.await_room().await,
                Ok(count) => rest = &rest[count..],
                Err(_) => break,
            }
        }
        self.link.close().await;
    }

    /// It may end early, as a link may wake for no reason.
    async fn await_room(&mut self) {
        let mut is_armed = false;
        poll_fn(|cx| match std::mem::replace(&mut is_armed, true) {
            false => self.link.arm(cx, Interest { data: false, room: true }),
            true => Poll::Ready(()),
        })
        .await;
        self.link.disarm();
    }
}

/// How far one direction has come.
#[derive(Default)]
struct Position {
    /// The connection of the present chunk, or else of the last.
    stripe: usize,
    /// How many chunks have begun.
    chunks: u32,
    /// The present chunk's bytes that are still to move.
    left: usize,
    /// The next chunk may take another connection.
    may_switch: bool,
}

impl Position {
    fn begin(&mut self, stripe: usize, len: usize) {
        let chunks = self.chunks.wrapping_add(1);
        *self = Self { stripe, chunks, left: len, may_switch: len > SMALL_BYTES };
    }

    /// The connections that the next bytes may take, in the order to try them.
    fn candidates(&self, count: usize) -> impl Iterator<Item = usize> + use<> {
        let (stripe, is_free) = (self.stripe, self.left == 0 && self.may_switch);
        (if is_free { 1..=count } else { 0..=0 }).map(move |offset| (stripe + offset) % count)
    }
}

struct StripedLink {
    stripes: Vec<Stripe>,
    sending: Position,
    /// What has not gone of the outgoing chunk's header.
    unsent_header: Vec<u8>,
    receiving: Position,
}

/// Both ends must have the same connection first.
pub(crate) fn striped(mut links: Vec<Box<dyn Link>>) -> Box<dyn Link> {
    if links.len() == 1 {
        return links.remove(0);
    }
    links.iter_mut().for_each(|link| link.limit_backlog(BACKLOG_BYTES));
    let stripe = |link| Stripe { link, header: [0; 3], header_len: 0 };
    let (sending, unsent_header, receiving) = Default::default();
    let stripes = links.into_iter().map(stripe).collect();
    Box::new(StripedLink { stripes, sending, unsent_header, receiving })
}

impl StripedLink {
    /// Whether a chunk is under way, or could be begun for the first of `len` bytes.
    fn begin_sending(&mut self, len: usize) -> bool {
        if self.sending.left > 0 || len == 0 {
            return len > 0;
        }
        let (mut candidates, is_bound) =
            (self.sending.candidates(self.stripes.len()), !self.sending.may_switch);
        let Some(stripe) = candidates.find(|&it| is_bound || self.stripes[it].link.has_room())
        else {
            return false;
        };
        // The end of a large frame must not pass for a small message.
        let len = if len <= CHUNK_BYTES + SMALL_BYTES { len } else { CHUNK_BYTES };
        self.unsent_header.extend(bytemuck::bytes_of(&header(self.sending.chunks, len as u32)));
        self.sending.begin(stripe, len);
        true
    }

    /// Whether it is known yet which connection has the next bytes.
    fn locate(&mut self) -> io::Result<bool> {
        let (mut failure, mut may_come) = (None, false);
        for index in self.receiving.candidates(self.stripes.len()) {
            if self.receiving.left > 0 {
                break;
            }
            let stripe = &mut self.stripes[index];
            match stripe.next_chunk() {
                Ok(Some((number, len @ 1..))) if number == self.receiving.chunks => {
                    stripe.header_len = 0;
                    self.receiving.begin(index, len);
                }
                Ok(chunk) => may_come |= chunk.is_none(),
                Err(error) => failure = Some(error),
            }
        }
        match failure {
            _ if self.receiving.left > 0 => Ok(true),
            None if may_come => Ok(false),
            _ => Err(failure.unwrap_or_else(super::closed_by_peer)),
        }
    }
}

impl Link for StripedLink {
    fn send(&mut self, head: &[u8], body: &[u8]) -> io::Result<usize> {
        if !self.begin_sending(head.len() + body.len()) {
            return Ok(0);
        }
        let Self { stripes, sending, unsent_header, .. } = self;
        let (header_len, head) = (unsent_header.len(), &head[..head.len().min(sending.left)]);
        let body = &body[..body.len().min(sending.left - head.len())];
        unsent_header.extend(head);
        let taken = stripes[sending.stripe].link.send(unsent_header, body);
        unsent_header.truncate(header_len);
        let taken = taken?;
        unsent_header.drain(..taken.min(header_len));
        sending.left -= taken.saturating_sub(header_len);
        Ok(taken.saturating_sub(header_len))
    }

    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if !self.locate()? {
            return Ok(&[]);
        }
        let Position { stripe, left, .. } = self.receiving;
        let arrived = self.stripes[stripe].link.peek(wanted.min(left))?;
        Ok(&arrived[..arrived.len().min(left)])
    }

    fn consume(&mut self, count: usize) {
        self.receiving.left -= count;
        self.stripes[self.receiving.stripe].link.consume(count);
    }

    fn read(&mut self, target: &mut [u8]) -> io::Result<usize> {
        if !self.locate()? {
            return Ok(0);
        }
        let Position { stripe, left, .. } = self.receiving;
        let len = target.len().min(left);
        let count = self.stripes[stripe].link.read(&mut target[..len])?;
        self.receiving.left -= count;
        Ok(count)
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        // The next chunk's header may have been read while we looked for the one before.
        if interest.data && self.locate().is_err() {
            return Poll::Ready(());
        }
        let mut interests = vec![Interest::default(); self.stripes.len()];
        for index in self.receiving.candidates(interests.len()).filter(|_| interest.data) {
            interests[index].data = self.stripes[index].header_len < HEADER_BYTES;
        }
        for index in self.sending.candidates(interests.len()) {
            interests[index].room = interest.room;
        }
        let mut armed = self.stripes.iter_mut().zip(interests).filter(|(_, it)| it.data || it.room);
        if armed.any(|(stripe, interest)| stripe.link.arm(cx, interest).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    fn disarm(&mut self) {
        self.stripes.iter_mut().for_each(|stripe| stripe.link.disarm());
    }

    fn close(self: Box<Self>) -> BoxFuture<'static, ()> {
        let half_sent = (self.sending.left > 0).then_some(self.sending.stripe);
        let stripes = self.stripes.into_iter().enumerate();
        join_all(stripes.map(|(index, it)| it.close(half_sent != Some(index)))).map(drop).boxed()
    }
}
