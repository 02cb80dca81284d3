//! The loss of the coordinator, and who may go on after it.

use std::time::Duration;

use allhands::sim::{COORDINATOR, Fault, Network, Run, Sim};
use allhands::{Communicator, Config, ErrorKind, Event, Result};
use futures::StreamExt;

const SECOND: Duration = Duration::from_secs(1);

/// Makes ten calls through any failures, and gives the first ranks of those who made the last.
async fn persevere(mut comm: Communicator) -> Result<Vec<usize>> {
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
            Err(_) => comm = comm.recover().await?,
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
fn a_separate_or_a_silent_coordinator_is_replaced_after_its_lease() {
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

#[test]
fn of_every_split_the_majority_goes_on_and_the_minority_is_told() {
    for size in 2..=5 {
        for (cut, server) in
            (1..1 << size).flat_map(|cut| ["hosted", "apart", "restarted"].map(|it| (cut, it)))
        {
            let (side, rest): (Vec<usize>, Vec<usize>) =
                (0..size).partition(|rank| cut >> rank & 1 == 1);
            if server == "hosted" && rest.is_empty() {
                continue;
            }
            let mut sim = Sim::new(cut, size).hosted(server == "hosted");
            sim = sim.fault(Fault::partition(side.clone()).at_call(3));
            if server == "restarted" {
                sim = sim.fault(Fault::crash(COORDINATOR).at_call(3).after(SECOND).lasting(SECOND));
            }
            let run = sim.run(persevere).unwrap();
            let wins = 2 * side.len() > size || 2 * side.len() == size && side[0] == 0;
            let (winners, losers) = if wins { (side, rest) } else { (rest, side) };
            assert_eq!(finishers(&run), winners, "{server}, {run:?}");
            for error in losers.iter().map(|&rank| run.outcomes[rank].error().unwrap()) {
                assert_eq!(
                    (error.kind(), error.ranks()),
                    (ErrorKind::Join, &winners[..]),
                    "{error}"
                );
                assert!(error.to_string().contains("a minority must not go on"), "{error}");
            }
        }
    }
}

#[test]
fn ranks_that_the_coordinator_saw_die_do_not_count_against_the_rest() {
    let sim = (0..3).fold(Sim::new(0, 4), |sim, rank| sim.fault(Fault::crash(rank).at_call(3)));
    let run = sim.run(persevere).unwrap();
    assert_eq!((finishers(&run), run.duration.as_secs()), (vec![3], 0));
}

#[test]
fn a_rank_that_is_dropped_for_a_lost_link_counts_towards_the_majority() {
    let sim = Sim::new(0, 3).fault(Fault::freeze(2).in_recovery());
    let run = sim.fault(Fault::stall(0, 1).at_call(3)).run(persevere).unwrap();
    assert_eq!(finishers(&run), [0]);
}

#[test]
fn min_ranks_lets_the_coordinators_side_go_on_and_so_no_other() {
    for (min_ranks, winners) in [(2, &[0, 1][..]), (3, &[2, 3, 4])] {
        let sim = Sim::new(0, 5).config(Config::default().min_ranks(min_ranks));
        let run = sim.fault(Fault::partition([2, 3, 4]).at_call(3)).run(persevere).unwrap();
        assert_eq!(finishers(&run), winners);
    }
}

/// Rank 3 is cut off from the coordinator, which forms a group of the others. At some moment of that,
/// the last of those changes sides.
#[test]
fn a_rank_that_misses_its_welcome_cannot_make_a_second_majority() {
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
        let run = sim.fault(late.after(Duration::from_micros(micros))).run(persevere).unwrap();
        outcomes.insert(finishers(&run));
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
