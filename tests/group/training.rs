//! The training example.

#[path = "../../examples/train.rs"]
#[expect(dead_code, reason = "`main` is run by the tests of processes")]
mod example;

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
