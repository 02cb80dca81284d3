//! Carries out the transfers that a group's machines have started, in order on each link.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::{Context, Poll};

use super::members::Members;
use super::outbox::{EngineEvent, Outbox, Waiter};
use super::payload::{Payload, receive_frame, send_frame};
use super::wire::{Reduction, Wire};
use crate::algorithms::{Direction, Fanout, Landing, Machine, Span, StepDone, Ticket, Transfer};
use crate::call::Site;
use crate::protocol::frame::Stamp;
use crate::protocol::handshake::TrafficClass;
use crate::transport::{Common, Interest, Link, Multicast};

/// A call that has started.
pub(super) struct Running {
    pub payload: Payload,
    pub machine: Box<Machine>,
    pub synchronises: bool,
    pub site: Site,
    pub waiter: Waiter,
    pub span: tracing::Span,
}

pub(super) struct Transfers {
    members: Members,
    peers: Vec<Peer>,
    /// Where each member that we have dealt with is in `peers`.
    indices: BTreeMap<usize, usize>,
    /// The indices of the peers that have transfers.
    busy: Vec<usize>,
    multicasts: Multicasts,
}

#[derive(Default)]
struct Multicasts {
    begun: u64,
    common: Common,
}

impl Multicasts {
    /// The number of a transfer's multicast. Transfers must come in the order of their steps.
    #[inline]
    fn number(&mut self, fanout: Fanout) -> Option<u64> {
        self.begun += u64::from(fanout == Fanout::First);
        (fanout != Fanout::Single).then_some(self.begun)
    }

    #[inline]
    fn of(&mut self, number: Option<u64>) -> Option<Multicast<'_>> {
        number.map(|number| Multicast { number, common: &mut self.common })
    }
}

#[derive(Default)]
struct Peer {
    rank: usize,
    wire: Option<Wire>,
    is_dialled: bool,
    is_busy: bool,
    sends: Queue,
    receives: Queue,
}

/// The transfers in one direction. A fault breaks only its own direction, so that we can still read what
/// a departed peer has sent.
#[derive(Default)]
struct Queue {
    frames: VecDeque<Frame>,
    is_broken: bool,
}

#[derive(Clone, Copy)]
struct Frame {
    call: u64,
    ticket: Ticket,
    span: Span,
    landing: Landing,
    multicast: Option<u64>,
}

impl Queue {
    #[inline]
    fn next(&self) -> Option<Frame> {
        self.frames.front().copied().filter(|_| !self.is_broken)
    }

    #[cold]
    fn break_off(
        &mut self,
        members: &Members,
        peer: usize,
        call: Option<u64>,
        error: io::Error,
        out: &mut Outbox,
    ) {
        self.is_broken = true;
        out.suspect(members, peer, call, error.to_string());
    }
}

impl Transfers {
    pub fn new(members: Members) -> Self {
        let (peers, indices, busy, multicasts) = Default::default();
        Self { members, peers, indices, busy, multicasts }
    }

    #[inline]
    fn index_of(&mut self, rank: usize) -> usize {
        // Most ranks have few peers, and a scan beats the tree.
        if let Some(index) = self.peers.iter().take(4).position(|peer| peer.rank == rank) {
            return index;
        }
        *self.indices.entry(rank).or_insert_with(|| {
            self.peers.push(Peer { rank, ..Peer::default() });
            self.peers.len() - 1
        })
    }

    #[inline]
    pub fn start(&mut self, call: u64, ticket: Ticket, transfer: Transfer, out: &mut Outbox) {
        let index = self.index_of(transfer.peer);
        let peer = &mut self.peers[index];
        let multicast = self.multicasts.number(transfer.fanout);
        let frame = |landing| Frame { call, ticket, span: transfer.span, landing, multicast };
        match transfer.direction {
            Direction::Receive(landing) => peer.receives.frames.push_back(frame(landing)),
            Direction::Send => {
                peer.sends.frames.push_back(frame(Landing::Copy));
                // Only senders dial, so nobody dials a rank that has sent its part and left.
                if peer.wire.is_none() && !std::mem::replace(&mut peer.is_dialled, true) {
                    let peer = self.members.world_ranks.at(peer.rank);
                    out.emit(EngineEvent::Dial { class: TrafficClass::Collectives, peer });
                }
            }
        }
        if !std::mem::replace(&mut peer.is_busy, true) {
            self.busy.push(index);
        }
    }

    /// Sends one frame for the short path, and says whether it is complete. An incomplete transfer can be
    /// [started](Self::start) in the usual way, and goes on from where it is.
    ///
    /// It does not wait for room in a full link, because the peer may itself be waiting to send to us.
    #[inline(always)]
    pub fn send_now(
        &mut self,
        transfer: &Transfer,
        stamp: &Stamp,
        payload: &[u8],
        out: &mut Outbox,
    ) -> bool {
        let index = self.index_of(transfer.peer);
        let Peer { wire: Some(wire), sends, .. } = &mut self.peers[index] else { return false };
        let multicast = self.multicasts.number(transfer.fanout);
        while !sends.is_broken {
            let next = &payload[wire.payload_sent()..];
            match send_frame(wire, stamp, payload.len(), next, self.multicasts.of(multicast)) {
                Ok((moved, is_done)) if is_done || moved == 0 => return is_done,
                Ok(_) => {}
                Err(error) => {
                    sends.break_off(&self.members, transfer.peer, Some(stamp.call), error, out)
                }
            }
        }
        false
    }

