//! The training example, and what the loop costs.

#[path = "../../examples/train.rs"]
#[expect(dead_code, reason = "`main` is run by the tests of processes")]
mod example;

use std::time::Instant;

use allhands::training::{Limit, Sampler, Snapshot, State, Training};
use allhands::{Error, Op, Result};

use crate::support::{Fabric, run};

#[test]
fn any_number_of_ranks_learn_the_same_digits() {
    let runs = [1, 3, 4].map(|size| {
        run(Fabric::Memory, size, |comm| example::train(comm, example::report).unwrap())
    });
    let alone = &runs[0][0].weights;
    for ranks in &runs {
        let example::Model { weights, accuracy, .. } = &ranks[0];
        assert!(*accuracy >= 0.96, "{accuracy}");
        assert!(ranks.iter().all(|theirs| theirs.weights == *weights));
        let gap = weights.iter().zip(alone).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(gap < 1e-4, "{gap} with {} ranks", ranks.len());
    }
}

struct Stateless;

impl State for Stateless {
    type Error = Error;

    fn save(&self, _: &mut Snapshot) -> Result<()> {
        Ok(())
    }

    fn load(&mut self, _: &Snapshot) -> Result<()> {
        Ok(())
    }
}

#[test]
#[ignore = "it only measures"]
fn a_step_against_a_bare_all_reduce() {
    for (tensors, len, steps) in [(1, 4810, 20_000), (62, 188_500, 30)] {
        let times = run(Fabric::Shm, 2, |comm| {
            let names = Vec::from_iter((0..tensors).map(|at| format!("layer.{at}")));
            let (mut slopes, mut ends) = (vec![0.0f32; tensors * len], [vec![], vec![]]);
            for _ in 0..steps {
                comm.all_reduce(&mut slopes, Op::Sum).unwrap();
                ends[0].push(Instant::now());
            }
            let mut state = Stateless;
            let training = Training::new(comm, &mut state, Sampler::new(50_000, 64).unwrap());
            let trained = training.run(
                Limit::Steps(steps),
                |_, _, backward| {
                    let parts = names.iter().zip(slopes.chunks(len)).rev();
                    parts.for_each(|(name, slope)| backward.add(name, &[len], slope));
                    Ok(())
                },
                |_, _| {
                    ends[1].push(Instant::now());
                    Ok(())
                },
            );
            assert_eq!(trained.unwrap().world_size, 2);
            ends.map(|ends| {
                let mut times = Vec::from_iter(ends.windows(2).map(|pair| pair[1] - pair[0]));
                times.sort();
                times[times.len() / 2]
            })
        });
        let [bare, step] = times[0];
        println!("{tensors} x {len} values: {bare:.1?} for an all-reduce, {step:.1?} for a step");
    }
}
