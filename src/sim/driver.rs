//! The main loop: runs tasks until all wait, applies faults, and moves time on.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::future::{pending, poll_fn};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tokio::time::Instant;

use super::address::{FIRST_PORT, address_of};
use super::agenda::Happening;
use super::executor::{Executor, TaskId};
use super::fault::Harm;
use super::halt::{self, Halt, NOW, Simulating};
use super::world::{Node, World};
use super::{COORDINATOR, Outcome, Run, Sim, logs, main_thread};
use crate::actors::Coordinator;
use crate::communicator::rank::{JoinParams, Placement};
use crate::runtime::Panic;
use crate::{Config, Error, ErrorKind, Result, Transport};

/// The resolution of tokio's timers.
const TICK: Duration = Duration::from_millis(1);
/// A rank that is polled this often at one instant is spinning, and must let time pass.
const MAX_POLLS_AT_ONCE: u32 = 10_000;
const SPIN_PAUSE: Duration = Duration::from_millis(10);
/// How often to look for a deadlock.
const CHECK_PERIOD: Duration = Duration::from_secs(1);

/// How much of a process the program of a run is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Scope {
    /// The program makes calls on a communicator that has been joined for it.
    Calls,
    /// The program is a whole `main`. Its process exits when it returns.
    Main,
}

#[track_caller]
pub(super) fn run<T>(
    sim: &Sim,
    scope: Scope,
    program: &impl AsyncFn(Node, JoinParams) -> Result<T>,
) -> Result<Run<T>> {
    if tokio::runtime::Handle::try_current().is_ok() {
        let text = "a simulation cannot run inside a tokio runtime";
        return Err(Error::new(ErrorKind::Config, text));
    }
    let (run, halt) = {
        let (_simulating, _logs) = (Simulating::begin(), logs::stamp());
        let (world, outcomes) = (Arc::new(Mutex::new(World::new(sim))), RefCell::default());
        let drive = async {
            let (executor, polls) = Default::default();
            let (world, outcomes, start) = (world.clone(), &outcomes, Instant::now());
            Driver { sim, scope, program, world, outcomes, executor, polls, start }.drive().await
        };
        // All simulated tasks run inside one tokio task, whose cooperative budget would run out.
        runtime(sim.seed)?.block_on(tokio::task::coop::unconstrained(drive))
    };
    sim.recorder.ended(sim, &run, halt.as_ref());
    match halt {
        Some(halt) => Err(halt.raise(sim.seed)),
        None => Ok(run),
    }
}

/// A runtime with a paused clock, and with no way to do I/O or to start a thread.
fn runtime(#[cfg_attr(not(tokio_unstable), expect(unused))] seed: u64) -> Result<Runtime> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    // Only this unstable setting makes an unbiased `select!` follow the seed.
    #[cfg(tokio_unstable)]
    builder.rng_seed(tokio::runtime::RngSeed::from_bytes(&seed.to_le_bytes()));
    // tokio asks for a thread's name just before it starts the thread, and does so on the caller's thread.
    builder.thread_name_fn(|| {
        halt::refuse_and_unwind(
            "needs a real thread, as `spawn_blocking`, `tokio::fs` and name look-ups do",
        )
    });
    builder.enable_time().start_paused(true).build().map_err(Error::no_thread)
}

struct Driver<'a, T, P> {
    sim: &'a Sim,
    scope: Scope,
    program: &'a P,
    world: Arc<Mutex<World>>,
    /// The results of the ranks that have ended.
    outcomes: &'a RefCell<BTreeMap<usize, Result<T>>>,
    executor: Executor<'a>,
    /// How often each process has been polled at this instant.
    polls: BTreeMap<usize, u32>,
    start: Instant,
}

impl<'a, T, P: AsyncFn(Node, JoinParams) -> Result<T>> Driver<'a, T, P> {
    /// Returns the run, even if something has halted it.
    async fn drive(mut self) -> (Run<T>, Option<Halt>) {
        let standstill = AssertUnwindSafe(self.run_to_end()).catch_unwind().await;
        let standstill = standstill.map_err(|panic| halt::note_panic(Panic::caught(&*panic)));
        let halt = halt::take();
        if let (Some(halt), Some(trace)) = (&halt, &mut self.world.lock().tracker.trace) {
            trace.note_halt(halt);
        }
        (self.conclude(standstill.unwrap_or_default()), halt)
    }

    /// Returns what the ranks wait for, if they are stuck.
    async fn run_to_end(&mut self) -> Option<String> {
        let coordinator = (!self.sim.is_hosted).then_some(COORDINATOR);
        (0..self.sim.world_size).chain(coordinator).for_each(|node| self.start_process(node));
        let mut next_check = CHECK_PERIOD;
        loop {
            self.settle();
            if halt::is_halted() || self.has_ended() {
                break None;
            }
            let now = self.start.elapsed();
            if now >= self.sim.time_limit {
                break Some(self.describe_waits("the time limit has passed"));
            }
            if now >= next_check {
                next_check = now + CHECK_PERIOD;
                if self.is_deadlocked() {
                    break Some(self.describe_waits("deadlock"));
                }
            }
            let next = self.world.lock().fabric.agenda.next_time();
            self.advance(next.unwrap_or(Duration::MAX).min(self.sim.time_limit)).await;
        }
    }

