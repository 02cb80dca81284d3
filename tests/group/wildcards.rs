//! Receives from any rank or with any tag, probes, and messages that are values.

use allhands::ErrorKind::{Cancelled, InvalidInput, Mismatch, RankLeft, Timeout};
use allhands::MessageStatus;

use crate::support::{FABRICS, Fabric, failed, run, run_with};

fn summary(MessageStatus { source, tag, len, .. }: MessageStatus) -> (usize, u64, usize) {
    (source, tag, len)
}

#[test]
fn any_tag_takes_each_senders_messages_in_their_order() {
    let messages = [(9, 3), (2, 100_000), (u64::MAX, 0), (2, 1), (0, 16_385)];
    for fabric in FABRICS {
        run(fabric, 3, |comm| {
            if comm.rank() > 0 {
                for (tag, len) in messages {
                    comm.send(&vec![comm.rank() as u32; len], 0, tag).unwrap();
                }
                return;
            }
            let mut seen = [Vec::new(), Vec::new(), Vec::new()];
            for _ in 0..2 * messages.len() {
                let (values, status) = comm.receive_any::<u32>(None, None).unwrap();
                assert!(values == vec![status.source as u32; status.len]);
                seen[status.source].push((status.tag, status.len));
            }
            assert_eq!(seen, [&[][..], &messages, &messages]);
        });
    }
}

#[test]
fn a_probe_leaves_the_message_for_its_receive() {
    for len in [3, 100_000] {
        run(Fabric::Shm, 3, |comm| {
            let comm = comm.split(0, 2 - comm.rank()).unwrap();
            match comm.rank() {
                0 => comm.send(&vec![0.5f64; len], 1, 4).unwrap(),
                1 => {
                    for (from, tag) in
                        [(None, None), (Some(0), None), (None, Some(4)), (Some(0), Some(4))]
                    {
                        let status = comm.probe(from, tag).unwrap();
                        assert_eq!((summary(status), status.bytes), ((0, 4, len), 8 * len));
                    }
                    assert!(comm.receive::<f64>(0, 4).unwrap() == vec![0.5; len]);
                }
                _ => {}
            }
            comm.close().unwrap();
        });
    }
}

#[test]
fn a_message_goes_to_the_oldest_wildcard_that_matches_it() {
    run(Fabric::Memory, 1, |comm| {
        comm.block_on(async |comm| {
            let other_tag = comm.receive_any::<u8>(None, Some(2));
            let probe = comm.probe(None, None);
            let first = comm.receive_any::<u8>(Some(0), None);
            let second = comm.receive_any::<u8>(None, Some(1));
            let named = comm.receive::<u8>(0, 1);
            for (value, tag) in [(10u8, 1), (11, 1), (12, 1), (13, 2)] {
                comm.send([value], 0, tag).await.unwrap();
            }
            assert_eq!(named.await.unwrap(), [10]);
            assert_eq!(summary(probe.await.unwrap()), (0, 1, 1));
            for (receive, value) in [(first, 11), (second, 12), (other_tag, 13)] {
                assert_eq!(receive.await.unwrap().0, [value]);
            }
        });
    });
}

#[test]
fn a_cancelled_wildcard_takes_nothing() {
    run(Fabric::Memory, 1, |comm| {
        comm.block_on(async |comm| {
            let (cancelled, kept) =
                (comm.receive_any::<u8>(None, None), comm.receive_any::<u8>(None, Some(1)));
            comm.cancel_any(None, None);
            failed(cancelled.await, Cancelled, &[], "receive from any rank with any tag");
            comm.send([5u8], 0, 1).await.unwrap();
            assert_eq!(kept.await.unwrap().0, [5]);
        });
    });
}

#[test]
fn a_wait_for_one_rank_ends_when_that_rank_leaves() {
    for fabric in FABRICS {
        run(fabric, 3, |comm| match comm.rank() {
            0 => {
                assert_eq!(comm.receive_any::<u8>(Some(1), None).unwrap().0, [1]);
                failed(comm.probe(Some(1), None), RankLeft, &[1], "from rank 1 with any tag");
                comm.send(&[2u8], 2, 0).unwrap();
            }
            1 => comm.send(&[1u8], 0, 8).unwrap(),
            _ => assert_eq!(comm.receive_any::<u8>(Some(0), None).unwrap().0, [2]),
        });
    }
}

#[test]
fn a_probe_that_nobody_answers_times_out() {
    let hurry =
        |config: allhands::Config| config.call_timeout(std::time::Duration::from_millis(200));
    let has_failed = std::sync::Barrier::new(2);
    run_with(Fabric::Memory, 2, hurry, |comm| {
        if comm.rank() == 0 {
            failed(comm.probe(Some(1), None), Timeout, &[1], "from rank 1 with any tag");
        }
        has_failed.wait();
    });
}

#[test]
fn a_value_that_cannot_be_read_fails_only_its_receive() {
    mod old {
        #[derive(serde::Serialize, serde::Deserialize, Debug)]
        pub struct Task {
            pub name: String,
        }
    }
    #[derive(serde::Deserialize, Debug)]
    struct Task {
        #[expect(dead_code, reason = "no message has it")]
        priority: u8,
    }
    run(Fabric::Tcp, 2, |comm| {
        let task = ("x".repeat(100_000), Some(3u32));
        if comm.rank() == 0 {
            for name in [String::new(), task.0.clone()] {
                comm.send_value(&old::Task { name }, 1, 5).unwrap();
            }
            comm.block_on(|comm| comm.send_value(&7u32, 1, 5)).unwrap();
            comm.send(&[1u8, 2, 3], 1, 5).unwrap();
            comm.send_value(&task, 1, 5).unwrap();
        } else {
            let text = "what rank 0 sent with tag 5 was dropped: a value cannot be read as";
            failed(comm.receive_value::<Task>(None, None), InvalidInput, &[], text);
            let awaited = comm.block_on(|comm| comm.receive_value::<Task>(Some(0), Some(5)));
            failed(awaited, InvalidInput, &[], "missing field `priority`");
            for _ in 0..2 {
                let text = "what rank 0 sent with tag 5 is no value of the type u64";
                failed(comm.receive_value::<u64>(Some(0), None), Mismatch, &[], text);
            }
            let (value, status) = comm.receive_value::<(String, Option<u32>)>(None, None).unwrap();
            assert!((value, status.source, status.tag) == (task, 0, 5));
        }
        comm.barrier().unwrap();
        comm.close().unwrap();
    });
}

#[test]
fn a_timeout_passes_over_a_posted_receive_and_a_listening_thread() {
    let hurry = |config: allhands::Config| config.call_timeout(std::time::Duration::from_secs(1));
    let has_failed = std::sync::Barrier::new(3);
    run_with(Fabric::Memory, 3, hurry, |comm| {
        let handle = allhands::binding::asynchronous(&comm);
        let _posted = handle.receive::<u8>((comm.rank() + 1) % 3, 9);
        match comm.rank() {
            0 => std::thread::scope(|scope| {
                scope.spawn(|| failed(comm.receive::<u8>(1, 8), Timeout, &[2], "for rank 2"));
                failed(comm.receive::<u8>(2, 0), Timeout, &[2], "for rank 2");
            }),
            1 => drop(failed(comm.receive::<u8>(0, 0), Timeout, &[2], "for rank 2")),
            _ => {}
        }
        has_failed.wait();
    });
}
