//! The driver task, which keeps moving the calls that nobody drives.
//!
//! Starting a call *summons* the task, unless it has been summoned already. If the task then finds that
//! nobody waits for the call, it takes over at once. If it finds that the callers wait for their calls
//! themselves, it *stands by*: it sleeps, and looks again after a short time. So a program that starts
//! and waits in a loop wakes no thread for each call, and a program that computes while its calls run has
//! them driven without delay. The task's duty ends when the calls do, so an idle rank sets no timer.

use std::future::poll_fn;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::select;

use super::super::sync::block_until;
use super::super::{Engine, Input};
use super::{DataPlane, Duty, Mark, Notice};
use crate::call::MAX_SMALL_BYTES;
use crate::error::Error;
use crate::runtime::spawn_or_run;
use crate::transport::Waiting;

/// How long the task sleeps while it stands by. Each look takes a core from a rank for some microseconds.
const STANDBY: Duration = Duration::from_millis(1);

#[derive(PartialEq)]
enum Next {
    StandBy,
    EndDuty,
}

impl Duty {
    pub async fn run(mut self) {
        if let Some(plane) = &self.plane {
            plane.attend(self.mark).await;
        }
        self.plane = None;
    }
}

/// A task that ends drops its channel and its futures without telling anyone. So a duty that is dropped
/// undone passes itself on to the actor, and no call is ever left waiting.
impl Drop for Duty {
    fn drop(&mut self) {
        let Some(plane) = self.plane.take() else { return };
        if self.is_last_resort {
            // The rank has left, so the calls can only be refused, and that does not block for long.
            plane.post(Input::Cancel(Error::closed(plane.members.world_rank())));
            let is_locked = plane.engine.try_lock().is_none();
            let refuse_calls = move || _ = block_until(None, plane.drive_to_the_end());
            // The lock's holder may be this very thread, if a buffer's destructor has made the call.
            if is_locked { drop(spawn_or_run(refuse_calls)) } else { refuse_calls() }
        } else {
            let duty = Self { plane: Some(plane.clone()), mark: self.mark, is_last_resort: true };
            (plane.owner.notify)(Notice::Undriven(duty));
        }
    }
}

impl DataPlane {
    /// As [`post`](Self::post), for an input that the task must then see through.
    pub fn request(self: &Arc<Self>, input: Input) {
        self.post(input);
        self.urge();
    }

    /// Releases the engine's lock, and summons the task if the engine needs it.
    #[inline(always)]
    pub(super) fn release(self: &Arc<Self>, engine: impl Deref<Target = Engine>) {
        let must_urge = self.is_neglected(&engine);
        drop(engine);
        self.urge_if(must_urge);
    }

    /// Whether the engine needs a driver, and the task has no duty for it.
    #[inline(always)]
    pub(super) fn is_neglected(&self, engine: &Engine) -> bool {
        !self.is_attended.load(Relaxed) && engine.needs_driver()
    }

    /// The caller must have released the engine's lock. If the rank has left, urging the task refuses the
    /// rank's calls, and that needs the lock. With the lock still held, a new thread would have to refuse
    /// them, and a simulation cannot keep a real thread in step.
    #[inline(always)]
    pub(super) fn urge_if(self: &Arc<Self>, must_urge: bool) {
        if must_urge {
            self.urge();
        }
    }

    /// Has the task look at the engine now, even if it is standing by.
    pub(super) fn urge(self: &Arc<Self>) {
        let mut inbox = self.inbox.lock();
        let (alarm, was_attended) = (inbox.alarm.take(), self.is_attended.load(Relaxed));
        self.is_attended.store(true, SeqCst);
        drop((inbox, alarm));
        if !was_attended {
            let duty = Duty { plane: Some(self.clone()), mark: self.mark(), is_last_resort: false };
            let _ = self.owner.driver.unbounded_send(duty);
        }
    }

    /// Drives the engine until no call or leave is outstanding.
    pub async fn drive_to_the_end(&self) {
        let _never_stands_by = self.handed_over.clone();
        self.take_over(self.mark()).await;
    }

    #[inline]
    pub(super) fn is_handed_over(&self) -> bool {
        Arc::strong_count(&self.handed_over) > 1
    }

    fn mark(&self) -> Mark {
        Mark { waits: self.waits.get(), final_waits: self.final_waits.get() }
    }

    /// A task on the callers' thread is cheap to wake, and may have no timers.
    fn may_stand_by(&self) -> bool {
        !(self.owner.shares_thread || self.is_handed_over() || self.has_input.load(SeqCst))
    }

    async fn attend(&self, mut mark: Mark) {
        loop {
            let is_driven = self.final_waits.get() != mark.final_waits
                || self.waiters.load(SeqCst) > 0 && !self.is_parked();
            let is_needless = is_driven && self.may_stand_by();
            if !is_needless && self.take_over(mark).await == Next::EndDuty {
                return;
            }
            mark = self.mark();
            self.stand_by().await;
        }
    }

    async fn stand_by(&self) {
        let (alarm, rung) = oneshot::channel();
        // The alarm is set first, so that nothing is missed between the check and the sleep.
        self.inbox.lock().alarm = Some(alarm);
        if self.may_stand_by() {
            select(rung, self.owner.clock.sleep(STANDBY)).await;
        }
    }

    /// Drives the engine until it has nothing to do, or until a waiter can go on in our place.
    async fn take_over(&self, mark: Mark) -> Next {
        let (mut waiting, mut total) = (Waiting::new(self.owner.strategy), 0usize);
        let mut is_done = |engine: &mut Engine, moved| {
            total = total.saturating_add(moved);
            if engine.needs_driver() && (self.is_handed_over() || self.waiters.load(SeqCst) == 0) {
                return None;
            }
            let inbox = self.inbox.lock();
            inbox.inputs.is_empty().then(|| {
                // If we were moving much data, the waiter is to summon us as soon as it leaves.
                let has_callers = self.waits.get() != mark.waits && total < MAX_SMALL_BYTES;
                if has_callers && self.may_stand_by() {
                    return Next::StandBy;
                }
                self.is_attended.store(false, SeqCst);
                Next::EndDuty
            })
        };
        poll_fn(|cx| self.drive(cx, &mut waiting, &mut is_done)).await
    }
}