    /// As [`send_now`](Self::send_now), for a receive. It tells `goes_on` the bytes that each attempt has moved.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        rank: usize,
        stamp: &Stamp,
        (target, reduction): (&mut [u8], Option<Reduction>),
        goes_on: &mut impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> bool {
        let (index, len) = (self.index_of(rank), target.len());
        let Peer { wire: Some(wire), receives, .. } = &mut self.peers[index] else { return false };
        while !receives.is_broken {
            let next = &mut target[wire.landed()..];
            match receive_frame(wire, stamp, len, next, reduction) {
                Ok((moved, is_done)) => {
                    if !goes_on(moved) || is_done {
                        return is_done;
                    }
                }
                Err(error) => receives.break_off(&self.members, rank, Some(stamp.call), error, out),
            }
        }
        false
    }

    /// Gives each busy link a turn in each direction, and tells the machines what is done. Returns
    /// the bytes moved.
    #[inline]
    pub fn pump(&mut self, calls: &mut VecDeque<Running>, out: &mut Outbox) -> usize {
        let mut moved = 0;
        self.busy.retain(|&index| {
            let peer = &mut self.peers[index];
            let mut break_off = |queue: &mut Queue, rank, error: io::Error| {
                let call = queue.frames.front().map(|frame| frame.call);
                queue.break_off(&self.members, rank, call, error, out);
            };
            if let Err(error) = peer.send(calls, &mut self.multicasts, &mut moved) {
                break_off(&mut peer.sends, peer.rank, error);
            }
            if let Err(error) = peer.receive(calls, &mut moved) {
                break_off(&mut peer.receives, peer.rank, error);
            }
            peer.is_busy = !(peer.sends.frames.is_empty() && peer.receives.frames.is_empty());
            peer.is_busy
        });
        moved
    }

    pub fn connect(&mut self, rank: usize, wire: Result<Wire, String>, out: &mut Outbox) {
        let index = self.index_of(rank);
        let peer = &mut self.peers[index];
        match wire {
            Ok(wire) => peer.wire = Some(wire),
            Err(reason) => {
                let first_calls =
                    [&peer.sends, &peer.receives].map(|queue| queue.next().map(|f| f.call));
                out.suspect(&self.members, rank, first_calls.into_iter().flatten().min(), reason);
            }
        }
    }

    /// Forgets the transfers of the calls from number `first` on. No call can follow those calls, so a
    /// frame may be left half sent.
    pub fn cancel_from(&mut self, first: u64) {
        for peer in &mut self.peers {
            peer.sends.frames.retain(|frame| frame.call < first);
            peer.receives.frames.retain(|frame| frame.call < first);
        }
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.peers.iter().filter_map(|peer| peer.wire.as_ref())
    }

    pub fn take_links(&mut self) -> impl Iterator<Item = Box<dyn Link>> + use<> {
        self.indices.clear();
        self.busy.clear();
        self.multicasts = Multicasts::default();
        let peers = std::mem::take(&mut self.peers);
        peers.into_iter().filter_map(|peer| peer.wire.map(Wire::into_link))
    }

    pub fn arm(&mut self, cx: &mut Context<'_>, calls: &VecDeque<Running>) -> Poll<()> {
        for &index in &self.busy {
            let Peer { wire: Some(wire), sends, receives, .. } = &mut self.peers[index] else {
                continue;
            };
            // Waiting for data that we could not yet use would wake us without end.
            let data = receives.next().is_some_and(|frame| {
                let unit = calls[index_in(calls, frame)].payload.unit();
                wire.header().is_none() || writable(frame, unit, sends, wire) > wire.landed()
            });
            if wire.arm(cx, Interest { data, room: sends.next().is_some() }).is_ready() {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    pub fn disarm(&mut self) {
        self.peers.iter_mut().filter_map(|peer| peer.wire.as_mut()).for_each(Wire::disarm);
    }
}

impl Peer {
    #[inline]
    fn send(
        &mut self,
        calls: &mut VecDeque<Running>,
        multicasts: &mut Multicasts,
        moved: &mut usize,
    ) -> io::Result<()> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        while let Some(frame) = self.sends.next() {
            let index = index_in(calls, frame);
            let call = &mut calls[index];
            let (count, is_done) =
                call.payload.send(wire, frame.span, multicasts.of(frame.multicast))?;
            *moved += count;
            if !is_done {
                break;
            }
            self.sends.frames.pop_front();
            call.machine.handle(StepDone(frame.ticket));
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, calls: &mut VecDeque<Running>, moved: &mut usize) -> io::Result<()> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        let Some(frame) = self.receives.next() else { return Ok(()) };
        let index = index_in(calls, frame);
        let call = &mut calls[index];
        let end = writable(frame, call.payload.unit(), &self.sends, wire);
        let (count, is_done) = call.payload.receive(wire, frame.span, frame.landing, end)?;
        *moved += count;
        if is_done {
            self.receives.frames.pop_front();
            call.machine.handle(StepDone(frame.ticket));
        }
        Ok(())
    }
}

/// Running calls have consecutive numbers, and outlive their transfers.
#[inline]
fn index_in(calls: &VecDeque<Running>, frame: Frame) -> usize {
    (frame.call - calls[0].payload.stamp.call) as usize
}

/// How much of an incoming frame's span may be written by now.
#[inline]
fn writable(frame: Frame, unit: usize, sends: &Queue, wire: &Wire) -> usize {
    use std::cmp::Ordering::{Equal, Greater, Less};
    let Some(oldest) = sends.frames.front().filter(|_| frame.landing == Landing::ReduceBehindSend)
    else {
        return frame.span.len;
    };
    match (oldest.call, oldest.ticket + 1).cmp(&(frame.call, frame.ticket)) {
        Less => 0,
        Equal => wire.payload_sent() & !(unit - 1),
        Greater => frame.span.len,
    }
}
