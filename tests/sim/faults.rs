//! Each fault, as a user's program meets it.

use std::time::Duration;

use allhands::sim::{COORDINATOR, Fault, Link, Network, Outcome, Run, Sim};
use allhands::{Communicator, ErrorKind, Op, Result};
use futures::FutureExt;

const SECOND: Duration = Duration::from_secs(1);

async fn ten_sums(comm: Communicator) -> Result<()> {
    for _ in 0..10 {
        assert_eq!(comm.all_reduce([1u32; 1000], Op::Sum).await?, [comm.world_size() as u32; 1000]);
    }
    comm.close().await
}

fn suffer(seed: u64, fault: Fault) -> Run<()> {
    Sim::new(seed, 4).fault(fault).run(ten_sums).unwrap()
}

#[test]
fn each_lasting_fault_gives_its_error_in_its_time() {
    use ErrorKind::*;
    for (fault, kind, ranks, seconds) in [
        (Fault::crash(1), RankLost, &[1][..], 0..1),
        (Fault::freeze(1), RankLost, &[1], 9..10),
        (Fault::partition([1]), RankLost, &[1], 9..11),
        (Fault::reset(1, 0), LinkLost, &[0, 1], 0..1),
        (Fault::corrupt(1, 0), LinkLost, &[0, 1], 0..1),
        (Fault::stall(1, 0), LinkLost, &[0, 1], 10..11),
        (Fault::crash(COORDINATOR), CoordinatorLost, &[], 0..1),
        (Fault::freeze(COORDINATOR), CoordinatorLost, &[], 10..11),
    ] {
        for seed in 0..10 {
            let run = suffer(seed, fault.clone().at_call(3));
            for rank in [0, 2, 3] {
                let error = run.outcomes[rank].error().unwrap();
                assert_eq!((error.kind(), error.ranks()), (kind, ranks), "{fault}, seed {seed}");
            }
            assert!(seconds.contains(&run.duration.as_secs()), "{fault}: {:?}", run.duration);
        }
    }
}

#[test]
fn a_fault_that_passes_in_time_is_only_a_delay() {
    for fault in [
        Fault::late_start(1, 5 * SECOND),
        Fault::late_start(COORDINATOR, 5 * SECOND),
        Fault::crash(1).after_bytes(100).lasting(5 * SECOND),
        Fault::freeze(1).at_call(3).lasting(5 * SECOND),
        Fault::slow(1, SECOND).at_call(3).lasting(5 * SECOND),
        Fault::stall(1, 0).after_bytes(5000).lasting(5 * SECOND),
        Fault::partition([0, 1]).at_call(3).lasting(5 * SECOND),
    ] {
        let run = suffer(0, fault.clone());
        assert!(run.outcomes.iter().all(|outcome| outcome.value().is_some()), "{fault}: {run:?}");
        assert!((5..7).contains(&run.duration.as_secs()), "{fault}: {:?}", run.duration);
    }
}

#[test]
fn a_crash_after_any_byte_of_a_frame_or_a_join_is_an_error_on_the_other_rank() {
    let config = allhands::Config::default().join_timeout(SECOND);
    for bytes in (1..700).chain(4500..4600) {
        let sim =
            Sim::new(bytes, 2).config(config.clone()).fault(Fault::crash(1).after_bytes(bytes));
        let run = sim.run(ten_sums).unwrap();
        let sent: u64 =
            run.bytes.iter().filter(|((from, _), _)| *from == 1).map(|(_, sent)| sent).sum();
        assert!(
            matches!(run.outcomes[1], Outcome::Crashed) && (bytes..bytes + 200).contains(&sent),
            "{bytes}: {sent}"
        );
        assert_eq!(run.outcomes[0].error().unwrap().ranks(), [1], "{bytes}: {run:?}");
    }
}

#[test]
fn a_second_fault_can_strike_in_the_recovery() {
    let sim = Sim::new(0, 4).fault(Fault::crash(0).at_call(0)).fault(Fault::crash(2).in_recovery());
    let run = sim.run(async |comm| {
        comm.barrier().await.unwrap_err();
        comm.recover().await?.all_gather([comm.rank()]).await
    });
    assert_eq!(run.unwrap().outcomes[3].value().unwrap(), &[1, 3]);
}

