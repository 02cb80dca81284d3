//! Data-parallel training of a small neural network on handwritten digits.
//!
//! Alone, it starts four ranks in memory:
//!
//! ```sh
//! cargo run --release --example train
//! ```
//!
//! Under a launcher, it is one rank of that group:
//!
//! ```sh
//! cargo run --release -- run -n 4 -- target/release/examples/train
//! ```

mod digits;

use allhands::blocking::Communicator;
use allhands::{Config, Op, Result};

const EPOCHS: u64 = 30;
/// Images in one step, on all ranks together, so that any number of ranks learn the same.
const BATCH: usize = 48;
const LEARNING_RATE: f32 = 0.3;

/// Joins the launcher's group, or else makes one.
pub fn main() -> Result<()> {
    let comm = Communicator::join(Config::from_env()?)?;
    if comm.is_distributed() {
        return train(comm).map(drop);
    }
    let group = Communicator::in_memory(4)?;
    let threads: Vec<_> =
        group.into_iter().map(|comm| std::thread::spawn(|| train(comm))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked").map(drop))
}

/// One rank's part in the training. Returns the weights, and their held-out accuracy.
pub fn train(comm: Communicator) -> Result<(Vec<f32>, f32)> {
    let (rank, ranks) = (comm.rank(), comm.world_size());
    let (images, held_out) = digits::load();
    let mut weights = digits::random_weights(rank as u64);
    comm.broadcast(&mut weights, 0)?;

    for epoch in 1..=EPOCHS {
        let mut order: Vec<&digits::Image> = images.iter().collect();
        fastrand::Rng::with_seed(epoch).shuffle(&mut order);
        let mut loss = [0.0];
        for batch in order.chunks(BATCH) {
            let mut gradient = vec![0.0; digits::WEIGHTS];
            for image in batch.iter().skip(rank).step_by(ranks) {
                loss[0] += digits::backpropagate(&weights, image, &mut gradient);
            }
            comm.all_reduce(&mut gradient, Op::Sum)?;
            let step = LEARNING_RATE / batch.len() as f32;
            weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= step * slope);
        }
        comm.all_reduce(&mut loss, Op::Sum)?;
        if rank == 0 && epoch % 5 == 0 {
            let (loss, accuracy) =
                (loss[0] / images.len() as f32, digits::accuracy(&weights, &held_out));
            println!("epoch {epoch:2}: loss {loss:.4}, held-out accuracy {accuracy:.3}");
        }
    }

    let bits: Vec<u32> = weights.iter().map(|weight| weight.to_bits()).collect();
    let everyones = comm.all_gather(&bits)?;
    assert!(everyones.chunks(bits.len()).all(|theirs| theirs == bits), "the ranks drifted apart");
    if rank == 0 {
        println!("all {ranks} ranks hold the same weights, bit for bit");
    }
    comm.close()?;
    let accuracy = digits::accuracy(&weights, &held_out);
    Ok((weights, accuracy))
}
