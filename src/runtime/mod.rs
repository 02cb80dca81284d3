//! Time, tasks and ways to wait. The simulator has its own implementations of the traits here.

mod backoff;
mod block_on;
mod clock;
pub(crate) mod home_core;
pub(crate) mod log;
#[cfg(test)]
pub(crate) mod loom_sync;
mod own_threads;
mod panics;
pub(crate) mod stdio;
mod tasks;
mod time_slice;
mod wind_down;

pub(crate) use backoff::Backoff;
#[cfg(feature = "sim")]
pub(crate) use block_on::{SIMULATED_WAIT, simulated_wait};
pub use block_on::{block_on, block_until, watching};
pub(crate) use clock::{Clock, Random, RunningTime, SystemRandom, TokioClock};
#[cfg(feature = "sim")]
pub(crate) use panics::{Panic, catch_quietly, first_panic_in};
pub(crate) use panics::{note_panics, present_panic};
#[cfg(any(test, feature = "sim"))]
pub(crate) use tasks::MakeTask;
#[cfg(feature = "federated")]
pub(crate) use tasks::THREADS;
pub(crate) use tasks::{Spawner, Task, Thread, Threads, defer};
#[cfg(feature = "sim")]
pub(crate) use wind_down::WORKER_TIMEOUT;
pub use wind_down::spawn_or_run;
pub(crate) use wind_down::wind_down;
