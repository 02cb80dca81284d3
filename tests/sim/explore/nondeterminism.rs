//! Each usual cause of nondeterminism is noticed and located.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::fmt::Debug;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use allhands::Op;
use allhands::sim::{Checked, Divergence, Explore, Finding, Sim};
use futures::future::ready;
use tokio::time::sleep;

use super::{SECOND, recoveries};

#[track_caller]
fn divergence<T: Debug>(test: impl Fn(Sim) -> Checked<T> + Sync) -> Divergence {
    match Explore::new(0..8).faults(0..=0).try_run(test) {
        Err(Finding::Nondeterminism(divergence)) => *divergence,
        other => panic!("expected nondeterminism, but got {other:?}"),
    }
}

/// Rank 1 takes a number from `source` after two seconds, and adds it to a sum.
#[track_caller]
fn assert_noticed_when_sent(source: impl AsyncFn() -> u64 + Sync) {
    let found = divergence(|sim| {
        sim.run(async |comm| {
            sleep(2 * SECOND).await;
            let number = if comm.rank() == 1 { source().await } else { 0 };
            comm.all_reduce([number], Op::Max).await
        })?;
        Ok(())
    });
    assert_eq!(found.at.map(|(time, rank)| (time.as_secs(), rank)), Some((2, 1)), "{found}");
    assert!(found.deeds.iter().all(|it| it.contains("rank 1 sent")), "{found}");
    assert!(found.to_string().contains("rank 1 began all_reduce"), "{found}");
}

async fn select_bits() -> u64 {
    let mut bits = 0;
    for _ in 0..63 {
        bits = 2 * bits + tokio::select! { bit = ready(0) => bit, bit = ready(1) => bit };
    }
    bits
}

#[test]
fn a_difference_that_needs_no_fault_is_reported_without_any() {
    let test = |sim: Sim| Ok((recoveries(&sim)?, std::time::Instant::now()));
    let report = Explore::new(0..1).try_run(test).unwrap_err().to_string();
    assert!(report.contains("Sim::new(0, ") && !report.contains(".fault("), "{report}");
}

#[test]
fn an_unbiased_select() {
    assert_noticed_when_sent(select_bits);
}

/// The simulator seeds `fastrand`, but not the keys of hash maps.
fn unseeded() -> u64 {
    std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), 0)
}

#[test]
fn unseeded_random_numbers() {
    assert_noticed_when_sent(async || unseeded());
}

#[test]
fn fastrand_follows_the_seed_only_inside_a_process() {
    let inside =
        |sim: Sim| Ok(sim.run(async |comm| comm.all_reduce([fastrand::u64(..)], Op::Max).await)?);
    Explore::new(0..2).faults(0..=0).run(inside);
    let found = divergence(|sim| {
        let input = fastrand::u64(..);
        sim.run(async |comm| comm.all_reduce([input], Op::Max).await)?;
        Ok(())
    });
    assert!(found.deeds[0].contains(" sent "), "{found}");
}

#[test]
fn the_order_of_a_hash_set() {
    let hash = |hash: u64, item| hash.wrapping_mul(31).wrapping_add(item);
    assert_noticed_when_sent(async || HashSet::<u64>::from_iter(0..99).into_iter().fold(0, hash));
}

#[test]
fn the_wall_clock() {
    let start = std::time::Instant::now();
    assert_noticed_when_sent(async || start.elapsed().as_nanos() as u64);
}

#[test]
fn a_thread() {
    assert_noticed_when_sent(async || {
        let (count, stops) = (AtomicU64::new(0), AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !stops.load(Ordering::Relaxed) {
                    count.fetch_add(1, Ordering::Relaxed);
                }
            });
            while count.load(Ordering::Relaxed) == 0 {
                std::thread::yield_now();
            }
            stops.store(true, Ordering::Relaxed);
        });
        count.into_inner()
    });
}

#[test]
fn state_that_all_runs_share() {
    let count = AtomicU64::new(0);
    assert_noticed_when_sent(async || count.fetch_add(1, Ordering::Relaxed));
}

#[test]
fn state_that_each_thread_keeps() {
    thread_local! {
        static IS_USED: Cell<bool> = const { Cell::new(false) };
        static SET_ONCE: u64 = unseeded();
    }
    assert_noticed_when_sent(async || IS_USED.replace(true).into());
    assert_noticed_when_sent(async || SET_ONCE.with(|it| *it));
}

#[test]
fn a_difference_that_is_only_logged() {
    let found = divergence(|sim| {
        sim.run(async |comm| {
            sleep(SECOND).await;
            tracing::trace!(bits = select_bits().await * u64::from(comm.rank() == 2), "chosen");
            Ok(())
        })?;
        Ok(())
    });
    assert_eq!(found.at.map(|(time, rank)| (time.as_secs(), rank)), Some((1, 2)), "{found}");
    assert!(found.deeds[0].contains("logged `chosen bits=") && found.deeds[0].contains(file!()));
}

#[test]
fn a_difference_that_is_only_returned() {
    let found = divergence(|sim| Ok(sim.run(async |_| Ok(select_bits().await))?.outcomes));
    assert!(found.deeds[0].contains("the test returned [Finished("), "{found}");
    let found = divergence(|sim| {
        sim.run_main(async |process| {
            sleep(SECOND).await;
            Ok::<_, allhands::Error>(select_bits().await * u64::from(process.rank() == 2))
        })?;
        Ok(())
    });
    assert_eq!(found.at, Some((SECOND, 2)), "{found}");
    assert!(found.deeds[0].contains("rank 2 returned Ok("), "{found}");
}

#[test]
fn a_difference_that_is_only_in_timing() {
    let found = divergence(|sim| {
        sim.run(async |comm| {
            sleep(SECOND * (unseeded() % 1000) as u32 / 1000 * u32::from(comm.rank() == 2)).await;
            comm.barrier().await
        })?;
        Ok(())
    });
    assert_eq!(found.at.map(|(_, rank)| rank), Some(2), "{found}");
}

#[test]
fn a_failure_that_does_not_repeat_is_not_shrunk() {
    for period in [0, 16] {
        let has_failed = AtomicBool::new(false);
        let finding = Explore::new(0..1).repeat_every(period).try_run(|sim| {
            assert!(has_failed.swap(true, Ordering::Relaxed), "only once");
            recoveries(&sim)
        });
        let Err(Finding::Nondeterminism(found)) = finding else { panic!("{finding:?}") };
        assert_eq!(found.deeds, ["the test failed: only once", "the test passed"]);
    }
}

#[test]
fn equal_hash_maps_are_no_difference() {
    Explore::new(0..2).run(|sim| {
        let map = || HashMap::<_, _>::from_iter((0..20).map(|key| (key, (key, [1, 2]))));
        let run = sim.run(async |comm| {
            tracing::info!("{:?}", map());
            comm.barrier().await.map(|()| map())
        })?;
        Ok(run.outcomes)
    });
}
