//! Everything that the actors take from outside: time, tasks, chance and the network.
//!
//! They use nothing else, so with these replaced a whole group runs on one thread, in virtual
//! time, and the same way every time.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use actix::dev::channel::{self, AddressReceiver};
use actix::{Actor, Addr, Context};
use futures::FutureExt;
use futures::future::{AbortHandle, Either, LocalBoxFuture, abortable, select};

use crate::config::{Config, Transport};
use crate::protocol::signature::mix;
use crate::transport::{MemoryNetwork, Network, TcpNetwork};

pub(crate) trait Clock: Send + Sync {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;
}

pub(crate) type MakeTask = Box<dyn FnOnce() -> LocalBoxFuture<'static, ()> + Send>;

pub(crate) trait Spawner: Send + Sync {
    /// Runs a task beside the calling one.
    fn spawn(&self, task: LocalBoxFuture<'static, ()>);

    /// Runs a task where the caller's work cannot hold it up. Tasks that it spawns end with it.
    fn spawn_apart(&self, name: &str, uses_network: bool, make: MakeTask) -> io::Result<Thread>;

    /// Whether a thread may block until such a task has done something.
    fn may_block(&self) -> bool;
}

pub(crate) trait Random: Send + Sync {
    fn fill(&self, bytes: &mut [u8]);
}

#[derive(Clone)]
pub(crate) struct Environment {
    pub clock: Arc<dyn Clock>,
    pub spawner: Arc<dyn Spawner>,
    pub random: Arc<dyn Random>,
    /// Reaches the coordinator and every rank.
    pub network: Arc<dyn Network>,
    /// Reaches the ranks on this host through memory.
    pub nearby: Option<Arc<dyn Network>>,
    pub host: String,
    pub host_id: u64,
    pub process: u32,
    /// The cores that this process may use; `None` in virtual time.
    pub cores: Option<usize>,
}

impl Environment {
    /// For a rank or coordinator that talks to other processes.
    pub fn between_processes(config: &Config) -> Self {
        #[cfg(target_os = "linux")]
        let shared_memory = Some(Arc::new(crate::transport::ShmNetwork) as _);
        #[cfg(not(target_os = "linux"))]
        let shared_memory = None;
        let nearby = shared_memory.filter(|_| config.transport != Transport::Tcp);
        Self::real(Arc::new(TcpNetwork), nearby, Threads { have_sockets: true }).on_host(config)
    }

    /// For all the ranks, and the coordinator, of one group in this process.
    pub fn in_memory() -> Self {
        let network = Arc::new(MemoryNetwork::default());
        Self::real(network.clone(), Some(network), Threads { have_sockets: false })
    }

    /// Takes the host name from `config`, if it has one.
    pub fn on_host(self, config: &Config) -> Self {
        match config.host.clone() {
            Some(host) => Self { host_id: host_id(&host), host, ..self },
            None => self,
        }
    }

    fn real(network: Arc<dyn Network>, nearby: Option<Arc<dyn Network>>, threads: Threads) -> Self {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        Self {
            clock: Arc::new(TokioClock(Instant::now())),
            spawner: Arc::new(threads),
            random: Arc::new(SystemRandom),
            network,
            nearby,
            host_id: host_id(&host),
            host,
            process: std::process::id(),
            // This honours affinity masks and cgroup quotas.
            cores: Some(std::thread::available_parallelism().map_or(1, usize::from)),
        }
    }

    /// Runs `task` beside the calling one until it ends or the returned value is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) -> Task {
        let (task, handle) = abortable(task);
        self.spawner.spawn(task.map(drop).boxed_local());
        Task(handle)
    }

    /// The output of `work`, unless `limit` passes first.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        match select(pin!(work), self.clock.sleep(limit)).await {
            Either::Left((output, _)) => Some(output),
            Either::Right(_) => None,
        }
    }

    /// Calls `tick` after each `period`.
    pub fn every(&self, period: Duration, tick: impl Fn() + 'static) -> Task {
        let clock = self.clock.clone();
        self.spawn(async move {
            loop {
                clock.sleep(period).await;
                tick();
            }
        })
    }

    pub fn random_bytes<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.random.fill(&mut bytes);
        bytes
    }
}

/// Two containers may have the same host name yet be unable to share memory, so the identity also
/// takes in the running kernel and the network namespace, which holds the abstract sockets.
fn host_id(name: &str) -> u64 {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let bytes = [name.as_bytes(), &boot, namespace.as_os_str().as_encoded_bytes()].concat();
    bytes.into_iter().fold(0, |hash, byte| mix(hash, byte.into()))
}

/// An actor's address, and the mailbox with which it can later be started on any thread.
pub(super) fn mailbox<A: Actor<Context = Context<A>>>() -> (Addr<A>, AddressReceiver<A>) {
    // Everything uses `do_send`, which no capacity restrains.
    let (sender, receiver) = channel::channel(0);
    (Addr::new(sender), receiver)
}

/// A running task, which ends when this is dropped.
pub(crate) struct Task(AbortHandle);

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// The thread of a task that runs apart, if it has one.
#[derive(Default)]
pub(crate) struct Thread(Option<JoinHandle<()>>);

impl Thread {
    /// Waits for the thread, whose task must have been told to end.
    pub fn join(self) {
        if let Some(handle) =
            self.0.filter(|handle| handle.thread().id() != std::thread::current().id())
        {
            // A panic there has been printed, and has reached the callers as an error.
            let _ = handle.join();
        }
    }
}

struct TokioClock(Instant);

impl Clock for TokioClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        tokio::time::sleep(duration).boxed_local()
    }
}

pub(crate) struct Threads {
    /// A reactor costs descriptors, which groups in memory can do without.
    pub have_sockets: bool,
}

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
        let thread =
            std::thread::Builder::new().name(name.to_owned()).spawn(move || runtime.run(make))?;
        Ok(Thread(Some(thread)))
    }

    fn may_block(&self) -> bool {
        true
    }
}

/// A runtime that may be dropped anywhere, even inside another if its thread fails to start.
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

struct SystemRandom;

impl Random for SystemRandom {
    fn fill(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("every supported system has a source of randomness");
    }
}