    fn config(&self) -> Config {
        let given = &self.sim.config;
        let corrupts = self.sim.faults.iter().any(|it| matches!(it.harm, Harm::Corrupt { .. }));
        Config {
            algorithm: given.algorithm,
            reproducible: given.reproducible,
            join_timeout: given.join_timeout,
            liveness_timeout: given.liveness_timeout,
            call_timeout: given.call_timeout,
            recovery_timeout: given.recovery_timeout,
            min_ranks: given.min_ranks,
            streams: given.streams,
            token: given.token.clone(),
            checksum: given.checksum || corrupts,
            ..Config::default().world_size(self.sim.world_size).transport(Transport::Tcp)
        }
    }

    fn start_process(&mut self, id: usize) {
        let (node, config) = (Node { world: self.world.clone(), id }, self.config());
        node.trace(|trace, now| trace.note_start(id, now));
        let server = if self.sim.is_hosted { 0 } else { COORDINATOR };
        let (env, address) = (node.environment(), address_of(server, FIRST_PORT));
        let Self { program, outcomes, .. } = *self;
        let (thread, clock) = (self.sim.main_threads.get(id).copied(), node.clone());
        let main = async move {
            if id == COORDINATOR {
                let _coordinator = Coordinator::start_in(env, address, config)
                    .await
                    .expect("the settings were checked");
                return pending().await;
            }
            let placement = thread.map_or(Placement::OwnThread, |it| it.placement);
            let config = config.rank(id).host_coordinator(id == server);
            let mut params = JoinParams::new(address.clone(), config, env, placement);
            params.places_to_host.extend((id == server).then_some(address));
            let outcome = program(node.clone(), params).await;
            node.trace(|trace, now| trace.note_return(id, outcome.as_ref().err(), now));
            outcomes.borrow_mut().insert(id, outcome);
        };
        let task = match thread {
            Some(_) => main_thread::run(clock, main.boxed_local()).boxed_local(),
            None => main.boxed_local(),
        };
        self.executor.spawn(id, task, thread.is_some() || self.scope == Scope::Main);
    }

    /// Ends a process at once. The bytes that it had not yet sent are lost.
    fn end_process(&mut self, node: usize) {
        let sockets = self.world.lock().fabric.crash(node);
        self.executor.kill(node);
        let World { fabric, tracker, .. } = &mut *self.world.lock();
        fabric.close_leaked(sockets);
        tracker.forget(node, fabric.agenda.now);
    }

    /// Does everything that is due at this instant. Faults come before tasks, so that a fault can
    /// strike between the start of a call and the call's first byte.
    fn settle(&mut self) {
        while !halt::is_halted() {
            let happening = self.world.lock().fabric.agenda.take_due();
            match happening {
                Some(Happening::Wake(waker)) => waker.wake(),
                Some(Happening::Hop(hop)) => self.world.lock().fabric.handle(hop),
                Some(Happening::Fault { index, begins }) => self.apply_fault(index, begins),
                None => match self.next_task() {
                    Some(id) => {
                        self.executor.poll(id).into_iter().for_each(|it| self.end_process(it))
                    }
                    None => return,
                },
            }
        }
    }

    /// A task that has been woken, and whose process can run.
    fn next_task(&mut self) -> Option<TaskId> {
        let fabric = &mut self.world.lock().fabric;
        let (agenda, script) = (&mut fabric.agenda, &fabric.script);
        loop {
            let (id, task) = self.executor.pick(&mut agenda.rng)?;
            if script.suffers(task.node, &Harm::Freeze) || task.not_before > Some(agenda.now) {
                continue;
            }
            let polls = self.polls.entry(task.node).or_default();
            *polls += 1;
            let is_spinning = *polls > MAX_POLLS_AT_ONCE && task.node != COORDINATOR;
            let mut lag = if is_spinning { SPIN_PAUSE } else { Duration::ZERO };
            for fault in script.in_force().filter(|fault| fault.subject == task.node) {
                if let Harm::Slow(most) = fault.harm {
                    lag += agenda.up_to(most);
                }
            }
            if task.not_before.take().is_some() || lag.is_zero() {
                agenda.note(id as u64);
                agenda.recorder.polled(agenda.now, task.node);
                return Some(id);
            }
            task.not_before = Some(agenda.now + lag);
            agenda.schedule(agenda.now + lag, Happening::Wake(task.waker.clone()));
        }
    }

