//! How a failure is cut down and reported.

use std::panic::catch_unwind;
use std::process::Command;
use std::time::Duration;

use allhands::sim::{
    COORDINATOR, Checked, Explore, Failure, FailureKind, Fault, FaultKind, Finding, Outcome, Sim,
};
use allhands::{Communicator, Op};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::{SECOND, count_ranks, failure, recoveries};

fn never_recovers(sim: Sim) -> Checked {
    assert_eq!(recoveries(&sim)?, 0);
    Ok(())
}

fn has(sim: &Sim, kind: FaultKind) -> bool {
    sim.faults().iter().any(|it| it.kind() == kind)
}

/// The first failure that was drawn with more than `ranks` ranks and `faults` faults. It is found in a
/// long range of seeds, and then shrunk in a search of its seed alone.
fn large_failure(
    (ranks, faults): (usize, usize),
    explore: impl Fn(Explore) -> Explore,
    test: impl Fn(Sim) -> Checked + Sync,
) -> Failure {
    let from = |seed| failure(explore(Explore::new(seed..1000)).shrink_runs(0), &test);
    let mut found = from(0);
    while found.drawn.world_size() <= ranks || found.drawn.faults().len() <= faults {
        found = from(found.seed + 1);
    }
    let alone = failure(explore(Explore::new(found.seed..found.seed + 1)), &test);
    assert_eq!(alone.drawn.faults(), found.drawn.faults());
    alone
}

#[test]
fn needless_faults_and_ranks_are_left_out() {
    use FaultKind::{Crash, Reset};
    let explore = |it: Explore| it.faults(4..=4).kinds([Crash, Reset]);
    let test = |sim: Sim| {
        let run = sim.run(count_ranks)?;
        assert!(run.outcomes.iter().filter(|it| matches!(it, Outcome::Crashed)).count() < 2);
        Ok(())
    };
    let found = large_failure((3, 2), explore, test);
    assert_eq!((found.shrunk.world_size(), found.shrunk.faults().len()), (3, 2), "{found}");
}

/// The failure needs a fault within microseconds of a call, whose time depends on the number of ranks.
#[test]
fn a_fault_is_aimed_again_when_fewer_ranks_change_the_timing() {
    let explore = |it: Explore| it.faults(1..=1).kinds([FaultKind::Reset]);
    let found = large_failure((3, 0), explore, |sim| {
        let run = sim.run(async |comm| {
            sleep(SECOND * comm.world_size() as u32).await;
            Ok(comm.all_reduce([1], Op::Sum).await.is_ok())
        })?;
        let has = |verdict| run.outcomes.iter().any(|it| it.value() == Some(&verdict));
        assert!(!(has(true) && has(false)), "the call has failed on only some ranks");
        Ok(())
    });
    assert_eq!(found.shrunk.world_size(), 3, "{found}");
}

#[test]
fn shrinking_keeps_the_failure_and_does_not_slip_to_another() {
    let explore =
        |it: Explore| it.ranks(3..=6).faults(1..=1).kinds([FaultKind::Crash]).targets([0]);
    for kind in [FailureKind::Panic, FailureKind::Error] {
        let found = large_failure((4, 0), explore, |sim| {
            let (has_recovered, size) = (recoveries(&sim)? > 0, sim.world_size());
            // Both failures come from one place, and only their words differ.
            let why = if size < 4 { "too few ranks" } else { "a recovery" };
            match kind {
                _ if !has_recovered => Ok(()),
                FailureKind::Panic => panic!("{why} among {size}"),
                _ => Err(format!("{why} among {size}").into()),
            }
        });
        assert_eq!((found.kind, &*found.message), (kind, "a recovery among 4"));
    }
}

