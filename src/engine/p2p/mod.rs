//! A group's point-to-point calls, by peer.

mod peer;

use std::collections::{BTreeMap, BTreeSet};
use std::task::{Context, Poll};

pub(super) use peer::Parting;
use peer::{Exchange, Pending};

use super::history::SharedHistory;
use super::members::Members;
use super::outbox::{Outbox, Waiter};
use super::wire::Wire;
use crate::call::{Call, Request};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::MessageWait;
use crate::transport::Link;

#[derive(Default)]
pub(super) struct Messages {
    members: Members,
    generation: u64,
    history: SharedHistory,
    exchanges: BTreeMap<usize, Exchange>,
    /// The peers with unfinished calls. Other links are not read, which holds their senders back.
    busy: BTreeSet<usize>,
    /// Receives from any rank. They take only messages that no other receive has asked for.
    wildcards: Vec<Pending>,
    /// The peer that gave one of those its last message, and so is asked last for the next.
    last_source: usize,
    departures: BTreeMap<usize, Parting>,
    next_serial: u64,
}

impl Messages {
    pub fn new(members: Members, generation: u64, history: SharedHistory) -> Self {
        Self { members, generation, history, ..Self::default() }
    }

    /// Queues a send or receive, or fails it at once with `refusal`.
    pub fn submit(&mut self, call: Call, waiter: Waiter, refusal: Option<Error>, out: &mut Outbox) {
        let (Request::Send(envelope) | Request::Receive(envelope) | Request::ReceiveAny(envelope)) =
            call.request
        else {
            unreachable!("the engine sorts the calls");
        };
        let Some(&peer) = self.members.world_ranks.get(envelope.peer) else {
            // No other rank is waiting on this call, so the group goes on.
            let size = self.members.world_ranks.len();
            let text = format!("there is no rank {} in a group of {size}", envelope.peer);
            let error = Error::blaming(ErrorKind::InvalidInput, [self.members.world_rank()], text);
            return out.finish(waiter, Err(error));
        };
        let is_send = matches!(call.request, Request::Send(_));
        let is_wildcard = matches!(call.request, Request::ReceiveAny(_));
        let peer = if is_wildcard { MessageWait::ANY_RANK } else { peer };
        let wait = MessageWait { serial: self.next_serial, peer, tag: envelope.tag, is_send };
        self.next_serial += 1;
        let pending = Pending { wait, element: envelope.element, buffers: call.buffers, waiter };
        match refusal {
            Some(error) => pending.fail(&error, out),
            None if is_wildcard => self.wildcards.push(pending),
            None => {
                self.exchange(envelope.peer).submit(pending, out);
                self.busy.insert(envelope.peer);
            }
        }
    }

    #[inline]
    pub fn step(&mut self, out: &mut Outbox) -> usize {
        if self.is_idle() { 0 } else { self.step_busy(out) }
    }

    fn step_busy(&mut self, out: &mut Outbox) -> usize {
        let mut moved = 0;
        let mut oldest = self.wildcards.first().map(|call| call.wait);
        let reads_all = oldest.is_some();
        if reads_all {
            self.busy.extend(self.exchanges.keys());
        }
        self.busy.retain(|peer| {
            let exchange = self.exchanges.get_mut(peer).expect("busy peers have an exchange");
            moved += exchange.step(self.departures.get(peer), out);
            let wait = exchange.oldest_wait();
            oldest = oldest.into_iter().chain(wait).min_by_key(|wait| wait.serial);
            reads_all || wait.is_some()
        });
        if reads_all {
            moved += self.settle_wildcards(out);
        }
        self.history.lock().message_wait = oldest.filter(|_| !self.is_idle());
        moved
    }

    /// Hands each receive from any rank to a peer that has its message, or fails it if none ever
    /// will. Returns how many that was.
    fn settle_wildcards(&mut self, out: &mut Outbox) -> usize {
        let waiting = self.wildcards.len();
        for mut call in std::mem::take(&mut self.wildcards) {
            let later = self.exchanges.range(self.last_source + 1..);
            let mut in_turn = later.chain(self.exchanges.range(..=self.last_source));
            if let Some((&peer, _)) = in_turn.find(|(_, it)| it.holds(call.wait.tag)) {
                self.last_source = peer;
                call.wait.peer = self.members.world_ranks[peer];
                call.buffers.sizes = vec![peer as u64];
                self.exchange(peer).submit(call, out);
            } else if let Some(error) = self.error_once_alone() {
                call.fail(error, out);
            } else {
                self.wildcards.push(call);
            }
        }
        waiting - self.wildcards.len()
    }

    /// A departure's error, if every other member has left and has no message on its way.
    fn error_once_alone(&self) -> Option<&Error> {
        let others = (0..self.members.world_ranks.len()).filter(|&peer| peer != self.members.rank);
        let mut partings = others.map(|peer| {
            self.departures.get(&peer).filter(|_| self.exchanges[&peer].is_exhausted())
        });
        let first = partings.next()??;
        partings.all(|parting| parting.is_some()).then_some(&first.error)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty() && self.wildcards.is_empty()
    }

    pub fn connect(&mut self, peer: usize, wire: Result<Wire, String>, out: &mut Outbox) {
        self.exchange(peer).connect(wire, out);
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.exchanges.values().filter_map(Exchange::wire)
    }

    pub fn part_from(&mut self, peer: usize, departure: Parting) {
        // The exchange notices if messages from it were lost.
        self.exchange(peer);
        self.departures.insert(peer, departure);
    }

    /// Fails the receives that no message has matched.
    pub fn withdraw_receives(&mut self, error: &Error, out: &mut Outbox) {
        self.wildcards.drain(..).for_each(|call| call.fail(error, out));
        self.exchanges.values_mut().for_each(|exchange| exchange.withdraw_receives(error, out));
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
        self.wildcards.drain(..).for_each(|call| call.fail(error, out));
        self.exchanges.values_mut().for_each(|exchange| exchange.cancel(error, out));
    }

    pub fn take_links(&mut self) -> impl Iterator<Item = Box<dyn Link>> + use<> {
        std::mem::take(&mut self.exchanges).into_values().filter_map(Exchange::into_link)
    }

    pub fn arm(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut busy = self.exchanges.iter_mut().filter(|(peer, _)| self.busy.contains(peer));
        if busy.any(|(_, exchange)| exchange.arm(cx).is_ready()) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    }

    pub fn disarm(&mut self) {
        self.exchanges.values_mut().for_each(Exchange::disarm);
    }

    fn exchange(&mut self, peer: usize) -> &mut Exchange {
        let new = || Exchange::new(self.members.clone(), self.generation, peer);
        self.exchanges.entry(peer).or_insert_with(new)
    }
}
