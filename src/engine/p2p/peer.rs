//! Tagged messages to and from one peer.
//!
//! A small message is sent at once, and waits in the receiver's stash until it is asked for. A large
//! one is only offered, and moves when its receiver accepts it. So the link never holds payload that
//! would block the messages behind it. The sender keeps the stash bounded: once it may be full,
//! small messages are offered too, and each acceptance tells how much has been cleared.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::task::{Context, Poll};

use crate::call::{Buffers, OwnFault};
use crate::engine::members::Members;
use crate::engine::outbox::{Event, Outbox, Waiter};
use crate::engine::wire::Wire;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{MessageWait, link_lost};
use crate::protocol::frame::{HEADER_BYTES, Label, Note};
use crate::protocol::handshake::TrafficClass;
use crate::reduce::ElementType;
use crate::transport::{Interest, Link};

const MAX_EAGER_BYTES: usize = 64 * 1024;
const STASH_BYTES: u64 = 4 << 20;

/// An unfinished send or receive.
pub(super) struct Pending {
    pub wait: MessageWait,
    pub element: ElementType,
    pub buffers: Box<Buffers>,
    pub waiter: Waiter,
}

impl Pending {
    pub fn fail(self, error: &Error, out: &mut Outbox) {
        out.finish(self.waiter, Err(error.context(format_args!("{} failed", self.wait))));
    }

    /// What was sent and what this receive asks for, if they differ.
    fn disagreement(&self, label: Label) -> Option<(String, String)> {
        let output = &self.buffers.output;
        if label.element != self.element {
            return Some((label.element.to_string(), self.element.to_string()));
        }
        let describe = |bytes: usize| format!("{} x {}", bytes / self.element.size(), self.element);
        let fits = output.is_resizable() || output.len() == label.bytes;
        (!fits).then(|| (describe(label.bytes), describe(output.len())))
    }

    fn finish(self, out: &mut Outbox) {
        out.finish(self.waiter, Ok(self.buffers));
    }
}

/// The peer has left.
pub(crate) struct Parting {
    /// For the calls that it can no longer match.
    pub error: Error,
    /// The bytes that it had sent us.
    pub sent: u64,
}

/// A message that has arrived, or been offered.
struct Arrival {
    label: Label,
    body: Body,
}

enum Body {
    Here(Vec<u8>),
    Offered(u64),
}

/// Where the payload of the incoming frame goes.
enum Incoming {
    Eager(Label, Vec<u8>),
    Delivery(u64),
}

#[derive(Default)]
pub(super) struct Exchange {
    members: Members,
    generation: u64,
    peer: usize,
    wire: Option<Wire>,
    is_dialled: bool,
    cannot_send: bool,
    cannot_receive: bool,
    /// A receive has failed the group. That is its cause, even if the peer has left since.
    awaits_verdict: bool,
    /// Every unfinished call, by serial number. The other fields refer to calls by that number.
    calls: BTreeMap<u64, Pending>,
    /// Frames to send, each with the call whose payload it carries.
    outgoing: VecDeque<(Note, Option<u64>)>,
    unmatched: VecDeque<u64>,
    stash: VecDeque<Arrival>,
    /// The receive that accepted each of the peer's offers.
    accepted: BTreeMap<u64, u64>,
    incoming: Option<Incoming>,
    /// Running totals of the cost of eager messages.
    sent: u64,
    cleared_by_peer: u64,
    received: u64,
    cleared: u64,
}

/// What an eager message counts for in the stash. Empty ones take room too.
fn cost(label: Label) -> u64 {
    (HEADER_BYTES + label.bytes) as u64
}

impl Exchange {
    pub fn new(members: Members, generation: u64, peer: usize) -> Self {
        Self { members, generation, peer, ..Self::default() }
    }

    pub fn submit(&mut self, call: Pending, out: &mut Outbox) {
        let MessageWait { serial, peer, tag, is_send } = call.wait;
        let label = Label { tag, element: call.element, bytes: call.buffers.input.len() };
        if is_send && self.peer == self.members.rank {
            let body = Body::Here(call.buffers.input.piece(0, label.bytes).to_vec());
            call.finish(out);
            return self.arrive(Arrival { label, body }, out);
        }
        self.calls.insert(serial, call);
        if !is_send {
            let stashed = self.stash.iter().position(|arrival| arrival.label.tag == tag);
            return match stashed.and_then(|index| self.stash.remove(index)) {
                Some(arrival) => self.pair(serial, arrival, out),
                None => self.unmatched.push_back(serial),
            };
        }
        if label.bytes <= MAX_EAGER_BYTES
            && self.sent + cost(label) <= self.cleared_by_peer + STASH_BYTES
        {
            self.sent += cost(label);
            self.outgoing.push_back((Note::Eager(label), Some(serial)));
        } else {
            self.outgoing.push_back((Note::Offer { id: serial, label }, None));
        }
        if self.wire.is_none() && !std::mem::replace(&mut self.is_dialled, true) {
            out.emit(Event::Dial { class: TrafficClass::Messages, peer });
        }
    }

