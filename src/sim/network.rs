//! The settings of the simulated links, such as their latency and bandwidth.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{COORDINATOR, check_duration, check_node};

/// One direction of a link. Like TCP, it delivers bytes in order or not at all.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Link {
    pub(super) latency: Duration,
    pub(super) bits_per_second: u64,
    pub(super) jitter: Duration,
    pub(super) loss: f64,
    pub(super) short_io: bool,
    pub(super) buffer: usize,
}

impl Link {
    /// A flawless link with this one-way latency and this bandwidth.
    pub fn new(latency: Duration, bits_per_second: u64) -> Self {
        Self {
            latency,
            bits_per_second,
            jitter: Duration::ZERO,
            loss: 0.0,
            short_io: false,
            buffer: 4 << 20,
        }
    }

    /// Adds a random delay of up to this much.
    pub fn jitter(self, jitter: Duration) -> Self {
        Self { jitter, ..self }
    }

    /// The share of packets that are lost, from 0 to 0.5. A stream sees a loss as a delay. The
    /// delay is one round trip if more bytes follow the lost packet, and otherwise 200 ms longer.
    pub fn loss(self, loss: f64) -> Self {
        Self { loss, ..self }
    }

    /// Makes each read and write move only a random part of the bytes that it could move.
    pub fn short_io(self, short_io: bool) -> Self {
        Self { short_io, ..self }
    }

    /// The most bytes that a connection holds before its writer must wait. It must be at least 64,
    /// and the default is 4 MiB. Memory is allocated only as it is needed.
    pub fn buffer(self, buffer: usize) -> Self {
        Self { buffer, ..self }
    }

    pub(super) fn check(&self) -> Result<(), String> {
        check_duration(self.latency.max(self.jitter))?;
        match *self {
            Self { bits_per_second: 0, .. } => Err("bandwidth must be more than 0".to_owned()),
            Self { buffer: ..64, .. } => Err("buffer must be 64 bytes or more".to_owned()),
            Self { loss: 0.0..=0.5, .. } => Ok(()),
            Self { loss, .. } => Err(format!("loss must be from 0 to 0.5, not {loss}")),
        }
    }

    /// How long it takes to put `bytes` on the link.
    pub(super) fn time_for(&self, bytes: u64) -> Duration {
        Duration::from_nanos((bytes * 8_000_000_000).div_ceil(self.bits_per_second))
    }
}

/// The hosts and the links between them. The ranks of a host have fast links to each other, and
/// share one link to the outside. The coordinator has a host of its own.
#[derive(Clone, Debug)]
#[must_use]
pub struct Network {
    pub(super) outside: Link,
    pub(super) inside: Link,
    pub(super) ranks_per_host: usize,
    own_links: BTreeMap<(usize, usize), Link>,
}

impl Network {
    /// One rank on each host. Every host can send and receive at the bandwidth of `outside`.
    pub fn new(outside: Link) -> Self {
        let inside = Link::new(Duration::from_nanos(500), 80_000_000_000).buffer(512 << 10);
        Self { outside, inside, ranks_per_host: 1, own_links: BTreeMap::new() }
    }

    /// 25 µs and 10 Gbit/s.
    pub fn datacentre() -> Self {
        Self::new(Link::new(Duration::from_micros(25), 10_000_000_000))
    }

    /// 25 ms and 1 Gbit/s.
    pub fn wide_area() -> Self {
        Self::new(Link::new(Duration::from_millis(25), 1_000_000_000))
    }

    /// Puts this many consecutive ranks on each host.
    pub fn ranks_per_host(self, ranks_per_host: usize) -> Self {
        Self { ranks_per_host, ..self }
    }

    /// The link between any two ranks of a host. The default is 0.5 µs and 80 Gbit/s.
    pub fn inside(self, inside: Link) -> Self {
        Self { inside, ..self }
    }

    /// Gives one direction between two ranks a link of its own.
    pub fn link(mut self, from: usize, to: usize, link: Link) -> Self {
        self.own_links.insert((from, to), link);
        self
    }

    pub(super) fn host_of(&self, node: usize) -> usize {
        if node == COORDINATOR { node } else { node / self.ranks_per_host }
    }

    /// Returns the link between two processes, and whether it is the outside link that a host's
    /// ranks share.
    pub(super) fn between(&self, from: usize, to: usize) -> (Link, bool) {
        match self.own_links.get(&(from, to)) {
            Some(&link) => (link, false),
            None if self.host_of(from) == self.host_of(to) => (self.inside, false),
            None => (self.outside, true),
        }
    }

    pub(super) fn check(&self, world_size: usize) -> Result<(), String> {
        if self.ranks_per_host == 0 {
            return Err("ranks_per_host must be more than 0".to_owned());
        }
        for &(from, to) in self.own_links.keys() {
            check_node(from, world_size).and(check_node(to, world_size))?;
        }
        self.own_links.values().chain([&self.inside, &self.outside]).try_for_each(Link::check)
    }
}
