//! The engine runs one rank's calls in one group. It is a plain struct that holds the links and the calls.
//!
//! The engine has no thread, clock or mailbox. Its *driver* gives it [`Input`]s, calls
//! [`step`](Engine::step) for as long as that makes progress, and empties the [`Outbox`]. The
//! [data plane](data_plane) says who the driver is. Payload goes straight between the caller's buffer and
//! the link.

mod collectives;
pub(crate) mod data_plane;
mod history;
#[cfg(test)]
mod loom_tests;
mod members;
mod outbox;
mod p2p;
mod payload;
mod timer;
mod transfers;
mod wire;

/// The primitives that a data plane uses. `loom_tests` replaces them with loom's.
mod sync {
    pub(super) use std::sync::atomic::{AtomicBool, AtomicU64};

    pub(super) use parking_lot::Mutex;

    pub(super) use crate::runtime::block_until;
}

use std::sync::Arc;
use std::task::{Context, Poll};

use collectives::Collectives;
use history::CallHistory;
pub(crate) use history::SharedHistory;
pub(crate) use members::Members;
pub(crate) use outbox::{EngineEvent, Outbox, Waiter};
use p2p::{Messages, Parting};
use timer::Timer;
pub(crate) use wire::LinkCounts;
use wire::Wire;

use crate::algorithms::Planner;
use crate::call::{Buffers, Call, Callers, Meter, Posting, Withdrawal};
use crate::error::{Error, ErrorKind, Result};
use crate::protocol::control::{AwaitedMessage, Departure, Exchange};
use crate::protocol::handshake::TrafficClass;
use crate::transport::Link;

/// Something that has happened outside the engine. Ranks are in the world's numbering.
pub(crate) enum Input {
    Call(Call, Waiter),
    /// A link has opened, or could not for this reason.
    Link {
        class: TrafficClass,
        peer: usize,
        link: Result<Box<dyn Link>, String>,
    },
    Departed(Departure),
    /// A member will make no more calls, though it has not left yet.
    Closing(Departure),
    Withdraw(Withdrawal),
    /// Look for messages that no call is reading.
    ReadAhead,
    /// The group has failed. New calls are refused, but the calls made already may yet finish.
    Failed(Error),
    /// Every unfinished call ends at once, with the group's error if there is any, and otherwise with
    /// this error.
    Cancel(Error),
    /// As `Cancel`, once the calls that were made before a verdict have had their time. In a fleet, it
    /// spares the sends and receives.
    Enforce(Error),
    /// Take no more calls, and leave once the present calls are done. `close` sets `wait`, so that
    /// unmatched receives are waited for and not withdrawn.
    Leave {
        wait: bool,
    },
}

#[derive(Clone, Copy, PartialEq)]
enum Membership {
    Member,
    Leaving { wait: bool },
    Gone,
}

pub(crate) struct Engine {
    members: Members,
    collectives: Collectives,
    messages: Messages,
    pub outbox: Outbox,
    meter: Arc<Meter>,
    membership: Membership,
    has_announced_closing: bool,
    failure: Option<Error>,
    /// Whether sends and receives go on after a failure, until the rank leaves. The members of a fleet can
    /// then talk while their next group forms, which may take seconds.
    spares_messages: bool,
    is_armed: bool,
}

impl Engine {
    /// `generation` tells this group's frames from any other's.
    pub fn new(
        members: Members,
        generation: u64,
        planner: Planner,
        history: SharedHistory,
    ) -> Self {
        let meter = history.timer.meter.clone();
        let messages = Messages::new(members.clone(), generation, history.clone());
        Self {
            meter,
            outbox: Outbox::new(messages.is_traced.then(|| history.clone())),
            spares_messages: members.contact.stay.is_some(),
            collectives: Collectives::new(members.clone(), generation, planner, history),
            messages,
            members,
            membership: Membership::Member,
            has_announced_closing: false,
            failure: None,
            is_armed: false,
        }
    }

