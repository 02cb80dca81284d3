//! What a handle tells of its own calls.

use std::sync::{Barrier, OnceLock};
use std::time::Duration;

use allhands::Op;
use allhands::blocking::Communicator;

use crate::support::{FABRICS, run};

#[test]
fn a_rank_counts_its_calls_bytes_and_waiting() {
    for fabric in FABRICS {
        let (both_have_read, receiver) = (Barrier::new(2), OnceLock::<Communicator>::new());
        let stats = run(fabric, 2, |comm| {
            // Bytes count as they arrive, even in a call that they are not for. So neither rank may
            // send more until both have read their figures.
            let read_together = || {
                let stats = comm.stats();
                both_have_read.wait();
                stats
            };
            if comm.rank() == 1 {
                receiver.set(comm.clone()).unwrap();
            }
            (0..40).try_for_each(|_| comm.barrier()).unwrap();
            let before = read_together();
            if comm.rank() == 0 {
                comm.receive::<u8>(1, 0).unwrap();
                // Rank 1 has to wait only if its broadcast begins first.
                while receiver.wait().stats().recent_calls[31].number() < 40 {
                    std::thread::sleep(Duration::from_millis(1));
                }
                std::thread::sleep(Duration::from_millis(200));
            } else {
                comm.send(&[0u8; 100], 0, 0).unwrap();
            }
            let line = line!() + 1;
            comm.broadcast(&mut [0u8; 1000], 0).unwrap();
            let after = read_together();
            let last = after.recent_calls[31];
            assert_eq!((after.calls, after.recent_calls[0].number()), (41, 9));
            assert_eq!(
                last.to_string(),
                format!("#40 broadcast(1000 x u8, root 0) at {}:{line}", file!())
            );
            assert!(last.is_finished());
            comm.close().unwrap();
            (
                after.bytes_sent - before.bytes_sent,
                after.bytes_received - before.bytes_received,
                after.waited - before.waited,
            )
        });
        // Each frame has a header of 24 bytes.
        assert_eq!([stats[0].0, stats[0].1, stats[1].0, stats[1].1], [1024, 124, 124, 1024]);
        assert!(stats[1].2 > Duration::ZERO);
    }
}

#[test]
fn the_call_that_failed_is_the_last_on_record() {
    run(FABRICS[0], 2, |comm| {
        comm.all_reduce(&mut [0], [Op::Min, Op::Max][comm.rank()]).unwrap_err();
        let stats = comm.stats();
        let [call] = stats.recent_calls[..] else { panic!("{stats:?}") };
        assert_eq!((stats.calls, call.name(), call.is_finished()), (0, "all_reduce", false));
    });
}
