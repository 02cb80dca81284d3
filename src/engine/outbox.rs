//! The engine's outputs: the outcomes of calls, and events for the rank actor.

use std::sync::atomic::Ordering::Relaxed;

use super::history::SharedHistory;
use super::members::Members;
use crate::call::{Buffers, Reply, Stub};
use crate::error::{Error, Result};
use crate::protocol::control::{Departure, LostLink, MessageBytes, Symptom};
use crate::protocol::handshake::TrafficClass;
use crate::transport::Link;

/// Who gets a call's outcome.
pub(crate) enum Waiter {
    Ticket(Stub),
    Reply(Reply),
}

impl Waiter {
    /// Tells a ticket the number that its send or receive has been given.
    #[inline]
    pub(super) fn note_serial(&self, serial: u64) {
        if let Self::Ticket(Stub(ticket)) = self {
            ticket.serial.store(serial, Relaxed);
        }
    }
}

/// Work for the rank's actor. Ranks are in the world's numbering.
pub(crate) enum EngineEvent {
    Dial {
        class: TrafficClass,
        peer: usize,
    },
    Symptom(Symptom),
    /// The group must fail. The affected calls wait for the verdict, so that every rank gives the same
    /// cause.
    Fail(Error),
    /// Like `Fail`, for a link that is certainly lost, so that the coordinator need not probe its ends.
    LinkLost(LostLink),
    /// Ask to be told when this member of a large group leaves, because a send or receive is waiting on
    /// it. For a receive from any rank, the number is `MessageWait::ANY_RANK`, which stands for every
    /// member.
    Watch(usize),
    /// A call has failed with this error, because a member left without making that call.
    Overran(Error),
    /// Sends have returned before their messages have gone out, so the driver task must send the messages.
    Backlog,
    /// The engine will leave once its sends and receives are matched or refused.
    Closing(Departure),
    /// The engine has no more calls and will take none. `error` is what its calls had run into.
    Left {
        links: Vec<Box<dyn Link>>,
        message_bytes: MessageBytes,
        wait: bool,
        error: Option<Error>,
    },
}

#[derive(Default)]
pub(crate) struct Outbox {
    pub events: Vec<EngineEvent>,
    outcomes: Vec<(Waiter, Result<Box<Buffers>>)>,
    /// Whether anything was added since the driver last cleared this.
    pub has_news: bool,
    /// Set if sends and receives go on a timeline.
    traced: Option<SharedHistory>,
}

impl Outbox {
    pub(super) fn new(traced: Option<SharedHistory>) -> Self {
        Self { traced, ..Self::default() }
    }

    /// As [`finish`](Self::finish), for the send or receive with this serial number.
    #[inline(always)]
    pub(super) fn finish_message(
        &mut self,
        serial: u64,
        waiter: Waiter,
        outcome: Result<Box<Buffers>>,
    ) {
        if let Some(history) = &self.traced {
            history.timer.end_message(serial, outcome.as_ref().err());
        }
        self.finish(waiter, outcome);
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, waiter: Waiter, outcome: Result<Box<Buffers>>) {
        self.has_news = true;
        self.outcomes.push((waiter, outcome));
    }

    /// Gives the outcomes of the calls that have ended to their waiters.
    #[inline]
    pub fn answer(&mut self) {
        for (waiter, outcome) in self.outcomes.drain(..) {
            match waiter {
                Waiter::Ticket(stub) => stub.finish(outcome),
                Waiter::Reply(reply) => reply(outcome),
            }
        }
    }

    pub(super) fn emit(&mut self, event: EngineEvent) {
        self.has_news = true;
        self.events.push(event);
    }

    /// Reports trouble on the link to a member.
    pub(super) fn suspect(
        &mut self,
        members: &Members,
        peer: usize,
        call: Option<u64>,
        reason: String,
    ) {
        let peer = members.world_ranks.at(peer);
        self.emit(EngineEvent::Symptom(Symptom { group: members.group, peer, call, reason }));
    }
}
