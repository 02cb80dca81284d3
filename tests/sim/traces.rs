//! The timeline that the setting `trace` writes, as in a real job, but in virtual time.

use std::time::Duration;

use allhands::sim::{Fault, Link, Network, Process, Sim};
use allhands::{Communicator, Op, Result};
use serde_json::Value;
use tokio::time::sleep;

const MILLI: Duration = Duration::from_millis(1);

struct Trace(Value);

impl Trace {
    /// Runs `program` with the coordinator in rank 0. Each process writes to a file of its own, as if no
    /// disk were shared, and this reads the file that is named `name`, such as `0.json` for process 0.
    fn of(
        sim: Sim,
        name: &str,
        program: impl AsyncFn(&Process, Communicator) -> Result<()>,
    ) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let file_of = |rank| folder.path().join(format!("{rank}.json"));
        let run = sim.hosted(true).run_main(async |process| {
            let comm = Communicator::join(process.config().trace(file_of(process.rank()))).await?;
            program(&process, comm).await
        });
        assert_eq!(run.unwrap().deadlock, None);
        let has_partial = (0..3).any(|it| file_of(it).with_extension("partial.json").exists());
        assert_eq!(has_partial, name.contains("partial"));
        Self(serde_json::from_slice(&std::fs::read(folder.path().join(name)).unwrap()).unwrap())
    }

    fn events(&self, phase: &str) -> impl Iterator<Item = &Value> {
        self.0["traceEvents"].as_array().unwrap().iter().filter(move |it| it["ph"] == phase)
    }

    fn calls(&self, lane: usize, name: &str) -> Vec<&Value> {
        let is_meant =
            |it: &&Value| it["tid"] == lane && it["name"].as_str().unwrap().contains(name);
        self.events("X").filter(is_meant).collect()
    }

    #[track_caller]
    fn tells(&self, texts: &[&str]) {
        let story = Vec::from_iter(self.events("i").map(|it| it["name"].as_str().unwrap()));
        let mut rest = story.iter();
        assert!(texts.iter().all(|text| rest.any(|it| it.contains(text))), "{story:#?}");
    }
}

fn millis(micros: &Value) -> f64 {
    micros.as_f64().unwrap() / 1000.0
}

#[test]
fn waiting_for_a_late_rank_is_told_from_waiting_for_the_network() {
    let network = Network::new(Link::new(20 * MILLI, 1_000_000_000));
    let trace = Trace::of(Sim::new(1, 2).network(network), "0.json", async |_, comm| {
        let pair = comm.duplicate().await?;
        for _ in 0..5 {
            pair.barrier().await?;
            comm.barrier().await?;
        }
        sleep(MILLI * [100, 400][comm.rank()]).await;
        pair.all_reduce([1u8], Op::Sum).await?;
        match comm.rank() {
            0 => drop(comm.receive::<u8>(1, 7).await?),
            _ => drop(comm.send([1u8], 0, 7).await?),
        }
        comm.close().await
    });
    let name = "all_reduce(1 x u8, Sum) among ranks 0, 1";
    let [early, late] = [0, 1].map(|lane| &trace.calls(lane, name)[0]["args"]);
    // The ranks leave a barrier up to one latency apart.
    assert!((275.0..325.0).contains(&millis(&early["waiting_us"])), "{early}");
    assert!((19.0..21.0).contains(&millis(&early["moving_us"])), "{early}");
    assert_eq!((&early["waited_for"], millis(&late["waiting_us"])), (&"rank 1".into(), 0.0));
    assert!(early["source"].as_str().unwrap().starts_with(file!()));
    assert_eq!(trace.calls(0, "receive from rank 1 with tag 7").len(), 1);
    trace.tells(&["group 1 forms with ranks 0, 1; rank 0 runs its coordinator", "finish"]);
}

/// Sums every 100 ms for 20 s of the simulation's time, through recoveries and admissions.
async fn sum_and_regroup(process: &Process, mut comm: Communicator) -> Result<()> {
    loop {
        sleep(100 * MILLI).await;
        let step = async {
            let [time] = comm.all_reduce([process.elapsed().as_secs()], Op::Max).await?;
            Ok::<_, allhands::Error>((time, comm.newcomers().await?))
        };
        match step.await {
            Ok((20.., _)) => return comm.close().await,
            Ok((_, 0)) => {}
            Ok(_) => comm = comm.admit().await?,
            Err(_) => comm = comm.recover().await?,
        }
    }
}

#[test]
fn the_timeline_outlives_the_rank_that_writes_it_and_processes_keep_their_lanes() {
    let crash = Fault::crash(0).after(3000 * MILLI).lasting(9000 * MILLI);
    let trace = Trace::of(Sim::new(2, 3).fault(crash), "1.json", sum_and_regroup);
    trace.tells(&[
        "group 1 forms with ranks 0, 1, 2",
        "rank 0 is lost",
        "group 2 forms with ranks 1, 2; rank 1 runs its coordinator",
        "rank 0 starts",
        "group 3 forms with ranks 0, 1, 2",
        "finish",
    ]);
    let starts =
        |lane| Vec::from_iter(trace.calls(lane, "all_reduce").iter().map(|it| millis(&it["ts"])));
    let (lost, kept) = (starts(0), starts(2));
    assert!(lost.iter().filter(|&&it| it < 3000.0).count() >= 27, "{lost:?}");
    assert!(lost.iter().all(|&it| !(3000.0..12_000.0).contains(&it)), "{lost:?}");
    // The calls of the first and the last coordinator lie on one time axis.
    for (one, other) in [(lost[0], kept[0]), (lost[lost.len() - 1], kept[kept.len() - 1])] {
        assert!((one - other).abs() < 1.0, "{one} {other}");
    }
    assert!((20_000.0..20_300.0).contains(&kept[kept.len() - 1]), "{kept:?}");
    assert_eq!((trace.calls(2, "recover").len(), &trace.0["droppedCalls"]), (1, &0.into()));
}

#[test]
fn a_job_that_ends_with_the_loss_of_its_coordinators_rank_shows_that_loss() {
    let sim = Sim::new(3, 2).fault(Fault::crash(0).after(1000 * MILLI));
    let trace = Trace::of(sim, "1.json", async |_, comm| {
        loop {
            comm.barrier().await?;
            sleep(100 * MILLI).await;
        }
    });
    trace.tells(&["group 1 fails: rank 0", "rank 0 is lost", "rank 1 fails"]);
    assert!(trace.calls(0, "barrier").len() >= 9);
}

#[test]
fn a_rank_that_cannot_recover_from_that_loss_writes_its_copy_beside_the_file() {
    let sim = Sim::new(3, 2).fault(Fault::crash(0).after(1000 * MILLI));
    let trace = Trace::of(sim, "1.partial.json", sum_and_regroup);
    trace.tells(&["group 1 fails: rank 0", "rank 0 is lost"]);
    assert!(trace.calls(0, "all_reduce").len() >= 8);
}

#[test]
fn the_timeline_goes_with_a_coordinator_that_is_handed_over() {
    let trace = Trace::of(Sim::new(4, 3), "2.json", async |_, comm| {
        let others = comm.split(comm.rank().min(1), 0).await?;
        for _ in 0..if comm.rank() == 0 { 3 } else { 30 } {
            sleep(100 * MILLI).await;
            others.barrier().await?;
        }
        Ok(())
    });
    assert_eq!([0, 1, 2].map(|lane| trace.calls(lane, "barrier").len()), [3, 30, 30]);
}
