//! Trains a candle model on handwritten digits, alone or as one rank of a launcher's group.
//!
//! ```sh
//! cargo build --release
//! allhands run -n 3 --min-ranks 2 --restarts 3 -- target/release/candle-digits digits.safetensors
//! ```
//!
//! A second argument names a folder for checkpoints.

use std::collections::HashMap;

use allhands::Config;
use allhands::blocking::Communicator;
use allhands::training::{Backward, Gradients, Limit, MicroBatch};
use allhands::training::{Sampler, Snapshot, State, Training};
use anyhow::{Context, Result};
use candle_core::{DType, Device, Module, Tensor, Var};
use candle_nn::{Sequential, VarBuilder, VarMap, linear, loss, seq};

const EPOCHS: u64 = 6;
/// Images in one step, on all ranks together.
const BATCH: usize = 100;
const LEARNING_RATE: f64 = 0.1;
const MOMENTUM: f64 = 0.9;
const PIXELS: usize = 64;

struct Model {
    network: Sequential,
    /// Each weight with its velocity. Every process lists a `HashMap` in another order, which does no harm.
    variables: HashMap<String, (Var, Var)>,
}

fn main() -> Result<()> {
    let output = std::env::args().nth(1).context("usage: candle-digits OUTPUT [CHECKPOINTS]")?;
    let ((images, digits), weights) = (load_digits()?, VarMap::new());
    let mut model = Model::new(&weights)?;
    let comm = Communicator::join(Config::from_env()?)?;
    println!("process {} has joined", std::process::id());

    let mut training = Training::new(comm, &mut model, Sampler::new(digits.elem_count(), BATCH)?)
        .after_step(|model, progress| {
            if progress.ends_epoch && progress.comm.rank() == 0 {
                let hits = model.network.forward(&images)?.argmax(1)?.eq(&digits)?;
                let accuracy: f32 = hits.to_dtype(DType::F32)?.mean_all()?.to_scalar()?;
                let (epoch, size) = (progress.epoch, progress.comm.world_size());
                println!("epoch {epoch} in a group of {size}: accuracy {accuracy:.3}");
            }
            Ok(())
        });
    if let Some(folder) = std::env::args().nth(2) {
        training = training.checkpoints(folder, 50);
    }
    let trained = training.run(
        Limit::Epochs(EPOCHS),
        |model, batch, backward| model.gradient(&images, &digits, batch, backward),
        Model::update,
    )?;
    if trained.rank == 0 {
        weights.save(output)?;
    }
    Ok(())
}

impl Model {
    fn new(weights: &VarMap) -> Result<Self> {
        let builder = VarBuilder::from_varmap(weights, DType::F32, &Device::Cpu);
        let network = seq()
            .add(linear(PIXELS, 32, builder.pp("hidden"))?)
            .add_fn(Tensor::tanh)
            .add(linear(32, 10, builder.pp("output"))?);
        let mut variables = HashMap::new();
        for (name, weight) in weights.data().lock().expect("no thread has panicked").iter() {
            // candle cannot seed its generator on a CPU, and we want every run to start alike.
            let mut rng = fastrand::Rng::with_seed(weight.elem_count() as u64);
            let start = Vec::from_iter((0..weight.elem_count()).map(|_| 0.4 * rng.f32() - 0.2));
            weight.set(&shaped_like(weight, &start)?)?;
            let velocity = Var::from_tensor(&weight.zeros_like()?)?;
            variables.insert(name.clone(), (weight.clone(), velocity));
        }
        Ok(Self { network, variables })
    }

    fn gradient(
        &self,
        images: &Tensor,
        digits: &Tensor,
        batch: &MicroBatch,
        backward: &mut Backward,
    ) -> Result<()> {
        let rows = Tensor::from_iter(batch.indices.iter().map(|&it| it as u32), images.device())?;
        let scores = self.network.forward(&images.index_select(&rows, 0)?)?;
        let slopes = loss::cross_entropy(&scores, &digits.index_select(&rows, 0)?)?.backward()?;
        for (name, (weight, _)) in &self.variables {
            let slope = slopes.get(weight).context("a weight has no gradient")?;
            backward.add(name, slope.dims(), &values(slope)?);
        }
        Ok(())
    }

    /// Gradient descent with momentum. candle's `AdamW` hides its state, so no other rank could be given it.
    fn update(&mut self, gradients: &Gradients) -> Result<()> {
        for (name, (weight, velocity)) in &self.variables {
            let slope = shaped_like(weight, gradients.get(name)?)?;
            velocity.set(&((velocity.as_tensor() * MOMENTUM)? + slope)?)?;
            weight.set(&weight.sub(&(velocity.as_tensor() * LEARNING_RATE)?)?)?;
        }
        Ok(())
    }

    fn named_tensors(&self) -> impl Iterator<Item = (String, &Var)> {
        self.variables.iter().flat_map(|(name, (weight, velocity))| {
            [(name.clone(), weight), (format!("{name}.velocity"), velocity)]
        })
    }
}

impl State for Model {
    type Error = anyhow::Error;

    fn save(&self, snapshot: &mut Snapshot) -> Result<()> {
        for (name, tensor) in self.named_tensors() {
            snapshot.put_tensor(&name, tensor.dims(), &values(tensor)?)?;
        }
        Ok(())
    }

    fn load(&mut self, snapshot: &Snapshot) -> Result<()> {
        for (name, tensor) in self.named_tensors() {
            tensor.set(&shaped_like(tensor, snapshot.tensor(&name, tensor.dims())?)?)?;
        }
        Ok(())
    }
}

fn values(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

fn shaped_like(tensor: &Tensor, values: &[f32]) -> Result<Tensor> {
    Ok(Tensor::from_slice(values, tensor.shape(), tensor.device())?)
}

/// The images, with pixels from 0 to 1, and the digit that each shows.
fn load_digits() -> Result<(Tensor, Tensor)> {
    let lines = include_str!("../../data/digits.csv").lines().skip(1);
    let cells = lines.flat_map(|line| line.split(',')).map(str::parse);
    let table =
        Tensor::from_vec(cells.collect::<Result<Vec<u32>, _>>()?, ((), PIXELS + 1), &Device::Cpu)?;
    let images = (table.narrow(1, 0, PIXELS)?.to_dtype(DType::F32)? / 16.0)?;
    Ok((images, table.narrow(1, PIXELS, 1)?.squeeze(1)?.contiguous()?))
}
