//! Sends and receives on the short path, which the exchange with each peer provides.
//!
//! A receive that is left running can take the short path too. It is only *posted*: it is noted in a list,
//! and its waiter later receives it as a blocking call would. That serves a program that posts a few
//! receives, sends, and then waits for the receives in order. Before the engine takes a step or an input,
//! or queues another call, the posted receives are submitted in the usual way.

use std::sync::Arc;

use super::peer::MAX_EAGER_BYTES;
use super::pending::{Pending, Target, note_match};
use super::{Memory, Messages, Posted};
use crate::call::{Call, Envelope, Loan, Posting, Request, Selector, Site, Stub, Ticket, crossed};
use crate::engine::outbox::{Outbox, Waiter};
use crate::protocol::control::SMALL_GROUP;
use crate::protocol::frame::Label;

impl Messages {
    /// As [`Exchange::send_now`](super::peer::Exchange::send_now).
    #[inline(always)]
    pub fn send_now(
        &mut self,
        envelope: &Envelope,
        payload: &[u8],
        site: Site,
        is_blocking: bool,
    ) -> bool {
        if self.is_traced {
            return false;
        }
        // In a large group, only a submitted call asks to hear of the peer's departure.
        let world_ranks = &self.members.world_ranks;
        if world_ranks.len() > SMALL_GROUP
            && !world_ranks.get(envelope.peer).is_some_and(|it| self.watched.contains(&it))
        {
            return false;
        }
        let is_done = self
            .exchanges
            .get_mut(&envelope.peer)
            .is_some_and(|it| it.send_now(envelope, payload, is_blocking));
        if crossed("short path sent", is_done) {
            self.record((Some(envelope.peer), Some(envelope.tag)), true, site);
        }
        is_done
    }

    /// As [`Exchange::receive_now`](super::peer::Exchange::receive_now).
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        posting: &Posting,
        target: &mut (impl Target + ?Sized),
        site: Site,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<Label> {
        let Envelope { peer, tag, .. } = posting.envelope;
        if self.is_traced || !self.exchanges.contains_key(&peer) {
            return None;
        }
        // Recording before the wait adds no latency. If the call is then submitted, it is recorded again.
        self.record((Some(peer), Some(tag)), false, site);
        let received = self.exchanges.get_mut(&peer)?.receive_now(posting, target, goes_on, out);
        crossed("short path received", received.is_some());
        received
    }

    /// As [`receive_now`](Self::receive_now), for any call. Says whether the call has finished.
    #[inline]
    pub fn run_now(
        &mut self,
        call: &mut Call,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> bool {
        let Some(posting) = call.posting() else { return false };
        let label = self.receive_now(&posting, &mut call.buffers.output, call.site, goes_on, out);
        label.map(|label| note_match(&mut call.buffers, posting.envelope.peer, label)).is_some()
    }

    /// Whether a receive with this much room may be posted now.
    #[inline(always)]
    pub fn may_post(&self, posting: &Posting, room: usize) -> bool {
        // Submitting a receive for a stashed message may send a note, which must not cut into a frame that
        // a send has just begun on the short path.
        let has_no_stash =
            self.exchanges.get(&posting.envelope.peer).is_some_and(|it| it.stash.is_empty());
        room <= MAX_EAGER_BYTES && !self.has_queued_work() && has_no_stash && !self.is_traced
    }

    /// Posts a receive that has no ticket, and returns its serial number.
    #[inline(always)]
    pub fn post_slice(&mut self, posting: &Posting, bytes: &'static mut [u8], site: Site) -> u64 {
        let serial =
            self.record((Some(posting.envelope.peer), Some(posting.envelope.tag)), false, site);
        self.posted.push_back(Posted {
            serial,
            posting: *posting,
            memory: Memory::Slice(bytes),
            site,
        });
        serial
    }

    #[inline]
    pub fn post(&mut self, posting: Posting, Call { buffers, site, .. }: Call, waiter: Waiter) {
        let serial = self.record(posting.selector().pattern, false, site);
        waiter.note_serial(serial);
        self.posted.push_back(Posted {
            serial,
            posting,
            memory: Memory::Buffers(buffers, waiter),
            site,
        });
    }

    /// Finishes the posted receive with this number, if it is the oldest and `goes_on` allows the time.
    /// Returns the message's length. Otherwise the posted receives must be [submitted](Self::submit_posted) next.
    #[inline(always)]
    pub fn collect_now(
        &mut self,
        serial: u64,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<usize> {
        let Posted { posting, memory, .. } =
            self.posted.front_mut().filter(|it| it.serial == serial)?;
        let peer = posting.envelope.peer;
        let exchange = self.exchanges.get_mut(&peer)?;
        let label = match memory {
            Memory::Slice(bytes) => exchange.receive_now(posting, &mut **bytes, goes_on, out),
            Memory::Buffers(buffers, _) => {
                exchange.receive_now(posting, &mut buffers.output, goes_on, out)
            }
        }?;
        if let Memory::Buffers(mut buffers, waiter) = self.posted.pop_front()?.memory {
            note_match(&mut buffers, peer, label);
            out.finish(waiter, Ok(buffers));
        }
        Some(label.bytes)
    }

    /// The ticket of a posted receive that has been submitted.
    pub fn take_ticket(&mut self, serial: u64) -> Arc<Ticket> {
        self.tickets.remove(&serial).expect("a posted receive is collected once")
    }

    #[inline(always)]
    pub fn submit_posted(&mut self, out: &mut Outbox) {
        while !self.posted.is_empty() {
            self.submit_oldest_posted(out);
        }
    }

    fn submit_oldest_posted(&mut self, out: &mut Outbox) {
        let Some(Posted { serial, posting, memory, site }) = self.posted.pop_front() else {
            return;
        };
        let selector @ Selector { pattern, element, intake } = posting.selector();
        let (buffers, waiter) = match memory {
            Memory::Buffers(buffers, waiter) => (buffers, waiter),
            Memory::Slice(bytes) => {
                let call =
                    Call::lending(Request::Receive(selector), Loan::default().output(bytes), site);
                let stub = Stub::of(self.tickets.entry(serial).or_insert(call.ticket()));
                (call.buffers, Waiter::Ticket(stub))
            }
        };
        let wait = self.describe(serial, pattern, false);
        self.enqueue(Pending { wait, site, element, intake, buffers, waiter }, pattern, None, out);
    }
}
