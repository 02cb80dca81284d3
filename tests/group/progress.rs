//! Which thread runs a call that has been left running, and that every such call finishes.

use std::pin::pin;
use std::sync::{Barrier, mpsc};
use std::thread::{self, ThreadId};
use std::time::Duration;

use allhands::binding::{self, Intake, Posted, Started};
use allhands::{Communicator, ErrorKind, MessageStatus, Op, Result};
use futures::executor::block_on;
use futures::future::{Either, ready, select};

use crate::support::{FABRICS, Fabric, failed, run};

/// Tells on which thread it is dropped, which for a `Started` call is the thread that ends the call.
struct Telling([u8; 1], mpsc::Sender<ThreadId>);

impl AsMut<[u8]> for Telling {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

impl Drop for Telling {
    fn drop(&mut self) {
        self.1.send(thread::current().id()).unwrap();
    }
}

#[test]
fn a_waiter_ends_its_call_itself_and_a_call_that_nobody_waits_for_ends_too() {
    for fabric in FABRICS {
        let is_waiting = Barrier::new(2);
        run(fabric, 2, |comm| {
            let (handle, (teller, told)) = (binding::asynchronous(&comm), mpsc::channel());
            let start = || {
                Started::receive(
                    handle,
                    Telling([0], teller.clone()),
                    (Some(1), Some(0)),
                    Intake::Exact,
                )
            };
            // The task may be first now and then, since the message can arrive before the wait begins.
            let mut by_waiter = 0;
            for is_waited_for in [true; 50].into_iter().chain([false, true, false, false]) {
                let receive = (comm.rank() == 0).then(start);
                is_waiting.wait();
                let Some(receive) = receive else {
                    comm.send(&[7u8], 0, 0).unwrap();
                    continue;
                };
                if is_waited_for {
                    assert!(receive.wait(handle, None));
                }
                let is_own_thread = told.recv().unwrap() == thread::current().id();
                assert!(is_waited_for || !is_own_thread);
                by_waiter += usize::from(is_own_thread);
            }
            assert!(comm.rank() == 1 || by_waiter > 0, "{fabric:?}");
        });
    }
}

#[test]
fn futures_that_are_never_polled_finish_after_a_run_of_polled_ones() {
    for (fabric, len) in FABRICS.into_iter().flat_map(|it| [(it, 1), (it, 200_000)]) {
        let is_done = Barrier::new(4);
        run(fabric, 4, |comm| {
            let handle = binding::asynchronous(&comm);
            (0..50).for_each(|_| block_on(handle.barrier()).unwrap());
            let sums = [(); 3].map(|()| handle.all_reduce(vec![comm.rank(); len], Op::Sum));
            let check = |sum| assert!(Result::<Vec<usize>>::unwrap(block_on(sum)) == vec![6; len]);
            // Rank 0 polls nothing until the others have their sums, for which it must pass on data.
            if comm.rank() == 0 {
                is_done.wait();
                sums.into_iter().for_each(check);
            } else {
                sums.into_iter().for_each(check);
                is_done.wait();
            }
        });
    }
}

#[test]
fn a_merge_function_never_runs_on_the_executor() {
    run(Fabric::Shm, 2, |comm| {
        let executor = thread::current().id();
        let merge = move |a: u8, b| {
            assert_ne!(thread::current().id(), executor);
            a + b
        };
        for _ in 0..50 {
            assert_eq!(comm.block_on(|comm| comm.all_reduce_value(1, merge)).unwrap(), 2);
        }
    });
}

#[test]
fn a_wait_gives_up_at_its_limit_and_a_wait_for_any_spans_groups() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            let other = comm.duplicate().unwrap();
            if comm.rank() == 1 {
                for (group, tag) in [(&other, 2), (&comm, 1), (&comm, 0)] {
                    comm.barrier().unwrap();
                    group.send(&[0u8], 0, tag).unwrap();
                }
                return;
            }
            let groups = [&comm, &comm, &other].map(binding::asynchronous);
            let start = |tag: usize| {
                Started::receive(groups[tag], [0u8], (Some(1), Some(tag as u64)), Intake::Exact)
            };
            let receives = [0, 1, 2].map(start);
            assert!(!receives[0].wait(groups[0], Some(Duration::from_millis(2))));
            assert!(!receives[0].test(groups[0]));
            for count in [3, 2, 1] {
                comm.barrier().unwrap();
                let calls = Vec::from_iter(receives.iter().zip(groups).take(count));
                assert_eq!(Started::wait_any(&calls), Some(count - 1));
            }
            assert_eq!(Started::wait_any(&[]), None);
        });
    }
}

/// A receive as the C library makes it. The memory is never freed.
struct Receive(Result<Posted, Started>);

