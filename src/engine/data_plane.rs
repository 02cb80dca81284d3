//! The *data plane*: one group's engine and links behind a lock, which a rank lends to whoever runs a call.
//!
//! Any thread may *drive* the engine. The driver task drives it for async calls, and a blocking caller
//! drives it for its own call. A driver holds the lock only for a bounded slice of work, and never while
//! it sleeps, so several drivers may take turns. Everything else reaches the engine through an inbox that
//! never blocks.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Context, Poll, Wake, Waker};

use futures::channel::mpsc::UnboundedSender;

use super::sync::{AtomicBool, Mutex, block_on};
use super::{Engine, EngineEvent, Input, LinkCounts, Members, Outbox, SharedHistory};
use crate::algorithms::{Planner, Tuning};
use crate::call::{Buffers, Call, Callers, Meter, OwnFault, Reply, Stats};
use crate::error::{Error, Result, panic_text};
use crate::protocol::control::{
    Attention, AwaitedMessage, Exchange, GroupId, LastCall, Report, Steering,
};
use crate::protocol::handshake::TrafficClass;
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
    wait_began: AtomicU64,
    last_seen: Mutex<SeenMessages>,
    engine: Mutex<Engine>,
    history: SharedHistory,
    meter: Arc<Meter>,
    inbox: Mutex<Inbox>,
    has_input: AtomicBool,
    sleepers: Arc<Sleepers>,
    pub owner: Arc<Owner>,
}

/// The rank, as all its data planes see it.
pub(crate) struct Owner {
    /// Sends a notice to the rank actor.
    pub notify: Box<dyn Fn(Notice) + Send + Sync>,
    pub driver: UnboundedSender<Duty>,
    pub clock: Arc<dyn Clock>,
    pub callers: Arc<Callers>,
    pub job: u64,
    pub steering: Steering,
    pub strategy: WaitStrategy,
}

pub(crate) enum Notice {
    Event(GroupId, EngineEvent),
    /// The driver task has ended, so the actor must take over this duty.
    Undriven(Duty),
}

/// The duty to drive a data plane until its async calls are done.
///
/// A task that ends drops its channel and its futures without telling anyone. So a duty that is dropped
/// undone passes itself on to the actor, and no call is ever left waiting.
pub(crate) struct Duty {
    plane: Option<Arc<DataPlane>>,
    is_last_resort: bool,
}

impl Duty {
    pub async fn run(mut self) {
        if let Some(plane) = &self.plane {
            plane.attend().await;
        }
        self.plane = None;
    }
}

impl Drop for Duty {
    fn drop(&mut self) {
        let Some(plane) = self.plane.take() else { return };
        if self.is_last_resort {
            // The rank has left, so the calls can only be refused, and that does not block for long.
            plane.post(Input::Cancel(Error::closed(plane.members.world_rank())));
            block_on(plane.attend());
        } else {
            let duty = Self { plane: Some(plane.clone()), is_last_resort: true };
            (plane.owner.notify)(Notice::Undriven(duty));
        }
    }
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
    /// A task is driving the engine, or has been asked to.
    is_attended: bool,
}

/// The drivers that are parked. A link wakes them all, since any of them may have armed that link.
#[derive(Default)]
struct Sleepers {
    wakers: Mutex<Vec<Waker>>,
    is_occupied: AtomicBool,
}

impl Sleepers {
    fn add(&self, waker: &Waker) {
        let mut wakers = self.wakers.lock();
        if !wakers.iter().any(|known| known.will_wake(waker)) {
            wakers.push(waker.clone());
        }
        self.is_occupied.store(true, Ordering::SeqCst);
    }

    #[inline]
    fn wake_all(&self) {
        if self.is_occupied.load(Ordering::SeqCst) {
            let mut wakers = self.wakers.lock();
            self.is_occupied.store(false, Ordering::SeqCst);
            wakers.drain(..).for_each(Waker::wake);
        }
    }
}

impl Wake for Sleepers {
    fn wake(self: Arc<Self>) {
        self.wake_all();
    }
}

impl DataPlane {
    pub fn new(members: Members, owner: Arc<Owner>) -> Self {
        let (Steering { algorithm, reproducible, .. }, Members { rank, hosts, .. }) =
            (owner.steering, &members);
        let tuning = Tuning::for_medium(members.medium());
        let planner = Planner::new(*rank, hosts, tuning, algorithm, reproducible);
        let generation = mix(owner.job, members.group);
        let history = SharedHistory::default();
        let meter = history.meter.clone();
        Self {
            engine: Mutex::new(Engine::new(members.clone(), generation, planner, history.clone())),
            members,
            generation,
            awaiters: Arc::default(),
            blocked: Arc::default(),
            wait_began: AtomicU64::default(),
            last_seen: Mutex::default(),
            history,
            meter,
            inbox: Mutex::default(),
            has_input: AtomicBool::default(),
            sleepers: Arc::default(),
            owner,
        }
    }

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

