//! Sends tagged messages to one peer, and receives that peer's messages.
//!
//! A small message is *eager*: it is sent at once, and waits in the receiver's *stash* until a receive
//! asks for it. A large message is only *offered*, and its payload is sent when the receiver accepts the
//! offer. So the link never holds payload that would block the messages behind it.
//!
//! The sender keeps the stash bounded. The receiver reports how much it has cleared from the stash, and
//! while the stash may be full, the sender offers small messages too.
//!
//! A link holds less than a stash. When the link is full, the sender copies its eager messages and sends
//! them in the background. A receiver that is not in a call reads ahead at its next heartbeat.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::outgoing::Outgoing;
use super::pending::{ByTag, Pending};
use super::stash::{Arrival, Body, Stash};
use crate::call::{Meter, OwnFault, crossed};
use crate::engine::members::Members;
use crate::engine::outbox::{EngineEvent, Outbox};
use crate::engine::wire::Wire;
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{LostLink, MessageWait};
use crate::protocol::frame::{Label, Note};
use crate::protocol::handshake::TrafficClass;
use crate::transport::{Interest, Link};

const MAX_EAGER_BYTES: usize = 64 * 1024;
/// `send` promises room for 4 MiB. This is over twice that, since the sender hears late what has been
/// cleared.
const STASH_BYTES: u64 = 9 << 20;
/// How many bytes a receiver clears from its stash before it tells the sender.
const REPORTED_BYTES: u64 = 512 << 10;

/// The peer will make no more calls.
pub(crate) struct Parting {
    /// The error for the calls that the peer can no longer match.
    pub error: Error,
    /// The bytes that the peer has sent us.
    pub sent: u64,
    /// If false, the peer is still closing, and may have receives that we can match.
    pub has_left: bool,
}

/// Where the payload of the incoming frame goes.
enum Incoming {
    Eager(Label, Vec<u8>),
    Delivery { serial: u64, bytes: usize },
}

#[derive(Default)]
pub(super) struct Exchange {
    members: Members,
    generation: u64,
    meter: Arc<Meter>,
    peer: usize,
    wire: Option<Wire>,
    is_dialled: bool,
    cannot_send: bool,
    cannot_receive: bool,
    /// What went wrong with the link. It is reported once something depends on the link.
    trouble: Option<String>,
    /// A receive has failed the group. The receive waits for the verdict on that failure, even if the
    /// peer has left since.
    awaits_verdict: bool,
    pub parting: Option<Parting>,
    /// Every unfinished call, by serial number. The other fields refer to calls by that number.
    calls: BTreeMap<u64, Pending>,
    /// Whether `calls` may hold a send. Once the peer has left, this saves a search of the calls at
    /// every step.
    may_have_sends: bool,
    outgoing: Outgoing,
    unmatched: ByTag<()>,
    pub stash: Stash,
    /// The tag of a message that has just been stashed.
    pub stashed_tag: Option<u64>,
    /// The receive that accepted each of the peer's offers, and the message's length.
    accepted: BTreeMap<u64, (u64, usize)>,
    incoming: Option<Incoming>,
    /// While we read ahead, this is the count of bytes that had arrived by the last heartbeat.
    read_ahead_from: Option<u64>,
    /// Running totals of the cost of eager messages.
    sent: u64,
    cleared_by_peer: u64,
    received: u64,
    cleared: u64,
    reported: u64,
}

/// What an eager message counts for in the stash. An empty message takes room too.
fn cost(label: Label) -> u64 {
    label.bytes.max(8) as u64
}

impl Exchange {
    pub fn new(members: Members, generation: u64, meter: Arc<Meter>, peer: usize) -> Self {
        Self { members, generation, meter, peer, ..Self::default() }
    }

