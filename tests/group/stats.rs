//! What a handle tells of its own calls.

use std::time::Duration;

use allhands::Op;

use crate::support::{FABRICS, run};

#[test]
fn a_rank_counts_its_calls_bytes_and_waiting() {
    for fabric in FABRICS {
        let stats = run(fabric, 2, |comm| {
            (0..40).try_for_each(|_| comm.barrier()).unwrap();
            let before = comm.stats();
            if comm.rank() == 0 {
                comm.receive::<u8>(1, 0).unwrap();
                std::thread::sleep(Duration::from_millis(200));
            } else {
                comm.send(&[0u8; 100], 0, 0).unwrap();
            }
            let line = line!() + 1;
            comm.broadcast(&mut [0u8; 1000], 0).unwrap();
            let after = comm.stats();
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
        // Each frame has a header of 48 bytes.
        assert_eq!([stats[0].0, stats[0].1, stats[1].0, stats[1].1], [1048, 148, 148, 1048]);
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
