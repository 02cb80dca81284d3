//! A rank's part of tracing. It cuts the rank's journal into pieces, and decides when to deliver them. It
//! does no I/O and reads no clock.
//!
//! One sender serves all the groups that a process is in one after another. So what a lost coordinator has
//! not acknowledged goes to the next coordinator.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::clock::Estimate;
use super::store::{MAX_CALLS, Store};
use crate::call::Journal;
use crate::error::Error;
use crate::protocol::control::Welcome;
use crate::protocol::trace::{Content, Delivery, Nanos, Piece, Receipt, Reckoning, Seat, nanos};

/// The most calls in a piece, and in a journal. In a large group there are fewer.
const MAX_PIECE_CALLS: usize = 1024;
const MAX_JOURNAL_CALLS: usize = 65_536;
/// The most calls that the ranks of a group together deliver in one period.
const MAX_GROUP_CALLS: usize = 4096;
/// A rank of any group may deliver and keep at least this many calls.
const MIN_CALLS: usize = 16;
/// The most events that wait for a coordinator that does not answer.
const MAX_EVENTS: usize = 64;
/// How many of its latest pieces a rank delivers again to a new coordinator. The old coordinator may have
/// been lost before it had passed them on to the keeper.
const RECENT_PIECES: usize = 16;
/// How many round trips come before the first pieces, since the first may be slow.
const FIRST_ROUND_TRIPS: u32 = 4;
/// How often a rank with nothing to tell asks for the time.
const IDLE_PERIOD: Nanos = 1_000_000_000;

#[derive(Default)]
pub(crate) struct Sender {
    pub journal: Arc<Journal>,
    /// The name and the start of the call by which the process last tried to enter a group.
    application: (&'static str, Nanos),
    /// The number that names the process in its pieces, once it has been in a traced group.
    process: Option<u64>,
    identity: (u64, u32),
    is_newcomer: bool,
    seat: Seat,
    coordinator: u64,
    has_failed: bool,
    /// The entries, failures and departures that are not in pieces yet.
    events: VecDeque<(Seat, Nanos, Content)>,
    pieces: u64,
    recent: VecDeque<Arc<Piece>>,
    /// The shift of the last piece of calls, and the end of its last call.
    last_calls: Option<(Nanos, Nanos)>,
    deliveries: u64,
    last_sent: Nanos,
    /// The pieces of the delivery that awaits its receipt.
    unacknowledged: Option<Vec<Arc<Piece>>>,
    estimate: Option<Estimate>,
    /// The round trips to the present coordinator.
    round_trips: u32,
    is_keeper: bool,
    /// What this rank has been given as the keeper, and its own pieces that must be delivered again.
    kept: Store,
}

impl Sender {
    /// How often to [`poll`](Self::poll). In a group of any size, the coordinator gets 4,000 deliveries a
    /// second at most.
    pub fn period(size: usize) -> Duration {
        Duration::from_micros(250 * size as u64).max(Duration::from_millis(50))
    }

    /// The process begins a call, such as `join`, that may lead it into a group.
    pub fn note_application(&mut self, call: &'static str, now: Duration) {
        self.application = (call, nanos(now));
    }

    /// The process has entered a traced group. `random` names the process if this is its first.
    pub fn enter(&mut self, welcome: &Welcome, random: u64, now: Duration) {
        let Welcome { job, rank, size, host, coordinator, ref contact, .. } = *welcome;
        if self.process.is_none() {
            (self.process, self.is_newcomer) = (Some(random), welcome.lineage.epoch > 0);
            (self.identity, self.seat.first_rank) =
                (contact.identity(), contact.asked_for.unwrap_or(rank));
        }
        self.seat = Seat { job, rank, size, host, entered: nanos(now), ..self.seat };
        self.has_failed = false;
        self.journal.limit((MAX_CALLS / size).clamp(MIN_CALLS, MAX_JOURNAL_CALLS));
        for piece in self.unacknowledged.take().into_iter().flatten() {
            self.kept.insert(piece, true);
        }
        if std::mem::replace(&mut self.coordinator, coordinator) != coordinator {
            self.change_coordinator();
        }
        self.note(Content::Entered(self.application.0.to_owned(), self.application.1), now);
    }

    /// Whether the process has entered no traced group since this `job`.
    pub fn is_in(&self, job: u64) -> bool {
        self.seat.job == job
    }

    /// Whether the process has tried to enter a group after its present group.
    pub fn has_applied_again(&self) -> bool {
        self.application.1 > self.seat.entered
    }

    /// The pieces go to another coordinator from now on, which has none of the earlier pieces.
    pub fn change_coordinator(&mut self) {
        self.round_trips = 0;
        self.recent.drain(..).for_each(|piece| self.kept.insert(piece, true));
        self.kept.send_afresh();
    }

    pub fn note_failure(&mut self, error: &Error, now: Duration) {
        if !std::mem::replace(&mut self.has_failed, true) {
            self.note(Content::Failed(error.into()), now);
        }
    }

