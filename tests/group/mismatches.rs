//! Ranks that disagree on a call, or make one that cannot be honoured.

use allhands::ErrorKind::{InvalidInput, Mismatch};
use allhands::blocking::Communicator;
use allhands::{Op, Result};

use crate::support::{FABRICS, Fabric, failed, run};

type Call = fn(&Communicator) -> Result<()>;

#[test]
fn the_odd_rank_out_is_named_with_both_calls() {
    let odd_calls: [(Call, &str); 8] = [
        (|comm| comm.all_reduce(&mut [1f32; 4], Op::Max), "all_reduce(4 x f32, Max)"),
        (|comm| comm.all_reduce(&mut [1i32; 4], Op::Sum), "all_reduce(4 x i32, Sum)"),
        (|comm| comm.all_reduce(&mut [1f32; 5], Op::Sum), "all_reduce(5 x f32, Sum)"),
        (|comm| comm.all_reduce::<f32>(&mut [], Op::Sum), "all_reduce(0 x f32, Sum)"),
        (
            |comm| comm.all_reduce(&mut vec![1f32; 1 << 20], Op::Sum),
            "all_reduce(1048576 x f32, Sum)",
        ),
        (|comm| comm.all_gather(&[1f32; 4]).map(drop), "all_gather(4 x f32)"),
        (|comm| comm.scan(&mut [1f32; 4], Op::Sum), "scan(4 x f32, Sum)"),
        (|comm| comm.barrier(), "barrier()"),
    ];
    for fabric in FABRICS {
        for (index, (odd_call, shown)) in odd_calls.into_iter().enumerate() {
            let odd = index % 3;
            run(fabric, 3, |comm| {
                comm.barrier().unwrap();
                let usual = || comm.all_reduce(&mut [1f32; 4], Op::Sum);
                let outcome = if comm.rank() == odd { odd_call(&comm) } else { usual() };
                let text = format!("rank {odd} called {shown} at {}:", file!());
                let error = failed(outcome, Mismatch, &[odd], &text).to_string();
                assert!(error.contains("call #1") && error.contains("all_reduce(4 x f32, Sum)"));
                failed(comm.close(), Mismatch, &[odd], &text);
            });
        }
    }
}

#[test]
fn roots_that_only_send_learn_of_it_by_close() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            let outcome = comm.broadcast(&mut [1], comm.rank()).and_then(|()| comm.close());
            failed(outcome, Mismatch, &[0, 1], "broadcast(1 x i32, root 1)");
        });
    }
}

#[test]
fn ranks_that_only_wait_for_each_other_are_found_out() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            failed(comm.broadcast(&mut [1], 1 - comm.rank()), Mismatch, &[0, 1], "root 0");
        });
    }
}

#[test]
fn a_frame_of_an_earlier_mismatch_is_never_taken_for_a_later_call() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            let _ = comm.broadcast(&mut [7], comm.rank());
            failed(comm.all_reduce(&mut [1], Op::Sum), Mismatch, &[0, 1], "call #0");
        });
    }
}

#[test]
fn values_of_different_types_are_a_mismatch() {
    run(Fabric::Shm, 3, |comm| {
        let outcome = match comm.rank() {
            0 => comm.all_gather_value(1u32).map(drop),
            _ => comm.all_gather_value(1f32).map(drop),
        };
        failed(outcome, Mismatch, &[0], "all_gather_value");
    });
}

#[test]
fn a_call_that_one_rank_refuses_fails_the_group() {
    let bad_calls: [(Call, &str); 6] = [
        (|comm| comm.all_reduce(&mut [1f32], Op::BitOr), "BitOr is not defined for f32"),
        (|comm| comm.broadcast(&mut [1], 3), "no rank 3 to be the root"),
        (|comm| comm.all_gather_into(&[1], &mut [0; 2]), "the output has 2 elements, not 3"),
        (|comm| comm.all_to_all(&[1; 4]).map(drop), "4 elements do not make 3 equal parts"),
        (|comm| comm.all_to_all_v(&[1; 4], &[1, 1, 1]).map(drop), "the counts add up to 3"),
        (|comm| comm.scatter::<u8>(None, 1).map(drop), "the root passed no data"),
    ];
    for (bad_call, reason) in bad_calls {
        run(Fabric::Tcp, 3, |comm| {
            let outcome = if comm.rank() == 1 { bad_call(&comm) } else { comm.barrier() };
            failed(outcome, InvalidInput, &[1], reason);
        });
    }
}

#[test]
fn an_output_that_proves_too_short_fails_the_group() {
    run(Fabric::Shm, 3, |comm| {
        let mut output = vec![0; if comm.rank() == 2 { 5 } else { 6 }];
        let outcome = comm.all_gather_v_into(&[1u8, 2], &mut output);
        failed(outcome, InvalidInput, &[2], "the result has 6 bytes but its buffer only 5");
    });
}

#[test]
fn scans_and_scatters_refuse_what_they_cannot_honour() {
    let bad_calls: [(Call, &str); 5] = [
        (|comm| comm.scan(&mut [1f32], Op::Average), "a scan cannot take an average"),
        (
            |comm| comm.scatter_v(Some(&[1u8; 3]), &[1, 1], 1).map(drop),
            "add up to 2, but there are 3",
        ),
        (|comm| comm.scatter_v::<u8>(None, &[0, 0], 1).map(drop), "the root passed no data"),
        (|comm| comm.scatter_value(Some(vec![1, 2, 3]), 1).map(drop), "3 values for 2 ranks"),
        (|comm| comm.gather_value(1, 2).map(drop), "no rank 2 to be the root"),
    ];
    for (bad_call, text) in bad_calls {
        run(Fabric::Memory, 2, |comm| {
            let outcome = if comm.rank() == 1 { bad_call(&comm) } else { comm.barrier() };
            failed(outcome, InvalidInput, &[1], text);
        });
    }
}
