//! Sends tagged messages to one peer, and receives that peer's messages.
//!
//! A small message is *eager*: it is sent at once, and goes straight to the buffer of its receive. If no
//! receive has asked for it yet, it waits in the receiver's *stash*. A large message is only *offered*, and its payload is sent when the receiver accepts the
//! offer. So the link never holds payload that would block the messages behind it.
//!
//! The sender keeps the stash bounded. The receiver reports how much it has cleared from the stash, and
//! while the stash may be full, the sender offers small messages too.
//!
//! A link holds less than a stash. When the link is full, the sender copies its eager messages and sends
//! them in the background. A receiver that is not in a call reads ahead at its next heartbeat.

mod short_path;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};

use super::outgoing::Outgoing;
use super::pending::{Pending, note_match};
use super::stash::{Arrival, Body, Stash};
use super::unmatched::Unmatched;
use crate::algorithms::Medium;
use crate::call::{Meter, OwnFault, crossed};
use crate::engine::members::Members;
use crate::engine::outbox::{EngineEvent, Outbox};
use crate::engine::wire::{Reduction, Wire};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{LostLink, MessageWait};
use crate::protocol::frame::{Label, Note};
use crate::protocol::handshake::TrafficClass;
use crate::reduce;
use crate::transport::{Interest, Link};

pub(super) const MAX_EAGER_BYTES: usize = 64 * 1024;
/// `send` promises room for 4 MiB. This is over twice that, since the sender hears late what has been
/// cleared.
const STASH_BYTES: u64 = 9 << 20;
/// How many bytes a receiver clears from its stash before it tells the sender.
const REPORTED_BYTES: u64 = 512 << 10;

/// How much of a payload is fetched together with its header, where each read costs a system call.
const LOOKAHEAD_BYTES: usize = 8 * 1024;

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
    ToStash(Label, Vec<u8>),
    /// Its receive could not take it, and no later receive may.
    Refused(Vec<u8>),
    /// To the buffer of this receive. The flag says whether the message is eager.
    ToCall(Pending, Label, bool),
}

