//! What a data plane tells the rank actor and the program about its calls, without holding up a driver.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::super::LinkCounts;
use super::DataPlane;
use crate::call::{Awaiting, Stats, Ticket};
use crate::protocol::control::{Attention, Exchange, LastCall, Report, Usage};
use crate::protocol::handshake::TrafficClass;
use crate::protocol::signature::mix;

impl DataPlane {
    pub fn report(&self) -> Report {
        let callers = &self.owner.callers;
        let attention = match [&self.blocked, &self.awaiters].map(|it| Arc::strong_count(it) > 1) {
            [false, false] => Attention::Background,
            _ if callers.count() != self.wait_began.load(Ordering::Relaxed) => Attention::Overtaken,
            [true, _] => Attention::Blocked,
            [_, true] => Attention::Awaited,
        };
        let (activity, mut seen) = (self.activity(), self.last_seen.lock());
        match self.engine.try_lock() {
            Some(engine) => (seen.awaited, seen.has_messages) = engine.awaited_messages(callers),
            None if seen.activity != activity => seen.awaited.clear(),
            None => {}
        }
        seen.activity = activity;
        Report {
            attention,
            awaited: seen.awaited.clone(),
            has_messages: seen.has_messages,
            activity,
            is_parked: self.is_parked(),
            ..self.history.report(&self.members)
        }
    }

    /// Changes whenever a call moves bytes or succeeds. Messages that arrive unasked do not change it,
    /// since they also arrive at a rank that is stuck.
    fn activity(&self) -> u64 {
        let [collectives, messages] =
            [TrafficClass::Collectives, TrafficClass::Messages].map(|it| self.meter.class(it));
        let counters =
            [&collectives.sent, &collectives.received, &messages.sent, &self.meter.taken];
        counters.into_iter().map(|it| it.get()).fold(self.history.finished(), u64::wrapping_add)
    }

    /// See [`Backend::awaiting`](crate::call::Backend::awaiting).
    #[inline]
    pub fn awaiting(&self, ticket: Option<&Arc<Ticket>>) -> Awaiting {
        if let Some(ticket) = ticket.filter(|it| it.is_message) {
            return Awaiting::message(ticket, &self.owner.callers);
        }
        self.wait_began.store(self.owner.callers.count(), Ordering::Relaxed);
        let is_blocking = ticket.is_some_and(|it| it.is_blocking);
        Awaiting::Collective(if is_blocking { &self.blocked } else { &self.awaiters }.clone())
    }

    pub fn last_call(&self) -> Option<LastCall> {
        let (count, text) = self.history.last_call()?;
        Some(LastCall { serial: mix(self.generation, count), text })
    }

    /// As [`Engine::inspect`](super::super::Engine::inspect), unless the engine is being driven or is about to be.
    pub fn inspect(&self) -> Option<(usize, Vec<(usize, Exchange)>)> {
        let engine = self.engine.try_lock()?;
        // News, such as a departure, lies in the inbox of an idle engine until its next call.
        let is_at_rest = || engine.is_idle() && !self.is_attended.load(Ordering::SeqCst);
        (!self.has_input.load(Ordering::SeqCst) || is_at_rest()).then(|| engine.inspect())
    }

    pub fn stats(&self) -> Stats {
        self.history.stats()
    }

    pub fn usage(&self, now: Duration) -> Usage {
        self.history.timer.usage(now)
    }

    /// Whether a driver is asleep, and nothing has happened that should wake it.
    pub fn is_parked(&self) -> bool {
        self.sleepers.is_occupied()
    }

    /// The links' counts, or none while the engine is being driven.
    pub fn link_counts(&self) -> Vec<LinkCounts> {
        self.engine.try_lock().map_or(Vec::new(), |engine| engine.link_counts())
    }
}
