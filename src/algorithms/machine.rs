//! Runs an algorithm's steps as early as their data allows.

use std::collections::VecDeque;

use super::Algorithm;
use super::step::{Direction, Landing, Local, Round, Span, Step, Transfer};
use crate::call::crossed;

/// The most transfers that one call has under way.
const MAX_IN_FLIGHT: usize = 64;
/// Longer copies are cut up, so that whoever drives the machine can pause between the pieces.
const MAX_COPY_BYTES: usize = 1 << 20;

/// Numbers a machine's transfers in the order they start.
pub(crate) type Ticket = u64;

/// The message that drives a machine: this transfer is complete.
pub(crate) struct StepDone(pub Ticket);

/// What a machine asks for.
pub(crate) enum Action {
    /// Start this transfer, behind earlier transfers in the same direction with the same peer, and
    /// answer with [`StepDone`].
    Start(Ticket, Transfer),
    /// Do this local step before polling again.
    Perform(Local),
}

/// One call's state machine. After [`start`](Self::start) and after each
/// [`handle`](Self::handle), call [`poll_step`](Self::poll_step) until it gives `None`.
///
/// Steps start in program order, and a step waits while an earlier transfer reads bytes that the step
/// writes, or writes bytes that the step uses. So the result never depends on the order in which
/// transfers finish.
#[derive(Default)]
pub(crate) struct Machine {
    algorithm: Option<Box<dyn Algorithm>>,
    upcoming: VecDeque<Step>,
    in_flight: Vec<(Ticket, Transfer)>,
    next_ticket: Ticket,
}

impl Machine {
    /// Begins a call. A finished machine may be started again, which saves its allocations.
    pub fn start(&mut self, algorithm: Box<dyn Algorithm>) {
        debug_assert!(self.is_finished());
        self.algorithm = Some(algorithm);
        self.next_ticket = 0;
    }

    /// The next thing that may be done now, if any.
    #[inline]
    pub fn poll_step(&mut self, sizes: &[u64]) -> Option<Action> {
        loop {
            let Some(&step) = self.upcoming.front() else {
                let round = &mut Round { steps: &mut self.upcoming, sizes };
                if !self.algorithm.as_mut()?.advance(round) {
                    self.algorithm = None;
                }
                continue;
            };
            if !self.may_start(&step) {
                return None;
            }
            self.upcoming.pop_front();
            match step {
                Step::Wait => {}
                Step::Local(local) => return Some(Action::Perform(self.first_piece_of(local))),
                Step::Transfer(transfer) => {
                    let ticket = self.next_ticket;
                    self.next_ticket += 1;
                    self.in_flight.push((ticket, transfer));
                    return Some(Action::Start(ticket, transfer));
                }
            }
        }
    }

    #[inline]
    pub fn handle(&mut self, StepDone(ticket): StepDone) {
        let position = self.in_flight.iter().position(|&(started, _)| started == ticket);
        self.in_flight.remove(position.expect("only started transfers finish"));
    }

    /// Whether every step has started. From then on the next call's frames may queue up behind.
    pub fn has_started_all(&self) -> bool {
        self.algorithm.is_none()
    }

    pub fn is_finished(&self) -> bool {
        self.has_started_all() && self.in_flight.is_empty()
    }

    /// The oldest transfer under way.
    pub fn waiting_for(&self) -> Option<Transfer> {
        self.in_flight.first().map(|&(_, transfer)| transfer)
    }

    #[inline]
    fn may_start(&self, step: &Step) -> bool {
        match *step {
            _ if self.in_flight.is_empty() => true,
            Step::Wait | Step::Local(Local::Resize { .. } | Local::Merge) => false,
            Step::Local(
                Local::Copy { from, to }
                | Local::Encode { from, to, .. }
                | Local::Decode { from, to, .. },
            ) => !self.receives().any(|span| span.overlaps(from)) && self.is_unused(to, None),
            Step::Local(Local::Combine { operands, .. }) => self.is_unused(operands, None),
            Step::Transfer(_)
                if crossed("MAX_IN_FLIGHT", self.in_flight.len() == MAX_IN_FLIGHT) =>
            {
                false
            }
            Step::Transfer(Transfer { span, direction, .. }) => match direction {
                // An empty frame, as in a barrier, overlaps nothing. Yet it tells its receiver that we
                // have heard from other ranks. So an empty send waits for all earlier receives, and every
                // send waits for an earlier empty receive.
                Direction::Send => !self
                    .receives()
                    .any(|arriving| arriving.len == 0 || span.len == 0 || arriving.overlaps(span)),
                Direction::Receive(Landing::ReduceBehindSend) => {
                    self.is_unused(span, Some(self.next_ticket - 1))
                }
                Direction::Receive(_) => self.is_unused(span, None),
            },
        }
    }

    fn receives(&self) -> impl Iterator<Item = Span> {
        let transfers = self.in_flight.iter().map(|(_, transfer)| transfer);
        transfers.filter(|transfer| transfer.direction != Direction::Send).map(|t| t.span)
    }

    fn is_unused(&self, span: Span, except: Option<Ticket>) -> bool {
        self.in_flight.iter().all(|&(ticket, t)| Some(ticket) == except || !t.span.overlaps(span))
    }

    fn first_piece_of(&mut self, local: Local) -> Local {
        match local {
            Local::Copy { from, to } if crossed("MAX_COPY_BYTES", from.len > MAX_COPY_BYTES) => {
                let rest =
                    Local::Copy { from: from.from(MAX_COPY_BYTES), to: to.from(MAX_COPY_BYTES) };
                self.upcoming.push_front(Step::Local(rest));
                Local::Copy {
                    from: from.window(0, MAX_COPY_BYTES),
                    to: to.window(0, MAX_COPY_BYTES),
                }
            }
            whole => whole,
        }
    }
}
