//! The *data plane*: one group's engine and links behind a lock, which a rank lends to whoever runs a call.
//!
//! Any thread may *drive* the engine. Whoever waits for a call drives it, as [`caller`] describes, and
//! the rank's driver [`task`] drives what nobody waits for. A driver holds the lock only for a bounded
//! slice of work, and never while it sleeps, so several drivers may take turns. Everything else reaches
//! the engine through an inbox that never blocks.
//!
//! One rule ensures that every call finishes. Whoever releases the lock of an engine that needs a driver
//! must know that a waiter or the task will come back to it.

mod caller;
mod report;
mod short_path;
mod sleepers;
mod task;

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{self, Ordering};
use std::task::{Context, Poll};

use futures::channel::mpsc::UnboundedSender;
use futures::channel::oneshot;

use self::sleepers::Sleepers;
use super::sync::{AtomicBool, AtomicU64, Mutex, block_until};
use super::{CallHistory, Engine, EngineEvent, Input, Members, SharedHistory, Timer};
use crate::algorithms::{Planner, Tuning};
use crate::call::{Callers, Counter, Journal, Meter, OwnFault};
use crate::error::{Error, panic_text};
use crate::protocol::control::{AwaitedMessage, GroupId, Steering};
use crate::protocol::signature::mix;
use crate::runtime::{Clock, defer};
use crate::transport::{Pause, WaitStrategy, Waiting};

/// A driver that has moved this much lets the other tasks of its thread run.
const SLICE_BYTES: usize = 2 << 20;
/// The least that a step counts toward a slice, so that a slice of tiny steps ends too.
const MIN_STEP_BYTES: usize = 2048;

pub(crate) struct DataPlane {
    pub members: Members,
    /// A number that distinguishes this group from every other group of any job.
    generation: u64,
    /// Each task that awaits a collective holds a clone of `awaiters`, and each thread that is blocked in
    /// a collective holds a clone of `blocked`. So the reference counts show whether the program is
    /// waiting.
    awaiters: Arc<()>,
    blocked: Arc<()>,
    /// The rank's count of calls when the latest wait for a collective began.
    wait_began: atomic::AtomicU64,
    last_seen: Mutex<SeenMessages>,
    engine: Mutex<Engine>,
    history: SharedHistory,
    meter: Arc<Meter>,
    inbox: Mutex<Inbox>,
    has_input: AtomicBool,
    sleepers: Arc<Sleepers>,
    /// How many callers are driving the engine until their calls finish. It falls only under the engine's lock.
    waiters: AtomicU64,
    /// How many waits there have been, and how many of them have left the engine with nothing to do.
    waits: Counter,
    final_waits: Counter,
    /// How many futures in a row have had to hand their calls over.
    failed_assists: atomic::AtomicU32,
    /// Each unfinished call that relies on the task holds a clone.
    handed_over: Arc<()>,
    /// Whether the task has a [`Duty`] for this plane. It changes only under the inbox's lock, and is
    /// cleared only under the engine's lock too.
    is_attended: AtomicBool,
    pub owner: Arc<Owner>,
}

/// The rank, as all its data planes see it.
pub(crate) struct Owner {
    /// Sends a notice to the rank actor.
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
    pub driver: UnboundedSender<Duty>,
    /// Whether the driver task runs on the thread that makes the calls.
    pub shares_thread: bool,
    pub clock: Arc<dyn Clock>,
    pub callers: Arc<Callers>,
    /// Set in a traced job.
    pub journal: Option<Arc<Journal>>,
    pub job: u64,
    pub steering: Steering,
    pub strategy: WaitStrategy,
}

pub(crate) enum Notice {
    Event(GroupId, EngineEvent),
    /// The driver task has ended, so the actor must take over this duty.
    Undriven(Duty),
}

/// The duty to see that a data plane is driven until its calls are done.
pub(crate) struct Duty {
    plane: Option<Arc<DataPlane>>,
    /// What the callers had done when the duty arose.
    mark: Mark,
    is_last_resort: bool,
}

/// A plane's counts of waits at some moment.
#[derive(Clone, Copy)]
struct Mark {
    waits: u64,
    final_waits: u64,
}

/// What the last report found in the engine. A heartbeat cannot wait for the engine's lock, so it reuses
/// this while a driver holds the lock.
#[derive(Default)]
struct SeenMessages {
    activity: u64,
    awaited: Vec<AwaitedMessage>,
    has_messages: bool,
}