    /// Moves what can be moved.
    pub fn step(&mut self, departure: Option<&Parting>, out: &mut Outbox) -> usize {
        let mut moved = 0;
        if !self.cannot_send && departure.is_none() {
            moved += self.send(out).unwrap_or_else(|error| {
                self.cannot_send = true;
                out.suspect(&self.members, self.peer, None, error.to_string());
                1
            });
        }
        if !self.cannot_receive {
            moved += self.receive(out).unwrap_or_else(|error| {
                self.cannot_receive = true;
                out.suspect(&self.members, self.peer, None, error.to_string());
                1
            });
        }
        if let Some(Parting { error, sent }) = departure.filter(|_| !self.awaits_verdict) {
            // What it sent before it left is still due to the receives.
            let is_drained = self.is_drained();
            if is_drained && self.wire.as_ref().map_or(0, |wire| wire.counts.received) < *sent {
                self.awaits_verdict = true;
                let end = |member: usize| {
                    let rank = self.members.world_ranks[member];
                    (rank, &self.members.roster[rank])
                };
                out.emit(Event::Fail(link_lost(
                    end(self.peer),
                    end(self.members.rank),
                    "it ended before all messages had arrived",
                )));
                return moved;
            }
            let doomed = self.calls.extract_if(.., |_, call| is_drained || call.wait.is_send);
            doomed.for_each(|(_, call)| call.fail(error, out));
            self.unmatched.retain(|serial| self.calls.contains_key(serial));
            self.outgoing.clear();
        }
        moved
    }

    fn send(&mut self, out: &mut Outbox) -> io::Result<usize> {
        let (Some(wire), Some(&(note, serial))) = (&mut self.wire, self.outgoing.front()) else {
            return Ok(0);
        };
        let payload =
            serial.and_then(|serial| self.calls.get(&serial)).map(|call| &call.buffers.input);
        let payload = payload.map_or(&[][..], |input| input.piece(0, input.len()));
        let next = &payload[wire.payload_sent()..];
        let (moved, is_done) = wire.send(&note.header(self.generation), next, payload.len())?;
        if is_done {
            self.outgoing.pop_front();
            serial
                .and_then(|serial| self.calls.remove(&serial))
                .into_iter()
                .for_each(|call| call.finish(out));
        }
        Ok(moved)
    }

    fn receive(&mut self, out: &mut Outbox) -> io::Result<usize> {
        let Some(wire) = &mut self.wire else { return Ok(0) };
        let target = match &mut self.incoming {
            Some(Incoming::Eager(_, bytes)) => &mut bytes[..],
            Some(Incoming::Delivery(serial)) => {
                let output = &mut self.calls.get_mut(serial).ok_or_else(malformed)?.buffers.output;
                output.piece_mut(0, output.len())
            }
            None => {
                let moved = wire.receive_header(0, false)?;
                if let Some(&header) = wire.header() {
                    wire.finish_receive();
                    self.read_note(
                        Note::parse(header, self.generation).ok_or_else(malformed)?,
                        out,
                    )?;
                }
                return Ok(moved);
            }
        };
        let moved = wire.receive(&mut target[wire.landed()..], None)?;
        if wire.landed() < target.len() {
            return Ok(moved);
        }
        wire.finish_receive();
        match self.incoming.take() {
            Some(Incoming::Eager(label, bytes)) => {
                self.arrive(Arrival { label, body: Body::Here(bytes) }, out)
            }
            Some(Incoming::Delivery(serial)) => {
                self.calls.remove(&serial).ok_or_else(malformed)?.finish(out)
            }
            None => {}
        }
        Ok(moved + 1)
    }

