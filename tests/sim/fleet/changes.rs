//! Fleets that start, grow, shrink and split.

use std::cell::Cell;
use std::time::Duration;

use allhands::actors::{AllGather, AllReduce, Ask, AskAll, Barrier, Leave, Phase};
use allhands::sim::{COORDINATOR, Fault, Network, Sim};
use allhands::{Config, ErrorKind, Op, Result};
use futures::future::{join_all, try_join};
use tokio::time::{Instant, sleep, sleep_until};

use super::support::{MILLI, Member, SECOND, results};

/// Asks all members and takes part in a sum, again and again, until `is_over`.
async fn work(member: &Member, is_over: impl Fn() -> bool) -> Result<()> {
    let ask = async || {
        while !is_over() {
            for (id, answer) in member.send(AskAll::new("echo", member.echo(3 * MILLI))).await? {
                assert_eq!(answer?.0, id);
            }
        }
        Ok(())
    };
    let sum = async || {
        while !is_over() {
            let sums = member.send(AllReduce::new("sum", vec![1u32; 20_000], Op::Sum));
            // Once it is over, the other members may never make this call.
            let over = async {
                while !is_over() {
                    sleep(50 * MILLI).await;
                }
            };
            tokio::select! {
                biased;
                sums = sums => {
                    let sums = sums?;
                    assert!(sums.iter().all(|&sum| sum == sums[0] && (1..=3).contains(&sum)));
                }
                () = over => {}
            }
            sleep(10 * MILLI).await;
        }
        Ok(())
    };
    try_join(ask(), sum()).await.map(drop)
}

#[test]
fn rolling_restarts_fail_nothing() {
    for seed in 0..24 {
        let network = if seed % 3 == 0 {
            Network::datacentre().ranks_per_host(3)
        } else {
            Network::datacentre()
        };
        let sim = Sim::new(seed, 3).hosted(seed % 4 > 0).network(network);
        let (turn, order) = (Cell::new(0), [0, 1, 2, 2, 1, 0]);
        results(sim.fault(Fault::slow(seed as usize % 3, MILLI)).run_main(
            async |process| -> Result<_> {
                let mut member = Member::join(&process).await?;
                loop {
                    let began = Instant::now();
                    let is_due = || order.get(turn.get()).is_none_or(|&it| it == process.rank());
                    work(&member, || is_due() && began.elapsed() > 100 * MILLI).await?;
                    let began = Instant::now();
                    member.send(Leave).await?;
                    assert!(began.elapsed() < SECOND, "seed {seed}: {:?}", began.elapsed());
                    let story = member.story();
                    assert!(
                        !story.contains("Failed") && !story.contains("Lost"),
                        "seed {seed}: {story}"
                    );
                    if turn.get() == order.len() {
                        return Ok(());
                    }
                    member = Member::join(&process).await?;
                    assert_eq!(member.state().await.members.len(), 3, "seed {seed}");
                    turn.set(turn.get() + 1);
                }
            },
        ));
    }
}

#[test]
fn a_death_fails_only_the_requests_to_the_dead_member_and_delays_the_rest_briefly() {
    for (victim, seed) in (0..3).flat_map(|victim| (0..10).map(move |seed| (victim, seed))) {
        let sim = Sim::new(seed, 3)
            .hosted(true)
            .fault(Fault::crash(victim).after(SECOND + seed as u32 * MILLI));
        let stories = results(sim.run_main(async |process| {
            let member = Member::join(&process).await?;
            let (victim, began) = (member.id_of(victim).await, Instant::now());
            while began.elapsed() < 2 * SECOND {
                let sent = Instant::now();
                for (id, answer) in member.send(AskAll::new("echo", member.echo(5 * MILLI))).await?
                {
                    if let Err(error) = answer {
                        assert_eq!(
                            (id, error.kind(), error.members()),
                            (victim, ErrorKind::RankLost, &[victim][..])
                        );
                    }
                }
                assert!(sent.elapsed() < SECOND / 2, "{:?}", sent.elapsed());
            }
            let story = member.story();
            member.send(Barrier::new("done")).await?;
            member.send(Leave).await.map(|()| story)
        }));
        assert_eq!(stories, ["Joined Joined Joined Failed Lost"; 2]);
    }
}

#[test]
fn a_member_that_is_known_to_be_lost_is_not_asked_while_the_others_replace_its_coordinator() {
    results(Sim::new(0, 3).hosted(true).fault(Fault::freeze(0).after(SECOND)).run_main(
        async |process| {
            let member = Member::join(&process).await?;
            sleep(13 * SECOND).await;
            let answers = member.send(AskAll::new("echo", member.echo(Duration::ZERO))).await?;
            assert!(answers.len() == 2 && answers.iter().all(|(_, answer)| answer.is_ok()));
            assert_eq!(member.state().await.phase, Phase::Recovering);
            member.send(Barrier::new("done")).await
        },
    ));
}