    pub fn submit(&mut self, call: Pending, out: &mut Outbox) {
        let MessageWait { serial, peer, tag, is_send } = call.wait;
        let label = Label { tag, element: call.element, bytes: call.buffers.input.len() };
        if is_send && self.peer == self.members.rank {
            let body = Body::Here(call.payload().to_vec());
            call.finish(out);
            return self.arrive(Arrival { label, body }, out);
        }
        self.calls.insert(serial, call);
        if !is_send {
            if let Some(arrival) = self.stash.pop(tag) {
                return self.pair(serial, arrival, out);
            }
            // The program has caught up, and a second driver would only slow it down.
            self.read_ahead_from = None;
            self.unmatched.0.insert((tag, serial), ());
            return;
        }
        self.may_have_sends = true;
        if !crossed("MAX_EAGER_BYTES", label.bytes > MAX_EAGER_BYTES)
            && !crossed("STASH_BYTES", self.sent + cost(label) > self.cleared_by_peer + STASH_BYTES)
        {
            self.sent += cost(label);
            self.outgoing.push(Note::Eager(label), Some(serial));
            if self.outgoing.has_copies() {
                self.outgoing.copy_eager(&mut self.calls, out);
            }
        } else {
            self.outgoing.push(Note::Offer { id: serial, label }, None);
        }
        if self.wire.is_none() && !std::mem::replace(&mut self.is_dialled, true) {
            out.emit(EngineEvent::Dial { class: TrafficClass::Messages, peer });
        }
    }

    /// Sends and receives what the link allows. `has_wildcards` says that a wildcard may match this
    /// peer's messages.
    pub fn step(&mut self, has_wildcards: bool, out: &mut Outbox) -> usize {
        let mut moved = 0;
        let has_left = self.parting.as_ref().is_some_and(|parting| parting.has_left);
        if let Some(wire) = self.wire.as_mut().filter(|_| !self.cannot_send && !has_left) {
            let sent = self.outgoing.send(wire, self.generation, &mut self.calls, out);
            self.cannot_send = sent.is_err();
            moved += self.note_trouble(sent);
        }
        if !self.cannot_receive {
            let received = self.receive(out);
            self.cannot_receive = received.is_err();
            moved += self.note_trouble(received);
        }
        let is_needed = has_wildcards || self.has_work();
        if let Some(reason) = self.trouble.take_if(|_| is_needed) {
            out.suspect(&self.members, self.peer, None, reason);
        }
        if self.parting.is_some() && !self.awaits_verdict {
            self.settle_parting(is_needed, out);
        }
        moved
    }

    fn note_trouble(&mut self, moved: io::Result<usize>) -> usize {
        moved.unwrap_or_else(|error| {
            self.trouble.get_or_insert(error.to_string());
            1
        })
    }

    /// Fails the calls that the peer will never match. The messages that the peer has already sent can
    /// still be received.
    fn settle_parting(&mut self, is_needed: bool, out: &mut Outbox) {
        let is_drained = self.is_drained();
        let Some(Parting { error, sent, has_left }) = &self.parting else { return };
        // A message with another tag is the likeliest reason why the peer did not wait, so the error
        // names it.
        let stashed = self.stash.peek(None).filter(|_| is_drained && !self.unmatched.0.is_empty());
        let hinted = stashed
            .map(|it| error.context(format_args!("a message with tag {} lies unreceived", it.tag)));
        let error = hinted.as_ref().unwrap_or(error);
        if !has_left {
            let doomed = is_drained.then(|| self.unmatched.drain()).into_iter().flatten();
            let doomed = doomed.filter_map(|(serial, ())| self.calls.remove(&serial));
            return doomed.for_each(|call| call.fail(error, out));
        }
        if is_drained && self.bytes_received() < *sent && is_needed {
            self.awaits_verdict = true;
            let ends = [self.members.world_ranks.at(self.peer), self.members.world_rank()];
            let reason = "it ended before all messages had arrived".to_owned();
            return out.emit(EngineEvent::LinkLost(LostLink { ends, reason }));
        }
        if std::mem::take(&mut self.may_have_sends) || is_drained {
            let doomed = self.calls.extract_if(.., |_, call| is_drained || call.wait.is_send);
            doomed.for_each(|(_, call)| call.fail(error, out));
        }
        if is_drained {
            self.unmatched.0.clear();
        }
        self.outgoing = Outgoing::default();
    }

