//! What the crate does only for the Python package and the C library.

use std::iter::{empty, once};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Barrier, Mutex, mpsc};
use std::time::Duration;

use allhands::binding::{self, Collective, Kind, Started};
use allhands::blocking::Communicator;
use allhands::{Config, ErrorKind, Op, Result};
use futures::executor::block_on;

use crate::support::{FABRICS, Fabric, failed, run};

fn receive_from_any(comm: &Communicator, len: usize, tag: u64) -> Result<usize> {
    let (comm, buffer) = (binding::asynchronous(comm), vec![0u32; len]);
    let receive = Started::receive(comm, buffer, (None, Some(tag)), binding::Intake::Exact);
    receive.wait(comm, None);
    Ok(receive.status()?.unwrap().source)
}

#[test]
fn a_receive_from_any_rank_fails_only_once_all_have_left() {
    for (fabric, len) in FABRICS.into_iter().flat_map(|it| [(it, 1), (it, 100_000)]) {
        run(fabric, 3, |comm| match comm.rank() {
            0 => {
                assert_eq!(receive_from_any(&comm, len, 7).unwrap(), 2);
                failed(comm.receive::<u8>(2, 0), ErrorKind::RankLeft, &[2], "");
                comm.send(&[0u8], 1, 0).unwrap();
                assert_eq!(receive_from_any(&comm, len, 7).unwrap(), 1);
                assert_eq!(receive_from_any(&comm, 1, 8).unwrap(), 2);
                let outcome = receive_from_any(&comm, len, 7);
                failed(outcome, ErrorKind::RankLeft, &[1], "receive from any rank with tag 7");
            }
            1 => {
                comm.receive::<u8>(0, 0).unwrap();
                comm.send(&vec![1u32; len], 0, 7).unwrap();
            }
            _ => {
                comm.send(&[2u32], 0, 8).unwrap();
                comm.send(&vec![2u32; len], 0, 7).unwrap();
            }
        });
    }
}

#[test]
fn senders_take_turns_at_receives_from_any_rank() {
    run(Fabric::Shm, 3, |comm| {
        if comm.rank() > 0 {
            return [7, 7, 0].into_iter().for_each(|tag| comm.send(&[1u32], 0, tag).unwrap());
        }
        (1..3).for_each(|peer| drop(comm.receive::<u32>(peer, 0).unwrap()));
        assert_eq!([(); 4].map(|()| receive_from_any(&comm, 1, 7).unwrap()), [1, 2, 1, 2]);
    });
}

#[test]
fn a_changed_call_timeout_ends_a_wait_for_any_rank() {
    let has_failed = Barrier::new(3);
    run(Fabric::Tcp, 3, |comm| {
        let set = |timeout| binding::set_call_timeout(binding::asynchronous(&comm), timeout);
        failed(set(Duration::ZERO), ErrorKind::Config, &[], "call_timeout must be from");
        if comm.rank() == 1 {
            set(Duration::from_millis(100)).unwrap();
            let text = "receive from any rank with tag 7: waiting 0.";
            failed(receive_from_any(&comm, 1, 7), ErrorKind::Timeout, &[0, 2], text);
        }
        has_failed.wait();
    });
}

#[test]
fn a_ranks_coordinator_keeps_to_its_ports() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let config = Config::default().world_size(2).ports(port..=port);
    let outcome = block_on(binding::host("127.0.0.1:0", config));
    failed(outcome, ErrorKind::Join, &[], "are all in use; widen ALLHANDS_PORTS");
}

#[test]
fn a_check_that_panics_does_not_end_the_loan_of_a_buffer() {
    let (panicked, has_panicked) = mpsc::channel();
    let has_panicked = Mutex::new(has_panicked);
    run(Fabric::Memory, 2, |comm| {
        let mut values = [1u8];
        if comm.rank() == 1 {
            has_panicked.lock().unwrap().recv().unwrap();
            return comm.all_reduce(&mut values, Op::Sum).unwrap();
        }
        let panicked = panicked.clone();
        let check = move || {
            panicked.send(()).unwrap();
            resume_unwind(Box::new("planned"))
        };
        let call =
            || binding::watching(Duration::ZERO, check, || comm.all_reduce(&mut values, Op::Sum));
        let panic = catch_unwind(AssertUnwindSafe(call)).unwrap_err();
        assert_eq!((panic.downcast_ref(), values), (Some(&"planned"), [2]));
    });
}

/// The engine begins the 1,025th rooted call in a row with a barrier. A binding gives a broadcast's root
/// and a reduce's other ranks a buffer that is only to be read, so that barrier must not write to it.
#[test]
fn a_long_run_of_rooted_calls_only_reads_a_read_only_buffer() {
    for (is_broadcast, is_started) in [(true, false), (true, true), (false, false), (false, true)] {
        run(Fabric::Memory, 3, |comm| {
            let writes = is_broadcast != (comm.rank() == 0);
            for number in 0..1030 {
                let mut values = [number + comm.rank()];
                let expected = if is_broadcast { number } else { 3 * number + 3 };
                let call = match is_broadcast {
                    true => Collective::of(Kind::Broadcast).root(0),
                    false => Collective::of(Kind::Reduce).op(Op::Sum).root(0),
                };
                match (writes, is_started) {
                    (true, _) => call.run(&comm, empty(), once(&mut values[..])),
                    (false, false) => call.run(&comm, once(&values[..]), empty()),
                    (false, true) => {
                        let started = call.start(binding::asynchronous(&comm), Some(values), None);
                        started.wait(binding::asynchronous(&comm), None);
                        started.outcome()
                    }
                }
                .unwrap();
                assert_eq!(values, [if writes { expected } else { number + comm.rank() }]);
            }
        });
    }
}

/// The ranks alternate between the two forms, so each must keep a schedule for both.
#[test]
fn an_average_out_of_place_pairs_with_one_in_place() {
    for (fabric, len) in FABRICS.into_iter().flat_map(|it| [(it, 0), (it, 3), (it, 300_000)]) {
        run(fabric, 3, |comm| {
            let call = Collective::of(Kind::AllReduce).op(Op::Average);
            for turn in 0..6 {
                let data = Vec::from_iter((0..len).map(|at| (at + turn + comm.rank()) as f32));
                let (input, mut output) = match (turn + comm.rank()) % 2 {
                    0 => (&data[..], vec![f32::NAN; len]),
                    _ => (&[][..], data.clone()),
                };
                let outcome = call.repeat(&comm, input, &mut output);
                let run = || call.run(&comm, once(input), once(&mut output[..])).map(drop);
                outcome.unwrap_or_else(run).unwrap();
                assert!(output.into_iter().eq((0..len).map(|at| (at + turn + 1) as f32)));
            }
        });
    }
}
