//! Runs a group's point-to-point calls. Each peer has an `Exchange`, which holds the calls and messages
//! for that peer. Probes, and receives from any rank or with any tag, wait as *wildcards*.

mod outgoing;
mod peer;
mod pending;
mod short_path;
mod stash;
mod unmatched;
mod waits;
mod wildcards;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use peer::Exchange;
pub(super) use peer::Parting;
use pending::{Pending, note_match};
use wildcards::Wildcards;

use super::history::SharedHistory;
use super::members::Members;
use super::outbox::{EngineEvent, Outbox, Waiter};
use super::wire::Wire;
use crate::call::{
    Buffers, Call, Envelope, Intake, Pattern, Posting, Request, Selector, Site, Ticket, Withdrawal,
};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::{self, MessageBytes, MessageWait, SMALL_GROUP};
use crate::transport::Link;

#[derive(Default)]
pub(super) struct Messages {
    members: Members,
    generation: u64,
    history: SharedHistory,
    exchanges: BTreeMap<usize, Exchange>,
    /// The peers whose links are being read. The other links fill up, and so hold their senders back.
    busy: Vec<usize>,
    wildcards: Wildcards,
    /// The peer whose message last matched a wildcard. It is asked last next time, so that senders take
    /// turns.
    last_source: usize,
    /// The peers whose departure we have asked to hear of.
    watched: BTreeSet<usize>,
    /// Whether this rank is closing, so that no further call will come.
    pub is_closing: bool,
    /// Whether the calls go on a timeline. They then take no short path, so that each ends in one place.
    pub is_traced: bool,
    next_serial: u64,
    /// The receives that wait to take the short path, oldest first. They are the only unfinished calls.
    posted: VecDeque<Posted>,
    /// The tickets of posted receives that have been submitted instead, until their callers collect them.
    tickets: BTreeMap<u64, Arc<Ticket>>,
}

struct Posted {
    serial: u64,
    posting: Posting,
    memory: Memory,
    site: Site,
}

enum Memory {
    /// The receive has no ticket until it is submitted.
    Slice(&'static mut [u8]),
    Buffers(Box<Buffers>, Waiter),
}

impl Messages {
    pub fn new(members: Members, generation: u64, history: SharedHistory) -> Self {
        // The messages of a fleet are not the program's calls, but its actors' own traffic.
        let is_traced = history.timer.is_tracing() && members.contact.stay.is_none();
        Self { members, generation, history, is_traced, ..Self::default() }
    }

    /// Numbers a call, and notes it as the rank's latest.
    #[inline(always)]
    fn record(&mut self, pattern: Pattern, is_send: bool, site: Site) -> u64 {
        let wait = self.describe(self.next_serial, pattern, is_send);
        self.next_serial += 1;
        self.history.log.lock().note_message((wait, site));
        wait.serial
    }

    #[inline(always)]
    fn describe(&self, serial: u64, (peer, tag): Pattern, is_send: bool) -> MessageWait {
        let peer = peer.map_or(MessageWait::ANY_RANK, |peer| self.members.world_ranks.at(peer));
        MessageWait { serial, peer, tag: tag.unwrap_or(MessageWait::ANY_TAG), is_send }
    }

    /// Queues a send, a receive or a probe, or fails it at once with `refusal`.
    #[inline]
    pub fn submit(&mut self, call: Call, waiter: Waiter, refusal: Option<Error>, out: &mut Outbox) {
        let Call { request, buffers, site } = call;
        let Selector { pattern, element, intake } = match request {
            Request::Send(Envelope { peer, tag, element }) => {
                Selector { pattern: (Some(peer), Some(tag)), element, intake: Intake::Exact }
            }
            Request::Receive(selector) => selector,
            _ => unreachable!("the engine sorts the calls"),
        };
        let size = self.members.world_ranks.len();
        if let Some(peer) = pattern.0.filter(|&peer| peer >= size) {
            // No other rank is waiting on this call, so the group goes on.
            let text = format!("there is no rank {peer} in a group of {size}");
            let error = Error::blaming(ErrorKind::InvalidInput, [self.members.world_rank()], text);
            return out.finish(waiter, Err(error));
        }
        let is_send = matches!(request, Request::Send(_));
        let serial = self.record(pattern, is_send, site);
        let wait = self.describe(serial, pattern, is_send);
        if self.is_traced {
            self.history.timer.start_message(wait, site);
        }
        self.enqueue(
            Pending { wait, site, element, intake, buffers, waiter },
            pattern,
            refusal,
            out,
        );
    }