    fn read_note(&mut self, note: Note, out: &mut Outbox) -> io::Result<()> {
        match note {
            Note::Eager(label) if label.bytes <= MAX_EAGER_BYTES => {
                self.received += cost(label);
                if self.received > self.cleared + STASH_BYTES {
                    return Err(malformed());
                }
                self.incoming = Some(Incoming::Eager(label, vec![0; label.bytes]));
            }
            Note::Offer { id, label } => {
                self.arrive(Arrival { label, body: Body::Offered(id) }, out)
            }
            Note::Accept { id, cleared } if cleared <= self.sent => {
                self.cleared_by_peer = cleared;
                // The send is gone if the peer has left since.
                if self.calls.get(&id).is_some_and(|call| call.wait.is_send) {
                    self.outgoing.push_back((Note::Delivery { id }, Some(id)));
                }
            }
            Note::Delivery { id } => {
                self.incoming =
                    Some(Incoming::Delivery(self.accepted.remove(&id).ok_or_else(malformed)?));
            }
            Note::Eager(_) | Note::Accept { .. } => return Err(malformed()),
        }
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival, out: &mut Outbox) {
        let wanted = self
            .unmatched
            .iter()
            .position(|serial| self.calls[serial].wait.tag == arrival.label.tag);
        match wanted.and_then(|index| self.unmatched.remove(index)) {
            Some(serial) => self.pair(serial, arrival, out),
            None => self.stash.push_back(arrival),
        }
    }

    /// Gives a message to the receive that it matches. If that fails, the receive waits for the
    /// group's verdict.
    fn pair(&mut self, serial: u64, Arrival { label, body }: Arrival, out: &mut Outbox) {
        let call = self.calls.get_mut(&serial).expect("only unfinished receives are matched");
        if let Some((sent, asked)) = call.disagreement(label) {
            self.awaits_verdict = true;
            let (sender, receiver) = (call.wait.peer, self.members.world_rank());
            let text = format!(
                "rank {sender} sent {sent} with tag {}, but rank {receiver} asked for {asked}",
                label.tag
            );
            return out.emit(Event::Fail(Error::blaming(
                ErrorKind::Mismatch,
                [sender, receiver],
                text,
            )));
        }
        if let Err(reason) = call.buffers.output.resize(label.bytes) {
            self.awaits_verdict = true;
            return out.emit(Event::Fail(self.members.blame_self(OwnFault::invalid(reason))));
        }
        match body {
            Body::Here(bytes) => {
                call.buffers.output.piece_mut(0, bytes.len()).copy_from_slice(&bytes);
                self.cleared += cost(label);
                self.calls.remove(&serial).into_iter().for_each(|call| call.finish(out));
            }
            Body::Offered(id) => {
                self.accepted.insert(id, serial);
                self.outgoing.push_back((Note::Accept { id, cleared: self.cleared }, None));
            }
        }
    }

    /// Whether a message with this tag is waiting for its receive.
    pub fn holds(&self, tag: u64) -> bool {
        self.stash.iter().any(|arrival| arrival.label.tag == tag)
    }

    /// Whether all that a peer sent before it left has been read.
    pub fn is_exhausted(&self) -> bool {
        self.is_drained() && !self.awaits_verdict
    }

    fn is_drained(&self) -> bool {
        self.cannot_receive || self.wire.is_none()
    }

    pub fn oldest_wait(&self) -> Option<MessageWait> {
        self.calls.values().next().map(|call| call.wait)
    }

    pub fn connect(&mut self, wire: Result<Wire, String>, out: &mut Outbox) {
        match wire {
            Ok(wire) => self.wire = Some(wire),
            Err(reason) => out.suspect(&self.members, self.peer, None, reason),
        }
    }

    pub fn withdraw_receives(&mut self, error: &Error, out: &mut Outbox) {
        let unmatched = self.unmatched.drain(..).filter_map(|serial| self.calls.remove(&serial));
        unmatched.for_each(|call| call.fail(error, out));
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        (self.cannot_send, self.cannot_receive) = (true, true);
        self.unmatched.clear();
        std::mem::take(&mut self.calls).into_values().for_each(|call| call.fail(error, out));
    }

    pub fn wire(&self) -> Option<&Wire> {
        self.wire.as_ref()
    }

    pub fn into_link(self) -> Option<Box<dyn Link>> {
        self.wire.map(Wire::into_link)
    }

    pub fn arm(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let interest = Interest {
            data: !self.cannot_receive,
            room: !self.cannot_send && !self.outgoing.is_empty(),
        };
        self.wire.as_mut().map_or(Poll::Pending, |wire| wire.arm(cx, interest))
    }

    pub fn disarm(&mut self) {
        self.wire.iter_mut().for_each(Wire::disarm);
    }
}

fn malformed() -> io::Error {
    io::Error::other("a malformed message frame arrived")
}
