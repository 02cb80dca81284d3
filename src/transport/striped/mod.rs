//! A *striped* link, which spreads its bytes over several connections.
//!
//! On a long path, one TCP connection is held back by its window and slowed by every loss. So the bytes
//! are cut into numbered chunks, and each chunk goes to a connection that has room just then. A slow
//! connection thus gets few chunks. Chunks that arrive early wait in the kernel, so nothing is copied.
//!
//! Loss shows only once bytes flow, so a link can ask for more connections and take them up as it runs.

mod stripe;

use std::io;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};
use futures::future::{BoxFuture, join_all};

use super::{Interest, Link};
use stripe::{Stripe, header};

const CHUNK_BYTES: usize = 32 * 1024;
/// The size of a chunk on a link with only one connection, where short chunks would only cost
/// system calls.
const LONE_CHUNK_BYTES: usize = 256 * 1024;
/// After a chunk of at most this size, the next chunk takes the same connection. So a receiver of
/// small messages has to poll only one connection.
const SMALL_BYTES: usize = 4096;
/// A connection that has this much unsent takes no new chunk.
const BACKLOG_BYTES: usize = 2 * CHUNK_BYTES;
/// How many bytes are sent between two checks for packet loss.
const LOSS_CHECK_BYTES: usize = 256 * 1024;

/// The channels through which a striped link asks for more connections, and is given them.
pub(crate) struct Growth {
    /// Yields once if the link loses packets, and ends with the link.
    pub losses: UnboundedReceiver<()>,
    pub additions: UnboundedSender<Box<dyn Link>>,
}

/// How far one direction has come.
#[derive(Default)]
struct Position {
    /// The connection of the present chunk or, between chunks, of the last chunk.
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
    /// The part of the outgoing chunk's header that has not been sent yet.
    unsent_header: Vec<u8>,
    receiving: Position,
    additions: UnboundedReceiver<Box<dyn Link>>,
    losses: UnboundedSender<()>,
    /// The bytes sent since the last check for packet loss. It is `None` once loss has been
    /// reported.
    unchecked_bytes: Option<usize>,
}

/// Makes one link out of `links`. The first of them must be the same connection at both ends.
pub(crate) fn striped(links: Vec<Box<dyn Link>>) -> (Box<dyn Link>, Growth) {
    let ((report, losses), (additions, added)) = (unbounded(), unbounded());
    let mut link = StripedLink {
        stripes: links.into_iter().map(Stripe::original).collect(),
        sending: Position::default(),
        unsent_header: Vec::new(),
        receiving: Position::default(),
        additions: added,
        losses: report,
        unchecked_bytes: Some(0),
    };
    if link.stripes.len() > 1 {
        link.limit_backlog(BACKLOG_BYTES);
    }
    (Box::new(link), Growth { losses, additions })
}

impl StripedLink {
    fn take_up_additions(&mut self) {
        while let Ok(link) = self.additions.try_recv() {
            self.stripes.push(Stripe::added(link));
            self.limit_backlog(BACKLOG_BYTES);
        }
    }

    fn check_loss(&mut self, sent: usize) {
        let Some(unchecked) = &mut self.unchecked_bytes else { return };
        *unchecked += sent;
        if *unchecked >= LOSS_CHECK_BYTES {
            *unchecked = 0;
            if self.stripes[0].link.is_lossy() {
                self.unchecked_bytes = None;
                let _ = self.losses.unbounded_send(());
            }
        }
    }

    /// Begins a chunk for the first of `len` bytes, unless a chunk is under way. Returns whether
    /// there is now a chunk to send.
    fn begin_sending(&mut self, len: usize) -> bool {
        if self.sending.left > 0 || len == 0 {
            return len > 0;
        }
        self.take_up_additions();
        let count = self.stripes.len();
        let is_bound = !self.sending.may_switch || count == 1;
        let is_ready = |stripe: &mut Stripe| is_bound || stripe.greet() && stripe.link.has_room();
        let Some(stripe) =
            self.sending.candidates(count).find(|&it| is_ready(&mut self.stripes[it]))
        else {
            return false;
        };
        let most = if count == 1 { LONE_CHUNK_BYTES } else { CHUNK_BYTES };
        // A short remainder joins this chunk. As a chunk of its own, it would pass for a small
        // message.
        let len = if len <= most + SMALL_BYTES { len } else { most };
        self.unsent_header.extend(bytemuck::bytes_of(&header(self.sending.chunks, len as u32)));
        self.sending.begin(stripe, len);
        self.check_loss(len);
        true
    }

    /// Looks for the connection that has the next bytes, and returns whether it has been found.
    fn locate(&mut self, wanted: usize) -> io::Result<bool> {
        self.take_up_additions();
        let (mut failure, mut may_come) = (None, false);
        for index in self.receiving.candidates(self.stripes.len()) {
            if self.receiving.left > 0 {
                break;
            }
            let stripe = &mut self.stripes[index];
            match stripe.next_chunk(wanted) {
                Ok(Some((number, len @ 1..))) if number == self.receiving.chunks => {
                    stripe.begin_chunk();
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

    fn limit_backlog(&mut self, bytes: usize) {
        self.stripes.iter_mut().for_each(|stripe| stripe.link.limit_backlog(bytes));
    }

    fn peek(&mut self, wanted: usize) -> io::Result<&[u8]> {
        if !self.locate(wanted)? {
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
        if !self.locate(0)? {
            return Ok(0);
        }
        let Position { stripe, left, .. } = self.receiving;
        let len = target.len().min(left);
        let count = self.stripes[stripe].link.read(&mut target[..len])?;
        self.receiving.left -= count;
        Ok(count)
    }

    fn arm(&mut self, cx: &mut Context<'_>, interest: Interest) -> Poll<()> {
        // The next chunk's header may already have been read, while we looked for an earlier chunk.
        if interest.data && self.locate(0).is_err() {
            return Poll::Ready(());
        }
        let mut interests = vec![Interest::default(); self.stripes.len()];
        for index in self.receiving.candidates(interests.len()).filter(|_| interest.data) {
            interests[index].data = self.stripes[index].awaits_header();
        }
        for index in self.sending.candidates(interests.len()) {
            interests[index].room = interest.room && self.stripes[index].greet();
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
