//! Ranks that leave, abort or panic.

use std::error::Error as _;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Barrier;

use allhands::ErrorKind::{Aborted, CoordinatorLost, RankLeft};
use allhands::Op;
use allhands::blocking::Communicator;

use crate::support::{FABRICS, Fabric, config, coordinator, failed, on_threads, run};

#[test]
fn the_others_finish_what_a_leaver_finished_and_no_more() {
    for fabric in FABRICS {
        let has_left = Barrier::new(4);
        run(fabric, 4, |comm| {
            if comm.rank() == 0 {
                (0..100).for_each(|call| comm.broadcast(&mut [call], 0).unwrap());
                drop(comm);
                has_left.wait();
                return;
            }
            has_left.wait();
            for call in 0..100 {
                let mut value = [0];
                comm.broadcast(&mut value, 0).unwrap();
                assert_eq!(value, [call]);
            }
            failed(comm.barrier(), RankLeft, &[0], "left the group after 100 calls");
            failed(comm.close(), RankLeft, &[0], "rank 0");
        });
    }
}

#[test]
fn a_rank_that_closes_too_soon_learns_of_it() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            if comm.rank() != 1 {
                failed(comm.all_reduce(&mut [1], Op::Sum), RankLeft, &[1], "all_reduce #0 failed");
            }
            failed(comm.close(), RankLeft, &[1], "after 0 calls");
        });
    }
}

#[test]
fn a_closed_handle_refuses_calls_and_closes_again() {
    run(Fabric::Shm, 2, |comm| {
        // Rank 0 knows of rank 1's departure, which must not be taken for the cause.
        if comm.rank() == 0 {
            failed(comm.receive::<u8>(1, 0), RankLeft, &[1], "left the group");
        }
        for _ in 0..2 {
            comm.close().unwrap();
        }
        failed(comm.barrier(), RankLeft, &[comm.rank()], "has closed this communicator");
        comm.close().unwrap();
    });
}

#[test]
fn an_abort_reaches_every_rank_with_its_text() {
    for fabric in FABRICS {
        let causes = run(fabric, 4, |comm| {
            if comm.rank() == 2 {
                comm.abort("disk\nfull");
            }
            let outcome = comm.all_reduce(&mut vec![0u8; 1 << 20], Op::Max);
            let error = failed(outcome, Aborted, &[2], "aborted: disk\\nfull");
            failed(comm.barrier(), Aborted, &[2], &format!("process {}", std::process::id()));
            failed(comm.send(&[0], 0, 0), Aborted, &[2], "full");
            failed(comm.close(), Aborted, &[2], "full");
            error.source().unwrap().to_string()
        });
        assert!(causes.iter().all(|cause| *cause == causes[0]), "{causes:?}");
    }
}

#[test]
fn a_panic_is_an_abort() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| match comm.rank() {
            1 => {
                let work = AssertUnwindSafe(move || panic!("a bug on rank {}", comm.rank()));
                assert!(catch_unwind(work).is_err());
            }
            _ => {
                let error = failed(comm.barrier(), Aborted, &[1], "it panicked at tests/group/");
                assert!(error.to_string().ends_with(": a bug on rank 1"), "{error}");
            }
        });
    }
}

#[test]
fn a_panic_in_a_merge_function_is_an_abort() {
    run(Fabric::Tcp, 2, |comm| {
        failed(comm.all_reduce_value(1, |_, _| panic!("no merging")), Aborted, &[0], "no merging");
    });
}

#[test]
fn a_lost_coordinator_fails_the_calls() {
    let coordinator = coordinator(2);
    let group = on_threads(2, |_| Communicator::join(config(coordinator.address())).unwrap());
    drop(coordinator);
    failed(group[0].barrier(), CoordinatorLost, &[], "the coordinator was lost");
    failed(group[1].close(), CoordinatorLost, &[], "the coordinator was lost");
}
