//! Data-parallel training that goes on when ranks are lost or added.
//!
//! [`Training`] owns the loop. It takes each step's samples from a [`Sampler`], sums [`Gradients`] by
//! name, and brings the program's [`State`] to the same value on all ranks after each change of the group.
//! The sampler and the gradients can also be used without the loop.

mod backward;
mod catch_up;
mod checkpoints;
mod drift;
mod gradients;
mod layout;
mod run;
mod sampler;
mod setbacks;
mod shuffle;
mod state;
mod stop;
mod summary;
mod tensor;

pub use backward::Backward;
pub use gradients::Gradients;
pub use run::{Limit, Progress, Trained, Training};
pub use sampler::{MicroBatch, Sampler};
pub use state::{Snapshot, State};
pub use tensor::Float;