    fn apply_fault(&mut self, index: usize, begins: bool) {
        let mut guard = self.world.lock();
        let World { fabric, tracker, .. } = &mut *guard;
        let fault = fabric.script.advance(index, begins, &mut fabric.agenda);
        tracker.note_fault(&fault, begins, fabric.agenda.now);
        let node = fault.subject;
        let is_over = self.outcomes.borrow().contains_key(&node);
        match (fault.harm, begins) {
            (Harm::Crash, true) => {
                drop(guard);
                self.end_process(node);
            }
            (Harm::Crash, false) if !is_over && !fabric.script.suffers(node, &Harm::Crash) => {
                drop(guard);
                self.executor.kill(node);
                self.start_process(node);
            }
            (Harm::Freeze, false) => self.executor.wake(node),
            (Harm::Reset { to }, true) => fabric.reset(node, to),
            _ => {}
        }
    }

    /// Moves time on to `target`, or to one of tokio's timers that comes sooner.
    ///
    /// Only tokio knows when its timers are due, and it finds them only by sleeping. So we let
    /// tokio sleep through whole ticks, and push its clock forward by hand for any fraction of a
    /// tick.
    async fn advance(&mut self, target: Duration) {
        let whole_ticks = |time: Duration| Duration::from_millis(time.as_millis() as u64);
        let now = self.start.elapsed();
        // `tokio::time::advance` moves the clock when it is first polled. After that it only
        // yields.
        let push_to = |time: Duration| tokio::time::advance(time - now).now_or_never();
        if whole_ticks(target) <= now {
            push_to(target);
        } else {
            push_to(whole_ticks(now + TICK - Duration::from_nanos(1)));
            tokio::select! {
                biased;
                () = poll_fn(|cx| self.executor.poll_woken(cx)) => {}
                () = tokio::time::sleep_until(self.start + whole_ticks(target)) => {}
            }
        }
        let later = self.start.elapsed();
        // A task that calls `yield_now` is woken only here, and may spin as well.
        if later > now {
            self.polls.clear();
        }
        self.world.lock().fabric.agenda.now = later;
        NOW.set(later);
    }

    /// The ranks that have not ended, except those that a fault has stopped for good.
    fn live_ranks(&self, world: &World) -> impl Iterator<Item = usize> {
        (0..self.sim.world_size).filter(|rank| {
            !self.outcomes.borrow().contains_key(rank) && !world.fabric.script.is_gone(*rank)
        })
    }

    fn has_ended(&self) -> bool {
        let may_have = self.outcomes.borrow().len() + self.sim.faults.len() >= self.sim.world_size;
        may_have && self.live_ranks(&self.world.lock()).next().is_none()
    }

    /// Whether every live rank is in a call, and nothing has moved for longer than the library
    /// takes to detect any fault. A whole `main` never counts, since a timer of any of its actors may end the
    /// wait.
    fn is_deadlocked(&self) -> bool {
        let world = self.world.lock();
        let patience = 3 * self.sim.config.liveness_timeout + Duration::from_secs(10);
        let is_waiting = |rank| {
            world.tracker.is_in_call(rank) && !world.fabric.script.suffers(rank, &Harm::Freeze)
        };
        let last_progress = world.fabric.last_payload.max(world.tracker.last_change);
        self.scope == Scope::Calls
            && world.fabric.agenda.now > last_progress + patience
            && self.live_ranks(&world).all(is_waiting)
    }

    fn describe_waits(&self, why: &str) -> String {
        let world = self.world.lock();
        let waits: Vec<String> =
            self.live_ranks(&world).map(|rank| world.tracker.describe_wait(rank)).collect();
        format!("{why}: {}", waits.join("; "))
    }

    fn conclude(self, standstill: Option<String>) -> Run<T> {
        let (mut ended, mut world) = (self.outcomes.take(), self.world.lock());
        let World { fabric, tracker, .. } = &mut *world;
        let outcome = |rank| match ended.remove(&rank) {
            Some(Ok(value)) => Outcome::Finished(value),
            Some(Err(error)) => Outcome::Failed(error),
            None if fabric.script.suffers(rank, &Harm::Crash) => Outcome::Crashed,
            None if fabric.script.suffers(rank, &Harm::Freeze) => Outcome::Frozen,
            None => Outcome::Stuck,
        };
        let outcomes: Vec<_> = (0..self.sim.world_size).map(outcome).collect();
        let trace = tracker.trace.take();
        let run = Run {
            timeline: trace
                .map(|it| it.finish(&outcomes, standstill.as_deref(), fabric.agenda.now)),
            outcomes,
            duration: fabric.agenda.now,
            bytes: std::mem::take(&mut fabric.traffic),
            deadlock: standstill,
            digest: fabric.agenda.digest,
            faults: std::mem::take(&mut tracker.faults),
        };
        // The tasks lock the world as they are dropped.
        drop(world);
        run
    }
}
