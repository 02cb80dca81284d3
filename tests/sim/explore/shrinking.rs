//! How a failure is cut down and reported.

use std::panic::catch_unwind;
use std::process::Command;
use std::time::Duration;

use allhands::sim::{COORDINATOR, Checked, Explore, FailureKind, Fault, FaultKind, Sim};

use super::{SECOND, failure, recoveries};

fn never_recovers(sim: Sim) -> Checked {
    assert_eq!(recoveries(&sim)?, 0);
    Ok(())
}

fn has(sim: &Sim, kind: FaultKind) -> bool {
    sim.faults().iter().any(|it| it.kind() == kind)
}

#[test]
fn shrinking_keeps_the_failure_and_does_not_slip_to_another() {
    let explore = Explore::new(0..200).ranks(2..=12).kinds([FaultKind::Crash]);
    let drawn_size = failure(explore.clone().shrink_runs(0), never_recovers).drawn.world_size();
    assert!(drawn_size > 5);
    for kind in [FailureKind::Panic, FailureKind::Error] {
        let found = failure(explore.clone(), |sim| {
            let (has_recovered, size) = (recoveries(&sim)? > 0, sim.world_size());
            // Both failures come from one place, and only their words differ.
            let why = if size < 5 { "too few ranks" } else { "a recovery" };
            match kind {
                _ if !has_recovered => Ok(()),
                FailureKind::Panic => panic!("{why} among {size}"),
                _ => Err(format!("{why} among {size}").into()),
            }
        });
        assert_eq!((found.kind, &*found.message), (kind, "a recovery among 5"));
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
