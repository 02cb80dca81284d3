//! What a search draws, and what counts as a failure.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use allhands::Config;
use allhands::sim::{COORDINATOR, Checked, Explore, FailureKind, Fault, FaultKind, Finding, Sim};
use tokio::time::sleep;

use super::{SECOND, count_ranks, failure, recoveries};

/// The simulations that a search gives to a test, which runs them with `config`.
fn drawn(explore: Explore, config: &Config, is_hosted: bool) -> Vec<Sim> {
    let sims = Mutex::new(Vec::new());
    explore.repeat_every(0).run(|sim| {
        sims.lock().unwrap().push(sim.clone());
        recoveries(&sim.config(config.clone()).hosted(is_hosted))
    });
    sims.into_inner().unwrap()
}

#[test]
fn a_correct_program_passes_under_every_kind_of_fault() {
    let test = |sim: Sim| {
        let run = sim.run(count_ranks)?;
        for (counts, _) in run.outcomes.iter().filter_map(|it| it.value()) {
            assert!(counts.is_sorted_by(|a, b| a >= b) && counts[0] <= sim.world_size());
        }
        Ok(run)
    };
    let summary = Explore::new(0..24).endless(true).run(test);
    assert_eq!((summary.seeds, summary.repeated, summary.faults.len()), (24, 9, 8), "{summary:?}");
    assert!(summary.runs > 48 && summary.virtual_time > 4 * 24 * SECOND);
}

#[test]
fn faults_stay_within_the_settings() {
    let explore = Explore::new(0..30)
        .ranks(4..=5)
        .faults(2..=2)
        .kinds([FaultKind::Freeze, FaultKind::Partition])
        .targets([1, 3])
        .window(SECOND..3 * SECOND)
        .lasting(2 * SECOND..=5 * SECOND);
    let sims = drawn(explore, &Config::default(), false);
    assert_eq!(BTreeSet::from_iter(sims.iter().map(Sim::world_size)), [4, 5].into());
    assert_eq!(sims.iter().filter(|sim| sim.faults().len() == 2).count(), 30);
    for sim in &sims {
        let mut end = Duration::ZERO;
        for fault in sim.faults() {
            let (start, duration) = (fault.start().unwrap(), fault.duration().unwrap());
            assert!(matches!(fault.kind(), FaultKind::Freeze | FaultKind::Partition));
            assert!(fault.ranks().iter().all(|rank| [1, 3].contains(rank)), "{fault}");
            assert!((1..3).contains(&start.as_secs()) && (2..=5).contains(&duration.as_secs()));
            end = end.max(start + duration);
        }
        assert_eq!(sim.faults_end(), Some(end));
    }
    assert_eq!(Sim::new(0, 2).fault(Fault::crash(0).at_call(1)).faults_end(), None);
}

#[test]
fn faults_suit_the_tests_own_settings() {
    let config = Config::default().liveness_timeout(SECOND).recovery_timeout(5 * SECOND);
    let explore = Explore::new(0..40).kinds([FaultKind::Partition]).faults(1..=1);
    for is_hosted in [false, true] {
        let sims = drawn(explore.clone().endless(is_hosted), &config, is_hosted);
        let faults = Vec::from_iter(sims.iter().flat_map(Sim::faults));
        let any = |has: &dyn Fn(&Fault) -> bool| faults.iter().any(|it| has(it));
        assert_eq!(any(&|it| it.ranks().contains(&COORDINATOR)), !is_hosted);
        assert_eq!(any(&|it| it.duration().is_none()), is_hosted);
        let seconds =
            BTreeSet::from_iter(faults.iter().filter_map(|it| Some(it.duration()?.as_secs())));
        assert!(seconds.contains(&0) && seconds.contains(&1) && seconds.last() <= Some(&8));
        for cut in [".refusing()", ".refusing_new()", ".closing()", "]).after"] {
            assert!(any(&|it| it.to_rust().contains(cut)), "{cut}");
        }
    }
}

