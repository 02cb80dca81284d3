//! Sends and receives on the short path, which the exchange with each peer provides.
//!
//! A receive that is left running can take the short path too. It is only *posted*: it is noted in a list,
//! and its waiter later receives it as a blocking call would. That serves a program that posts a few
//! receives, sends, and then waits for the receives in order. Before anything else happens in the engine,
//! the posted receives are submitted in the usual way.

use std::sync::Arc;

use super::peer::MAX_EAGER_BYTES;
use super::pending::Pending;
use super::{Messages, Posted};
use crate::call::{Call, Envelope, Loan, Posting, Request, Site, Stub, Ticket, crossed};
use crate::engine::outbox::{Outbox, Waiter};

impl Messages {
    /// As [`Exchange::send_now`](super::peer::Exchange::send_now).
    #[inline(always)]
    pub fn send_now(&mut self, envelope: &Envelope, payload: &[u8], site: Site) -> bool {
        let is_done =
            self.exchanges.get_mut(&envelope.peer).is_some_and(|it| it.send_now(envelope, payload));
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
        buffer: &mut [u8],
        site: Site,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<usize> {
        let Envelope { peer, tag, .. } = posting.envelope;
        if !self.exchanges.contains_key(&peer) {
            return None;
        }
        // While we wait, this costs nothing. A call that is then submitted is recorded again, which does no harm.
        self.record((Some(peer), Some(tag)), false, site);
        let received = self.exchanges.get_mut(&peer)?.receive_now(posting, buffer, goes_on, out);
        crossed("short path received", received.is_some());
        received
    }

    /// As [`Backend::post`](crate::call::Backend::post).
    #[inline(always)]
    pub fn post(
        &mut self,
        posting: &Posting,
        buffer: &'static mut [u8],
        site: Site,
    ) -> Result<u64, &'static mut [u8]> {
        let Posting { envelope: Envelope { peer, tag, element }, intake } = *posting;
        if buffer.len() > MAX_EAGER_BYTES
            || self.has_queued_work()
            || !self.exchanges.contains_key(&peer)
        {
            return Err(buffer);
        }
        let serial = self.record((Some(peer), Some(tag)), false, site);
        let posting = Posting { envelope: Envelope { peer, tag, element }, intake };
        self.posted.push_back(Posted { serial, posting, buffer, site });
        Ok(serial)
    }

    /// Finishes the posted receive with this number, if it is the oldest and `goes_on` allows the time.
    /// Otherwise the posted receives must be [submitted](Self::submit_posted) next.
    #[inline(always)]
    pub fn collect_now(
        &mut self,
        serial: u64,
        goes_on: impl FnMut(usize) -> bool,
        out: &mut Outbox,
    ) -> Option<usize> {
        let Posted { posting, buffer, .. } =
            self.posted.front_mut().filter(|it| it.serial == serial)?;
        let bytes = self
            .exchanges
            .get_mut(&posting.envelope.peer)?
            .receive_now(posting, buffer, goes_on, out)?;
        self.posted.pop_front();
        Some(bytes)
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
        let Some(Posted { serial, posting, buffer, site }) = self.posted.pop_front() else {
            return;
        };
        let selector = posting.selector();
        let call = Call::lending(Request::Receive(selector), Loan::default().output(buffer), site);
        let waiter = Waiter::Ticket(Stub::of(self.tickets.entry(serial).or_insert(call.ticket())));
        let wait = self.describe(serial, selector.pattern, false);
        let (element, intake, buffers) = (selector.element, selector.intake, call.buffers);
        self.enqueue(
            Pending { wait, site, element, intake, buffers, waiter },
            selector.pattern,
            None,
            out,
        );
    }
}