    fn note(&mut self, content: Content, now: Duration) {
        if self.events.len() == MAX_EVENTS {
            self.events.pop_front();
        }
        self.events.push_back((self.seat, nanos(now), content));
    }

    /// The delivery to send now, if there is one.
    pub fn poll(&mut self, now: Duration) -> Option<Delivery> {
        if self.unacknowledged.is_some() {
            return None;
        }
        let is_measuring = self.round_trips < FIRST_ROUND_TRIPS;
        let pieces = if is_measuring { Vec::new() } else { self.next_pieces(now) };
        let is_due = is_measuring || self.is_keeper || nanos(now) >= self.last_sent + IDLE_PERIOD;
        (is_due || !pieces.is_empty()).then(|| self.deliver(pieces, now))
    }

    /// Takes a receipt, and returns the next delivery if that should not wait for the next period.
    pub fn hear(&mut self, receipt: Receipt, now: Duration) -> Option<Delivery> {
        // During a handover, both coordinators may answer a delivery.
        self.unacknowledged.take_if(|_| receipt.serial == self.deliveries)?;
        let estimate = Estimate::new(self.last_sent, receipt.now?, nanos(now));
        let earlier = self.estimate.filter(|_| self.round_trips > 0);
        self.estimate = Some(earlier.map_or(estimate, |it| it.or(estimate)));
        self.round_trips = self.round_trips.saturating_add(1);
        self.is_keeper = receipt.copies.is_some();
        let copies = receipt.copies.unwrap_or_default();
        let has_copies = !copies.is_empty();
        copies.into_iter().for_each(|piece| self.kept.insert(piece, false));
        if self.round_trips <= FIRST_ROUND_TRIPS {
            return self.poll(now);
        }
        // Only the copies hurry. This rank's own calls keep to their pace.
        (has_copies || self.kept.has_unsent()).then(|| {
            let pieces = self.kept.next_batch();
            self.deliver(pieces, now)
        })
    }

    /// The process leaves. Returns all that it has yet to deliver.
    pub fn leave(&mut self, now: Duration) -> Vec<Delivery> {
        self.note(Content::Left, now);
        let mut deliveries = Vec::new();
        while let pieces = self.next_pieces(now)
            && !pieces.is_empty()
        {
            deliveries.push(Delivery { is_leaving: true, ..self.deliver(pieces, now) });
        }
        deliveries
    }

    /// The process leaves, and has no coordinator to deliver to. If it is the keeper, this returns all the
    /// pieces that it has, and the time at which their timeline ends.
    pub fn salvage(&mut self, now: Duration) -> Option<(Vec<Arc<Piece>>, Nanos)> {
        if !self.is_keeper {
            return None;
        }
        let recent = std::mem::take(&mut self.recent);
        let last = self.leave(now).into_iter().flat_map(|it| it.pieces);
        for piece in recent.into_iter().chain(last) {
            self.kept.insert(piece, false);
        }
        Some((self.kept.pieces(), nanos(now).saturating_add(self.shift())))
    }

    fn next_pieces(&mut self, now: Duration) -> Vec<Arc<Piece>> {
        let mut pieces = self.kept.next_batch();
        while let Some((seat, time, content)) = self.events.pop_front() {
            pieces.push(self.piece(seat, time, self.shift(), content));
        }
        let count = (MAX_GROUP_CALLS / self.seat.size).clamp(MIN_CALLS, MAX_PIECE_CALLS);
        if let Some(calls) = self.journal.take(count) {
            // A better estimate must not move a call back into the call before it.
            let mut shift = self.shift();
            if let Some(((last_shift, end), next)) = self.last_calls.zip(calls.ended.first())
                && next.start >= end
            {
                shift = shift.max(last_shift.saturating_sub(next.start - end));
            }
            self.last_calls = calls.ended.last().map(|call| (shift, call.end)).or(self.last_calls);
            pieces.push(self.piece(self.seat, nanos(now), shift, Content::Calls(calls)));
        }
        pieces
    }

    fn piece(&mut self, seat: Seat, time: Nanos, shift: Nanos, content: Content) -> Arc<Piece> {
        self.pieces += 1;
        let (process, serial) = (self.process.unwrap_or_default(), self.pieces);
        let piece = Arc::new(Piece { process, serial, seat, time, shift, content });
        if self.recent.len() == RECENT_PIECES {
            self.recent.pop_front();
        }
        self.recent.push_back(piece.clone());
        piece
    }

    fn deliver(&mut self, pieces: Vec<Arc<Piece>>, now: Duration) -> Delivery {
        self.deliveries += 1;
        (self.last_sent, self.unacknowledged) = (nanos(now), Some(pieces.clone()));
        Delivery {
            serial: self.deliveries,
            sender: self.identity,
            now: nanos(now).saturating_add(self.shift()),
            reckoning: match self.estimate {
                Some(_) => Reckoning::Measured,
                None if self.is_newcomer => Reckoning::Unknown,
                None => Reckoning::Own,
            },
            pieces,
            is_leaving: false,
        }
    }

    fn shift(&self) -> Nanos {
        self.estimate.map_or(0, |estimate| estimate.shift)
    }
}