    fn receive(&mut self, out: &mut Outbox) -> io::Result<usize> {
        let Some(wire) = &mut self.wire else { return Ok(0) };
        let target = match &mut self.incoming {
            Some(Incoming::Eager(_, bytes)) => &mut bytes[..],
            Some(Incoming::Delivery { serial, bytes }) => {
                let output = &mut self.calls.get_mut(serial).ok_or_else(malformed)?.buffers.output;
                output.piece_mut(0, *bytes)
            }
            None => {
                let moved = wire.receive_header(0, false)?;
                if let Some(&header) = wire.header() {
                    wire.finish_receive();
                    let note = Note::parse(header, self.generation).ok_or_else(malformed)?;
                    self.read_note(note, out)?;
                }
                return Ok(moved);
            }
        };
        let moved = wire.receive(&mut target[wire.landed()..], None)?;
        let is_whole = wire.landed() == target.len();
        if matches!(self.incoming, Some(Incoming::Delivery { .. })) {
            self.meter.taken.add(moved as u64);
        }
        if !is_whole {
            return Ok(moved);
        }
        wire.finish_receive();
        match self.incoming.take() {
            Some(Incoming::Eager(label, bytes)) => {
                self.arrive(Arrival { label, body: Body::Here(bytes) }, out)
            }
            Some(Incoming::Delivery { serial, .. }) => {
                self.calls.remove(&serial).ok_or_else(malformed)?.finish(out)
            }
            None => {}
        }
        Ok(moved + 1)
    }