    /// Returns a guard. The program counts as awaiting a collective for as long as it keeps the guard.
    pub fn awaiting(&self) -> Arc<()> {
        self.wait_began.store(self.owner.callers.count(), Ordering::Relaxed);
        self.awaiters.clone()
    }

    pub fn last_call(&self) -> Option<LastCall> {
        let (count, text) = self.history.last_call()?;
        Some(LastCall { serial: mix(self.generation, count), text })
    }

    /// As [`Engine::inspect`], unless the engine is being driven or is about to be.
    pub fn inspect(&self) -> Option<(usize, Vec<(usize, Exchange)>)> {
        let engine = self.engine.try_lock()?;
        // News, such as a departure, lies in the inbox of an idle engine until its next call.
        let is_at_rest = || engine.is_idle() && !self.inbox.lock().is_attended;
        (!self.has_input.load(Ordering::SeqCst) || is_at_rest()).then(|| engine.inspect())
    }

    pub fn stats(&self) -> Stats {
        self.history.stats()
    }

    /// Whether a driver is asleep, and nothing has happened that should wake it.
    pub fn is_parked(&self) -> bool {
        self.sleepers.is_occupied.load(Ordering::SeqCst)
    }

    /// The links' counts, or none while the engine is being driven.
    pub fn link_counts(&self) -> Vec<LinkCounts> {
        self.engine.try_lock().map_or(Vec::new(), |engine| engine.link_counts())
    }

    /// [Enforces](Input::Enforce) a verdict before it returns, so that the count of finished calls is final.
    pub fn cancel(&self, error: Error) {
        self.post(Input::Enforce(error));
        let mut waiting = Waiting::new(self.owner.strategy);
        block_on(poll_fn(|cx| self.drive(cx, &mut waiting, |_| Some(()))));
    }

    /// Hands the engine an input, which it sees before any call made after this.
    pub fn post(&self, input: Input) {
        let mut inbox = self.inbox.lock();
        inbox.inputs.push(input);
        self.has_input.store(true, Ordering::SeqCst);
        drop(inbox);
        self.sleepers.wake_all();
    }

    /// As [`post`](Self::post), for an input that the driver task must then see through.
    pub fn request(self: &Arc<Self>, input: Input) {
        self.post(input);
        if !std::mem::replace(&mut self.inbox.lock().is_attended, true) {
            let duty = Duty { plane: Some(self.clone()), is_last_resort: false };
            let _ = self.owner.driver.unbounded_send(duty);
        }
    }

    /// Makes a call that the driver task sees through.
    pub fn submit(self: &Arc<Self>, mut call: Call, reply: Reply) {
        let (callers, site) = (&self.owner.callers, call.site);
        callers.note_call();
        if let Some(Some(ticket)) = call.ticket() {
            ticket.origin.get_or_init(|| (callers.clone(), site));
        }
        self.request(Input::Call(call, reply));
    }

    /// Closes the links that arrived too late for an engine that has left.
    pub fn drop_late_links(&self) {
        self.inbox.lock().inputs.retain(|input| !matches!(input, Input::Link { .. }));
    }

    /// Drives the engine until no async call or leave is outstanding.
    pub async fn attend(&self) {
        let mut waiting = Waiting::new(self.owner.strategy);
        let is_free = |engine: &mut Engine| {
            let mut inbox = (!engine.needs_task()).then(|| self.inbox.lock())?;
            inbox.inputs.is_empty().then(|| inbox.is_attended = false)
        };
        poll_fn(|cx| self.drive(cx, &mut waiting, is_free)).await;
    }

    /// Drives the engine for one turn in place of the driver task. That often finishes a small call, and
    /// saves the trip through the executor.
    pub fn assist(&self) {
        let (mut waiting, cx) =
            (Waiting::new(self.owner.strategy), &mut Context::from_waker(Waker::noop()));
        let _ = self.drive(cx, &mut waiting, |engine| (!engine.needs_task()).then_some(()));
        // Our turn may have armed or disarmed links, and we will not come back, so sleepers must arm them
        // again.
        self.sleepers.wake_all();
    }