#[test]
fn a_member_that_leaves_finishes_what_is_under_way() {
    for leaver in 0..2 {
        results(Sim::new(0, 2).hosted(true).run_main(async |process| {
            let member = Member::join(&process).await?;
            let other = member.id_of(1 - process.rank()).await;
            let slow = member.send(Ask::new(other, "echo", member.echo(3 * SECOND)));
            sleep(SECOND).await;
            if process.rank() == leaver {
                let sum = member.send(AllReduce::new("sum", [1], Op::Sum));
                drop(member.send(Barrier::new("never matched")));
                let began = Instant::now();
                member.send(Leave).await?;
                assert_eq!((began.elapsed().as_secs(), sum.await?), (4, [2]));
            } else {
                sleep(4 * SECOND).await;
                let error = member
                    .send(Ask::new(other, "echo", member.echo(Duration::ZERO)))
                    .await
                    .unwrap_err();
                assert_eq!(error.kind(), ErrorKind::RankLeft);
                assert_eq!(member.send(AllReduce::new("sum", [1], Op::Sum)).await?, [2]);
                assert_eq!(member.send(AllReduce::new("sum", [1], Op::Sum)).await?, [1]);
                assert_eq!(member.story(), "Joined Joined Left");
            }
            slow.await.map(drop)
        }));
    }
}

#[test]
fn a_fleet_starts_with_a_majority_or_with_min_ranks_and_grows() {
    for (config, first_sizes) in
        [(Config::default(), [3, 3, 3, 4, 5]), (Config::default().min_ranks(1), [1, 2, 3, 4, 5])]
    {
        let late = |sim: Sim, index| sim.fault(Fault::late_start(index, index as u32 * 5 * SECOND));
        let sim = (1..5).fold(Sim::new(0, 5).hosted(true).config(config), late);
        let sizes = results(sim.run_main(async |process| {
            let member = Member::join(&process).await?;
            let size = member.state().await.members.len();
            member.await_size(5).await;
            member.send(Barrier::new("all")).await.map(|()| size)
        }));
        assert_eq!(sizes, first_sizes);
    }
}

#[test]
fn a_minority_that_is_cut_off_forms_no_group_and_comes_back_with_its_ids() {
    // The minority has the coordinator, or does not. With `min_ranks`, it would be enough for a fresh start.
    for (side, config) in
        [[0, 1], [3, 4]].into_iter().flat_map(|side| [(side, None), (side, Some(1))])
    {
        let config = config.map_or(Config::default(), |it| Config::default().min_ranks(it));
        let cut = Fault::partition(side).after(SECOND).lasting(300 * SECOND);
        let ids = results(Sim::new(0, 5).hosted(true).config(config).fault(cut).run_main(
            async |process| {
                let (began, member) = (Instant::now(), Member::join(&process).await?);
                let ids = async || {
                    let parts = member.send(AllGather::new("ids", [0u8])).await?;
                    let mut ids = Vec::from_iter(parts.iter().map(|(id, _)| id));
                    ids.sort();
                    Ok::<_, allhands::Error>(ids)
                };
                let before = ids().await?;
                sleep_until(began + 290 * SECOND).await;
                let (state, during) = (member.state().await, ids().await);
                if side.contains(&process.rank()) {
                    assert_eq!(
                        (state.phase, during.unwrap_err().kind()),
                        (Phase::Rejoining, ErrorKind::Join)
                    );
                } else {
                    assert_eq!((state.phase, during?.len()), (Phase::Serving, 3));
                }
                member.await_size(5).await;
                assert_eq!(ids().await?, before);
                let asked = join_all(
                    before.iter().map(|&id| member.send(Ask::new(id, "echo", member.echo(MILLI)))),
                );
                assert!(asked.await.iter().all(Result::is_ok));
                member.send(Barrier::new("done")).await.map(|()| before)
            },
        ));
        assert_eq!(ids.len(), 5);
    }
}

#[test]
fn members_that_have_all_lost_each_other_start_afresh() {
    let cut =
        |sim: Sim, index| sim.fault(Fault::partition([index]).after(SECOND).lasting(200 * SECOND));
    let sizes = results((0..3).fold(Sim::new(0, 3).hosted(true), cut).run_main(async |process| {
        let member = Member::join(&process).await?;
        member.await_size(1).await;
        member.await_size(3).await;
        member.send(AllReduce::new("sum", [1], Op::Sum)).await
    }));
    assert_eq!(sizes, [[3]; 3]);
}

#[test]
fn restarted_members_that_could_not_find_their_fleet_join_it_when_they_can() {
    let cut = Fault::partition([2]).after(3 * SECOND).lasting(20 * SECOND);
    results(Sim::new(0, 3).hosted(true).fault(cut).run_main(async |process| {
        let mut member = Member::join(&process).await?;
        if process.rank() < 2 {
            member.send(Leave).await?;
            sleep(4 * SECOND).await;
            member = Member::join(&process).await?;
            assert_eq!(member.state().await.members.len(), 2);
        } else {
            member.await_size(1).await;
        }
        member.await_size(3).await;
        member.send(Barrier::new("together")).await
    }));
}