/// A recovery takes less than a thousandth of the run, so faults at uniform times would miss it.
#[test]
fn faults_strike_during_the_recovery_from_an_earlier_fault() {
    let explore =
        Explore::new(0..40).kinds([FaultKind::Crash]).faults(2..=2).targets(0..3).shrink_runs(0);
    let found = failure(explore, |sim| {
        let recovering = RefCell::new(BTreeSet::new());
        sim.run(async |comm| {
            sleep(5 * SECOND).await;
            if comm.barrier().await.is_err() {
                recovering.borrow_mut().insert(comm.rank());
                let _ = comm.recover().await;
                recovering.borrow_mut().remove(&comm.rank());
            }
            sleep(5 * SECOND).await;
            Ok(())
        })?;
        assert!(recovering.take().is_empty(), "a rank has crashed while it recovered");
        Ok(())
    });
    assert_eq!(found.drawn.faults().len(), 2);
}

#[test]
fn the_lowest_failing_seed_is_reported_even_if_a_higher_one_fails_first() {
    let (has_failed, signal) = (Mutex::new(false), Condvar::new());
    let is_parallel = std::thread::available_parallelism().unwrap().get() > 1;
    let found = failure(Explore::new(0..100).shrink_runs(0), |sim| {
        match sim.seed() {
            3 => drop(signal.wait_while(has_failed.lock().unwrap(), |it| is_parallel && !*it)),
            5 => *has_failed.lock().unwrap() = true,
            _ => return recoveries(&sim),
        }
        signal.notify_all();
        Err("it is broken".into())
    });
    assert_eq!((found.seed, found.kind, &*found.message), (3, FailureKind::Error, "it is broken"));
}

fn waits_for_a_message_after_a_recovery(sim: Sim) -> Checked {
    sim.run(async |comm| {
        sleep(SECOND).await;
        if comm.barrier().await.is_err() {
            let comm = comm.recover().await?;
            comm.receive::<u8>((comm.rank() + 1) % comm.world_size(), 0).await?;
        }
        Ok(())
    })?;
    Ok(())
}

#[test]
fn a_stuck_run_fails_unless_that_is_allowed() {
    let explore = Explore::new(0..10).kinds([FaultKind::Crash]).shrink_runs(20);
    let found = failure(explore.clone(), waits_for_a_message_after_a_recovery);
    assert_eq!((found.kind, found.shrunk.faults().len()), (FailureKind::Stuck, 1));
    assert!(found.story.contains("waits in") && found.story.contains(file!()), "{found}");
    let replay = std::panic::AssertUnwindSafe(|| {
        Explore::replay(found.shrunk, waits_for_a_message_after_a_recovery)
    });
    assert_eq!(std::panic::catch_unwind(replay).unwrap_err().downcast_ref(), Some(&found.message));
    explore.allow_stuck(true).run(waits_for_a_message_after_a_recovery);
}

#[test]
#[allow(clippy::reversed_empty_ranges)]
fn a_search_that_tests_nothing_does_not_pass() {
    let few = || Explore::new(0..2);
    for (explore, words) in [
        (Explore::new(5..5), "seeds is empty"),
        (few().window(3600 * SECOND..7200 * SECOND), "no fault ever struck"),
        (few().window(SECOND..SECOND), "`window` is empty"),
        (few().window(SECOND..Duration::MAX), "more than a year"),
        (few().ranks(0..=2), "`ranks` is wrong"),
        (few().faults(2..=1), "`faults` is empty"),
        (few().kinds([]), "`kinds` is empty"),
        (few().targets([5]), "no rank 5"),
    ] {
        let finding = explore.try_run(|sim| recoveries(&sim)).unwrap_err();
        assert!(matches!(&finding, Finding::Untested(why) if why.contains(words)), "{finding}");
    }
    let finding = few().try_run(|_| recoveries(&Sim::new(0, 2))).unwrap_err();
    assert!(finding.to_string().contains("never ran the `Sim`"), "{finding}");
    let always_fails = |sim: Sim| Ok(sim.run_main(async |_| "x".parse::<u8>())?.outcomes);
    let finding = few().try_run(always_fails).unwrap_err();
    assert!(finding.to_string().contains("every rank failed in every run"), "{finding}");
    assert_eq!(few().faults(0..=0).run(|sim| recoveries(&sim)).runs, 2);
}
