//! Data-parallel training that goes on when ranks are lost or added.

mod sampler;
mod shuffle;

pub use sampler::{MicroBatch, Sampler};
