//! The state that a simulation's processes share, and the [`Environment`] through which each process uses it.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures::FutureExt;
use futures::future::LocalBoxFuture;
use parking_lot::Mutex;

use super::address::FIRST_PORT;
use super::agenda::{Agenda, Happening, Slot};
use super::fabric::Fabric;
use super::script::Script;
use super::trace::Trace;
use super::tracker::Tracker;
use super::{COORDINATOR, Sim, executor, main_thread};
use crate::Error;
use crate::call::Place;
use crate::net::Environment;
use crate::net::recorder::Recorder;
use crate::runtime::{Clock, MakeTask, Random, Spawner, Thread, simulated_wait};
use crate::transport::MemoryNetwork;

pub(super) struct World {
    pub fabric: Fabric,
    pub tracker: Tracker,
    pub last_port: usize,
    seed: u64,
    /// How often each rank's program has begun to run.
    starts: Vec<usize>,
    /// Stands for Unix sockets, which network faults do not affect.
    local: Arc<MemoryNetwork>,
}

impl World {
    pub fn new(sim: &Sim) -> Self {
        let mut agenda = Agenda::new(sim.seed);
        agenda.recorder = sim.recorder.clone();
        let script = Script::new(&sim.faults, &mut agenda);
        let tracker = Tracker::new(sim);
        Self {
            fabric: Fabric::new(agenda, script, sim.network.clone()),
            tracker,
            last_port: FIRST_PORT,
            seed: sim.seed,
            starts: vec![0; sim.world_size],
            local: Arc::default(),
        }
    }

    /// Counts a start of a rank's program. Returns the run's seed, and the number of earlier starts.
    pub fn note_start(&mut self, rank: usize) -> (u64, usize) {
        self.starts[rank] += 1;
        (self.seed, self.starts[rank] - 1)
    }
}

/// One process's view of the world. The simulation has a single thread, and the lock is there only
/// because the traits require `Sync`.
#[derive(Clone)]
pub(super) struct Node {
    pub world: Arc<Mutex<World>>,
    /// The rank that the process was started with, or [`COORDINATOR`].
    pub id: usize,
}

impl Node {
    pub fn environment(&self) -> Environment {
        let (node, world) = (Arc::new(self.clone()), self.world.lock());
        let network = &world.fabric.network;
        let host = network.host_of(self.id);
        Environment {
            clock: node.clone(),
            spawner: node.clone(),
            random: node.clone(),
            nearby: (network.ranks_per_host > 1).then(|| node.clone() as _),
            recorder: world.tracker.trace.is_some().then(|| node.clone() as _),
            network: node,
            local: Some(world.local.clone()),
            host: if host == COORDINATOR { "coordinator".to_owned() } else { host.to_string() },
            host_id: host as u64,
            process: self.id as u32,
            is_listed: false,
            cores: None,
        }
    }
}

/// A sleep's slot in the agenda. Dropping the sleep cancels the slot.
struct Alarm(Node, Slot);

impl Drop for Alarm {
    fn drop(&mut self) {
        self.0.world.lock().fabric.agenda.cancel(self.1);
    }
}

impl Clock for Node {
    fn now(&self) -> Duration {
        self.world.lock().fabric.agenda.now
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let deadline = self.now() + duration;
        let alarm = Alarm(self.clone(), self.world.lock().fabric.agenda.reserve(deadline));
        let sleep = poll_fn(move |cx| {
            let Alarm(node, slot) = &alarm;
            let agenda = &mut node.world.lock().fabric.agenda;
            if agenda.now >= deadline {
                return Poll::Ready(());
            }
            agenda.fill(*slot, Happening::Wake(cx.waker().clone()));
            Poll::Pending
        });
        sleep.boxed_local()
    }
}

impl Spawner for Node {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        match simulated_wait() {
            Some(_) => main_thread::SPAWNED.with_borrow_mut(|spawned| spawned.push(task)),
            None => executor::spawn(self.id, task),
        }
    }

    fn spawn_apart(&self, _: &str, _: bool, make: MakeTask) -> io::Result<Thread> {
        executor::spawn(self.id, async { make().await }.boxed_local());
        Ok(Thread::default())
    }

    fn may_block(&self) -> bool {
        // All simulated ranks share the real thread's count of panics. If a panicking rank blocked,
        // the other ranks would seem to be panicking too.
        simulated_wait().is_some() && !std::thread::panicking()
    }

    /// Only a main thread can block, and its tasks stop with it.
    fn has_one_thread(&self) -> bool {
        true
    }
}

impl Random for Node {
    fn fill(&self, bytes: &mut [u8]) {
        self.world.lock().fabric.agenda.rng.fill(bytes);
    }
}

impl Node {
    /// In a traced run, calls `note` with the trace and the time.
    pub fn trace(&self, note: impl FnOnce(&mut Trace, Duration)) {
        let World { fabric, tracker, .. } = &mut *self.world.lock();
        if let Some(trace) = &mut tracker.trace {
            note(trace, fabric.agenda.now);
        }
    }
}

impl Recorder for Node {
    fn begin(&self, name: String) -> u64 {
        let ticket = self.world.lock().tracker.next_ticket(self.id);
        self.trace(|trace, now| trace.begin(ticket, name, None, now));
        ticket.1
    }

    fn end(&self, number: u64, outcome: Option<Result<(), &Error>>) {
        self.trace(|trace, now| trace.end((self.id, number), outcome, now));
    }

    fn change_group(&self, old: Option<&Place>, new: Option<&Place>) {
        self.trace(|trace, now| {
            old.inspect(|place| trace.leave(self.id, place, now));
            new.inspect(|place| trace.enter(self.id, place, now));
        });
    }
}