    fn read_note(&mut self, note: Note, out: &mut Outbox) -> io::Result<()> {
        // The send is gone if the peer has left since.
        let is_send = |id| self.calls.get(&id).is_some_and(|call| call.wait.is_send);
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
            Note::Accept { id } | Note::Decline { id } if !is_send(id) => {}
            Note::Accept { id } => self.outgoing.push(Note::Delivery { id }, Some(id)),
            Note::Decline { id } => {
                let rank = self.members.world_ranks.at(self.peer);
                let call = self.calls.remove(&id).expect("it was just seen");
                call.fail(&Error::closed(rank), out);
            }
            Note::Delivery { id } => {
                let (serial, bytes) = self.accepted.remove(&id).ok_or_else(malformed)?;
                self.incoming = Some(Incoming::Delivery { serial, bytes });
            }
            Note::Cleared(total) if total <= self.sent => self.cleared_by_peer = total,
            Note::Eager(_) | Note::Cleared(_) => return Err(malformed()),
        }
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival, out: &mut Outbox) {
        let tag = arrival.label.tag;
        if let Some((serial, ())) = self.unmatched.pop(tag) {
            return self.pair(serial, arrival, out);
        }
        self.stash.push(arrival);
        self.stashed_tag = Some(tag);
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
            let error = Error::blaming(ErrorKind::Mismatch, [sender, receiver], text);
            return out.emit(EngineEvent::Fail(error));
        }
        if let Err(reason) = call.buffers.output.resize(label.bytes) {
            self.awaits_verdict = true;
            return out.emit(EngineEvent::Fail(self.members.blame_self(OwnFault::invalid(reason))));
        }
        call.note_match(self.peer, label);
        self.meter.taken.add(1);
        match body {
            Body::Here(bytes) => {
                call.buffers.output.piece_mut(0, bytes.len()).copy_from_slice(&bytes);
                self.calls.remove(&serial).into_iter().for_each(|call| call.finish(out));
                self.cleared += cost(label);
                if self.cleared >= self.reported + REPORTED_BYTES && self.wire.is_some() {
                    crossed("REPORTED_BYTES", true);
                    self.reported = self.cleared;
                    self.outgoing.push(Note::Cleared(self.cleared), None);
                }
            }
            Body::Offered(id) => {
                self.accepted.insert(id, (serial, label.bytes));
                self.outgoing.push(Note::Accept { id }, None);
            }
        }
    }

    /// Empties the stash and declines the offers in it, because this rank will post no more receives.
    pub fn decline_offers(&mut self) {
        for arrival in self.stash.drain() {
            if let Body::Offered(id) = arrival.body {
                self.outgoing.push(Note::Decline { id }, None);
            }
        }
    }

    /// Whether the peer will send no more, and all that it has sent has been read.
    pub fn is_exhausted(&self) -> bool {
        self.parting.is_some() && self.is_drained() && !self.awaits_verdict
    }

    fn is_drained(&self) -> bool {
        match self.parting {
            Some(Parting { sent, has_left: false, .. }) => {
                self.bytes_received() >= sent && !matches!(self.incoming, Some(Incoming::Eager(..)))
            }
            _ => self.cannot_receive || self.wire.is_none(),
        }
    }

    fn bytes_received(&self) -> u64 {
        self.wire.as_ref().map_or(0, |wire| wire.counts.received)
    }

    /// Whether there are unfinished calls, or unsent messages of sends that have returned.
    pub fn has_work(&self) -> bool {
        !self.calls.is_empty() || self.outgoing.has_copies()
    }

    pub fn has_sent_all(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Reads the link until the next heartbeat, unless nothing comes at the next step.
    pub fn read_ahead(&mut self) {
        self.read_ahead_from = Some(self.bytes_received());
    }

    /// Whether this exchange must be driven even when no call is waiting.
    pub fn works_in_background(&self) -> bool {
        let is_reading = self.read_ahead_from.is_some_and(|from| self.bytes_received() > from);
        self.outgoing.has_copies() || is_reading && !self.cannot_receive
    }

    pub fn calls(&self) -> impl Iterator<Item = &Pending> {
        self.calls.values()
    }

    pub fn unfinished(&self) -> usize {
        self.calls.len()
    }

    pub fn connect(&mut self, wire: Result<Wire, String>, out: &mut Outbox) {
        match wire {
            Ok(wire) => self.wire = Some(wire),
            Err(reason) => out.suspect(&self.members, self.peer, None, reason),
        }
    }

    /// Removes the receives with this tag that no message has matched. With a `serial`, only that receive.
    pub fn withdraw(&mut self, tag: u64, serial: Option<u64>) -> impl Iterator<Item = Pending> {
        let keys = (tag, serial.unwrap_or(0))..=(tag, serial.unwrap_or(u64::MAX));
        let unmatched = self.unmatched.0.extract_if(keys, |_, ()| true);
        unmatched.filter_map(|((_, serial), ())| self.calls.remove(&serial))
    }

    pub fn withdraw_all(&mut self) -> impl Iterator<Item = Pending> {
        self.unmatched.drain().filter_map(|(serial, ())| self.calls.remove(&serial))
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        (self.cannot_send, self.cannot_receive) = (true, true);
        (self.unmatched, self.outgoing) = Default::default();
        std::mem::take(&mut self.calls).into_values().for_each(|call| call.fail(error, out));
    }

    pub fn wire(&self) -> Option<&Wire> {
        self.wire.as_ref()
    }

    pub fn into_link(self) -> Option<Box<dyn Link>> {
        self.wire.map(Wire::into_link)
    }

    /// Called when the driver is about to sleep. Eager sends must not wait that long, so they are first
    /// copied and ended.
    pub fn arm(&mut self, cx: &mut Context<'_>, out: &mut Outbox) -> Poll<()> {
        let Some(wire) = &mut self.wire else { return Poll::Pending };
        if !self.cannot_send && self.outgoing.copy_eager(&mut self.calls, out) {
            return Poll::Ready(());
        }
        let room = !self.cannot_send && !self.outgoing.is_empty();
        wire.arm(cx, Interest { data: !self.cannot_receive, room })
    }

    pub fn disarm(&mut self) {
        self.wire.iter_mut().for_each(Wire::disarm);
    }
}

fn malformed() -> io::Error {
    io::Error::other("a malformed message frame arrived")
}
