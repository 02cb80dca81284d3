//! One connection of a striped link, and the headers that frame its chunks.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use crate::transport::{Interest, Link, read_peeked};

/// A chunk's number, its length, and a CRC of the two.
pub(super) type Header = [u32; 3];
const HEADER_BYTES: usize = size_of::<Header>();

/// The number of the empty chunk that ends a connection. It lets the receiver tell a peer that has
/// left from a single broken connection.
const END: u32 = 0;
/// The number of the empty chunk that starts a connection that was added later. It says that its
/// sender now reads from that connection.
const GREETING: u32 = 1;

pub(super) fn header(number: u32, len: u32) -> Header {
    [number, len, crc32fast::hash(bytemuck::bytes_of(&[number, len]))]
}

pub(super) struct Stripe {
    pub link: Box<dyn Link>,
    /// The header of the next incoming chunk, of which `header_len` bytes have arrived.
    header: Header,
    header_len: usize,
    /// How many bytes of our greeting have been sent.
    greeted: usize,
    awaits_greeting: bool,
}

impl Stripe {
    /// A connection that both ends have from the start.
    pub fn original(link: Box<dyn Link>) -> Self {
        Self { link, header: [0; 3], header_len: 0, greeted: HEADER_BYTES, awaits_greeting: false }
    }

    /// A connection that was added later. The peer may never start to read it, since the peer may
    /// be leaving.
    pub fn added(link: Box<dyn Link>) -> Self {
        Self { greeted: 0, awaits_greeting: true, ..Self::original(link) }
    }

    /// Sends more of our greeting and looks for the peer's. Returns whether both greetings are
    /// complete.
    pub fn greet(&mut self) -> bool {
        if self.greeted < HEADER_BYTES {
            let greeting = header(GREETING, 0);
            let rest = &bytemuck::bytes_of(&greeting)[self.greeted..];
            self.greeted += self.link.send(rest, &[]).unwrap_or(0);
        }
        if self.awaits_greeting {
            match self.read_header(0) {
                Ok(None) => {}
                Ok(Some((GREETING, 0))) => (self.awaits_greeting, self.header_len) = (false, 0),
                // The connection has failed before it carried any data, so nothing is lost if we
                // treat it as ended.
                _ => (self.header, self.header_len) = (header(END, 0), HEADER_BYTES),
            }
        }
        self.greeted == HEADER_BYTES && !self.awaits_greeting
    }

    /// The number and length of the next chunk, once its header has arrived. `lookahead` more bytes
    /// are worth fetching together with the header.
    pub fn next_chunk(&mut self, lookahead: usize) -> io::Result<Option<(u32, usize)>> {
        if self.awaits_greeting {
            self.greet();
        }
        if self.awaits_greeting && self.awaits_header() {
            return Ok(None);
        }
        self.read_header(lookahead)
    }

    pub fn awaits_header(&self) -> bool {
        self.header_len < HEADER_BYTES
    }

    pub fn begin_chunk(&mut self) {
        self.header_len = 0;
    }

    fn read_header(&mut self, lookahead: usize) -> io::Result<Option<(u32, usize)>> {
        if self.awaits_header() {
            let missing = &mut bytemuck::bytes_of_mut(&mut self.header)[self.header_len..];
            self.header_len += read_peeked(&mut *self.link, missing, lookahead)?;
        }
        let [number, len, _] = self.header;
        match self.header_len {
            HEADER_BYTES if self.header == header(number, len) => Ok(Some((number, len as usize))),
            HEADER_BYTES => Err(io::Error::other("a chunk's header failed its checksum")),
            _ => Ok(None),
        }
    }

    /// Ends the connection. `is_whole` says that no chunk was left half sent on it, so that the
    /// `END` chunk can follow.
    pub async fn close(mut self, is_whole: bool) {
        let last = header(END, 0);
        let is_whole = is_whole && self.greeted == HEADER_BYTES;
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

    /// Waits until the link has room. The wait may end early, since a link may wake for no reason.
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
