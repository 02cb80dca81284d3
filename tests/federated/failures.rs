//! Parties that disagree, abort, leave, dawdle or ask for too much.

use std::sync::Barrier;
use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::federated::{Hub, HubConfig};
use allhands::{ErrorKind, Op, Result};

use crate::{assert_fails, party, run, run_job, start_hub};

type Call = fn(&Communicator) -> Result<()>;

#[test]
fn calls_that_look_alike_on_the_wire_are_still_told_apart() {
    let pairs: [(Call, Call, &str); 4] = [
        (
            |comm| comm.all_gather(&[1u32]).map(drop),
            |comm| comm.all_gather(&[1f32]).map(drop),
            "ranks 0, 1 called all_gather(1 x u32); rank 2 called all_gather(1 x f32)",
        ),
        (|comm| comm.barrier(), |comm| comm.all_gather(&[0u8]).map(drop), "barrier()"),
        (
            |comm| comm.broadcast(&mut [0u8; 2], 0),
            |comm| comm.broadcast(&mut [0u8; 3], 0),
            "3 x u8",
        ),
        (
            |comm| comm.all_reduce(&mut [1], Op::Sum),
            |comm| {
                comm.all_reduce(&mut [1], Op::Product)
                    .or_else(|_| comm.all_reduce(&mut [2], Op::Sum))
            },
            "after 1 unsupported",
        ),
    ];
    let hub = start_hub(3);
    for (usual, odd, text) in pairs {
        run_job(&hub, 3, |comm| {
            let call = if comm.rank() == 2 { odd } else { usual };
            assert_fails(call(&comm), ErrorKind::Mismatch, &[2], text);
            assert_fails(comm.barrier(), ErrorKind::Mismatch, &[2], text);
            assert_fails(comm.close(), ErrorKind::Mismatch, &[2], text);
        });
    }
}

#[test]
fn whatever_stops_one_party_reaches_the_others_with_its_reason() {
    type Deed = fn(Communicator);
    let deeds: [(Deed, ErrorKind, &str); 4] = [
        (|comm| comm.abort("disk\nfull"), ErrorKind::Aborted, "rank 1 aborted: disk\\nfull"),
        (|comm| drop(comm.broadcast(&mut [0u8], 9)), ErrorKind::InvalidInput, "root"),
        (drop, ErrorKind::RankLeft, "rank 1 left before call 1"),
        (
            |comm| {
                let panics = std::thread::spawn(move || panic!("rank {} is done for", comm.rank()));
                panics.join().unwrap_err();
            },
            ErrorKind::Aborted,
            ": rank 1 is done for",
        ),
    ];
    let hub = start_hub(3);
    for (deed, kind, text) in deeds {
        run_job(&hub, 3, |comm| {
            comm.barrier().unwrap();
            match comm.rank() {
                1 => deed(comm),
                _ => assert_fails(comm.barrier(), kind, &[1], text),
            }
        });
    }
}

#[tokio::test]
async fn an_abort_ends_the_partys_own_call_and_reaches_a_party_that_joins_later() {
    let hub = start_hub(2);
    let comm = allhands::Communicator::join(party(hub.address(), 2, 0)).await.unwrap();
    let waiting = comm.barrier();
    comm.abort("no such file");
    assert_fails(waiting.await, ErrorKind::Aborted, &[0], "no such file");
    let late = allhands::Communicator::join(party(hub.address(), 2, 1)).await;
    assert_fails(late, ErrorKind::Aborted, &[0], "its reason is withheld");
}

#[test]
fn the_reason_for_an_abort_before_the_first_call_reaches_the_parties_that_have_arrived() {
    run_job(&start_hub(2), 2, |comm| match comm.rank() {
        0 => comm.abort("no such file"),
        _ => assert_fails(comm.barrier(), ErrorKind::Aborted, &[0], "no such file"),
    });
}

#[test]
fn parties_that_differ_in_their_trust_are_told_of_the_setting() {
    let hub = start_hub(3);
    let config = |rank| party(hub.address(), 3, rank).federated_trust_server(rank == 1);
    run((0..3).map(config), |comm| {
        assert_fails(comm.barrier(), ErrorKind::Mismatch, &[1], "federated_trust_server");
    });
}

#[test]
fn a_wrong_world_size_or_a_taken_rank_is_refused_at_join() {
    let hub = start_hub(2);
    let join = |size, rank| Communicator::join(party(hub.address(), size, rank));
    assert_fails(join(3, 2), ErrorKind::Join, &[2], "the hub's world size is 2, not 3");
    let _first = join(2, 0).unwrap();
    assert_fails(join(2, 0), ErrorKind::Join, &[0], "duplicate rank");
}

#[test]
fn a_partys_own_timeouts_name_who_is_late() {
    let (hub, brief) = (start_hub(2), Duration::from_millis(300));
    // This also limits the time to connect, which a loaded machine needs more of.
    let join_timeout = Duration::from_secs(3);
    let alone = Communicator::join(party(hub.address(), 2, 0).join_timeout(join_timeout)).unwrap();
    assert_fails(alone.barrier(), ErrorKind::Join, &[1], "waiting for rank 1 to arrive");

    let timed_out = Barrier::new(2);
    run([0, 1].map(|rank| party(hub.address(), 2, rank).call_timeout(brief)), |comm| {
        if comm.rank() == 1 {
            timed_out.wait();
        }
        let result = comm.barrier();
        if comm.rank() == 0 {
            timed_out.wait();
        }
        assert_fails(result, ErrorKind::Timeout, &[1], "waiting for rank 1 to make call 0");
    });
}

#[test]
fn a_request_over_the_message_limit_fails_the_job_in_its_senders_name() {
    let hub = Hub::start(HubConfig::new(2).max_message_bytes(4096)).unwrap();
    run_job(&hub, 2, |comm| {
        comm.broadcast(&mut [0u8; 3900], 1).unwrap();
        let result = comm.broadcast(&mut vec![0u8; 1 << 20], 1);
        assert_fails(result, ErrorKind::InvalidInput, &[1], "message limit of 4096");
    });
}

#[test]
fn memory_is_bounded_and_given_back() {
    let hub = Hub::start(HubConfig::new(2).max_memory_bytes(1 << 20)).unwrap();
    for _job in 0..3 {
        run_job(&hub, 2, |comm| {
            for _ in 0..20 {
                comm.all_gather(&vec![1u8; 250_000]).unwrap();
            }
            let error = comm.all_gather(&vec![1u8; 300_000]).unwrap_err();
            assert!(error.to_string().contains("memory limit of 1048576"), "{error}");
        });
    }
}

#[test]
fn unusable_hub_settings_are_refused() {
    let hub = || HubConfig::new(2);
    let taken = start_hub(1);
    for (config, text) in [
        (HubConfig::new(0), "world_size"),
        (hub().listen("0.0.0.0:0"), "beyond loopback it needs TLS"),
        (hub().listen("9091"), "cannot listen on 9091"),
        (hub().listen(taken.address().to_string()), "in use"),
        (hub().tie_ranks(true), "needs TLS"),
        (hub().liveness_timeout(Duration::ZERO), "liveness_timeout"),
        (hub().max_message_bytes(1 << 31), "message limit"),
        (hub().max_memory_bytes(0), "memory limit"),
    ] {
        assert_fails(Hub::start(config), ErrorKind::Config, &[], text);
    }
}
