//! Tagged sends and receives.

use allhands::ErrorKind::{Cancelled, InvalidInput, Mismatch, RankLeft};
use allhands::Op;
use futures::future::try_join_all;

use crate::support::{FABRICS, Fabric, failed, run};

#[test]
fn tags_are_matched_in_any_order_and_each_keeps_its_own() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            let (to, from) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3);
            let lengths = [0, 1, 16_384, 16_385, 1_000_000];
            comm.block_on(async |comm| {
                let message = |tag: u64, len| vec![tag as u32 + 1; len];
                let sends: Vec<_> = (0..3)
                    .flat_map(|tag| lengths.map(|len| comm.send(message(tag, len), to, tag)))
                    .collect();
                // Messages that nobody has asked for must not hold up a collective.
                assert_eq!(comm.all_reduce([1], Op::Sum).await.unwrap(), [3]);
                for tag in [2, 0, 1] {
                    for len in lengths {
                        assert!(comm.receive::<u32>(from, tag).await.unwrap() == message(tag, len));
                    }
                }
                try_join_all(sends).await.unwrap();
            });
            comm.close().unwrap();
        });
    }
}

#[test]
fn a_flood_of_small_messages_arrives_in_order() {
    for fabric in [Fabric::Shm, Fabric::Tcp] {
        run(fabric, 2, |comm| {
            for index in 0..3_000u64 {
                match comm.rank() {
                    0 => comm.send(&[index; 1000], 1, 0).unwrap(),
                    _ => assert_eq!(comm.receive::<u64>(0, 0).unwrap(), [index; 1000]),
                }
            }
        });
    }
}

#[test]
fn a_rank_may_send_to_itself_but_not_to_nobody() {
    run(Fabric::Memory, 1, |comm| {
        failed(comm.send(&[1u8], 1, 0), InvalidInput, &[0], "no rank 1 in a group of 1");
        comm.send(&[7u8; 100_000], 0, 3).unwrap();
        assert_eq!(comm.receive::<u8>(0, 3).unwrap(), [7; 100_000]);
    });
}

#[test]
fn what_a_leaver_sent_still_arrives() {
    for fabric in FABRICS {
        let has_left = std::sync::Barrier::new(2);
        run(fabric, 2, |comm| {
            if comm.rank() == 0 {
                comm.send(&[42u8], 1, 0).unwrap();
                drop(comm);
                has_left.wait();
                return;
            }
            has_left.wait();
            assert_eq!(comm.receive::<u8>(0, 0).unwrap(), [42]);
            failed(comm.receive::<u8>(0, 0), RankLeft, &[0], "receive from rank 0 with tag 0");
        });
    }
}

#[test]
fn a_message_of_another_type_is_a_mismatch() {
    run(Fabric::Tcp, 2, |comm| {
        let outcome = match comm.rank() {
            0 => comm.send(&[1.0f32], 1, 5).and_then(|()| comm.close()),
            _ => comm.receive::<i32>(0, 5).map(drop),
        };
        failed(outcome, Mismatch, &[0, 1], "sent f32 with tag 5, but rank 1 asked for i32");
    });
}

#[test]
fn a_message_fills_a_buffer_of_its_length_and_no_other() {
    for (len, asked) in [(3, 2), (3, 4), (100_000, 99_999), (100_000, 100_001)] {
        run(Fabric::Tcp, 2, |comm| {
            let message: Vec<u32> = (0..len).collect();
            let outcome = if comm.rank() == 0 {
                comm.send(&message, 1, 5).unwrap();
                comm.send(&message, 1, 5).and_then(|()| comm.close())
            } else {
                let mut buffer = vec![0u32; len as usize];
                comm.receive_into(&mut buffer, 0, 5).unwrap();
                assert_eq!(buffer, message);
                comm.receive_into(&mut vec![0u32; asked], 0, 5)
            };
            let text = format!("sent {len} x u32 with tag 5, but rank 1 asked for {asked} x u32");
            failed(outcome, Mismatch, &[0, 1], &text);
        });
    }
}

#[test]
fn a_mismatch_is_not_blamed_on_the_senders_leaving() {
    for fabric in FABRICS {
        run(fabric, 2, |comm| {
            if comm.rank() == 0 {
                comm.send(&[1.0f32], 1, 5).unwrap();
                return;
            }
            failed(comm.receive::<u8>(0, 0), RankLeft, &[0], "receive from rank 0 with tag 0");
            failed(comm.receive::<i32>(0, 5), Mismatch, &[0, 1], "sent f32 with tag 5");
        });
    }
}

