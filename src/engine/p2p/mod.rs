//! A group's point-to-point calls, by peer.

mod outgoing;
mod peer;
mod pending;

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll};

use peer::Exchange;
pub(super) use peer::Parting;
use pending::{ByTag, Pending};

use super::history::SharedHistory;
use super::members::Members;
use super::outbox::{Event, Outbox, Waiter};
use super::wire::Wire;
use crate::call::{Call, Request, Withdrawal};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{MessageBytes, MessageWait, SMALL_GROUP};
use crate::transport::Link;

#[derive(Default)]
pub(super) struct Messages {
    members: Members,
    generation: u64,
    history: SharedHistory,
    exchanges: BTreeMap<usize, Exchange>,
    /// The peers whose links are being read. The others hold their senders back.
    busy: BTreeSet<usize>,
    /// Receives from any rank, by serial number. They take only messages that no other receive has
    /// asked for.
    wildcards: BTreeMap<u64, Pending>,
    wildcard_tags: ByTag<()>,
    /// The peer that gave one of those its last message, and so is asked last for the next.
    last_source: usize,
    /// The peers whose departure we have asked to hear of.
    watched: BTreeSet<usize>,
    /// No call will follow.
    pub is_closing: bool,
    next_serial: u64,
}

impl Messages {
    pub fn new(members: Members, generation: u64, history: SharedHistory) -> Self {
        Self { members, generation, history, ..Self::default() }
    }

    /// Queues a send or receive, or fails it at once with `refusal`.
    pub fn submit(&mut self, call: Call, waiter: Waiter, refusal: Option<Error>, out: &mut Outbox) {
        let (Request::Send(envelope) | Request::Receive(envelope) | Request::ReceiveAny(envelope)) =
            &call.request
        else {
            unreachable!("the engine sorts the calls");
        };
        let Some(peer) = self.members.world_ranks.get(envelope.peer) else {
            // No other rank is waiting on this call, so the group goes on.
            let size = self.members.world_ranks.len();
            let text = format!("there is no rank {} in a group of {size}", envelope.peer);
            let error = Error::blaming(ErrorKind::InvalidInput, [self.members.world_rank()], text);
            return out.finish(waiter, Err(error));
        };
        let is_send = matches!(call.request, Request::Send(_));
        let is_wildcard = matches!(call.request, Request::ReceiveAny(_));
        let peer = if is_wildcard { MessageWait::ANY_RANK } else { peer };
        if self.members.world_ranks.len() > SMALL_GROUP && self.watched.insert(peer) {
            out.emit(Event::Watch(peer));
        }
        let (serial, tag) = (self.next_serial, envelope.tag);
        self.next_serial += 1;
        envelope.serial.iter().for_each(|slot| _ = slot.set(serial));
        let wait = MessageWait { serial, peer, tag, is_send };
        let pending = Pending { wait, element: envelope.element, buffers: call.buffers, waiter };
        match refusal {
            Some(error) => return pending.fail(&error, out),
            None if is_wildcard => {
                self.wildcards.insert(serial, pending);
                self.wildcard_tags.0.insert((tag, serial), ());
            }
            None => self.exchange(envelope.peer).submit(pending, out),
        }
        self.match_wildcard(tag, out);
    }

    #[inline]
    pub fn step(&mut self, out: &mut Outbox) -> usize {
        if self.is_idle() { 0 } else { self.step_busy(out) }
    }

    fn step_busy(&mut self, out: &mut Outbox) -> usize {
        let (mut moved, mut stashed, wildcards) = (0, Vec::new(), self.wildcards.len());
        let mut oldest = self.wildcards.values().next().map(|call| call.wait);
        // Ranks that are closing may each be waiting for the next to read.
        let reads_all = wildcards > 0 || self.is_closing;
        if reads_all {
            self.busy.extend(self.exchanges.keys());
        }
        self.busy.retain(|peer| {
            let exchange = self.exchanges.get_mut(peer).expect("busy peers have an exchange");
            if self.is_closing {
                exchange.decline_offers();
            }
            moved += exchange.step(wildcards > 0, out);
            stashed.extend(exchange.stashed_tag.take().filter(|_| wildcards > 0));
            let wait = exchange.oldest_wait();
            oldest = oldest.into_iter().chain(wait).min_by_key(|wait| wait.serial);
            reads_all || wait.is_some() || exchange.works_in_background()
        });
        stashed.into_iter().for_each(|tag| self.match_wildcard(tag, out));
        if let Some(error) = (wildcards > 0).then(|| self.error_once_alone()).flatten() {
            self.fail_wildcards(&error, out);
        }
        self.history.log.lock().message_wait = oldest.filter(|_| self.has_work());
        moved + wildcards - self.wildcards.len()
    }

