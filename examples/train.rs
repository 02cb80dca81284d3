//! Data-parallel training of a small neural network on handwritten digits.
//!
//! Run by itself, the program starts four ranks in one process:
//!
//! ```sh
//! cargo run --release --example train
//! ```
//!
//! Under a launcher, the program is one rank of the launcher's group. It goes on when a rank is lost, and
//! admits any rank that is started as a replacement:
//!
//! ```sh
//! cargo run --release -- run -n 4 --min-ranks 2 --restarts 3 -- target/release/examples/train
//! ```

mod digits;

use allhands::blocking::Communicator;
use allhands::{Config, Op, Result};
use serde::{Deserialize, Serialize};

const EPOCHS: usize = 30;
/// Images in one step, on all ranks together, so that any number of ranks learn the same.
const BATCH: usize = 48;
const LEARNING_RATE: f32 = 0.3;

/// All that a rank needs to carry on where another is.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Model {
    /// Of both layers.
    pub weights: Vec<f32>,
    /// The epochs that are complete, and the steps since.
    pub epoch: usize,
    step: usize,
    /// The mean loss, as far as the latest epoch has come.
    loss: f32,
    /// On the held-out images, after the last complete epoch.
    pub accuracy: f32,
}

/// Joins the launcher's group, or else makes one.
pub fn main() -> Result<()> {
    let comm = Communicator::join(Config::from_env()?)?;
    if comm.is_distributed() {
        return train(comm, report).map(drop);
    }
    let group = Communicator::in_memory(4)?;
    let threads: Vec<_> =
        group.into_iter().map(|comm| std::thread::spawn(|| train(comm, report))).collect();
    threads.into_iter().try_for_each(|thread| thread.join().expect("a rank panicked").map(drop))
}

/// Prints every fifth epoch.
pub fn report(comm: &Communicator, &Model { epoch, loss, accuracy, .. }: &Model) -> Result<()> {
    if comm.rank() == 0 && epoch % 5 == 0 {
        println!("epoch {epoch:2}: loss {loss:.4}, held-out accuracy {accuracy:.3}");
    }
    Ok(())
}

/// One rank's part in the training, through however many groups it takes.
pub fn train(
    mut comm: Communicator,
    after_epoch: impl Fn(&Communicator, &Model) -> Result<()>,
) -> Result<Model> {
    let mut model =
        Model { weights: digits::random_weights(comm.rank() as u64), ..Model::default() };
    loop {
        comm = match train_in_group(&comm, &mut model, &after_epoch) {
            Ok(None) => break,
            Ok(Some(larger)) => larger,
            Err(error) if error.is_recoverable() => {
                eprintln!("recovering, as {error}");
                comm.recover()?
            }
            Err(error) => return Err(error),
        };
    }
    match comm.close() {
        // A rank that is lost this late takes nothing with it.
        Err(error) if !error.is_recoverable() => Err(error),
        _ => Ok(model),
    }
}

/// Trains to the end, or until there are newcomers, and then returns the group that has them.
fn train_in_group(
    comm: &Communicator,
    model: &mut Model,
    after_epoch: impl Fn(&Communicator, &Model) -> Result<()>,
) -> Result<Option<Communicator>> {
    // Survivors may be a step apart, and newcomers know nothing.
    let progress = comm.all_gather_value((model.epoch, model.step))?;
    let furthest = (0..progress.len()).rev().max_by_key(|&rank| progress[rank]).unwrap_or(0);
    *model = comm.broadcast_value(Some(model.clone()), furthest)?;

    let (images, held_out) = digits::load();
    while model.epoch < EPOCHS {
        if comm.newcomers()? > 0 {
            return comm.admit().map(Some);
        }
        let mut order: Vec<&digits::Image> = images.iter().collect();
        fastrand::Rng::with_seed(model.epoch as u64 + 1).shuffle(&mut order);
        for batch in order.chunks(BATCH).skip(model.step) {
            let loss = descend(comm, &mut model.weights, batch)? / images.len() as f32;
            model.loss = if model.step == 0 { loss } else { model.loss + loss };
            model.step += 1;
        }
        (model.epoch, model.step) = (model.epoch + 1, 0);
        model.accuracy = digits::accuracy(&model.weights, &held_out);
        after_epoch(comm, model)?;
    }

    let bits: Vec<u32> = model.weights.iter().map(|weight| weight.to_bits()).collect();
    let everyones = comm.all_gather(&bits)?;
    assert!(everyones.chunks(bits.len()).all(|theirs| theirs == bits), "the ranks drifted apart");
    if comm.rank() == 0 {
        println!("all {} ranks hold the same weights, bit for bit", comm.world_size());
    }
    Ok(None)
}

/// Takes one step, or on an error none. Returns the batch's total loss.
fn descend(comm: &Communicator, weights: &mut [f32], batch: &[&digits::Image]) -> Result<f32> {
    let (mut gradient, mut loss) = (vec![0.0; digits::WEIGHTS], [0.0]);
    for image in batch.iter().skip(comm.rank()).step_by(comm.world_size()) {
        loss[0] += digits::backpropagate(weights, image, &mut gradient);
    }
    comm.all_reduce_many(&mut [&mut gradient, &mut loss], Op::Sum)?;
    let rate = LEARNING_RATE / batch.len() as f32;
    weights.iter_mut().zip(gradient).for_each(|(weight, slope)| *weight -= rate * slope);
    Ok(loss[0])
}
