//! Requests and named collectives in a fleet whose members stay.

use std::time::Duration;

use allhands::actors::{AllReduce, Ask, AskAll, Barrier, Leave, Tell};
use allhands::sim::{Fault, Sim};
use allhands::{Config, ErrorKind, Op, Result};
use futures::future::{join_all, try_join_all};
use tokio::time::{Instant, sleep};

use super::support::{Echo, MILLI, Member, SECOND, results};

#[test]
fn collectives_are_matched_by_name_in_any_order() {
    for seed in 0..20 {
        results(Sim::new(seed, 4).run_main(async |process| {
            let member = Member::join(&process).await?;
            let mut names = Vec::from_iter(1..30u64);
            fastrand::Rng::with_seed(seed + 100 * process.rank() as u64).shuffle(&mut names);
            let sum = |&name: &u64| member.send(AllReduce::new(name.to_string(), [name], Op::Sum));
            let sums = try_join_all(names.iter().map(sum)).await?;
            assert!(sums.iter().zip(names).all(|(sum, name)| *sum == [4 * name]));
            member.send(Leave).await
        }));
    }
}

#[test]
fn a_name_that_a_member_never_calls_or_calls_wrongly_fails_alone() {
    for odd in 0..3 {
        results(Sim::new(0, 3).run_main(async |process| {
            let member = Member::join(&process).await?;
            let (is_odd, odd) = (process.rank() == odd, member.id_of(odd).await);
            // The first timeout ends the call on both members, so neither blames the other.
            let timeout = (1 + process.rank() as u32) * SECOND;
            let unmatched =
                (!is_odd).then(|| member.send(Barrier::new("unmatched").timeout(timeout)));
            let sum = AllReduce::new("sum", vec![1u8; 1 + usize::from(is_odd)], Op::Sum);
            let error = member.send(sum).await.unwrap_err();
            assert_eq!((error.kind(), error.members()), (ErrorKind::Mismatch, &[odd][..]));
            assert!(
                error.to_string().contains(&format!("member {odd} called all_reduce(2 x u8, Sum)")),
                "{error}"
            );
            if let Some(unmatched) = unmatched {
                let error = unmatched.await.unwrap_err();
                assert_eq!((error.kind(), error.members()), (ErrorKind::Timeout, &[odd][..]));
                assert!(
                    error.to_string().ends_with(&format!("member {odd} did not call it in time"))
                );
            }
            assert_eq!(member.send(AllReduce::new("sum", [1u8], Op::Sum)).await?, [3]);
            assert_eq!(member.state().await.recoveries, 0);
            member.send(Leave).await
        }));
    }
}

#[test]
fn a_collective_whose_future_is_dropped_still_counts() {
    results(Sim::new(0, 2).run_main(async |process| {
        let member = Member::join(&process).await?;
        let first = member.send(AllReduce::new("sum", [1], Op::Sum));
        match process.rank() {
            0 => drop(first),
            _ => assert_eq!(first.await?, [2]),
        }
        assert_eq!(member.send(AllReduce::new("sum", [10], Op::Sum)).await?, [20]);
        member.send(Leave).await
    }));
}

#[test]
fn an_idle_fleet_never_times_out() {
    let config = Config::default().call_timeout(10 * SECOND);
    let stories = results(Sim::new(0, 3).config(config).run_main(async |process| -> Result<_> {
        let member = Member::join(&process).await?;
        for _ in 0..2 {
            let answers = member.send(AskAll::new("echo", member.echo(Duration::ZERO))).await?;
            assert_eq!(answers.iter().filter(|(id, it)| it.as_ref().unwrap().0 == *id).count(), 3);
            sleep(200 * SECOND).await;
        }
        Ok(member.story())
    }));
    assert_eq!(stories[0], "Joined Joined Joined");
}

#[test]
fn a_slow_member_holds_a_bounded_queue_and_slows_only_its_senders() {
    results(Sim::new(0, 3).run_main(async |process| -> Result<_> {
        let member = Member::join(&process).await?;
        let (slow, quick) = (member.id_of(1).await, member.id_of(2).await);
        if process.rank() == 0 {
            let tell = |_| {
                member.send(Tell::new(slow, "echo", member.echo(30 * SECOND)).timeout(5 * SECOND))
            };
            let tells = Vec::from_iter((0..1024 + 65_536 + 3).map(tell));
            let began = Instant::now();
            member.send(Ask::new(quick, "echo", member.echo(Duration::ZERO))).await?;
            assert!(began.elapsed() < 20 * MILLI);
            let kinds = Vec::from_iter(
                join_all(tells).await.into_iter().map(|it| it.err().map(|it| it.kind())),
            );
            let runs = Vec::from_iter(kinds.chunk_by(PartialEq::eq).map(|run| (run[0], run.len())));
            assert_eq!(
                runs,
                [
                    (None, 1024),
                    (Some(ErrorKind::Timeout), 65_536),
                    (Some(ErrorKind::Overloaded), 3)
                ]
            );
        }
        member.send(Barrier::new("sent")).await?;
        assert_eq!(member.log.borrow().echoes.len(), [0, 1024, 1][process.rank()]);
        Ok(())
    }));
}

#[test]
fn answers_that_come_too_late_do_not_pile_up() {
    results(Sim::new(0, 2).run_main(async |process| {
        let member = Member::join(&process).await?;
        let other = member.id_of(1 - process.rank()).await;
        for _ in 0..4 {
            let ask =
                |_| member.send(Ask::new(other, "echo", member.echo(SECOND)).timeout(SECOND / 2));
            for outcome in join_all((0..700).map(ask)).await {
                assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Timeout);
            }
            sleep(SECOND).await;
        }
        let large = Echo { padding: "x".repeat(20 << 20), ..member.echo(Duration::ZERO) };
        assert_eq!(member.send(Ask::new(other, "echo", large)).await?, (other, 2800));
        member.send(Barrier::new("done")).await
    }));
}

#[test]
fn a_silent_link_to_any_member_of_a_large_fleet_is_found() {
    let sim = Sim::new(0, 20).fault(Fault::stall(19, 18).after(3 * SECOND).lasting(15 * SECOND));
    results(sim.run_main(async |process| -> Result<_> {
        let member = Member::join(&process).await?;
        member.send(AskAll::new("echo", member.echo(Duration::ZERO))).await?;
        sleep(4 * SECOND).await;
        let _asked = member.send(AskAll::new("echo", member.echo(Duration::ZERO)));
        sleep(13 * SECOND).await;
        assert!(member.story().contains("Failed"));
        Ok(())
    }));
}
