//! The loss of the coordinator, and who may go on after it.

use std::cmp::Ordering;
use std::time::Duration;

use allhands::sim::{COORDINATOR, Fault, Network, Run, Sim};
use allhands::{Communicator, Config, ErrorKind, Event, Result};
use futures::{StreamExt, TryFutureExt};

const SECOND: Duration = Duration::from_secs(1);

/// Makes ten calls through any failures, and gives the first ranks of those who made the last.
async fn persevere(comm: Communicator) -> Result<Vec<usize>> {
    persevere_with(comm, async |comm| comm.recover().await).await
}

async fn persevere_with(
    mut comm: Communicator,
    recover: impl AsyncFn(&Communicator) -> Result<Communicator>,
) -> Result<Vec<usize>> {
    let own = comm.rank();
    loop {
        let calls = async {
            for _ in 0..9 {
                comm.barrier().await?;
            }
            // Calls need no coordinator, so they may all have finished before its loss is noticed.
            if comm.origins().is_empty() {
                comm.events().any(async |event| matches!(event, Event::Failed(_))).await;
            }
            let members = comm.all_gather([own]).await?;
            comm.close().await.map(|()| members)
        };
        match calls.await {
            Ok(members) => return Ok(members),
            Err(_) => comm = recover(&comm).await?,
        }
    }
}

fn finishers(run: &Run<Vec<usize>>) -> Vec<usize> {
    assert_eq!(run.deadlock, None);
    let ranks = 0..run.outcomes.len();
    let finishers = Vec::from_iter(ranks.filter(|&rank| run.outcomes[rank].value().is_some()));
    let groups = run.outcomes.iter().filter_map(|outcome| outcome.value());
    assert!(groups.into_iter().all(|members| *members == finishers), "{run:?}");
    finishers
}

#[test]
fn the_host_can_be_lost_again_and_again() {
    for (size, seed) in [4, 5, 16, 40].into_iter().zip(0..) {
        let sim = Sim::new(seed, size).hosted(true).fault(Fault::crash(0).at_call(3));
        let run = sim.fault(Fault::crash(1).at_call(8)).run(persevere).unwrap();
        assert_eq!(finishers(&run), Vec::from_iter(2..size));
        assert!(run.duration < SECOND, "{:?}", run.duration);
    }
}

#[test]
fn a_separate_or_a_silent_coordinator_is_replaced_after_a_delay() {
    for (fault, is_hosted, seconds) in [
        (Fault::crash(COORDINATOR), false, 5),
        (Fault::freeze(COORDINATOR), false, 15),
        (Fault::freeze(0), true, 15),
    ] {
        let run = Sim::new(0, 3).hosted(is_hosted).fault(fault.at_call(3)).run(persevere).unwrap();
        assert_eq!(finishers(&run), Vec::from_iter(usize::from(is_hosted)..3));
        assert_eq!(run.duration.as_secs(), seconds);
    }
}

#[test]
fn a_large_group_outlives_the_whole_host_of_its_lowest_ranks() {
    let sim = Sim::new(0, 64).hosted(true).network(Network::datacentre().ranks_per_host(12));
    let sim = (0..12).fold(sim, |sim, rank| sim.fault(Fault::crash(rank).at_call(3)));
    let run = sim.run(persevere).unwrap();
    assert_eq!(finishers(&run), Vec::from_iter(12..64));
    assert!(run.duration < SECOND, "{:?}", run.duration);
}

/// A partition that drops packets, two kinds of firewall that reject them, and a tunnel that has died.
const CUTS: [fn(Fault) -> Fault; 4] =
    [|fault| fault, Fault::refusing, Fault::refusing_new, Fault::closing];

#[test]
fn of_every_split_the_majority_or_the_coordinators_half_goes_on_and_the_rest_are_told() {
    let servers = ["hosted", "apart", "restarted"];
    for (size, server) in (2..=5).flat_map(|size| servers.map(|server| (size, server))) {
        for (split, cut) in (1..1 << size).flat_map(|split| CUTS.map(|cut| (split, cut))) {
            let (side, rest): (Vec<usize>, Vec<usize>) =
                (0..size).partition(|rank| split >> rank & 1 == 1);
            if server == "hosted" && (rest.is_empty() || side[0] == 0) {
                continue;
            }
            let config = Config::default().recovery_timeout(20 * SECOND);
            let config = if split % 3 == 0 { config.min_ranks(1) } else { config };
            let mut sim = Sim::new(split, size).hosted(server == "hosted").config(config);
            sim = sim.fault(cut(Fault::partition(side.clone())).at_call(3));
            if server == "restarted" {
                sim = sim.fault(Fault::crash(COORDINATOR).at_call(3).lasting(SECOND));
            }
            let run = sim.run(persevere).unwrap();
            let winners = match (2 * side.len()).cmp(&size) {
                Ordering::Greater => side.clone(),
                Ordering::Equal if server == "restarted" => Vec::new(),
                _ => rest.clone(),
            };
            assert_eq!(finishers(&run), winners, "{server}, {run:?}");
            for rank in (0..size).filter(|rank| !winners.contains(rank)) {
                let error = run.outcomes[rank].error().unwrap();
                let others = if side.contains(&rank) { &rest } else { &side };
                assert_eq!(
                    (error.kind(), error.ranks()),
                    (ErrorKind::Join, &others[..]),
                    "{error}"
                );
                assert!(error.to_string().contains("a minority must not go on"), "{error}");
            }
        }
    }
}