#[test]
fn a_message_that_is_lost_after_its_sender_has_left_blames_the_link() {
    for fault in [Fault::reset(0, 1).after_bytes(5000), Fault::corrupt(0, 1).after_bytes(5000)] {
        let run = Sim::new(0, 2).fault(fault).run(async |comm| {
            if comm.rank() == 0 {
                return comm.send([0u8; 10_000], 1, 0).await.map(drop);
            }
            tokio::time::sleep(SECOND).await;
            comm.receive::<u8>(0, 0).await.map(drop)
        });
        assert_eq!(run.unwrap().outcomes[1].error().unwrap().kind(), ErrorKind::LinkLost);
    }
}

#[test]
fn an_old_wait_in_the_other_direction_is_not_taken_for_silence() {
    // Slow enough for a heartbeat to find each message on its way, with no bytes had before it.
    let slow = Link::new(SECOND * 3 / 5, 1_000_000_000);
    let network = Network::datacentre().link(0, 1, slow).link(1, 0, slow);
    let run = Sim::new(0, 2).network(network).run(async |comm| {
        comm.broadcast([1u8], 0).await?;
        tokio::time::sleep(20 * SECOND).await;
        comm.broadcast([1u8], 1).await?;
        comm.close().await
    });
    let run = run.unwrap();
    assert!(run.outcomes.iter().all(|it| it.value().is_some()), "{run:?}");
}

#[test]
fn nonsense_is_refused() {
    let link = Link::new(SECOND, 1000);
    for (sim, why) in [
        (Sim::new(0, 0), "world_size"),
        (Sim::new(0, 2).fault(Fault::crash(2)), "no rank 2"),
        (Sim::new(0, 2).fault(Fault::stall(1, 1)), "two different ends"),
        (Sim::new(0, 2).fault(Fault::freeze(1).after(Duration::MAX)), "more than a year"),
        (Sim::new(0, 2).network(Network::new(link.loss(f64::NAN))), "loss"),
        (Sim::new(0, 2).network(Network::new(link).ranks_per_host(0)), "ranks_per_host"),
    ] {
        let error = sim.run(ten_sums).unwrap_err();
        assert!(error.kind() == ErrorKind::Config && error.to_string().contains(why), "{error}");
    }
}

#[test]
fn a_timeout_says_truly_how_far_the_late_rank_came() {
    let config = allhands::Config::default().call_timeout(Duration::from_millis(1100));
    // Its three calls fall just before the timeout, wherever that is between two heartbeats.
    for millis in (1000..1350).step_by(25) {
        let run = Sim::new(1, 2).config(config.clone()).run(async |comm| {
            let stuck = (comm.rank() == 0).then(|| comm.receive::<u8>(1, 0));
            tokio::time::sleep(Duration::from_millis(millis)).await;
            for _ in 0..3 {
                comm.barrier().await?;
            }
            match stuck {
                Some(receive) => Ok(receive.await.unwrap_err().to_string()),
                None => {
                    tokio::time::sleep(Duration::from_secs(9)).map(|()| Ok(String::new())).await
                }
            }
        });
        let text = run.unwrap().outcomes[0].value().cloned().unwrap();
        assert!(text.ends_with("which last finished #2"), "after {millis} ms: {text}");
    }
}

#[test]
fn a_rank_that_hears_late_of_several_departures_blames_the_first() {
    for seed in 0..20 {
        let fault = Fault::stall(0, COORDINATOR).at_call(1).lasting(SECOND);
        let run = Sim::new(seed, 3).fault(fault).run(async |world| {
            world.barrier().await?;
            let twin = world.duplicate().await?;
            let error = if world.rank() == 2 { None } else { twin.barrier().await.err() };
            drop(twin);
            world.barrier().await?;
            Ok(error.map(|error| (error.kind(), error.ranks().to_vec())))
        });
        for outcome in &run.unwrap().outcomes[..2] {
            assert_eq!(outcome.value(), Some(&Some((ErrorKind::RankLeft, vec![2]))), "seed {seed}");
        }
    }
}