    /// Makes a call and drives the engine on this thread until it is done.
    #[inline]
    pub fn run(&self, mut call: Call) -> Result<Box<Buffers>> {
        let (mut waiting, callers) = (Waiting::new(self.owner.strategy), &self.owner.callers);
        let (calls_made, message_site) =
            (callers.note_call(), call.ticket().is_some().then_some(call.site));
        let number = match self.begin(call, calls_made, &mut waiting) {
            Ok(buffers) => return Ok(buffers),
            Err(number) => number,
        };
        let _blocked = message_site.is_none().then(|| {
            self.wait_began.store(calls_made, Ordering::Relaxed);
            self.blocked.clone()
        });
        let outcome =
            block_on(poll_fn(|cx| self.drive(cx, &mut waiting, |engine| engine.collect(number))));
        message_site.into_iter().for_each(|site| callers.end_wait(calls_made, site));
        outcome
    }

    /// As [`Engine::run_for_caller`], waiting until it is time to sleep or an input arrives.
    #[inline]
    fn begin(
        &self,
        call: Call,
        calls_made: u64,
        waiting: &mut Waiting,
    ) -> Result<Box<Buffers>, u64> {
        let now = || self.owner.clock.now();
        let goes_on = |moved| {
            if moved > 0 {
                self.meter.waited_nanos.add(waiting.end(now).as_nanos() as u64);
            }
            moved > 0
                || !self.has_input.load(Ordering::Relaxed) && waiting.pause(now) != Pause::Park
        };
        let outcome = self.with_engine(|engine| {
            self.deliver(engine);
            engine.run_for_caller(call, calls_made, goes_on)
        });
        // No call has the number 0, so collecting it gives the group's error.
        outcome.unwrap_or(Err(0))
    }

    /// Drives the engine for one turn, which ends early once `outcome` returns a value.
    #[inline]
    fn drive<T>(
        &self,
        cx: &mut Context<'_>,
        waiting: &mut Waiting,
        outcome: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        self.with_engine(|engine| self.work(engine, cx, waiting, outcome)).unwrap_or_else(|| {
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    /// Locks the engine for one `turn`. If the turn panics, this fails the group and returns `None`.
    #[inline(always)]
    fn with_engine<T>(&self, turn: impl FnOnce(&mut Engine) -> T) -> Option<T> {
        let engine = &mut *self.engine.lock();
        let outcome = catch_unwind(AssertUnwindSafe(|| turn(engine)));
        outcome.map_err(|panic| self.fail_after_panic(engine, panic_text(&*panic))).ok()
    }

    #[inline]
    fn work<T>(
        &self,
        engine: &mut Engine,
        cx: &mut Context<'_>,
        waiting: &mut Waiting,
        mut outcome: impl FnMut(&mut Engine) -> Option<T>,
    ) -> Poll<T> {
        let now = || self.owner.clock.now();
        let mut budget = SLICE_BYTES;
        while budget > 0 {
            engine.disarm();
            self.deliver(engine);
            let moved = engine.step();
            self.dispatch(engine);
            let outcome = outcome(engine);
            if moved > 0 || outcome.is_some() {
                self.meter.waited_nanos.add(waiting.end(now).as_nanos() as u64);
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
            match waiting.pause(now) {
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
        let outbox = &mut engine.outbox;
        if std::mem::take(&mut outbox.has_news) {
            if !(outbox.events.is_empty() && outbox.replies.is_empty()) {
                self.dispatch_news(outbox);
            }
            self.sleepers.wake_all();
        }
    }

    fn dispatch_news(&self, outbox: &mut Outbox) {
        for event in outbox.events.drain(..) {
            (self.owner.notify)(Notice::Event(self.members.group, event));
        }
        outbox.replies.drain(..).for_each(|(reply, outcome)| reply(outcome));
    }

    /// A bug of ours, or a buffer whose destructor panics, aborts the group like any other panic.
    #[cold]
    fn fail_after_panic(&self, engine: &mut Engine, text: &str) {
        let reason = format!("its engine panicked: {text}");
        let error = self.members.blame_self(OwnFault::aborted(reason));
        (self.owner.notify)(Notice::Event(self.members.group, EngineEvent::Fail(error.clone())));
        if catch_unwind(AssertUnwindSafe(|| engine.handle(Input::Cancel(error)))).is_err() {
            // The engine may still hold borrowed buffers, so no caller can be allowed to return.
            std::process::abort();
        }
    }
}
