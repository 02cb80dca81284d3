//! The training loop under faults, against one process.

use std::cell::Cell;
use std::path::Path;
use std::time::Duration;

use allhands::blocking::Communicator;
use allhands::sim::{Checked, Explore, Fault, FaultKind, Link, Network, Process, Run, Sim};
use allhands::training::{Limit, Progress, Sampler, Snapshot, State, Training};
use allhands::{Config, Error, ErrorKind, Result};

const STEPS: u64 = 24;
const STEP_TIME: Duration = Duration::from_millis(500);
const SECOND: Duration = Duration::from_secs(1);
const NAMES: [&str; 3] = ["a", "b", "c"];

#[derive(Debug, Default)]
struct Model {
    weights: [f64; 3],
    momentum: [f64; 3],
    /// How often `update` and `after_step` have changed this state.
    changes: [u64; 2],
    /// It makes the state take time to copy.
    ballast: Vec<u8>,
    /// The rest is this process's own.
    loads: usize,
    last_world_size: usize,
}

impl State for Model {
    type Error = Error;

    fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.put_tensor("ballast", &[self.ballast.len()], &self.ballast)?;
        snapshot.put_value("rest", &(self.weights, self.momentum, self.changes))
    }

    fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.ballast = snapshot.tensor("ballast", &[self.ballast.len()])?.to_vec();
        (self.weights, self.momentum, self.changes) = snapshot.value("rest")?;
        self.loads += 1;
        Ok(())
    }
}

fn train(
    comm: Communicator,
    ballast: usize,
    after_step: impl Fn(&Model, &Progress) -> Result<()>,
) -> Result<Model> {
    train_for(STEPS, None, comm, ballast, after_step)
}

fn train_for(
    steps: u64,
    checkpoints: Option<&Path>,
    comm: Communicator,
    ballast: usize,
    after_step: impl Fn(&Model, &Progress) -> Result<()>,
) -> Result<Model> {
    // Only rank 0 of the first group starts from the right state.
    let rank = comm.rank();
    let mut model =
        Model { weights: [rank as f64; 3], ballast: vec![rank as u8; ballast], ..Model::default() };
    // The last batch of an epoch has two samples, so some ranks then have no micro-batch.
    let mut training = Training::new(comm, &mut model, Sampler::new(23, 7)?);
    if let Some(folder) = checkpoints {
        training = training.checkpoints(folder, steps);
    }
    let trained = training
        .bucket_bytes(8)
        .after_step(|model, progress| {
            after_step(model, progress)?;
            model.changes[1] += 1;
            Ok(())
        })
        .run(
            Limit::Steps(steps),
            |model, batch, backward| {
                for at in (0..3).map(|at| (at + rank) % 3) {
                    let slope = |&index: &usize| model.weights[at] - ((index + at) as f64).sqrt();
                    let sum: f64 = batch.indices.iter().map(slope).sum();
                    backward.add(NAMES[at], &[], &[sum / batch.indices.len() as f64]);
                }
                Ok(())
            },
            |model, gradients| {
                for (at, name) in NAMES.into_iter().enumerate() {
                    model.momentum[at] = 0.9 * model.momentum[at] + gradients.get::<f64>(name)?[0];
                    model.weights[at] -= 0.05 * model.momentum[at];
                }
                model.changes[0] += 1;
                Ok(())
            },
        )?;
    Ok(Model { last_world_size: trained.world_size, ..model })
}

fn pause(comm: &Communicator) {
    comm.block_on(|_| tokio::time::sleep(STEP_TIME));
}

/// Takes time, and checks that all ranks have the same bits.
fn compare(model: &Model, &Progress { comm, .. }: &Progress) -> Result<()> {
    pause(comm);
    let own = (model.weights, model.momentum, model.changes);
    let all = comm.all_gather_value(own)?;
    assert!(all.iter().all(|theirs| *theirs == own), "the ranks differ: {all:?}");
    Ok(())
}