#[test]
fn faults_become_plain_and_round() {
    let explore = Explore::new(0..200).kinds([FaultKind::Partition, FaultKind::Slow]).ranks(4..=4);
    let found = failure(explore, |sim| {
        assert!(recoveries(&sim)? == 0 || !has(&sim, FaultKind::Partition));
        Ok(())
    });
    let [fault] = found.shrunk.faults() else { panic!("{found}") };
    let digits = |time: Duration| time.as_nanos().to_string().trim_end_matches('0').len();
    assert!(
        digits(fault.start().unwrap()) <= 1 && digits(fault.duration().unwrap()) == 1,
        "{found}"
    );
    assert_eq!((fault.ranks().len(), found.shrunk.seed()), (1, 0), "{found}");
}

#[test]
fn the_printed_replay_compiles_and_fails_in_the_same_way() {
    let start = Duration::from_millis(1500);
    let explore = Explore::new(7..100).kinds([FaultKind::Restart]).targets([1]);
    let explore = explore.window(start..start + SECOND / 10).lasting(5 * SECOND..=5 * SECOND);
    let found = failure(explore, never_recovers);
    assert_eq!(format!("{{\n{}}}\n", found.replay), include_str!("replay.in"));
    let panic = catch_unwind(|| include!("replay.in")).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&found.message));
}

#[test]
fn every_fault_is_written_as_the_rust_that_builds_it() {
    macro_rules! check {
        ($($fault:expr,)*) => {$(
            let unspaced = |code: &str| String::from_iter(code.split_whitespace());
            assert_eq!(unspaced(&$fault.to_rust()), unspaced(stringify!($fault)));
        )*};
    }
    check!(
        Fault::crash(COORDINATOR).after(Duration::from_nanos(1001)),
        Fault::freeze(1).in_recovery().lasting(Duration::from_secs(7)),
        Fault::slow(2, Duration::from_micros(1500)).at_call(3),
        Fault::stall(0, COORDINATOR).refusing_new().after_bytes(9),
        Fault::reset(2, 1).after(Duration::from_millis(20)),
        Fault::corrupt(1, 2),
        Fault::partition([3, 0, COORDINATOR]).closing(),
        Fault::partition([1]).refusing(),
    );
}

#[test]
fn a_panic_in_a_rank_is_told_as_a_story_with_a_timeline() {
    let folder = tempfile::tempdir().unwrap();
    let explore = Explore::new(0..100).kinds([FaultKind::Crash]).targets([2]).ranks(3..=3);
    let finding =
        explore.window(SECOND..2 * SECOND).timeline_folder(folder.path()).try_run(|sim| {
            sim.run_main(async |process| {
                let (_, recoveries) =
                    count_ranks(Communicator::join(process.config()).await?).await?;
                let is_right = process.rank() != 1 || recoveries == 0;
                // tokio catches this panic, so only the panic hook sees it.
                spawn_local(async move { assert!(is_right, "it has \x1b[1mrecovered") });
                sleep(SECOND).await;
                Ok::<_, allhands::Error>(())
            })?;
            Ok(())
        });
    let Err(Finding::Failure(found)) = finding else { panic!("{finding:?}") };
    let (report, path) = (found.to_string(), found.timeline.unwrap());
    assert!(found.place.unwrap().starts_with(file!()));
    for words in [
        "At 1s, rank 2 crashes.",
        "group 2 forms with ranks 0, 1.",
        "the run ends, with rank 2 down and rank",
        "The program of rank 1 panicked at tests/sim/explore/shrinking.rs",
        r"it has \u{1b}[1mrecovered",
        path.to_str().unwrap(),
    ] {
        assert!(report.contains(words), "{words:?} is not in {report}");
    }
    assert!(std::fs::read_to_string(path).unwrap().contains("rank 1 panicked"));
}

/// Runs itself in a process of its own, whose output it can read.
#[test]
fn a_failed_search_prints_one_panic() {
    if let Some(folder) = std::env::var_os("EXPLORE_FOLDER") {
        Explore::new(0..100).timeline_folder(folder).run(never_recovers);
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["a_failed_search_prints_one_panic", "--nocapture"]);
    let output = command.env("EXPLORE_FOLDER", folder.path()).output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && text.contains("Explore::replay(sim, never_recovers)"));
    assert_eq!(text.matches("assertion `left == right` failed").count(), 1, "{text}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
