//! Runs a user's program as the main thread of a simulated process.
//!
//! The thread is one task of the simulator. It holds a tokio `LocalSet`, which is where actix starts actors
//! and where `spawn_local` puts tasks. So these stop when the thread is frozen, and end when it is dropped.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures::FutureExt;
use futures::channel::oneshot;
use futures::future::{LocalBoxFuture, Shared};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::task::LocalSet;

use super::address::parse_address;
use super::main_thread::on_own_stack;
use super::process::Process;
use super::world::Node;
use super::{executor, halt, observer};
use crate::config::SIMULATED_CONFIG;
use crate::net::Environment;
use crate::net::simulated::{Joining, SIMULATED_PROCESS, SimulatedProcess, simulated_process};
use crate::protocol::signature::{hash, mix};
use crate::runtime::{
    MakeTask, Spawner, Thread, WORKER_TIMEOUT, block_until, catch_quietly, first_panic_in,
};
use crate::{Config, Error, Result, Transport};

/// What happens to the library's threads when the program returns.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Ending {
    /// They run until they end by themselves, and dropping a handle never waits for them.
    Return,
    /// The process waits for the goodbyes of its dropped handles, as a real process does. Then it exits.
    Exit,
}

/// Runs `main`, with the actors and local tasks that it starts.
pub(super) async fn run<T>(
    node: Node,
    config: Rc<Config>,
    ending: Ending,
    main: impl AsyncFnOnce(Process) -> T,
) -> T {
    let (seed, restarts) = node.world.lock().note_start(node.id);
    let mut rng = fastrand::Rng::with_seed(mix(mix(mix(seed, 2), node.id as u64), restarts as u64));
    let threads = Arc::new(Threads { node: node.clone(), ending, unfinished: Mutex::default() });
    let host = Rc::new(Host {
        threads: threads.clone(),
        config: config.clone(),
        tasks: RefCell::new(Some(LocalSet::new())),
        fastrand: rng.u64(..).into(),
    });
    let process = Process { node, config, restarts, rng: rng.into() };
    let turns = take_turns(host.clone(), async move { main(process).await }.boxed_local());
    let output = Inside { host, future: Some(turns.boxed_local()) }.await;
    while let Some(thread) = { threads.unfinished.lock().pop() } {
        let _ = thread.await;
    }
    output
}

/// Polls `main` and the local tasks each time that the thread is woken. While `main` blocks, the tasks wait.
async fn take_turns<T>(host: Rc<Host>, mut main: LocalBoxFuture<'_, T>) -> T {
    loop {
        let mut turn = pin!(on_own_stack(host.threads.node.clone(), |waker| {
            let cx = &mut Context::from_waker(waker);
            let output = main.poll_unpin(cx);
            // tokio catches the panic of a task, and tells only whoever awaits the task.
            let panic = first_panic_in(|| match output {
                Poll::Ready(_) => drop(host.tasks.take()),
                Poll::Pending => _ = host.tasks.borrow_mut().as_mut().map(|it| it.poll_unpin(cx)),
            });
            panic.into_iter().for_each(halt::note_panic);
            output
        }));
        let output = match futures::poll!(&mut turn) {
            Poll::Ready(output) => output,
            // `main` is blocked. It misses what wakes it meanwhile, so it needs another turn afterwards.
            Poll::Pending => {
                futures::pending!();
                let output = turn.await;
                poll_fn(|cx| Poll::Ready(cx.waker().clone())).await.wake();
                output
            }
        };
        match output {
            Poll::Ready(output) => return output,
            Poll::Pending => futures::pending!(),
        }
    }
}

/// What a process's own code finds in thread-local variables.
struct Host {
    threads: Arc<Threads>,
    config: Rc<Config>,
    tasks: RefCell<Option<LocalSet>>,
    /// The state of the generator behind the free functions of `fastrand`.
    fastrand: Cell<u64>,
}

/// Puts the thread's variables back when it is dropped.
struct Entered<'a> {
    host: &'a Host,
    outer_fastrand: u64,
    _tasks: Option<tokio::task::LocalEnterGuard>,
}

