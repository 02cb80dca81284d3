//! The sampler, as `_sampler.py` uses it. That file checks that numbers are in range for their types.

use allhands::training;
use numpy::{IntoPyArray, PyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::errors::OrRaise;

/// The indices, the weight and the seed.
type MicroBatch<'py> = (Bound<'py, PyArray1<isize>>, f64, u64);

#[pyclass(frozen, module = "allhands._native")]
pub struct Sampler(Mutex<training::Sampler>);

#[pymethods]
impl Sampler {
    #[new]
    fn new(
        py: Python<'_>,
        samples: usize,
        batch_size: usize,
        micro_batch_size: Option<usize>,
        seed: u64,
        shuffle: bool,
        drop_last: bool,
    ) -> PyResult<Self> {
        let make = || {
            let sampler = training::Sampler::new(samples, batch_size)?.seed(seed).shuffle(shuffle);
            let sampler = if drop_last { sampler.drop_last()? } else { sampler };
            micro_batch_size.into_iter().try_fold(sampler, training::Sampler::micro_batch_size)
        };
        Ok(Self(Mutex::new(make().or_raise(py)?)))
    }

    fn step(&self) -> u64 {
        self.0.lock().step()
    }

    fn steps_per_epoch(&self) -> u64 {
        self.0.lock().steps_per_epoch()
    }

    fn batch_len(&self) -> usize {
        self.0.lock().batch_len()
    }

    fn micro_batches(&self) -> usize {
        self.0.lock().micro_batches()
    }

    fn settings(&self) -> String {
        self.0.lock().settings()
    }

    fn share<'py>(&self, py: Python<'py>, rank: usize, world_size: usize) -> Vec<MicroBatch<'py>> {
        let share = self.0.lock().share(rank, world_size);
        let signed = |indices: Vec<usize>| bytemuck::cast_vec(indices).into_pyarray(py);
        share.into_iter().map(|it| (signed(it.indices), it.weight, it.seed)).collect()
    }

    fn widen(&self, world_size: usize) {
        self.0.lock().widen(world_size);
    }

    fn advance(&self) {
        self.0.lock().advance();
    }

    fn resume(&self, py: Python<'_>, other: &Self) -> PyResult<()> {
        let other = other.0.lock().clone();
        let outcome = self.0.lock().resume(&other);
        outcome.or_raise(py)
    }

    fn to_json(&self) -> String {
        serde_json::to_string(&*self.0.lock()).expect("a sampler holds only numbers and flags")
    }

    #[staticmethod]
    fn from_json(py: Python<'_>, text: &str) -> PyResult<Self> {
        let sampler = serde_json::from_str(text).map(|it| Self(Mutex::new(it)));
        sampler.map_err(|error| format!("that is not a saved sampler: {error}")).or_raise(py)
    }
}