#[test]
fn a_member_that_comes_back_to_a_fleet_that_was_started_afresh_joins_it() {
    let sim = Sim::new(0, 3).fault(Fault::freeze(0).after(SECOND).lasting(20 * SECOND));
    results(sim.fault(Fault::crash(1).after(2 * SECOND).lasting(SECOND)).run_main(
        async |process| {
            let mut member = Member::join(&process).await?;
            if process.rank() == 2 {
                // It leaves before the next group has formed, so the frozen member could go on alone.
                sleep(3 * SECOND).await;
                member.send(Leave).await.unwrap_err();
                member = Member::join(&process).await?;
            }
            sleep(100 * SECOND).await;
            assert_eq!(member.state().await.members.len(), 3);
            member.send(Barrier::new("together")).await
        },
    ));
}

#[test]
fn a_dropped_member_finds_a_coordinator_that_has_moved_for_good() {
    let sim =
        Sim::new(0, 4).hosted(true).fault(Fault::freeze(1).after(2 * SECOND).lasting(20 * SECOND));
    results(sim.run_main(async |process| {
        let member = Member::join(&process).await?;
        if process.rank() == 0 {
            return member.send(Leave).await;
        }
        sleep(30 * SECOND).await;
        assert_eq!(member.send(AllReduce::new("sum", [1], Op::Sum)).await?, [3]);
        Ok(())
    }));
}

#[test]
fn collectives_do_not_wait_for_a_member_that_takes_long_to_leave() {
    for leaver in 0..3 {
        results(Sim::new(0, 3).hosted(true).run_main(async |process| {
            let member = Member::join(&process).await?;
            if process.rank() == leaver {
                let slow = member.send(Ask::new(member.id, "echo", member.echo(5 * SECOND)));
                let last = member.send(AllReduce::new("last", [1], Op::Sum));
                member.send(Leave).await?;
                return try_join(slow, last).await.map(|(_, last)| assert_eq!(last, [3]));
            }
            for round in 0..100 {
                let sum = AllReduce::new("sum", vec![1; 50_000], Op::Sum).timeout(SECOND / 2);
                assert!(member.send(sum).await?.iter().all(|&sum| sum == 2));
                if round == 20 {
                    assert_eq!(member.send(AllReduce::new("last", [1], Op::Sum)).await?, [3]);
                }
                sleep(100 * MILLI).await;
            }
            assert!(!member.story().contains("Failed"));
            member.send(Leave).await
        }));
    }
}

#[test]
fn an_answer_from_before_a_member_was_dropped_is_not_taken_for_a_later_one() {
    let sim = Sim::new(0, 3).fault(Fault::freeze(2).after(SECOND).lasting(15 * SECOND));
    results(sim.run_main(async |process| {
        let member = Member::join(&process).await?;
        if process.rank() == 0 {
            let other = member.id_of(2).await;
            let ask = || member.send(Ask::new(other, "echo", member.echo(30 * SECOND)));
            assert_eq!(ask().await.unwrap_err().kind(), ErrorKind::RankLost);
            member.await_size(2).await;
            member.await_size(3).await;
            assert_eq!(ask().await?, (other, 1));
        } else {
            sleep(60 * SECOND).await;
        }
        member.send(Barrier::new("done")).await
    }));
}

#[test]
fn requests_between_survivors_go_on_while_a_recovery_takes_long() {
    // The first takes 5 seconds. In the second, a firewall might explain the resets, so it takes 10.
    for (fault, is_hosted) in
        [(Fault::crash(COORDINATOR), false), (Fault::partition([0]).refusing(), true)]
    {
        results(Sim::new(0, 3).hosted(is_hosted).fault(fault.after(SECOND)).run_main(
            async |process| -> Result<_> {
                let member = Member::join(&process).await?;
                if process.rank() == 0 {
                    sleep(20 * SECOND).await;
                    return Ok(());
                }
                let (other, mut recovering) = (member.id_of(3 - process.rank()).await, 0);
                for _ in 0..150 {
                    member
                        .send(
                            Ask::new(other, "echo", member.echo(Duration::ZERO))
                                .timeout(50 * MILLI),
                        )
                        .await?;
                    recovering += usize::from(member.state().await.phase == Phase::Recovering);
                    sleep(100 * MILLI).await;
                }
                assert!(
                    recovering > 40 && member.state().await.phase == Phase::Serving,
                    "{recovering}"
                );
                Ok(())
            },
        ));
    }
}

#[test]
fn a_decision_that_only_some_members_heard_fails_the_same_call_on_all() {
    let sim = Sim::new(0, 3).fault(Fault::stall(0, 2).after(SECOND / 2));
    let rounds = results(sim.fault(Fault::crash(0).after(2 * SECOND)).run_main(
        async |process| -> Result<_> {
            let (member, mut rounds) = (Member::join(&process).await?, Vec::new());
            for round in 0..3 {
                let gathered = member.send(AllGather::new("round", [round])).await;
                rounds
                    .push(gathered.map(|parts| parts.into_values()).map_err(|error| error.kind()));
                sleep(SECOND).await;
            }
            Ok(rounds)
        },
    ));
    // Member 1 has started round 1, and member 2 never heard of it.
    assert_eq!(rounds, vec![vec![Ok(vec![0; 3]), Err(ErrorKind::RankLost), Ok(vec![2; 2])]; 2]);
}