#[test]
fn a_group_of_two_outlives_either_rank_if_its_coordinator_is_apart() {
    for victim in 0..2 {
        let run = Sim::new(0, 2).fault(Fault::crash(victim).at_call(3)).run(persevere).unwrap();
        assert_eq!((finishers(&run), run.duration.as_secs()), (vec![1 - victim], 0));
    }
}

#[test]
fn only_deaths_on_the_coordinators_host_let_a_minority_go_on() {
    for (ranks_per_host, winners) in [(4, &[0][..]), (2, &[0]), (1, &[])] {
        let sim = Sim::new(0, 4).hosted(true).config(Config::default().min_ranks(1));
        let sim = sim.network(Network::datacentre().ranks_per_host(ranks_per_host));
        let sim = (1..4).fold(sim, |sim, rank| sim.fault(Fault::crash(rank).at_call(3)));
        let run = sim.run(persevere).unwrap();
        assert_eq!(finishers(&run), winners);
        assert_eq!(run.duration < SECOND, !winners.is_empty());
    }
}

/// Ranks 1 and 2 take over, and then rank 1 dies on the host of the first coordinator.
#[test]
fn the_death_of_a_rank_that_has_moved_on_does_not_count_for_those_it_left() {
    let sim = Sim::new(0, 3).hosted(true).network(Network::datacentre().ranks_per_host(3));
    let sim = sim.fault(Fault::partition([0]).closing().at_call(3));
    let run = sim.fault(Fault::crash(2).at_call(8)).run(persevere).unwrap();
    assert_eq!(finishers(&run), [1]);
    assert_eq!(run.outcomes[0].error().unwrap().kind(), ErrorKind::Join);
}

/// Works for 12 s or more through any failures, and gives the size of its last group.
async fn keep_working(mut comm: Communicator) -> Result<usize> {
    let mut steps = 0;
    while steps < 120 {
        tokio::time::sleep(SECOND / 10).await;
        match comm.all_reduce_value(steps + 1, u32::max).await {
            Ok(furthest) => steps = furthest,
            Err(_) => comm = comm.recover().await?,
        }
    }
    comm.close().await.map(|()| comm.world_size())
}

#[track_caller]
fn assert_all_keep_their_places(sim: Sim) -> Duration {
    let run = sim.run(keep_working).unwrap();
    assert!(run.outcomes.iter().all(|it| it.value() == Some(&run.outcomes.len())), "{run:?}");
    run.duration
}

#[test]
fn a_firewall_that_rejects_packets_for_less_than_the_liveness_timeout_costs_no_rank_its_place() {
    for (outage, is_hosted) in [
        (Fault::partition([0]), true),
        (Fault::partition([2]), true),
        (Fault::partition([2]), false),
        (Fault::partition([COORDINATOR]), false),
        (Fault::stall(1, 2), false),
    ] {
        for millis in [10, 1000, 4000, 6000, 7000, 9000] {
            for cut in [Fault::refusing, Fault::refusing_new] {
                let outage =
                    cut(outage.clone()).after(SECOND).lasting(Duration::from_millis(millis));
                assert_all_keep_their_places(Sim::new(millis, 3).hosted(is_hosted).fault(outage));
            }
        }
    }
}

#[test]
fn a_reset_that_only_the_ranks_see_does_not_cost_a_liveness_timeout() {
    let resets = [1, 2].map(|rank| Fault::stall(rank, COORDINATOR).refusing().after(SECOND));
    let sim = resets.into_iter().fold(Sim::new(0, 3), |sim, it| sim.fault(it.lasting(SECOND)));
    let duration = assert_all_keep_their_places(sim);
    assert!(duration < 15 * SECOND, "{duration:?}");
}

