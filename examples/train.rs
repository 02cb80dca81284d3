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
use allhands::training::{Backward, Gradients, Limit, MicroBatch, Progress};
use allhands::training::{Sampler, Snapshot, State, Training};
use allhands::{Config, Error, Result};
use digits::{Image, WEIGHTS};

const EPOCHS: u64 = 30;
/// Images in one step, on all ranks together, so that any number of ranks learn the same.
const BATCH: usize = 48;
const LEARNING_RATE: f32 = 0.3;

/// All that a rank needs to carry on where another is.
pub struct Model {
    /// Of both layers.
    pub weights: Vec<f32>,
    /// On the held-out images, after the last complete epoch.
    pub accuracy: f32,
}

impl State for Model {
    type Error = Error;

    fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
        snapshot.put_tensor("weights", &[WEIGHTS], &self.weights)?;
        snapshot.put_value("accuracy", &self.accuracy)
    }

    fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        self.weights = snapshot.tensor("weights", &[WEIGHTS])?.to_vec();
        self.accuracy = snapshot.value("accuracy")?;
        Ok(())
    }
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

/// One rank's part in the training, through however many groups it takes.
pub fn train(
    comm: Communicator,
    after_epoch: impl Fn(&Model, &Progress) -> Result<()>,
) -> Result<Model> {
    let (images, held_out) = digits::load();
    let mut model = Model { weights: digits::random_weights(0), accuracy: 0.0 };
    Training::new(comm, &mut model, Sampler::new(images.len(), BATCH)?)
        .after_step(|model, progress| {
            if progress.ends_epoch {
                model.accuracy = digits::accuracy(&model.weights, &held_out);
                after_epoch(model, progress)?;
            }
            Ok(())
        })
        .run(
            Limit::Epochs(EPOCHS),
            |model, batch, to| gradient(model, &images, batch, to),
            update,
        )?;
    Ok(model)
}

fn gradient(model: &Model, images: &[Image], batch: &MicroBatch, to: &mut Backward) -> Result<()> {
    let mut slopes = vec![0.0; WEIGHTS];
    for &index in &batch.indices {
        digits::backpropagate(&model.weights, &images[index], &mut slopes);
    }
    slopes.iter_mut().for_each(|slope| *slope /= batch.indices.len() as f32);
    to.add("weights", &[WEIGHTS], &slopes);
    Ok(())
}

fn update(model: &mut Model, gradients: &Gradients) -> Result<()> {
    for (weight, slope) in model.weights.iter_mut().zip(gradients.get::<f32>("weights")?) {
        *weight -= LEARNING_RATE * slope;
    }
    Ok(())
}

/// Prints every fifth epoch, and at the end checks that the ranks agree.
pub fn report(model: &Model, &Progress { comm, epoch, is_last, .. }: &Progress) -> Result<()> {
    if comm.rank() == 0 && epoch % 5 == 0 {
        println!("epoch {epoch:2}: held-out accuracy {:.3}", model.accuracy);
    }
    if is_last {
        let bits: Vec<u32> = model.weights.iter().map(|weight| weight.to_bits()).collect();
        let everyones = comm.all_gather(&bits)?;
        assert!(everyones.chunks(WEIGHTS).all(|theirs| theirs == bits), "the ranks drifted apart");
        if comm.rank() == 0 {
            println!("all {} ranks hold the same weights, bit for bit", comm.world_size());
        }
    }
    Ok(())
}
