//! The state of a training loop: its checkpoints, and its copies between ranks.

use std::fs;
use std::path::Path;

use allhands::blocking::Communicator;
use allhands::training::{Limit, Sampler, Snapshot, State, Trained, Training};
use allhands::{Error, ErrorKind, Result};
use tempfile::tempdir;

use crate::support::{Fabric, failed, run};

#[derive(Debug, Default)]
struct Model {
    weights: Vec<f64>,
    note: String,
    /// The steps that this process has made itself. It is not saved.
    own_steps: u64,
}

impl State for Model {
    type Error = Error;

    fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.put_value("note", &self.note)?;
        snapshot.put_tensor("weights", &[self.weights.len()], &self.weights)
    }

    fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.weights = snapshot.tensor("weights", &[self.weights.len()])?.to_vec();
        snapshot.value("note").map(|note| self.note = note)
    }
}

fn sampler() -> Sampler {
    Sampler::new(10, 4).unwrap()
}

fn fit(training: Training<Model>, steps: u64) -> Result<Trained> {
    training.run(
        Limit::Steps(steps),
        |model, batch, backward| {
            let mean = batch.indices.iter().sum::<usize>() as f64 / batch.indices.len() as f64;
            backward.add("weight", &[], &[model.weights[0] - mean]);
            Ok(())
        },
        |model, gradients| {
            model.weights[0] -= 0.25 * gradients.get::<f64>("weight")?[0];
            model.own_steps += 1;
            Ok(())
        },
    )
}

fn resume(comm: Communicator, folder: &Path, sampler: Sampler, steps: u64) -> Result<Model> {
    let mut model = Model { weights: vec![0.0], note: "first".to_owned(), own_steps: 0 };
    fit(Training::new(comm, &mut model, sampler).checkpoints(folder, 2), steps)?;
    Ok(model)
}

fn alone(folder: &Path, sampler: Sampler, steps: u64) -> Result<Model> {
    resume(Communicator::join(Default::default())?, folder, sampler, steps)
}

fn files(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name());
    let mut names = Vec::from_iter(names.map(|name| name.into_string().unwrap()));
    names.sort();
    names
}

#[test]
fn a_job_resumes_on_any_number_of_ranks_from_the_newest_checkpoint_of_any_rank() {
    let expected = alone(tempdir().unwrap().path(), sampler(), 12).unwrap().weights[0];
    let top = tempdir().unwrap();
    let [shared, other] = ["shared", "other"].map(|name| top.path().join(name));
    run(Fabric::Memory, 3, |comm| resume(comm, &shared, sampler(), 5).unwrap());
    // A write that was cut short is no checkpoint.
    fs::write(shared.join("step-7.allhands.1.tmp"), "half").unwrap();
    fs::write(shared.join("step-1.txt"), "not ours").unwrap();
    run(Fabric::Memory, 4, |comm| {
        assert_eq!(resume(comm, &shared, sampler(), 9).unwrap().own_steps, 4)
    });
    assert_eq!(files(&shared), ["step-1.txt", "step-9.allhands"]);
    for own_steps in [3, 0] {
        run(Fabric::Memory, 2, |comm| {
            let folder = [&other, &shared][comm.rank()];
            let model = resume(comm, folder, sampler(), 12).unwrap();
            assert!((model.weights[0] - expected).abs() < 1e-12 && model.own_steps == own_steps);
        });
    }
}

#[test]
fn a_job_that_fails_resumes_from_its_last_periodic_checkpoint() {
    let (folder, mut model) =
        (tempdir().unwrap(), Model { weights: vec![0.0], ..Model::default() });
    let training =
        Training::new(Communicator::join(Default::default()).unwrap(), &mut model, sampler())
            .checkpoints(folder.path(), 3)
            .after_step(|_, progress| Sampler::new(8 - progress.step as usize, 1).map(drop));
    failed(fit(training, 20), ErrorKind::InvalidInput, &[], "at least one sample");
    assert_eq!(alone(folder.path(), sampler(), 20).unwrap().own_steps, 14);
}

const FORMAT_1: &[u8] = include_bytes!("checkpoint-1.allhands");