#[derive(Default)]
struct Inbox {
    inputs: Vec<Input>,
    /// Dropping this wakes the task, if it is standing by.
    alarm: Option<oneshot::Sender<()>>,
}

impl DataPlane {
    pub fn new(members: Members, owner: Arc<Owner>) -> Self {
        let (Steering { algorithm, reproducible, .. }, Members { rank, hosts, .. }) =
            (owner.steering, &members);
        let tuning = Tuning::for_medium(members.medium());
        let planner = Planner::new(*rank, hosts, tuning, algorithm, reproducible);
        let generation = mix(owner.job, members.group);
        let trace = owner.journal.clone().map(|it| (it, Arc::new(members.venue(generation))));
        let history = Arc::new(CallHistory::new(Timer::new(owner.clock.clone(), trace)));
        let meter = history.timer.meter.clone();
        Self {
            engine: Mutex::new(Engine::new(members.clone(), generation, planner, history.clone())),
            members,
            generation,
            awaiters: Arc::default(),
            blocked: Arc::default(),
            wait_began: atomic::AtomicU64::default(),
            last_seen: Mutex::default(),
            history,
            meter,
            inbox: Mutex::default(),
            has_input: AtomicBool::default(),
            sleepers: Arc::default(),
            waiters: AtomicU64::default(),
            waits: Counter::default(),
            final_waits: Counter::default(),
            failed_assists: atomic::AtomicU32::default(),
            handed_over: Arc::default(),
            is_attended: AtomicBool::default(),
            owner,
        }
    }

    /// [Enforces](Input::Enforce) a verdict before it returns, so that the count of finished calls is final.
    pub fn cancel(&self, error: Error) {
        self.post(Input::Enforce(error));
        let mut waiting = Waiting::new(self.owner.strategy);
        block_until(None, poll_fn(|cx| self.drive(cx, &mut waiting, |_, _| Some(()))));
    }

    /// Hands the engine an input, which it sees before any call made after this.
    pub fn post(&self, input: Input) {
        let mut inbox = self.inbox.lock();
        inbox.inputs.push(input);
        self.has_input.store(true, Ordering::SeqCst);
        drop(inbox);
        self.sleepers.wake_all();
    }

    /// Closes the links that arrived too late for an engine that has left.
    pub fn drop_late_links(&self) {
        self.inbox.lock().inputs.retain(|input| !matches!(input, Input::Link { .. }));
    }

