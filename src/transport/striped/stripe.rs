//! One connection of a striped link, and the headers that frame its chunks.

use std::future::poll_fn;
use std::io;
use std::task::Poll;

use crate::transport::{Interest, Link, read_peeked};

/// A chunk's number, its length, and a CRC of the two.
pub(super) type Header = [u32; 3];
const HEADER_BYTES: usize = size_of::<Header>();

/// The number of an empty chunk that is a connection's last. It tells a peer that has left from one
/// broken connection.
const END: u32 = 0;
/// The number of an empty chunk that is the first on a connection that was added later. It says that
/// this end is reading there.
const GREETING: u32 = 1;

pub(super) fn header(number: u32, len: u32) -> Header {
    [number, len, crc32fast::hash(bytemuck::bytes_of(&[number, len]))]
}

pub(super) struct Stripe {
    pub link: Box<dyn Link>,
    /// Of its next incoming chunk, as far as that has come.
    header: Header,
    header_len: usize,
    /// How much of our greeting has gone.
    greeted: usize,
    awaits_greeting: bool,
}

impl Stripe {
    /// One that both ends have from the start.
    pub fn original(link: Box<dyn Link>) -> Self {
        Self { link, header: [0; 3], header_len: 0, greeted: HEADER_BYTES, awaits_greeting: false }
    }

    /// One that the peer may never take up, as it may be leaving.
    pub fn added(link: Box<dyn Link>) -> Self {
        Self { greeted: 0, awaits_greeting: true, ..Self::original(link) }
    }

    /// Goes on with the greetings, and says whether they are over.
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
                // It has carried nothing, so nothing is lost.
                _ => (self.header, self.header_len) = (header(END, 0), HEADER_BYTES),
            }
        }
        self.greeted == HEADER_BYTES && !self.awaits_greeting
    }

    /// The number and length of its next chunk, once those have come. `lookahead` more bytes are
    /// worth fetching with them.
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

    /// `is_whole` says that no chunk was left half sent on it.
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
