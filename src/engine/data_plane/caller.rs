//! How the thread that makes a call, or waits for it, drives the engine.
//!
//! A hand-over to another thread and back takes many times as long as a small call. So a call starts on
//! its caller's thread, and a thread that waits for a call becomes a *waiter*, which drives the engine
//! itself. A future may hold up its executor only for a moment, and then hands its call over to the task.

use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use super::super::sync::block_until;
use super::super::{Engine, Input, Waiter};
use super::{DataPlane, MIN_STEP_BYTES, SLICE_BYTES};
use crate::call::{Buffers, Call, MAX_SMALL_BYTES, Reply, Stub, Ticket};
use crate::error::Result;
use crate::transport::{Pause, Waiting};

/// How long a future may wait on its executor's thread. It is several times what a hand-over takes, so
/// that a rank whose last call was handed over does not make its peers hand over their next call.
const ASSIST: Duration = Duration::from_micros(100);
/// While futures wait in vain, as when all ranks share one thread, they try less and less often. At least
/// one future in this many tries.
const MAX_ASSIST_PERIOD: u32 = 64;

impl DataPlane {
    /// Makes a call and drives the engine on this thread until it is done.
    #[inline]
    pub fn run(self: &Arc<Self>, call: Call) -> Result<Box<Buffers>> {
        self.owner.callers.note_call();
        let mut waiting = Waiting::new(self.owner.strategy);
        let (site, is_message, mut ticket) = (call.site, call.is_message(), None);
        let mut waiter =
            || Waiter::Ticket(Stub::of(ticket.insert(Ticket::new(site, is_message, true))));
        match self.engine.try_lock() {
            Some(mut engine) => {
                if let Some(buffers) =
                    self.begin(&mut engine, call, true, self.patience(&mut waiting), waiter)?
                {
                    return Ok(buffers);
                }
            }
            None => self.post(Input::Call(call, waiter())),
        }
        self.finish(&ticket.expect("an unfinished call has a waiter"), waiting)
    }

    /// Drives the engine until a blocking call is done.
    pub(super) fn finish(
        self: &Arc<Self>,
        ticket: &Arc<Ticket>,
        waiting: Waiting,
    ) -> Result<Box<Buffers>> {
        let _awaiting = self.awaiting(Some(ticket));
        self.drive_until(&[ticket], None, waiting);
        ticket.take()
    }

    /// Lets the short path wait until it is time to sleep, or until an input arrives.
    #[inline(always)]
    pub(super) fn patience(&self, waiting: &mut Waiting) -> impl FnMut(usize) -> bool {
        #[inline(always)]
        move |moved| {
            // No other call is under way, so only this wait can have started the stopwatch.
            if moved > 0 && waiting.has_read_clock() {
                self.end_wait(waiting);
            } else if moved > 0 {
                waiting.end();
            }
            moved > 0
                || !self.has_input.load(Relaxed)
                    && self.pause(waiting, |_| Some(true)) != Pause::Park
        }
    }

    /// Starts a call, and does only what needs no waiting.
    #[inline]
    pub fn start(self: &Arc<Self>, call: Call) -> Arc<Ticket> {
        self.owner.callers.note_call();
        let ticket = call.ticket();
        let waiter = || Waiter::Ticket(Stub::of(&ticket));
        let engine = self.engine.try_lock();
        let is_slow = engine.as_ref().is_some_and(|it| it.messages.may_copy_own(&call));
        let Some(mut engine) = engine.filter(|_| !is_slow) else {
            if is_slow {
                ticket.keep(&self.handed_over);
            }
            self.request(Input::Call(call, waiter()));
            return ticket;
        };
        match self.begin(&mut engine, call, false, |moved| moved > 0, waiter).transpose() {
            Some(outcome) if !ticket.is_finished() => ticket.finish(outcome),
            // Sleepers must arm the links that this call needs.
            _ => self.sleepers.wake_all(),
        }
        self.release(engine);
        ticket
    }

    /// Makes a call that the task sees through.
    pub fn submit(self: &Arc<Self>, call: Call, reply: Reply) {
        self.owner.callers.note_call();
        let guard = self.handed_over.clone();
        let reply = move |outcome| {
            drop(guard);
            reply(outcome);
        };
        self.request(Input::Call(call, Waiter::Reply(Box::new(reply))));
    }

    /// Drives the engine on this thread until one of these calls is done, or until `limit` has passed.
    #[inline]
    pub fn wait(self: &Arc<Self>, tickets: &[&Arc<Ticket>], limit: Option<Duration>) {
        if let ([ticket], None) = (tickets, limit)
            && ticket.is_message
        {
            self.collect_ticket(ticket);
            if ticket.is_finished() {
                return;
            }
        }
        let awaiting = |ticket: &&Arc<Ticket>| self.awaiting(Some(ticket));
        let Some((first, others)) = tickets.split_first() else { return };
        let _awaiting = (awaiting(first), Vec::from_iter(others.iter().map(awaiting)));
        self.drive_until(tickets, limit, Waiting::new(self.owner.strategy));
    }

    /// Does what needs no waiting, unless another driver is at work.
    pub fn advance(self: &Arc<Self>) {
        self.drive_briefly(SLICE_BYTES, |moved| moved > 0);
    }