/// Checks that each rank that finishes has the result of one process.
fn simulate(
    sim: Sim,
    is_hosted: bool,
    ballast: usize,
    after_step: impl Fn(&Process, &Model, &Progress) -> Result<()>,
) -> Result<Run<Model>> {
    let config = Config::default().liveness_timeout(2 * SECOND).recovery_timeout(5 * SECOND);
    let sim = sim.config(config.join_timeout(20 * SECOND)).hosted(is_hosted);
    let run = sim.run_main(async |process| {
        let comm = Communicator::join(process.config())?;
        train(comm, ballast, |model, progress| after_step(&process, model, progress))
    })?;
    for model in run.outcomes.iter().filter_map(|it| it.value()) {
        assert_eq!(model.changes, [STEPS; 2]);
        // If rank 0 is lost before it has sent its state, the job starts from another rank's.
        let start = model.ballast[0];
        assert!(model.ballast.iter().all(|&byte| byte == start));
        let gaps = model.weights.iter().zip(alone(start.into())).map(|(a, b)| (a - b).abs());
        assert!(gaps.fold(0.0, f64::max) < 1e-12, "{:?}", model.weights);
    }
    Ok(run)
}

/// What one process learns from this start, worked out without the loop.
fn alone(start: f64) -> [f64; 3] {
    let mut sampler = Sampler::new(23, 7).unwrap();
    let (mut weights, mut momentum) = ([start; 3], [0.0; 3]);
    for _ in 0..STEPS {
        let batch = sampler.share(0, 1).remove(0).indices;
        for at in 0..3 {
            let sum: f64 = batch.iter().map(|index| ((index + at) as f64).sqrt()).sum();
            momentum[at] = 0.9 * momentum[at] + weights[at] - sum / batch.len() as f64;
            weights[at] -= 0.05 * momentum[at];
        }
        sampler.advance();
    }
    weights
}

fn compared(sim: Sim, is_hosted: bool) -> Result<Run<Model>> {
    simulate(sim, is_hosted, 1, |_, model, progress| compare(model, progress))
}

/// The size of each rank's last group, or 0 if the rank has not finished.
fn last_sizes(run: &Run<Model>) -> Vec<usize> {
    run.outcomes.iter().map(|it| it.value().map_or(0, |model| model.last_world_size)).collect()
}

fn under_faults(sim: Sim, is_hosted: bool) -> Checked {
    // A fault in the first join can keep the group from forming, and a partition may leave no majority.
    let must_go_on = match sim.faults() {
        [only] => only.start() > Some(STEP_TIME / 2) && only.ranks().len() == 1,
        faults => faults.is_empty(),
    };
    let run = compared(sim, is_hosted)?;
    let unfinished = last_sizes(&run).into_iter().filter(|&size| size == 0).count();
    assert!(!must_go_on || unfinished <= 1, "the job has not finished: {:?}", run.outcomes);
    for error in run.outcomes.iter().filter_map(|it| it.error()) {
        assert!(matches!(error.kind(), ErrorKind::Join | ErrorKind::CoordinatorLost), "{error}");
    }
    Ok(())
}

/// `TRAINING_SEEDS=0..10000` tries other seeds.
#[test]
fn drawn_faults_do_not_change_what_is_learnt() {
    use FaultKind::{Crash, Freeze, Partition, Reset, Restart, Stall};
    let seeds = std::env::var("TRAINING_SEEDS").unwrap_or_else(|_| "0..24".to_owned());
    let (first, end) = seeds.split_once("..").unwrap();
    let explore = Explore::new(first.parse().unwrap()..end.parse().unwrap())
        .kinds([Crash, Restart, Freeze, Partition, Stall, Reset])
        .lasting(Duration::from_micros(10)..=12 * SECOND);
    println!("{:?}", explore.run(|sim| under_faults(sim, false)));
    println!("{:?}", explore.run(|sim| under_faults(sim, true)));
}

