//! Federated mode, over real sockets. `tests/xgboost` tests it against stock XGBoost.

mod calls;
mod certificates;
mod cheating;
mod command;
mod connections;
mod every_call;
mod failures;
mod foreign_server;
mod learning;
mod privacy;
mod private_sketch;
mod proxy;
mod recovery;
mod sums;
mod tls;

use std::fmt::{Debug, Display};

use allhands::blocking::Communicator;
use allhands::federated::{Hub, HubConfig};
use allhands::{Config, ErrorKind, Result};

fn party(address: impl Display, world_size: usize, rank: usize) -> Config {
    Config::default()
        .federated_server_address(address.to_string())
        .federated_world_size(world_size)
        .federated_rank(rank)
}

fn start_hub(world_size: usize) -> Hub {
    Hub::start(HubConfig::new(world_size)).unwrap()
}

/// Joins with each of the settings, then runs `work` on a thread for each.
fn run<T: Send>(
    configs: impl IntoIterator<Item = Config>,
    work: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let group: Vec<_> = configs.into_iter().map(|it| Communicator::join(it).unwrap()).collect();
    std::thread::scope(|scope| {
        let threads: Vec<_> = group.into_iter().map(|comm| scope.spawn(|| work(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn run_job<T: Send>(hub: &Hub, size: usize, work: impl Fn(Communicator) -> T + Sync) -> Vec<T> {
    run((0..size).map(|rank| party(hub.address(), size, rank)), work)
}

#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, ranks: &[usize], text: &str) {
    let error = result.unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{error}");
    assert!(error.to_string().contains(text), "{error}");
}