#[test]
fn a_checkpoint_in_format_1_can_be_read() {
    let folder = tempdir().unwrap();
    let expected = alone(tempdir().unwrap().path(), sampler(), 5).unwrap();
    fs::write(folder.path().join("step-3.allhands"), FORMAT_1).unwrap();
    let model = alone(folder.path(), sampler(), 5).unwrap();
    assert_eq!((model.weights, model.note, model.own_steps), (expected.weights, expected.note, 2));
}

#[test]
fn a_checkpoint_that_cannot_be_used_is_an_error_on_every_rank() {
    let top = tempdir().unwrap();
    let path = top.path().join("step-3.allhands");
    let refused = |sampler: Sampler, kind, text| {
        run(Fabric::Memory, 2, |comm| {
            failed(resume(comm, top.path(), sampler.clone(), 5), kind, &[0], text);
        });
    };
    let changed = |at: usize, byte| [&FORMAT_1[..at], &[byte], &FORMAT_1[at + 1..]].concat();
    for (bytes, text) in [
        (Vec::new(), "step-3.allhands: it is not a checkpoint"),
        (changed(28, b'2'), "it is in format 2"),
        (changed(FORMAT_1.len() - 6, 0xff), "it is damaged"),
        (FORMAT_1[..100].to_vec(), "it is damaged"),
    ] {
        fs::write(&path, bytes).unwrap();
        refused(sampler(), ErrorKind::InvalidInput, text);
    }
    fs::write(&path, FORMAT_1).unwrap();
    refused(sampler().seed(1), ErrorKind::Mismatch, "cannot go on from a sampler");
    failed(
        alone(top.path(), sampler(), 2),
        ErrorKind::InvalidInput,
        &[],
        "cannot resume from step 3",
    );
    failed(alone(&path, sampler(), 5), ErrorKind::InvalidInput, &[0], "cannot use the folder");

    // Rank 0 has no checkpoint, and must not go on alone from the beginning.
    let folders = [tempdir().unwrap(), top];
    run(Fabric::Memory, 2, |comm| {
        let mut wider = Model { weights: vec![0.0; 2], ..Model::default() };
        let folder = folders[comm.rank()].path();
        let outcome = fit(Training::new(comm, &mut wider, sampler()).checkpoints(folder, 2), 5);
        let text = "step-3.allhands: the state's \"weights\" was saved as f64 [1], but is loaded as f64 [2]";
        failed(outcome, ErrorKind::Mismatch, &[1], text);
    });
}

#[test]
fn a_state_that_leaves_out_a_part_of_the_checkpoint_is_refused() {
    struct Smaller;

    impl State for Smaller {
        type Error = Error;

        fn save(&self, _: &mut Snapshot) -> Result<()> {
            Ok(())
        }

        fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
            snapshot.value::<String>("note").map(drop)
        }
    }

    let (top, mut state) = (tempdir().unwrap(), Smaller);
    alone(top.path(), sampler(), 3).unwrap();
    let training =
        Training::new(Communicator::join(Default::default()).unwrap(), &mut state, sampler());
    let outcome =
        training.checkpoints(top.path(), 2).run(Limit::Steps(5), |_, _, _| Ok(()), |_, _| Ok(()));
    failed(outcome, ErrorKind::Mismatch, &[0], "\"weights\" was saved, but is not loaded");
}

#[test]
fn a_training_that_stops_early_saves_its_last_step() {
    let top = tempdir().unwrap();
    run(Fabric::Memory, 2, |comm| {
        let mut model = Model { weights: vec![0.0], ..Model::default() };
        let training = Training::new(comm, &mut model, sampler()).checkpoints(top.path(), 2);
        let training = training.after_step(|_, progress| {
            if progress.step == 3 {
                progress.stop();
            }
            Ok(())
        });
        fit(training, 10).unwrap();
        assert_eq!(model.own_steps, 3);
    });
    assert_eq!(files(top.path()), ["step-3.allhands"]);
}

#[test]
fn ranks_whose_states_drift_apart_get_a_mismatch() {
    for (step, odd, change) in [(3, 2, 1.0), (4, 0, 1.0), (4, 2, 1.0), (4, 1, f64::NAN)] {
        run(Fabric::Memory, 3, |comm| {
            let mut model = Model { weights: vec![0.0], ..Model::default() };
            let training =
                Training::new(comm, &mut model, sampler()).after_step(|model, progress| {
                    if (progress.step, progress.comm.rank()) == (step, odd) {
                        model.weights[0] += change;
                    }
                    Ok(())
                });
            failed(fit(training, 10), ErrorKind::Mismatch, &[odd], "drifted apart by step 4");
        });
    }
}