    pub fn handle(&mut self, input: Input) {
        let out = &mut self.outbox;
        self.messages.submit_posted(out);
        match input {
            Input::Call(call, waiter) => self.submit(call, waiter),
            Input::Link { .. } if self.membership == Membership::Gone => {}
            Input::Link { class, peer, link } => {
                let wire = link.map(|link| Wire::new(link, class, peer, self.meter.clone()));
                match (self.members.member(peer), class) {
                    (Some(peer), TrafficClass::Collectives) => {
                        self.collectives.transfers.connect(peer, wire, out)
                    }
                    (Some(peer), TrafficClass::Messages) => self.messages.connect(peer, wire, out),
                    (None, _) => {}
                }
            }
            Input::Departed(departure) => self.part_from(departure, true),
            Input::Closing(departure) => self.part_from(departure, false),
            Input::Withdraw(which) => self.messages.withdraw(which, out),
            Input::ReadAhead => self.messages.read_ahead(),
            Input::Failed(error) => drop(self.failure.get_or_insert(error)),
            Input::Enforce(error) if self.spares_messages => {
                self.collectives.cancel(self.failure.get_or_insert(error), out)
            }
            Input::Cancel(error) | Input::Enforce(error) => {
                self.spares_messages = false;
                let error = self.failure.get_or_insert(error);
                self.collectives.cancel(error, out);
                self.messages.cancel(error, out);
            }
            Input::Leave { wait } => {
                if std::mem::take(&mut self.spares_messages)
                    && let Some(error) = &self.failure
                {
                    self.messages.cancel(error, out);
                }
                if self.membership == Membership::Member {
                    self.membership = Membership::Leaving { wait };
                    self.messages.is_closing = true;
                }
                if !wait {
                    self.messages.withdraw_all(&Error::closed(self.members.world_rank()), out);
                }
            }
        }
    }

    /// Makes a call. If it finishes on the short path, this returns its buffers.
    /// Otherwise the call goes on as after [`Input::Call`], with the waiter that `waiter` then makes.
    ///
    /// The short path tells `goes_on` the bytes that each attempt to receive has moved, and stops when
    /// that returns false. It may wait only if the call `is_blocking`.
    #[inline]
    pub fn begin(
        &mut self,
        mut call: Call,
        is_blocking: bool,
        goes_on: impl FnMut(usize) -> bool,
        waiter: impl FnOnce() -> Waiter,
    ) -> Option<Box<Buffers>> {
        let is_short =
            if is_blocking { self.is_free() } else { self.is_healthy() && call.is_small() };
        if is_short && !call.is_message() {
            return self.collectives.run_or_submit(call, waiter, goes_on, &mut self.outbox);
        }
        if is_short && is_blocking && self.messages.run_now(&mut call, goes_on, &mut self.outbox) {
            return Some(call.buffers);
        }
        match call
            .posting()
            .filter(|it| !is_blocking && self.may_post(it, call.buffers.output.len()))
        {
            Some(posting) => self.messages.post(posting, call, waiter()),
            None => self.submit(call, waiter()),
        }
        None
    }

    #[inline(always)]
    fn may_post(&self, posting: &Posting, room: usize) -> bool {
        self.is_healthy()
            && !self.is_armed
            && self.collectives.is_idle()
            && self.messages.may_post(posting, room)
    }

    /// Does a bounded amount of whatever can be done now. Returns roughly the bytes moved, which is
    /// 0 only if nothing can happen before a link is ready or an input arrives.
    #[inline]
    pub fn step(&mut self) -> usize {
        self.messages.submit_posted(&mut self.outbox);
        let moved = self.collectives.step(&mut self.outbox) + self.messages.step(&mut self.outbox);
        if let Membership::Leaving { wait } = self.membership
            && self.collectives.is_idle()
        {
            self.go_on_leaving(wait);
        }
        moved
    }

