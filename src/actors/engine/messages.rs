//! A group's point-to-point calls, by peer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;

use super::peer_messages::{Exchange, Parting, Pending};
use super::wire::Wire;
use super::{Ledger, Members, Outbox, Waiter};
use crate::call::{Call, Request};
use crate::error::{Error, ErrorKind};
use crate::protocol::control::MessageWait;
use crate::transport::Link;

pub(super) struct Messages {
    members: Members,
    generation: u64,
    ledger: Arc<Mutex<Ledger>>,
    exchanges: BTreeMap<usize, Exchange>,
    /// The peers with unfinished calls. Other links are not read, which holds their senders back.
    busy: BTreeSet<usize>,
    departures: BTreeMap<usize, Parting>,
    next_serial: u64,
}

impl Messages {
    pub fn new(members: Members, generation: u64, ledger: Arc<Mutex<Ledger>>) -> Self {
        Self {
            members,
            generation,
            ledger,
            exchanges: BTreeMap::new(),
            busy: BTreeSet::new(),
            departures: BTreeMap::new(),
            next_serial: 0,
        }
    }

    /// Queues a send or receive, or fails it at once with `refusal`.
    pub fn submit(&mut self, call: Call, waiter: Waiter, refusal: Option<Error>, out: &mut Outbox) {
        let (Request::Send(envelope) | Request::Receive(envelope)) = call.request else {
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
        let wait = MessageWait { serial: self.next_serial, peer, tag: envelope.tag, is_send };
        self.next_serial += 1;
        let pending = Pending { wait, element: envelope.element, buffers: call.buffers, waiter };
        match refusal {
            Some(error) => pending.fail(&error, out),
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
        let mut oldest = None;
        self.busy.retain(|peer| {
            let exchange = self.exchanges.get_mut(peer).expect("busy peers have an exchange");
            moved += exchange.step(self.departures.get(peer), out);
            let wait = exchange.oldest_wait();
            oldest = oldest.into_iter().chain(wait).min_by_key(|wait| wait.serial);
            wait.is_some()
        });
        self.ledger.lock().message_wait = oldest;
        moved
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.busy.is_empty()
    }

    pub fn connect(&mut self, peer: usize, wire: Result<Wire, String>, out: &mut Outbox) {
        self.exchange(peer).connect(wire, out);
    }

    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.exchanges.values().filter_map(Exchange::wire)
    }

    pub fn part_from(&mut self, peer: usize, departure: Parting) {
        self.departures.insert(peer, departure);
    }

    /// Fails the receives that no message has matched.
    pub fn withdraw_receives(&mut self, error: &Error, out: &mut Outbox) {
        self.exchanges.values_mut().for_each(|exchange| exchange.withdraw_receives(error, out));
    }

    pub fn cancel(&mut self, error: &Error, out: &mut Outbox) {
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