#[test]
fn a_rank_that_stops_alone_is_a_mismatch_in_any_step() {
    for last in [3, 4] {
        run(Fabric::Memory, 3, |comm| {
            let mut model = Model { weights: vec![0.0], ..Model::default() };
            let training = Training::new(comm, &mut model, sampler()).after_step(|_, progress| {
                if (progress.step, progress.comm.rank()) == (last, 0) {
                    progress.stop();
                }
                Ok(())
            });
            assert_eq!(fit(training, 10).unwrap_err().kind(), ErrorKind::Mismatch);
        });
    }
}

#[test]
fn a_checkpoint_that_cannot_be_written_is_an_error_on_every_rank() {
    let top = tempdir().unwrap();
    let folder = top.path().join("gone");
    run(Fabric::Memory, 2, |comm| {
        let mut model = Model { weights: vec![0.0], ..Model::default() };
        let training = Training::new(comm, &mut model, sampler()).checkpoints(&folder, 2);
        let training = training.after_step(|_, _| {
            let _ = fs::remove_dir(&folder);
            Ok(())
        });
        failed(fit(training, 5), ErrorKind::InvalidInput, &[0], "cannot write the checkpoint");
    });
}

#[test]
fn ranks_with_other_samplers_or_limits_get_a_mismatch() {
    for (odd_sampler, odd_steps, text) in [
        (sampler().seed(1), 5, "with seed 0 on ranks 1, 2, but 5 steps over"),
        (sampler().micro_batch_size(2).unwrap(), 5, "in micro-batches of up to 2 on rank 0"),
        (sampler(), 6, "but 6 steps over"),
    ] {
        run(Fabric::Memory, 3, |comm| {
            let (sampler, steps) =
                if comm.rank() == 0 { (odd_sampler.clone(), odd_steps) } else { (sampler(), 5) };
            let outcome = fit(Training::new(comm, &mut Model::default(), sampler), steps);
            failed(outcome, ErrorKind::Mismatch, &[0], text);
        });
    }
}

/// `STATE_MEGABYTES=3000` tries a state that no serde value could hold.
#[test]
fn a_large_state_reaches_every_rank() {
    let megabytes = std::env::var("STATE_MEGABYTES").map_or(20, |it| it.parse().unwrap());
    run(Fabric::Shm, 2, |comm| {
        let weights = |rank| (0..megabytes * 125_000).map(move |at: usize| (at + rank) as f64);
        let mut model = Model { weights: weights(comm.rank()).collect(), ..Model::default() };
        fit(Training::new(comm, &mut model, sampler()), 0).unwrap();
        assert!(model.weights.into_iter().eq(weights(0)));
    });
}

#[test]
fn a_snapshot_refuses_what_does_not_fit() {
    use ErrorKind::{InvalidInput, Mismatch};
    let mut snapshot = Snapshot::default();
    snapshot.put_tensor("odd", &[3], &[1u8, 2, 3]).unwrap();
    snapshot.put_tensor("empty", &[0, 5], &[0.0f32; 0]).unwrap();
    snapshot.put_value("value", &"text".to_owned()).unwrap();
    assert_eq!(snapshot.tensor::<u8>("odd", &[3]).unwrap(), [1, 2, 3]);
    assert_eq!(["empty", "value"].map(|name| snapshot.shape(name)), [Some(&[0, 5][..]), None]);
    assert!(snapshot.tensor::<f32>("empty", &[0, 5]).unwrap().is_empty());
    failed(snapshot.put_value("odd", &1), InvalidInput, &[], "\"odd\" is given twice");
    failed(snapshot.put_tensor("x", &[usize::MAX, 2], &[1u8]), InvalidInput, &[], "do not fit");
    failed(
        snapshot.tensor::<i8>("odd", &[3]),
        Mismatch,
        &[],
        "saved as u8 [3], but is loaded as i8",
    );
    failed(snapshot.tensor::<u8>("even", &[3]), Mismatch, &[], "\"even\" was not saved");
    failed(snapshot.value::<f64>("value"), Mismatch, &[], "\"value\" cannot be loaded");
}