    /// Hands the oldest receive from any rank with this tag to a peer that has its message.
    fn match_wildcard(&mut self, tag: u64, out: &mut Outbox) {
        let Some(serial) = self.wildcard_tags.first(tag) else { return };
        let later = self.exchanges.range(self.last_source + 1..);
        let mut in_turn = later.chain(self.exchanges.range(..=self.last_source));
        let Some((&peer, _)) = in_turn.find(|(_, it)| it.holds(tag)) else { return };
        self.wildcard_tags.pop(tag);
        let mut call = self.wildcards.remove(&serial).expect("the two hold the same calls");
        self.last_source = peer;
        call.wait.peer = self.members.world_ranks.at(peer);
        call.buffers.sizes = vec![peer as u64];
        self.exchange(peer).submit(call, out);
    }

    fn fail_wildcards(&mut self, error: &Error, out: &mut Outbox) {
        self.wildcard_tags.0.clear();
        std::mem::take(&mut self.wildcards).into_values().for_each(|call| call.fail(error, out));
    }

    /// A parting's error, if no other member will send again or has a message on its way.
    fn error_once_alone(&self) -> Option<Error> {
        let (rank, size) = (self.members.rank, self.members.world_ranks.len());
        let mut others = (0..size).filter(|&peer| peer != rank);
        let blamed = others.clone().next().unwrap_or(rank);
        let parting = self.exchanges.get(&blamed)?.parting.as_ref()?;
        let is_exhausted = |peer| self.exchanges.get(&peer).is_some_and(Exchange::is_exhausted);
        others.all(is_exhausted).then(|| parting.error.clone())
    }

    /// Whether there is nothing to step.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty() && self.wildcards.is_empty()
    }

    fn busy(&self) -> impl Iterator<Item = &Exchange> {
        self.busy.iter().map(|peer| &self.exchanges[peer])
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.wildcards.is_empty() || self.busy().any(Exchange::has_work)
    }

    pub fn works_in_background(&self) -> bool {
        self.busy().any(Exchange::works_in_background)
    }

    pub fn has_sent_all(&self) -> bool {
        self.busy().all(Exchange::has_sent_all)
    }

    pub fn bytes_sent(&self) -> MessageBytes {
        self.wires().map(|wire| (wire.counts.peer, wire.counts.sent)).collect()
    }

    pub fn read_ahead(&mut self) {
        for (&peer, exchange) in self.exchanges.iter_mut().filter(|(_, it)| it.wire().is_some()) {
            exchange.read_ahead();
            self.busy.insert(peer);
        }
    }

    pub fn connect(&mut self, peer: usize, wire: Result<Wire, String>, out: &mut Outbox) {
        self.exchange(peer).connect(wire, out);
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.exchanges.values().filter_map(Exchange::wire)
    }

    pub fn part_from(&mut self, peer: usize, parting: Parting) {
        self.exchange(peer).parting = Some(parting);
    }

    pub fn withdraw(&mut self, Withdrawal { from, tag, serial }: Withdrawal, out: &mut Outbox) {
        // One that has no number was refused, and has ended.
        let serial = serial.map(|slot| slot.get().copied().unwrap_or(u64::MAX));
        let error = Error::new(ErrorKind::Cancelled, "it was cancelled");
        let calls = self.exchanges.get_mut(&from).map(|exchange| exchange.withdraw(tag, serial));
        calls.into_iter().flatten().for_each(|call| call.fail(&error, out));
    }

    /// Fails the receives that no message has matched.
    pub fn withdraw_all(&mut self, error: &Error, out: &mut Outbox) {
        self.fail_wildcards(error, out);
        let calls = self.exchanges.values_mut().flat_map(Exchange::withdraw_all);
        calls.for_each(|call| call.fail(error, out));
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        self.fail_wildcards(error, out);
        self.exchanges.values_mut().for_each(|exchange| exchange.cancel(error, out));
    }

    pub fn take_links(&mut self) -> impl Iterator<Item = Box<dyn Link>> + use<> {
        self.busy.clear();
        std::mem::take(&mut self.exchanges).into_values().filter_map(Exchange::into_link)
    }

    pub fn arm(&mut self, cx: &mut Context<'_>, out: &mut Outbox) -> Poll<()> {
        let mut busy = self.exchanges.iter_mut().filter(|(peer, _)| self.busy.contains(peer));
        if busy.any(|(_, exchange)| exchange.arm(cx, out).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    pub fn disarm(&mut self) {
        self.exchanges.values_mut().for_each(Exchange::disarm);
    }

    /// The exchange with a peer, which the next step will look at.
    fn exchange(&mut self, peer: usize) -> &mut Exchange {
        self.busy.insert(peer);
        let new = || Exchange::new(self.members.clone(), self.generation, peer);
        self.exchanges.entry(peer).or_insert_with(new)
    }
}