    #[inline]
    fn enqueue(
        &mut self,
        pending: Pending,
        pattern: Pattern,
        refusal: Option<Error>,
        out: &mut Outbox,
    ) {
        let Pending { wait, intake, .. } = pending;
        pending.waiter.note_serial(wait.serial);
        if self.members.world_ranks.len() > SMALL_GROUP && self.watched.insert(wait.peer) {
            out.emit(EngineEvent::Watch(wait.peer));
        }
        match (refusal, pattern) {
            (Some(error), _) => pending.fail(&error, out),
            (None, (Some(peer), Some(_))) if intake != Intake::Probe => {
                let exchange = self.exchange(peer);
                exchange.submit(pending, out);
                // Submitting may have stashed messages, such as a send to this rank itself.
                for tag in std::mem::take(&mut exchange.stashed_tags) {
                    self.offer_to_wildcards(peer, tag, out);
                }
            }
            (None, _) => {
                self.wildcards.insert(pattern, pending);
                self.match_wildcard(wait.serial, pattern, out);
            }
        }
    }

    #[inline]
    pub fn step(&mut self, out: &mut Outbox) -> usize {
        if !self.wildcards.is_empty() || self.is_closing {
            return self.step_all(out);
        }
        let mut moved = 0;
        self.busy.retain(|peer| {
            let exchange = self.exchanges.get_mut(peer).expect("busy peers have an exchange");
            moved += exchange.step(false, out);
            exchange.stashed_tags.clear();
            exchange.is_busy = exchange.has_work() || exchange.works_in_background();
            exchange.is_busy
        });
        moved
    }

    /// A wildcard may match a message on any link. A closing rank reads all links too, or closing ranks
    /// could each wait for the next to read.
    fn step_all(&mut self, out: &mut Outbox) -> usize {
        let (mut moved, wildcards) = (0, self.wildcards.len());
        let (mut stashed, mut exhausted) = (Vec::new(), Vec::new());
        for (&peer, exchange) in &mut self.exchanges {
            mark_busy(&mut self.busy, peer, exchange);
            if self.is_closing {
                exchange.decline_offers();
            }
            let has_wildcards = self.wildcards.listen_to(peer);
            moved += exchange.step(has_wildcards, out);
            stashed.extend(
                exchange.stashed_tags.drain(..).filter(|_| has_wildcards).map(|tag| (peer, tag)),
            );
            exhausted.extend((has_wildcards && exchange.is_exhausted()).then_some(peer));
        }
        for (peer, tag) in stashed {
            self.offer_to_wildcards(peer, tag, out);
        }
        if wildcards > 0 {
            for peer in exhausted {
                self.fail_unmatchable(Some(peer), out);
            }
            self.fail_unmatchable(None, out);
        }
        moved + wildcards - self.wildcards.len()
    }

    /// Whether submitting this call may copy a large message that the rank sends to itself.
    #[inline]
    pub fn may_copy_own(&self, call: &Call) -> bool {
        let rank = self.members.rank;
        match call.request {
            Request::Send(Envelope { peer, .. }) => peer == rank && !call.is_small(),
            Request::Receive(Selector { pattern: (source, _), .. }) => {
                source.is_none_or(|it| it == rank)
                    && self.exchanges.get(&rank).is_some_and(|it| !it.stash.is_empty())
            }
            _ => false,
        }
    }

    pub fn unfinished(&self) -> usize {
        self.wildcards.len()
            + self.posted.len()
            + self.exchanges.values().flat_map(Exchange::calls).count()
    }

    pub fn traffic(&self) -> Vec<(usize, control::Exchange)> {
        let traffic = |(&peer, exchange): (&usize, &Exchange)| {
            let (sent, received) =
                exchange.wire().map_or((0, 0), |it| (it.counts.sent, it.counts.received));
            let has_unsent = !exchange.has_sent_all();
            (self.members.world_ranks.at(peer), control::Exchange { sent, received, has_unsent })
        };
        self.exchanges.iter().map(traffic).collect()
    }

    /// Offers the stashed messages from `peer` with `tag` to the wildcards that match them, oldest first.
    fn offer_to_wildcards(&mut self, peer: usize, tag: u64, out: &mut Outbox) {
        while let Some(serial) = self.wildcards.oldest_for(peer, tag)
            && self.match_wildcard(serial, (Some(peer), Some(tag)), out)
        {
            self.last_source = peer;
        }
    }

    /// Gives a wildcard a stashed message of this pattern, and says whether there was such a message.
    fn match_wildcard(&mut self, serial: u64, (source, tag): Pattern, out: &mut Outbox) -> bool {
        let held = |(&peer, exchange): (&usize, &Exchange)| Some((peer, exchange.stash.peek(tag)?));
        let found = match source {
            Some(source) => self.exchanges.get_key_value(&source).and_then(held),
            None => {
                let later = self.exchanges.range(self.last_source + 1..);
                later.chain(self.exchanges.range(..=self.last_source)).find_map(held)
            }
        };
        let Some((peer, label)) = found else { return false };
        let mut call = self.wildcards.remove(serial).expect("only waiting wildcards are matched");
        if source.is_none() {
            self.last_source = peer;
        }
        (call.wait.peer, call.wait.tag) = (self.members.world_ranks.at(peer), label.tag);
        if call.intake == Intake::Probe {
            note_match(&mut call.buffers, peer, label);
            call.finish(out);
        } else {
            self.exchange(peer).submit(call, out);
        }
        true
    }