#[test]
fn four_mib_are_sent_while_the_receiver_does_anything_else_again_and_again() {
    for fabric in FABRICS {
        let has_sent = std::sync::Barrier::new(2);
        run(fabric, 2, |comm| {
            let bursts = [(1, 513), (8192, 9), (8192, 64), (16, 32_768), (8192, 64), (8192, 64)];
            for (round, (len, count)) in bursts.into_iter().enumerate() {
                if comm.rank() == 0 {
                    (0..count).for_each(|index| comm.send(&vec![index; len], 1, 0).unwrap());
                }
                if round % 2 == 0 {
                    comm.barrier().unwrap();
                } else {
                    has_sent.wait();
                }
                for index in (0..count).filter(|_| comm.rank() == 1) {
                    assert!(comm.receive::<u64>(0, 0).unwrap() == vec![index; len]);
                }
                comm.barrier().unwrap();
            }
        });
    }
}

#[test]
fn two_ranks_may_both_send_first_for_ever() {
    run(Fabric::Shm, 2, |comm| {
        let (peer, mut message) = (1 - comm.rank(), [0u8; 64 << 10]);
        for _ in 0..500 {
            comm.send(&message, peer, 0).unwrap();
            comm.receive_into(&mut message, peer, 0).unwrap();
        }
    });
}

#[test]
fn what_did_not_fit_on_the_link_outlives_its_sender() {
    for fabric in FABRICS {
        let has_left = std::sync::Barrier::new(2);
        run(fabric, 2, |comm| {
            if comm.rank() == 0 {
                (0..64u8).for_each(|index| comm.send(&[index; 64 << 10], 1, 0).unwrap());
                drop(comm);
                has_left.wait();
                return;
            }
            has_left.wait();
            (0..64)
                .for_each(|index| assert!(comm.receive::<u8>(0, 0).unwrap() == [index; 64 << 10]));
        });
    }
}

#[test]
fn closing_ends_the_sends_and_receives_that_nothing_matches() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            let next = (comm.rank() + 1) % 3;
            comm.block_on(async |comm| {
                let receive = comm.receive::<u8>(next, 0);
                let own = comm.receive::<u8>(comm.rank(), 0);
                let send = comm.send(vec![0u8; 1 << 20], next, 1);
                comm.close().await.unwrap();
                failed(receive.await, RankLeft, &[next], "receive from");
                failed(own.await, RankLeft, &[comm.rank()], "receive from");
                failed(send.await, RankLeft, &[next], "send to");
            });
        });
    }
}

#[test]
fn a_closing_rank_still_takes_what_it_asked_for_and_holds_nobody_up() {
    run(Fabric::Tcp, 2, |comm| {
        if comm.rank() == 0 {
            let receive = comm.block_on(async |comm| Some(comm.receive::<u8>(1, 0))).unwrap();
            failed(comm.close(), RankLeft, &[0], "after 0 calls");
            assert_eq!(futures::executor::block_on(receive).unwrap(), [7]);
        } else {
            failed(comm.barrier(), RankLeft, &[0], "after 0 calls");
            comm.send(&[7u8], 0, 0).unwrap();
        }
    });
}

#[test]
fn a_cancelled_receive_leaves_its_message_to_the_next() {
    run(Fabric::Shm, 2, |comm| {
        let peer = 1 - comm.rank();
        comm.block_on(async |comm| {
            let (cancelled, kept) = (comm.receive::<u8>(peer, 0), comm.receive::<u8>(peer, 1));
            comm.cancel_receives(peer, 0);
            failed(cancelled.await, Cancelled, &[], "with tag 0 failed: it was cancelled");
            comm.barrier().await.unwrap();
            comm.send([0u8], peer, 0).await.unwrap();
            comm.send([1u8], peer, 1).await.unwrap();
            assert_eq!(kept.await.unwrap(), [1]);
            assert_eq!(comm.receive::<u8>(peer, 0).await.unwrap(), [0]);
            comm.close().await.unwrap();
        });
    });
}

/// If matching took quadratic time, this would take many minutes.
#[test]
fn many_receives_and_messages_are_matched_out_of_order() {
    const COUNT: u64 = 100_000;
    run(Fabric::Shm, 2, |comm| {
        comm.block_on(async |comm| {
            if comm.rank() == 0 {
                comm.barrier().await.unwrap();
                let tags = (0..2 * COUNT).rev();
                try_join_all(tags.map(|tag| comm.send([tag], 1, tag))).await.unwrap();
                // Dropping the handle would wait only briefly for those that are still on their way.
                return comm.close().await.unwrap();
            }
            // The first half are posted before their messages come, and the others after.
            for tags in [0..COUNT, COUNT..2 * COUNT] {
                let receives = try_join_all(tags.clone().map(|tag| comm.receive::<u64>(0, tag)));
                if tags.start == 0 {
                    comm.barrier().await.unwrap();
                }
                assert!(receives.await.unwrap().concat().into_iter().eq(tags));
            }
        });
    });
}