impl Receive {
    fn post(comm: &Communicator, len: usize, from: usize, tag: u64) -> Self {
        Self(Posted::receive(comm, vec![0u32; len].leak(), (Some(from), Some(tag))))
    }

    fn wait(self, comm: &Communicator) -> Result<MessageStatus> {
        self.0.and_then(|posted| posted.collect(comm, true)).or_else(|started| {
            started.wait(comm, None);
            started.status().map(Option::unwrap)
        })
    }
}

#[test]
fn posted_receives_take_their_messages_in_order_however_they_are_waited_for() {
    static ZEROS: [u32; 20_000] = [0; 20_000];
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            let (handle, peer, mut rng) =
                (binding::asynchronous(&comm), 1 - comm.rank(), fastrand::Rng::with_seed(2));
            for _ in 0..100 {
                // Both ranks draw the same messages. A message is known by its length.
                let longest = [8, 8, 8, 600, ZEROS.len()][rng.usize(..5)];
                let messages = Vec::from_iter(
                    (0..rng.usize(1..5)).map(|_| (rng.u64(..2), rng.usize(..longest))),
                );
                let mut receives = Vec::from_iter(
                    messages
                        .iter()
                        .map(|&(tag, len)| (Receive::post(handle, len + 1, peer, tag), len)),
                );
                let mut sent = messages.clone();
                if rng.bool() {
                    sent.sort_by_key(|&(tag, _)| tag);
                }
                let send = |&(tag, len): &(u64, usize)| {
                    Started::send_slice(handle, &ZEROS[..len], peer, tag)
                };
                let sends = Vec::from_iter(sent.iter().filter_map(send));
                match rng.u8(..6) {
                    0 => rng.shuffle(&mut receives),
                    1 => comm.barrier().unwrap(),
                    _ => {}
                }
                for (receive, len) in receives {
                    assert_eq!(receive.wait(handle).unwrap().len, len, "{fabric:?}");
                }
                assert!(sends.iter().all(|send| send.wait(handle, None) && send.status().is_ok()));
            }
        });
    }
}

#[test]
fn a_posted_receive_fails_for_a_longer_message_and_for_a_departure() {
    for (is_sent, kind, ranks) in
        [(true, ErrorKind::Mismatch, &[0, 1][..]), (false, ErrorKind::RankLeft, &[1])]
    {
        run(Fabric::Shm, 2, |comm| {
            let handle = binding::asynchronous(&comm);
            if comm.rank() == 1 {
                comm.send(&[0u32], 0, 0).unwrap();
                comm.receive::<u8>(0, 0).unwrap();
                if is_sent {
                    comm.send(&[1u32, 2], 0, 0).unwrap();
                    comm.receive::<u8>(0, 0).unwrap_err();
                }
                return;
            }
            comm.receive::<u32>(1, 0).unwrap();
            let receive = Receive::post(handle, 1, 1, 0);
            comm.send(&[0u8], 1, 0).unwrap();
            failed(receive.wait(handle), kind, ranks, "receive from rank 1 with tag 0");
        });
    }
}

#[test]
fn a_receive_of_a_stashed_message_does_not_cut_into_a_send_that_has_filled_the_link() {
    // Its length does not divide a ring's, so the send that fills the link is left half done.
    static MESSAGE: [u32; 12_345] = [0; 12_345];
    let has_sent = Barrier::new(2);
    run(Fabric::Shm, 2, |comm| {
        let handle = binding::asynchronous(&comm);
        if comm.rank() == 1 {
            // Together these take rank 0 over the size at which it reports what it has received.
            (0..12).for_each(|_| comm.send(&MESSAGE, 0, 1).unwrap());
            comm.send(&[0u32], 0, 2).unwrap();
            has_sent.wait();
            return (0..30).for_each(|_| assert_eq!(comm.receive::<u32>(0, 0).unwrap(), MESSAGE));
        }
        comm.receive::<u32>(1, 2).unwrap();
        let receives = [(); 12].map(|()| Receive::post(handle, MESSAGE.len(), 1, 1));
        let sends =
            Vec::from_iter((0..30).filter_map(|_| Started::send_slice(handle, &MESSAGE, 1, 0)));
        has_sent.wait();
        assert!(receives.into_iter().all(|it| it.wait(handle).unwrap().len == MESSAGE.len()));
        assert!(sends.iter().all(|send| send.wait(handle, None) && send.status().is_ok()));
    });
}

#[test]
fn a_loop_of_calls_that_never_wait_lets_other_tasks_run() {
    let comm = block_on(Communicator::join(Default::default())).unwrap();
    let calls = pin!(async {
        for _ in 0..1000 {
            comm.barrier().await.unwrap();
        }
    });
    assert!(matches!(block_on(select(calls, ready(()))), Either::Right(_)));
}