#[derive(Default)]
pub(super) struct Exchange {
    members: Members,
    generation: u64,
    meter: Arc<Meter>,
    peer: usize,
    /// Whether all links of the group go through memory.
    is_in_memory: bool,
    wire: Option<Wire>,
    is_dialled: bool,
    cannot_send: bool,
    cannot_receive: bool,
    /// What went wrong with the link. It is reported once something depends on the link.
    trouble: Option<String>,
    /// Whether this exchange has failed the group. Its calls then wait for the verdict on that failure,
    /// even if the peer has left since.
    awaits_verdict: bool,
    pub parting: Option<Parting>,
    pub is_busy: bool,
    outgoing: Outgoing,
    /// The sends whose offers are unanswered, by id.
    offered: BTreeMap<u64, Pending>,
    offers_made: u64,
    offers_heard: u64,
    unmatched: Unmatched,
    /// The receives that could not take the messages that they matched.
    refused: Vec<Pending>,
    pub stash: Stash,
    /// The tags of the messages that have just been stashed.
    pub stashed_tags: Vec<u64>,
    /// The receive that has accepted each of the peer's offers.
    accepted: BTreeMap<u64, (Pending, Label)>,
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
        let is_in_memory = members.medium() == Medium::Memory;
        Self { members, generation, meter, peer, is_in_memory, ..Self::default() }
    }

    #[inline]
    fn may_be_eager(&self, label: Label) -> bool {
        !crossed("MAX_EAGER_BYTES", label.bytes > MAX_EAGER_BYTES)
            && !crossed("STASH_BYTES", self.sent + cost(label) > self.cleared_by_peer + STASH_BYTES)
    }

    /// Takes a send or receive. Its frame goes out at once if the link is free, and so does a waiting note.
    #[inline]
    pub fn submit(&mut self, call: Pending, out: &mut Outbox) {
        let is_free = self.outgoing.is_empty();
        if call.wait.is_send {
            self.submit_send(call, out);
        } else if let Some(arrival) = self.stash.pop(call.wait.tag) {
            self.pair(call, arrival, out);
        } else {
            // The program has caught up, and a second driver would only slow it down.
            self.read_ahead_from = None;
            self.unmatched.push(call);
            // The short path may have put a part of the message in this receive's buffer.
            if self.wire.as_ref().is_some_and(|wire| wire.header().is_some()) {
                self.receive(out);
            }
        }
        if is_free || !self.outgoing.has_payload() {
            self.send(out);
        }
    }

    fn submit_send(&mut self, call: Pending, out: &mut Outbox) {
        let MessageWait { peer, tag, .. } = call.wait;
        let label = Label { tag, element: call.element, bytes: call.buffers.input.len() };
        if self.peer == self.members.rank {
            let body = Body::Here(call.payload().to_vec());
            call.finish(out);
            return self.arrive(Arrival { label, body }, out);
        }
        // Sends that finish at once do not read the link, where the peer may have reported more room.
        while label.bytes <= MAX_EAGER_BYTES && !self.may_be_eager(label) && self.receive(out) > 0 {
        }
        if self.may_be_eager(label) {
            self.sent += cost(label);
            self.outgoing.push(Note::Eager(label), Some(call));
            if self.outgoing.has_copies() {
                self.outgoing.copy_eager(out);
            }
        } else {
            self.outgoing.push(Note::Offer(label), None);
            self.offered.insert(self.offers_made, call);
            self.offers_made += 1;
        }
        if self.wire.is_none() && !std::mem::replace(&mut self.is_dialled, true) {
            out.emit(EngineEvent::Dial { class: TrafficClass::Messages, peer });
        }
    }

    /// Sends and receives what the link allows. `has_wildcards` says that a wildcard may match this
    /// peer's messages.
    #[inline]
    pub fn step(&mut self, has_wildcards: bool, out: &mut Outbox) -> usize {
        let moved = self.send(out) + self.receive(out);
        if self.trouble.is_some() || self.parting.is_some() {
            self.settle(has_wildcards, out);
        }
        moved
    }

    #[inline]
    fn send(&mut self, out: &mut Outbox) -> usize {
        let has_left = || self.parting.as_ref().is_some_and(|parting| parting.has_left);
        let may_send = !(self.outgoing.is_empty() || self.cannot_send || has_left());
        let Some(wire) = self.wire.as_mut().filter(|_| may_send) else { return 0 };
        let sent = self.outgoing.send(wire, self.generation, out);
        self.cannot_send = sent.is_err();
        self.note_trouble(sent)
    }

    #[inline]
    fn receive(&mut self, out: &mut Outbox) -> usize {
        if self.cannot_receive {
            return 0;
        }
        let received = self.receive_frame(out);
        self.cannot_receive = received.is_err();
        self.note_trouble(received)
    }

    #[cold]
    fn settle(&mut self, has_wildcards: bool, out: &mut Outbox) {
        let is_needed = has_wildcards || self.has_work();
        if let Some(reason) = self.trouble.take_if(|_| is_needed) {
            out.suspect(&self.members, self.peer, None, reason);
        }
        if self.parting.is_some() && !self.awaits_verdict {
            self.settle_parting(is_needed, out);
        }
    }

    #[inline]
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
        let stashed = self.stash.peek(None).filter(|_| is_drained && !self.unmatched.is_empty());
        let hinted = stashed
            .map(|it| error.context(format_args!("a message with tag {} lies unreceived", it.tag)));
        let error = hinted.as_ref().unwrap_or(error);
        if !has_left {
            let doomed = is_drained.then(|| self.unmatched.drain()).into_iter().flatten();
            return doomed.for_each(|call| call.fail(error, out));
        }
        if is_drained && self.bytes_received() < *sent && is_needed {
            self.awaits_verdict = true;
            let ends = [self.members.world_ranks.at(self.peer), self.members.world_rank()];
            let reason = "it ended before all messages had arrived".to_owned();
            return out.emit(EngineEvent::LinkLost(LostLink { ends, reason }));
        }
        let error = error.clone();
        self.fail_sends(&error, out);
        if is_drained {
            self.fail_receives(&error, out);
        }
    }

    /// Reads more of the incoming frame, and returns the bytes moved.
    #[inline]
    fn receive_frame(&mut self, out: &mut Outbox) -> io::Result<usize> {
        let Some(wire) = &mut self.wire else { return Ok(0) };
        let mut moved = 0;
        if self.incoming.is_none() {
            if wire.header().is_none() {
                moved = wire.receive_header(LOOKAHEAD_BYTES, false)?;
            }
            let Some(header) = wire.take_header() else { return Ok(moved) };
            self.read_note(Note::parse(&header, self.generation).ok_or_else(malformed)?, out)?;
        }
        let (Some(wire), Some(incoming)) = (&mut self.wire, &mut self.incoming) else {
            return Ok(moved);
        };
        let target = match incoming {
            Incoming::ToStash(_, bytes) | Incoming::Refused(bytes) => &mut bytes[..],
            Incoming::ToCall(call, label, _) => call.buffers.output.piece_mut(0, label.bytes),
        };
        // The caches cannot hold both ends of such a message, and of another that goes the other way.
        let is_huge =
            target.len() > MAX_EAGER_BYTES && target.len() >= reduce::last_cache_bytes() / 4;
        let stores = (is_huge && self.is_in_memory).then_some(Reduction::PAST_CACHE);
        let landed = wire.receive(&mut target[wire.landed()..], stores)?;
        let is_whole = wire.landed() == target.len();
        if matches!(incoming, Incoming::ToCall(..)) {
            self.meter.taken.add(landed as u64);
        }
        let Some(incoming) = self.incoming.take_if(|_| is_whole) else { return Ok(moved + landed) };
        wire.finish_receive();
        match incoming {
            Incoming::ToStash(label, bytes) => {
                self.arrive(Arrival { label, body: Body::Here(bytes) }, out)
            }
            Incoming::Refused(_) => {}
            Incoming::ToCall(call, label, is_eager) => {
                call.finish(out);
                if is_eager {
                    self.clear(label);
                }
            }
        }
        Ok(moved + landed + 1)
    }

    #[inline]
    fn read_note(&mut self, note: Note, out: &mut Outbox) -> io::Result<()> {
        match note {
            Note::Eager(label) if label.bytes <= MAX_EAGER_BYTES => {
                self.received += cost(label);
                if self.received > self.cleared + STASH_BYTES {
                    return Err(malformed());
                }
                let call = self.unmatched.pop(label.tag).map(|it| self.prepare(it, label, out));
                self.incoming = Some(match call {
                    Some(Some(call)) => Incoming::ToCall(call, label, true),
                    Some(None) => Incoming::Refused(vec![0; label.bytes]),
                    None => Incoming::ToStash(label, vec![0; label.bytes]),
                });
            }
            Note::Offer(label) => {
                self.offers_heard += 1;
                self.arrive(Arrival { label, body: Body::Offered(self.offers_heard - 1) }, out)
            }
            // The send is gone if the peer has left since.
            Note::Accept { id } | Note::Decline { id } if !self.offered.contains_key(&id) => {}
            Note::Accept { id } => {
                self.outgoing.push(Note::Delivery { id }, self.offered.remove(&id))
            }
            Note::Decline { id } => {
                let error = Error::closed(self.members.world_ranks.at(self.peer));
                self.offered.remove(&id).into_iter().for_each(|call| call.fail(&error, out));
            }
            Note::Delivery { id } => {
                let (call, label) = self.accepted.remove(&id).ok_or_else(malformed)?;
                self.incoming = Some(Incoming::ToCall(call, label, false));
            }
            Note::Cleared(total) if total <= self.sent => self.cleared_by_peer = total,
            Note::Eager(_) | Note::Cleared(_) => return Err(malformed()),
        }
        Ok(())
    }

    fn arrive(&mut self, arrival: Arrival, out: &mut Outbox) {
        let tag = arrival.label.tag;
        if let Some(call) = self.unmatched.pop(tag) {
            return self.pair(call, arrival, out);
        }
        self.stash.push(arrival);
        self.stashed_tags.push(tag);
    }

    /// Gives a message to the receive that it matches.
    fn pair(&mut self, call: Pending, Arrival { label, body }: Arrival, out: &mut Outbox) {
        let Some(mut call) = self.prepare(call, label, out) else { return };
        match body {
            Body::Here(bytes) => {
                call.buffers.output.piece_mut(0, bytes.len()).copy_from_slice(&bytes);
                call.finish(out);
                self.clear(label);
            }
            Body::Offered(id) => {
                self.accepted.insert(id, (call, label));
                self.outgoing.push(Note::Accept { id }, None);
            }
        }
    }

    /// Makes a receive ready for the message that it has matched. If it cannot take that message, the
    /// group fails, and the receive waits for the verdict.
    #[inline]
    fn prepare(&mut self, mut call: Pending, label: Label, out: &mut Outbox) -> Option<Pending> {
        let error = if let Some((sent, asked)) = call.disagreement(label) {
            let (sender, receiver) = (call.wait.peer, self.members.world_rank());
            let text = format!(
                "rank {sender} sent {sent} with tag {}, but rank {receiver} asked for {asked}",
                label.tag
            );
            Error::blaming(ErrorKind::Mismatch, [sender, receiver], text)
        } else if let Err(reason) = call.buffers.output.resize(label.bytes) {
            self.members.blame_self(OwnFault::invalid(reason))
        } else {
            note_match(&mut call.buffers, self.peer, label);
            self.meter.taken.add(1);
            return Some(call);
        };
        self.awaits_verdict = true;
        self.refused.push(call);
        out.emit(EngineEvent::Fail(error));
        None
    }

    /// Counts an eager message as received, and tells the sender now and then.
    #[inline]
    fn clear(&mut self, label: Label) {
        self.cleared += cost(label);
        if self.cleared >= self.reported + REPORTED_BYTES && self.wire.is_some() {
            crossed("REPORTED_BYTES", true);
            self.reported = self.cleared;
            self.outgoing.push(Note::Cleared(self.cleared), None);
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
                self.bytes_received() >= sent
                    && !matches!(self.incoming, Some(Incoming::ToStash(..)))
            }
            _ => self.cannot_receive || self.wire.is_none(),
        }
    }

    fn bytes_received(&self) -> u64 {
        self.wire.as_ref().map_or(0, |wire| wire.counts.received)
    }

    /// Whether there are unfinished calls, or unsent messages of sends that have returned.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.unmatched.is_empty()
            || !self.offered.is_empty()
            || !self.accepted.is_empty()
            || !self.refused.is_empty()
            || matches!(self.incoming, Some(Incoming::ToCall(..)))
            || self.outgoing.has_payload()
    }

    pub fn has_sent_all(&self) -> bool {
        self.outgoing.is_empty()
    }

    /// Reads the link until the next heartbeat, unless nothing comes at the next step.
    pub fn read_ahead(&mut self) {
        self.read_ahead_from = Some(self.bytes_received());
    }

    /// Whether this exchange must be driven even when no call is waiting.
    #[inline]
    pub fn works_in_background(&self) -> bool {
        let is_reading = self.read_ahead_from.is_some_and(|from| self.bytes_received() > from);
        self.outgoing.has_copies() || is_reading && !self.cannot_receive
    }

    pub fn calls(&self) -> impl Iterator<Item = &Pending> {
        let landing = match &self.incoming {
            Some(Incoming::ToCall(call, ..)) => Some(call),
            _ => None,
        };
        let matched =
            self.accepted.values().map(|(call, _)| call).chain(landing).chain(&self.refused);
        self.outgoing
            .calls()
            .chain(self.offered.values())
            .chain(self.unmatched.iter())
            .chain(matched)
    }

    pub fn connect(&mut self, wire: Result<Wire, String>, out: &mut Outbox) {
        match wire {
            Ok(wire) => self.wire = Some(wire),
            Err(reason) => out.suspect(&self.members, self.peer, None, reason),
        }
    }

    /// Removes the receives with this tag that no message has matched. With a `serial`, only that receive.
    pub fn withdraw(&mut self, tag: u64, serial: Option<u64>) -> impl Iterator<Item = Pending> {
        self.unmatched.withdraw(tag, serial)
    }

    pub fn withdraw_all(&mut self) -> impl Iterator<Item = Pending> {
        self.unmatched.drain()
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        (self.cannot_send, self.cannot_receive) = (true, true);
        self.fail_sends(error, out);
        self.fail_receives(error, out);
    }

    fn fail_sends(&mut self, error: &Error, out: &mut Outbox) {
        let offered = std::mem::take(&mut self.offered).into_values();
        self.outgoing.drain().chain(offered).for_each(|call| call.fail(error, out));
    }

    /// Nothing may be read from the link after this.
    fn fail_receives(&mut self, error: &Error, out: &mut Outbox) {
        if let Some(Incoming::ToCall(call, ..)) = self.incoming.take() {
            call.fail(error, out);
        }
        let accepted = std::mem::take(&mut self.accepted).into_values().map(|(call, _)| call);
        let calls = accepted.chain(self.refused.drain(..)).chain(self.unmatched.drain());
        calls.for_each(|call| call.fail(error, out));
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
        if !self.cannot_send && self.outgoing.copy_eager(out) {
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
