//! `recover` and `admit` between threads.

use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::{ErrorKind, Op, Transport};

use crate::support::{FABRICS, Fabric, config, coordinator, failed, on_threads, run};

#[test]
fn survivors_learn_how_many_calls_each_had_finished_and_get_no_stale_frame() {
    for fabric in FABRICS {
        run(fabric, 3, |old| {
            let (rank, side) = (old.rank(), old.duplicate().unwrap());
            old.barrier().unwrap();
            // These frames are sent, and never asked for.
            if rank == 0 {
                (0..5).try_for_each(|_| old.broadcast(&mut [1u8], 0)).unwrap();
                old.send(&[1u8], 2, 0).unwrap();
            }
            side.barrier().unwrap();
            match rank {
                1 => return old.abort("disk full"),
                _ => failed(side.barrier(), ErrorKind::Aborted, &[1], "disk full"),
            };
            failed(side.recover(), ErrorKind::Unsupported, &[], "sub-group");
            let new = old.recover().unwrap();
            let origins: Vec<_> =
                new.origins().iter().map(|origin| (origin.rank, origin.finished)).collect();
            assert_eq!(origins, [(0, 7), (2, 2)]);
            let mut value = [2 + rank as u8];
            new.broadcast(&mut value, 0).unwrap();
            new.send(&value, 1 - new.rank(), 0).unwrap();
            assert_eq!(new.receive::<u8>(1 - new.rank(), 0).unwrap(), [2]);
            for stale in [&old, &side] {
                failed(stale.barrier(), ErrorKind::Aborted, &[1], "disk full");
            }
            new.close().unwrap();
        });
    }
}

#[test]
fn a_group_recovers_whole_from_mismatch_after_mismatch() {
    run(Fabric::Shm, 3, |mut comm| {
        for odd in (0..3).cycle().take(20) {
            let op = if comm.rank() == odd { Op::Min } else { Op::Max };
            failed(comm.all_reduce(&mut [0], op), ErrorKind::Mismatch, &[odd], "");
            comm = comm.recover().unwrap();
            assert_eq!(comm.world_size(), 3);
        }
        comm.close().unwrap();
        failed(comm.recover(), ErrorKind::RankLeft, &[comm.rank()], "closed");
    });
}

#[test]
fn a_group_recovers_from_a_clean_departure() {
    run(Fabric::Memory, 3, |comm| {
        if comm.rank() != 0 {
            failed(comm.barrier(), ErrorKind::RankLeft, &[0], "");
            let comm = comm.recover().unwrap();
            assert_eq!(comm.all_gather(&[comm.rank()]).unwrap(), [0, 1]);
        }
    });
}

#[test]
fn recovering_a_sound_group_fails_it_for_the_others() {
    run(Fabric::Memory, 2, |comm| {
        if comm.rank() == 0 {
            failed(comm.barrier(), ErrorKind::Aborted, &[1], "it called recover");
        }
        comm.recover().unwrap().barrier().unwrap();
    });
}

#[test]
fn a_local_rank_grows_its_group_and_the_old_handle_is_closed() {
    let coordinator = coordinator(1);
    let settings = || config(coordinator.address()).transport(Transport::Tcp);
    let has_joined = std::sync::Barrier::new(2);
    let sums = on_threads(2, |thread| {
        if thread == 1 {
            has_joined.wait();
            return Communicator::join(settings()).unwrap().all_gather(&[20]).unwrap();
        }
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        tokio::task::LocalSet::new().block_on(&runtime, async {
            let old = allhands::Communicator::join_local(settings()).await.unwrap();
            has_joined.wait();
            while old.newcomers().await.unwrap() == 0 {}
            let new = old.admit().await.unwrap();
            failed(old.barrier().await, ErrorKind::RankLeft, &[0], "closed");
            new.all_gather([10]).await.unwrap()
        })
    });
    assert_eq!(sums, [[10, 20]; 2]);
    futures::executor::block_on(coordinator.finished()).unwrap();
}

#[test]
fn threads_replace_a_coordinator_that_has_stopped() {
    let first = coordinator(4);
    let settings = config(first.address())
        .liveness_timeout(Duration::from_secs(2))
        // Waiting this out would outlast the test.
        .recovery_timeout(Duration::from_secs(3600));
    let old = on_threads(4, |rank| Communicator::join(settings.clone().rank(rank)).unwrap());
    drop(first);
    let old = Vec::from_iter(old.into_iter().skip(1));
    let new = on_threads(3, |index| old[index].recover().unwrap());
    let ranks = on_threads(3, |index| new[index].all_gather(&[old[index].rank()]).unwrap());
    assert_eq!(ranks, [[1, 2, 3]; 3]);
}
