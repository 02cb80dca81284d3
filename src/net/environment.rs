//! Everything that the actors take from outside: time, tasks, randomness and the network.
//!
//! The actors use nothing else. So the simulator can replace these, and run a whole group on one thread,
//! in virtual time, and the same way every time.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::{Either, select};

use super::cores::own_cores;
use super::recorder::Recorder;
use crate::config::{Config, Transport};
use crate::protocol::control::Cores;
use crate::protocol::signature::hash;
use crate::runtime::{Clock, Random, Spawner, SystemRandom, Task, Threads, TokioClock};
use crate::transport::{MemoryNetwork, Network, TcpNetwork};

const TIMEOUT_PARTS: u32 = 4;

#[derive(Clone)]
pub(crate) struct Environment {
    pub clock: Arc<dyn Clock>,
    pub spawner: Arc<dyn Spawner>,
    pub random: Arc<dyn Random>,
    /// Reaches the coordinator and every rank.
    pub network: Arc<dyn Network>,
    /// Reaches the ranks on this host through memory.
    pub nearby: Option<Arc<dyn Network>>,
    /// Reaches the processes on this host, over connections that break only when a process ends.
    pub local: Option<Arc<dyn Network>>,
    /// Set if the process's calls go on a timeline.
    pub recorder: Option<Arc<dyn Recorder>>,
    pub host: String,
    pub host_id: u64,
    pub process: u32,
    /// Whether to list the job for `allhands status`, which is of use only if other processes can reach it.
    pub is_listed: bool,
    /// The cores that this process may use; `None` in virtual time.
    pub cores: Option<Cores>,
}

impl Environment {
    /// For a rank or coordinator that talks to other processes.
    pub fn between_processes(config: &Config) -> Self {
        #[cfg(target_os = "linux")]
        let shared_memory = Some(Arc::new(crate::transport::ShmNetwork) as _);
        #[cfg(not(target_os = "linux"))]
        let shared_memory = None;
        let nearby = shared_memory.clone().filter(|_| config.transport != Transport::Tcp);
        let env = Self::real(Arc::new(TcpNetwork), nearby, Threads { have_sockets: true });
        Self { local: shared_memory, ..env.on_host(config) }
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
            is_listed: threads.have_sockets,
            spawner: Arc::new(threads),
            random: Arc::new(SystemRandom),
            network,
            nearby,
            local: None,
            recorder: None,
            host_id: host_id(&host),
            host,
            process: std::process::id(),
            cores: Some(own_cores()),
        }
    }

    /// Runs `task` beside the calling task, until it ends or the returned value is dropped.
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) -> Task {
        Task::spawn(&*self.spawner, task)
    }

    /// The output of `work`, unless `limit` passes first. It sleeps in several parts, so that a pause of
    /// this process uses up only one part of the time that the other end has to answer.
    pub async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let sleep = async {
            for _ in 0..TIMEOUT_PARTS {
                self.clock.sleep(limit / TIMEOUT_PARTS).await;
            }
        };
        match select(pin!(work), pin!(sleep)).await {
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
    hash(&[name.as_bytes(), &boot, namespace.as_os_str().as_encoded_bytes()].concat())
}