    /// Fails the wildcards for a `source` that will send no more. With `None`, it fails the wildcards for
    /// any rank if no member will send any more.
    fn fail_unmatchable(&mut self, source: Option<usize>, out: &mut Outbox) {
        let error = match source {
            Some(peer) => self.exchanges[&peer].parting.as_ref().map(|it| it.error.clone()),
            None => self.error_once_alone(),
        };
        if let Some(error) = error {
            self.fail_wildcards(self.wildcards.with_source(source).collect(), &error, out);
        }
    }

    fn fail_wildcards(&mut self, serials: Vec<u64>, error: &Error, out: &mut Outbox) {
        let calls = serials.into_iter().filter_map(|serial| self.wildcards.remove(serial));
        calls.for_each(|call| call.fail(error, out));
    }

    /// The error of a departed member, if no other member will send again or has a message on its way.
    fn error_once_alone(&self) -> Option<Error> {
        let (rank, size) = (self.members.rank, self.members.world_ranks.len());
        let mut others = (0..size).filter(|&peer| peer != rank);
        let blamed = others.clone().next().unwrap_or(rank);
        let parting = self.exchanges.get(&blamed)?.parting.as_ref()?;
        let is_exhausted = |peer| self.exchanges.get(&peer).is_some_and(Exchange::is_exhausted);
        others.all(is_exhausted).then(|| parting.error.clone())
    }

    #[inline]
    fn busy(&self) -> impl Iterator<Item = &Exchange> {
        self.busy.iter().map(|peer| &self.exchanges[peer])
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !self.posted.is_empty() || self.has_queued_work()
    }

    #[inline]
    fn has_queued_work(&self) -> bool {
        !self.wildcards.is_empty() || !self.busy.is_empty() && self.busy().any(Exchange::has_work)
    }

    #[inline]
    pub fn works_in_background(&self) -> bool {
        !self.busy.is_empty() && self.busy().any(Exchange::works_in_background)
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
            mark_busy(&mut self.busy, peer, exchange);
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

    pub fn withdraw(&mut self, Withdrawal { pattern, ticket }: Withdrawal, out: &mut Outbox) {
        let serial = ticket.map(|it| it.serial.load(Relaxed));
        let error = Error::new(ErrorKind::Cancelled, "it was cancelled");
        let wildcards =
            serial.map_or_else(|| self.wildcards.with_pattern(pattern).collect(), |it| vec![it]);
        self.fail_wildcards(wildcards, &error, out);
        if let (Some(from), Some(tag)) = pattern
            && let Some(exchange) = self.exchanges.get_mut(&from)
        {
            exchange.withdraw(tag, serial).for_each(|call| call.fail(&error, out));
        }
    }

    /// Fails the receives that no message has matched.
    pub fn withdraw_all(&mut self, error: &Error, out: &mut Outbox) {
        self.wildcards.drain().for_each(|call| call.fail(error, out));
        let calls = self.exchanges.values_mut().flat_map(Exchange::withdraw_all);
        calls.for_each(|call| call.fail(error, out));
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        self.wildcards.drain().for_each(|call| call.fail(error, out));
        self.exchanges.values_mut().for_each(|exchange| exchange.cancel(error, out));
    }

    pub fn take_links(&mut self) -> impl Iterator<Item = Box<dyn Link>> + use<> {
        self.busy.clear();
        std::mem::take(&mut self.exchanges).into_values().filter_map(Exchange::into_link)
    }

    pub fn arm(&mut self, cx: &mut Context<'_>, out: &mut Outbox) -> Poll<()> {
        let mut busy = self.exchanges.values_mut().filter(|it| it.is_busy);
        if busy.any(|exchange| exchange.arm(cx, out).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    pub fn disarm(&mut self) {
        self.exchanges.values_mut().for_each(Exchange::disarm);
    }

    /// The exchange with a peer, which the next step will look at.
    #[inline]
    fn exchange(&mut self, peer: usize) -> &mut Exchange {
        let meter = &self.history.timer.meter;
        let new = || Exchange::new(self.members.clone(), self.generation, meter.clone(), peer);
        let exchange = self.exchanges.entry(peer).or_insert_with(new);
        mark_busy(&mut self.busy, peer, exchange);
        exchange
    }
}

#[inline]
fn mark_busy(busy: &mut Vec<usize>, peer: usize, exchange: &mut Exchange) {
    if !std::mem::replace(&mut exchange.is_busy, true) {
        busy.push(peer);
    }
}
