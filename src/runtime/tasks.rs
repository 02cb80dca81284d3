//! Tasks and the threads that run them.

use std::io;
use std::pin::pin;
use std::task::Context;
use std::thread::JoinHandle;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{AbortHandle, LocalBoxFuture, abortable};

use crate::error::{Error, Result};

pub(crate) type MakeTask = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

pub(crate) trait Spawner: Send + Sync {
    /// Runs a task on the same thread as the calling task.
    fn spawn(&self, task: LocalBoxFuture<'static, ()>);

    /// Runs a task where the caller's work cannot hold it up. Tasks that it spawns end with it.
    fn spawn_apart(&self, name: &str, uses_network: bool, make: MakeTask) -> io::Result<Thread>;

    /// Whether a thread may block to wait for a task that [`spawn_apart`](Self::spawn_apart)
    /// started.
    fn may_block(&self) -> bool;

    /// Runs a wait that must finish before the process exits. The caller has checked
    /// [`may_block`](Self::may_block).
    fn wind_down(&self, wait: Box<dyn FnOnce() + Send>) {
        super::wind_down(wait);
    }

    /// Whether the program is known to have only one thread.
    fn has_one_thread(&self) -> bool {
        false
    }
}

impl dyn Spawner {
    pub fn start(
        &self,
        name: &str,
        uses_network: bool,
        task: impl AsyncFnOnce() + Send + 'static,
    ) -> Result<Thread> {
        let make = Box::new(|| async { task().await }.boxed_local());
        self.spawn_apart(name, uses_network, make).map_err(Error::no_thread)
    }
}

/// Has the task woken once its runtime has run the other tasks that are ready, and has looked at its sockets.
pub(crate) fn defer(cx: &mut Context<'_>) {
    let _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// A running task, which ends when this is dropped.
pub(crate) struct Task(AbortHandle);

impl Task {
    pub fn spawn(spawner: &dyn Spawner, task: impl Future<Output = ()> + 'static) -> Self {
        let (task, handle) = abortable(task);
        spawner.spawn(task.map(drop).boxed_local());
        Self(handle)
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The thread of a task that [`Spawner::spawn_apart`] started, if the task has its own thread.
#[derive(Default)]
pub(crate) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    /// Waits for the thread, whose task must have been told to end.
    pub fn join(self) {
        if let Some(handle) =
            self.0.filter(|handle| handle.thread().id() != std::thread::current().id())
        {
            // If the thread panicked, the panic has been printed and has reached the callers as an
            // error.
            let _ = handle.join();
        }
    }
}

pub(crate) struct Threads {
    /// A reactor costs descriptors, which groups in memory can do without.
    pub have_sockets: bool,
}

#[cfg(feature = "federated")]
pub(crate) const THREADS: &dyn Spawner = &Threads { have_sockets: true };

impl Spawner for Threads {
    fn spawn(&self, task: LocalBoxFuture<'static, ()>) {
        tokio::task::spawn_local(task);
    }

    fn spawn_apart(&self, name: &str, uses_network: bool, make: MakeTask) -> io::Result<Thread> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        if uses_network && self.have_sockets {
            builder.enable_io();
        }
        let runtime = Runtime(Some(builder.enable_time().build()?));
        let thread = std::thread::Builder::new().name(name.to_owned()).spawn(move || {
            // This thread's reactor wakes sleeping calls, so the thread must get a core quickly.
            if uses_network {
                super::time_slice::shorten();
            }
            runtime.run(make);
        })?;
        Ok(Thread(Some(thread)))
    }

    fn may_block(&self) -> bool {
        true
    }

    fn has_one_thread(&self) -> bool {
        super::own_threads::program_has_one_thread()
    }
}

/// A tokio runtime that may be dropped anywhere. If its thread fails to start, it is dropped on the
/// caller's thread, which may be inside another runtime.
struct Runtime(Option<tokio::runtime::Runtime>);

impl Runtime {
    fn run(self, make: MakeTask) {
        if let Some(runtime) = &self.0 {
            tokio::task::LocalSet::new().block_on(runtime, async { make().await });
        }
    }
}

impl Drop for Runtime {
    /// The wait is bounded because a name look-up may be stuck.
    fn drop(&mut self) {
        match self.0.take() {
            Some(runtime) if tokio::runtime::Handle::try_current().is_ok() => {
                runtime.shutdown_background()
            }
            Some(runtime) => runtime.shutdown_timeout(Duration::from_millis(100)),
            None => {}
        }
    }
}
