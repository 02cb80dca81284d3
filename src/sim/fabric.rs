//! The simulated network. It moves bytes from pipe to pipe, a segment at a time.
//!
//! A segment queues at the sender's link, travels for the latency, and then queues at the receiver's
//! link. Each pipe has at most one segment in the queue, so connections share a link fairly.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::Waker;
use std::time::Duration;

use super::agenda::{Agenda, Happening, Hop};
use super::network::Network;
use super::pipe::{Pipe, PipeId, RETRANSMISSION_TIMEOUT};
use super::script::Script;

const PACKET_BYTES: u64 = 1500;
const MAX_SEGMENT_BYTES: u64 = 64 * 1024;

/// A link, or one side of a host's shared link. It carries one segment at a time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Channel {
    Pair(usize, usize),
    OutOf(usize),
    Into(usize),
}

#[derive(Default)]
pub(super) struct Port {
    /// The listener's end of each connection that waits to be accepted.
    pub backlog: VecDeque<PipeId>,
    pub acceptor: Option<Waker>,
}

pub(super) struct Fabric {
    pub agenda: Agenda,
    pub script: Script,
    pub network: Network,
    pub pipes: Vec<Pipe>,
    /// The listeners, by node and port number.
    pub ports: BTreeMap<(usize, usize), Port>,
    /// The bytes sent, by sender and receiver.
    pub traffic: BTreeMap<(usize, usize), u64>,
    /// When bytes last passed between two ranks.
    pub last_payload: Duration,
    busy_until: BTreeMap<Channel, Duration>,
}

impl Fabric {
    pub fn new(agenda: Agenda, script: Script, network: Network) -> Self {
        let (pipes, ports, traffic, last_payload, busy_until) = Default::default();
        Self { agenda, script, network, pipes, ports, traffic, last_payload, busy_until }
    }

    /// Starts to connect, and returns the dialler's pipe.
    pub fn dial(&mut self, from: usize, (to, port): (usize, usize)) -> PipeId {
        let id = self.pipes.len();
        let pipe = |(from, to)| Pipe::new(from, to, port, self.network.between(from, to));
        self.pipes.extend([(from, to), (to, from)].map(pipe));
        self.pipes[id].is_open = true;
        self.agenda.recorder.dialled(self.agenda.now, [from, to]);
        self.transmit(id);
        id
    }

    /// How much of `len` bytes one read or write moves.
    pub fn portion(&mut self, id: PipeId, len: usize) -> usize {
        let rng = &mut self.agenda.rng;
        match self.pipes[id].link.short_io && len > 1 {
            true => [rng.usize(1..=len.min(9)), rng.usize(1..=len), len][rng.usize(..3)],
            false => len,
        }
    }