    fn go_on_leaving(&mut self, wait: bool) {
        if !self.messages.has_work() {
            self.membership = Membership::Gone;
            let message_bytes = self.messages.bytes_sent();
            let links =
                self.collectives.transfers.take_links().chain(self.messages.take_links()).collect();
            let error = self.collectives.error().or(self.failure.as_ref()).cloned();
            self.outbox.emit(EngineEvent::Left { links, message_bytes, wait, error });
        } else if !self.has_announced_closing && self.messages.has_sent_all() {
            self.has_announced_closing = true;
            let (rank, finished) = (self.members.world_rank(), self.collectives.finished());
            let who = self.members.contact.to_string();
            let message_bytes = self.messages.bytes_sent();
            let departure = Departure { rank, who, finished, message_bytes };
            self.outbox.emit(EngineEvent::Closing(departure));
        }
    }

    fn part_from(&mut self, departure: Departure, has_left: bool) {
        let Some(peer) = self.members.member(departure.rank) else { return };
        let error = departure.error();
        self.collectives.limit(departure.finished, &error, &mut self.outbox);
        let to_us = departure.message_bytes.iter().find(|(to, _)| *to == self.members.world_rank());
        let sent = to_us.map_or(0, |&(_, bytes)| bytes);
        self.messages.part_from(peer, Parting { error, sent, has_left });
    }

    /// Whether someone must drive the engine.
    #[inline]
    pub fn needs_driver(&self) -> bool {
        !self.is_idle()
            || matches!(self.membership, Membership::Leaving { .. })
            || self.messages.works_in_background()
    }

    pub fn link_counts(&self) -> Vec<LinkCounts> {
        let wires = self.collectives.transfers.wires().chain(self.messages.wires());
        wires.map(|wire| wire.counts).collect()
    }

    /// The sends and receives that the program waits for, and whether any at all are unfinished.
    pub fn awaited_messages(&self, callers: &Callers) -> (Vec<AwaitedMessage>, bool) {
        (self.messages.awaited(callers), self.messages.has_work())
    }

    #[inline]
    pub fn has_collectives(&self) -> bool {
        !self.collectives.is_idle()
    }

    /// Whether a collective is under way, or the program is held up by a send or receive.
    pub fn is_awaited(&self, callers: &Callers) -> bool {
        self.has_collectives() || self.messages.holds_up(callers)
    }

    /// How many calls are unfinished, and the traffic with each point-to-point peer.
    pub fn inspect(&self) -> (usize, Vec<(usize, Exchange)>) {
        (self.collectives.unfinished() + self.messages.unfinished(), self.messages.traffic())
    }

    /// Arranges to wake `cx` when a link that is needed becomes ready.
    pub fn arm(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.is_armed = true;
        if self.collectives.arm(cx).is_ready() {
            Poll::Ready(())
        } else {
            self.messages.arm(cx, &mut self.outbox)
        }
    }

    #[inline]
    pub fn disarm(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.collectives.transfers.disarm();
            self.messages.disarm();
        }
    }

    #[inline]
    fn is_idle(&self) -> bool {
        self.collectives.is_idle() && !self.messages.has_work()
    }

    #[inline(always)]
    fn is_healthy(&self) -> bool {
        self.membership == Membership::Member && self.failure.is_none()
    }

    /// Whether a call may wait on the short path, where it lets no other call move.
    #[inline(always)]
    fn is_free(&self) -> bool {
        self.is_healthy() && !self.is_armed && self.is_idle()
    }

    #[inline(always)]
    fn submit(&mut self, call: Call, waiter: Waiter) {
        self.messages.submit_posted(&mut self.outbox);
        let refusal = self.failure.clone();
        // Leaving may have cancelled the calls in this rank's name, which is no failure of the group.
        let own = || self.members.world_rank();
        let is_closed = |it: &Error| it.kind() == ErrorKind::RankLeft && it.ranks() == [own()];
        if self.membership != Membership::Member && refusal.as_ref().is_none_or(is_closed) {
            let error = self.collectives.error().cloned().unwrap_or_else(|| Error::closed(own()));
            return self.outbox.finish(waiter, Err(error));
        }
        if call.is_message() {
            let refusal = refusal.filter(|_| !self.spares_messages);
            self.messages.submit(call, waiter, refusal, &mut self.outbox);
        } else {
            self.collectives.submit(call, waiter, refusal, &mut self.outbox);
        }
    }
}