impl Host {
    fn enter(self: &Rc<Self>) -> Entered<'_> {
        SIMULATED_CONFIG.set(Some(self.config.clone()));
        SIMULATED_PROCESS.set(Some(self.clone()));
        let outer_fastrand = fastrand::get_seed();
        fastrand::seed(self.fastrand.get());
        let _tasks = self.tasks.borrow().as_ref().map(LocalSet::enter);
        Entered { host: self, outer_fastrand, _tasks }
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        // Such a task cannot start before the simulator yields to tokio, so it is this process's.
        if Handle::try_current().is_ok_and(|runtime| runtime.metrics().num_alive_tasks() > 0) {
            halt::refuse(
                "calls `tokio::spawn`, whose task belongs to no process and would outlive a crash; \
                 use `tokio::task::spawn_local` or `actix::spawn`",
            );
        }
        self.host.fastrand.set(fastrand::get_seed());
        fastrand::seed(self.outer_fastrand);
        SIMULATED_PROCESS.set(None);
        SIMULATED_CONFIG.set(None);
    }
}

impl SimulatedProcess for Host {
    fn environment(&self, config: &Config) -> Result<Environment> {
        if config.tls_files().is_some() {
            return Err(self.refuse("uses TLS, which is not simulated"));
        }
        if config.transport == Transport::Shm {
            return Err(self.refuse("insists on shared memory, which is not simulated"));
        }
        if let Some(address) = config.coordinator.as_ref().filter(|it| parse_address(it).is_none())
        {
            return Err(self.refuse(&format!(
                "names the coordinator {address:?}, which is on the real network; keep the address \
                 that `Config::from_env` gives"
            )));
        }
        let env = Environment { spawner: self.threads.clone(), ..self.threads.node.environment() };
        Ok(match config.host.clone() {
            Some(host) => Environment { host_id: hash(host.as_bytes()), host, ..env },
            None => env,
        })
    }

    fn observe(&self, joining: Joining) -> Joining {
        observer::observe_join(&self.threads.node, joining).boxed()
    }

    fn refuse(&self, deed: &str) -> Error {
        halt::refuse(deed)
    }
}

/// A future that is polled, and dropped, inside its process.
struct Inside<'a, T> {
    host: Rc<Host>,
    future: Option<LocalBoxFuture<'a, T>>,
}

impl<T> Future for Inside<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Self { host, future } = &mut *self;
        let _entered = host.enter();
        future.as_mut().expect("only `drop` takes it").poll_unpin(cx)
    }
}

impl<T> Drop for Inside<'_, T> {
    fn drop(&mut self) {
        let _entered = self.host.enter();
        // A killed process would not run these destructors, so their panics are no fault of the program.
        // The tasks go first, so that none can touch memory that `main` has lent.
        let _ = catch_quietly(|| drop((self.host.tasks.take(), self.future.take())));
    }
}

/// Starts the library's tasks and threads for a program.
struct Threads {
    node: Node,
    ending: Ending,
    /// The threads that the process waits for before it exits.
    unfinished: Mutex<Vec<Shared<oneshot::Receiver<()>>>>,
}

impl Spawner for Threads {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        match simulated_process() {
            Some(_) => drop(tokio::task::spawn_local(task)),
            None => executor::spawn(self.node.id, task),
        }
    }

    fn spawn_apart(&self, name: &str, uses_network: bool, make: MakeTask) -> io::Result<Thread> {
        self.node.spawn_apart(name, uses_network, make)
    }

    fn may_block(&self) -> bool {
        // Without unwinding, a process could not be killed while one of its threads blocks.
        self.ending == Ending::Exit && cfg!(panic = "unwind")
    }

    fn wind_down(&self, wait: Box<dyn FnOnce() + Send>) {
        let (running, ended) = oneshot::channel();
        let (node, ended) = (self.node.clone(), ended.shared());
        let thread = on_own_stack(node, |_| wait()).map(|()| drop(running));
        executor::spawn(self.node.id, thread.boxed_local());
        let mut unfinished = self.unfinished.lock();
        unfinished.retain(|thread| thread.clone().now_or_never().is_none());
        unfinished.push(ended.clone());
        drop(unfinished);
        if self.node.may_block() && tokio::task::try_id().is_none() {
            block_until(Some(WORKER_TIMEOUT), ended);
        }
    }
}
