//! How a group forms, and whom it refuses.

use std::time::Duration;

use allhands::{Communicator, Config, Coordinator, ErrorKind, Op, Transport, blocking};
use futures::executor::block_on;
use futures::future::{Either, join, select, try_join_all};

use crate::support::{Fabric, config, coordinator, failed, on_threads, run};

fn gather_ranks(config: Config) -> Vec<usize> {
    let comm = blocking::Communicator::join(config).unwrap();
    comm.all_gather(&[comm.rank()]).unwrap()
}

#[test]
fn a_coordinator_is_reached_by_ipv6_or_by_name() {
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    for host in ["localhost", "[::1]"].into_iter().take(1 + usize::from(has_ipv6)) {
        let (listen, size) = (format!("{host}:0"), Config::default().world_size(3));
        let coordinator = block_on(Coordinator::start(&listen, size)).unwrap();
        let (_, port) = coordinator.address().rsplit_once(':').unwrap();
        let config = config(&format!("{host}:{port}")).transport(Transport::Tcp);
        assert_eq!(on_threads(3, |_| gather_ranks(config.clone())), [[0, 1, 2]; 3]);
    }
}

#[test]
fn ranks_not_asked_for_are_given_out_by_host() {
    let coordinator = coordinator(5);
    let config = |host| config(coordinator.address()).host(host);
    let configs = [config("b"), config("a"), config("z").rank(1), config("b"), config("a")];
    let group = block_on(try_join_all(configs.map(Communicator::join))).unwrap();
    let ranks: Vec<usize> = group.iter().map(Communicator::rank).collect();
    assert_eq!((ranks[1] + ranks[4], ranks[2], ranks[0] + ranks[3]), (2, 1, 7), "{ranks:?}");
}

#[test]
fn eight_groups_that_start_at_once_never_cross() {
    for fabric in [Fabric::Memory, Fabric::Shm, Fabric::Tcp] {
        on_threads(8, |group| {
            run(fabric, 3, |comm| {
                for _ in 0..20 {
                    assert_eq!(comm.all_gather(&[group]).unwrap(), [group; 3]);
                }
                comm.close().unwrap();
            })
        });
    }
}

#[test]
fn a_duplicate_rank_is_refused_and_the_group_still_forms() {
    let coordinator = coordinator(2);
    let join_as = |rank| Box::pin(Communicator::join(config(coordinator.address()).rank(rank)));
    block_on(async {
        let (Either::Left((refused, waiting)) | Either::Right((refused, waiting))) =
            select(join_as(0), join_as(0)).await;
        failed(refused, ErrorKind::Join, &[], "duplicate rank: rank 0 is taken");
        let (first, second) = join(waiting, join_as(1)).await;
        assert_eq!((first.unwrap().rank(), second.unwrap().rank()), (0, 1));
    });
}

#[test]
fn a_rank_that_does_not_fit_is_told_why() {
    let coordinator = coordinator(2);
    let config = config(coordinator.address());
    for (config, reason) in [
        (config.clone().world_size(3), "world size 3, but the group's is 2"),
        (config.clone().rank(2), "no rank 2 in a group whose world size is 2"),
        (config.token("guess"), "ALLHANDS_TOKEN must be the same"),
    ] {
        failed(blocking::Communicator::join(config), ErrorKind::Join, &[], reason);
    }
}

#[test]
fn settings_that_steer_algorithms_must_agree() {
    let coordinator = coordinator(2);
    let join = |on| Box::pin(Communicator::join(config(coordinator.address()).reproducible(on)));
    let (refused, _) = block_on(select(join(true), join(false))).factor_first();
    failed(refused, ErrorKind::Join, &[], "reproducible true");
}

#[test]
fn a_join_that_times_out_lists_the_missing_ranks() {
    let coordinator = coordinator(4);
    let config = config(coordinator.address()).join_timeout(Duration::from_secs(2));
    for outcome in
        on_threads(2, |index| blocking::Communicator::join(config.clone().rank(2 * index)))
    {
        failed(outcome, ErrorKind::Join, &[1, 3], "missing: ranks 1, 3");
    }
}

#[test]
fn a_coordinator_that_never_comes_is_named() {
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    let config = config(&address).join_timeout(Duration::from_millis(50));
    failed(blocking::Communicator::join(config), ErrorKind::Join, &[], &address);
}

#[test]
fn ranks_may_start_10_seconds_before_the_coordinator() {
    // A socket that is bound but not listening refuses connections, and keeps its port for us.
    let reserved = tokio::net::TcpSocket::new_v4().unwrap();
    reserved.set_reuseaddr(true).unwrap();
    reserved.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = reserved.local_addr().unwrap().to_string();
    std::thread::scope(|scope| {
        let ranks = scope.spawn(|| on_threads(2, |_| gather_ranks(config(&address))));
        std::thread::sleep(Duration::from_secs(10));
        let size = Config::default().world_size(2);
        let _coordinator = block_on(Coordinator::start(&address, size)).unwrap();
        assert_eq!(ranks.join().unwrap(), [[0, 1]; 2]);
    });
}

#[test]
fn one_coordinator_serves_group_after_group() {
    let coordinator = coordinator(2);
    on_threads(2, |rank| {
        for round in 0..10 {
            let comm =
                blocking::Communicator::join(config(coordinator.address()).rank(rank)).unwrap();
            let mut sum = [round];
            comm.all_reduce(&mut sum, Op::Sum).unwrap();
            assert_eq!(sum, [2 * round]);
            comm.close().unwrap();
        }
    });
}

#[test]
fn settings_made_in_code_are_checked_at_join() {
    for (config, key) in [
        (Config::default().world_size(0), "world_size"),
        (Config::default().world_size(1).rank(1), "rank"),
        (Config::default().in_memory_world_size(0), "in_memory_world_size"),
        (Config::default().coordinator("no port"), "coordinator"),
    ] {
        failed(blocking::Communicator::join(config), ErrorKind::Config, &[], key);
    }
    failed(blocking::Communicator::in_memory(0), ErrorKind::Config, &[], "world_size");
}
