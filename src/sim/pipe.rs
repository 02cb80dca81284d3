//! A *pipe* is one direction of a simulated connection.
//!
//! As in TCP, the opening and the closing of a pipe each count as a byte, so they travel like data and
//! keep their order. A *place* is a position in that sequence, and place 0 is the opening.

use std::collections::VecDeque;
use std::io;
use std::task::Waker;
use std::time::Duration;

use super::network::Link;

/// Linux's retransmission timeouts: the shortest, the first for opening a connection, and the
/// longest.
pub(super) const RETRANSMISSION_TIMEOUT: Duration = Duration::from_millis(200);
const OPENING_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_TIMEOUT: Duration = Duration::from_secs(120);

/// Pipes come in pairs, so the other direction is `id ^ 1`. The dialler writes to the pipe with the
/// even id.
pub(super) type PipeId = usize;

pub(super) struct Pipe {
    pub from: usize,
    pub to: usize,
    pub link: Link,
    pub is_shared: bool,
    /// Whether the pipe carries the data of calls, rather than control messages.
    pub is_link: bool,
    /// The port that the dialler has asked for.
    pub port: usize,
    /// The bytes that have been written and not yet read.
    pub bytes: VecDeque<u8>,
    pub written: u64,
    pub is_open: bool,
    pub is_shut: bool,
    /// How many places have left the sender, and how many have reached the receiver.
    pub transmitted: u64,
    pub delivered: u64,
    pub is_transmitting: bool,
    /// The pause after the last attempt to transmit, if a fault has dropped that attempt.
    pub backoff: Option<Duration>,
    pub last_arrival: Duration,
    /// Whether the reader has closed its socket.
    pub is_abandoned: bool,
    /// Whether the writer's process has been killed.
    pub is_dead: bool,
    pub failure: Option<io::ErrorKind>,
    pub reader: Option<Waker>,
    pub writer: Option<Waker>,
}

impl Pipe {
    pub fn new(from: usize, to: usize, port: usize, (link, is_shared): (Link, bool)) -> Self {
        Self {
            from,
            to,
            link,
            is_shared,
            is_link: false,
            port,
            bytes: VecDeque::new(),
            written: 0,
            is_open: false,
            is_shut: false,
            transmitted: 0,
            delivered: 0,
            is_transmitting: false,
            backoff: None,
            last_arrival: Duration::ZERO,
            is_abandoned: false,
            is_dead: false,
            failure: None,
            reader: None,
            writer: None,
        }
    }

    /// How many places there are to send.
    pub fn end(&self) -> u64 {
        if self.is_open { 1 + self.written + u64::from(self.is_shut) } else { 0 }
    }

    /// Notes that a fault has dropped a segment, and returns the time until TCP sends it again.
    pub fn back_off(&mut self) -> Duration {
        let first = match self.transmitted {
            0 => OPENING_TIMEOUT,
            _ => RETRANSMISSION_TIMEOUT + 2 * self.link.latency,
        };
        self.is_transmitting = true;
        *self.backoff.insert(self.backoff.map_or(first, |last| MAX_TIMEOUT.min(2 * last)))
    }

    /// How many bytes of data the first `places` hold. The opening and the closing are not data.
    pub fn bytes_within(&self, places: u64) -> u64 {
        places.saturating_sub(1).min(self.written)
    }

    /// The index in `bytes` of the byte that follows the first `places`.
    pub fn index_after(&self, places: u64) -> usize {
        self.bytes.len().saturating_sub((self.written - self.bytes_within(places)) as usize)
    }

    pub fn readable(&self) -> usize {
        self.index_after(self.delivered)
    }

    pub fn room(&self) -> usize {
        self.link.buffer - self.bytes.len()
    }

    pub fn has_ended(&self) -> bool {
        self.is_shut && self.is_open && self.delivered == self.end()
    }

    pub fn check(&self) -> io::Result<()> {
        self.failure.map_or(Ok(()), |kind| Err(kind.into()))
    }

    /// Moves bytes into `target`, which must be no longer than [`readable`](Self::readable).
    pub fn take(&mut self, target: &mut [u8]) {
        io::Read::read_exact(&mut self.bytes, target).expect("these bytes have arrived");
        if self.bytes.is_empty() {
            self.bytes = VecDeque::new();
        }
        self.writer.take().into_iter().for_each(Waker::wake);
    }

    /// Drops the bytes that have not left the sender, as happens when the sender's process dies.
    pub fn truncate(&mut self) {
        self.bytes.truncate(self.index_after(self.transmitted));
        self.written = self.bytes_within(self.transmitted);
    }

    pub fn fail(&mut self, kind: io::ErrorKind) {
        self.failure.get_or_insert(kind);
        self.bytes = VecDeque::new();
        self.wake();
    }

    pub fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }
}