#[test]
fn when_a_partition_heals_the_first_ranks_to_return_wait_for_the_rest() {
    for (seconds, cut) in [12, 17, 26].into_iter().flat_map(|it| CUTS.map(|cut| (it, cut))) {
        let isolate = |sim: Sim, rank| {
            let lasting = seconds * SECOND + rank as u32 * SECOND / 2;
            sim.fault(cut(Fault::partition([rank])).after(SECOND).lasting(lasting))
        };
        assert_all_keep_their_places((1..5).fold(Sim::new(0, 5).hosted(true), isolate));
    }
}

#[test]
fn a_minority_may_call_recover_again_until_the_partition_heals() {
    let sim = Sim::new(0, 4).config(Config::default().recovery_timeout(2 * SECOND));
    let sim = (0..4).fold(sim, |sim, rank| {
        sim.fault(Fault::partition([rank]).refusing().after(SECOND).lasting(60 * SECOND))
    });
    let run = sim.run(async |comm| {
        while comm.barrier().await.is_ok() {
            tokio::time::sleep(SECOND / 10).await;
        }
        let mut failures = 0;
        loop {
            match comm.recover().await {
                Ok(next) => return next.close().await.map(|()| failures),
                Err(error) if failures == 50 => return Err(error),
                Err(_) => failures += 1,
            }
        }
    });
    let run = run.unwrap();
    let failures = Vec::from_iter(run.outcomes.iter().filter_map(|it| it.value()));
    assert!(failures.len() >= 2 && failures.iter().all(|&&count| count > 1), "{run:?}");
}

#[test]
fn a_rank_that_is_dropped_for_a_lost_link_counts_towards_the_majority() {
    let sim = Sim::new(0, 3).fault(Fault::freeze(2).in_recovery());
    let run = sim.fault(Fault::stall(0, 1).at_call(3)).run(persevere).unwrap();
    assert_eq!(finishers(&run), [0]);
}

#[test]
fn min_ranks_is_only_a_floor() {
    for (min_ranks, winners) in [(1, &[2, 3, 4][..]), (3, &[2, 3, 4]), (4, &[])] {
        let sim = Sim::new(0, 5).config(Config::default().min_ranks(min_ranks));
        let run = sim.fault(Fault::partition([2, 3, 4]).at_call(3)).run(persevere).unwrap();
        assert_eq!(finishers(&run), winners);
    }
}

/// Rank 3 is cut off from the coordinator, which forms a group of the others. At some moment of that,
/// the last of those changes sides. It must remember its vote, even if it calls `recover` again.
#[test]
fn a_rank_that_misses_its_welcome_cannot_make_a_second_majority() {
    let again = async |comm: &Communicator| match tokio::time::timeout(SECOND, comm.recover()).await
    {
        Ok(Ok(next)) => Ok(next),
        _ => comm.recover().or_else(|_| comm.recover()).await,
    };
    let mut outcomes = std::collections::BTreeSet::new();
    for micros in (0..600).step_by(10) {
        let mut sim = Sim::new(micros, 5);
        for (cut, other) in
            [3, 4].into_iter().flat_map(|cut| [0, 1, COORDINATOR].map(|it| (cut, it)))
        {
            sim = sim.fault(Fault::stall(cut, other).at_call(3));
        }
        for other in [0, 1, COORDINATOR] {
            sim = sim
                .fault(Fault::stall(2, other).in_recovery().after(Duration::from_micros(micros)));
        }
        let late = Fault::stall(COORDINATOR, 2).in_recovery();
        let sim = sim.fault(late.after(Duration::from_micros(micros)));
        outcomes.insert(finishers(&sim.run(persevere).unwrap()));
        finishers(&sim.run(async |comm| persevere_with(comm, again).await).unwrap());
    }
    assert!(outcomes.contains(&vec![2, 3, 4]) && outcomes.contains(&vec![0, 1]), "{outcomes:?}");
}

#[test]
fn a_restarted_rank_finds_the_new_coordinator_through_the_first_address() {
    let sim = Sim::new(0, 3).hosted(true).fault(Fault::crash(0).at_call(3).lasting(SECOND));
    let run = sim.run(async |mut comm| {
        while comm.origins().is_empty() || comm.world_size() < 3 {
            comm = match comm.newcomers().await {
                Ok(0) => continue,
                Ok(_) => comm.admit().await?,
                Err(_) => comm.recover().await?,
            };
        }
        comm.close().await.map(|()| comm.rank())
    });
    let ranks = run.unwrap().outcomes.into_iter().map(|outcome| outcome.value().copied());
    assert_eq!(Vec::from_iter(ranks), [Some(2), Some(0), Some(1)]);
}
