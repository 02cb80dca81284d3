//! A coordinator that runs in a rank hands its job over when that rank leaves.

use std::time::Duration;

use allhands::sim::{Fault, Network, Outcome, Sim};
use allhands::{Communicator, ErrorKind, Op, Result};
use tokio::time::{Instant, sleep};

const MILLI: Duration = Duration::from_millis(1);
const SECOND: Duration = Duration::from_secs(1);

/// Rank 0 leaves at once. The other ranks sum in a sub-group for some seconds, and keep the coordinator
/// busy by opening and closing further sub-groups.
async fn go_on_without_rank_0(comm: Communicator) -> Result<usize> {
    let others = comm.split(comm.rank().min(1), 0).await?;
    if comm.rank() == 0 {
        return Ok(0);
    }
    for round in 0..60 {
        let copy = others.duplicate().await?;
        assert_eq!(copy.all_reduce([1], Op::Sum).await?, [others.world_size()]);
        copy.close().await?;
        sleep(if round < 40 { 7 * MILLI } else { 200 * MILLI }).await;
    }
    comm.close().await.map(|()| others.world_size())
}

#[test]
fn the_others_notice_nothing_and_no_longer_need_the_first_host() {
    for seed in 0..40 {
        let size = [2, 3, 5, 20][seed as usize % 4];
        let sim = Sim::new(seed, size)
            .hosted(true)
            .fault(Fault::slow(size - 1, seed as u32 * MILLI / 20));
        let run = sim.fault(Fault::crash(0).after(SECOND)).run(go_on_without_rank_0).unwrap();
        assert!(
            run.outcomes[1..].iter().all(|it| it.value() == Some(&(size - 1))),
            "seed {seed}: {run:?}"
        );
    }
}

#[test]
fn a_frozen_heir_is_passed_over() {
    let sim =
        Sim::new(0, 4).hosted(true).fault(Fault::freeze(3).after(100 * MILLI).lasting(4 * SECOND));
    let run = sim.fault(Fault::crash(0).after(3 * SECOND)).run(go_on_without_rank_0).unwrap();
    assert!(run.outcomes[1..].iter().all(|it| it.value() == Some(&3)), "{run:?}");
}

#[test]
fn the_new_coordinator_names_a_dead_rank_and_is_named_when_it_dies() {
    for (victim, words) in [(1, "was lost: "), (3, "was lost, and its coordinator too")] {
        let sim = Sim::new(0, 4).hosted(true).fault(Fault::crash(0).after(SECOND));
        let run =
            sim.fault(Fault::crash(victim).after(2 * SECOND)).run(go_on_without_rank_0).unwrap();
        let error = run.outcomes[2].error().unwrap();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::RankLost, &[victim][..]));
        assert!(error.to_string().contains(words) && run.duration < 3 * SECOND, "{run:?}");
    }
}

#[test]
fn a_recovery_at_any_moment_of_a_handover_forms_one_group() {
    for seed in 0..150 {
        let sim = Sim::new(seed, 3).hosted(true).network(Network::wide_area());
        let run = sim.run(async |comm| {
            comm.barrier().await?;
            if comm.rank() == 0 {
                return Ok(Duration::ZERO);
            }
            sleep(5 * seed as u32 * MILLI).await;
            let began = Instant::now();
            let next = comm.recover().await?;
            assert_eq!(next.all_reduce([1], Op::Sum).await?, [2]);
            next.close().await.map(|()| began.elapsed())
        });
        let run = run.unwrap();
        let is_quick = |it: &Outcome<Duration>| it.value().is_some_and(|&time| time < 3 * SECOND);
        assert!(run.outcomes.iter().all(is_quick), "seed {seed}: {run:?}");
    }
}

#[test]
fn a_rank_whose_network_has_an_outage_still_hears_of_the_handover() {
    for millis in (0..400).step_by(20) {
        let outage = Fault::partition([1]).after(50 * MILLI + millis * MILLI).lasting(3 * SECOND);
        let run = Sim::new(0, 4).hosted(true).fault(outage).run(go_on_without_rank_0).unwrap();
        assert!(run.outcomes[1..].iter().all(|it| it.value() == Some(&3)), "{run:?}");
    }
}

#[test]
fn the_only_heir_is_asked_again() {
    let sim =
        Sim::new(0, 2).hosted(true).fault(Fault::freeze(1).after(100 * MILLI).lasting(3 * SECOND));
    let run = sim.fault(Fault::crash(0).after(5 * SECOND)).run(go_on_without_rank_0).unwrap();
    assert!(run.outcomes[1].value() == Some(&1) && run.duration > 6 * SECOND, "{run:?}");
}