#[test]
fn a_crash_at_any_call_of_the_start_or_the_end_leaves_the_others_to_finish() {
    let calls = Cell::new(0);
    simulate(Sim::new(0, 3), true, 1, |_, model, progress| {
        compare(model, progress).map(|()| calls.set(progress.comm.stats().calls))
    })
    .unwrap();
    // After our last comparison come the two calls of the loop's own comparison, and the final barrier.
    for call in (0..16).chain(calls.get() - 4..=calls.get() + 2) {
        for victim in [0, 2] {
            let sim = Sim::new(call, 3).fault(Fault::crash(victim).at_call(call));
            let mut expected = [2; 3];
            expected[victim] = 0;
            assert_eq!(last_sizes(&compared(sim, true).unwrap()), expected, "call {call}");
        }
    }
}

#[test]
fn a_crash_holds_up_the_others_for_under_a_second() {
    let undisturbed = compared(Sim::new(0, 3), false).unwrap().duration;
    for victim in 0..3 {
        let sim = Sim::new(0, 3).fault(Fault::crash(victim).after(3 * SECOND + STEP_TIME / 2));
        let run = compared(sim, false).unwrap();
        assert_eq!(last_sizes(&run).iter().sum::<usize>(), 4);
        assert!(run.duration < undisturbed + SECOND, "{:?}", run.duration);
    }
}

/// A folder with a checkpoint of this step.
fn checkpoint_of(step: u64) -> tempfile::TempDir {
    let (folder, comm) = (tempfile::tempdir().unwrap(), Communicator::join(Config::default()));
    train_for(step, Some(folder.path()), comm.unwrap(), 1, |_, _| Ok(())).unwrap();
    folder
}

#[test]
fn a_newcomer_neither_ends_the_job_nor_replaces_its_state() {
    let stale = checkpoint_of(STEPS + 1);
    let file = stale.path().join(format!("step-{}.allhands", STEPS + 1));
    for (steps, folder, refusal) in [
        (STEPS, Some(stale.path()), None),
        (STEPS, Some(&file), Some((ErrorKind::InvalidInput, "cannot use the folder"))),
        (STEPS + 1, None, Some((ErrorKind::Mismatch, "but the job runs 24 steps"))),
    ] {
        let sim = Sim::new(0, 3).fault(Fault::crash(2).after(2 * SECOND).lasting(SECOND));
        let run = sim.run_main(async |process| {
            let (steps, folder) =
                if process.restarts() > 0 { (steps, folder) } else { (STEPS, None) };
            train_for(steps, folder, Communicator::join(process.config())?, 1, compare)
        });
        let run = run.unwrap();
        assert_eq!(last_sizes(&run), if refusal.is_some() { [2, 2, 0] } else { [3; 3] });
        assert_eq!(run.outcomes[0].value().unwrap().changes, [STEPS; 2]);
        if let Some((kind, text)) = refusal {
            let error = run.outcomes[2].error().unwrap();
            assert!(error.kind() == kind && error.to_string().contains(text), "{error}");
        }
    }
}

#[test]
fn no_rank_starts_afresh_if_the_only_checkpoint_is_lost_with_its_rank() {
    let folder = checkpoint_of(5);
    let run = Sim::new(0, 3).fault(Fault::crash(0).at_call(2)).run_main(async |process| {
        let folder = (process.rank() == 0).then(|| folder.path());
        train_for(STEPS, folder, Communicator::join(process.config())?, 1, compare)
    });
    for outcome in &run.unwrap().outcomes[1..] {
        let error = outcome.error().unwrap();
        assert!(error.to_string().contains("the checkpoint of step 5 was lost"), "{error}");
    }
}

#[test]
fn ranks_that_have_finished_succeed_though_they_cannot_recover() {
    // Rank 0 takes the coordinator with it, during the last pause.
    let crash = Fault::crash(0).after(STEPS as u32 * STEP_TIME - STEP_TIME / 2);
    let run = simulate(Sim::new(0, 2).fault(crash), true, 1, |_, _, progress| {
        pause(progress.comm);
        Ok(())
    });
    assert_eq!(last_sizes(&run.unwrap()), [0, 2]);
}