    pub fn write(&mut self, id: PipeId, head: &[u8], body: &[u8]) -> io::Result<usize> {
        self.pipes[id].check()?;
        if self.pipes[id].is_shut || self.pipes[id].is_dead {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // A call starts on its caller's task, and must not get its first bytes out ahead of its own fault.
        if self.pipes[id].is_link && self.script.is_about_to_strike() {
            return Ok(0);
        }
        let count = self.portion(id, self.pipes[id].room().min(head.len() + body.len()));
        let head = &head[..count.min(head.len())];
        let (parts, Pipe { from, to, is_link, .. }) =
            ([head, &body[..count - head.len()]], &self.pipes[id]);
        self.agenda.recorder.sent(self.agenda.now, [*from, *to], *is_link, parts);
        for part in parts {
            self.pipes[id].bytes.extend(part);
            self.agenda.note(crc32fast::hash(part).into());
        }
        self.pipes[id].written += count as u64;
        self.transmit(id);
        Ok(count)
    }

    pub fn shut(&mut self, id: PipeId) {
        self.pipes[id].is_shut = true;
        self.transmit(id);
    }

    /// Closes the socket that writes to this pipe. What it has written is still sent.
    pub fn close(&mut self, id: PipeId) {
        self.pipes[id ^ 1].is_abandoned = true;
        if self.pipes[id ^ 1].readable() > 0 {
            self.pipes[id ^ 1].fail(io::ErrorKind::BrokenPipe);
        }
        self.shut(id);
    }

    pub fn close_port(&mut self, port: (usize, usize)) {
        for id in self.ports.remove(&port).unwrap_or_default().backlog {
            self.close(id);
        }
    }

    /// Drops the bytes that a process had not sent, and lets it write no more. Returns the pipes of its open
    /// sockets, which close when they are dropped.
    pub fn crash(&mut self, node: usize) -> Vec<PipeId> {
        let pipes = self.pipes.iter_mut().enumerate();
        let kill = |(id, pipe): (PipeId, &mut Pipe)| {
            pipe.truncate();
            // A pipe that is not open yet belongs to a connection that a later process may accept.
            pipe.is_dead = pipe.is_open;
            pipe.is_dead.then_some(id)
        };
        pipes.filter(|(_, pipe)| pipe.from == node && !pipe.is_shut).filter_map(kill).collect()
    }

    /// Closes the sockets that a dead process has leaked, as the kernel does.
    pub fn close_leaked(&mut self, pipes: Vec<PipeId>) {
        for id in pipes {
            if !self.pipes[id].is_shut {
                self.close(id);
            }
        }
    }

    pub fn reset(&mut self, one: usize, other: usize) {
        for pipe in &mut self.pipes {
            if [(one, other), (other, one)].contains(&(pipe.from, pipe.to)) {
                pipe.fail(io::ErrorKind::ConnectionReset);
            }
        }
    }

    pub fn handle(&mut self, hop: Hop) {
        match hop {
            Hop::Sent(id) => {
                self.pipes[id].is_transmitting = false;
                self.transmit(id);
            }
            Hop::Arrives { id, upto, takes } => {
                let Pipe { to, is_shared, .. } = self.pipes[id];
                let start = match is_shared {
                    true => self.take_turn(Channel::Into(self.network.host_of(to)), takes),
                    false => self.agenda.now,
                };
                self.agenda.schedule(start + takes, Happening::Hop(Hop::Delivered { id, upto }));
            }
            Hop::Delivered { id, upto } => self.deliver(id, upto),
        }
    }

    /// Books a channel for a segment that `takes` this long, and returns when the segment's turn
    /// starts.
    fn take_turn(&mut self, channel: Channel, takes: Duration) -> Duration {
        let busy_until = self.busy_until.entry(channel).or_default();
        let start = self.agenda.now.max(*busy_until);
        *busy_until = start + takes;
        start
    }

    /// Breaks a connection if it has something to send through a fault that rejects it.
    fn reject(&mut self, id: PipeId) {
        let Pipe { from, to, transmitted, .. } = self.pipes[id];
        if transmitted < self.pipes[id].end()
            && let Some(kind) = self.script.rejection(from, to, self.pipes[id | 1].delivered > 0)
        {
            [id, id ^ 1].into_iter().for_each(|id| self.pipes[id].fail(kind));
        }
    }

    fn transmit(&mut self, id: PipeId) {
        self.reject(id);
        let pipe = &mut self.pipes[id];
        let Pipe { from, to, link, transmitted, .. } = *pipe;
        let is_idle = !pipe.is_transmitting && pipe.failure.is_none();
        if !is_idle || transmitted >= pipe.end() {
            return;
        }
        if self.script.blocks(from, to) {
            let retry = self.agenda.now + pipe.back_off();
            return self.agenda.schedule(retry, Happening::Hop(Hop::Sent(id)));
        }
        pipe.backoff = None;
        // A segment takes about a millisecond to send, so that a heartbeat never waits long behind
        // bulk data.
        let segment = (link.bits_per_second / 8000).clamp(PACKET_BYTES, MAX_SEGMENT_BYTES);
        let upto =
            pipe.end().min(transmitted + segment.min(self.script.bytes_to_next_cue(from, to)));
        let bytes = pipe.bytes_within(upto) - pipe.bytes_within(transmitted);
        if bytes > 0 && self.script.take_corruption(from, to) {
            let index = pipe.index_after(transmitted) + self.agenda.rng.usize(..bytes as usize);
            pipe.bytes[index] ^= 1 << self.agenda.rng.u8(..8);
        }
        (pipe.transmitted, pipe.is_transmitting) = (upto, true);
        *self.traffic.entry((from, to)).or_default() += bytes;

        let channel = if pipe.is_shared {
            Channel::OutOf(self.network.host_of(from))
        } else {
            Channel::Pair(from, to)
        };
        let takes = link.time_for(bytes);
        let start = self.take_turn(channel, takes);
        self.script.count_bytes(from, to, bytes, start + takes, &mut self.agenda);
        self.agenda.schedule(start + takes, Happening::Hop(Hop::Sent(id)));
        let arrival = self.pipes[id].last_arrival.max(start + self.flight_time(id, bytes));
        self.pipes[id].last_arrival = arrival;
        self.agenda.schedule(arrival, Happening::Hop(Hop::Arrives { id, upto, takes }));
    }

    fn flight_time(&mut self, id: PipeId, bytes: u64) -> Duration {
        let (pipe, agenda) = (&self.pipes[id], &mut self.agenda);
        let (link, round_trip) = (pipe.link, pipe.link.latency + self.pipes[id ^ 1].link.latency);
        let mut time = link.latency + agenda.up_to(link.jitter);
        if link.loss > 0.0 && (0..=bytes / PACKET_BYTES).any(|_| agenda.rng.f64() < link.loss) {
            // TCP detects a loss within a round trip if later packets follow. If none follow, or if
            // the packet is lost a second time, TCP must wait for a timeout.
            let is_last = pipe.transmitted == pipe.end();
            let timeouts = u32::from(is_last) + 2 * u32::from(agenda.rng.f64() < link.loss);
            time += round_trip + timeouts * RETRANSMISSION_TIMEOUT;
        }
        time
    }

    fn deliver(&mut self, id: PipeId, upto: u64) {
        let pipe = &mut self.pipes[id];
        let is_first = pipe.delivered == 0;
        pipe.delivered = pipe.delivered.max(upto);
        pipe.wake();
        if pipe.is_link {
            self.last_payload = self.agenda.now;
        }
        if pipe.is_abandoned && pipe.readable() > 0 {
            pipe.fail(io::ErrorKind::BrokenPipe);
        }
        if is_first && id.is_multiple_of(2) && pipe.failure.is_none() {
            self.answer(id ^ 1);
        }
    }

    /// Accepts or refuses a connection, as the listener's kernel does.
    fn answer(&mut self, id: PipeId) {
        let pipe = &mut self.pipes[id];
        let Some(port) = self.ports.get_mut(&(pipe.from, pipe.port)) else {
            return pipe.fail(io::ErrorKind::ConnectionRefused);
        };
        port.backlog.push_back(id);
        port.acceptor.take().into_iter().for_each(Waker::wake);
        pipe.is_open = true;
        self.transmit(id);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::Link;

    #[test]
    fn a_short_write_takes_some_of_the_room_and_never_none() {
        let link = Link::new(Duration::ZERO, 1000).short_io(true).buffer(10_000);
        let mut agenda = Agenda::new(0);
        let script = Script::new(&[], &mut agenda);
        let mut fabric = Fabric::new(agenda, script, Network::new(link));
        let id = fabric.dial(0, (1, 1));
        let write = || fabric.write(id, &[0; 48], &[0; 52]).ok().filter(|&count| count > 0);
        let counts: Vec<usize> = std::iter::from_fn(write).collect();
        assert!(counts.contains(&1) && counts.contains(&100));
        assert_eq!(counts.iter().sum::<usize>(), 10_000);
    }
}
