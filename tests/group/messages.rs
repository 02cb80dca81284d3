//! Tagged sends and receives.

use allhands::ErrorKind::{InvalidInput, Mismatch, RankLeft};
use allhands::Op;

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
                futures::future::try_join_all(sends).await.unwrap();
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