    /// Drives the engine for one turn, which ends early once `outcome` returns a value. `outcome` is told
    /// the bytes that each step has moved.
    #[inline]
    fn drive<T>(
        &self,
        cx: &mut Context<'_>,
        waiting: &mut Waiting,
        outcome: impl FnMut(&mut Engine, usize) -> Option<T>,
    ) -> Poll<T> {
        let turn = |engine: &mut Engine| self.work(engine, cx, waiting, outcome);
        self.guarded(&mut self.engine.lock(), turn).unwrap_or_else(|_| {
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// Takes one `turn` with the locked engine. If the turn panics, this fails the group and returns its error.
    #[inline(always)]
    fn guarded<T>(
        &self,
        engine: &mut Engine,
        turn: impl FnOnce(&mut Engine) -> T,
    ) -> Result<T, Error> {
        let outcome = catch_unwind(AssertUnwindSafe(|| turn(engine)));
        outcome.map_err(|panic| self.fail_after_panic(engine, panic_text(&*panic)))
    }

    #[inline]
    fn work<T>(
        &self,
        engine: &mut Engine,
        cx: &mut Context<'_>,
        waiting: &mut Waiting,
        mut outcome: impl FnMut(&mut Engine, usize) -> Option<T>,
    ) -> Poll<T> {
        let mut budget = SLICE_BYTES;
        while budget > 0 {
            let moved = self.step(engine);
            let outcome = outcome(engine, moved);
            if moved > 0 || outcome.is_some() {
                self.end_wait(waiting);
            }
            if let Some(outcome) = outcome {
                // Sleepers must arm the links that we disarmed.
                self.sleepers.wake_all();
                return Poll::Ready(outcome);
            }
            if moved > 0 {
                budget = budget.saturating_sub(moved.max(MIN_STEP_BYTES));
                continue;
            }
            // The task also sees to sends and receives that nobody waits for, and those do not count. Only
            // a driver that is about to sleep has the time to look at each of them.
            let counts = |sleeps| match sleeps {
                true => Some(engine.is_awaited(&self.owner.callers)),
                false => (engine.has_collectives() || self.waiters.load(Ordering::Relaxed) > 0)
                    .then_some(true),
            };
            match self.pause(waiting, counts) {
                Pause::Spin => {}
                Pause::Yield => break,
                Pause::Defer => {
                    // A new call need not wait for the runtime's round.
                    self.sleepers.add(cx.waker());
                    defer(cx);
                    return Poll::Pending;
                }
                Pause::Park if self.park(engine, cx).is_pending() => return Poll::Pending,
                Pause::Park => {
                    self.sleepers.wake_all();
                    break;
                }
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    /// As [`Waiting::pause`], for a driver that holds the lock. `counts` is told whether the driver will
    /// sleep, and says whether the time from now on counts as waiting, if it knows.
    #[inline(always)]
    fn pause(&self, waiting: &mut Waiting, counts: impl FnOnce(bool) -> Option<bool>) -> Pause {
        let pause = waiting.pause(|| self.owner.clock.now());
        if waiting.has_read_clock() {
            self.note_pause(waiting, pause == Pause::Park, counts);
        }
        pause
    }

    #[cold]
    #[inline(never)]
    fn note_pause(
        &self,
        waiting: &Waiting,
        sleeps: bool,
        counts: impl FnOnce(bool) -> Option<bool>,
    ) {
        if let Some(waits) = counts(sleeps) {
            self.history.set_waiting(waits, sleeps, waiting.last_reading());
        }
    }

    /// Ends the wait of a driver that holds the lock, and with it the group's waiting.
    #[inline(always)]
    fn end_wait(&self, waiting: &mut Waiting) {
        let now = waiting.end();
        if self.meter.waited.is_running() {
            self.history.set_waiting(false, false, now);
        }
    }

    #[inline(always)]
    fn step(&self, engine: &mut Engine) -> usize {
        engine.disarm();
        self.deliver(engine);
        let moved = engine.step();
        self.dispatch(engine);
        moved
    }

    /// Pending if `cx` will be woken by the next input or by any link that the engine needs.
    fn park(&self, engine: &mut Engine, cx: &mut Context<'_>) -> Poll<()> {
        self.sleepers.add(cx.waker());
        if self.has_input.load(Ordering::SeqCst) {
            return Poll::Ready(());
        }
        engine.arm(&mut Context::from_waker(&self.sleepers.clone().into()))
    }

    #[inline(always)]
    fn deliver(&self, engine: &mut Engine) {
        if self.has_input.load(Ordering::Acquire) {
            self.deliver_inputs(engine);
        }
    }

    fn deliver_inputs(&self, engine: &mut Engine) {
        let mut inbox = self.inbox.lock();
        self.has_input.store(false, Ordering::Relaxed);
        let inputs = std::mem::take(&mut inbox.inputs);
        drop(inbox);
        inputs.into_iter().for_each(|input| engine.handle(input));
    }

    #[inline(always)]
    fn dispatch(&self, engine: &mut Engine) {
        if std::mem::take(&mut engine.outbox.has_news) {
            self.dispatch_news(engine);
        }
    }

    /// The events go first, so that the actor has heard of a failure before a caller can act on it.
    fn dispatch_news(&self, Engine { outbox, .. }: &mut Engine) {
        for event in outbox.events.drain(..) {
            (self.owner.notify)(Notice::Event(self.members.group, event));
        }
        outbox.answer();
        self.sleepers.wake_all();
    }

    /// A bug of ours, or a buffer whose destructor panics, aborts the group like any other panic.
    #[cold]
    fn fail_after_panic(&self, engine: &mut Engine, text: &str) -> Error {
        let reason = format!("its engine panicked: {text}");
        let error = self.members.blame_self(OwnFault::aborted(reason));
        (self.owner.notify)(Notice::Event(self.members.group, EngineEvent::Fail(error.clone())));
        let cancel = || {
            engine.handle(Input::Cancel(error.clone()));
            self.dispatch_news(engine);
        };
        if catch_unwind(AssertUnwindSafe(cancel)).is_err() {
            // The engine may still hold borrowed buffers, so no caller can be allowed to return.
            std::process::abort();
        }
        error
    }
}