#[test]
fn a_second_failure_in_the_recovery_or_in_the_copy_loses_nothing() {
    // Rank 3 comes back at 3 s, and the state then takes most of a second to reach it.
    let network = Network::new(Link::new(Duration::from_micros(100), 4_000_000));
    let first = Fault::crash(3).after(2 * SECOND).lasting(SECOND);
    let times = (0..8).map(|at| 3 * SECOND + at * SECOND / 4);
    let seconds = times.map(|time| Fault::crash(0).after(time));
    for second in seconds.chain([Fault::crash(0).in_recovery()]) {
        let sim = Sim::new(0, 4).network(network.clone()).fault(first.clone()).fault(second);
        let run = simulate(sim, false, 200_000, |_, model, progress| compare(model, progress));
        assert_eq!(last_sizes(&run.unwrap()), [0, 3, 3, 3]);
    }
}

#[test]
fn the_state_is_sent_only_to_ranks_that_lack_it() {
    for (fault, loads) in [
        (Fault::crash(1).after(3 * SECOND + STEP_TIME / 2), [Some(0), None, Some(1)]),
        (Fault::crash(1).after(3 * SECOND + STEP_TIME / 2).lasting(SECOND), [0, 1, 1].map(Some)),
    ] {
        let run = compared(Sim::new(0, 3).fault(fault), false).unwrap();
        assert_eq!(Vec::from_iter(run.outcomes.iter().map(|it| Some(it.value()?.loads))), loads);
    }
}

#[test]
fn a_dropped_rank_joins_again() {
    for (victim, is_hosted) in [(0, false), (0, true), (2, true)] {
        let sim = Sim::new(0, 3).fault(Fault::freeze(victim).after(SECOND).lasting(6 * SECOND));
        assert_eq!(last_sizes(&compared(sim, is_hosted).unwrap()), [3; 3], "rank {victim}");
    }
}

#[test]
fn a_dropped_rank_does_not_wait_for_a_job_that_has_ended() {
    // The others finish at about 14 s. The rank wakes up before, during and after their last step.
    for wakes in (26..34).map(|at| at * SECOND / 2) {
        let sim = Sim::new(0, 3).fault(Fault::freeze(2).after(SECOND).lasting(wakes - SECOND));
        let run = compared(sim, false).unwrap();
        assert!(matches!(last_sizes(&run)[..], [2, 2, 0] | [3, 3, 3]), "{:?}", run.outcomes);
        assert!(run.duration < wakes + 3 * SECOND, "{:?} after {wakes:?}", run.duration);
    }
}

#[test]
fn a_rank_whose_own_code_fails_gets_its_error_and_the_others_go_on() {
    let run = simulate(Sim::new(0, 3), true, 1, |process, model, progress| {
        if process.rank() == 0 && progress.step == 5 {
            Sampler::new(0, 1)?;
        }
        compare(model, progress)
    });
    let run = run.unwrap();
    assert_eq!(last_sizes(&run), [0, 2, 2]);
    assert_eq!(run.outcomes[0].error().unwrap().to_string(), "a sampler needs at least one sample");
    assert!(run.duration < 13 * SECOND, "{:?}", run.duration);
}

#[test]
fn ranks_that_all_stop_with_the_same_error_do_not_try_to_recover() {
    let config = Config::default().min_ranks(3);
    let run = Sim::new(0, 3).config(config).run_main(async |process| {
        train(Communicator::join(process.config())?, 1, |_, &Progress { comm, .. }| {
            (0..comm.rank()).for_each(|_| pause(comm));
            Sampler::new(0, 1).map(drop)
        })
    });
    for outcome in run.unwrap().outcomes {
        assert_eq!(outcome.error().unwrap().to_string(), "a sampler needs at least one sample");
    }
}

#[test]
fn a_timeout_that_comes_back_in_every_group_ends_the_training() {
    let run =
        Sim::new(0, 2).config(Config::default().call_timeout(SECOND)).run_main(async |process| {
            train(Communicator::join(process.config())?, 1, |_, &Progress { comm, .. }| {
                (0..6 * comm.rank()).for_each(|_| pause(comm));
                comm.barrier()
            })
        });
    for outcome in run.unwrap().outcomes {
        let error = outcome.error().unwrap();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
        assert!(error.to_string().contains("in spite of many recoveries"), "{error}");
    }
}
