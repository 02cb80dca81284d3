//! Runs the logic of `examples/service.rs` under drawn faults. `docs/simulation.md` explains this file, and
//! `tests/planted/service_bugs.py` shows that its checks find bugs.

#[path = "../../examples/service/replica.rs"]
mod replica;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use allhands::sim::{Checked, Explore, Fault, FaultKind, Process, Sim};
use futures::FutureExt;
use tokio::time::sleep;

use replica::{FLEET_TIMEOUT, Fleet, MAX_WORK, Replica};

const SECOND: Duration = Duration::from_secs(1);
/// The clients send work until this time, and faults begin before it.
const BUSY: Duration = Duration::from_secs(8);
/// How soon after the last fault the fleet must be whole again.
const PATIENCE: Duration = Duration::from_mins(4);

/// What has really happened. It lives outside the processes, so it outlives their crashes.
#[derive(Default)]
struct Truth {
    /// The requests that each running process has served, by rank.
    served: RefCell<BTreeMap<usize, u64>>,
    /// The requests of the processes that have ended.
    lost: Cell<u64>,
    /// The ranks that have seen the whole fleet after the faults, or have given up.
    done: RefCell<BTreeSet<usize>>,
    /// Whether the faults let the fleet become whole again.
    must_heal: bool,
}

impl Truth {
    fn requests(&self) -> u64 {
        self.served.borrow().values().sum()
    }
}

/// Counts a process as running until it is dropped, which a crash does too.
struct Running<'a>(&'a Truth, usize);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let Self(truth, rank) = self;
        truth.lost.update(|lost| lost + truth.served.borrow_mut().remove(rank).unwrap_or(0));
    }
}

/// Asks for `/fleet`, and checks what must hold during any fault.
async fn ask(replica: &Replica, truth: &Truth) -> Fleet {
    let lost_before = truth.lost.get();
    // It sleeps in short steps, so that the time for which this process is frozen does not count.
    let too_late = async {
        for _ in 0..12 {
            sleep(FLEET_TIMEOUT / 10).await;
        }
    };
    let fleet = tokio::select! {
        biased;
        fleet = replica.fleet() => fleet,
        () = too_late => panic!("/fleet has not answered in time"),
    };
    // A process that has crashed since we asked may have answered first.
    let most = truth.requests() + truth.lost.get() - lost_before;
    assert!(fleet.requests <= most, "only {most} requests were served: {fleet:?}");
    fleet
}

/// Stands for the HTTP server and its clients. `calm` is when the last fault is over.
async fn clients(process: &Process, replica: &Replica, truth: &Truth, calm: Duration) {
    let mut rng = process.rng();
    while process.elapsed() < BUSY {
        replica.work(MAX_WORK.mul_f32(rng.f32())).await;
        *truth.served.borrow_mut().entry(process.rank()).or_default() += 1;
        ask(replica, truth).await;
    }
    loop {
        let is_calm = process.elapsed() > calm;
        let (fleet, size) = (ask(replica, truth).await, truth.served.borrow().len());
        if is_calm && fleet.replicas >= size && replica.health().await.is_ok() {
            assert_eq!((fleet.replicas, fleet.requests), (size, truth.requests()), "{fleet:?}");
            break;
        }
        if process.elapsed() > calm + if truth.must_heal { PATIENCE } else { BUSY } {
            assert!(!truth.must_heal, "the fleet has not become whole again: {fleet:?}");
            break;
        }
        sleep(2 * SECOND).await;
    }
    // No replica may leave before all have looked.
    truth.done.borrow_mut().insert(process.rank());
    while !truth.served.borrow().keys().all(|rank| truth.done.borrow().contains(rank)) {
        sleep(SECOND).await;
    }
}

/// A running fleet outlives any one process. But if a process is gone for good and there is another fault,
/// the survivors may be a minority, or may have no coordinator to join at.
fn must_heal(faults: &[Fault]) -> bool {
    match faults {
        [only] if only.start() > Some(SECOND) => true,
        _ => faults.iter().all(|fault| fault.kind() != FaultKind::Crash),
    }
}

fn service(sim: Sim, is_hosted: bool) -> Checked {
    let truth = Truth { must_heal: must_heal(sim.faults()), ..Truth::default() };
    // The last request ends, and is counted, a little after the last fault.
    let calm = sim.faults_end().unwrap_or_default().max(BUSY) + 2 * MAX_WORK;
    let run = sim.hosted(is_hosted).run_main(async |process| {
        truth.served.borrow_mut().insert(process.rank(), 0);
        let (_running, replica) = (Running(&truth, process.rank()), Replica::start());
        let server = clients(&process, &replica, &truth, calm).map(Ok);
        replica.run(process.config().host_coordinator(is_hosted), server).await
    })?;
    // A replica that is in no fleet cannot leave it cleanly.
    match run.outcomes.iter().find_map(|outcome| outcome.error()) {
        Some(error) if truth.must_heal => Err(error.clone().into()),
        _ => Ok(()),
    }
}

fn with_own_coordinator(sim: Sim) -> Checked {
    service(sim, true)
}

fn with_separate_coordinator(sim: Sim) -> Checked {
    service(sim, false)
}

/// `SERVICE_SEEDS=0..10000` tries other seeds.
fn explore() -> Explore {
    use FaultKind::{Crash, Freeze, Partition, Restart};
    let seeds = std::env::var("SERVICE_SEEDS").unwrap_or_else(|_| "0..12".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    Explore::new(first.parse().unwrap()..end.parse().unwrap())
        .kinds([Crash, Restart, Freeze, Partition])
        .window(Duration::ZERO..BUSY)
}

#[test]
fn replicas_that_run_the_coordinator_count_rightly_under_faults() {
    println!("{:?}", explore().run(with_own_coordinator));
}

#[test]
fn replicas_with_a_separate_coordinator_count_rightly_under_faults() {
    println!("{:?}", explore().run(with_separate_coordinator));
}