    /// Drives the engine for a future, and hands its call over if that takes more than a moment.
    #[inline]
    pub fn assist(self: &Arc<Self>, ticket: &Ticket) {
        let mut waiting = Waiting::new(self.owner.strategy);
        let failures = self.failed_assists.load(Relaxed);
        let may_wait = failures.is_power_of_two() || failures.is_multiple_of(MAX_ASSIST_PERIOD);
        let mut goes_on = || match self.pause(&mut waiting, |_| Some(true)) {
            Pause::Spin => true,
            // A task on this very thread takes over at no cost, and lets the thread's other tasks run.
            Pause::Yield => !self.owner.shares_thread && waiting.elapsed() < ASSIST,
            Pause::Defer | Pause::Park => false,
        };
        let goes_on = |moved| !ticket.is_finished() && (moved > 0 || may_wait && goes_on());
        self.drive_briefly(MAX_SMALL_BYTES, goes_on);
        if ticket.is_finished() {
            self.failed_assists.store(0, Relaxed);
        } else {
            self.failed_assists.store(failures.wrapping_add(1), Relaxed);
            self.hand_over(ticket);
        }
    }

    /// Has the task drive the engine without delay until this call is done.
    pub fn hand_over(self: &Arc<Self>, ticket: &Ticket) {
        ticket.keep(&self.handed_over);
        if !ticket.is_finished() {
            self.urge();
        }
    }

    /// As [`Engine::begin`].
    #[inline(always)]
    fn begin(
        &self,
        engine: &mut Engine,
        call: Call,
        is_blocking: bool,
        goes_on: impl FnMut(usize) -> bool,
        waiter: impl FnOnce() -> Waiter,
    ) -> Result<Option<Box<Buffers>>> {
        self.guarded(engine, |engine| {
            self.deliver(engine);
            let finished = engine.begin(call, is_blocking, goes_on, waiter);
            self.dispatch(engine);
            finished
        })
    }

    #[inline]
    fn drive_until(
        self: &Arc<Self>,
        tickets: &[&Arc<Ticket>],
        limit: Option<Duration>,
        mut waiting: Waiting,
    ) {
        let (mut wait, mut must_urge) = (Some(Wait::begin(self)), false);
        let mut outcome = |engine: &mut Engine, _| {
            let is_done = tickets.iter().any(|ticket| ticket.is_finished());
            is_done.then(|| must_urge = wait.take().is_some_and(|wait| wait.end(engine)))
        };
        block_until(limit, poll_fn(|cx| self.drive(cx, &mut waiting, &mut outcome)));
        self.urge_if(must_urge);
    }

    /// Takes steps while `goes_on` allows, and until they have moved `budget` bytes. It does nothing if
    /// the engine is locked, or if another thread must drive it anyway.
    #[inline]
    fn drive_briefly(self: &Arc<Self>, mut budget: usize, mut goes_on: impl FnMut(usize) -> bool) {
        let is_free = self.owner.shares_thread || !self.is_handed_over();
        let Some(mut engine) = is_free.then(|| self.engine.try_lock()).flatten() else {
            return self.waits.add(1);
        };
        let wait = Wait::begin(self);
        // A panic has failed the calls, and their tickets say so.
        let _ = self.guarded(&mut engine, |engine| {
            while budget > 0 {
                let moved = self.step(engine);
                if self.meter.waited.is_running() && (moved > 0 || !engine.needs_driver()) {
                    self.history.set_waiting(false, false, None);
                }
                budget =
                    budget.saturating_sub(if moved > 0 { moved.max(MIN_STEP_BYTES) } else { 0 });
                if !goes_on(moved) {
                    break;
                }
            }
        });
        // Sleepers must arm the links that we disarmed.
        self.sleepers.wake_all();
        let must_urge = wait.end(&engine);
        drop(engine);
        self.urge_if(must_urge);
    }
}

/// Counts its thread as a waiter. The task leaves the engine to waiters, so the last of them has to call
/// the task back if there is work left.
struct Wait<'a>(&'a Arc<DataPlane>);

impl<'a> Wait<'a> {
    #[inline]
    fn begin(plane: &'a Arc<DataPlane>) -> Self {
        plane.waits.add(1);
        plane.waiters.fetch_add(1, SeqCst);
        Self(plane)
    }

    /// Ends a wait whose thread holds the engine's lock. Says whether the task must be urged once that lock
    /// has been released.
    #[inline]
    #[must_use]
    fn end(self, engine: &Engine) -> bool {
        std::mem::ManuallyDrop::new(self).leave(engine)
    }

    /// Says whether the task must be urged.
    #[inline]
    fn leave(&self, engine: &Engine) -> bool {
        let was_last = self.0.waiters.fetch_sub(1, SeqCst) == 1;
        self.0.final_waits.add((!engine.needs_driver()).into());
        was_last && self.0.is_neglected(engine)
    }
}

/// A wait that has given up, or is being unwound, does not hold the lock.
impl Drop for Wait<'_> {
    fn drop(&mut self) {
        let engine = self.0.engine.lock();
        if !engine.has_collectives() {
            self.0.history.set_waiting(false, false, None);
        }
        let must_urge = self.leave(&engine);
        drop(engine);
        self.0.urge_if(must_urge);
    }
}
