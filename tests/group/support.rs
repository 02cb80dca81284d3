//! Starts groups for the tests.

use std::fmt::Debug;
use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::{Config, Coordinator, Error, ErrorKind, Result, Transport};
use futures::executor::block_on;

/// What lies between the ranks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fabric {
    Memory,
    Shm,
    Tcp,
    /// Pairs of ranks share memory, and use TCP beyond their pair.
    Hosts,
    /// Each rank is a host, and each link has three connections.
    Striped,
}

pub const FABRICS: [Fabric; 5] =
    [Fabric::Memory, Fabric::Shm, Fabric::Tcp, Fabric::Hosts, Fabric::Striped];

pub fn coordinator(size: usize) -> Coordinator {
    block_on(Coordinator::start("127.0.0.1:0", Config::default().world_size(size))).unwrap()
}

/// Settings for joining at `address`, with timeouts that turn a hang into a failed test.
pub fn config(address: &str) -> Config {
    let limit = Duration::from_secs(60);
    Config::default().coordinator(address).join_timeout(limit).call_timeout(limit)
}

/// Runs `work` for each of `0..count` on a thread of its own.
pub fn on_threads<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `work` on every rank of a new group.
pub fn run<T: Send>(
    fabric: Fabric,
    size: usize,
    work: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    run_with(fabric, size, |config| config, work)
}

pub fn run_with<T: Send>(
    fabric: Fabric,
    size: usize,
    adjust: impl Fn(Config) -> Config + Sync,
    work: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let coordinator = coordinator(size);
    on_threads(size, |rank| {
        let address = coordinator.address();
        let config = match fabric {
            Fabric::Memory => Config::default()
                .in_memory_world_size(size)
                .in_memory_rank(rank)
                .in_memory_group(address),
            Fabric::Shm => config(address).rank(rank),
            Fabric::Tcp => config(address).rank(rank).transport(Transport::Tcp),
            Fabric::Hosts => config(address).rank(rank).host(format!("host-{}", rank / 2)),
            Fabric::Striped => config(address).rank(rank).host(format!("host-{rank}")).streams(3),
        };
        work(Communicator::join(adjust(config)).unwrap())
    })
}

/// Checks that a call failed in this way, and returns its error.
#[track_caller]
pub fn failed<T: Debug>(outcome: Result<T>, kind: ErrorKind, ranks: &[usize], text: &str) -> Error {
    let error = outcome.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    assert!(error.to_string().contains(text), "no {text:?} in: {error}");
    error
}
